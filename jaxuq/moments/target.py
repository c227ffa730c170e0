"""What was measured: which averages, their values and their error bars."""

from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jaxuq._arrays import in_numpy_if_eager, library
from jaxuq._checks import as_floats, as_vector, readable, require
from jaxuq._jax import matmul
from jaxuq.data.columns import select
from jaxuq.data.summary import Summary
from jaxuq.emulator.accuracy import counted, errors_of_means, is_emulated, within_error_bars
from jaxuq.ensemble.ensemble import Ensemble


class Covariance(eqx.Module):
    """A mean and a covariance matrix to fit, of the model's outputs or of its inputs.

    The averages fitted are the means, then the second moments about `mean`, row by row through
    the upper triangle. Those are linear in the density, and are the covariances once the means fit.
    """

    mean: Float[Array, " k"]
    cov: Float[Array, "k k"]
    of: Literal["outputs", "inputs"] = eqx.field(static=True)

    def __init__(
        self, mean: Any, cov: Any, *, of: Literal["outputs", "inputs"] = "outputs"
    ) -> None:
        if of not in ("outputs", "inputs"):
            raise ValueError(f'`of` must be "outputs" or "inputs", but is {of!r}.')
        self.mean, self.of = as_vector(mean, "mean"), of
        cov = _as_symmetric(jnp.atleast_2d(as_floats(cov, "cov")), "cov", self.mean.size)
        self.cov = require(jnp.diag(cov) >= 0, "`cov` has a negative variance.", cov)

    def features(self, values: Float[Array, "n k"]) -> Float[Array, "n m"]:
        rows, columns = np.triu_indices(self.mean.size)
        centred = values - self.mean
        return jnp.hstack([values, centred[:, rows] * centred[:, columns]])

    @property
    def target(self) -> Float[Array, " m"]:
        return jnp.concatenate([self.mean, self.cov[np.triu_indices(self.mean.size)]])

    @property
    def labels(self) -> tuple[str, ...]:
        pairs = zip(*np.triu_indices(self.mean.size), strict=True)
        means = (f"mean[{i}]" for i in range(self.mean.size))
        return (*means, *(f"cov[{i}, {j}]" for i, j in pairs))


class Target(eqx.Module):
    """The measured averages `y` of m columns, each a function of a node's inputs and outputs."""

    y: Float[Array, " m"]
    sigma: Float[Array, "..."] | None
    A: Float[Array, "m k"] | None
    statistics: Summary | Covariance | None

    @property
    def of_inputs(self) -> bool:
        return isinstance(self.statistics, Covariance) and self.statistics.of == "inputs"

    @property
    def dof(self) -> Any:
        """How many averages there are, less the empty variances of single readings under `jit`."""
        m = self.y.shape[-1]
        if not isinstance(self.statistics, Summary):
            return m
        varied = select(self.statistics.columns, "variance")[1]
        return m - (readable(self.statistics.n)[varied] == 1).sum(dtype=self.y.dtype)

    def columns(self, x: Float[Array, "n d"], u: Float[Array, "n q"]) -> Float[Array, "n m"]:
        values = x if self.of_inputs else u
        if self.A is not None:
            values = matmul(values, self.A.T)
        return values if self.statistics is None else self.statistics.features(values)

    def standardise(self, differences: Float[Array, "*n m"]) -> Float[Array, "*n m"]:
        """Express differences in independent standard errors."""
        if self.sigma is None:
            return differences
        if self.sigma.ndim < 2:
            return differences / self.sigma
        factor = jnp.linalg.cholesky(self.sigma)
        inverse = solve_triangular(factor, jnp.eye(len(factor), dtype=factor.dtype), lower=True)
        return matmul(differences, inverse.T)

    def correlate(self, standardised: Float[Array, " m"]) -> Float[Array, " m"]:
        """Express standardised differences in each average's own standard error."""
        if self.sigma is None or self.sigma.ndim < 2:
            return standardised
        return matmul(jnp.linalg.cholesky(self.sigma), standardised) / self.standard_errors

    @property
    def standard_errors(self) -> Float[Array, " m"]:
        return _standard_errors(self.y, self.sigma)

    @property
    def labels(self) -> tuple[str, ...]:
        if self.statistics is None:
            return tuple(f"y[{index}]" for index in range(self.y.shape[-1]))
        return tuple(self.statistics.labels)


@in_numpy_if_eager
def _standard_errors(y: Array, sigma: Array | None) -> Float[Array, " m"]:
    xp = library(y, sigma)
    if sigma is None:
        return xp.ones_like(y)
    return xp.broadcast_to(xp.sqrt(xp.diag(sigma)) if sigma.ndim == 2 else sigma, y.shape)


def as_target(ensemble: Ensemble, y: Any, sigma: Any, A: Any) -> Target:
    """Check the measurements against the ensemble."""
    of_inputs = isinstance(y, Covariance) and y.of == "inputs"
    size = (ensemble.x if of_inputs else ensemble.u).shape[1]
    source = f"the ensemble has {size} {'inputs' if of_inputs else 'readouts'}"
    if A is not None:
        A = as_floats(A, "A")
        A = A[None] if A.ndim == 1 else A
        if A.ndim != 2 or A.shape[1] != size:
            raise ValueError(f"`A` has shape {A.shape}, but {source}: it needs a column for each.")
        size, source = len(A), f"`A` has {len(A)} rows"
    statistics = None
    if isinstance(y, Summary):
        if sigma is not None:
            raise ValueError(
                "`sigma` cannot be given with a Summary, which has its own error bars."
            )
        statistics = counted(y.aligned(ensemble.model if A is None else None, size), ensemble, A)
        y, sigma = statistics.target, statistics.total_sigma
    else:
        if isinstance(y, Covariance):
            statistics, given, y = y, y.mean.size, y.target
        else:
            y = as_vector(y, "y")
            given = y.size
        if given != size:
            raise ValueError(f"`y` has {given} values, but {source}.")
        sigma = None if sigma is None else _as_sigma(sigma, y.size)
        if sigma is not None and is_emulated(ensemble) and not of_inputs:
            sigma = _with_emulators_error(ensemble, Target(y, sigma, A, statistics))
    return Target(y, sigma, A, statistics)


def _with_emulators_error(ensemble: Ensemble, target: Target) -> Float[Array, "..."]:
    moments, own = target.statistics, target.standard_errors
    errors = errors_of_means(ensemble, target.y if moments is None else moments.mean, target.A)
    if isinstance(moments, Covariance):
        sd, (a, b) = jnp.sqrt(jnp.diag(moments.cov)), np.triu_indices(len(errors))
        errors = jnp.concatenate([errors, (sd[a] * errors[b] + sd[b] * errors[a]) / 2])
    errors = within_error_bars(errors.astype(own.dtype), own)
    if target.sigma is not None and target.sigma.ndim == 2:
        return target.sigma + jnp.diag(errors**2)
    return jnp.hypot(own, errors)


def _as_sigma(sigma: Any, m: int) -> Float[Array, "..."]:
    sigma = as_floats(sigma, "sigma")
    if sigma.ndim == 2:
        sigma = _as_symmetric(sigma, "sigma", m)
        definite = jnp.isfinite(jnp.linalg.cholesky(jax.lax.stop_gradient(sigma)))
        return require(definite, "`sigma`, a covariance matrix, must be positive definite.", sigma)
    if sigma.shape not in ((), (1,), (m,)):
        raise ValueError(
            f"`sigma` must be a scalar, {m} standard errors or a {m} × {m} covariance matrix, "
            f"but has shape {sigma.shape}."
        )
    return require(
        readable(sigma) > 0, "`sigma` must be positive. For an exact match pass `lam=0`.", sigma
    )


def _as_symmetric(matrix: Array, name: str, size: int) -> Float[Array, "size size"]:
    if matrix.shape != (size, size):
        raise ValueError(f"`{name}` must be {size} × {size}, but has shape {matrix.shape}.")
    scale = jnp.sqrt(jnp.abs(jnp.diag(matrix)))
    symmetric = jnp.abs(matrix - matrix.T) <= 1e-4 * jnp.outer(scale, scale)
    return require(symmetric, f"`{name}`, a covariance matrix, must be symmetric.", matrix)
