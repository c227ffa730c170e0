"""Doses and changes of regime at given times."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxuq._checks import as_count, as_scalar, as_vector, is_traced, require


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
    is a position, or the name of a species in a reaction network.
    """

    time: Float[Array, " times"]
    amount: Any
    state: int | str

    def __init__(self, time: Any, amount: Any, state: int | str = 0) -> None:
        self.time, self.state = as_vector(time, "time"), _as_state(state)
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
        start, stop = as_vector(start, "start"), as_vector(stop, "stop")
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
        self.time, self.field = as_vector(time, "time"), field


Event = Bolus | Infusion | Switch


class Schedule(eqx.Module):
    """The times at which a solve stops: every reading and every event, in order.

    Segment i runs from `starts[i]` to `stops[i]`, and may have length zero. On it the model follows
    its field number `regimes[i]` plus `inflows(x)[i]`, and at its end the state gains
    `jumps(x)[i]`. Reading j is the state after segment `readings[j]`.
    """

    starts: Float[Array, " segments"]
    stops: Float[Array, " segments"]
    readings: Int[Array, " times"]
    regimes: Int[Array, " segments"]
    events: tuple[Event, ...]
    _segments_of_events: tuple[Int[Array, " times"], ...]

    def __init__(self, t0: Any, ts: Array, events: Sequence[Event], read: str) -> None:
        t0 = as_scalar(t0, "t0")
        groups = [
            jnp.concatenate([event.start, event.stop])
            if isinstance(event, Infusion)
            else event.time
            for event in events
        ]
        xp: Any = jnp if is_traced(t0, ts, groups) else np
        t0, ts, *groups = map(xp.asarray, (t0, ts, *groups))
        ts = require(ts >= t0, "`ts` must not be earlier than `t0`.", ts)
        groups = [require(g >= t0, "`events` must not be earlier than `t0`.", g) for g in groups]
        # The sort is stable, so this order decides what a reading at an event's time sees.
        groups = [*groups, ts] if read == "after" else [ts, *groups]
        times = xp.concatenate(groups)
        order = xp.argsort(times, stable=True)
        segments = xp.split(xp.argsort(order), np.cumsum([len(group) for group in groups])[:-1])
        readings = segments.pop(-1 if read == "after" else 0)
        # Nothing is solved past the last reading.
        stops = xp.minimum(times[order], ts.max())
        regimes = latest = xp.zeros(len(times), int)
        switches = [pair for pair in zip(events, segments, strict=True) if changes_field(pair[0])]
        for number, (_, at) in enumerate(switches, 1):
            since = xp.where(at < xp.arange(len(times))[:, None], at + 1, 0).max(1)
            regimes, latest = xp.where(since > latest, number, regimes), xp.maximum(since, latest)
        self.starts = jnp.asarray(xp.concatenate([t0[None].astype(stops.dtype), stops[:-1]]))
        self.stops, self.readings, self.regimes = map(jnp.asarray, (stops, readings, regimes))
        self.events, self._segments_of_events = tuple(events), tuple(map(jnp.asarray, segments))

    def jumps(self, x: Array, states: int) -> Float[Array, "segments states"] | None:
        """What each segment's end adds to the state. None if there is no bolus."""
        return self._table(Bolus, x, states)

    def inflows(self, x: Array, states: int) -> Float[Array, "segments states"] | None:
        """What each segment adds to the field. None if there is no infusion."""
        return self._table(Infusion, x, states)

    def _table(self, kind: type, x: Array, states: int) -> Array | None:
        if not any(isinstance(event, kind) for event in self.events):
            return None
        table = jnp.zeros((self.stops.size, states), x.dtype)
        for event, at in zip(self.events, self._segments_of_events, strict=True):
            if isinstance(event, Switch) or not isinstance(event, kind):
                continue
            if isinstance(event.state, str) or event.state >= states:
                raise ValueError(
                    f"A dose's `state` must be a position below {states}, but is {event.state!r}."
                )
            if isinstance(event, Bolus):
                amount = _size_at(x, event.amount, "amount", event.time)
                table = table.at[at, event.state].add(amount)
            else:
                segment, (first, last) = jnp.arange(len(table))[:, None], at.reshape(2, -1)
                rates = _size_at(x, event.rate, "rate", event.start)
                running = (first < segment) & (segment <= last)
                table = table.at[:, event.state].add(jnp.where(running, rates, 0).sum(1))
        return table


def changes_field(event: Event) -> bool:
    return isinstance(event, Switch) and event.field is not None


def _size_at(x: Array, size: Any, name: str, times: Array) -> Array:
    return (_per_time(size(x), name, times) if callable(size) else size).astype(x.dtype)
