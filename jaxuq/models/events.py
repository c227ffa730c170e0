"""Doses, changes of regime and resets, as users describe them."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from jaxuq._checks import as_count, as_floats, as_vector, is_traced, require
from jaxuq.models.readouts import as_times


def as_interval(value: Any, name: str) -> float | None:
    """A positive length of time, in float64."""
    if value is None:
        return None
    if is_traced(value) or callable(value):
        raise TypeError(f"`{name}` must be a plain number, not one that is traced or depends on x.")
    if (times := as_times(value, name)).size > 1 or times[0] <= 0:
        raise ValueError(f"`{name}` must be one positive number, but is {value!r}.")
    return float(times[0])


def _as_time(value: Any, name: str) -> Any:
    if not callable(value):
        return as_times(value, name)
    with contextlib.suppress(ValueError):  # Some built-in functions have no signature.
        try:
            inspect.signature(value).bind("x")
        except TypeError:
            raise TypeError(
                f"`{name}` must be a number or a function of x alone. To change the state at a "
                "threshold, use `When(trigger, then)`. To change the field there, write the "
                "condition into it, as in `jnp.where(y[0] > 2, above, below)`."
            ) from None
    return value


def _as_size(value: Any, name: str, times: Any) -> Any:
    if callable(value):
        return value
    return as_vector(value, name) if callable(times) else _per_time(value, name, times)


def _per_time(value: Any, name: str, times: Array) -> Float[Array, " times"]:
    values = as_vector(value, name)
    if values.size not in (1, times.size):
        raise ValueError(f"`{name}` has {values.size} values, but there are {times.size} times.")
    return values


def _as_state(state: Any) -> int | str:
    return state if isinstance(state, str) else as_count(state, "state", minimum=0)


def _as_repeats(every: Any, count: Any) -> tuple[float | None, int | None]:
    if every is None and count is not None:
        raise ValueError("`count` needs `every`, the interval between the doses.")
    return as_interval(every, "every"), None if count is None else as_count(count, "count")


class Bolus(eqx.Module):
    """Add `amount` to one `state` at each `time`.

    `time` and `amount` are numbers, vectors, or functions of x that give either. `state` is a
    position, or a name: a key of a dictionary of states, or a species of a reaction network. With
    `every`, each dose is repeated at that interval: `count` times in all, or else without end.
    """

    time: Any
    amount: Any
    state: int | str
    every: float | None = eqx.field(static=True)
    count: int | None = eqx.field(static=True)

    def __init__(
        self, time: Any, amount: Any, state: int | str = 0, *, every: Any = None, count: Any = None
    ) -> None:
        self.time, self.state = _as_time(time, "time"), _as_state(state)
        self.amount = _as_size(amount, "amount", self.time)
        self.every, self.count = _as_repeats(every, count)


class Infusion(eqx.Module):
    """Add `rate` to the derivative of one `state`, from each `start` to its `stop`.

    Its times, `rate`, `state`, `every` and `count` are given as a Bolus's are.
    """

    start: Any
    stop: Any
    rate: Any
    state: int | str
    every: float | None = eqx.field(static=True)
    count: int | None = eqx.field(static=True)

    def __init__(
        self,
        start: Any,
        stop: Any,
        rate: Any,
        state: int | str = 0,
        *,
        every: Any = None,
        count: Any = None,
    ) -> None:
        start, stop = _as_time(start, "start"), _as_time(stop, "stop")
        if not (callable(start) or callable(stop)):
            _require_pairs(start, stop)
            stop = require(stop > start, "`stop` must be later than `start`.", stop)
        self.start, self.stop, self.state = start, stop, _as_state(state)
        self.rate = _as_size(rate, "rate", start)
        self.every, self.count = _as_repeats(every, count)


def _require_pairs(start: Any, stop: Any) -> None:
    if start.size != stop.size:
        raise ValueError(f"`start` has {start.size} times, but `stop` has {stop.size}.")


class Switch(eqx.Module):
    """From `time` on, follow another `field(t, y, x)`. `time` may be a function of x.

    With no `field`, it only makes a step end at that time.
    """

    time: Any
    field: Callable[..., Any] | None

    def __init__(self, time: Any, field: Callable[..., Any] | None = None) -> None:
        if field is not None:
            require_function(field, "field")
        self.time, self.field = _as_time(time, "time"), field


class When(eqx.Module):
    """When `trigger(t, y, x)`, a comparison, turns true, the state becomes `then(t, y, x)`.

    It fires again each time that the trigger has been false and turns true. If the trigger is
    already true at `t0`, it fires there only with `at_start`. Those that fire at one instant act in
    the order given, each on the state that the one before left.
    """

    trigger: Callable[..., Any]
    then: Callable[..., Any]
    at_start: bool = eqx.field(static=True)

    def __init__(self, trigger: Any, then: Any, *, at_start: bool = False) -> None:
        self.trigger = require_function(trigger, "trigger")
        self.then, self.at_start = require_function(then, "then"), bool(at_start)


Dose = Bolus | Infusion
Event = Bolus | Infusion | Switch | When


def require_function(function: Any, name: str) -> Callable[..., Any]:
    if not callable(function):
        raise TypeError(f"`{name}` must be a function of (t, y, x), but is {function!r}.")
    return function


def as_events(events: Any) -> tuple[Event, ...]:
    events = tuple(events) if isinstance(events, list | tuple) else (events,)
    for event in events:
        if not isinstance(event, Event):
            raise TypeError(
                f"`events` must be Bolus, Infusion, Switch or When objects, not {event!r}."
            )
    return events


def changes_field(event: Event) -> bool:
    return isinstance(event, Switch) and event.field is not None


def times_of(event: Dose | Switch) -> tuple[Any, ...]:
    """An infusion's starts and stops, or another event's times, as they were given."""
    return (event.start, event.stop) if isinstance(event, Infusion) else (event.time,)


def times_at(event: Dose | Switch, x: Array) -> list[Array]:
    """The same, as vectors for this x."""
    names = ("start", "stop") if isinstance(event, Infusion) else ("time",)
    times = [
        as_vector(time(x), name, finite=False) if callable(time) else time
        for time, name in zip(times_of(event), names, strict=True)
    ]
    _require_pairs(times[0], times[-1])
    return [as_floats(time, "time", finite=False).astype(x.dtype) for time in times]


def size_at(dose: Dose, x: Array, times: Any) -> Array:
    """A dose's amounts or rates for this x, one for each of its `times`."""
    size, name = (dose.amount, "amount") if isinstance(dose, Bolus) else (dose.rate, "rate")
    sizes = _per_time(size(x) if callable(size) else size, name, times).astype(x.dtype)
    return sizes * np.ones(times.size, x.dtype)
