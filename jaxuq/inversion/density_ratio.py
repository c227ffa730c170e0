"""The density-ratio update of Butler, Jakeman and Wildey (2018)."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxuq._checks import as_scalar, is_traced, require
from jaxuq._jax import divide
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.ensemble.evaluate import evaluate
from jaxuq.inversion.cells import OnCells
from jaxuq.inversion.kernel_density import KernelDensity
from jaxuq.inversion.observed import as_observed
from jaxuq.priors.base import Prior, Rows
from jaxuq.results.distribution import Distribution


class DensityRatio(OnCells):
    """The result of `density_ratio`. Its `mode()` is the maximal updated density (MUD) point.

    `expected_ratio` is E[r] under the prior, which is near 1 if the model can reach the data.
    `observed` and `predicted` are the two densities on the outputs. With a model, `pdf` and
    `sample` run it at new points. Without one, they use the nearest node.
    """

    ensemble: Ensemble
    weights: Float[Array, " n"]
    expected_ratio: Float[Array, ""]
    observed: Prior
    predicted: KernelDensity
    least_log_predicted: Float[Array, ""]

    @property
    def _on_cells(self) -> bool:
        return self.ensemble.model is None

    def ratio(self, x: Rows) -> Float[Array, " n"]:
        if (model := self.ensemble.model) is None:
            return super().ratio(x)
        u, ok = evaluate(model, x)
        u = jnp.where(ok[:, None], u, self.predicted.mean)
        # Beyond the nodes' outputs the estimate falls far faster than the true density can.
        log_predicted = jnp.maximum(self.predicted._log_prob(u), self.least_log_predicted)
        return _ratios(self.observed._log_prob(u), log_predicted, ok) / self.expected_ratio

    def _headline(self) -> str:
        return f"Density-ratio update, E[r] = {float(self.expected_ratio):.3f}"

    def _relative_log_prob(self, x: Rows) -> Float[Array, " n"]:
        return (OnCells if self._on_cells else Distribution)._relative_log_prob(self, x)

    def _sample(self, key: PRNGKeyArray, n: int) -> Rows:
        return (OnCells if self._on_cells else Distribution)._sample(self, key, n)


def density_ratio(
    ensemble: Ensemble, observed: Any, *, bandwidth: Any = None, tolerance: Any = 0.25
) -> DensityRatio:
    """Multiply the prior by r, the observed density of the outputs over their predicted density.

    Args:
        ensemble: The nodes and their outputs, which give the predicted kernel density estimate.
        observed: A prior on the outputs, or an array of observed outputs to estimate it from.
        bandwidth: The kernels' width in standard deviations. The default is Scott's rule.
        tolerance: The furthest that E[r] may lie from 1 without an error.
    """
    observed = as_observed(ensemble, observed)
    tolerance = as_scalar(tolerance, "tolerance", finite=False)
    tolerance = require(tolerance >= 0, "`tolerance` must be zero or more.", tolerance)
    predicted = KernelDensity.fit(ensemble.filled, ensemble.weights, bandwidth, "The outputs")
    if not isinstance(observed, Prior):
        even = jnp.full(len(observed), 1 / len(observed), observed.dtype)
        observed = KernelDensity.fit(observed, even, bandwidth, "The columns of `observed`")
    u = _live_outputs(ensemble.filled, ensemble.weights)
    weights, expected, least = _update(
        ensemble.weights, observed._log_prob(u), predicted._log_prob(u)
    )
    value = "far from 1" if is_traced(expected) else f"{float(expected):.3g}, not near 1"
    weights = require(
        (jnp.abs(expected - 1) <= tolerance) & (expected > 0),
        f"E[r] is {value}. Below 1, the model cannot explain the data: widen the prior, or check "
        "the model and the units. Above 1, the kernels are too wide or the nodes too few: use more "
        "nodes, or `invert`. Raise `tolerance` to accept it.",
        weights,
    )
    return DensityRatio(ensemble, weights, expected, observed, predicted, least)  # pyright: ignore[reportCallIssue]


@jax.jit
def _live_outputs(u: Rows, weights: Array) -> Rows:
    return jnp.where(weights[:, None] > 0, u, u[weights.argmax()])


@jax.jit
def _ratios(log_observed: Array, log_predicted: Array, ok: Array) -> Float[Array, " n"]:
    counts = ok & jnp.isfinite(log_observed)
    return jnp.where(counts, jnp.exp(jnp.where(counts, log_observed - log_predicted, 0)), 0)


@jax.jit
def _update(weights: Array, log_observed: Array, log_predicted: Array) -> tuple[Array, ...]:
    masses = weights * _ratios(log_observed, log_predicted, weights > 0)
    return divide(masses, masses.sum()), masses.sum(), log_predicted.min()
