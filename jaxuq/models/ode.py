"""A model that solves an ordinary differential equation and reads it at given times."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax.errors import ConcretizationTypeError, TracerArrayConversionError
from jaxtyping import Array, Float, Int

from jaxuq._checks import as_count, as_scalar, as_strings, as_vector, is_traced, require
from jaxuq._jax import Packed
from jaxuq.engines.closures import Traced
from jaxuq.engines.integrate import Method
from jaxuq.engines.problem import Problem
from jaxuq.engines.rodas5p import Rodas5P
from jaxuq.engines.solve import solve
from jaxuq.engines.status import Status, explain, tally
from jaxuq.engines.tolerances import Tolerances
from jaxuq.models.base import Model
from jaxuq.models.events import Event, Schedule, changes_field
from jaxuq.models.readouts import Readouts

VectorField = Callable[[Any, Any, Any], Any]

_EXPLICIT, _STIFF = diffrax.Tsit5(), Rodas5P()


class ODEModel(Model):
    """The map from inputs x to readings of y′ = `field(t, y, x)`, with y(`t0`) = `y0`.

    `y0` is a vector or a function of x. `model(x)` is `observe(ys, x)` flattened, where `ys` has
    one row for each time in `ts`; by default it is every state at every time. `observables` names
    the columns of that table.

    `solver` is any Diffrax solver. The default starts with Tsit5 and hands stiff samples to
    `Rodas5P`. `rtol` defaults to 1e-6, or 1e-5 in float32, and with no `atol` each state is judged
    against its own size. `events` are `Bolus`, `Infusion` and `Switch` objects. A reading at the
    time of a bolus is taken after it, unless `read` is "before".
    """

    field: VectorField
    y0: Any
    ts: Float[Array, " times"]
    observe: Callable[[Any, Any], Any] | None
    schedule: Schedule
    solver: Any
    atol: Float[Array, " states"] | None
    rtol: float | None = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)
    observables: tuple[str, ...] | None = eqx.field(static=True)
    automatic: bool = eqx.field(static=True)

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
        if not callable(field):
            raise TypeError(f"`field` must be a function of (t, y, x), but is {field!r}.")
        if observe is not None and not callable(observe):
            raise TypeError(f"`observe` must be a function of (ys, x), but is {observe!r}.")
        if solver is not None and not isinstance(solver, diffrax.AbstractSolver):
            raise TypeError(
                f"`solver` must be a Diffrax solver, such as `diffrax.Tsit5()`, but is {solver!r}."
            )
        if read not in ("after", "before"):
            raise ValueError(f'`read` must be "after" or "before", but is {read!r}.')
        self.field, self.observe = field, observe
        self.y0 = y0 if callable(y0) else as_vector(y0, "y0")
        self.ts = as_vector(ts, "ts")
        self.schedule = Schedule(t0, self.ts, as_events(events), read)
        self.solver, self.automatic = solver, solver is None
        self.rtol, self.atol = _as_rtol(rtol), _as_atol(atol)
        self.max_steps = min(as_count(max_steps, "max_steps"), 2**31 - 1)
        self.observables = _as_observables(observables)

    def __call__(self, x: Any) -> Float[Array, " q"]:
        """The readings for one input. A failed solve is an error, or NaN under a transformation."""
        u, status = _solve_one(Packed(self), as_vector(x, "x"))
        if not is_traced(u, status) and int(status) != Status.OK:
            why = explain(tally(status).tolist(), u.dtype)
            raise RuntimeError(f"The model failed at this `x`. {why}")
        return u

    def readouts(self, x: jax.ShapeDtypeStruct | None = None) -> Readouts | None:
        if self.observables is not None or x is None:
            return Readouts.grid(self.ts, self.observables)

        def table(x: Array) -> Array:
            ys = jnp.tile(self.initial_state(x), (self.ts.size, 1))
            return jnp.asarray(ys if self.observe is None else self.observe(ys, x))

        if (shape := jax.eval_shape(table, x)).shape[:1] != self.ts.shape:
            return None
        columns, noun = shape.size // self.ts.size, "state" if self.observe is None else "output"
        names = None if columns == 1 else [f"{noun} {column}" for column in range(columns)]
        return Readouts.grid(self.ts, names)

    def relative_error(self, dtype: Any) -> float:
        return self.tolerances(dtype).rtol

    def solve(
        self, x: Float[Array, " d"], only: int | None = None
    ) -> tuple[Float[Array, " q"], Int[Array, ""]]:
        """The readings, NaN on failure, and a `Status`. `only` picks one of `methods`."""
        methods = self.methods if only is None else (self.methods[only],)
        ys, status = solve(self._problem(x), methods, self.tolerances(x.dtype))
        return self.finish(ys[self.schedule.readings], status, x)

    def finish(
        self, ys: Float[Array, "times states"], status: Int[Array, ""], x: Float[Array, " d"]
    ) -> tuple[Float[Array, " q"], Int[Array, ""]]:
        """Turn the states at `ts` and the solver's status into what `solve` returns."""
        table = jnp.asarray(ys if self.observe is None else self.observe(ys, x), x.dtype)
        u = jnp.ravel(table)
        if self.observables is not None and table.squeeze().ndim > 1 and len(table) != self.ts.size:
            raise ValueError(
                f"`observe` gives shape {table.shape}, but with `observables` it needs a row for "
                f"each of the {self.ts.size} times."
            )
        if self.observables is not None and u.size != self.ts.size * len(self.observables):
            raise ValueError(
                f"`observables` has {len(self.observables)} names for each of {self.ts.size} "
                f"times, but the model gives {u.size} values."
            )
        unusable = (status == Status.OK) & ~jnp.isfinite(u).all()
        status = jnp.where(unusable, jnp.int32(Status.BAD_OUTPUT), status)
        return jnp.where(status == Status.OK, u, jnp.nan), status

    @property
    def methods(self) -> tuple[Method, ...]:
        """The solvers that a sample goes through until one succeeds."""
        if self.automatic and not isinstance(self.solver, Rodas5P):
            return Method(_EXPLICIT, self.max_steps, True), Method(_STIFF, self.max_steps)
        return (Method(self.solver, self.max_steps),)

    @property
    def fields(self) -> tuple[VectorField, ...]:
        """The field of each regime of the `schedule`."""
        switches: list[Any] = [event for event in self.schedule.events if changes_field(event)]
        return self.field, *(switch.field for switch in switches)

    def resolved(self, stiff: bool) -> "ODEModel":
        """This model with its default solver chosen. Tsit5 still hands over its stiff samples."""
        solver = _STIFF if stiff else _EXPLICIT
        return eqx.tree_at(lambda model: model.solver, self, solver, is_leaf=lambda s: s is None)

    def tolerances(self, dtype: Any) -> Tolerances:
        """The error allowed in a step, when computing in `dtype`."""
        return Tolerances.of(self.rtol, self.atol, dtype)

    def initial_state(self, x: Float[Array, " d"]) -> Float[Array, " states"]:
        """y(t0), before any bolus at that time."""
        y0 = as_vector(self.y0(x), "y0", finite=False) if callable(self.y0) else self.y0
        if self.atol is not None and self.atol.size not in (1, y0.size):
            raise ValueError(f"`atol` has {self.atol.size} values, but `y0` has {y0.size}.")
        return y0.astype(x.dtype)

    def outline(self, x: Float[Array, " d"]) -> tuple[Array, Array, Any]:
        """Stand-ins for the readings and the state, and the arrays that a solve would use.

        Tracing this checks the model and finds its shapes, far sooner than tracing `solve`.
        """
        y0, arrays = self.initial_state(x), eqx.filter(self._problem(x), eqx.is_array)
        return self.finish(jnp.tile(y0, (self.ts.size, 1)), jnp.int32(0), x)[0], y0, arrays

    def _problem(self, x: Float[Array, " d"]) -> Problem:
        schedule = self.schedule

        def setup(x: Array) -> tuple[Array, Array | None, Array | None]:
            y0 = self.initial_state(x)
            return y0, schedule.jumps(x, y0.size), schedule.inflows(x, y0.size)

        converted = Traced(setup, x)
        starts, stops = schedule.starts.astype(x.dtype), schedule.stops.astype(x.dtype)
        y = jnp.zeros(jax.eval_shape(converted, x)[0].shape, x.dtype)

        def by_regime(functions: Sequence[Any], shape: tuple[int, ...]) -> Any:
            branches = [checked_field(function, shape) for function in functions]
            return Traced(
                lambda regime, *arguments: jax.lax.switch(regime, branches, *arguments),
                *(schedule.regimes[0], starts[0], y, x),
            )

        jacobians = [getattr(field, "jacobian", None) for field in self.fields]
        jacobian = by_regime(jacobians, y.shape * 2) if all(jacobians) else None
        field = by_regime(self.fields, y.shape)
        return Problem(converted, field, jacobian, starts, stops, schedule.regimes, x)


@jax.jit
def _solve_one(model: Packed[ODEModel], x: Array) -> tuple[Array, Array]:
    return model.unpack().solve(x)


def checked_field(field: VectorField, shape: tuple[int, ...]) -> VectorField:
    def call(t: Array, y: Array, x: Array) -> Array:
        try:
            value = jnp.asarray(field(t, y, x))
        except (TracerArrayConversionError, ConcretizationTypeError) as error:
            raise TypeError(
                "`field` must be a JAX function: use `jax.numpy` in place of `numpy` and `math`, "
                "and `jnp.where` in place of `if`."
            ) from error
        if jnp.iscomplexobj(value):
            raise TypeError("`field` must be real: make real and imaginary parts separate states.")
        if value.shape != shape and not value.size == y.size == 1:
            raise ValueError(f"`field` gives shape {value.shape}, but `y0` calls for {shape}.")
        return value.reshape(shape).astype(y.dtype)

    return call


def as_events(events: Any) -> tuple[Event, ...]:
    events = tuple(events) if isinstance(events, list | tuple) else (events,)
    for event in events:
        if not isinstance(event, Event):
            raise TypeError(f"`events` must be Bolus, Infusion or Switch objects, not {event!r}.")
    return events


def _as_rtol(rtol: Any) -> float | None:
    if rtol is None:
        return None
    if is_traced(rtol):
        raise TypeError("`rtol` must be a plain number, not one that is traced.")
    with jax.ensure_compile_time_eval():
        if not 0 < float(as_scalar(rtol, "rtol")) < 1:
            raise ValueError(f"`rtol` must lie between 0 and 1, but is {rtol}.")
    return float(rtol)


def _as_atol(atol: Any) -> Array | None:
    if atol is None:
        return None
    atol = as_vector(atol, "atol")
    return require(atol >= 0, "`atol` must not be negative.", atol)


def _as_observables(names: Any) -> tuple[str, ...] | None:
    if names is None:
        return None
    names = as_strings(names, "observables")
    if not all(isinstance(name, str) for name in names) or not 0 < len(set(names)) == len(names):
        raise ValueError(f"`observables` must be distinct strings, but is {names!r}.")
    return tuple(map(str, names))
