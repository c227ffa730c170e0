"""A model that solves an ordinary differential equation and reads it at given times."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, get_origin

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.errors import ConcretizationTypeError, TracerArrayConversionError
from jaxtyping import Array, Float

from jaxuq._checks import as_count, as_scalar, as_vector, is_traced, require
from jaxuq.engines.eager import run_alone
from jaxuq.engines.ode import ODETask
from jaxuq.engines.snapshot import Recorder, snapshot
from jaxuq.engines.status import SolveStatus, explain
from jaxuq.engines.system import Setup, System
from jaxuq.engines.task import Runs
from jaxuq.engines.tolerances import rtol_in
from jaxuq.models.base import Driver, Model, ModelLike, replaced
from jaxuq.models.events import Event, as_events, changes_field, require_function
from jaxuq.models.moving import Moving
from jaxuq.models.readouts import Readouts, as_observables, as_table, as_times
from jaxuq.models.schedule import Schedule
from jaxuq.models.states import StateLayout, as_state

VectorField = Callable[[Any, Any, Any], Any]


class ODEModel(Model):
    """The map from inputs x to readings of y′ = `field(t, y, x)`, with y(`t0`) = `y0`.

    `y0` is a vector or any PyTree of arrays, or a function of x that gives one. `model(x)` is
    `observe(ys, x)` flattened, where `ys` has one row for each time in `ts`; by default it is every
    state at every time. `observables` names the columns of that table.

    `solver` is any Diffrax solver for ODEs. The default starts with Tsit5 and hands stiff samples
    to `Rodas5P`. `rtol` defaults to 1e-6, or 1e-5 in float32, and with no `atol` each state is
    judged against its own size. `events` are `Bolus`, `Infusion`, `Switch` and `When` objects. A
    reading at the time of a bolus is taken after it, unless `read` is "before".
    """

    field: VectorField
    y0: Any
    ts: Float[Array, " times"]
    observe: Callable[[Any, Any], Any] | None
    schedule: Schedule
    solver: Any
    atol: Any
    rtol: float | None = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)
    observables: tuple[str, ...] | None = eqx.field(static=True)
    automatic: bool = eqx.field(static=True)
    # With a periodic steady state, the doses of the first period were given in all earlier ones
    # too.
    period: float | None = eqx.field(static=True)

    def __init__(
        self,
        field: VectorField,
        y0: Any,
        ts: Any,
        *,
        observe: Callable[[Any, Any], Any] | None = None,
        t0: Any = 0.0,
        solver: diffrax.AbstractSolver | None = None,
        rtol: float | None = None,
        atol: Any = None,
        max_steps: int = 100_000,
        events: Event | Sequence[Event] = (),
        read: Literal["after", "before"] = "after",
        observables: str | Sequence[str] | None = None,
    ) -> None:
        require_function(field, "field")
        if observe is not None and not callable(observe):
            raise TypeError(f"`observe` must be a function of (ys, x), but is {observe!r}.")
        if read not in ("after", "before"):
            raise ValueError(f'`read` must be "after" or "before", but is {read!r}.')
        self.field, self.observe, self.period = field, observe, None
        self.y0 = y0 if callable(y0) else as_state(y0, "y0")
        self.ts = as_times(ts, "ts")
        self.schedule = Schedule(t0, self.ts, as_events(events), read)
        self.solver, self.automatic = _as_solver(solver), solver is None
        self.rtol, self.atol = _as_rtol(rtol), _as_atol(atol)
        self.max_steps = min(as_count(max_steps, "max_steps"), 2**31 - 1)
        if observables is None and observe is None and isinstance(y0, Mapping):
            observables = StateLayout(self.y0).names
        self.observables = as_observables(observables)

    def __call__(self, x: Any) -> Float[Array, " q"]:
        """The readings for one input. A failed solve is an error, or NaN under a transformation."""
        u, status = self.solve(x)
        if isinstance(status, SolveStatus) and status != SolveStatus.OK:
            why = explain([status == kind for kind in SolveStatus])
            raise RuntimeError(f"The model failed at this `x`. {why}")
        return u

    def solve(self, x: Any) -> tuple[Float[Array, " q"], Any]:
        """The readings, NaN on failure, and a `SolveStatus`, or its number in traced code."""
        x = as_vector(x, "x")
        return run_alone(_task(self, jax.ShapeDtypeStruct(x.shape, x.dtype)), x)

    def run(self, x: jax.ShapeDtypeStruct, driver: Driver) -> tuple[Runs, ModelLike]:
        runs = driver(_task(self, x))
        return runs, self if runs.solver is None else replaced(self, solver=runs.solver)

    def readouts(self, x: jax.ShapeDtypeStruct | None = None) -> Readouts | None:
        if self.observables is not None or x is None:
            return Readouts.grid(self.ts, self.observables)
        layout = _layout(self, x)
        ys = jax.ShapeDtypeStruct((self.ts.size, layout.size), x.dtype)
        table = jax.eval_shape(lambda x, ys: _observed(self, layout, x, ys), x, ys)
        # A tuple is joined end to end, and so does not run in order of time.
        if getattr(table, "shape", ())[:1] != self.ts.shape:
            return None
        columns, noun = table.size // self.ts.size, "state" if self.observe is None else "output"
        if self.observe is None and not layout.is_array:
            return Readouts.grid(self.ts, layout.names)
        names = None if columns == 1 else [f"{noun} {column}" for column in range(columns)]
        return Readouts.grid(self.ts, names)

    def named(self, times: int, observables: tuple[str, ...]) -> "ODEModel":
        own = self.observables
        if own is not None and own != observables and set(own) == set(observables):
            raise ValueError(f"`observables` is {observables}, but the model's order is {own}.")
        has_parts = self.observe is not None or not eqx.is_array(self.y0)
        unnamed = own is None and has_parts and times == self.ts.size
        return replaced(self, observables=observables) if unnamed else self

    def relative_error(self, dtype: Any) -> float:
        return rtol_in(dtype, self.rtol)

    def initial_state(self, x: Float[Array, " d"]) -> Any:
        """y(t0), before any bolus at that time."""
        y0 = as_state(self.y0(x), "y0", finite=False) if callable(self.y0) else self.y0
        return jax.tree.map(lambda array: array.astype(x.dtype), y0)


def _task(model: ODEModel, x: jax.ShapeDtypeStruct) -> ODETask:
    # The solver plays no part in the trace, so a model shares it with its resolved copy.
    system, arrays = snapshot(_describe, replaced(model, solver=None), x)
    settings = model.solver, model.automatic, model.rtol, model.max_steps
    return ODETask(x, arrays, partial(_task, model), system, *settings, model.schedule.times)


def _describe(model: ODEModel, recorder: Recorder, x: jax.ShapeDtypeStruct) -> System:
    layout = _layout(model, x)
    y = jax.ShapeDtypeStruct((layout.size,), x.dtype)
    ys = jax.ShapeDtypeStruct((model.schedule.times.stop.size, layout.size), x.dtype)
    regime, t = jax.ShapeDtypeStruct((), np.int32), jax.ShapeDtypeStruct((), x.dtype)
    trace = partial(recorder.trace, x=x)
    at_a_time = partial(trace, regime=regime, t=t, y=y)
    setup = trace("`y0` or a dose", partial(_set_up, layout))
    signals, jacobian, react = setup.results.signals, None, None
    if all(hasattr(field, "jacobian") for field in _fields(model)):
        jacobian = at_a_time("`jacobian`", partial(_in_regime, _jacobian, layout))
    field = at_a_time("`field`", partial(_with_events, layout))
    if signals is not None:
        react = trace("`then`", partial(_react, layout), t=t, y=y, old=signals, new=signals)
    return System(
        setup, field, jacobian, trace("`observe`", partial(_outputs, layout), ys=ys), react
    )


def _layout(model: ODEModel, x: jax.ShapeDtypeStruct) -> StateLayout:
    # JAX would remember the shapes of a function that it has seen, so this one is new.
    return StateLayout(jax.eval_shape(lambda x: model.initial_state(x), x))


def _set_up(layout: StateLayout, model: ODEModel, x: Array) -> Setup:
    y0, atol = layout.ravel(model.initial_state(x), "`y0`", x.dtype), model.atol
    if atol is not None and (
        not eqx.is_array(atol) or atol.ndim > 1 or layout.is_keyed and atol.size > 1
    ):
        atol = layout.ravel(atol, "`atol`", x.dtype)
    if atol is not None and atol.size not in (1, y0.size):
        raise ValueError(f"`atol` has {atol.size} values, but `y0` has {y0.size}.")
    atol = None if atol is None else atol.astype(x.dtype)
    moving = _moving(layout, model, x)
    if model.schedule.moving:
        y0 = jnp.where(moving.are_valid(), y0, jnp.nan)
    signals = moving.first_signals() if moving.reacts else None
    return Setup(y0, atol, model.schedule.segments(x, layout), signals)


def _moving(layout: StateLayout, model: ODEModel, x: Array) -> Moving:
    return Moving(model.schedule, layout, model.period, x)


def _with_events(
    layout: StateLayout, model: ODEModel, x: Array, regime: Array, t: Array, y: Array
) -> Any:
    moving = _moving(layout, model, x)
    slope = moving.with_inflow(_in_regime(_slope, layout, model, x, regime, t, y), t)
    return (slope, moving.doses(t), moving.triggers(t, y)) if moving.reacts else slope


def _react(layout: StateLayout, model: ODEModel, x: Array, *arguments: Array) -> Array:
    return _moving(layout, model, x).react(*arguments)


def _fields(model: ODEModel) -> list[Any]:
    """The field of each regime of the schedule."""
    switches: list[Any] = [*filter(changes_field, model.schedule.events + model.schedule.moving)]
    return [model.field, *(switch.field for switch in switches)]


def _in_regime(
    function: Any, layout: StateLayout, model: ODEModel, x: Array, regime: Array, t: Array, y: Array
) -> Array:
    branches = [partial(function, field, layout) for field in _fields(model)]
    return jax.lax.switch(_moving(layout, model, x).regime(regime, t), branches, t, y, x)


def _slope(field: VectorField, layout: StateLayout, t: Array, y: Array, x: Array) -> Array:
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


def _observed(model: ODEModel, layout: StateLayout, x: Array, ys: Array) -> Any:
    if model.observe is not None:
        return model.observe(layout.unravel(ys), x)
    # The order of a dictionary is not the one that it was written in, so names go by key.
    names = model.observables
    by_name = names is not None and (layout.is_keyed or set(names) <= set(layout.names))
    return dict(zip(layout.names, ys.T, strict=True)) if by_name else ys


def _outputs(layout: StateLayout, model: ODEModel, x: Array, ys: Array) -> Array:
    table = _observed(model, layout, x, ys[model.schedule.readings])
    if model.observables is not None or isinstance(table, Mapping):
        source = "The model" if model.observe is None else "`observe`"
        table = as_table(table, model.ts.size, model.observables, source)
    return jnp.ravel(jnp.asarray(table, x.dtype))


def _as_solver(solver: Any) -> Any:
    if solver is not None and not isinstance(solver, diffrax.AbstractSolver):
        raise TypeError(
            f"`solver` must be a Diffrax solver, such as `diffrax.Tsit5()`, but is {solver!r}."
        )
    stochastic = isinstance(solver, diffrax.AbstractItoSolver | diffrax.AbstractStratonovichSolver)
    if stochastic and get_origin(solver.term_structure) is diffrax.MultiTerm:
        raise TypeError(f"`solver` is {type(solver).__name__}, which solves only SDEs.")
    return solver


def _as_rtol(rtol: Any) -> float | None:
    if rtol is None:
        return None
    if is_traced(rtol):
        raise TypeError("`rtol` must be a plain number, not one that is traced.")
    with jax.ensure_compile_time_eval():
        if not 0 < float(as_scalar(rtol, "rtol")) < 1:
            raise ValueError(f"`rtol` must lie between 0 and 1, but is {rtol}.")
    return float(rtol)


def _as_atol(atol: Any) -> Any:
    if atol is None:
        return None
    return jax.tree.map(
        lambda array: require(array >= 0, "`atol` must not be negative.", array),
        as_state(atol, "atol"),
    )
