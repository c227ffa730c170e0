"""Trace an `ODEModel` into the `System` that the engines solve."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.errors import ConcretizationTypeError, TracerArrayConversionError
from jaxtyping import Array

from jaxuq.engines.snapshot import Recorder, Traced
from jaxuq.engines.system import Setup, System
from jaxuq.models.events import changes_field
from jaxuq.models.moving import Moving
from jaxuq.models.readouts import as_table
from jaxuq.models.states import StateLayout, as_state

VectorField = Callable[[Any, Any, Any], Any]


def describe(model: Any, recorder: Recorder, x: jax.ShapeDtypeStruct) -> System:
    size = x.size - model.carried
    layout = layout_of(model, jax.ShapeDtypeStruct((size,), x.dtype))
    y = jax.ShapeDtypeStruct((layout.size,), x.dtype)
    ys = jax.ShapeDtypeStruct((model.schedule.times.stop.size, layout.size), x.dtype)
    regime, t = jax.ShapeDtypeStruct((), np.int32), jax.ShapeDtypeStruct((), x.dtype)

    def trace(name: str, function: Callable[..., Any], **arguments: Any) -> Traced:
        def on_inputs(model: Any, x: Array, *rest: Array) -> Any:
            return function(layout, model, x[:size] if model.carried else x, *rest)

        return recorder.trace(name, on_inputs, x=x, **arguments)

    at_a_time = partial(trace, regime=regime, t=t, y=y)
    setup = recorder.trace("`y0` or a dose", partial(_set_up, layout), x=x)
    signals, jacobian, react = setup.results.signals, None, None
    if all(hasattr(field, "jacobian") for field in _fields(model)):
        jacobian = at_a_time("`jacobian`", partial(_in_regime, _jacobian))
    field = at_a_time("`field`", _with_events)
    if signals is not None:
        react = trace("`then`", _react, t=t, y=y, old=signals, new=signals)
    return System(setup, field, jacobian, trace("`observe`", _outputs, ys=ys), react)


def given_state(model: Any, x: Array) -> Any:
    """The model's `y0` at this x. For a steady state that is the guess."""
    y0 = as_state(model.y0(x), "y0", finite=False) if callable(model.y0) else model.y0
    return jax.tree.map(lambda array: array.astype(x.dtype), y0)


def layout_of(model: Any, x: Array | jax.ShapeDtypeStruct) -> StateLayout:
    # JAX would remember the shapes of a function that it has seen, so this one is new.
    return StateLayout(jax.eval_shape(lambda x: given_state(model, x), x))


def flat_atol(atol: Any, layout: StateLayout, dtype: Any) -> Array | None:
    if atol is None:
        return None
    if not eqx.is_array(atol) or atol.ndim > 1 or layout.is_keyed and atol.size > 1:
        atol = layout.ravel(atol, "`atol`", dtype)
    if atol.size not in (1, layout.size):
        raise ValueError(f"`atol` has {atol.size} values, but `y0` has {layout.size}.")
    return atol.astype(dtype)


def _set_up(layout: StateLayout, model: Any, x: Array) -> Setup:
    if model.carried:
        x, y0 = x[: -model.carried], x[-model.carried :]
    else:
        y0 = layout.ravel(given_state(model, x), "`y0`", x.dtype)
    moving, atol = _moving(layout, model, x), flat_atol(model.atol, layout, x.dtype)
    if model.schedule.moving:
        y0 = jnp.where(moving.are_valid(), y0, jnp.nan)
    signals = moving.first_signals() if moving.reacts else None
    return Setup(y0, atol, model.schedule.segments(x, layout), signals)


def _moving(layout: StateLayout, model: Any, x: Array) -> Moving:
    return Moving(model.schedule, layout, model.steady and model.steady.period, x)


def _with_events(
    layout: StateLayout, model: Any, x: Array, regime: Array, t: Array, y: Array
) -> Any:
    moving = _moving(layout, model, x)
    slope = moving.with_inflow(_in_regime(slope_of, layout, model, x, regime, t, y), t)
    return (slope, moving.doses(t), moving.triggers(t, y)) if moving.reacts else slope


def _react(layout: StateLayout, model: Any, x: Array, *arguments: Array) -> Array:
    return _moving(layout, model, x).react(*arguments)


def _fields(model: Any) -> list[Any]:
    """The field of each regime of the schedule."""
    switches: list[Any] = [*filter(changes_field, model.schedule.events + model.schedule.moving)]
    return [model.field, *(switch.field for switch in switches)]


def _in_regime(
    function: Any, layout: StateLayout, model: Any, x: Array, regime: Array, t: Array, y: Array
) -> Array:
    branches = [partial(function, field, layout) for field in _fields(model)]
    return jax.lax.switch(_moving(layout, model, x).regime(regime, t), branches, t, y, x)


def slope_of(field: VectorField, layout: StateLayout, t: Array, y: Array, x: Array) -> Array:
    try:
        slope = field(t, layout.unravel(y), x)
    except (TracerArrayConversionError, ConcretizationTypeError) as error:
        raise TypeError(
            "`field` must be a JAX function: use `jax.numpy` in place of `numpy` and `math`, "
            "and `jnp.where` in place of `if`."
        ) from error
    return layout.ravel(slope, "`field`", y.dtype)


def _jacobian(field: Any, layout: StateLayout, t: Array, y: Array, x: Array) -> Array:
    matrix = jnp.asarray(field.jacobian(t, layout.unravel(y), x), y.dtype)
    if matrix.size != y.size**2:
        raise ValueError(f"`jacobian` gives shape {matrix.shape}, but there are {y.size} states.")
    return matrix.reshape(y.shape * 2)


def observed(model: Any, layout: StateLayout, x: Array, ys: Array) -> Any:
    if model.observe is not None:
        return model.observe(layout.unravel(ys), x)
    # The order of a dictionary is not the one that it was written in, so names go by key.
    names = model.observables
    by_name = names is not None and (layout.is_keyed or set(names) <= set(layout.names))
    return dict(zip(layout.names, ys.T, strict=True)) if by_name else ys


def _outputs(layout: StateLayout, model: Any, x: Array, ys: Array) -> Array:
    table = observed(model, layout, x, ys[model.schedule.readings])
    if model.observables is not None or isinstance(table, Mapping):
        source = "The model" if model.observe is None else "`observe`"
        table = as_table(table, model.ts.size, model.observables, source)
    return jnp.ravel(jnp.asarray(table, x.dtype))
