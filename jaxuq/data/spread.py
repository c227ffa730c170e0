"""The spread from which standard errors are taken.

A variance from ten readings is off by half. Dividing by it makes χ² too large, and gives most
weight to the groups whose variance came out low. So each log-variance is drawn towards a line in
the log-mean through all the readouts, as far as their scatter about that line allows, and the
doubt that remains widens the error bars. One readout alone gets about Student's t.
"""

from functools import partial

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
    xp = library(mean, sd, dof)
    bias, sampling = log_chi2_moments(xp.maximum(dof, 1) / 2)
    logs = 2 * xp.log(xp.where(known, sd, 1)) - bias
    level = _log_level(mean, known)

    # From here on there is a row for each scatter.
    scatter, add = _SCATTERS.astype(sd.dtype)[:, None], partial(xp.sum, axis=1, keepdims=True)
    weights = xp.where(known, 1 / (sampling + scatter**2), 0)
    total = xp.where(known.any(), add(weights), 1)
    x, y = (values - add(weights * values) / total for values in (level, logs))
    precision = add(weights * x**2) + 1 / _SLOPE_VARIANCE
    slope = (add(weights * x * y) + _SLOPE / _SLOPE_VARIANCE) / precision
    residual = y - slope * x
    misfit = add(weights * residual**2) + (slope - _SLOPE) ** 2 / _SLOPE_VARIANCE
    volume = add(xp.log(xp.where(known, weights, 1))) - xp.log(total * precision)
    pull = xp.where(known, weights * sampling, 1)
    doubts = pull * scatter**2 + pull**2 * (1 / total + x**2 / precision)
    # A variance far under the line is mostly chance, so those are averaged before the log.
    under = xp.log(pull + (1 - pull) * xp.exp(xp.minimum(residual, 0)))
    centres = logs - residual + xp.where(residual < 0, under, (1 - pull) * residual)
    chance = xp.softmax((volume - misfit) / 2, axis=0)
    centre = (chance * centres).sum(0)
    doubt = (chance * (doubts + (centres - centre) ** 2)).sum(0)
    return xp.where(known.any(), xp.exp(centre), 0), xp.minimum(doubt, _MOST_DOUBT)


def log_chi2_moments(half: Values) -> tuple[Values, Values]:
    """The mean and variance of log(χ²ₖ / k) for k = 2 `half`, by series that hold down to k = 1."""
    mean = (
        library(half).log1p(1 / half) - 1 / half - 1 / (2 * half + 2) - 1 / (12 * (half + 1) ** 2)
    )
    return mean, 1 / half**2 + 1 / (half + 0.5)


def _log_level(mean: Values, known: Bool[Array, " r"]) -> Values:
    """The log-means, raised to the least known one; zero unless the known means are positive."""
    xp = library(mean, known)
    least = xp.min(xp.where(known, mean, xp.inf))
    usable = known.any() & (least > 0)
    return xp.log(xp.where(usable, xp.maximum(mean, least), 1))
