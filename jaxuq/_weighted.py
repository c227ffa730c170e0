"""Statistics of weighted rows. The weights sum to one, and a row of weight zero may be NaN."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from jaxuq._compiled import jit
from jaxuq._jax import einsum, heaviest, matmul, safe_sqrt

Weights = Float[Array, " n"]

# A float32 running sum of this many terms is still right to about 1e-5.
_BLOCK = 1024
# A float32 matrix product drifts by about as much over this many terms, and by 1% over 10⁷.
LONG_SUM = 2**16


def total(weights: Weights, rows: Float[Array, "n *rest"]) -> Float[Array, "*rest"]:
    """`weights @ rows`, without drift: a long float32 sum is taken block by block."""
    if isinstance(weights, np.ndarray) and isinstance(rows, np.ndarray) and rows.dtype == float:
        return np.tensordot(weights, rows, 1)  # pyright: ignore[reportReturnType]
    if jnp.result_type(weights, rows) != jnp.float32 or len(weights) <= LONG_SUM:
        return einsum("n,n...->...", weights, rows)
    if jax.device_count() > 1:
        # Blocks would move sharded rows between devices. A plain reduction adds in a tree.
        return jnp.sum(jnp.expand_dims(weights, range(1, rows.ndim)) * rows, 0)
    return einsum("bn,bn...->b...", _blocks(weights, _BLOCK), _blocks(rows, _BLOCK)).sum(0)


def combine(rows: Float[Array, "n k"], factors: Float[Array, " k"]) -> Float[Array, " n"]:
    """`rows @ factors`. Its gradient in `factors` sums over the rows, and does not drift."""
    weights = jax.ShapeDtypeStruct(rows.shape[:1], rows.dtype)
    return jax.linear_transpose(lambda weights: total(weights, rows), weights)(factors)[0]


def binned_sum(
    values: Float[Array, "n *rest"], bins: Int[Array, " n"], count: int
) -> Float[Array, "count *rest"]:
    """`jax.ops.segment_sum`, without drift. Rows whose bin is not in [0, `count`) are dropped.

    A scatter-add keeps one running sum for each bin, which in float32 is off by per cents after
    millions of terms. Here each block of √n rows is summed first, so no sum has more than √n terms.
    """
    if values.dtype != jnp.float32 or len(values) <= _BLOCK:
        return jax.ops.segment_sum(values, bins, count)
    size = max(_BLOCK, math.isqrt(len(values)))
    bins = jnp.where((bins >= 0) & (bins < count), bins, count)

    def add_block(carry: tuple[Array, Array], block: tuple[Array, Array]) -> tuple[tuple, None]:
        (totals, leaders), (values, bins) = carry, block
        # One of a bin's rows in this block, its leader, collects the others.
        leaders = leaders.at[bins].set(jnp.arange(size, dtype=jnp.int32))
        return (
            totals.at[bins].add(jax.ops.segment_sum(values, leaders[bins], size)),
            leaders,
        ), None

    start = jnp.zeros((count + 1, *values.shape[1:]), values.dtype), jnp.zeros(count + 1, jnp.int32)
    (totals, _), _ = jax.lax.scan(add_block, start, (_blocks(values, size), _blocks(bins, size)))
    return totals[:count]


def _blocks(rows: Shaped[Array, "n *rest"], size: int) -> Shaped[Array, "blocks size *rest"]:
    padded = jnp.pad(rows, [(0, -len(rows) % size)] + [(0, 0)] * (rows.ndim - 1))
    return padded.reshape(-1, size, *rows.shape[1:])


def _masked(weights: Weights, values: Shaped[Array, "n *rest"]) -> Shaped[Array, "n *rest"]:
    counts = jnp.expand_dims(weights > 0, range(1, values.ndim))
    return jnp.where(counts | jnp.isfinite(values), values, 0)


@jit
def ess(weights: Weights) -> Float[Array, ""]:
    return 1 / jnp.sum(weights**2, axis=-1)


@jit
def mean(weights: Weights, values: Shaped[Array, "n *rest"]) -> Float[Array, "*rest"]:
    # Summing differences from one row keeps the digits that a large offset would take.
    values = _masked(weights, values).astype(jnp.result_type(values, weights))
    origin = heaviest(weights, values)
    origin = jnp.where(jnp.isfinite(origin), origin, 0)
    return origin + total(weights, values - origin)


@jit
def cov(weights: Weights, rows: Float[Array, "n d"]) -> Float[Array, "d d"]:
    centred = _masked(weights, rows) - mean(weights, rows)
    if centred.dtype != jnp.float32 or len(weights) <= LONG_SUM:
        return matmul(centred.T * weights, centred)
    size = max(_BLOCK, math.isqrt(len(weights)))
    weighted = _blocks(weights[:, None] * centred, size)
    return einsum("bni,bnj->bij", weighted, _blocks(centred, size)).sum(0)


@jit
def std(weights: Weights, rows: Float[Array, "n d"]) -> Float[Array, " d"]:
    centred = _masked(weights, rows) - mean(weights, rows)
    # In float32 the squares of very small or large units would leave the range.
    unit = jax.lax.stop_gradient(total(weights, jnp.abs(centred)))
    unit = jnp.where(unit > 0, unit, 1)
    return unit * safe_sqrt(total(weights, _masked(weights, (centred / unit) ** 2)))


@jit
def quantile(
    weights: Weights, rows: Float[Array, "n d"], q: Float[Array, "*q"]
) -> Float[Array, "*q d"]:
    """Interpolates between the rows, each placed at the middle of its weight."""

    def of_column(column: Float[Array, " n"]) -> Float[Array, "*q"]:
        order = jnp.argsort(jnp.where(weights > 0, column, jnp.inf))
        mass = weights[order]
        levels = jnp.where(mass > 0, jnp.cumsum(mass) - mass / 2, 2)
        largest = column[order[jnp.count_nonzero(mass) - 1]]
        return jnp.interp(q, levels, jnp.where(mass > 0, column[order], largest))

    return jnp.moveaxis(jax.lax.map(of_column, _masked(weights, rows).T), 0, -1)
