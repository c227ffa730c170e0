"""Choose λ from the data, on a path of warm-started solves."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float
from scipy.special import chdtri

from jaxuq import _weighted
from jaxuq._checks import as_scalar, require
from jaxuq._jax import divide, matmul
from jaxuq.moments.problem import Problem, Scalar
from jaxuq.moments.solve import Solution, Solver, Status

Weights = Float[Array, " n"]
_DECADE = 2.302585092994046
_MAX_SOLVES = 60
_MOST_EXCESS = 0.2


class Discrepancy(eqx.Module):
    """The largest λ at which χ² is at most the number m of averages.

    When the least χ² of any density is near m or above it, the aim is a little above that least.
    """

    def excess(self, problem: Problem, weights: Weights, best: Weights) -> Scalar:
        """Rises with λ, and is zero at the λ wanted. `best` are the weights of least misfit."""
        m, least = problem.terms.m, chi_squared(problem, best)
        aim = jnp.maximum(m, least + _margin(m) * jnp.maximum(1, least / m))
        return jnp.log(chi_squared(problem, weights) / aim + 1e-30)

    def reached(self, problem: Problem, weights: Weights) -> Bool[Array, ""]:
        """Whether the λ wanted is certainly no lower than that of these weights."""
        return chi_squared(problem, weights) <= problem.terms.m - _margin(problem.terms.m)


class TargetESS(eqx.Module):
    """As `lam`, chooses the λ at which the effective sample size falls to `ess`."""

    ess: Scalar

    def __init__(self, ess: Any) -> None:
        ess = as_scalar(ess, "ess")
        self.ess = require(ess >= 1, "`ess` must be at least 1.", ess)

    def excess(self, problem: Problem, weights: Weights, best: Weights) -> Scalar:
        return jnp.log(_weighted.ess(weights) / self.ess).astype(weights.dtype)

    def reached(self, problem: Problem, weights: Weights) -> Bool[Array, ""]:
        return _weighted.ess(weights) <= self.ess


Rule = Discrepancy | TargetESS


class Choice(NamedTuple):
    lam: Scalar
    solution: Solution
    best: Weights
    """The weights of the least misfit that the search met."""
    binding: Bool[Array, ""]
    """Whether the rule's equation holds. It does not when the prior, or any λ, will do."""


def chi_squared(problem: Problem, weights: Weights) -> Scalar:
    return 2 * problem.loss(matmul(weights, problem.z))


def most_chi2(m: int) -> float:
    """The 99.9% point of χ², past which a fit lies outside its error bars."""
    return float(chdtri(m, 1e-3))


def _floor_of_chi2(problem: Problem, weights: Weights) -> Scalar:
    """No density's χ² is less, since every node misses by this much along these weights' miss."""
    miss = problem.offset + problem.scale * matmul(weights, problem.z)
    along = matmul(problem.offset, miss) + matmul(problem.z, problem.scale * miss)
    nearest = along.min(where=problem.weights > 0, initial=jnp.inf)
    return divide(jnp.maximum(nearest, 0), jnp.linalg.norm(miss)) ** 2


def lam_near_prior(problem: Problem) -> Scalar:
    """A λ that moves the density only a little from the prior."""
    m = problem.terms.m
    unit = problem.scale[:m].max()
    return 3 * unit * (jnp.linalg.norm(problem.offset[:m]) + unit)


def _margin(m: int) -> float:
    """Half a standard deviation of χ²."""
    return (m / 2) ** 0.5


def choose_lam(solver: Solver, rule: Rule) -> Choice:
    problem = solver.problem
    m, top = problem.terms.m, jnp.log(lam_near_prior(problem)) + _DECADE

    def weights_of(solution: Solution) -> Weights:
        return problem.node_weights(solution.scores)

    def descend(state: _Descent) -> _Descent:
        log_lam = state.log_lam - _DECADE
        solution = solver(jnp.exp(log_lam), state.solution)
        weights = weights_of(solution)
        room = 2 * jnp.exp(log_lam) * solver.room_to_improve(solution)
        chi2 = chi_squared(problem, weights).astype(top.dtype)
        at_least = room <= 1e-3 * jnp.maximum(chi2, m)
        if isinstance(rule, TargetESS):
            at_least = room <= 1e-6 * chi2
        done = rule.reached(problem, weights) | at_least | (state.solves >= _MAX_SOLVES)
        new = _Descent(log_lam, solution, done, state.solves + 1, chi2, state.chi2 - chi2, no)
        # Running out of digits is no failure while an earlier point of the path stands.
        keep_last = (solution.status == Status.IMPRECISE) & (state.solves > 0)
        new = new._replace(done=done | (solution.status != Status.CONVERGED))
        return optax.tree.where(keep_last, state._replace(done=~no, cut_short=~no), new)  # pyright: ignore

    no, far = jnp.bool_(False), jnp.full_like(top, jnp.inf)
    start = _Descent(top, solver.cold_start(jnp.exp(top)), no, jnp.int32(0), far, far, no)
    last = jax.lax.while_loop(lambda s: ~s.done, descend, start)
    log_lam, solution, best = last.log_lam, last.solution, weights_of(last.solution)
    lowest = rule.excess(problem, best, best)
    tolerance = jnp.finfo(lowest.dtype).eps ** 0.5
    # A constraint moves the density even at λ = ∞, so the search has to find that case itself.
    prior_will_do = rule.excess(problem, problem.weights, best) <= 0
    prior_will_do &= problem.terms.constraint is None
    ceiling = top - jnp.log(tolerance)

    at_prior = start.solution.params.at[1:].set(0)

    def narrow(state: _Root) -> _Root:
        (low, below), (high, above) = state.low, state.high
        secant = low - below * (high - low) / (above - below)
        log_lam = jnp.where(jnp.isfinite(high), secant, low + _DECADE)
        log_lam = jnp.where(prior_will_do | (log_lam > ceiling), jnp.inf, log_lam)
        params = jnp.where(jnp.isinf(log_lam), at_prior, state.solution.params)
        solution = solver(jnp.exp(log_lam), state.solution._replace(params=params))
        excess = rule.excess(problem, weights_of(solution), best)
        # The Illinois rule: halve the end that stays, or the secant may never move it.
        halve = jnp.where(excess * state.excess > 0, 0.5, 1).astype(excess.dtype)
        point = jnp.stack([log_lam, excess])
        low = jnp.where(excess < 0, point, jnp.stack([low, below * halve]))
        high = jnp.where(excess < 0, jnp.stack([high, above * halve]), point)
        return _Root(log_lam, solution, excess, low, high, state.solves + 1)

    def unfinished(state: _Root) -> Array:
        open_bracket = (jnp.abs(state.excess) > tolerance) & (
            state.high[0] - state.low[0] > tolerance
        )
        sound = (state.solution.status == Status.CONVERGED) & (state.solves < _MAX_SOLVES)
        wanted = ((lowest < 0) & open_bracket) | prior_will_do
        return wanted & sound & jnp.isfinite(state.log_lam)

    low, high = jnp.stack([log_lam, lowest]), jnp.full(2, jnp.inf, lowest.dtype)
    root = _Root(log_lam, solution, lowest, low, high, jnp.int32(0))
    root = jax.lax.while_loop(unfinished, narrow, root)
    binding = (lowest < 0) & jnp.isfinite(root.log_lam)
    # Rounding shows as a bracket that closes away from the aim, or as a path that ends while χ² is
    # too high and still falling fast, so that its end says nothing of the least χ².
    spoilt = binding & (jnp.abs(root.excess) > _MOST_EXCESS)
    if isinstance(rule, Discrepancy):
        spoilt |= last.cut_short & (last.chi2 > m) & (last.fall > 2 * _margin(m) * last.chi2 / m)
        if problem.terms.smooth:
            # A solver that has stalled also looks like one that has reached the least χ².
            unproven = _floor_of_chi2(problem, best) < jnp.minimum(m, last.chi2 / 4)
            spoilt |= (last.chi2 > most_chi2(m)) & unproven
    status = root.solution.status
    status = jnp.where(spoilt & (status == Status.CONVERGED), Status.IMPRECISE.value, status)
    return Choice(jnp.exp(root.log_lam), root.solution._replace(status=status), best, binding)


class _Descent(NamedTuple):
    log_lam: Scalar
    solution: Solution
    done: Array
    solves: Array
    chi2: Scalar
    fall: Scalar
    """How much the last decade of λ took off χ²."""
    cut_short: Array
    """Whether the next solve ran out of digits."""


class _Root(NamedTuple):
    log_lam: Scalar
    solution: Solution
    excess: Scalar
    low: Float[Array, "2"]
    high: Float[Array, "2"]
    solves: Array
