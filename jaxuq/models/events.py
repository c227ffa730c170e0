"""Doses and changes of regime at given times."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxuq._checks import as_count, as_vector, is_traced, require
from jaxuq.engines.system import Segment
from jaxuq.models.readouts import as_times
from jaxuq.models.states import StateLayout


def _per_time(value: Any, name: str, times: Array) -> Float[Array, " times"]:
    values = as_vector(value, name)
    if values.size not in (1, times.size):
        raise ValueError(f"`{name}` has {values.size} values, but there are {times.size} times.")
    return values


def _as_state(state: Any) -> int | str:
    return state if isinstance(state, str) else as_count(state, "state", minimum=0)


class Bolus(eqx.Module):
    """Add `amount` to one `state` at each `time`.

    `amount` is a number, one number for each time, or a function of x that gives either. `state`
    is a position, or a name: a key of a dictionary of states, or a species of a reaction network.
    """

    time: Float[Array, " times"]
    amount: Any
    state: int | str

    def __init__(self, time: Any, amount: Any, state: int | str = 0) -> None:
        self.time, self.state = as_times(time, "time"), _as_state(state)
        self.amount = amount if callable(amount) else _per_time(amount, "amount", self.time)


class Infusion(eqx.Module):
    """Add `rate` to the derivative of one `state`, from each `start` to its `stop`.

    `rate` and `state` are given as a Bolus's `amount` and `state` are.
    """

    start: Float[Array, " times"]
    stop: Float[Array, " times"]
    rate: Any
    state: int | str

    def __init__(self, start: Any, stop: Any, rate: Any, state: int | str = 0) -> None:
        start, stop = as_times(start, "start"), as_times(stop, "stop")
        if start.size != stop.size:
            raise ValueError(f"`start` has {start.size} times, but `stop` has {stop.size}.")
        self.stop = require(stop > start, "`stop` must be later than `start`.", stop)
        self.start, self.state = start, _as_state(state)
        self.rate = rate if callable(rate) else _per_time(rate, "rate", start)


class Switch(eqx.Module):
    """From `time` on, follow another `field(t, y, x)`.

    With no `field`, it marks times at which the model's own field jumps, so that no step
    crosses them.
    """

    time: Float[Array, " times"]
    field: Callable[..., Any] | None

    def __init__(self, time: Any, field: Callable[..., Any] | None = None) -> None:
        if field is not None and not callable(field):
            raise TypeError(f"`field` must be a function of (t, y, x), but is {field!r}.")
        self.time, self.field = as_times(time, "time"), field


Event = Bolus | Infusion | Switch


class Schedule(eqx.Module):
    """The times at which a solve stops: every reading and every event, in order.

    Segment i runs from stop i − 1 to stop i, and may have length zero. Reading j is the state after
    segment `readings[j]`. All arithmetic on times is in float64, unless they are traced.
    """

    # The `Segment` of each, with no doses yet, since those may depend on x.
    times: Segment
    readings: Int[Array, " times"]
    events: tuple[Event, ...]
    _segments_of_events: tuple[Int[Array, " times"], ...]

    def __init__(self, t0: Any, ts: Any, events: Sequence[Event], read: str) -> None:
        if (t0 := as_times(t0, "t0")).size > 1:
            raise ValueError(f"`t0` must be one number, but has shape {t0.shape}.")
        given = [(e.start, e.stop) if isinstance(e, Infusion) else (e.time,) for e in events]
        xp: Any = jnp if is_traced(t0, ts, given) else np
        groups = [xp.concatenate([_snapped(times, [t0], xp) for times in own]) for own in given]
        ts = _snapped(ts, [t0, *jax.tree.leaves(given)], xp)
        t0 = xp.asarray(t0, float)
        ts = require(ts >= t0, "`ts` must not be earlier than `t0`.", ts)
        groups = [require(g >= t0, "`events` must not be earlier than `t0`.", g) for g in groups]
        # The sort is stable, so this order decides what a reading at an event's time sees.
        groups = [*groups, ts] if read == "after" else [ts, *groups]
        times = xp.concatenate(groups)
        order = xp.argsort(times, stable=True)
        segments = xp.split(xp.argsort(order), np.cumsum([len(group) for group in groups])[:-1])
        self.readings = segments.pop(-1 if read == "after" else 0)
        # Nothing is solved past the last reading.
        stops = xp.minimum(times[order], ts.max())
        starts = xp.concatenate([t0, stops[:-1]])
        regimes = latest = xp.zeros(len(times), int)
        switches = [pair for pair in zip(events, segments, strict=True) if changes_field(pair[0])]
        for number, (_, at) in enumerate(switches, 1):
            since = xp.where(at < xp.arange(len(times))[:, None], at + 1, 0).max(1)
            regimes, latest = xp.where(since > latest, number, regimes), xp.maximum(since, latest)
        self.times = Segment(starts, stops, stops - starts, stops[-1] - starts, regimes, None, None)
        self.events, self._segments_of_events = tuple(events), tuple(segments)

    def segments(self, x: Array, layout: StateLayout) -> Segment:
        """Every segment, with its doses at this x."""
        *times, regimes, _, _ = self.times
        inflows, jumps = (self._doses(kind, x, layout) for kind in (Infusion, Bolus))
        start, stop, length, time_left = (column.astype(x.dtype) for column in times)
        return Segment(start, stop, length, time_left, regimes.astype(np.int32), inflows, jumps)

    def _doses(
        self, kind: type, x: Array, layout: StateLayout
    ) -> Float[Array, "segments n"] | None:
        """What the events of one kind add in each segment. None if there is no such event."""
        if not any(isinstance(event, kind) for event in self.events):
            return None
        table = jnp.zeros((self.times.stop.size, layout.size), x.dtype)
        for event, at in zip(self.events, self._segments_of_events, strict=True):
            if isinstance(event, Switch) or not isinstance(event, kind):
                continue
            state = layout.position(event.state)
            if isinstance(event, Bolus):
                table = table.at[at, state].add(_size_at(x, event.amount, "amount", event.time))
            else:
                segment, (first, last) = jnp.arange(len(table))[:, None], at.reshape(2, -1)
                rates = _size_at(x, event.rate, "rate", event.start)
                running = (first < segment) & (segment <= last)
                table = table.at[:, state].add(jnp.where(running, rates, 0).sum(1))
        return table


def _snapped(times: Any, marks: list[Any], xp: Any) -> Any:
    """Move each time that is within rounding of one of the `marks` onto it. The first mark is t0.

    Rounding is a few ulps of the type that the times came in, or what a running sum gathers.
    """
    eps = max(np.finfo(array.dtype).eps for array in (times, *marks))
    times, t0 = xp.asarray(times, float), xp.asarray(marks[0], float)
    ordered = xp.sort(xp.concatenate([xp.asarray(mark, float) for mark in marks]))
    nearest = ordered[xp.searchsorted((ordered[1:] + ordered[:-1]) / 2, times)]
    close = abs(nearest - times) <= 2 * eps * abs(times) + 1e-12 * abs(times - t0)
    if xp is jnp:
        # A reading keeps its own derivative.
        nearest = jax.lax.stop_gradient(nearest) + (times - jax.lax.stop_gradient(times))
    return xp.where(close, nearest, times)


def as_events(events: Any) -> tuple[Event, ...]:
    events = tuple(events) if isinstance(events, list | tuple) else (events,)
    for event in events:
        if not isinstance(event, Event):
            raise TypeError(f"`events` must be Bolus, Infusion or Switch objects, not {event!r}.")
    return events


def changes_field(event: Event) -> bool:
    return isinstance(event, Switch) and event.field is not None


def _size_at(x: Array, size: Any, name: str, times: Array) -> Array:
    return (_per_time(size(x), name, times) if callable(size) else size).astype(x.dtype)
