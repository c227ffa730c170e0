"""The statistics that a population is fitted to, as weighted rows of outputs predict them.

Each is put on a scale where its sampling error is close to normal. In order they are:

    mean           asinh(mean / s), with s the readout's measured SD: a logarithm, but through zero.
                   A mean of logarithms is left as it is
    variance       log(variance / s²)
    correlation    Fisher's z, atanh(r)
    share          the average of Φ((edge − reading) / width), a smoothed distribution function
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxuq._arrays import Quick, library
from jaxuq.data.assay import Assay, chance_at_most, safe_root
from jaxuq.data.spread import log_chi2_moments

Outputs = Float[Array, "n q"]
Weights = Float[Array, " n"]
Features = Float[Array, "n features"]
Values = Float[Array, " m"]

LEAST_VARIANCE, MOST_CORRELATION = 1e-8, 0.9999
# In measured SDs. Fourth powers of this still fit in float32.
_FURTHEST = 1e6
_FEWEST_SIMULATED = 2048
_TAIL_RIDGE = 5


class Moments(NamedTuple):
    """The readings' means less the measured ones, and their SDs, both in measured SDs."""

    shift: Float[Array, " r"]
    sd: Float[Array, " r"]
    correlation: Float[Array, " pairs"]
    share: Float[Array, " edges"]


class Statistics(Quick):
    """What was measured of r readouts, and by whom."""

    position: Int[Array, " r"]
    mean: Float[Array, " r"]
    scale: Float[Array, " r"]
    assay: Assay
    observable: Int[Array, " r"]
    """Readouts of one observable share their unknown noise."""
    varied: Int[Array, " variances"]
    pairs: Int[Array, "2 pairs"]
    edge_of: Int[Array, " edges"]
    edge: Float[Array, " edges"]
    width: Float[Array, " edges"]
    counted: Bool[Array, " edges"]
    """Whether the measured share is a plain count, as a published one is, and not smoothed."""
    observed: Values
    errors: Values
    """Their standard errors, as far as the data alone tell."""
    count: Values
    """The number of individuals behind each statistic."""
    floor: Values
    """The least standard error, from `error_floor` or from replicates."""
    guard: Values
    """A small standard error that is always added, since a model may predict none."""
    overlaps: Float[Array, "designs m m"]
    """nᵢⱼ / √(nᵢ nⱼ), where nᵢⱼ individuals are behind both statistics.

    The first design weights the fit. Where it is not known who was measured, there is a second.
    """

    def noisy(self, phi: Float[Array, "2 observables"]) -> Assay:
        """The assay, with any unknown noise e^φ times its first guess."""
        if not phi.size:
            return self.assay
        (additive, relative), assay = library(phi).exp(phi)[:, self.observable], self.assay
        return assay.with_noise(assay.noise * additive, assay.relative_noise * relative)

    def measured(self, u: Outputs) -> Float[Array, "n r"]:
        """Each readout's true value, from the model's outputs."""
        return self.assay.sampled(u[:, self.position])

    def scaled_mean(self, mean: Any) -> Any:
        """Means of the readings, on the scale of their statistics."""
        return self.assay.if_log(mean, library(mean).arcsinh(mean / self.scale))

    def slope_of_mean(self, shift: Any) -> Any:
        """The derivative of that by the mean, in measured SDs, `shift` of them from the data."""
        slope = 1 / library(self.mean).hypot(1, self.mean / self.scale + shift)
        return self.assay.if_log(self.scale, slope)

    def features(self, u: Outputs, assay: Assay) -> Features:
        """For each individual, the columns whose averages over a population give the statistics."""
        u = self.measured(u)
        width = (assay.variance(u)[:, self.edge_of] + self.width**2) ** 0.5
        return self._features(*assay.moments(u), (self.edge - u[:, self.edge_of]) / width)

    def _features(self, mean: Any, variance: Any, to_edges: Any) -> Features:
        xp, (a, b) = library(mean), self.pairs
        scores = xp.clip((mean - self.mean) / self.scale, -_FURTHEST, _FURTHEST)
        squares = scores**2 + xp.minimum(variance / self.scale**2, _FURTHEST**2)
        return xp.hstack([scores, squares, scores[:, a] * scores[:, b], xp.ndtr(to_edges)])

    def _blocks(self, features: Any) -> list[Any]:
        ends = np.cumsum([self.mean.size, self.mean.size, self.pairs.shape[1]])
        return library(features).split(features, ends, -1)

    def moments(self, averages: Float[Array, " features"]) -> Moments:
        xp, (a, b) = library(averages), self.pairs
        shift, square, product, share = self._blocks(averages)
        sd = xp.sqrt(xp.maximum(square - shift**2, 0) + LEAST_VARIANCE)
        correlation = xp.clip((product - shift[a] * shift[b]) / (sd[a] * sd[b]), -1, 1)
        return Moments(shift, sd, MOST_CORRELATION * correlation, share)

    def values(self, moments: Moments) -> Values:
        xp = library(moments)
        means = self.scaled_mean(self.mean + self.scale * moments.shift)
        variances = 2 * xp.log(moments.sd[self.varied])
        return xp.concatenate([means, variances, xp.arctanh(moments.correlation), moments.share])

    def first_order(self, moments: Moments, changes: Features) -> Float[Array, "n m"]:
        """How the statistics change with each row of `changes` in the features' averages."""
        xp, (a, b), (shift, sd, r, _) = library(changes), self.pairs, moments
        of_shift, of_square, of_product, of_share = self._blocks(changes)
        of_mean = of_shift * self.slope_of_mean(shift)
        of_log_variance = (of_square - 2 * shift * of_shift) / sd**2
        of_covariance = of_product - shift[a] * of_shift[:, b] - shift[b] * of_shift[:, a]
        of_r = of_covariance / (sd[a] * sd[b])
        of_r -= r * (of_log_variance[:, a] + of_log_variance[:, b]) / 2
        return xp.hstack([of_mean, of_log_variance[:, self.varied], of_r / (1 - r**2), of_share])

    def sampling_error(
        self, u: Outputs, weights: Weights, assay: Assay, moments: Moments, normal: Any, nodes: Any
    ) -> tuple[Values, Float[Array, "designs m m"], Values]:
        """If the population is this: the statistics' bias, their covariance under each design, and
        a ridge to add to that before it is inverted.

        Readings are simulated with the draws `normal`, of `simulated_shape`. `nodes` is the number
        of independent individuals that the rows `u` are as accurate as.
        """
        xp, copies = library(u), len(normal) // len(u)
        readings = assay.read(xp.tile(self.measured(u), (copies, 1)), normal)
        to_edges = (self.edge - readings[:, self.edge_of]) / self.width
        to_edges = xp.where(self.counted, xp.where(to_edges < 0, -_FURTHEST, _FURTHEST), to_edges)
        features = self._features(readings, 0, to_edges)
        simulated = xp.tile(weights, copies) / copies
        centred = (features - xp.matmul(simulated, features)) * safe_root(simulated)[:, None]
        influence = self.first_order(moments, centred)
        product = xp.matmul(influence.T, influence)
        own = xp.diag(product) + float(xp.finfo(product.dtype).tiny) ** 0.2
        bias, variance = self._in_small_samples(own, moments)
        variance += own / nodes
        factor = xp.sqrt(variance / own)
        covariance = product * factor * factor[:, None]

        # Errors that replicates show are alike within a readout, and independent between readouts.
        excess = xp.maximum(self.floor**2 / variance - 1, 1e-12)
        excess = xp.concatenate([excess[: len(own) - self.edge.size], excess[self.edge_of]])
        readout = xp.concatenate(
            [xp.arange(self.mean.size), self.varied, self.pairs[0], self.edge_of]
        )
        together = (readout == readout[:, None]) * xp.sqrt(excess * excess[:, None])
        # Terms of order 1/n fill the directions in which the statistics do not vary to first order.
        second_order = (0.2 / self.count + 1e-4) * variance * (1 + excess) + self.guard**2
        second_order += (2 * self._error_of_smoothing(u, weights, assay, moments)) ** 2
        # The ridge, a share of each variance, keeps the weights from trusting those directions.
        ridge = 0.3 / self.count + 0.5 * len(own) * xp.sum(simulated**2) ** 1.5 + 2e-3
        ridge += self._ridge_for_tails(readings, simulated, len(u))
        covariances = covariance * (self.overlaps + together) + xp.diag(second_order)
        return bias, covariances, ridge * variance * (1 + excess)

    def _ridge_for_tails(self, readings: Any, weights: Weights, nodes: int) -> Values:
        """The share of its variance that is added to each correlation and to its two variances.

        Some contrasts among these are nearly exact to first order. With heavy tails a few readings,
        or a few nodes, upset them by about kurtosis / n, which would pass for a subpopulation.
        """
        xp, (a, b) = library(readings), self.pairs
        if not a.size:
            return xp.zeros_like(self.count)
        scores = xp.clip((readings - self.mean) / self.scale, -_FURTHEST, _FURTHEST)
        squares = (scores - xp.matmul(weights, scores)) ** 2 + LEAST_VARIANCE
        kurtosis = xp.matmul(weights, (squares / xp.matmul(weights, squares)) ** 2)
        paired = xp.isin(xp.arange(self.mean.size), self.pairs)
        excess = xp.maximum(kurtosis - 3, 0) * paired
        each = xp.concatenate([excess[self.varied], xp.maximum(excess[a], excess[b])])
        each = xp.pad(each, (self.mean.size, self.edge.size))
        return _TAIL_RIDGE * each / xp.minimum(self.count, nodes)

    def _error_of_smoothing(
        self, u: Outputs, weights: Weights, assay: Assay, moments: Moments
    ) -> Values:
        """How far each predicted share, which is smoothed, lies from the count that was measured.

        It is negligible unless the readings pile up near the edge, as against a ceiling.
        """
        if not self.edge.size:
            return 0 * self.count
        xp, u = library(u), self.measured(u)
        below = chance_at_most(self.edge, u[:, self.edge_of], assay.variance(u)[:, self.edge_of])
        errors = xp.where(self.counted, xp.matmul(weights, below) - moments.share, 0)
        return xp.pad(errors, (len(self.observed) - self.edge.size, 0))

    def simulated_shape(self, rows: int) -> tuple[int, int]:
        return rows * -(-_FEWEST_SIMULATED // rows), self.mean.size

    def _in_small_samples(self, own: Values, moments: Moments) -> tuple[Values, Values]:
        """Each statistic's bias and variance, where to first order those are 0 and `own` / n.

        For normal readings they are those of log χ² and of Fisher's z. Heavier tails add e / n at
        first, but less once single readings dominate a sample; log(1 + 3e/n) / 3 follows that.
        """
        xp, ends = library(own), np.cumsum([self.mean.size, self.varied.size, self.pairs.shape[1]])
        own, n = xp.split(own, ends), xp.split(self.count, ends)

        def of_tails(block: int, if_normal: float) -> Array:
            return xp.log1p(xp.maximum(3 * (own[block] - if_normal) / n[block], -0.2)) / 3

        half, tails, pairs = xp.maximum(n[1] - 1, 1) / 2, of_tails(1, 2), xp.maximum(n[2], 3.5)
        mean_of_log, variance_of_log = log_chi2_moments(half)
        bias = [0 * n[0], mean_of_log - tails / 2, moments.correlation / (2 * pairs - 2), 0 * n[3]]
        of_log_variance = xp.maximum(variance_of_log + tails, 0.05 / half)
        of_z = xp.maximum(1 / (pairs - 3) + of_tails(2, 1), 0.1 / pairs)
        variance = [own[0] / n[0], of_log_variance, of_z, own[3] / n[3]]
        return xp.concatenate(bias), xp.concatenate(variance)
