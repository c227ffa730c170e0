"""A population's distribution in the prior's own scale y: a mixture of near-normal laws.

In each component, input i is yᵢ = location + spread · g(vᵢ), cut off at the prior's bounds. The
scores v are standard normal, with correlations that the components share. g has mean 0 and SD 1,
and is the identity unless the input is skewed or has tails unlike a normal law's.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from jaxuq._arrays import library

# At 1.5 the lightest tails are about those of a uniform law, and the density still has one mode.
_BEND = 1.5
_FAR = 12.0
_BISECTIONS = 30
_POINTS, _WEIGHTS = np.polynomial.hermite_e.hermegauss(24)
_WEIGHTS = _WEIGHTS / _WEIGHTS.sum()

EachComponent = Float[Array, "*laws components varying"]


class Warp(NamedTuple):
    """g(v) ∝ b + skew · √(2 + b²) for b ∝ sinh(tail · asinh(1.5 v)), standardised.

    Both steps are sinh–arcsinh maps (Jones and Pewsey, Biometrika 96, 761, 2009). g is the identity
    at `skew` 0 and `tail` 1, and `skew` lies between −1 and 1.
    """

    skew: Float[Array, "*laws 1 varying"]
    tail: Float[Array, "*laws 1 varying"]

    def _bent(self, v: Any) -> Array:
        xp = library(self, v)
        b = xp.sinh(self.tail * xp.arcsinh(_BEND * v)) / xp.sinh(self.tail * math.asinh(_BEND))
        return b + self.skew * xp.sqrt(2 + b**2)

    def forward(self, v: Array) -> Array:
        mean, variance = _normal_moments(self._bent, self.skew)
        return (self._bent(v) - mean) / variance**0.5

    def inverse(self, g: Array) -> tuple[Array, Array]:
        """v, and dv/dg."""
        xp, (mean, variance) = library(self, g), _normal_moments(self._bent, self.skew)
        bent, rest = mean + variance**0.5 * g, 1 - self.skew**2
        b = (bent - self.skew * xp.sqrt(bent**2 + 2 * rest)) / rest
        unit = xp.sinh(self.tail * math.asinh(_BEND))
        angle = xp.clip(xp.arcsinh(unit * b) / self.tail, -_FAR, _FAR)
        by_b = xp.cosh(angle) * unit / (_BEND * self.tail * xp.hypot(1, unit * b))
        return xp.sinh(angle) / _BEND, by_b * variance**0.5 / (
            1 + self.skew * b / xp.sqrt(2 + b**2)
        )


class Law(NamedTuple):
    """The inputs that vary between individuals. Leading axes make it a batch of laws."""

    shares: Float[Array, "*laws components"]
    location: EachComponent
    spread: EachComponent
    factor: Float[Array, "*laws varying varying"]
    """The Cholesky factor of the scores' correlations."""
    shape: Warp | None
    lower: Float[Array, " varying"]
    upper: Float[Array, " varying"]

    def from_scores(self, v: Any) -> Array:
        """The points at which each input's distribution function is Φ(v), in each component."""
        xp, (below, inside) = library(self, v), self._cut()
        v = _probit(below + inside * xp.ndtr(v))
        y = self.location + self.spread * (v if self.shape is None else self.shape.forward(v))
        return xp.clip(y, self.lower, self.upper)

    def scores(self, z: Any) -> Float[Array, "n *laws 1 varying"]:
        """Correlate rows of independent standard normals."""
        xp = library(self, z)
        return xp.moveaxis(xp.matmul(self.factor, z.T), -1, 0)[..., None, :]

    def log_density(self, y: Float[Array, "n varying"]) -> Float[Array, " n"]:
        """Of one law, at points within the bounds."""
        xp, (below, inside) = library(self, y), self._cut()
        uncut, slope = self._uncut_scores(y[:, None])
        cut = inside < 1 - xp.finfo(y.dtype).eps ** 0.5
        v = xp.where(cut, _probit((xp.ndtr(uncut) - below) / inside), uncut)
        log_slopes = (v**2 - uncut**2) / 2 + xp.log(slope / inside)
        return xp.logsumexp(self.log_normal(v) + log_slopes.sum(-1) + xp.log(self.shares), -1)

    def log_normal(self, v: Float[Array, "*batch varying"]) -> Float[Array, "*batch"]:
        """The log-density of one law's scores."""
        xp = library(self, v)
        z = xp.matmul(v, xp.invert_lower(self.factor).T)
        return -(z**2 + math.log(2 * math.pi)).sum(-1) / 2 - xp.log(xp.diag(self.factor)).sum()

    def moments(self) -> tuple[EachComponent, EachComponent]:
        """Each component's means and variances."""
        return _normal_moments(self.from_scores, self.location)

    def component_medians(self) -> EachComponent:
        return self.from_scores(0 * self.location)

    def median(self) -> Float[Array, "*laws varying"]:
        """By bisection between the components' medians."""
        xp, medians, (below, inside) = library(self), self.component_medians(), self._cut()
        low, high = medians.min(-2), medians.max(-2)
        for _ in range(_BISECTIONS * (medians.shape[-2] > 1)):
            middle = (low + high) / 2
            each = (xp.ndtr(self._uncut_scores(middle[..., None, :])[0]) - below) / inside
            under = (self.shares[..., None] * each).sum(-2) < 0.5
            low, high = xp.where(under, middle, low), xp.where(under, high, middle)
        return low

    def _uncut_scores(self, y: Array) -> tuple[Array, Array]:
        """v for the law without its bounds, and dv/dy."""
        g = (y - self.location) / self.spread
        v, slope = (g, 1) if self.shape is None else self.shape.inverse(g)
        return v, slope / self.spread

    def _cut(self) -> tuple[EachComponent, EachComponent]:
        """The mass of the uncut law under the lower bound, and between the bounds."""
        xp = library(self)

        def under(bound: Array) -> Array:
            v, _ = self._uncut_scores(xp.where(xp.isfinite(bound), bound, 0))
            return xp.where(xp.isfinite(bound), xp.ndtr(xp.clip(v, -_FAR, _FAR)), bound > 0)

        below = under(self.lower)
        return below, under(self.upper) - below


def _normal_moments(function: Any, like: Array) -> tuple[Array, Array]:
    """The mean and variance of an elementwise function of a standard normal, by Gauss–Hermite."""
    points, weights = (
        part.astype(like.dtype).reshape(-1, *like.ndim * [1]) for part in (_POINTS, _WEIGHTS)
    )
    values = function(points)
    mean = (values * weights).sum(0)
    return mean, ((values - mean) ** 2 * weights).sum(0)


def _probit(p: Array) -> Array:
    xp = library(p)
    limit = 1 - 8 * xp.finfo(p.dtype).eps
    return 2**0.5 * xp.erfinv(xp.clip(2 * p - 1, -limit, limit))
