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
from jaxuq.engines.fused.parameters import TIGHTER, Signature
from jaxuq.engines.fused.program import Program
from jaxuq.engines.fused.readings import Readings
from jaxuq.engines.fused.scalars import Node, Scalar, Unsupported
from jaxuq.engines.fused.steps import Formulas, Vector, explicit_step, rosenbrock_step
from jaxuq.engines.fused.tracing import evaluate
from jaxuq.engines.rodas5p import Rodas5P
from jaxuq.engines.scheme import Scheme
from jaxuq.engines.status import checked, status_of_inputs
from jaxuq.engines.system import Dynamics, Segment, System
from jaxuq.engines.tolerances import Tolerances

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
    return _Builder(signature, scheme, Program(signature.dim, most_to_unroll)).write()


class _Builder:
    def __init__(self, signature: Signature, scheme: Scheme, program: Program) -> None:
        self.system, self.scheme, self.program = signature.system, scheme, program
        self.dtype, self.size = signature.dtype, signature.system.states
        self.number = jax.ShapeDtypeStruct((), self.dtype)
        self.vector = jax.ShapeDtypeStruct((self.size,), self.dtype)
        self.flag = jax.ShapeDtypeStruct((), bool)
        self.arrays = signature.shapes(), signature.scalars(program.shared)
        self.x = jax.ShapeDtypeStruct((signature.dim,), self.dtype), list(program.inputs)

        # The tolerances depend on x alone, so the kernel computes them once for each solve.
        set_up = partial(_set_up, self.system, scheme)
        arguments = self.arrays, self.x, (self.flag, program.shared[TIGHTER] > 0)
        _, segments, progress, tolerances = jax.eval_shape(set_up, *(a[0] for a in arguments))
        self.y0, table, self.first_progress, values = _trace(set_up, *arguments)
        self.tolerances = tolerances, values
        self.progress = progress, jax.tree.map(self._cells_like, progress)

        self.index = program.variable(0, "index")
        row = jax.tree.map(lambda like: jax.ShapeDtypeStruct(like.shape[1:], like.dtype), segments)
        self.segment = row, jax.tree.map(self._in_this_segment, row, table)
        self.y, self.slope = self._cells_like(self.vector), self._cells_like(self.vector)

    def write(self) -> Program:
        program, formulas, (_, progress) = self.program, self._formulas(), self.progress
        readings = Readings(program, (self.system.segments, self.size), self._observe, False)
        program.assign((self.y, self.y0), *zip(progress, self.first_progress, strict=True))
        with program.repeat_while(self.index < self.system.segments):
            program.assign((formulas.time, 0.0), (formulas.state, self.y))
            begun = self._control(_begin, (self.vector, self.y), (self.vector, formulas.slope))
            slope = [(self.slope, formulas.slope)] if self.scheme.is_explicit else []
            program.assign(*slope, *zip(progress, begun, strict=True))
            with program.repeat_while(s.anywhere(self._control(Controller.unfinished))):
                self._step(formulas)
            if (jump := self.segment[1].jump) is not None:
                program.assign((self.y, list(map(s.add, self.y, jump))))
            readings.record(self.index, self.y)
            program.assign((self.index, self.index + 1))
        status = _trace(_final_status, (self.number, readings.finish()), self.progress)
        program.assign((program.status, status))
        return program

    def _step(self, formulas: Formulas) -> None:
        program, scheme, (_, progress) = self.program, self.scheme, self.progress
        h, last = program.keep(self._control(Controller.plan))
        start = progress.elapsed, h, self.y
        if scheme.is_explicit:
            tableau = scheme.solver.tableau
            trial, estimate, slope = explicit_step(program, formulas, tableau, *start, self.slope)
            moves = [(self.y, trial), (self.slope, slope)]
        else:
            trial, estimate = rosenbrock_step(program, formulas, *start, scheme.watches_rounding)
            moves = [(self.y, trial)]
        # A trace of the state makes an infinite one spoil the error, as the folded `0 * y` would.
        # It also keeps finished samples from the logarithm of zero, which is slow.
        trace = float(np.finfo(self.dtype).eps) / 1024
        pairs = zip(estimate.error, trial, strict=True)
        estimate = estimate._replace(error=[error + trace * y for error, y in pairs])
        like = jax.tree.map(self._shape_of, estimate, is_leaf=lambda part: isinstance(part, list))
        accepted, judged = self._control(
            Controller.judge,
            *((self.vector, self.y), (self.vector, trial), (like, estimate)),
            *((self.number, h), (self.flag, last)),
        )
        moved = [(old, list(map(partial(s.where, accepted), new, old))) for old, new in moves]
        program.assign(*moved, *zip(progress, judged, strict=True))

    def _formulas(self) -> Formulas:
        time, state = self._cells_like(self.number), self._cells_like(self.vector)
        model, elapsed, y = (
            (self.arrays, self.x, self.segment),
            (self.number, time),
            (self.vector, state),
        )
        now = _trace(Segment.time_at, self.segment, elapsed, exact=False)
        slope = _trace(partial(_slope, self.system), *model, (self.number, now), y)
        if self.scheme.is_explicit:
            return Formulas(time, state, slope)
        rows = jacobian(slope, [*state, time])
        drift = [row.get(self.size, 0.0) for row in rows]
        rows = [{j: entry for j, entry in row.items() if j < self.size} for row in rows]
        if self.system.jacobian is not None and self.size <= _MOST_STATES_FOR_OWN_JACOBIAN:
            flat = _trace(partial(_jacobian, self.system), *model, elapsed, y, exact=False)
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
            return function(Controller(self.scheme, tolerances, *extent, progress), progress, *rest)

        return _trace(call, self.tolerances, self.segment, self.progress, *arguments, exact=False)

    def _shape_of(self, scalars: Vector | Scalar) -> jax.ShapeDtypeStruct:
        return self.vector if isinstance(scalars, list) else self.number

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


def _trace(function: Callable[..., Any], *arguments: Argument, exact: bool = True) -> Any:
    """`function` on scalars. The model's own functions must round exactly as they do in JAX."""
    like, scalars = zip(*arguments, strict=True)
    return evaluate(function, like, *scalars, exact=exact)


def _set_up(system: System, scheme: Scheme, arrays: Any, x: Array, tighter: Array) -> Any:
    y0, atol, segments = system.setup(arrays, x)
    progress = Progress.at_start(y0, status_of_inputs(y0, x))
    tolerances = Tolerances.of(scheme.rtol, atol, y0, tighter)
    return y0, segments, progress, jax.tree.map(partial(jnp.asarray, dtype=x.dtype), tolerances)


def _begin(controller: Controller, progress: Progress, y: Array, slope: Array) -> Progress:
    return controller.begin(y, slope)


def _slope(system: System, arrays: Any, x: Array, segment: Segment, t: Array, y: Array) -> Array:
    return Dynamics(system, arrays, x, segment).field_at(t, y)


def _jacobian(system: System, arrays: Any, x: Array, segment: Segment, t: Array, y: Array) -> Array:
    return Dynamics(system, arrays, x, segment).jacobian(t, y)


def _final_status(witness: Array, progress: Progress) -> Array:
    return checked(witness, progress.status)[1]
