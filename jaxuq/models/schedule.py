"""The stops of a solve that are known beforehand: its readings, and the events at fixed times."""

import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxuq._checks import is_traced, require
from jaxuq.engines.system import Segment
from jaxuq.models.events import Bolus, Event, Infusion, When, changes_field, size_at, times_of
from jaxuq.models.readouts import as_times
from jaxuq.models.states import StateLayout

# A longer series of doses is counted as the solve goes, which needs no table.
_MOST_LISTED = 2000


class Schedule(eqx.Module):
    """The times at which a solve stops: every reading and every fixed event, in order.

    Segment i runs from stop i − 1 to stop i, and may have length zero. Reading j is the state after
    segment `readings[j]`. All arithmetic on times is in float64, unless they are traced. The events
    that are `moving` have no stops, since the solve itself finds their times.
    """

    # The `Segment` of each, with no doses yet, since those may depend on x.
    times: Segment
    readings: Int[Array, " times"]
    events: tuple[Any, ...]
    moving: tuple[Event, ...]
    read: str = eqx.field(static=True)
    _segments_of_events: tuple[Int[Array, " times"], ...]

    def __init__(self, t0: Any, ts: Any, events: Sequence[Event], read: str) -> None:
        if (t0 := as_times(t0, "t0")).size > 1:
            raise ValueError(f"`t0` must be one number, but has shape {t0.shape}.")
        listed = [_listed(event, ts) for event in events]
        if any(changes_field(e) and own is None for e, own in zip(events, listed, strict=True)):
            # Which field holds then depends on the order of all the switches.
            listed = [None if changes_field(e) else a for e, a in zip(events, listed, strict=True)]
        self.moving = tuple(e for e, own in zip(events, listed, strict=True) if own is None)
        events = [e for e, own in zip(events, listed, strict=True) if own is not None]
        given = [own for own in listed if own is not None]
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
        self.events, self._segments_of_events, self.read = tuple(events), tuple(segments), read

    def segments(self, x: Array, layout: StateLayout) -> Segment:
        """Every segment, with its doses at this x."""
        *times, regimes, _, _ = self.times
        inflows, jumps = (self._doses(kind, x, layout) for kind in (Infusion, Bolus))
        start, stop, length, time_left = (column.astype(x.dtype) for column in times)
        return Segment(start, stop, length, time_left, regimes.astype(np.int32), inflows, jumps)

    def _doses(self, kind: Any, x: Array, layout: StateLayout) -> Float[Array, "segments n"] | None:
        """What the events of one kind add in each segment. None if there is no such event."""
        if not any(isinstance(event, kind) for event in self.events):
            return None
        table = jnp.zeros((self.times.stop.size, layout.size), x.dtype)
        for event, at in zip(self.events, self._segments_of_events, strict=True):
            if not isinstance(event, kind):
                continue
            state, given = layout.position(event.state), times_of(event)
            sizes = size_at(event, x, given[0])
            sizes = jnp.tile(sizes, at.size // len(given) // sizes.size)
            if kind is Bolus:
                table = table.at[at, state].add(sizes)
            else:
                segment, (first, last) = jnp.arange(len(table))[:, None], at.reshape(2, -1)
                running = (first < segment) & (segment <= last)
                table = table.at[:, state].add(jnp.where(running, sizes, 0).sum(1))
        return table


def _listed(event: Event, ts: Any) -> tuple[Any, ...] | None:
    """An event's times with their repeats, or None if they cannot be listed beforehand."""
    if isinstance(event, When) or any(map(callable, given := times_of(event))):
        return None
    if (every := getattr(event, "every", None)) is None:
        return given
    count = getattr(event, "count", None) or math.inf
    if not is_traced(ts, given):
        count = min(count, max(math.floor((ts.max() - given[0].min()) / every + 1e-6) + 1, 1))
    # An infusion's table has a row and a column for each dose.
    if count * given[0].size > _MOST_LISTED // len(given) ** 4:
        return None
    return tuple((times + every * np.arange(count)[:, None]).ravel() for times in given)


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
