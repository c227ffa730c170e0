"""A model that solves an ordinary differential equation and reads it at given times."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, get_origin

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxuq._checks import as_count, as_scalar, as_vector, is_traced, require
from jaxuq.engines.eager import run_alone
from jaxuq.engines.ode import ODETask
from jaxuq.engines.retry import STIFF
from jaxuq.engines.snapshot import Recorder, Traced, snapshot
from jaxuq.engines.status import SolveStatus, explain
from jaxuq.engines.task import ComposedTask, Runs, Task
from jaxuq.engines.tolerances import is_attainable, rtol_in
from jaxuq.models.base import Driver, Grid, Model, ModelLike, replaced
from jaxuq.models.describe import (
    VectorField,
    describe,
    flat_atol,
    given_state,
    layout_of,
    observed,
    slope_of,
)
from jaxuq.models.events import Event, as_events, require_function
from jaxuq.models.readouts import Readouts, as_observables, as_times
from jaxuq.models.schedule import Schedule
from jaxuq.models.states import StateLayout, as_state
from jaxuq.models.steady import SteadyState, at_rest, periodic


class ODEModel(Model):
    """The map from inputs x to readings of y′ = `field(t, y, x)`, with y(`t0`) = `y0`.

    `y0` is a vector or any PyTree of arrays, a function of x that gives one, or a `SteadyState`.
    `model(x)` is `observe(ys, x)` flattened, where `ys` has one row for each time in `ts`; by
    default it is every state at every time. `observables` names the columns of that table.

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
    # With a steady state, `y0` is its guess, and `cycle` is the schedule of one period.
    steady: SteadyState | None
    cycle: Schedule | None
    # How many of the last inputs are the initial state. It is zero except inside a steady state.
    carried: int = eqx.field(static=True)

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
        self.field, self.observe, self.carried = field, observe, 0
        self.steady = self.cycle = None
        if isinstance(y0, SteadyState):
            self.steady, y0 = y0, y0.guess
            if self.steady.period is not None:
                end = as_times(t0, "t0") + self.steady.period
                self.cycle = Schedule(t0, end, as_events(events), "before")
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
        return runs, replaced(self, **runs.chosen) if runs.chosen else self

    def readouts(self, x: jax.ShapeDtypeStruct | None = None) -> Readouts | None:
        if self.observables is not None or x is None:
            return Readouts.grid(self.ts, self.observables)
        layout = layout_of(self, x)
        ys = jax.ShapeDtypeStruct((self.ts.size, layout.size), x.dtype)
        table = jax.eval_shape(lambda x, ys: observed(self, layout, x, ys), x, ys)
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

    def at_more_times(self, grid: Grid) -> "ODEModel":
        own, ts = self.schedule, np.asarray(self.ts)
        t0, of_events = float(own.times.start[0]), np.delete(own.times.stop, own.readings)
        ts = np.union1d(ts, grid(t0, ts, of_events))
        return replaced(self, ts=ts, schedule=Schedule(t0, ts, own.events + own.moving, own.read))

    def relative_error(self, dtype: Any) -> float:
        return rtol_in(dtype, self.rtol)

    def initial_state(self, x: Float[Array, " d"]) -> Any:
        """y(t0), before any bolus at that time."""
        if self.steady is None:
            return given_state(self, x)
        y0, status = _steady_state(self, x)
        return layout_of(self, x).unravel(jnp.where(status == SolveStatus.OK, y0, jnp.nan))


def _task(model: ODEModel, x: jax.ShapeDtypeStruct) -> Task:
    if model.steady is not None and not model.carried:
        # An eager call runs in float64 whatever this trace holds.
        is_traceable = is_attainable(model.rtol, x.dtype)
        # Inside a function, the model's arrays stay concrete, as the fused kernel needs its
        # indices.
        solve = partial(_from_steady_state, model if is_traceable else replaced(model, rtol=None))
        traced, arrays = snapshot(_describe_composed, solve, x)
        return ComposedTask(x, arrays, partial(_task, model), traced, model.rtol)
    # The solver's settings play no part in the trace, so a model shares it with its resolved copy.
    system, arrays = snapshot(describe, replaced(model, solver=None, rtol=None), x)
    settings = model.solver, model.automatic, model.rtol, model.max_steps
    return ODETask(x, arrays, partial(_task, model), system, *settings, model.schedule.times)


def _describe_composed(solve: Any, recorder: Recorder, x: jax.ShapeDtypeStruct) -> Traced:
    return recorder.trace("`model`", lambda solve, x: solve(x), x=x)


def _from_steady_state(model: ODEModel, x: Array) -> tuple[Array, Array]:
    y0, found = _steady_state(model, x)
    y0 = jnp.where(found == SolveStatus.OK, y0, jnp.nan)
    u, status = replaced(model, carried=y0.size).solve(jnp.append(x, y0))
    return u, jnp.where(found == SolveStatus.OK, status, found)


def _steady_state(model: ODEModel, x: Array) -> tuple[Array, Array]:
    """The flat steady state and a `SolveStatus`. Each flow is another ODE model."""
    assert model.steady is not None
    layout, times = layout_of(model, x), model.schedule.times
    guess = layout.ravel(given_state(model, x), "`guess`", x.dtype)
    field, rtol = model.steady.field or model.field, rtol_in(x.dtype, model.rtol)
    if (cycle := model.cycle) is not None:
        bare = {"observe": None, "observables": None, "ts": cycle.times.stop[-1:]}
        period = replaced(model, field=field, schedule=cycle, carried=guess.size, **bare)
        return periodic(lambda x, y: period.solve(jnp.append(x, y)), x, guess, rtol)

    # Its input is x, the state, and the length of time, which is scaled to one.
    def scaled(t: Array, y: Array, z: Array) -> Array:
        return z[-1] * slope_of(field, layout, times.start[0].astype(z.dtype), y, z[:size])

    size, atol = x.size, flat_atol(model.atol, layout, x.dtype)
    settings = {"solver": STIFF, "rtol": model.rtol, "atol": atol, "max_steps": model.max_steps}
    rest = ODEModel(scaled, lambda z: z[size:-1], 1.0, **settings)
    slope = partial(slope_of, field, layout, jnp.asarray(times.start[0], x.dtype), x=x)
    duration = times.time_left[0]
    return at_rest(lambda *parts: rest.solve(jnp.hstack(parts)), slope, x, guess, duration, rtol)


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
