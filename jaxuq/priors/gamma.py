"""The gamma law's distribution function and its inverse, from one table.

JAX has no `gammaincinv`, and its `gammainc` iterates. Between the logit of a probability and the
logarithm of its quantile the relation is gentle, so cubic pieces give about ten digits.
"""

from functools import lru_cache

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import special

_LOGITS = np.linspace(-40.0, 40.0, 4096)


def log_quantile(shape: float, logit: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
    """The logarithm of the quantile at the probability whose logit is given."""
    logs, slopes = _table(shape)
    logit = jnp.clip(logit, _LOGITS[0], _LOGITS[-1])
    piece = ((logit - _LOGITS[0]) / (_LOGITS[1] - _LOGITS[0])).astype(jnp.int32)
    return _cubic(logit, piece, _LOGITS, logs, slopes)


def logit_cdf(shape: float, log_value: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
    """The inverse of `log_quantile`."""
    logs, slopes = _table(shape)
    log_value = jnp.clip(log_value, float(logs[0]), float(logs[-1]))
    edges = jnp.asarray(logs, log_value.dtype)
    piece = jnp.searchsorted(edges, log_value, method="scan_unrolled") - 1
    return _cubic(log_value, piece, logs, _LOGITS, 1 / slopes)


@lru_cache(maxsize=64)
def _table(shape: float) -> tuple[np.ndarray, np.ndarray]:
    below, above = special.expit(_LOGITS), special.expit(-_LOGITS)
    quantiles = np.where(
        _LOGITS < 0, special.gammaincinv(shape, below), special.gammainccinv(shape, above)
    )
    # Where the quantile underflows, the first term of the series is exact.
    series = (special.log_expit(_LOGITS) + special.gammaln(shape + 1)) / shape
    logs = np.where(series < -40, series, np.log(np.maximum(quantiles, 1e-300)))
    log_density = shape * logs - np.exp(logs) - special.gammaln(shape)
    return logs, below * above / np.exp(log_density)


def _cubic(x: Array, piece: Array, xs: np.ndarray, ys: np.ndarray, slopes: np.ndarray) -> Array:
    """Hermite interpolation of the table, on the given piece."""
    widths, rises = np.diff(xs), np.diff(ys)
    start, end = slopes[:-1] * widths, slopes[1:] * widths
    columns = (
        xs[:-1],
        widths,
        ys[:-1],
        start,
        3 * rises - 2 * start - end,
        start + end - 2 * rises,
    )
    left, width, *coefficients = (
        jnp.take(jnp.asarray(column, x.dtype), jnp.maximum(piece, 0), mode="clip")
        for column in columns
    )
    t = (x - left) / width
    return coefficients[0] + t * (coefficients[1] + t * (coefficients[2] + t * coefficients[3]))
