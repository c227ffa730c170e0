"""The density-ratio update of Butler, Jakeman and Wildey (2018)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxuq._checks import as_scalar, is_traced, require
from jaxuq._compiled import jit
from jaxuq._jax import divide
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.ensemble.evaluate import evaluate
from jaxuq.inversion.cells import OnCells
from jaxuq.inversion.kernel_density import KernelDensity
from jaxuq.inversion.matching import doubts_about, match, require_enough_nodes
from jaxuq.inversion.observed import as_observed
from jaxuq.priors.base import Prior, Rows
from jaxuq.results.distribution import Distribution, live_rows, log_prob_at

_NOTABLE_RATIO = 0.1  # Kernel estimates alone leave E[r] nearer to 1 than this.


class DensityRatio(OnCells):
    """The result of `density_ratio`. Its `mode()` is the maximal updated density (MUD) point.

    `expected_ratio` is E[r] under the prior, which is near 1 if the model can reach the data.
    `observed` and `predicted` are the two densities on the outputs. With a model, `pdf` and
    `sample` run it at new points. Without one, they use the nearest node. So they do if observed
    samples were matched to the nearest outputs, and then `gap` is as in `Inversion`.
    """

    ensemble: Ensemble
    weights: Float[Array, " n"]
    expected_ratio: Float[Array, ""]
    observed: Prior
    predicted: KernelDensity
    least_log_predicted: Float[Array, ""]
    gap: Float[Array, ""] | None = None

    @property
    def doubts(self) -> tuple[str, ...]:
        lost, expected = 1 - self.expected_ratio, float(self.expected_ratio)
        if self.gap is not None:
            return (*doubts_about(lost, self.gap), *super().doubts)
        far = (
            f"E[r] is {expected:.3g}: the model cannot reach all the data, or the kernels are wide."
        )
        return (far, *super().doubts) if abs(lost) > _NOTABLE_RATIO else super().doubts

    @property
    def _on_cells(self) -> bool:
        return not self.ensemble.runnable or self.gap is not None

    def ratio(self, x: Rows) -> Float[Array, " n"]:
        if (model := self.ensemble.model) is None or self._on_cells:
            return super().ratio(x)
        u, ok = evaluate(model, x)
        u = jnp.where(ok[:, None], u, self.predicted.mean)
        # Beyond the nodes' outputs the estimate falls far faster than the true density can.
        log_predicted = jnp.maximum(self.predicted.log_prob_of_rows(u), self.least_log_predicted)
        return _ratios(self.observed.log_prob_of_rows(u), log_predicted, ok) / self.expected_ratio

    def _headline(self) -> str:
        return f"Density-ratio update, E[r] = {float(self.expected_ratio):.3f}"

    def unnormalised_log_prob(self, x: Rows) -> Float[Array, " n"]:
        return (OnCells if self._on_cells else Distribution).unnormalised_log_prob(self, x)

    def _sample(self, key: PRNGKeyArray, n: int) -> Rows:
        return (OnCells if self._on_cells else Distribution)._sample(self, key, n)


def density_ratio(
    ensemble: Ensemble, observed: Any, *, bandwidth: Any = None, tolerance: Any = 0.25
) -> DensityRatio:
    """Multiply the prior by r, the observed density of the outputs over their predicted density.

    Args:
        ensemble: The nodes and their outputs, which give the predicted kernel density estimate.
        observed: A prior on the outputs, or an array of observed outputs to estimate it from.
        bandwidth: The kernels' width in standard deviations. The default is Scott's rule, or for
            observed samples the kernels of `invert`, which adapt to the samples and the nodes.
        tolerance: The furthest that E[r] may lie from 1 without an error.
    """
    observed = as_observed(ensemble, observed)
    tolerance = as_scalar(tolerance, "tolerance", finite=False)
    tolerance = require(tolerance >= 0, "`tolerance` must be zero or more.", tolerance)
    u, volumes = live_rows(ensemble.u, ensemble.weights), ensemble.weights
    predicted = KernelDensity.fit(u, volumes, bandwidth, "The outputs")
    samples, gap, adapt = observed, None, bandwidth is None and not isinstance(observed, Prior)
    if not isinstance(observed, Prior):
        even = jax.device_put(np.full(len(observed), 1 / len(observed), observed.dtype))
        name = "The columns of `observed`"
        observed = KernelDensity.fit(observed, even, bandwidth, name, keep_spread=adapt)
    if adapt:
        found = match(ensemble.x, u, volumes, samples, None)
        masses = _with_kernel_derivative(found.masses, u, volumes, observed, predicted)
        (weights, expected), least, gap = _normalise(masses), jnp.zeros((), u.dtype), found.gap
        weights = require_enough_nodes(weights, found, 1 - expected, tolerance)
    else:
        weights, expected, least = _update(volumes, *_log_densities(u, observed, predicted))
    value = "far from 1" if is_traced(expected) else f"{float(expected):.3g}, not near 1"
    weights = require(
        (jnp.abs(expected - 1) <= tolerance) & (expected > 0),
        f"E[r] is {value}. Below 1, the model cannot explain the data: widen the prior, or check "
        "the model and the units. Above 1, the kernels are too wide or the nodes too few: use more "
        "nodes, or `invert`. Raise `tolerance` to accept it.",
        weights,
    )
    return DensityRatio(ensemble, weights, expected, observed, predicted, least, gap)  # pyright: ignore[reportArgumentType]


def _log_densities(u: Rows, observed: Prior, predicted: Prior) -> tuple[Array, Array]:
    return log_prob_at(observed, u), predicted.log_prob_of_rows(u)


@jax.custom_jvp
def _with_kernel_derivative(masses: Array, *_: Any) -> Array:
    """Matched masses move in jumps, so they take the relative derivative of the kernels' r."""
    return masses


@_with_kernel_derivative.defjvp
def _kernel_derivative(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    def smooth(u: Rows, volumes: Array, observed: Prior, predicted: Prior) -> Array:
        return _update(volumes, *_log_densities(u, observed, predicted))[0]

    weights, change = jax.jvp(smooth, primals[1:], tangents[1:])
    return primals[0], divide(primals[0], weights) * change


@jit
def _normalise(masses: Array) -> tuple[Array, Array]:
    return divide(masses, masses.sum()), masses.sum()


@jit
def _ratios(log_observed: Array, log_predicted: Array, ok: Array) -> Float[Array, " n"]:
    counts = ok & jnp.isfinite(log_observed)
    return jnp.where(counts, jnp.exp(jnp.where(counts, log_observed - log_predicted, 0)), 0)


@jit
def _update(weights: Array, log_observed: Array, log_predicted: Array) -> tuple[Array, ...]:
    masses = weights * _ratios(log_observed, log_predicted, weights > 0)
    return *_normalise(masses), log_predicted.min()
