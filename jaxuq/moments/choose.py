"""Choose λ from the data, on a path of warm-started solves.

A rule states an equation, excess(λ) = 0. The search first *descends*, dividing λ by ten until it
is below the root or χ² can fall no further, and then finds the root in log λ.
"""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float
from scipy.special import chdtri

from jaxuq import _weighted
from jaxuq._arrays import library
from jaxuq._checks import as_scalar, require
from jaxuq.moments.misfit import misfit_of
from jaxuq.moments.problem import Problem, Scalar, Terms
from jaxuq.moments.solve import Solution, Solver
from jaxuq.moments.status import Status

Weights = Float[Array, " n"]

_DECADE = math.log(10)
# The limit on solves in each of the two stages.
_MAX_SOLVES = 60
# A root whose excess, the logarithm of a ratio, is over this was spoilt by rounding error.
_MOST_EXCESS = 0.2
# Over this it stands, but more precision would improve it.
_ACCURATE_EXCESS = 3e-3


class Discrepancy(eqx.Module):
    """The largest λ at which χ² is at most the number m of averages.

    When the least χ² of any density is near m or above it, the aim is a little above that least.
    With `learnt`, the density that is reweighted is a learnt reference, and not the prior.
    """

    learnt: bool = eqx.field(static=True, default=False)

    def exhausted(self, problem: Problem, chi2: Scalar, room: Scalar) -> Bool[Array, ""]:
        """Whether a lower λ is pointless, given that it can take at most `room` off χ²."""
        return room <= 1e-3 * jnp.maximum(chi2, problem.terms.target.dof)

    def excess(self, problem: Problem, weights: Weights, best: Weights) -> Scalar:
        """Rises with λ, and is zero at the λ wanted. `best` are the weights of least misfit."""
        m, least = problem.terms.target.dof, problem.chi2(best)
        aim = jnp.maximum(m, least + _margin(m) * jnp.maximum(1, least / m))
        return jnp.log(problem.chi2(weights) / aim + 1e-30)

    def reached(self, problem: Problem, weights: Weights) -> Bool[Array, ""]:
        """Whether the λ wanted is certainly no lower than that of these weights."""
        m = problem.terms.target.dof
        return problem.chi2(weights) <= m - _margin(m)


class TargetESS(eqx.Module):
    """As `lam`, chooses the λ at which the effective sample size falls to `ess`."""

    ess: Scalar

    def __init__(self, ess: Any) -> None:
        ess = as_scalar(ess, "ess")
        self.ess = require(ess >= 1, "`ess` must be at least 1.", ess)

    def exhausted(self, problem: Problem, chi2: Scalar, room: Scalar) -> Bool[Array, ""]:
        return room <= 1e-6 * chi2

    def excess(self, problem: Problem, weights: Weights, best: Weights) -> Scalar:
        return jnp.log(_weighted.ess(weights) / self.ess).astype(weights.dtype)

    def reached(self, problem: Problem, weights: Weights) -> Bool[Array, ""]:
        return _weighted.ess(weights) <= self.ess


LamRule = Discrepancy | TargetESS


class Choice(NamedTuple):
    lam: Scalar
    solution: Solution
    best: Weights
    """The weights of the least misfit that the search met."""
    binding: Bool[Array, ""]
    """Whether the rule's equation holds. It does not when the prior, or any λ, will do."""
    rounding: Scalar
    """The density's relative rounding error, at the lowest λ on which the choice rests."""


def most_chi2(terms: Terms) -> Any:
    """The 99.9% point of χ², past which a fit lies outside its error bars."""
    dof = terms.target.dof
    if isinstance(dof, int):
        return float(chdtri(dof, 1e-3))
    return library(dof).asarray(chdtri(np.arange(1, terms.m + 1), 1e-3), dof.dtype)[
        dof.astype(int) - 1
    ]


def lam_near_prior(problem: Problem) -> Scalar:
    """A λ that moves the density only a little from the prior."""
    m = problem.terms.m
    unit = problem.scale[:m].max()
    return 3 * unit * (jnp.linalg.norm(problem.offset[:m]) + unit)


def _margin(m: Any) -> Any:
    """Half a standard deviation of χ²."""
    return (m / 2) ** 0.5


def given_lam(solver: Solver, lam: Scalar, solution: Solution) -> Choice:
    weights = solver.problem.node_weights(solution.scores)
    return Choice(lam, solution, weights, jnp.bool_(False), solver.rounding(lam, solution))


def choose_lam(solver: Solver, rule: LamRule) -> Choice:
    problem = solver.problem
    top = jnp.log(lam_near_prior(problem)) + _DECADE
    cold = solver.cold_start(jnp.exp(top))
    bottom = _descend(solver, rule, top, cold)
    best = problem.node_weights(bottom.solution.scores)
    lowest = rule.excess(problem, best, best)
    root = _find_root(solver, rule, top, bottom, best, lowest)

    binding = (lowest < 0) & jnp.isfinite(root.log_lam)
    # Rounding error makes the excess jump, and the bracket then closes on a jump and not a root.
    spoilt = binding & (jnp.abs(root.excess) > _MOST_EXCESS)
    if isinstance(rule, Discrepancy):
        spoilt |= _least_chi2_unknown(problem, bottom, best)
    status = root.solution.status
    status = jnp.where(spoilt & (status == Status.CONVERGED), Status.IMPRECISE.value, status)
    rounding = solver.rounding(jnp.exp(bottom.log_lam), bottom.solution)
    inexact = bottom.cut_short | binding & (jnp.abs(root.excess) > _ACCURATE_EXCESS)
    rounding = jnp.where(inexact, jnp.inf, rounding)
    solution = root.solution._replace(status=status)
    return Choice(jnp.exp(root.log_lam), solution, best, binding, rounding)


class _Descent(NamedTuple):
    log_lam: Scalar
    solution: Solution
    done: Array
    solves: Array
    chi2: Scalar
    fall: Scalar
    """How much the last decade of λ took off χ²."""
    cut_short: Array
    """Whether the next solve was spoilt by rounding error."""


def _descend(solver: Solver, rule: LamRule, top: Scalar, cold: Solution) -> _Descent:
    """Lower log λ from `top`, a decade at a time."""
    problem, no = solver.problem, jnp.bool_(False)

    def step(last: _Descent) -> _Descent:
        log_lam = last.log_lam - _DECADE
        solution = solver(jnp.exp(log_lam), last.solution)
        weights = problem.node_weights(solution.scores)
        chi2 = problem.chi2(weights).astype(top.dtype)
        room = 2 * jnp.exp(log_lam) * problem.room_to_improve(solution.scores)
        done = rule.reached(problem, weights) | rule.exhausted(problem, chi2, room)
        done |= (last.solves >= _MAX_SOLVES) | (solution.status != Status.CONVERGED)
        new = _Descent(log_lam, solution, done, last.solves + 1, chi2, last.chi2 - chi2, no)
        # An imprecise solve is no failure while an earlier point of the path stands.
        keep_last = (solution.status == Status.IMPRECISE) & (last.solves > 0)
        return optax.tree.where(keep_last, last._replace(done=~no, cut_short=~no), new)  # pyright: ignore

    far = jnp.full_like(top, jnp.inf)
    start = _Descent(top, cold, no, jnp.int32(0), far, far, no)
    return jax.lax.while_loop(lambda descent: ~descent.done, step, start)


class _Root(NamedTuple):
    log_lam: Scalar
    solution: Solution
    excess: Scalar
    low: Float[Array, "2"]
    """The bracket's lower end, as (log λ, excess)."""
    high: Float[Array, "2"]
    """Its upper end, which is infinite until a positive excess is met."""
    solves: Array


def _find_root(
    solver: Solver, rule: LamRule, top: Scalar, bottom: _Descent, best: Weights, lowest: Scalar
) -> _Root:
    """Climb from `bottom`, whose excess is `lowest`, to a bracket, and close it by regula falsi."""
    problem, tolerance = solver.problem, jnp.finfo(lowest.dtype).eps ** 0.5
    # A constraint moves the density even at λ = ∞, so there the search must climb to find out.
    prior_will_do = rule.excess(problem, problem.weights, best) <= 0
    prior_will_do &= problem.terms.constraint is None
    # Above this λ the loss moves the density by less than the tolerance, so λ counts as ∞.
    ceiling = top - jnp.log(tolerance)
    at_prior = (
        jnp.zeros_like(bottom.solution.params).at[0].set(problem.terms.regulariser.prior_score)
    )

    def step(state: _Root) -> _Root:
        (low, below), (high, above) = state.low, state.high
        secant = low - below * (high - low) / (above - below)
        log_lam = jnp.where(jnp.isfinite(high), secant, low + _DECADE)
        log_lam = jnp.where(prior_will_do | (log_lam > ceiling), jnp.inf, log_lam)
        params = jnp.where(jnp.isinf(log_lam), at_prior, state.solution.params)
        solution = solver(jnp.exp(log_lam), state.solution._replace(params=params))
        excess = rule.excess(problem, problem.node_weights(solution.scores), best)
        # The Illinois rule: halve the excess at the end that stays, or it may never move.
        halve = jnp.where(excess * state.excess > 0, 0.5, 1).astype(excess.dtype)
        point = jnp.stack([log_lam, excess])
        low = jnp.where(excess < 0, point, jnp.stack([low, below * halve]))
        high = jnp.where(excess < 0, jnp.stack([high, above * halve]), point)
        return _Root(log_lam, solution, excess, low, high, state.solves + 1)

    def unfinished(state: _Root) -> Array:
        unsolved = (jnp.abs(state.excess) > tolerance) & (state.high[0] - state.low[0] > tolerance)
        sound = (state.solution.status == Status.CONVERGED) & (state.solves < _MAX_SOLVES)
        wanted = ((lowest < 0) & unsolved) | prior_will_do
        return wanted & sound & jnp.isfinite(state.log_lam)

    low, high = jnp.stack([bottom.log_lam, lowest]), jnp.full(2, jnp.inf, lowest.dtype)
    start = _Root(bottom.log_lam, bottom.solution, lowest, low, high, jnp.int32(0))
    return jax.lax.while_loop(unfinished, step, start)


def _least_chi2_unknown(problem: Problem, bottom: _Descent, best: Weights) -> Bool[Array, ""]:
    """Whether a high χ² at the end of the descent may be due to rounding, and not to the data."""
    m, chi2 = problem.terms.target.dof, bottom.chi2
    still_falling = bottom.cut_short & (chi2 > m) & (bottom.fall > 2 * _margin(m) * chi2 / m)
    # A stalled solver looks like one at the least χ², so calling data inconsistent takes a proof.
    unproven = misfit_of(problem).chi2_floor(best) < jnp.minimum(m, chi2 / 4)
    return still_falling | ((chi2 > most_chi2(problem.terms)) & unproven)
