"""LU factorisation of a sparse matrix of scalars, with the order of the pivots fixed beforehand."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from jaxuq.engines.fused import scalars as s
from jaxuq.engines.fused.scalars import Scalar, Unsupported

Matrix: TypeAlias = Mapping[tuple[int, int], Scalar]

MAX_PRODUCTS = 60_000


def factor(matrix: Matrix, size: int) -> tuple[list[int], Matrix]:
    """The order of the pivots, and L and U in one matrix whose diagonal holds 1 / pivot.

    Each pivot is the diagonal entry whose row and column are the emptiest, which is the
    minimum-degree rule in Markowitz's form for unsymmetric matrices.
    """
    entries = dict(matrix)
    rows: dict[int, set[int]] = {i: set() for i in range(size)}
    columns: dict[int, set[int]] = {i: set() for i in range(size)}
    for i, j in entries:
        if i != j:
            rows[i].add(j)
            columns[j].add(i)
    order, factors, products = [], {}, 0
    while rows:
        p = min(rows, key=lambda i: len(rows[i]) * len(columns[i]))
        right, below = sorted(rows.pop(p)), sorted(columns.pop(p))
        if (products := products + len(right) * len(below)) > MAX_PRODUCTS:
            raise Unsupported("its Jacobian is too large and dense to factorise entry by entry")
        order.append(p)
        factors[p, p] = s.divide(1.0, entries[p, p])
        for j in right:
            columns[j].remove(p)
            factors[p, j] = entries[p, j]
        for i in below:
            rows[i].remove(p)
            factors[i, p] = entries[i, p] * factors[p, p]
            for j in right:
                entries[i, j] = entries.get((i, j), 0.0) - factors[i, p] * entries[p, j]
                if i != j:
                    rows[i].add(j)
                    columns[j].add(i)
    return order, factors


def substitute(order: Sequence[int], factors: Matrix, vector: Sequence[Scalar]) -> list[Scalar]:
    """Solve the system that `factor` factorised."""
    x = list(vector)

    def eliminate(i: int, solved: Sequence[int]) -> Scalar:
        # The newest unknown comes last, so that the rest of the row need not wait for it.
        return sum((-(factors[i, j] * x[j]) for j in solved if (i, j) in factors), x[i])

    for place, i in enumerate(order):
        x[i] = eliminate(i, order[:place])
    for place, i in reversed(list(enumerate(order))):
        x[i] = eliminate(i, order[:place:-1]) * factors[i, i]
    return x
