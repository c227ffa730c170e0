"""Three doubts about a fit: sampling error, Monte Carlo error, and what the data leave open."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from scipy.special import chdtri

from jaxuq._checks import as_count, as_key, as_scalar, require, require_eager, require_fits
from jaxuq._compiled import filter_jit, jit
from jaxuq._jax import safe_sqrt
from jaxuq.data.summary import Summary
from jaxuq.moments.fit import Fitter, checked, settings_for_refits
from jaxuq.moments.kernel import fit_kernel
from jaxuq.moments.misfit import is_quadratic
from jaxuq.moments.nodes import Nodes, as_nodes, without_padding
from jaxuq.moments.precision import call_kernel, can_widen
from jaxuq.moments.result import MomentFit
from jaxuq.moments.status import Status
from jaxuq.moments.target import Target

Statistic = Callable[[MomentFit], Any]


class Range(NamedTuple):
    """A value from the fit, with a lower and an upper limit of the same shape."""

    estimate: Float[Array, "..."]
    lower: Float[Array, "..."]
    upper: Float[Array, "..."]


def bootstrap(
    fit: MomentFit,
    statistic: Statistic = MomentFit.mean,
    *,
    key: PRNGKeyArray,
    n: int = 200,
    level: float = 0.9,
) -> Range:
    """A confidence interval for `statistic(fit)`, from the sampling error of the data.

    Each of `n` replicates moves the data by a draw of that error. It is fitted at the fit's λ, and
    again at a λ too low for the prior to bias the result, and the interval spans the percentiles
    of both. So it is wider on the side away from the prior. Eager only.
    """
    _check(fit, "bootstrap", statistic=statistic)
    if fit.terms.target.sigma is None:
        raise ValueError("`fit` has no error bars to draw from: give `sigma` or a Summary.")
    n, tail = as_count(n, "n", minimum=2), (1 - _as_level(level)) / 2
    estimate = jnp.asarray(statistic(fit))
    require_fits((n, estimate.size), "n")
    keys, limits = jax.random.split(as_key(key), n), []
    fitter = Fitter(fit.ensemble, settings_for_refits(fit))
    for lam in (fit.lam, jnp.minimum(fit.lam, 1) / 100):
        start = fitter(fit.terms, lam)
        values = [np.asarray(statistic(_replicate(fitter, start, key, fit.lam))) for key in keys]
        limits.append(np.quantile(values, [tail, 1 - tail], axis=0, method="weibull"))
    return Range(estimate, jnp.min(jnp.array(limits), (0, 1)), jnp.max(jnp.array(limits), (0, 1)))


def _replicate(
    fitter: Fitter, fit: MomentFit, key: PRNGKeyArray, highest: Float[Array, ""]
) -> MomentFit:
    """Fit moved data. If that does not converge, raise λ, but not past `highest`."""
    terms = eqx.tree_at(lambda terms: terms.target.y, fit.terms, _resampled(fit.terms.target, key))
    replicate = fitter(terms, fit.lam, fit)
    while replicate.status in (Status.IMPRECISE, Status.MAX_STEPS) and replicate.lam < highest:
        lam = jnp.minimum(3 * replicate.lam, highest)
        replicate = fitter(terms, lam)
    # Moved data may have no exact match, and the nearest density then stands for them.
    return checked(replicate, unless=replicate.status == Status.INFEASIBLE)


@jit
def _resampled(target: Target, key: PRNGKeyArray) -> Float[Array, " m"]:
    if isinstance(target.statistics, Summary):
        return target.statistics.resampled(key).target
    noise = jax.random.normal(key, target.y.shape, target.y.dtype)
    return target.y + target.correlate(noise) * target.standard_errors


def monte_carlo_error(fit: MomentFit, statistic: Statistic = MomentFit.mean) -> Float[Array, "..."]:
    """The standard error that `statistic(fit)` has from the finite number of nodes.

    It sums each node's influence, found by differentiating the fit with respect to the nodes'
    weights. That is right for independent nodes, and an upper estimate for Sobol points.
    """
    _check(fit, "monte_carlo_error", statistic=statistic)
    may_widen = can_widen(fit.ensemble.u)
    widen = may_widen and not is_quadratic(fit.terms)
    errors, accurate = call_kernel(_influence, fit, statistic, widen=widen)
    if may_widen and not widen and not accurate:
        errors, _ = call_kernel(_influence, fit, statistic, widen=True)
    return errors


@filter_jit
def _influence(fit: MomentFit, statistic: Statistic, widen: bool) -> tuple[Array, Array]:
    """The norm of the statistic's gradient in the nodes' log weights, and if it is accurate."""

    def refit(log_factors: Float[Array, " n"]) -> tuple[Array, Array]:
        weights = fit.ensemble.weights * jnp.exp(log_factors)
        ensemble = eqx.tree_at(lambda e: e.weights, fit.ensemble, weights / weights.sum())
        settings, start = settings_for_refits(fit), fit.outcome.score
        outcome, accurate = fit_kernel(
            as_nodes(ensemble), fit.terms, fit.setting, start, settings, widen
        )
        outcome = outcome._replace(weights=without_padding(outcome.weights, len(weights)))
        again = MomentFit(ensemble, fit.terms, fit.rule, outcome, settings)
        return jnp.asarray(statistic(again)), accurate

    values, pull_back, accurate = jax.vjp(refit, jnp.zeros_like(fit.weights), has_aux=True)

    def error(index: Array) -> Array:
        unit = jax.nn.one_hot(index, values.size, dtype=values.dtype)
        (influence,) = pull_back(unit.reshape(values.shape))
        return safe_sqrt(jnp.sum(influence**2))

    return jax.lax.map(error, jnp.arange(values.size)).reshape(values.shape), accurate


def expectation_range(
    fit: MomentFit, f: Callable[[Float[Array, " d"]], Any], *, level: float = 0.95
) -> Range:
    """The least and greatest mean of `f(x)` over all densities on the nodes that fit the data.

    With error bars, fitting means a χ² within its `level` quantile, or within the fit's own if
    that is larger. Without them it means a misfit no larger than the fit's. Eager only.
    """
    _check(fit, "expectation_range", f=f)
    level = _as_level(level)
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


def _check(fit: Any, caller: str, **functions: Any) -> None:
    if not isinstance(fit, MomentFit):
        raise TypeError(f"`fit` must come from `fit_moments`, but is a {type(fit).__name__}.")
    require_eager(caller, fit)
    checked(fit, unless=fit.status == Status.COLLAPSED)
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"`{name}` must be a function, but is {function!r}.")


def _as_level(level: Any) -> float:
    level = float(as_scalar(level, "level"))
    return require(0 < level < 1, f"`level` must lie between 0 and 1, but is {level}.", level)
