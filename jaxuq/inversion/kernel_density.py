"""A Gaussian kernel density estimate, as a prior."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import ndtr, ndtri
from jaxtyping import Array, Float, PRNGKeyArray

from jaxuq import _weighted
from jaxuq._checks import as_scalar, require
from jaxuq._compiled import filter_jit
from jaxuq._jax import divide, matmul, safe_sqrt
from jaxuq.inversion.kernel_sum import kernel_sum
from jaxuq.priors.base import Prior, Rows, default_names, inside_cube
from jaxuq.results.distribution import add_log, draw_rows


class KernelDensity(Prior):
    """Normal kernels on weighted `centres`, with covariance `factor @ factor.T`."""

    centres: Rows
    weights: Float[Array, " n"]
    factor: Float[Array, "d d"]
    mean: Float[Array, " d"]
    std: Float[Array, " d"]

    @staticmethod
    def fit(
        rows: Rows, weights: Array, bandwidth: Any, name: str, *, keep_spread: bool = False
    ) -> "KernelDensity":
        """The kernel is the rows' covariance times `bandwidth` squared, by default by Scott's rule.

        That is SciPy's `gaussian_kde`. `keep_spread` shrinks it to the rows' own covariance.
        """
        if bandwidth is not None:
            bandwidth = as_scalar(bandwidth, "bandwidth")
            bandwidth = require(bandwidth > 0, "`bandwidth` must be positive.", bandwidth)
        *fields, regular = _fit(rows, weights, bandwidth, keep_spread)
        message = (
            f"{name} have no density: one is constant or a linear function of the others, or "
            "they rest on too few rows. Leave such outputs out, or use `invert`."
        )
        return KernelDensity(*require(regular, message, fields))  # pyright: ignore[reportArgumentType]

    @property
    def names(self) -> tuple[str, ...]:
        return default_names(self.centres.shape[-1])

    @property
    def uniform_on_cube(self) -> bool:
        return False

    def to_unit(self, x: Rows) -> Rows:
        return ndtr((x - self.mean) / self.std)

    def from_unit(self, unit: Rows) -> Rows:
        return self.mean + self.std * ndtri(inside_cube(unit))

    def _log_prob(self, x: Rows) -> Float[Array, " n"]:
        centres, queries, log_peak = _whiten(self, x)
        return add_log(log_peak, kernel_sum(centres, self.weights, queries))

    @filter_jit
    def _sample(self, key: PRNGKeyArray, n: int) -> Rows:
        centre_key, noise_key = jax.random.split(key)
        centres = draw_rows(centre_key, self.centres, self.weights, n)
        noise = jax.random.normal(noise_key, centres.shape, centres.dtype)
        return centres + matmul(noise, self.factor.T)


@filter_jit
def _fit(rows: Rows, weights: Array, bandwidth: Array | None, keep_spread: bool) -> list[Array]:
    mean, size, dim = _weighted.mean(weights, rows), _weighted.ess(weights), rows.shape[1]
    offsets = jnp.where(weights[:, None] > 0, rows - mean, 0)
    unit = jax.lax.stop_gradient(jnp.abs(offsets).max(0))
    cov = _weighted.cov(weights, divide(offsets, unit)) * divide(size, size - 1)
    std = safe_sqrt(jnp.diag(cov))
    factor = jnp.linalg.cholesky(divide(cov, jnp.outer(std, std)))
    regular = jnp.all(jnp.diag(factor) ** 2 > 32 * jnp.finfo(rows.dtype).eps)
    width = size ** (-1 / (dim + 4)) if bandwidth is None else bandwidth
    shrink = jax.lax.rsqrt(1 + width**2) if keep_spread else 1
    factor *= (shrink * width * unit * std)[:, None]
    return [mean + shrink * offsets, weights, factor, mean, unit * std, regular]


@filter_jit
def _whiten(density: KernelDensity, x: Rows) -> tuple[Rows, Rows, Float[Array, ""]]:
    centres, queries = (
        solve_triangular(density.factor, (rows - density.mean).T, lower=True).T
        for rows in (density.centres, x.astype(density.centres.dtype))
    )
    log_peak = -jnp.log(jnp.diag(density.factor)).sum() - density.dim / 2 * math.log(2 * math.pi)
    return centres, queries, log_peak
