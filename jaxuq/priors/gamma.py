"""The gamma law's distribution function and its inverse, from tables.

JAX has no `gammaincinv`, and its `gammainc` iterates. Between the logit of a probability and the
logarithm of its quantile the relation is gentle, so cubic pieces give about ten digits.
"""

import math
from functools import lru_cache

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import special

_LOGITS = np.linspace(-40.0, 40.0, 4096)
# Under this logarithm of a quantile, the first term of the series is exact.
_SERIES_BELOW = -40.0


def log_quantile(shape: float, logit: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
    """The logarithm of the quantile at the probability whose logit is given."""
    return _cubic(logit, _LOGITS, *_table(shape))


def logit_cdf(shape: float, log_value: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
    """The inverse of `log_quantile`."""
    logs, logits, slopes = _inverse_table(shape)
    inside = _cubic(log_value, logs, logits, slopes)
    if logs[0] > _SERIES_BELOW:
        return inside
    log_share = shape * jnp.minimum(log_value, _SERIES_BELOW) - math.lgamma(shape + 1)
    series = log_share - jnp.log(-jnp.expm1(log_share))
    return jnp.where(log_value < _SERIES_BELOW, series, inside)


@lru_cache(maxsize=64)
def _inverse_table(shape: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    ends = _table(shape)[0][[0, -1]]
    logs = np.linspace(max(ends[0], _SERIES_BELOW), ends[1], len(_LOGITS))
    below, above = special.gammainc(shape, np.exp(logs)), special.gammaincc(shape, np.exp(logs))
    return logs, np.log(below / above), _density_of_log(shape, logs) / (below * above)


def _density_of_log(shape: float, logs: np.ndarray) -> np.ndarray:
    return np.exp(shape * logs - np.exp(logs) - special.gammaln(shape))


@lru_cache(maxsize=64)
def _table(shape: float) -> tuple[np.ndarray, np.ndarray]:
    below, above = special.expit(_LOGITS), special.expit(-_LOGITS)
    quantiles = np.where(
        _LOGITS < 0, special.gammaincinv(shape, below), special.gammainccinv(shape, above)
    )
    series = (special.log_expit(_LOGITS) + special.gammaln(shape + 1)) / shape
    logs = np.where(series < _SERIES_BELOW, series, np.log(np.maximum(quantiles, 1e-300)))
    return logs, below * above / _density_of_log(shape, logs)


def _cubic(x: Array, xs: np.ndarray, ys: np.ndarray, slopes: np.ndarray) -> Array:
    """Hermite interpolation of a table with even steps, held at its ends."""
    step, rises = float(xs[-1] - xs[0]) / (len(xs) - 1), np.diff(ys)
    start, end = slopes[:-1] * step, slopes[1:] * step
    place = jnp.clip((x - float(xs[0])) / step, 0, len(xs) - 1)
    piece = jnp.clip(place.astype(jnp.int32), 0, len(xs) - 2)
    a, b, c, d = (
        jnp.asarray(column, x.dtype).at[piece].get(mode="promise_in_bounds")
        for column in (ys[:-1], start, 3 * rises - 2 * start - end, start + end - 2 * rises)
    )
    t = place - piece.astype(x.dtype)
    return a + t * (b + t * (c + t * d))
