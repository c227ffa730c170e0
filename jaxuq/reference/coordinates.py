"""The prior's own scale, in which a population is taken to be normal."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxuq._arrays import Quick, library
from jaxuq.priors.base import Prior, Rows

Free = Float[Array, " free"]


class Extent(eqx.Module):
    """All that coordinates need of a prior. Priors that agree in these share compiled programs."""

    bounds: tuple[Float[Array, " d"], Float[Array, " d"]]
    log_scaled: tuple[bool, ...] = eqx.field(static=True)
    fixed: tuple[bool, ...] = eqx.field(static=True)

    @staticmethod
    def of(prior: Prior) -> "Extent":
        return Extent(prior.bounds, tuple(prior.log_scaled), tuple(prior.fixed))


class Coordinates(Quick):
    """y = (log x − centre) / scale for a log-scaled input, and (x − centre) / scale for another.

    The prior has mean 0 and SD 1 in y. Only the `free` inputs, those that the prior does not fix,
    have a coordinate; the others keep their values in `template`.
    """

    logged: Bool[Array, " free"]
    centre: Free
    scale: Free
    lower: Free
    upper: Free
    """The prior's bounds in y, which may be infinite."""
    factor: Float[Array, "free free"]
    """The Cholesky factor of the prior's correlations."""
    template: Float[Array, " d"]
    free: tuple[int, ...] = eqx.field(static=True)

    @staticmethod
    def of(prior: Prior | Extent | None, x: Any, weights: Any) -> "Coordinates":
        """From finite, weighted nodes of the prior. With no prior they also show its scale."""
        xp, template = library(x), x[0]
        free = tuple(i for i in range(x.shape[1]) if prior is None or not prior.fixed[i])
        columns = np.array(free, int)
        x = x[:, columns]
        if prior is None:
            logged, bounds = _looks_logarithmic(x, weights), xp.stack([x.min(0), x.max(0)])
        else:
            logged = xp.array(prior.log_scaled)[columns]
            bounds = xp.array(prior.bounds, x.dtype)[:, columns]
        y, centre, scale = _standardised(_straighten(x, logged), weights)
        lower, upper = (_straighten(bounds, logged) - centre) / scale
        correlations = 0.99 * xp.matmul(y.T * weights, y) + 0.01 * xp.eye(len(free), dtype=x.dtype)
        factor = xp.linalg.cholesky(correlations)
        return Coordinates(logged, centre, scale, lower, upper, factor, template, free)

    def to_y(self, x: Rows) -> Float[Array, "n free"]:
        return (_straighten(x[:, np.array(self.free)], self.logged) - self.centre) / self.scale

    def to_x(self, y: Any) -> Float[Array, "*batch d"]:
        xp, straight = library(self.centre, y), self.centre + self.scale * y
        values = xp.where(self.logged, xp.exp(xp.where(self.logged, straight, 0)), straight)
        return placed(values, self.free, self.template)

    def log_stretch(self, y: Float[Array, "n free"]) -> Float[Array, "n free"]:
        """log dx/dy."""
        xp = library(y)
        return xp.log(self.scale) + xp.where(self.logged, self.centre + self.scale * y, 0)


def placed(values: Any, columns: tuple[int, ...], others: Any) -> Any:
    """`others`, with `values` in these `columns` of its last axis."""
    xp, size = library(values, others), others.shape[-1]
    if len(columns) == size:
        return values
    values = values if columns else xp.zeros((*values.shape[:-1], 1), values.dtype)
    source = np.array([columns.index(i) if i in columns else -1 for i in range(size)])
    return xp.where(source >= 0, values[..., source], others)


def _straighten(x: Any, logged: Any) -> Any:
    xp = library(x, logged)
    logs = xp.where(x > 0, xp.log(xp.where(x > 0, x, 1)), -np.inf)
    return xp.where(logged, logs, x)


def _standardised(values: Any, weights: Any) -> tuple[Any, Any, Any]:
    xp = library(values)
    # Dividing by the range first keeps squares within float32.
    unit = values.max(0) - values.min(0)
    mean, unit = xp.matmul(weights, values), xp.where(unit > 0, unit, 1)
    sd = unit * xp.sqrt(xp.matmul(weights, ((values - mean) / unit) ** 2) + 1e-20)
    return (values - mean) / sd, mean, sd


def _looks_logarithmic(x: Any, weights: Any) -> Bool[Array, " d"]:
    """Whether each input is positive, and less skewed as a logarithm."""

    def skewness(values: Rows) -> Float[Array, " d"]:
        return abs(library(x).matmul(weights, _standardised(values, weights)[0] ** 3))

    positive = x.min(0) > 0
    return positive & (skewness(_straighten(x, positive)) < skewness(x))
