"""Two doubts about a fit: Monte Carlo error, and what the data leave open."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.special import chdtri

from jaxuq._checks import as_scalar, require, require_eager
from jaxuq._compiled import filter_jit, jit
from jaxuq.moments.fit import Fitter, checked, settings_for_refits
from jaxuq.moments.kernel import Outcome, Score, fit_kernel
from jaxuq.moments.misfit import is_quadratic
from jaxuq.moments.nodes import Nodes, as_nodes
from jaxuq.moments.optimisers import Settings
from jaxuq.moments.precision import accurately
from jaxuq.moments.problem import Terms
from jaxuq.moments.result import MomentFit
from jaxuq.moments.status import Status
from jaxuq.moments.target import Target
from jaxuq.results.prediction import Range

Statistic = Callable[[MomentFit], Any]
# How many numbers the gradients of a statistic may hold at once.
_MOST_GRADIENT_ENTRIES = 2**24
_GROUPS = 16


def monte_carlo_error(fit: MomentFit, statistic: Statistic = MomentFit.mean) -> Float[Array, "..."]:
    """The standard error that `statistic(fit)` has from the finite number of nodes.

    It sums each node's influence, found by differentiating the fit with respect to the nodes'
    weights. That is right for independent nodes, and an upper estimate for Sobol points. A learnt
    reference is learnt again without each of 16 groups of nodes, which is a jackknife.
    """
    check_fit(fit, "monte_carlo_error", statistic=statistic)
    if fit.reference is not None:
        return _jackknife(fit, statistic)
    shape = eqx.filter_eval_shape(lambda fit: jnp.asarray(statistic(fit)), fit).shape
    nodes, size, errors, widen = as_nodes(fit.ensemble), math.prod(shape), [], False
    count = min(size, max(1, _MOST_GRADIENT_ENTRIES // len(nodes.u)))
    refit = (nodes, fit.terms, fit.setting, fit.outcome.score, settings_for_refits(fit))
    for first in range(0, size, count):
        # The chain rule is split in two, so that only the fit's part need run in float64.
        gradients = _gradients(fit, statistic, first + np.arange(count), len(nodes.u))
        block, widen = accurately(_influence, *refit, gradients, widen=widen)
        errors.append(np.asarray(block))
    return jax.device_put(np.concatenate(errors)[:size].reshape(shape))


def _jackknife(fit: MomentFit, statistic: Statistic) -> Float[Array, "..."]:
    weights, values = np.asarray(fit.ensemble.weights), []
    groups = np.random.default_rng(0).permutation(len(weights)) % _GROUPS
    for group in range(_GROUPS):
        kept = weights * (groups != group)
        ensemble = eqx.tree_at(lambda e: e.weights, fit.ensemble, jnp.asarray(kept / kept.sum()))
        fitter = Fitter(ensemble, settings_for_refits(fit))
        values.append(statistic(fitter.about_learnt(fit.terms, lam=fit.lam)))
    return jnp.asarray(np.std(values, 0) * math.sqrt(_GROUPS - 1))


def _differentiable_parts(prior_weights: Array, outcome: Outcome) -> tuple[Array, Outcome]:
    return prior_weights, eqx.filter(outcome, eqx.is_inexact_array)


@filter_jit
def _gradients(fit: MomentFit, statistic: Statistic, entries: Any, padded: int) -> Any:
    """The gradients of these entries of the statistic in the fit's `_differentiable_parts`."""
    n = len(fit.weights)

    def value(prior_weights: Array, outcome: Outcome) -> Array:
        outcome = eqx.combine(outcome._replace(weights=outcome.weights[:n]), fit.outcome)
        parts = (prior_weights[:n], outcome)
        again = eqx.tree_at(lambda fit: (fit.ensemble.weights, fit.outcome), fit, parts)
        return jnp.ravel(jnp.asarray(statistic(again)))[entries]

    prior_weights, weights = (
        jnp.pad(each.weights, (0, padded - n)) for each in (fit.ensemble, fit)
    )
    parts = _differentiable_parts(prior_weights, fit.outcome._replace(weights=weights))
    values, pull_back = jax.vjp(value, *parts)
    return jax.lax.map(pull_back, jnp.eye(len(entries), dtype=values.dtype))


@partial(jit, static_argnames=("settings", "widen"))
def _influence(
    nodes: Nodes,
    terms: Terms,
    lam: Any,
    start: Score,
    settings: Settings,
    gradients: Any,
    widen: bool,
) -> tuple[Array, Array]:
    """The norm of each gradient, carried back through the fit to the nodes' log weights."""

    def refit(log_factors: Float[Array, " n"]) -> tuple[Any, Array]:
        weights = nodes.weights * jnp.exp(log_factors)
        weights /= weights.sum()
        outcome, accurate = fit_kernel(
            nodes._replace(weights=weights), terms, lam, start, settings, widen
        )
        outcome = outcome._replace(score=outcome.score.about(start.centre, terms))
        return _differentiable_parts(weights, outcome), accurate

    _, pull_back, accurate = jax.vjp(refit, jnp.zeros_like(nodes.weights), has_aux=True)
    return jax.lax.map(lambda each: jnp.linalg.norm(pull_back(each)[0]), gradients), accurate


def expectation_range(
    fit: MomentFit, f: Callable[[Float[Array, " d"]], Any], *, level: float = 0.95
) -> Range:
    """The least and greatest mean of `f(x)` over all densities on the nodes that fit the data.

    With error bars, fitting means a χ² within its `level` quantile, or within the fit's own if
    that is larger. Without them it means a misfit no larger than the fit's. Eager only.
    """
    check_fit(fit, "expectation_range", f=f)
    level = as_level(level)
    if not is_quadratic(fit.terms):
        raise ValueError("`fit` must have the quadratic loss and no constraint.")
    target, estimate = fit.terms.target, jnp.asarray(fit.expect(f))
    nodes = as_nodes(fit.ensemble)
    kept = np.asarray(nodes.weights) > 0
    misses = np.asarray(_misses(target, nodes), float)[kept]
    allowed = max(float(fit.chi2), 1e-16 * np.mean(misses**2))
    if target.sigma is not None:
        allowed = max(allowed, chdtri(fit.terms.m, 1 - level))
    values = np.asarray(jax.vmap(lambda x: jnp.ravel(jnp.asarray(f(x))))(nodes.x), float)[kept]
    require(np.isfinite(values), "`f` must be finite at every node.", None)
    misses = misses / np.sqrt(allowed)
    lower, upper = (
        jnp.array([sign * _greatest(misses, sign * column, sign * start)
                   for column, start in zip(values.T, np.ravel(estimate), strict=True)])
        for sign in (-1, 1)
    )  # fmt: skip
    return Range(estimate, lower.reshape(estimate.shape), upper.reshape(estimate.shape))


@jit
def _misses(target: Target, nodes: Nodes) -> Float[Array, "n m"]:
    return target.standardise(target.columns(nodes.x, nodes.u) - target.y)


def _greatest(misses: np.ndarray, values: np.ndarray, attained: float) -> float:
    """The largest mean of `values` among the weights whose mean row of `misses` has norm ≤ 1.

    Pulling that mean towards a goal trades it against the misfit along the efficient frontier, so
    it remains to find the goal at which the norm is 1.
    """
    from scipy.optimize import brentq, nnls  # Slow to import.

    span = np.ptp(values)
    if span == 0:
        return values[0]

    working = np.array([values.argmax()])

    def nearest(goal: float) -> tuple[np.ndarray, float]:
        """The means of `misses` and `values` at the point of the convex hull nearest the goal."""
        nonlocal working
        pull = 10 * (values - goal) / span
        while True:
            # Normalised, this solution is the nearest point among the working rows.
            system = np.vstack([misses[working].T, pull[working], np.ones(working.size)])
            weights = nnls(system, np.eye(len(system))[-1], maxiter=100 * working.size)[0]
            point = system[:-1] @ weights / weights.sum()
            gains = point @ point - misses @ point[:-1] - pull * point[-1]
            gains[working] = 0
            best = np.argpartition(-gains, min(len(point), len(gains) - 1))[: len(point)]
            best = best[gains[best] > 1e-10 * (point @ point)]
            if not best.size:
                return point[:-1], weights @ values[working] / weights.sum()
            working = np.append(working, best)

    def excess(goal: float) -> float:
        return float(np.linalg.norm(nearest(goal)[0])) - 1

    goal = values.max() + 10 * span
    if excess(attained) >= 0:
        return attained
    if excess(goal) > 0:
        goal = brentq(excess, attained, goal, xtol=1e-7 * span)
    return max(nearest(goal)[1], attained)  # pyright: ignore[reportArgumentType]


def check_fit(fit: Any, caller: str, **functions: Any) -> None:
    if not isinstance(fit, MomentFit):
        raise TypeError(f"`fit` must come from `fit_moments`, but is a {type(fit).__name__}.")
    require_eager(caller, fit)
    checked(fit, unless=fit.status == Status.COLLAPSED)
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"`{name}` must be a function, but is {function!r}.")


def as_level(level: Any) -> float:
    level = float(as_scalar(level, "level"))
    return require(0 < level < 1, f"`level` must lie between 0 and 1, but is {level}.", level)
