"""LU factorisation of a sparse matrix of formulas, with the order of the pivots fixed beforehand.

A small system is written out entry by entry. A large one is solved by loops over tables of
indices, so that its code does not grow with it.
"""

import abc
import functools
import heapq
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from jaxuq.engines.fused import scalars as s
from jaxuq.engines.fused.program import Cells, Program, Solve
from jaxuq.engines.fused.scalars import Node, Scalar, Unsupported

Matrix: TypeAlias = Mapping[tuple[int, int], Scalar]

# Products in the factorisation and in one solve.
MOST_PRODUCTS_TO_WRITE_OUT = 5_000
MAX_ENTRIES = 400_000


class Pivot(NamedTuple):
    """A diagonal entry, with the columns of U to its right and the rows of L below it."""

    place: int
    right: list[int]
    below: list[int]


def pivots_of(matrix: Matrix, size: int) -> list[Pivot]:
    """Each pivot is the diagonal entry whose row and column are the emptiest.

    That is the minimum-degree rule, in Markowitz's form for unsymmetric matrices.
    """
    rows: dict[int, set[int]] = {i: set() for i in range(size)}
    columns: dict[int, set[int]] = {i: set() for i in range(size)}
    for i, j in matrix:
        if i != j:
            rows[i].add(j)
            columns[j].add(i)

    def degree(i: int) -> tuple[int, int]:
        return len(rows[i]) * len(columns[i]), i

    queue, pivots, entries = sorted(map(degree, rows)), [], 0
    while rows:
        _, p = best = heapq.heappop(queue)
        if p not in rows or degree(p) != best:
            continue
        right, below = rows.pop(p), columns.pop(p)
        if (entries := entries + 1 + len(right) + len(below)) > MAX_ENTRIES:
            raise Unsupported(f"it is too large: its LU factors have over {MAX_ENTRIES:,} entries")
        for lines, touched, filled in ((rows, below, right), (columns, right, below)):
            for i in touched:
                lines[i] |= filled
                lines[i] -= {i, p}
        for i in right | below:
            heapq.heappush(queue, degree(i))
        pivots.append(Pivot(p, sorted(right), sorted(below)))
    return pivots


class Factorised(abc.ABC):
    """The factors of `matrix`. They are never differentiated: derivatives solve with them too."""

    matrix: Matrix
    largest_inverse_pivot: Scalar

    def __init__(self, program: Program, matrix: Matrix) -> None:
        self.program = program
        self.matrix = dict(zip(matrix, program.keep(list(matrix.values())), strict=True))

    def solve(
        self, targets: Sequence[Node], side: Sequence[Scalar], transposed: bool = False
    ) -> None:
        with self.program.inside(Solve(targets, side, self, [])):
            self.program.assign((targets, self._solution(side, transposed)))

    def residual(self, solution: Sequence[Node], side: Sequence[Scalar]) -> list[Scalar]:
        """Formulas whose derivative is the right side of the system for the solution's."""
        terms, fixed = [[entry] for entry in side], list(map(s.frozen, solution))
        for (i, j), entry in self.matrix.items():
            terms[i].append(-(entry * fixed[j]))
        return list(map(s.total, terms))

    @abc.abstractmethod
    def _solution(self, side: Sequence[Scalar], transposed: bool) -> Sequence[Scalar]: ...


def factorise(program: Program, matrix: Matrix, size: int) -> Factorised:
    """Write the factorisation of a matrix that has every diagonal entry."""
    pivots = pivots_of(matrix, size)
    products = sum((1 + len(p.right)) * (1 + len(p.below)) for p in pivots)
    kind = _WrittenOut if products <= MOST_PRODUCTS_TO_WRITE_OUT else _InLoops
    return kind(program, matrix, pivots)


class _WrittenOut(Factorised):
    """L and U are one matrix, whose diagonal holds 1 / pivot."""

    def __init__(self, program: Program, matrix: Matrix, pivots: Sequence[Pivot]) -> None:
        super().__init__(program, matrix)
        entries, factors = {key: s.frozen(entry) for key, entry in self.matrix.items()}, {}
        for p, right, below in pivots:
            factors[p, p] = s.divide(1.0, entries[p, p])
            factors |= {(p, j): entries[p, j] for j in right}
            for i in below:
                factors[i, p] = entries[i, p] * factors[p, p]
                for j in right:
                    entries[i, j] = entries.get((i, j), 0.0) - factors[i, p] * entries[p, j]
        self.order = [pivot.place for pivot in pivots]
        self.factors = dict(zip(factors, program.keep(list(factors.values())), strict=True))
        inverses = (abs(self.factors[i, i]) for i in self.order)
        self.largest_inverse_pivot = functools.reduce(s.larger, inverses)

    def _solution(self, side: Sequence[Scalar], transposed: bool) -> Sequence[Scalar]:
        x, rank = list(side), {i: place for place, i in enumerate(self.order)}
        rows: list[dict[int, Scalar]] = [{} for _ in x]
        for (i, j), entry in self.factors.items():
            rows[j if transposed else i][i if transposed else j] = entry
        for sign, divides in ((1, transposed), (-1, not transposed)):
            for i in self.order[::sign]:
                # The newest unknown comes last, so that the rest of the row need not wait for it.
                solved = [j for j in rows[i] if sign * rank[j] < sign * rank[i]]
                for j in sorted(solved, key=lambda j, sign=sign: sign * rank[j]):
                    x[i] = x[i] + -(rows[i][j] * x[j])
                x[i] = x[i] * rows[i][i] if divides else x[i]
        return x


class _InLoops(Factorised):
    """The matrix is L D U, with unit diagonals in L and U. Unknowns are numbered as pivots are.

    `factors` holds D⁻¹, then the rest of L by rows, then the rest of U by rows.
    """

    def __init__(self, program: Program, matrix: Matrix, pivots: Sequence[Pivot]) -> None:
        super().__init__(program, matrix)
        size = len(pivots)
        self.rank = rank = {pivot.place: number for number, pivot in enumerate(pivots)}
        lower = sorted((rank[i], rank[p]) for p, _, below in pivots for i in below)
        upper = sorted((rank[p], rank[j]) for p, right, _ in pivots for j in right)
        self.entries = [*((i, i) for i in range(size)), *lower, *upper]
        self.middle = size + len(lower)
        self.factors, self.work = program.cells(len(self.entries)), program.cells(size)

        places = {entry: place for place, entry in enumerate(self.entries)}
        for place in program.count(size, len(self.entries)):
            program.assign((self.factors[place], 0.0))
        targets = [self.factors[places[rank[i], rank[j]]] for i, j in self.matrix]
        program.assign((targets, list(map(s.frozen, self.matrix.values()))))
        self._eliminate(self._starts(lower, size), self._starts(upper, self.middle))

    def _starts(self, entries: list[tuple[int, int]], first: int) -> Cells:
        """A table of where each row of a triangle starts."""
        counts = [0] * len(self.rank)
        for row, _ in entries:
            counts[row] += 1
        return self.program.table(itertools.accumulate(counts, initial=first), "index")

    def _eliminate(self, lower: Cells, upper: Cells) -> None:
        """Row by row, each spread out in `work` while the rows above are subtracted from it."""
        program, factors, work = self.program, self.factors, self.work
        column = program.table((j for _, j in self.entries), "index")
        largest = program.variable(0.0)
        for i in program.count(0, len(self.rank)):
            program.assign((work[i], factors[i]))
            for starts in (lower, upper):
                for place in program.count(starts[i], starts[i + 1]):
                    program.assign((work[column[place]], factors[place]))
            for place in program.count(lower[i], lower[i + 1]):
                above = column[place]
                multiple = program.variable(work[above])
                program.assign((factors[place], multiple * factors[above]))
                for other in program.count(upper[above], upper[above + 1]):
                    entry = work[column[other]]
                    program.assign((entry, entry - multiple * factors[other]))
            inverse = program.variable(1.0 / work[i])
            program.assign((factors[i], inverse), (largest, s.larger(largest, abs(inverse))))
            for place in program.count(upper[i], upper[i + 1]):
                program.assign((factors[place], work[column[place]] * inverse))
        self.largest_inverse_pivot = largest

    def _solution(self, side: Sequence[Scalar], transposed: bool) -> Sequence[Scalar]:
        program, work, size = self.program, self.work, len(self.rank)
        unknowns = [work[self.rank[i]] for i in range(size)]
        program.assign((unknowns, side))
        triangles = range(size, self.middle), range(self.middle, len(self.entries))
        self._substitute(triangles[transposed], transposed, ascending=True)
        for i in program.count(0, size):
            program.assign((work[i], work[i] * self.factors[i]))
        self._substitute(triangles[not transposed], transposed, ascending=False)
        return unknowns

    def _substitute(self, places: range, transposed: bool, *, ascending: bool) -> None:
        """One flat loop over a triangle, by columns: consecutive updates are then independent."""
        if not places:
            return
        program, work = self.program, self.work
        updates = [(*self.entries[place][:: 1 if transposed else -1], place) for place in places]
        table = program.table(itertools.chain(*sorted(updates, reverse=not ascending)), "index")
        for number in program.count(0, len(places)):
            source, target, place = table.part(3 * number, 3)
            program.assign((work[target], work[target] - self.factors[place] * work[source]))
