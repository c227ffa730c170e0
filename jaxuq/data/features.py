"""The compiled kernels of a `Summary`: its columns at given outputs, and its bootstrap."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxuq._compiled import jit
from jaxuq._jax import divide, safe_sqrt
from jaxuq.data.assay import chance_at_most
from jaxuq.data.columns import Kind, select


@jit
def features(summary: Any, u: Float[Array, "n q"]) -> Float[Array, "n m"]:
    u = summary.assay.sampled(u if summary.position is None else u[:, summary.position])
    reading, noise = summary.assay.moments(u)
    deviation = reading - summary.mean
    square = deviation**2 + noise
    blocks = [
        reading[:, _groups_with(summary, "mean")],
        jnp.where(summary.n > 1, square, 0)[:, _groups_with(summary, "variance")],
    ]
    for kind in ("quantile", "fraction"):
        index, group, _ = select(summary.columns, kind)
        variance = summary.assay.variance(u)[:, group]
        below = chance_at_most(summary.threshold[index], u[:, group], variance)
        blocks.append(below if kind == "quantile" else 1 - below)
    # The correlation to first order. The bare product would add the errors of both variances.
    index, a, b = select(summary.columns, "correlation")
    scores, squares = divide(deviation, summary.sd), divide(square, summary.sd**2)
    excess = (squares[:, a] + squares[:, b]) / 2 - 1
    blocks.append(scores[:, a] * scores[:, b] - summary.target[index] * excess)
    return jnp.hstack(blocks).astype(u.dtype)


@jit
def total_sigma(summary: Any) -> Float[Array, " m"]:
    """An error e moves a mean by up to e, a variance by about SD × e, and a share by e / 2 SD."""
    group = np.array([column.group for column in summary.columns])
    kinds = np.array([column.kind for column in summary.columns])
    error, sd = summary.model_error[group], summary.sd[group]
    others = jnp.where(kinds == "variance", error * (sd + error), divide(error, 2 * sd))
    return jnp.hypot(summary.sigma, jnp.where(kinds == "mean", error, others))


def _groups_with(summary: Any, kind: Kind) -> np.ndarray | slice:
    group = select(summary.columns, kind)[1]
    return slice(None) if len(group) == len(summary.mean) else group


@jit
def resampled(summary: Any, key: PRNGKeyArray) -> Any:
    target, sigma, influence = summary.target, summary.total_sigma, summary.influence
    column_key, subject_key = jax.random.split(key)
    z = jax.random.normal(column_key, target.shape, target.dtype)
    if influence is not None:
        multipliers = jax.random.normal(subject_key, (influence.subjects,), target.dtype)
        moves = influence.value * multipliers[influence.subject]
        z = z.at[influence.column].set(0).at[influence.column].add(moves)
    moved = target + sigma * z
    # A lognormal step keeps a variance positive, with the same mean and standard deviation.
    index, group, _ = select(summary.columns, "variance")
    step = jnp.log1p(divide(sigma[index], target[index]) ** 2)
    variance = target[index] * jnp.exp(safe_sqrt(step) * z[index] - step / 2)
    moved = moved.at[index].set(variance)
    index = select(summary.columns, "quantile", "fraction", "correlation")[0]
    least = np.array([-(summary.columns[i].kind == "correlation") for i in index], moved.dtype)
    moved = moved.at[index].set(jnp.clip(moved[index], least, 1))
    sd = summary.sd.at[group].set(safe_sqrt(variance).astype(summary.sd.dtype))
    return summary._replace(mean=summary.of_means(moved, summary.mean), sd=sd, target=moved)
