"""Minimise the dual: one loop for every optimiser, inside rounds that harden the problem."""

import enum
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Int

from jaxuq._jax import matmul
from jaxuq.moments.dual import Anchor, Dual, Params, Scores, inverse_factor, scaled_lam
from jaxuq.moments.optimisers import DualOptimiser
from jaxuq.moments.problem import Problem, Scalar
from jaxuq.moments.regularisers import L2
from jaxuq.moments.whitening import Basis


class Status(enum.IntEnum):
    """How a fit ended. Compare a result's `status` with these."""

    CONVERGED = 0
    MAX_STEPS = 1
    """The optimiser ran out of steps."""
    IMPRECISE = 2
    """The floating-point type has too few digits for this problem."""
    INFEASIBLE = 3
    """No density meets the exact target or the constraint."""
    INCONSISTENT = 4
    """No density fits within the error bars."""
    COLLAPSED = 5
    """The λ chosen leaves the weight on a handful of nodes."""
    INVALID = 6
    """Under a transformation, an argument was not finite or λ was negative."""


class Settings(NamedTuple):
    optimiser: DualOptimiser
    max_steps: int


class Solution(NamedTuple):
    params: Params
    scores: Scores
    anchor: Anchor
    softness: Scalar
    status: Int[Array, ""]
    steps: Int[Array, ""]


class Solver(eqx.Module):
    """A problem in its whitened basis, ready to be solved at any λ."""

    problem: Problem
    basis: Basis
    columns: Array
    settings: Settings = eqx.field(static=True)

    def __init__(self, problem: Problem, basis: Basis, settings: Settings) -> None:
        self.problem, self.basis, self.settings = problem, basis, settings
        self.columns = matmul(problem.z, basis.live)

    def cold_start(self, lam: Scalar) -> Solution:
        """A start near the prior, with a ridge if λ is too small to keep the steps in range."""
        problem, dtype = self.problem, self.columns.dtype
        zeros, score = jnp.zeros_like(problem.offset), problem.terms.regulariser.prior_score
        softness = 1e-4 * jnp.maximum(jnp.linalg.norm(problem.nearest_exact(zeros)), 1)
        if problem.terms.smooth:
            softness = jnp.where(scaled_lam(problem, lam) > softness / 30, 0, softness)
        variables = zeros
        if problem.terms.smooth and isinstance(problem.terms.regulariser, L2):
            # Whitening makes the solution that ignores the density's sign a small linear solve.
            live, ridge = self.basis.live, softness + scaled_lam(problem, lam)
            hessian = jnp.eye(zeros.size, dtype=dtype) + ridge * matmul(live.T, live)
            factor, slope = inverse_factor(hessian), matmul(problem.offset / problem.scale, live)
            variables = -matmul(factor, matmul(slope, factor))
        params, zero = jnp.pad(variables, (1, 0), constant_values=score), jnp.int32(0)
        anchor = Anchor(zeros, problem.prox_step(problem.spread**2))
        scores = jnp.full(len(self.columns), score, dtype)
        return Solution(params, scores, anchor, softness, zero, zero)

    def __call__(self, lam: Scalar, start: Solution) -> Solution:
        """Each round minimises the dual, then shrinks the ridge and moves the prox's anchor."""
        budget = start.steps + self.settings.max_steps

        def run_round(rounds: _Rounds) -> _Rounds:
            last = rounds.solution
            dual = Dual(self.problem, self.basis, self.columns, lam, rounds.softness, last.anchor)
            run = _minimise(dual, last.params, self.settings.optimiser, budget - last.steps)
            return _judge_round(dual, run, rounds)

        start = start._replace(status=jnp.int32(Status.IMPRECISE))
        rounds = _Rounds(start, start.softness, jnp.bool_(False))
        return jax.lax.while_loop(lambda rounds: ~rounds.finished, run_round, rounds).solution

    def room_to_improve(self, solution: Solution) -> Scalar:
        """λ times this bounds how much lower the loss of any other density can be."""
        return _room_to_improve(self.problem, solution.scores)


class _Rounds(NamedTuple):
    solution: Solution
    """The last round that kept its digits, with the status it earns if no later one does."""
    softness: Scalar
    finished: Bool[Array, ""]


class _Run(NamedTuple):
    params: Params
    value: Scalar
    gradient: Params
    scores: Scores
    state: Any
    steps: Int[Array, ""]
    stalls: Int[Array, ""]
    converged: Bool[Array, ""]
    moved: Bool[Array, ""]


def _minimise(dual: Dual, params: Params, optimiser: DualOptimiser, max_steps: Array) -> _Run:
    evaluate = jax.value_and_grad(dual.value_and_scores, has_aux=True)
    tolerance = jnp.finfo(params.dtype).eps ** (2 / 3)

    def step(run: _Run) -> _Run:
        updates, state = optimiser.update(
            run.gradient, run.state, run.params, value=run.value, dual=dual, scores=run.scores
        )
        params: Any = optax.apply_updates(run.params, updates)
        (value, scores), gradient = evaluate(params)
        metric = state.metric  # pyright: ignore[reportAttributeAccessIssue]
        before, after = metric.decrement(run.gradient), metric.decrement(gradient)
        # The rounding is an estimate. Steps that gain nothing show that it was too low.
        stalls = run.stalls + (
            (after >= before) & (value >= run.value) & (after < 100 * metric.rounding)
        )
        enough = tolerance + metric.rounding * (1 + stalls)
        moved = run.moved | (before > 4 * enough)
        return _Run(
            params, value, gradient, scores, state, run.steps + 1, stalls, after <= enough, moved
        )

    def unfinished(run: _Run) -> Array:
        return ~run.converged & (run.steps < max_steps) & ~_lost(run)

    (value, scores), gradient = evaluate(params)
    no, zero = jnp.bool_(False), jnp.int32(0)
    start = _Run(params, value, gradient, scores, optimiser.init(params), zero, zero, no, no)
    return jax.lax.while_loop(unfinished, step, start)


def _lost(run: _Run) -> Bool[Array, ""]:
    """Whether the iterate has run so far that rounding swamps every density."""
    eps = jnp.finfo(run.params.dtype).eps
    swamped = eps * jnp.abs(run.params[0]) > len(run.scores)
    return swamped | ~jnp.isfinite(run.gradient).all()


def _judge_round(dual: Dual, run: _Run, before: _Rounds) -> _Rounds:
    problem, eps = dual.problem, jnp.finfo(run.params.dtype).eps
    multipliers, steps = dual.multipliers(run.params), before.solution.steps + run.steps
    # The ridge lets the means miss by softness · multipliers.
    slack = jnp.abs(matmul(dual.softness * multipliers, dual.basis.live))
    metric = run.state.metric
    spread = jnp.sqrt(metric.curvature / metric.mass)
    tight, settled = jnp.all(slack <= eps**0.7 * (spread + 0.1)), jnp.bool_(True)
    anchor, pull, room = dual.anchor, multipliers, _room_to_improve(problem, run.scores)
    if not problem.terms.smooth:
        step = problem.prox_step(metric.curvature * jnp.diag(dual.basis.inverse) ** 2)
        anchor = Anchor(dual.preferred_means(multipliers), step)
        settled = ~run.moved
        pull = jnp.where(problem.hard_columns(dual.lam), multipliers, 0)
        room += 10 * matmul(jnp.abs(multipliers - pull), problem.spread)
    # When no density comes measurably nearer, a smaller ridge would only lose digits.
    misfit = dual.ridge * jnp.sum(pull**2)
    nearest = (room < eps**0.5 * misfit) & (misfit > 1)
    unreachable = (
        (room < 0.3 * misfit) & (misfit > 1) & ((dual.lam == 0) | (not problem.terms.smooth))
    )
    passable = tight | nearest | unreachable | jnp.all(slack <= eps**0.5 * spread + eps**0.7)
    limit = max(eps**0.25, 1e-3) * problem.terms.regulariser.size(problem.weights, run.scores)
    # A run that ended by stalling has only the digits of its last decrement.
    passable &= metric.decrement(run.gradient) < limit
    status = jnp.where(passable, Status.CONVERGED.value, Status.IMPRECISE.value)
    status = jnp.where(run.converged, status, Status.MAX_STEPS.value).astype(jnp.int32)
    solution = Solution(run.params, run.scores, anchor, dual.softness, status, steps)

    sound = (metric.rounding < limit) & ~_lost(run)
    solution: Any = optax.tree.where(sound, solution, before.solution._replace(steps=steps))
    softness = dual.softness / jnp.where(run.steps <= 2, 1e3, 1e2).astype(slack.dtype)
    softness = jnp.where(softness < (dual.ridge - dual.softness) / 10, 0, softness)
    finished = (tight & settled) | nearest | ~run.converged | ~sound
    return _Rounds(solution, jnp.where(tight, dual.softness, softness), finished)


def _room_to_improve(problem: Problem, scores: Scores) -> Scalar:
    highest = scores.max(where=problem.weights > 0, initial=-jnp.inf)
    return highest - matmul(problem.node_weights(scores), scores)
