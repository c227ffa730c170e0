"""Minimise the dual: one loop for every optimiser, inside rounds that harden the problem."""

import enum
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Int

from jaxuq._jax import matmul
from jaxuq.moments.dual import Dual, Params, Scores, scaled_lam
from jaxuq.moments.optimisers import DualOptimiser
from jaxuq.moments.problem import Problem, Scalar, Vector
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
    anchor: Vector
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
        """The prior, with a ridge if λ is too small to keep the first steps in range."""
        problem, dtype = self.problem, self.columns.dtype
        zeros, score = jnp.zeros_like(problem.offset), problem.terms.regulariser.prior_score
        away = problem.prox(zeros, problem.prox_step(), jnp.zeros_like(lam))
        softness = 1e-4 * jnp.maximum(jnp.linalg.norm(away), 1)
        if problem.terms.smooth:
            softness = jnp.where(scaled_lam(problem, lam) > softness / 30, 0, softness)
        params, zero = jnp.pad(zeros, (1, 0), constant_values=score), jnp.int32(0)
        return Solution(
            params, jnp.full(len(self.columns), score, dtype), zeros, softness, zero, zero
        )

    def __call__(self, lam: Scalar, start: Solution) -> Solution:
        """Each round minimises the dual, then shrinks the ridge and moves the prox's anchor."""
        budget = start.steps + self.settings.max_steps

        def run_round(carry: tuple[Solution, Array]) -> tuple[Solution, Array]:
            last, _ = carry
            dual = Dual(self.problem, self.basis, self.columns, lam, last.softness, last.anchor)
            run = _minimise(dual, last.params, self.settings.optimiser, budget - last.steps)
            return _judge_round(dual, run, last.steps + run.steps)

        return jax.lax.while_loop(lambda c: ~c[1], run_round, (start, jnp.bool_(False)))[0]

    def room_to_improve(self, solution: Solution) -> Scalar:
        """λ times this bounds how much lower the loss of any other density can be."""
        return _room_to_improve(self.problem, solution.scores)


class _Run(NamedTuple):
    params: Params
    value: Scalar
    gradient: Params
    scores: Scores
    state: Any
    steps: Int[Array, ""]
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
        enough = tolerance + metric.rounding
        converged = metric.decrement(gradient) <= enough
        moved = run.moved | (metric.decrement(run.gradient) > 4 * enough)
        return _Run(params, value, gradient, scores, state, run.steps + 1, converged, moved)

    def unfinished(run: _Run) -> Array:
        return ~run.converged & (run.steps < max_steps) & jnp.isfinite(run.gradient).all()

    (value, scores), gradient = evaluate(params)
    no = jnp.bool_(False)
    start = _Run(params, value, gradient, scores, optimiser.init(params), jnp.int32(0), no, no)
    return jax.lax.while_loop(unfinished, step, start)


def _judge_round(dual: Dual, run: _Run, steps: Array) -> tuple[Solution, Bool[Array, ""]]:
    """The start of the next round, and whether there is no need of one."""
    problem, eps = dual.problem, jnp.finfo(run.params.dtype).eps
    multipliers = dual.multipliers(run.params)
    # The ridge lets the means miss by softness · multipliers.
    slack = jnp.abs(matmul(dual.softness * multipliers, dual.basis.live)).max()
    solved = slack <= 30 * eps
    anchor, pull, room = dual.anchor, multipliers, _room_to_improve(problem, run.scores)
    if not problem.terms.smooth:
        solved &= ~run.moved
        anchor, hard = dual.preferred_means(multipliers), problem.hard_columns(dual.lam)
        pull = jnp.where(hard, multipliers, 0)
        room += 10 * matmul(jnp.abs(multipliers - pull), problem.spread)
    # When no density comes measurably nearer, a smaller ridge would only lose digits.
    misfit = dual.ridge * jnp.sum(pull**2)
    rounding = run.state.metric.rounding / jnp.sqrt(_mean_density(problem, run.scores))
    out_of_digits = ~(rounding < eps**0.25)
    nearest = (room < jnp.where(out_of_digits, 0.1, eps**0.5) * misfit) & (misfit > 1)
    status = jnp.select(
        [~jnp.isfinite(run.gradient).all(), ~run.converged, out_of_digits & ~nearest],
        [Status.IMPRECISE.value, Status.MAX_STEPS.value, Status.IMPRECISE.value],
    ).astype(jnp.int32)
    finished = solved | nearest | (status != Status.CONVERGED)
    softness = dual.softness / jnp.where(run.steps <= 2, 1e4, 1e2).astype(slack.dtype)
    softness = jnp.where(softness < (dual.ridge - dual.softness) / 10, 0, softness)
    softness = jnp.where(finished | (slack <= 30 * eps), dual.softness, softness)
    return Solution(run.params, run.scores, anchor, softness, status, steps), finished


def _room_to_improve(problem: Problem, scores: Scores) -> Scalar:
    highest = scores.max(where=problem.weights > 0, initial=-jnp.inf)
    return highest - matmul(problem.node_weights(scores), scores)


def _mean_density(problem: Problem, scores: Scores) -> Scalar:
    """E[ρ² / φ*''], the squared size of the density in the norm of `Metric.decrement`."""
    regulariser = problem.terms.regulariser
    density, curvature = regulariser.density(scores), regulariser.curvature(scores)
    return matmul(problem.weights, density * density / jnp.where(curvature > 0, curvature, 1))
