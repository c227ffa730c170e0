"""Events whose times the solve finds: those that depend on x, long series, and every `When`.

Each is written as comparisons on t or y, which the engines locate as they do those in any field.
An infusion or a switch changes the slope. A bolus counts its doses so far, and a `When` gives its
trigger. Those are the *signals*, and `react` changes the state when one rises.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxuq.models.events import (
    Bolus,
    Dose,
    Infusion,
    Switch,
    When,
    changes_field,
    size_at,
    times_at,
)
from jaxuq.models.schedule import Schedule
from jaxuq.models.states import StateLayout


class Moving(NamedTuple):
    """The moving events at one x.

    With a `period`, the doses of the first period were also given in every earlier one. Some of
    those may come after t0, if they are lagged, and some infusions may still run.
    """

    schedule: Schedule
    layout: StateLayout
    period: float | None
    x: Array

    @property
    def reacts(self) -> bool:
        return bool(self._of(Bolus | When) or self._marks())

    def _of(self, kind: Any) -> list[Any]:
        return [event for event in self.schedule.moving if isinstance(event, kind)]

    def _marks(self) -> list[Switch]:
        """A switch with no field is counted as a bolus is, which is what ends a step there."""
        return [switch for switch in self._of(Switch) if not changes_field(switch)]

    def regime(self, fixed: Array, t: Array) -> Array:
        """The number of the field that holds at t."""
        regime, latest = None, -jnp.inf
        for number, switch in enumerate(filter(changes_field, self._of(Switch)), 1):
            (times,) = times_at(switch, self.x)
            since = jnp.where(t >= times, times, -jnp.inf).max()
            is_latest = (since >= latest) & (since > -jnp.inf)
            regime = jnp.where(is_latest, np.int32(number), 0 if regime is None else regime)
            latest = jnp.maximum(latest, since)
        return fixed if regime is None else regime

    def with_inflow(self, slope: Array, t: Array) -> Array:
        earlier = [e for e in self.schedule.events if self.period and isinstance(e, Infusion)]
        for dose, is_fixed in (
            *((e, False) for e in self._of(Infusion)),
            *((e, True) for e in earlier),
        ):
            start, stop = times_at(dose, self.x)
            running = self._to_come(dose, stop, t) - self._to_come(dose, start, t)
            if not is_fixed:
                running += _so_far(dose, start, t) - _so_far(dose, stop, t)
            inflow = (running * size_at(dose, self.x, start)).sum()
            slope = slope.at[self.layout.position(dose.state)].add(inflow)
        return slope

    def doses(self, t: Array, before: bool = False) -> Array:
        """How often each time of each bolus has come by t, or just `before` it, plus a constant."""
        before |= self.schedule.read == "before"
        counts = [jnp.zeros(0, t.dtype)]
        for dose in self._of(Bolus):
            (times,) = times_at(dose, self.x)
            counts.append(_so_far(dose, times, t, before) - self._to_come(dose, times, t, before))
        counts += [(t >= times_at(mark, self.x)[0]).astype(t.dtype) for mark in self._marks()]
        return jnp.concatenate(counts)

    def triggers(self, t: Array, y: Array) -> Array:
        values = [jnp.asarray(e.trigger(t, self.layout.unravel(y), self.x)) for e in self._of(When)]
        for value in values:
            if value.dtype != bool or value.size != 1:
                raise TypeError(
                    "`trigger` must give one comparison, such as `y[0] > 1`, but gives "
                    f"{value.dtype} of shape {value.shape}."
                )
        return jnp.array([value.reshape(()) for value in values], t.dtype)

    def first_signals(self) -> Array:
        t0 = self.schedule.times.start[0].astype(self.x.dtype)
        triggers = [0 if event.at_start else np.inf for event in self._of(When)]
        return jnp.append(self.doses(t0, before=True), jnp.array(triggers, t0.dtype))

    def react(self, t: Array, y: Array, old: Array, new: Array) -> Array:
        first = 0
        for dose in self._of(Bolus):
            sizes = size_at(dose, self.x, times_at(dose, self.x)[0])
            own = slice(first, first := first + sizes.size)
            y = y.at[self.layout.position(dose.state)].add(((new[own] - old[own]) * sizes).sum())
        whens = self._of(When)
        for place, event in enumerate(whens, len(new) - len(whens)):
            state = event.then(t, self.layout.unravel(y), self.x)
            y = jnp.where(new[place] > old[place], self.layout.ravel(state, "`then`", y.dtype), y)
        return y

    def are_valid(self) -> Any:
        """Whether no time is before t0 or NaN, and no infusion stops before it starts."""
        t0, valid = self.schedule.times.start[0].astype(self.x.dtype), True
        for event in self._of(Dose | Switch):
            times = times_at(event, self.x)
            valid &= ((times[0] >= _nudged(t0, False)) & (times[-1] >= times[0])).all()
        return valid

    def _to_come(self, dose: Dose, times: Array, t: Array, before: bool = False) -> Any:
        """How many repeats of these times, from the periods before the first, lie after t."""
        if self.period is None:
            return jnp.zeros_like(times)
        repeats = math.ceil(self.period / dose.every - 1e-9) if dose.every else 1
        offsets = (dose.every or 0) * np.arange(min(repeats, dose.count or repeats))[:, None]
        offsets = offsets.astype(t.dtype)
        in_first = times_at(dose, self.x)[0] + offsets < _nudged(
            self._first_dose() + self.period, False
        )
        periods = (_nudged(times + offsets, before) - t) / self.period
        later = jnp.floor(periods) if before else jnp.ceil(periods) - 1
        return jnp.where(in_first & (later > 0), later, 0).sum(0)

    def _first_dose(self) -> Array:
        """A lag may be of any length, so with one the first period starts at the earliest dose."""
        doses: Sequence[Any] = [e for e in self.schedule.events if isinstance(e, Dose)]
        start = self.schedule.times.start[0].astype(self.x.dtype)
        if moving := self._of(Dose):
            start = jnp.concatenate([times_at(e, self.x)[0] for e in (*doses, *moving)]).min()
        return start


def _so_far(dose: Dose, times: Array, t: Array, before: bool = False) -> Array:
    """How often each of these times has come by t, or just `before` it."""
    times = _nudged(times, before)
    if dose.every is None:
        return (t > times if before else t >= times).astype(t.dtype)
    intervals = (t - times) / _nudged(jnp.asarray(dose.every, t.dtype), before)
    count = jnp.ceil(intervals) if before else jnp.floor(intervals) + 1
    return jnp.clip(count, 0, dose.count)


def _nudged(times: Array, later: bool) -> Array:
    """Move times by their rounding, so that a reading at the same time is on the intended side."""
    return times + (2 if later else -2) * jnp.finfo(times.dtype).eps * jnp.abs(times)
