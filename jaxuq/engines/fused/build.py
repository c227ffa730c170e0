"""The program that takes one input of an ODE model to its readings and its status.

Only the loops and the stages are written here. The initial state, the controller and the readings
are traced from the code that the Diffrax engine runs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxuq.engines.controller import Controller, Progress
from jaxuq.engines.fused import scalars as s
from jaxuq.engines.fused.calculus import jacobian
from jaxuq.engines.fused.opaque import traced_once
from jaxuq.engines.fused.parameters import TIGHTER, Signature
from jaxuq.engines.fused.program import Program
from jaxuq.engines.fused.readings import OutputWriter
from jaxuq.engines.fused.scalars import Node, Scalar, Unsupported
from jaxuq.engines.fused.steps import Formulas, Vector, explicit_step, rosenbrock_step
from jaxuq.engines.fused.tracing import evaluate
from jaxuq.engines.review import Reviewed, arrive, review, start
from jaxuq.engines.rodas5p import Rodas5P
from jaxuq.engines.scheme import Scheme
from jaxuq.engines.status import checked
from jaxuq.engines.system import Dynamics, Segment, System
from jaxuq.engines.tolerances import Tolerances
from jaxuq.engines.traps import watch_floor

MAX_STATES = 4000
MAX_READINGS = 1_000_000
# Past this, a field's own Jacobian is too large a dense matrix, and the field is differentiated.
_MOST_STATES_FOR_OWN_JACOBIAN = 200
# Steps are counted in the working precision.
_MOST_STEPS_IN_FLOAT32 = 2**24

# An argument of a traced function: a PyTree of shapes, and the same PyTree of scalars.
Argument = tuple[Any, Any]


def build(signature: Signature, scheme: Scheme, most_to_unroll: int) -> Program:
    """The solve by one scheme of any model with this signature.

    A step's stages are written out if one takes at most `most_to_unroll` operations.
    """
    system = signature.system
    if not (scheme.is_explicit or type(scheme.solver) is Rodas5P):
        name = type(scheme.solver).__name__
        raise Unsupported(f"its solver is {name}, not Rodas5P or an explicit Runge–Kutta method")
    if signature.dtype == np.float32 and scheme.max_steps > _MOST_STEPS_IN_FLOAT32:
        raise Unsupported(f"in float32 `max_steps` may be at most {_MOST_STEPS_IN_FLOAT32:,}")
    if system.states > MAX_STATES:
        raise Unsupported(f"it has {system.states:,} states, and the limit is {MAX_STATES:,}")
    if system.states * system.segments > MAX_READINGS:
        raise Unsupported(f"it is too large: states × stops is over {MAX_READINGS:,}")
    return _Builder(signature, scheme, Program(0, most_to_unroll)).write()


class _Builder:
    def __init__(self, signature: Signature, scheme: Scheme, program: Program) -> None:
        self.system, self.scheme, self.program = signature.system, scheme, program
        self.dtype, self.size = signature.dtype, signature.system.states
        self.number = jax.ShapeDtypeStruct((), self.dtype)
        self.vector = jax.ShapeDtypeStruct((self.size,), self.dtype)
        self.flag = jax.ShapeDtypeStruct((), bool)
        shapes, entries = signature.shapes(), signature.scalars(program)
        self.arrays, self.x = (shapes[:-1], entries[:-1]), (shapes[-1], entries[-1])
        self.probed = bool(signature.varied)
        field_at = traced_once(Dynamics.field_at)
        self.dynamics = type("Dynamics", (Dynamics,), {"field_at": field_at, "__slots__": ()})

        # The tolerances depend on x alone, so the kernel computes them once for each solve.
        set_up = partial(_set_up, self.system, scheme, self.probed)
        arguments = self.arrays, self.x, (self.flag, program.shared[TIGHTER] > 0)
        _, segments, tolerances, progress, mode = jax.eval_shape(set_up, *(a[0] for a in arguments))
        self.y0, table, values, *self.first = _trace(set_up, *arguments)
        self.tolerances = tolerances, values
        self.progress = progress, jax.tree.map(self._cells_like, progress)
        self.mode = mode, jax.tree.map(self._cells_like, mode)

        self.index = program.variable(0, "index")
        row = jax.tree.map(lambda like: jax.ShapeDtypeStruct(like.shape[1:], like.dtype), segments)
        self.segment = row, jax.tree.map(self._in_this_segment, row, table)
        self.y, self.slope = self._cells_like(self.vector), self._cells_like(self.vector)

    def write(self) -> Program:
        program, formulas, (_, progress) = self.program, self._formulas(), self.progress
        readings = OutputWriter(program, (self.system.segments, self.size), self._observe)
        _set(program, (self.y, progress, self.mode[1]), (self.y0, *self.first))
        with program.repeat_while(self.index < self.system.segments):
            program.assign((formulas.time, 0.0), (formulas.state, self.y))
            begun = self._control(
                _begin, *map(self._argument, self._probed((self.y, formulas.slope)))
            )
            slope = (self.slope, formulas.slope) if self.scheme.is_explicit else ((), ())
            _set(program, (slope[0], progress), (slope[1], begun))
            with program.repeat_while(s.anywhere(self._control(Controller.unfinished))):
                self._step(formulas)
            arrived = self._on_dynamics(
                arrive, self.tolerances, self.progress, (self.vector, self.y), exact=False
            )
            _set(program, (self.y, self.mode[1], progress), arrived)
            readings.record(self.index, self.y)
            program.assign((self.index, self.index + 1))
        status = _trace(_final_status, (self.number, readings.finish()), self.progress)
        program.assign((program.status, status))
        return program

    def _step(self, formulas: Formulas) -> None:
        program, scheme, (_, progress) = self.program, self.scheme, self.progress
        h, last = program.keep(self._control(Controller.plan))
        origin = progress.elapsed, h, self.y
        if scheme.is_explicit:
            tableau = scheme.solver.tableau
            trial, estimate, slope = explicit_step(program, formulas, tableau, *origin, self.slope)
            moves = [(self.y, trial), (self.slope, slope)]
        else:
            trial, estimate = rosenbrock_step(program, formulas, *origin, scheme.watches_rounding)
            moves = [(self.y, trial)]
        # A trace of the state makes an infinite one spoil the error, as the folded `0 * y` would.
        # It also keeps finished samples from the logarithm of zero, which is slow.
        trace = float(np.finfo(self.dtype).eps) / 1024
        pairs = zip(estimate.error, trial, strict=True)
        estimate = estimate._replace(error=[error + trace * y for error, y in pairs])
        if self.probed:
            # Only these results of the stages then need a derivative for each direction.
            moves = [(old, program.keep(new)) for old, new in moves]
            trial = moves[0][1]
        y, seen, estimate = self._probed((self.y, trial, estimate))
        advice, restarts = (None, None), None
        if self.system.is_reviewed:
            (new, mode, restarts, _), advice = self._review(trial, h, last)
            seen[: self.size], moves[0] = advice[1].trial, (self.y, list(new))
            moves.append((jax.tree.leaves(self.mode[1]), jax.tree.leaves(mode)))
        accepted, judged = self._control(
            Controller.judge,
            *map(self._argument, (y, seen, estimate)),
            *((self.number, h), (self.flag, last), advice),
        )
        # Only the time is differentiated, since it follows the times of the stops and events.
        judged = jax.tree.map(s.frozen, judged)._replace(elapsed=judged.elapsed)
        restarts = restarts is not None and scheme.is_explicit and program.keep([restarts])[0]
        moved = [list(map(partial(s.where, accepted), new, old)) for old, new in moves]
        _set(program, ([old for old, _ in moves], progress), (moved, judged))
        if restarts is not False:
            with program.only_if(s.anywhere(restarts)):
                program.assign((formulas.time, progress.elapsed), (formulas.state, self.y))
                fresh = map(partial(s.where, restarts), formulas.slope, self.slope)
                program.assign((self.slope, list(fresh)))
        if self.system.watches_floor:
            with program.only_if(s.anywhere(progress.strayed > 0)):
                arguments = self.tolerances, self.progress, (self.vector, self.y)
                examined = self._on_dynamics(watch_floor, *arguments, exact=False, program=program)
                _set(program, progress, examined)

    def _review(self, trial: Vector, h: Scalar, last: Scalar) -> tuple[Reviewed, Argument]:
        """The review of a trial step, and its advice."""
        shapes = []

        def call(dynamics: Dynamics, tolerances: Tolerances, progress: Progress, *rest: Any) -> Any:
            h, last, y, trial = rest
            end = jnp.where(last, dynamics.segment.length, progress.elapsed + h)
            peak = progress.peak[: self.size]
            found = review(dynamics, tolerances, peak, progress.elapsed, end, y, trial)
            shapes.append(
                jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), found.advice)
            )
            return found

        step = (self.number, h), (self.flag, last), (self.vector, self.y), (self.vector, trial)
        arguments = self.tolerances, self.progress, *step
        found = self._on_dynamics(call, *arguments, exact=False, program=self.program)
        return found, (shapes[0], found.advice)

    def _formulas(self) -> Formulas:
        time, state = self._cells_like(self.number), self._cells_like(self.vector)
        elapsed, y = (self.number, time), (self.vector, state)
        now = _trace(Segment.time_at, self.segment, elapsed, exact=False)
        slope = self._on_dynamics(self.dynamics.field_at, (self.number, now), y)
        if self.scheme.is_explicit:
            return Formulas(time, state, slope)
        rows = jacobian(slope, [*state, time])
        drift = [row.get(self.size, 0.0) for row in rows]
        rows = [{j: entry for j, entry in row.items() if j < self.size} for row in rows]
        if self.system.jacobian is not None and self.size <= _MOST_STATES_FOR_OWN_JACOBIAN:
            flat = self._on_dynamics(Dynamics.jacobian, elapsed, y, exact=False)
            dense = np.array(flat, object).reshape(self.size, self.size)
            rows = [{j: e for j, e in enumerate(row) if not s.is_zero(e)} for row in dense]
        return Formulas(time, state, slope, rows, drift)

    def _observe(self, ys: Vector) -> Vector:
        table = jax.ShapeDtypeStruct((self.system.segments, self.size), self.dtype)
        return _trace(self.system.observe, self.arrays, self.x, (table, ys))

    def _control(self, function: Callable[..., Any], *arguments: Argument) -> Any:
        """`function(controller, progress, ...)` on scalars, for the segment being crossed."""

        def call(tolerances: Tolerances, segment: Segment, progress: Progress, *rest: Any) -> Any:
            extent = segment.length, segment.time_left
            controller = Controller(self.scheme, tolerances, *extent, progress, self.probed)
            return function(controller, progress, *rest)

        return _trace(call, self.tolerances, self.segment, self.progress, *arguments, exact=False)

    def _on_dynamics(
        self, function: Callable[..., Any], *arguments: Argument, **options: Any
    ) -> Any:
        """`function(dynamics, ...)` on scalars, for the present segment and mode."""

        def call(arrays: Any, x: Array, segment: Segment, mode: Any, *rest: Any) -> Any:
            return function(self.dynamics(self.system, arrays, x, segment, mode), *rest)

        return _trace(call, self.arrays, self.x, self.segment, self.mode, *arguments, **options)

    def _probed(self, tree: Any) -> Any:
        """Under differentiation, the controller sees each vector followed by its probe."""

        def with_probe(part: Vector | Scalar) -> Vector | Scalar:
            if not _is_vector(part):
                return part
            probes = self.program.probes(part) if self.probed else []
            return [*part, *map(s.finite_or_zero, probes)]

        return jax.tree.map(with_probe, tree, is_leaf=_is_vector)

    def _argument(self, tree: Any) -> Argument:
        def shape_of(part: Vector | Scalar) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((len(part),) if _is_vector(part) else (), self.dtype)

        return jax.tree.map(shape_of, tree, is_leaf=_is_vector), tree

    def _cells_like(self, like: jax.ShapeDtypeStruct) -> Any:
        cells = list(self.program.cells(like.size))
        return cells if like.ndim else cells[0]

    def _in_this_segment(self, like: jax.ShapeDtypeStruct, table: Vector) -> Any:
        """The present segment's row of a flat table."""
        entries = [self._entry(table[column :: like.size]) for column in range(like.size)]
        return entries if like.ndim else entries[0]

    def _entry(self, column: Vector) -> Scalar:
        first, shared = column[0], self.program.shared
        if all(s.is_known(entry) and entry == first for entry in column):
            return first
        places = [entry.args[1] for entry in column if s.is_load(entry, shared)]
        if places and places == list(range(places[0], places[0] + len(column))):
            return Node("load", "real", shared, places[0] + self.index)
        cells = self.program.cells(len(column))
        self.program.assign((cells, column))
        return cells[self.index]


def _trace(
    function: Callable[..., Any], *arguments: Argument, exact: bool = True, **options: Any
) -> Any:
    """`function` on scalars. The model's own functions must round exactly as they do in JAX."""
    like, scalars = zip(*arguments, strict=True)
    return evaluate(function, like, *scalars, exact=exact, **options)


def _is_vector(part: Any) -> bool:
    return isinstance(part, list)


def _set(program: Program, cells: Any, values: Any) -> None:
    """Assign one PyTree of scalars to another, all at once."""
    pairs = zip(jax.tree.leaves(cells), jax.tree.leaves(values), strict=True)
    program.assign(*((cell, value) for cell, value in pairs if cell is not value))


def _set_up(
    system: System, scheme: Scheme, probed: bool, arrays: Any, x: Array, tighter: Array
) -> Any:
    found = start(system, scheme, arrays, x, tighter)
    as_reals = partial(jax.tree.map, partial(jnp.asarray, dtype=x.dtype))
    progress = found.progress._replace(
        peak=jnp.pad(found.progress.peak, (0, probed * system.states))
    )
    return found._replace(tolerances=as_reals(found.tolerances), progress=progress)


def _begin(controller: Controller, progress: Progress, y: Array, slope: Array) -> Progress:
    return controller.begin(y, slope)


def _final_status(witness: Array, progress: Progress) -> Array:
    return checked(witness, progress.status)[1]
