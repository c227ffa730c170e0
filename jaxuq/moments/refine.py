"""Draw more nodes where a fitted density lives."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxuq._checks import as_count, as_key, as_scalar, require, require_eager
from jaxuq._compiled import jit
from jaxuq._jax import divide
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.ensemble.evaluate import evaluate
from jaxuq.moments.choose import TargetESS
from jaxuq.moments.fit import FitError, checked, settings_for_refits, solve_terms
from jaxuq.moments.kernel import FEWEST_NODES
from jaxuq.moments.result import MomentFit
from jaxuq.moments.status import Status
from jaxuq.moments.uncertainty import monte_carlo_error
from jaxuq.priors.proposal import Proposal

_FEWEST_NODES = 4096
_GUIDE_NODES_PER_INPUT = 15


def refine(
    fit: MomentFit,
    *,
    key: PRNGKeyArray,
    ess: float = 1000,
    tolerance: float | None = None,
    max_solves: int = 1_000_000,
    throw: bool = True,
) -> MomentFit:
    """Solve the same problem again on better nodes, until the effective sample size is `ess`.

    Each round draws nodes about the last fit, with importance weights that keep the prior what it
    was, and takes more of them once moving them has stopped helping. `fit` may be one that failed
    for want of nodes. With a `tolerance`, it also goes on until the Monte Carlo error of each
    input's mean is under that share of its standard deviation. A λ from the error bars is chosen
    again on the new nodes, and any other is kept. Eager only.
    """
    if not isinstance(fit, MomentFit):
        raise TypeError(f"`fit` must come from `fit_moments`, but is a {type(fit).__name__}.")
    require_eager("refine", fit)
    key, budget = as_key(key), as_count(max_solves, "max_solves")
    ess = float(TargetESS(ess).ess)
    if tolerance is not None:
        tolerance = float(as_scalar(tolerance, "tolerance"))
        require(tolerance > 0, "`tolerance` must be positive.", None)
    n, spent, stalls = max(len(fit.weights), _FEWEST_NODES), 0, 0
    last_zoom, last_misfit = 0.0, math.inf
    while (shortfall := _shortfall(fit, ess, tolerance)) > 1:
        guide = _guide(fit)
        ratios, zoom = _concentration(guide.weights, fit.ensemble.weights)
        zoom, misfit = float(zoom), float(fit.outcome.least_chi2)
        if not _usable(fit):
            stalls = stalls + 1 if misfit > 0.9 * last_misfit else 0
        elif zoom < 2 * last_zoom:
            n *= 2 ** min(3, math.ceil(math.log2(1.1 * shortfall)))
        n, last_zoom, last_misfit = min(n, budget - spent), zoom, misfit
        if stalls == 2 or n < len(fit.weights):
            break
        proposal, _ = Proposal.fit(fit.prior, fit.ensemble.x, guide.weights, ratios)
        ensemble = _redraw(fit, proposal, jax.random.fold_in(key, spent), n)
        start = fit if fit.converged else None
        # A `TargetESS` would spend the new nodes on a lower λ, so the sample size would never rise.
        keep = isinstance(fit.rule, TargetESS) and fit.lam < math.inf
        lam = fit.lam if keep else fit.setting
        fit = solve_terms(ensemble, fit.terms, lam, settings_for_refits(fit), start)
        spent += n
    if not throw:
        return fit
    checked(fit, unless=_usable(fit))
    if shortfall > 1:
        raise FitError(
            f"After {spent:,} solves the effective sample size is {float(fit.ess):.0f}, and about "
            f"{shortfall:.2g} times as many nodes are needed. Raise `max_solves`, or ask for less.",
            fit,
        )
    return fit


@jit
def _concentration(weights: Array, prior_weights: Array) -> tuple[Array, Array]:
    """The density ρ at each node, and E[ρ²]: how many times narrower than the prior it is."""
    ratios = divide(weights, prior_weights)
    return ratios, jnp.sum(weights * ratios)


def _usable(fit: MomentFit) -> bool:
    return fit.status in (Status.CONVERGED, Status.COLLAPSED)


def _shortfall(fit: MomentFit, ess: float, tolerance: float | None) -> float:
    """How many times more effective nodes are needed."""
    if not _usable(fit):
        return math.inf
    shortfall = max(ess, FEWEST_NODES) / float(fit.ess)
    if tolerance is None or shortfall > 1:
        return shortfall
    worst = float(divide(monte_carlo_error(fit), fit.std()).max())
    return max(shortfall, (worst / tolerance) ** 2)


def _guide(fit: MomentFit) -> MomentFit:
    """Too few nodes cannot shape a proposal, so a flatter fit on the way there does."""
    enough = max(50, _GUIDE_NODES_PER_INPUT * fit.dim)
    if fit.converged and fit.ess >= enough:
        return fit
    return solve_terms(fit.ensemble, fit.terms, TargetESS(enough), settings_for_refits(fit))


def _redraw(fit: MomentFit, proposal: Proposal, key: PRNGKeyArray, n: int) -> Ensemble:
    old, prior, model = fit.ensemble, fit.prior, fit.model
    x, weights = proposal.draw(key, n)
    x = _inside_prior(x, weights)
    u = _nan_where_failed(*evaluate(model, x))
    limit = min(1.0, 0.05 + 2 * float(old.dropped_mass))
    return Ensemble(x, u, weights, prior=prior, model=model, max_dropped=limit)


@jit
def _inside_prior(x: Array, weights: Array) -> Array:
    """A draw outside the prior has no weight, and the model is not asked about it."""
    return jnp.where(weights[:, None] > 0, x, x[weights.argmax()])


@jit
def _nan_where_failed(u: Array, ok: Array) -> Array:
    return jnp.where(ok[:, None], u, jnp.nan)
