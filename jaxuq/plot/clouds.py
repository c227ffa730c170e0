"""A result and its prior as weighted points, and the range of each input worth showing."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator

from jaxuq._checks import as_points, require_eager
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.plot.canvas import literal, tick_logarithm
from jaxuq.population.learnt import Learnt
from jaxuq.results.distribution import Distribution

_TAIL = 1e-3
_NARROW = 0.2
_PRIOR_DRAWS = 2**15


class Cloud(NamedTuple):
    """Rows of positive weight."""

    rows: np.ndarray
    weights: np.ndarray

    @staticmethod
    def of(rows: Any, weights: Any) -> "Cloud":
        weights = np.asarray(weights, float)
        kept = weights > 0
        return Cloud(np.asarray(rows)[kept].astype(float), weights[kept] / weights.sum())

    @property
    def ess(self) -> float:
        return 1 / float(np.sum(self.weights**2))

    def quantile(self, q: Any, column: int) -> np.ndarray:
        return np.quantile(self.rows[:, column], q, weights=self.weights, method="inverted_cdf")

    def thinned(self, count: int) -> np.ndarray:
        """About `count` rows or fewer, as dense as the weights are. A heavy row repeats."""
        expected = self.weights * min(count, self.ess)
        copies = expected + np.random.default_rng(0).random(len(expected))
        return np.repeat(self.rows, copies.astype(int), axis=0)


class Span(NamedTuple):
    """The part of input `index` that an axis shows: `zoomed` if the prior has far more."""

    index: int  # pyright: ignore[reportIncompatibleMethodOverride]
    name: str
    log: bool
    lower: float
    upper: float
    filled: float
    """The share of the span that the result fills."""
    zoomed: bool

    def grid(self, count: int) -> np.ndarray:
        return (np.geomspace if self.log else np.linspace)(self.lower, self.upper, count)

    def holds(self, rows: np.ndarray) -> np.ndarray:
        return (rows[:, self.index] >= self.lower) & (rows[:, self.index] <= self.upper)

    def apply(self, axis: Axis) -> None:
        """Set the scale, the limits and the label of an x or a y axis."""
        letter = "x" if axis is axis.axes.xaxis else "y"
        label = literal(self.name) + " (zoomed in)" * self.zoomed
        axis.axes.set(**{f"{letter}scale": "log" if self.log else "linear"})
        axis.axes.set(**{f"{letter}lim": (self.lower, self.upper), f"{letter}label": label})
        if self.log:
            tick_logarithm(axis, self.lower, self.upper)
        else:
            axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))


def as_result(result: Any, function: str, name: str = "result") -> Distribution:
    if not isinstance(result, Distribution):
        raise TypeError(f"`{name}` must be a fit or an inversion, not a {type(result).__name__}.")
    require_eager(f"plot.{function}", result)
    if result.weights.ndim > 1:
        raise ValueError(f"`{name}` is a batch of results from `vmap`: plot one at a time.")
    if not np.asarray(result.weights).sum() > 0:
        raise ValueError(f"`{name}` has no weights to draw: the fit failed.")
    return result


def as_inputs(result: Any, inputs: Any) -> list[int]:
    """Positions, from one name or position, from several, or from None for all that vary."""
    names = result.names
    if inputs is None:
        fixed = getattr(result, "fixed", [False] * len(names))
        return [index for index in range(len(names)) if all(fixed) or not fixed[index]]
    chosen = [inputs] if is_single(inputs) else list(inputs)
    if not chosen:
        raise ValueError("`inputs` is empty.")
    for which in chosen:
        known = names if isinstance(which, str) else range(len(names))
        if np.ndim(which) or which not in known:
            raise ValueError(
                f"`inputs` must be among {names}, or positions below {len(names)}, but has "
                f"{which!r}."
            )
    return [names.index(which) if isinstance(which, str) else int(which) for which in chosen]


def as_truth(truth: Any, result: Distribution) -> np.ndarray | None:
    """Rows of true inputs, from several or from one."""
    return None if truth is None else np.array(as_points(truth, "truth", result.dim)[0], float)


def is_single(inputs: Any) -> bool:
    if inputs is None:
        return False
    scalar = getattr(inputs, "ndim", None) == 0
    return scalar or isinstance(inputs, str) or not isinstance(inputs, Iterable)


def prior_cloud(ensemble: Ensemble) -> Cloud:
    """The nodes, unless they were drawn about the result and not across the prior."""
    nodes, prior = Cloud.of(ensemble.x, ensemble.weights), ensemble.prior
    if prior is None or not prior.drawable:
        return nodes
    if isinstance(prior, Learnt):
        prior = prior.prior
    elif nodes.ess > 0.99 * len(nodes.weights):
        return nodes
    if isinstance(prior, Distribution):
        return Cloud.of(prior.ensemble.x, prior.weights)
    return Cloud.of(prior.nodes(jax.random.key(0), _PRIOR_DRAWS), np.ones(_PRIOR_DRAWS))


def span_of(ensemble: Ensemble, index: int, fit: Cloud, prior: Cloud) -> Span:
    """The prior's range, or the surroundings of a population that fills little of it."""
    log = ensemble.prior is not None and ensemble.prior.log_scaled[index]
    forward, back = (np.log, np.exp) if log else (np.asarray, np.asarray)
    own, wide = (forward(cloud.quantile([_TAIL, 1 - _TAIL], index)) for cloud in (fit, prior))
    wide = np.array([min(own[0], wide[0]), max(own[1], wide[1])])
    if ensemble.prior is not None:
        with np.errstate(divide="ignore"):
            bounds = forward([float(corner[index]) for corner in ensemble.prior.bounds])
        wide = np.where(np.abs(bounds - wide) <= 0.1 * np.ptp(wide), bounds, wide)
    if np.ptp(wide) == 0:
        wide = wide + np.array([-0.5, 0.5]) * (abs(wide[0]) or 1)
    zoomed = bool(0 < np.ptp(own) < _NARROW * np.ptp(wide))
    shown = np.clip(own + np.array([-0.5, 0.5]) * np.ptp(own), *wide) if zoomed else wide
    lower, upper = back(shown).tolist()
    filled = float(np.ptp(own) / np.ptp(shown))
    return Span(index, ensemble.names[index], log, lower, upper, filled, zoomed)
