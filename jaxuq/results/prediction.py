"""What a fitted population would do under another model or dose."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from jaxuq import _weighted
from jaxuq._checks import as_probabilities, is_traced
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.ensemble.push_forward import push_forward
from jaxuq.models.base import ModelLike
from jaxuq.results.distribution import Distribution


class Prediction(eqx.Module):
    """The spread of a model's outputs across a population, as weighted rows `u`."""

    u: Float[Array, "n q"]
    weights: Float[Array, " n"]
    dropped_mass: Float[Array, ""]

    def mean(self) -> Float[Array, " q"]:
        """The population's mean of each output."""
        return _weighted.mean(self.weights, self.u)

    def std(self) -> Float[Array, " q"]:
        """The population's standard deviation of each output, without any assay noise."""
        return _weighted.std(self.weights, self.u)

    def cov(self) -> Float[Array, "q q"]:
        """The covariance matrix of the outputs."""
        return _weighted.cov(self.weights, self.u)

    def quantile(self, q: Any) -> Float[Array, "*probabilities q"]:
        """Each output's quantiles at the probabilities `q`."""
        q = as_probabilities(q, "q")
        return _weighted.quantile(self.weights, self.u, q)


def predict(
    result: Distribution, model: ModelLike | None = None, *, max_dropped: float = 0.05
) -> Prediction:
    """The outputs of `model` over the population `result`; by default, those of its own model.

    Only the nodes that carry weight are solved. Failing on more than `max_dropped` of the
    population is an error.
    """
    if not isinstance(result, Distribution):
        raise TypeError(f"`result` must be a fit or an inversion, not a {type(result).__name__}.")
    if model is None:
        return Prediction(result.ensemble.u, result.weights, result.dropped_mass)
    x, weights = result.ensemble.x, result.weights
    if not is_traced(x, weights):
        carrying = np.asarray(weights) > 0
        x, weights = np.asarray(x)[carrying], np.asarray(weights)[carrying]
    solved = push_forward(model, x, max_dropped=1)
    weighted = Ensemble(x, solved.u, weights, max_dropped=max_dropped)
    return Prediction(weighted.u, weighted.weights, weighted.dropped_mass)
