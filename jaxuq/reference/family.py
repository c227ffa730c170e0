"""The parameters of a population, scaled so that beforehand each is standard normal.

So the penalty on a vector φ of parameters is |φ|², and φ = 0 is the first guess.
"""

import math
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from jaxuq._arrays import Quick, library
from jaxuq.reference.coordinates import Coordinates, placed
from jaxuq.reference.law import Law, Warp

Vector = Float[Array, " parameters"]

# A spread is within a factor of about e of a level that is within e² of a third of the prior's SD.
USUAL_SPREAD, _LEVEL_SD = 1 / 3, 2.0
# This expects a skewness within about ±0.2, and gives way quickly to evidence of more.
_SKEW_SD = 0.13
_LOG_RATIO_SD, _LOG_ODDS_SD = 0.5, 1.5
# With a standard error this large in its logarithm, a spread's 90% interval reaches zero.
LOOSE_SPREAD = 0.37
# A location is held within the prior's bounds by a ramp this smooth.
_RAMP = 0.003


class Blocks(NamedTuple):
    """φ in parts. `offsets`, `ratios` and `odds` compare each further component with the first."""

    location: Any
    spread: Any
    correlations: Any
    shape: Any
    offsets: Any
    ratios: Any
    odds: Any
    noise: Any


class Family(Quick):
    """Which parameters a population has. `varying` are positions among the free inputs.

    With `pooled`, the spreads share a level, so that a narrow population is no surprise once some
    of its spreads are known. `assays` is the number of observables whose noise is unknown. Every
    method takes a batch of parameter vectors too.
    """

    coordinates: Coordinates
    varying: tuple[int, ...] = eqx.field(static=True)
    components: int = eqx.field(static=True, default=1)
    correlated: bool = eqx.field(static=True, default=True)
    shaped: bool = eqx.field(static=True, default=False)
    pooled: bool = eqx.field(static=True, default=False)
    assays: int = eqx.field(static=True, default=0)

    @property
    def _shapes(self) -> list[tuple[int, ...]]:
        free, varying, others = len(self.coordinates.free), len(self.varying), self.components - 1
        pairs = self.correlated * varying * (varying - 1) // 2
        further = (others, varying), (others, varying), (others,)
        shape = (2 * self.shaped, varying)
        return [(free,), (varying,), (pairs,), shape, *further, (2, self.assays)]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self._shapes))

    def split(self, phi: Any) -> Blocks:
        blocks, start = [], 0
        for shape in self._shapes:
            end = start + math.prod(shape)
            blocks.append(phi[..., start:end].reshape(*phi.shape[:-1], *shape))
            start = end
        return Blocks(*blocks)

    def location(self, phi: Any) -> Float[Array, "*laws components free"]:
        """Each component's location, which for a shared input is its value."""
        xp, blocks, coordinates = library(phi), self.split(phi), self.coordinates
        first = xp.matmul(blocks.location, coordinates.factor.T)[..., None, :]
        y = first + placed(_after_a_zero(blocks.offsets, -2), self.varying, 0 * first)
        gaps = xp.maximum(xp.stack([coordinates.lower - y, y - coordinates.upper]), -1)
        under, over = _RAMP * xp.logaddexp(0, gaps / _RAMP)
        return y + under - over

    def law(self, phi: Any) -> Law:
        xp, blocks, columns = library(phi), self.split(phi), np.array(self.varying, int)
        log_spread = xp.matmul(blocks.spread, self._pooling.astype(phi.dtype))[..., None, :]
        log_spread += math.log(USUAL_SPREAD)
        skew, tail = blocks.shape[..., :1, :], blocks.shape[..., 1:, :]
        odds = xp.exp(_LOG_ODDS_SD * _after_a_zero(blocks.odds, -1))
        return Law(
            odds / odds.sum(-1, keepdims=True),
            self.location(phi)[..., columns],
            xp.exp(log_spread + _LOG_RATIO_SD * _after_a_zero(blocks.ratios, -2)),
            self._correlation_factor(blocks.correlations),
            _shape(skew, tail) if self.shaped else None,
            self.coordinates.lower[columns],
            self.coordinates.upper[columns],
        )

    def nodes(self, phi: Any, z: Any) -> tuple[Any, Any]:
        """Every component's point y for each row of standard normals `z`, and their weights."""
        xp, law = library(phi, z), self.law(phi)
        y = placed(law.from_scores(law.scores(z)), self.varying, self.location(phi))
        y = xp.moveaxis(y, 0, -3).reshape(*phi.shape[:-1], -1, y.shape[-1])
        return y, xp.tile(law.shares, len(z)) / len(z)

    def parameters(self, y: Any, spread: Any, shares: Any, like: Blocks | None = None) -> Any:
        """φ for normal components with the locations `y`, these spreads and these shares.

        Correlations and noise are those of `like`, or else the first guesses.
        """
        blocks = self.split(np.zeros(self.size))
        blocks = blocks._replace(
            location=np.linalg.solve(self.coordinates.factor, y[0]),
            spread=np.linalg.solve(self._pooling, np.log(spread[0] / USUAL_SPREAD)),
            correlations=(like or blocks).correlations,
            offsets=(y[1:] - y[0])[:, list(self.varying)],
            ratios=np.log(spread[1:] / spread[0]) / _LOG_RATIO_SD,
            odds=np.log(shares[1:] / shares[0]) / _LOG_ODDS_SD,
            noise=(like or blocks).noise,
        )
        return np.concatenate([np.ravel(block) for block in blocks])

    @property
    def _pooling(self) -> np.ndarray:
        """The symmetric square root of the log-spreads' covariance, I + (level's SD)² 11ᵀ."""
        size = len(self.varying)
        excess = math.sqrt(1 + self.pooled * size * _LEVEL_SD**2) - 1
        return np.eye(size) + excess / max(size, 1)

    def _correlation_factor(self, entries: Any) -> Float[Array, "*laws varying varying"]:
        """A unit triangular matrix with its rows normalised, so any entries give correlations."""
        xp, size = library(entries), len(self.varying)
        source = np.zeros((size, size), int)
        if self.correlated:
            source[np.tril_indices(size, -1)] = 1 + np.arange(entries.shape[-1])
        below = _after_a_zero(entries, -1)[..., source] / math.sqrt(2 * max(size - 1, 1))
        factor = below + xp.eye(size, dtype=entries.dtype)
        return factor / xp.sqrt((factor**2).sum(-1, keepdims=True))


def _shape(skew: Any, tail: Any) -> Warp:
    """Tails as light as a uniform law's are two standard deviations from the normal's."""
    xp = library(skew)
    log_tail = 0.1 * tail + 0.15 * (1 - xp.exp(-xp.maximum(tail, -3.5)))
    return Warp(0.95 * xp.tanh(_SKEW_SD * xp.sinh(xp.clip(skew, -5, 5))), xp.exp(log_tail))


def _after_a_zero(values: Any, axis: int) -> Any:
    xp, shape = library(values), list(values.shape)
    shape[axis] = 1
    return xp.concatenate([xp.zeros(shape, values.dtype), values], axis)
