"""Weighted sums of unit Gaussian kernels, without an array of all pairs."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxuq._checks import is_traced
from jaxuq._compiled import jit
from jaxuq._jax import einsum, matmul
from jaxuq.priors.base import Rows

Values = Float[Array, " n"]

# A unit Gaussian is the convolution of two narrower ones. On a grid of this spacing and margin the
# trapezoid rule gives that integral to a relative 1e-12, for any pair of points on the grid.
_SPACING, _MARGIN = 0.4, 3.7
_MAX_GRID = 2**22
_PAIRS_PER_CALL = 2**27
_FLOPS_PER_KERNEL = 40


def kernel_sum(centres: Rows, weights: Values, queries: Rows) -> Values:
    """Σⱼ weightsⱼ exp(-‖query - centreⱼ‖² / 2) for each query. All values must be finite.

    Eagerly, with up to three columns, the sum passes through a grid when that is less work.
    """
    queries = queries.astype(centres.dtype)
    if is_traced(centres, weights, queries):
        return _directly(centres, weights, queries)
    if (counted := np.asarray(weights) > 0).mean() < 0.5:
        # Padding to a power of two keeps the shapes, and so the compilations, few.
        kept = np.argsort(~counted, kind="stable")[: 1 << int(counted.sum()).bit_length()]
        centres, weights = (jax.device_put(np.asarray(part)[kept]) for part in (centres, weights))
    lower, upper = map(np.asarray, _extent(centres, queries))
    sides = tuple(16 * math.ceil(span / _SPACING / 16) for span in (upper - lower).tolist())
    cells, rows = math.prod(sides), len(centres) + len(queries)
    work = rows * (2 * cells + _FLOPS_PER_KERNEL * sum(sides))
    if (
        len(sides) > 3
        or cells > _MAX_GRID
        or work > _FLOPS_PER_KERNEL * len(centres) * len(queries)
    ):
        block = max(1, _PAIRS_PER_CALL // len(centres))
        return _in_blocks(partial(_directly, centres, weights), queries, block)
    block = max(256, 2**19 // max(*sides, math.prod(sides[:-1])))
    grid = jnp.zeros(sides, centres.dtype)
    for start in range(0, len(centres), block):
        part = (_block(array, start, block) for array in (centres, weights))
        grid = _spread(grid, lower, *part).block_until_ready()
    return _in_blocks(partial(_gather, grid, lower), queries, block)


def _block(array: Array, start: int, size: int) -> np.ndarray:
    """Rows from `start`, padded with zeros to one size."""
    rows = np.asarray(array)[start : start + size]
    return np.pad(rows, [(0, min(size, len(array)) - len(rows))] + [(0, 0)] * (rows.ndim - 1))


def _in_blocks(function: Callable[[Any], Values], queries: Rows, size: int) -> Values:
    """One call at a time, so that Ctrl-C is heard."""
    starts = range(0, len(queries), size)
    parts = [np.asarray(function(_block(queries, start, size))) for start in starts]
    return jax.device_put(np.concatenate(parts)[: len(queries)])


@jit
def _extent(centres: Rows, queries: Rows) -> tuple[Array, Array]:
    """The grid's corners. It ends where a kernel has fallen below 1e-300, wherever queries lie."""
    lower, upper = centres.min(0), centres.max(0)
    lowest, highest = (
        jnp.maximum(queries.min(0), lower - 38),
        jnp.minimum(queries.max(0), upper + 38),
    )
    # Only midpoints between a centre and a query matter.
    return jnp.minimum(lower, (lower + lowest) / 2) - _MARGIN, jnp.maximum(
        upper, (upper + highest) / 2
    ) + _MARGIN


@jit
def _directly(centres: Rows, weights: Values, queries: Rows) -> Values:
    columns = centres.T

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def at(query: Float[Array, " q"]) -> Float[Array, ""]:
        distances = sum((column - value) ** 2 for column, value in zip(columns, query, strict=True))
        return matmul(jnp.exp(-distances / 2), weights)

    block = max(1, (2**18 if jax.default_backend() == "cpu" else 2**26) // len(centres))
    return jax.lax.map(at, queries, batch_size=block)


def _factors(rows: Rows, lower: Array, sides: tuple[int, ...]) -> tuple[Rows, Rows]:
    """Each row's narrow kernel on the grid: over all axes but the last, and over the last."""
    scale = (2 / math.pi) ** 0.25 * _SPACING**0.5
    *first, last = (
        scale * jnp.exp(-((column[:, None] - _SPACING * jnp.arange(side, dtype=rows.dtype)) ** 2))
        for column, side in zip((rows - lower).T, sides, strict=True)
    )
    product = jnp.ones((len(rows), 1), rows.dtype)
    for factor in first:
        product = (product[:, :, None] * factor[:, None]).reshape(len(rows), -1)
    return product, last


@jit
def _spread(grid: Array, lower: Any, centres: Any, weights: Any) -> Array:
    first, last = _factors(centres, lower, grid.shape)
    return grid + einsum("na,nb->ab", first, last * weights[:, None]).reshape(grid.shape)


@jit
def _gather(grid: Array, lower: Any, queries: Any) -> Values:
    first, last = _factors(queries, lower, grid.shape)
    return jnp.sum(matmul(first, grid.reshape(-1, grid.shape[-1])) * last, 1)
