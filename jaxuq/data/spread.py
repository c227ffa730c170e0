"""The spread from which standard errors are taken.

A variance from ten readings is off by half. Dividing by it makes χ² too large, and gives most
weight to the groups whose variance came out low. So each log-variance is drawn towards a line in
the log-mean through all the readouts, as far as their scatter about that line allows, and the
doubt that remains widens the error bars. One readout alone gets about Student's t.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxuq._arrays import library

Values = Float[Array, " r"]

# True log-variances scatter about the line by one of these, each as likely beforehand.
_SCATTERS = np.geomspace(0.125, 8.0, 13)
# The slope is 0 for additive noise and 2 for a constant coefficient of variation.
_SLOPE, _SLOPE_VARIANCE = 2.0, 1.0
_MOST_DOUBT = 5.0


def moderated_variance(
    mean: Values, sd: Values, dof: Values, known: Bool[Array, " r"]
) -> tuple[Values, Values]:
    """The typical true variance of each readout, and the variance of its logarithm.

    Readouts that are not `known` get the line's value, or zero if none is known.
    """
    bias, sampling = log_chi2_moments(jnp.maximum(dof, 1) / 2)
    logs = 2 * jnp.log(jnp.where(known, sd, 1)) - bias
    level = _log_level(mean, known)

    def given(scatter: Array) -> tuple[Array, Values, Values]:
        weights = jnp.where(known, 1 / (sampling + scatter**2), 0)
        total = jnp.where(known.any(), weights.sum(), 1)
        x, y = (values - (weights * values).sum() / total for values in (level, logs))
        precision = (weights * x**2).sum() + 1 / _SLOPE_VARIANCE
        slope = ((weights * x * y).sum() + _SLOPE / _SLOPE_VARIANCE) / precision
        residual = y - slope * x
        misfit = (weights * residual**2).sum() + (slope - _SLOPE) ** 2 / _SLOPE_VARIANCE
        volume = jnp.log(jnp.where(known, weights, 1)).sum() - jnp.log(total * precision)
        pull = jnp.where(known, weights * sampling, 1)
        doubt = pull * scatter**2 + pull**2 * (1 / total + x**2 / precision)
        # A variance far under the line is mostly chance, so those are averaged before the log.
        under = jnp.log(pull + (1 - pull) * jnp.exp(jnp.minimum(residual, 0)))
        centre = logs - residual + jnp.where(residual < 0, under, (1 - pull) * residual)
        return (volume - misfit) / 2, centre, doubt

    evidence, centres, doubts = jax.vmap(given)(jnp.asarray(_SCATTERS, sd.dtype))
    chance = jax.nn.softmax(evidence)[:, None]
    centre = (chance * centres).sum(0)
    doubt = (chance * (doubts + (centres - centre) ** 2)).sum(0)
    return jnp.where(known.any(), jnp.exp(centre), 0), jnp.minimum(doubt, _MOST_DOUBT)


def log_chi2_moments(half: Values) -> tuple[Values, Values]:
    """The mean and variance of log(χ²ₖ / k) for k = 2 `half`, by series that hold down to k = 1."""
    mean = (
        library(half).log1p(1 / half) - 1 / half - 1 / (2 * half + 2) - 1 / (12 * (half + 1) ** 2)
    )
    return mean, 1 / half**2 + 1 / (half + 0.5)


def _log_level(mean: Values, known: Bool[Array, " r"]) -> Values:
    """The log-means, raised to the least known one; zero unless the known means are positive."""
    least = jnp.min(jnp.where(known, mean, jnp.inf))
    usable = known.any() & (least > 0)
    return jnp.log(jnp.where(usable, jnp.maximum(mean, least), 1))
