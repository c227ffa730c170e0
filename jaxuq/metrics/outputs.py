"""The push-forward of a result, as a measure that distances accept."""

from typing import Any

from jaxuq._checks import require
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.ensemble.evaluate import evaluate
from jaxuq.inversion.kernel_density import KernelDensity
from jaxuq.models.base import ModelLike
from jaxuq.results.distribution import Distribution, live_rows


def output_density(
    result: Distribution | Ensemble, model: ModelLike | None = None, *, bandwidth: Any = None
) -> KernelDensity:
    """The distribution of the outputs under a result, or under an ensemble's prior.

    It is a kernel density estimate with the weighted outputs' own mean and covariance, and it is
    a prior, so `hellinger` compares it with another or with an observed measure.

    Args:
        result: A result or an ensemble.
        model: Another function of x to push the nodes through, in place of the ensemble's.
        bandwidth: The kernels' width in standard deviations. The default is Scott's rule.
    """
    if not isinstance(result, Distribution | Ensemble):
        raise TypeError(
            f"`result` must be a result or an Ensemble, but is a {type(result).__name__}."
        )
    ensemble = result.ensemble if isinstance(result, Distribution) else result
    u, weights = ensemble.filled, result.weights
    if model is not None:
        if not callable(model):
            raise TypeError(f"`model` must be a function of x, but is {model!r}.")
        x = live_rows(ensemble.x, weights)
        u, ok = evaluate(model, x)
        u = require(ok, "`model` fails at nodes that carry weight.", u)
    return KernelDensity.fit(u, weights, bandwidth, "The outputs", keep_spread=True)
