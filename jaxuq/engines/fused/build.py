"""The program that takes one input of an `ODEModel` to its readings and its status.

Only the loops and the stages are written here. The initial state, the step-size control, the
tolerances and the readings are traced from the code that the Diffrax path runs, so both paths take
the same steps and fail for the same reasons.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxuq.engines.fused import scalars as s
from jaxuq.engines.fused.parameters import RETRYING, Signature
from jaxuq.engines.fused.program import Program
from jaxuq.engines.fused.scalars import Node, Scalar, Unsupported
from jaxuq.engines.fused.steps import System, Vector, explicit_step, rosenbrock_step
from jaxuq.engines.fused.tracing import evaluate
from jaxuq.engines.integrate import Method, Progress, Segment, time_inside
from jaxuq.engines.rodas5p import Rodas5P
from jaxuq.engines.status import Status
from jaxuq.engines.steps import Trial, is_explicit
from jaxuq.models.ode import ODEModel, checked_field

MAX_STATES = 200
MAX_READINGS = 200_000
# Steps are counted in the working precision.
_MOST_STEPS_IN_FLOAT32 = 2**24


def build(signature: Signature, method: Method, most_to_unroll: int) -> Program:
    """The solve by one method of any model with this signature.

    A step's stages are written out if one takes at most `most_to_unroll` operations.
    """
    if not (is_explicit(method.solver) or type(method.solver) is Rodas5P):
        name = type(method.solver).__name__
        raise Unsupported(f"its solver is {name}, not Rodas5P or an explicit Runge–Kutta method")
    if signature.dtype == np.float32 and method.max_steps > _MOST_STEPS_IN_FLOAT32:
        raise Unsupported(f"in float32 `max_steps` may be at most {_MOST_STEPS_IN_FLOAT32:,}")
    return _Builder(signature, method, Program(signature.dim, most_to_unroll)).write()


class _Builder:
    def __init__(self, signature: Signature, method: Method, program: Program) -> None:
        self.signature, self.method = signature, method
        self.program = program
        self.parameters = signature.scalars(program.shared)
        self.number = jax.ShapeDtypeStruct((), signature.dtype)
        self.whole = jax.ShapeDtypeStruct((), np.int32)
        self.flag = jax.ShapeDtypeStruct((), bool)
        self.y0, self.seed, self.status, jumps, inflows, *schedule = self._trace(_set_up)
        self.size, self.segments = len(self.y0), len(schedule[0])
        if self.size > MAX_STATES:
            raise Unsupported(f"it has {self.size:,} states, and the limit is {MAX_STATES}")
        if self.size * self.segments > MAX_READINGS:
            raise Unsupported(f"it is too large: states × stops is over {MAX_READINGS:,}")
        self.vector = jax.ShapeDtypeStruct((self.size,), signature.dtype)
        self.segment = program.variable(0, "index")
        self.start, self.stop, self.regime = map(self._in_this_segment, schedule)
        self.end = schedule[1][-1]
        self.jump, self.inflow = (
            [
                self._in_this_segment(table[i :: self.size]) if table else 0.0
                for i in range(self.size)
            ]
            for table in (jumps, inflows)
        )
        self.explicit = is_explicit(method.solver)
        self.progress_like = _progress(
            self.number,
            **dict.fromkeys(("steps", "stiff_steps", "status"), self.whole),
            y=self.vector,
            peak=self.vector,
            slope=self.vector if self.explicit else None,
        )
        self.progress = jax.tree.map(self._cells_like, self.progress_like)

    def write(self) -> Program:
        program, progress = self.program, self.progress
        system = self._system()
        history = [program.cells(self.segments) for _ in self.y0]
        readings, status = self._readings(history)
        read = {node.args[0] for node in s.nodes_of([*readings, status]) if node.op == "load"}
        sizes = [abs(y) for y in self.y0]
        self._update(_progress(0.0, y=self.y0, slope=None, peak=sizes, status=self.status))
        with program.repeat_while(self.segment < self.segments):
            program.assign((system.time, 0.0), (system.state, progress.y))
            self._update(self._control(_begin, (self.vector, system.slope)))
            with program.repeat_while(s.anywhere(self._control(Segment.unfinished))):
                self._step(system)
            program.assign((progress.y, list(map(s.add, progress.y, self.jump))))
            pairs = zip(history, progress.y, strict=True)
            program.assign(*((cells[self.segment], y) for cells, y in pairs if cells in read))
            program.assign((self.segment, self.segment + 1))
        program.finish(readings, status)
        return program

    def _step(self, system: System) -> None:
        program, progress = self.program, self.progress
        h, last = program.keep(self._control(Segment.plan))
        if self.explicit:
            tableau, slope = self.method.solver.tableau, progress.slope
            trial = explicit_step(program, system, tableau, progress.elapsed, h, progress.y, slope)
        else:
            trial = rosenbrock_step(program, system, progress.elapsed, h, progress.y)
        # A trace of the state makes an infinite one spoil the error, as the folded `0 * y` would.
        # It also keeps finished samples from the logarithm of zero, which is slow.
        trace = float(np.finfo(self.signature.dtype).eps) / 1024
        pairs = zip(trial.error, trial.y, strict=True)
        trial = trial._replace(error=[error + trace * y for error, y in pairs])
        like = jax.tree.map(lambda _: self.vector, trial, is_leaf=lambda v: isinstance(v, list))
        self._update(self._control(_judge, (like, trial), (self.number, h), (self.flag, last)))

    def _system(self) -> System:
        time, state = self._cells_like(self.number), self._cells_like(self.vector)
        slope, *derivatives = self._trace(
            _field if self.explicit else _field_and_derivatives,
            (self.whole, self.regime),
            ((self.number,) * 3, (self.start, self.stop, time)),
            (self.vector, state),
        )
        return System(time, state, list(map(s.add, slope, self.inflow)), *derivatives)

    def _readings(self, history: Sequence[Any]) -> tuple[Vector, Scalar]:
        def finish(model: ODEModel, x: Array, ys: Array, status: Array) -> tuple[Array, Array]:
            return model.finish(ys[model.schedule.readings], status, x)

        table = jax.ShapeDtypeStruct((self.segments, self.size), self.signature.dtype)
        ys = [cells[segment] for segment in range(self.segments) for cells in history]
        return self._trace(finish, (table, ys), (self.whole, self.progress.status))

    def _trace(self, function: Callable[..., Any], *arguments: tuple[Any, Any]) -> Any:
        """`function(model, x, ...)` on scalars. Each argument is given as (shapes, scalars)."""
        signature = self.signature
        x = jax.ShapeDtypeStruct((signature.dim,), signature.dtype), list(self.program.inputs)
        like, scalars = zip((signature.shapes(), self.parameters), x, *arguments, strict=True)
        return evaluate(lambda a, *rest: function(signature.model(a), *rest), like, *scalars)

    def _control(self, function: Callable[..., Any], *arguments: tuple[Any, Any]) -> Any:
        """`function(segment, progress, ...)` on scalars, for the segment that is being crossed."""

        def in_segment(model: ODEModel, x: Array, again: Array, extent: Any, *rest: Any) -> Any:
            tolerances = model.tolerances(x.dtype).retrying(again, x.dtype)
            unused: Any = None
            return function(Segment(self.method, tolerances, unused, unused, *extent), *rest)

        return self._trace(
            in_segment,
            (self.flag, self.program.shared[RETRYING] > 0),
            ((self.number,) * 3, (self.seed, self.stop - self.start, self.end - self.start)),
            (self.progress_like, self.progress),
            *arguments,
        )

    def _update(self, progress: Progress) -> None:
        pairs = zip(self.progress, progress, strict=True)
        self.program.assign(*((cells, new) for cells, new in pairs if new is not None))

    def _cells_like(self, like: jax.ShapeDtypeStruct) -> Any:
        cells = list(self.program.cells(like.size))
        return cells if like.ndim else cells[0]

    def _in_this_segment(self, column: Vector) -> Scalar:
        first, shared = column[0], self.program.shared
        if all(s.is_known(entry) and entry == first for entry in column):
            return first
        places = [entry.args[1] for entry in column if s.is_load(entry, shared)]
        if places and places == list(range(places[0], places[0] + len(column))):
            return Node("load", "real", shared, places[0] + self.segment)
        cells = self.program.cells(len(column))
        self.program.assign((cells, column))
        return cells[self.segment]


def _progress(default: Any, **fields: Any) -> Progress:
    return Progress._make(fields.get(name, default) for name in Progress._fields)


def _set_up(model: ODEModel, x: Array) -> tuple[Any, ...]:
    y0, schedule = model.initial_state(x), model.schedule
    seed = jnp.abs(y0).min(where=y0 != 0, initial=jnp.inf)
    status = jnp.where(jnp.isfinite(y0).all() & jnp.isfinite(x).all(), Status.OK, Status.BAD_INPUT)
    doses = schedule.jumps(x, y0.size), schedule.inflows(x, y0.size)
    return y0, seed, status, *doses, schedule.starts, schedule.stops, schedule.regimes


def _in_regime(
    functions: Sequence[Any], shape: Any, x: Array, regime: Array, times: Any, y: Array
) -> Array:
    branches = [checked_field(function, shape) for function in functions]
    return jax.lax.switch(regime, branches, time_inside(*times), y, x)


def _field(model: ODEModel, x: Array, regime: Array, times: Any, y: Array) -> tuple[Array]:
    return (_in_regime(model.fields, y.shape, x, regime, times, y),)


def _field_and_derivatives(
    model: ODEModel, x: Array, regime: Array, times: Any, y: Array
) -> tuple[Array, Array, Array]:
    def field(elapsed: Array, y: Array) -> Array:
        return _field(model, x, regime, (*times[:2], elapsed), y)[0]

    slope, drift = jax.jvp(lambda t: field(t, y), (times[2],), (jnp.ones_like(times[2]),))
    jacobians = [getattr(function, "jacobian", None) for function in model.fields]
    if all(jacobians):
        return slope, _in_regime(jacobians, y.shape * 2, x, regime, times, y), drift
    return slope, jax.jacfwd(field, 1)(times[2], y), drift


def _begin(segment: Segment, progress: Progress, slope: Array) -> Progress:
    return segment._replace(field=lambda t, y: slope).begin(progress)


def _judge(segment: Segment, progress: Progress, trial: Trial, h: Array, last: Array) -> Any:
    accepted, judged = segment.judge(progress, trial, h, last)
    return segment.advance(progress, judged, accepted, trial, h, last)
