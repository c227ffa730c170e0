"""What a fitted population would do under another model or dose."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxuq import _weighted
from jaxuq._checks import as_probabilities, is_traced, require_eager
from jaxuq._jax import Packed
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.ensemble.evaluate import evaluate
from jaxuq.ensemble.push_forward import push_forward
from jaxuq.models.base import ModelLike
from jaxuq.results.distribution import Distribution
from jaxuq.results.readouts import readouts_of
from jaxuq.results.report import Report, describe_outputs


class Range(NamedTuple):
    """An estimate, with a lower and an upper limit of the same shape."""

    estimate: Float[Array, "..."]
    lower: Float[Array, "..."]
    upper: Float[Array, "..."]


class Nudged(NamedTuple):
    """Populations near a fitted one, from which a statistic's uncertainty is found by differences.

    In order they are the fitted one, k after a step along each axis of its uncertainty, k after a
    step back, and a few far ones, several standard errors away. Under each design of the study, the
    half-width of an interval is the norm of the k differences times that design's `reach`.
    """

    x: Float[Array, "populations n d"]
    weights: Float[Array, "populations n"]
    reach: Float[Array, "designs k draws"]


class Uncertain(Distribution):
    """A result that knows how far other data could have moved it."""

    @abc.abstractmethod
    def nudged(self, level: float) -> list[Nudged]:
        """For each solution that fits at this confidence `level`, the best first."""


class Prediction(eqx.Module):
    """The spread of a model's outputs across a population, as weighted rows `u`."""

    u: Float[Array, "n q"]
    weights: Float[Array, " n"]
    dropped_mass: Float[Array, ""]
    _source: Packed[tuple[Distribution, ModelLike | None] | None] = eqx.field(
        default=Packed(None), repr=False
    )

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

    def interval(
        self, statistic: Callable[["Prediction"], Any] = mean, level: float = 0.9
    ) -> Range:
        """A confidence interval for `statistic(prediction)`, by default each output's mean.

        It holds the doubt about the population that `fit_population` found, carried through the
        model to first order. Eager only.
        """
        require_eager("interval", self)
        if not callable(statistic):
            raise TypeError(f"`statistic` must be a function of a prediction, not {statistic!r}.")
        result, model = self._source.unpack() or (None, None)
        if not isinstance(result, Uncertain):
            raise TypeError(
                "Intervals need a result of `fit_population`. For a moment fit, use "
                "`bootstrap(fit, lambda fit: predict(fit, model).mean(), key=key)`."
            )
        model = result.ensemble.model if model is None else model
        if model is None:
            raise ValueError("`interval` needs to solve the model: pass it to `predict` or `load`.")
        estimate = np.asarray(statistic(self), float)
        best, *rivals = result.nudged(level)
        limits = [_limits(best, model, statistic, estimate)]
        limits += [_limits(rival, model, statistic) for rival in rivals]
        return Range(*map(jnp.asarray, (estimate, np.min(limits, (0, 1)), np.max(limits, (0, 1)))))

    def __str__(self) -> str:
        return repr(self) if is_traced(self) or self.u.ndim > 2 else self._report().text()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str | None:
        return None if self.u.ndim > 2 else self._report().html()

    def _report(self) -> Report:
        result, model = self._source.unpack() or (None, None)
        named = {} if result is None else readouts_of(result, model, self.u.shape[1])
        labels = [named[j].label if j in named else f"u[{j}]" for j in range(self.u.shape[1])]
        lost = 100 * float(self.dropped_mass)
        notes = [f"The model failed on {lost:.2g}%, which was dropped."] * (lost > 0)
        headline = "How the outputs differ between individuals, without assay noise."
        return Report(headline, [describe_outputs(labels, self.u, self.weights)], notes)


def _limits(
    nudged: Nudged, model: ModelLike, statistic: Callable[..., Any], estimate: Any = None
) -> np.ndarray:
    """The lower and upper limit about `estimate`, or else about the statistic on these nodes.

    Errors are taken as normal in the logarithm of a statistic that cannot be negative, and in the
    log-odds of one that cannot pass 1 either. The far populations show which kind it is.
    """
    values, axes = _statistics(nudged, model, statistic), nudged.reach.shape[1]
    if estimate is not None:
        values[0] = estimate
    near, far = np.split(values, [1 + 2 * axes])
    positive = np.all(near > 0, 0) & ~np.any(far < 0, 0)
    share = positive & np.all(near < 1, 0) & ~np.any(far > 1 + 1e-5, 0)
    odds = np.where(positive, near, 1) / (1 - np.where(share, near, 0))
    centre, ahead, behind = np.split(np.where(positive, np.log(odds), near), [1, 1 + axes])
    reach = np.linalg.norm(np.tensordot(nudged.reach, ahead - behind, (1, 0)), axis=1).max(0)
    limits = np.concatenate([centre - reach, centre + reach])
    odds = np.exp(np.where(positive, limits, 0))
    return np.where(positive, odds / (1 + np.where(share, odds, 0)), limits)


def _statistics(nudged: Nudged, model: ModelLike, statistic: Callable[..., Any]) -> np.ndarray:
    """The statistic of each population; NaN for a far one on which the model always fails."""
    (count, n, _), near = nudged.x.shape, 1 + 2 * nudged.reach.shape[1]
    u, ok = map(np.array, evaluate(model, nudged.x.reshape(count * n, -1)))
    ok = ok.reshape(count, n)
    # Differences must be taken on the same nodes.
    ok[:near] = ok[:near].all(0)
    weights = np.asarray(nudged.weights) * ok
    with np.errstate(invalid="ignore"):
        weights = (weights / weights.sum(1, keepdims=True)).astype(u.dtype)
    zero = jax.device_put(0.0)
    values = [
        statistic(Prediction(jax.device_put(rows), jax.device_put(mass), zero, Packed(None)))
        for rows, mass in zip(u.reshape(count, n, -1), weights, strict=True)
    ]
    return np.array(values, float)


def predict(
    result: Distribution, model: ModelLike | None = None, *, max_dropped: float = 0.05
) -> Prediction:
    """The outputs of `model` over the population `result`; by default, those of its own model.

    Only the nodes that carry weight are solved. Failing on more than `max_dropped` of the
    population is an error.
    """
    if not isinstance(result, Distribution):
        raise TypeError(f"`result` must be a fit or an inversion, not a {type(result).__name__}.")
    source: Packed[Any] = Packed((result, model) if isinstance(result, Uncertain) else None)
    if model is None:
        return Prediction(result.ensemble.u, result.weights, result.dropped_mass, source)
    x, weights = result.ensemble.x, result.weights
    if not is_traced(x, weights):
        carrying = np.asarray(weights) > 0
        x, weights = np.asarray(x)[carrying], np.asarray(weights)[carrying]
    solved = push_forward(model, x, max_dropped=1)
    weighted = Ensemble(x, solved.u, weights, max_dropped=max_dropped)
    return Prediction(weighted.u, weighted.weights, weighted.dropped_mass, source)
