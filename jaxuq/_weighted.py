"""Statistics of weighted rows. The weights sum to one, and a row of weight zero may be NaN."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from jaxuq._jax import einsum, heaviest, matmul, safe_sqrt

Weights = Float[Array, " n"]


def _masked(weights: Weights, values: Shaped[Array, "n *rest"]) -> Shaped[Array, "n *rest"]:
    counts = jnp.expand_dims(weights > 0, range(1, values.ndim))
    return jnp.where(counts | jnp.isfinite(values), values, 0)


@jax.jit
def ess(weights: Weights) -> Float[Array, ""]:
    return 1 / jnp.sum(weights**2, axis=-1)


@jax.jit
def mean(weights: Weights, values: Shaped[Array, "n *rest"]) -> Float[Array, "*rest"]:
    # Summing differences from one row keeps the digits that a large offset would take.
    values = _masked(weights, values).astype(jnp.result_type(values, weights))
    origin = heaviest(weights, values)
    origin = jnp.where(jnp.isfinite(origin), origin, 0)
    return origin + einsum("n,n...->...", weights, values - origin)


@jax.jit
def cov(weights: Weights, rows: Float[Array, "n d"]) -> Float[Array, "d d"]:
    centred = _masked(weights, rows) - mean(weights, rows)
    return matmul(centred.T * weights, centred)


@jax.jit
def std(weights: Weights, rows: Float[Array, "n d"]) -> Float[Array, " d"]:
    centred = _masked(weights, rows) - mean(weights, rows)
    # In float32 the squares of very small or large units would leave the range.
    unit = jax.lax.stop_gradient(matmul(weights, jnp.abs(centred)))
    unit = jnp.where(unit > 0, unit, 1)
    return unit * safe_sqrt(matmul(weights, _masked(weights, (centred / unit) ** 2)))


@jax.jit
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
