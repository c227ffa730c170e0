"""Weighted sums over the nodes, arranged for the device."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxuq import _weighted
from jaxuq._arrays import on_one_cpu
from jaxuq._jax import matmul

Weights = Float[Array, " n"]
Rows = Float[Array, "n k"]

_LEAST_BLOCK = 256


def sum_rows(
    partial_sum: Callable[[Weights, Rows], Array],
    weights: Weights,
    rows: Rows,
    *,
    sparse: bool = False,
) -> Array:
    """`partial_sum(weights, rows)`, which must add over rows and ignore those of weight zero.

    One CPU takes it in blocks that stay in the cache, and if `sparse` skips the rows of weight
    zero. A GPU, or rows sharded over devices, do best with the whole at once. It has no derivative.
    """
    n = len(weights)
    if not on_one_cpu() or n <= 4 * _LEAST_BLOCK:
        return partial_sum(weights, rows)
    # With blocks of √n rows no running sum has more than √n terms, so float32 does not drift.
    size = max(_LEAST_BLOCK, 1 << math.isqrt(n).bit_length() - 1)
    count, chosen = _carrying(weights) if sparse else (n, None)

    def add_block(index: Array, total: Array) -> Array:
        # The last block ends at the last row, and so may overlap the one before.
        start = jnp.minimum(index * size, n - size)
        places = start + jnp.arange(size)

        def block(array: Array) -> Array:
            if chosen is None:
                return jax.lax.dynamic_slice_in_dim(array, start, size)
            picked = jax.lax.dynamic_slice_in_dim(chosen, start, size)
            return array.at[picked].get(mode="promise_in_bounds")

        fresh = (places >= index * size) & (places < count)
        return total + partial_sum(jnp.where(fresh, block(weights), 0), block(rows))

    zero = jnp.zeros_like(jax.eval_shape(partial_sum, weights, rows))
    return jax.lax.fori_loop(0, -(-count // size), add_block, zero)


def _carrying(weights: Weights) -> tuple[Array, Array]:
    """How many weights are positive, and their indices, padded with zeros."""
    indices, positive = jnp.arange(len(weights), dtype=jnp.int32), weights > 0
    ranks = jnp.cumsum(positive, dtype=jnp.int32)
    places = jnp.where(positive, ranks - 1, len(weights))
    return ranks[-1], jnp.zeros_like(indices).at[places].set(indices, mode="drop")


def gram(
    weights: Weights, rows: Rows, transform: Callable[[Rows], Rows], *, sparse: bool = False
) -> Float[Array, "k k"]:
    """Σ weights · r rᵀ, over the transformed rows r."""

    def partial_sum(weights: Weights, rows: Rows) -> Array:
        scaled = jnp.sqrt(weights)[:, None] * transform(rows)
        return matmul(scaled.T, scaled)

    return sum_rows(partial_sum, weights, rows, sparse=sparse)


def mean(weights: Weights, rows: Rows, transform: Callable[[Rows], Rows]) -> Float[Array, " k"]:
    """Σ weights · r, over the transformed rows r."""
    return sum_rows(lambda part, rows: _weighted.total(part, transform(rows)), weights, rows)
