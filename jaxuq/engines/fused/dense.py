"""JAX's primitives for small dense linear systems, such as a mechanism's mass matrix."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jaxuq.engines.fused import scalars as s
from jaxuq.engines.fused.arrays import Scalars, apply, from_values
from jaxuq.engines.fused.scalars import Unsupported

MAX_SIZE = 16


def _require_small(eqn: JaxprEqn, matrix: Scalars) -> None:
    if matrix.ndim != 2 or not matrix.shape[0] == matrix.shape[1] <= MAX_SIZE:
        raise Unsupported(
            f"it uses `{eqn.primitive.name}` on shape {matrix.shape}, "
            f"not on one square matrix of at most {MAX_SIZE} rows"
        )


def _lu(eqn: JaxprEqn, matrix: Scalars) -> list[Scalars]:
    """Partial pivoting, with each swap of rows written as a choice."""
    _require_small(eqn, matrix)
    size = len(matrix)
    # A last column of row numbers follows the swaps.
    rows, pivots = np.hstack([matrix, from_values(np.arange(size)[:, None])]), []
    for k in range(size):
        pivot, largest = float(k), abs(rows[k, k])
        for i in range(k + 1, size):
            pivot = s.where(abs(rows[i, k]) > largest, float(i), pivot)
            largest = s.larger(largest, abs(rows[i, k]))
        pivots.append(pivot)
        for i in range(k + 1, size):
            chosen = np.array(s.compare("eq", pivot, float(i)), object)
            rows[[k, i]] = apply(s.where, chosen, rows[[i, k]], rows[[k, i]])
        # LAPACK leaves a column of zeros as it is.
        divisor = s.where(s.compare("eq", rows[k, k], 0.0), 1.0, rows[k, k])
        for i in range(k + 1, size):
            rows[i, k] = s.divide(rows[i, k], divisor)
            for j in range(k + 1, size):
                rows[i, j] = rows[i, j] - rows[i, k] * rows[k, j]
    return [rows[:, :size], np.array(pivots, object), rows[:, size]]


def _triangular_solve(eqn: JaxprEqn, matrix: Scalars, sides: Scalars) -> Scalars:
    _require_small(eqn, matrix)
    lower, left = eqn.params["lower"], eqn.params["left_side"]
    if eqn.params["transpose_a"] == left:
        matrix, lower = matrix.T, not lower
    x = (sides if left else sides.T).copy()
    order = range(len(x))[:: 1 if lower else -1]
    for place, i in enumerate(order):
        for column in x.reshape(len(x), -1).T:
            rest = column[i] - s.total(matrix[i, j] * column[j] for j in order[:place])
            column[i] = rest if eqn.params["unit_diagonal"] else s.divide(rest, matrix[i, i])
    return x if left else x.T


RULES: dict[str, Callable[..., Any]] = {"lu": _lu, "triangular_solve": _triangular_solve}
