"""The stages of an explicit Runge–Kutta step and of a Rosenbrock step, as statements."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxuq.engines.controller import StepError
from jaxuq.engines.fused import scalars as s
from jaxuq.engines.fused import sparse
from jaxuq.engines.fused.program import Program
from jaxuq.engines.fused.scalars import Node, Scalar
from jaxuq.engines.rodas5p import SMALLEST_PIVOT
from jaxuq.engines.tableaus import RODAS5P

Vector: TypeAlias = Sequence[Scalar]


# Here its fields are lists of scalars.
_estimate: Callable[..., StepError] = StepError


class Formulas(NamedTuple):
    """A field, ∂f/∂y by rows without its zeros, and ∂f/∂t, in the cells `time` and `state`."""

    time: Node
    state: list[Node]
    slope: Vector
    jacobian: Sequence[dict[int, Scalar]] = ()
    drift: Vector = ()


class _Stages:
    """The stage vectors. Their statements are written once in a loop, or once for each stage."""

    def __init__(self, program: Program, count: int, formulas: Formulas) -> None:
        self.program, self.count, self.size = program, count, len(formulas.state)
        work = s.count_operations(formulas.slope) + count * self.size
        self.unroll = work <= program.most_to_unroll
        self.cells = program.cells(count * self.size)

    def __getitem__(self, stage: Scalar) -> list[Node]:
        return self.cells.part(stage * self.size, self.size)

    def numbers(self, start: int) -> Iterable[Scalar]:
        return self.program.count(start, self.count, unroll=self.unroll)

    def table(self, values: np.ndarray) -> Any:
        flat = values.ravel().tolist()
        return flat if self.unroll else self.program.table(flat)

    def combine(self, stage: Scalar, start: Vector, table: Any, scale: Scalar = 1.0) -> Vector:
        """`start` plus the earlier stages, weighted by `scale` times a row of a square table."""
        sums = start if self.unroll else self.program.variables(start)
        for earlier in self.program.count(0, stage, unroll=self.unroll, most=self.count):
            weight = table[stage * self.count + earlier] * scale
            updated = [a + weight * k for a, k in zip(sums, self[earlier], strict=True)]
            if self.unroll:
                sums = updated
            else:
                self.program.assign((sums, updated))
        return sums

    def total(self, weights: np.ndarray, scale: Scalar) -> Vector:
        terms = [[weight * k for k in self[i]] for i, weight in enumerate(weights.tolist())]
        return [scale * s.total(column) for column in zip(*terms, strict=True)]


def explicit_step(
    program: Program, formulas: Formulas, tableau: Any, t: Node, h: Node, y: Vector, slope: Vector
) -> tuple[Vector, StepError, Vector]:
    """A step by a Diffrax tableau: the new state, the estimate, and the slope at the new state."""
    rows, nodes = list(tableau.a_lower), [0.0, *tableau.c]
    if not tableau.fsal:
        rows, nodes = [*rows, tableau.b_sol], [*nodes, 1.0]
    stages = _Stages(program, len(nodes), formulas)
    square = np.zeros((stages.count, stages.count))
    square[np.tril_indices(stages.count, -1)] = np.concatenate(rows)
    a, c = stages.table(square), stages.table(np.array(nodes))
    program.assign((stages[0], slope))
    for stage in stages.numbers(1):
        point = stages.combine(stage, y, a, h)
        program.assign((formulas.time, t + c[stage] * h), (formulas.state, point))
        program.assign((stages[stage], formulas.slope))
    last, before = stages[stages.count - 1], stages[stages.count - 2]
    secant = list(map(s.subtract, last, before)), stages.total(square[-1] - square[-2], h)
    return formulas.state, _estimate(stages.total(tableau.b_error, h), secant), last


def rosenbrock_step(
    program: Program, formulas: Formulas, t: Node, h: Node, y: Vector, with_rate: bool = False
) -> tuple[Vector, StepError]:
    """A step of Rodas5P, with one sparse factorisation of I − hγJ. A small pivot rejects it."""
    tableau, size = RODAS5P, len(y)
    stages = _Stages(program, len(tableau.nodes), formulas)
    program.assign((formulas.time, t), (formulas.state, y))
    scale = h * tableau.gamma
    # A field such as √y has no derivative at zero. Error control covers the omission.
    entries = {(i, j): e for i, row in enumerate(formulas.jacobian) for j, e in row.items()}
    usable = _unchanged if s.is_polynomial(entries.values()) else s.finite_or_zero
    matrix = {place: -(scale * usable(entry)) for place, entry in entries.items()}
    matrix |= {(i, i): 1.0 + matrix.get((i, i), 0.0) for i in range(size)}
    rate = None
    if with_rate:
        rates = [abs(usable(entries.get((i, i), 0.0))) for i in range(size)]
        (rate,) = program.keep([s.combined(s.larger, rates)])
    drift = program.keep([h * s.finite_or_zero(g) for g in formulas.drift])
    system = sparse.factorise(program, matrix, size)

    a, c, d, nodes = map(
        stages.table, (tableau.a, tableau.gamma * tableau.c, tableau.d, tableau.nodes)
    )
    for stage in stages.numbers(0):
        point = stages.combine(stage, y, a)
        program.assign((formulas.time, t + nodes[stage] * h), (formulas.state, point))
        side = [scale * (f + d[stage] * g) for f, g in zip(formulas.slope, drift, strict=True)]
        system.solve(stages[stage], stages.combine(stage, side, c))
    error = stages[stages.count - 1]
    stable = system.largest_inverse_pivot < 1 / SMALLEST_PIVOT
    new = list(map(s.add, formulas.state, error))
    return new, _estimate([s.where(stable, e, np.inf) for e in error], rate=rate)


def _unchanged(derivative: Scalar) -> Scalar:
    return derivative
