"""Minimise the dual at one λ.

The dual has no minimum when the target is out of reach, and is not smooth for a general loss. So
it is solved in *rounds*: each minimises a regularised dual, then shrinks the extra ridge
(`softness`) and moves the proximal centre, until neither affects the solution.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Int

from jaxuq._jax import matmul
from jaxuq.moments.dual import Dual, Metric, Params, Scores
from jaxuq.moments.low_rank import LowRankMetric
from jaxuq.moments.misfit import Proximal, misfit_of
from jaxuq.moments.optimisers import OptimiserState, Settings
from jaxuq.moments.problem import Problem, Scalar, Vector
from jaxuq.moments.status import Status
from jaxuq.moments.whitening import Basis

# The first round's extra ridge, per unit of distance from the prior's means to the target.
_FIRST_SOFTNESS = 1e-4
# Each round divides the ridge by this, or by the second if it needed at most `_FEW_STEPS`.
_SHRINK, _FAST_SHRINK, _FEW_STEPS = 1e2, 1e3, 2
# The extra ridge is dropped once it is under this share of the ridge that λ gives.
_NEGLIGIBLE_SOFTNESS = 0.1
# The target is out of reach once no density can remove more than this share of the misfit.
_OUT_OF_REACH = 0.3
# A step that gains nothing is put down to rounding within this many times its estimate.
_STALL_RANGE = 100


class Solution(NamedTuple):
    params: Params
    scores: Scores
    proximal: Proximal
    softness: Scalar
    status: Int[Array, ""]
    steps: Int[Array, ""]


class Solver(eqx.Module):
    """A problem in its whitened basis, ready to be solved at any λ."""

    problem: Problem
    basis: Basis
    columns: Array
    settings: Settings = eqx.field(static=True)

    def __init__(self, problem: Problem, settings: Settings) -> None:
        self.problem, self.settings = problem, settings
        self.basis = misfit_of(problem).basis(settings.rank(problem.offset.size))
        self.columns = self.basis.transform(problem.z)

    def cold_start(self, lam: Scalar) -> Solution:
        """A start near the prior, with a ridge if λ is too small to keep the steps in range."""
        problem = self.problem
        zeros, score = jnp.zeros_like(problem.offset), problem.terms.regulariser.prior_score
        softness = _FIRST_SOFTNESS * jnp.maximum(jnp.linalg.norm(problem.nearest_exact(zeros)), 1)
        variables, softness = misfit_of(problem).start(self.basis, lam, softness)
        params, zero = jnp.pad(variables, (1, 0), constant_values=score), jnp.int32(0)
        proximal = Proximal(zeros, problem.prox_step(problem.spread**2))
        scores = jnp.full(len(self.columns), score, self.columns.dtype)
        return Solution(params, scores, proximal, softness, zero, zero)

    def dual(self, lam: Scalar, softness: Scalar, proximal: Proximal) -> Dual:
        return Dual(self.problem, self.basis, self.columns, lam, softness, proximal)

    def rounding(self, lam: Scalar, solution: Solution) -> Scalar:
        """The density's relative error from the rounding of the columns: |ξ · δz| / |ρ|."""
        problem = self.problem
        multipliers = sum(split_multipliers(problem, self.basis, lam, solution))
        error = jnp.linalg.norm(multipliers * problem.rounding)
        return error / problem.terms.regulariser.size(problem.weights, solution.scores)

    def __call__(self, lam: Scalar, start: Solution) -> Solution:
        optimiser, budget = self.settings.optimiser, start.steps + self.settings.max_steps

        def run_round(rounds: _Rounds) -> _Rounds:
            last = rounds.solution
            dual = self.dual(lam, rounds.softness, last.proximal)
            # The dual has changed, so its metric is due. The rest of the state carries on.
            state = rounds.state._replace(age=jnp.int32(0))
            run = _minimise(dual, last.params, optimiser, state, budget - last.steps)
            return _judge_round(dual, run, last)

        start = start._replace(status=jnp.int32(Status.IMPRECISE))
        state: Any = optimiser.init(start.params)
        if (rank := self.basis.rank) is None:
            state = state._replace(metric=Metric.blank(start.params))
        else:
            state = state._replace(metric=LowRankMetric.blank(start.params, start.scores, rank))
        rounds = _Rounds(start, start.softness, state, jnp.bool_(False))
        return jax.lax.while_loop(lambda rounds: ~rounds.finished, run_round, rounds).solution


def split_multipliers(
    problem: Problem, basis: Basis, lam: Scalar, solution: Solution
) -> tuple[Vector, Vector]:
    """ξ as the part that sets the scores, and the *idle* part, for which z @ idle is zero.

    The idle part is the misfit that no density can change, over λ.
    """
    ridge = jnp.where(lam > 0, problem.scaled_lam(lam) + solution.softness, jnp.inf)
    idle = -basis.null_part(problem.offset / problem.scale) / ridge
    return basis.multipliers(solution.params[1:]), idle


class _Rounds(NamedTuple):
    solution: Solution
    """That of the last round not spoilt by rounding, with its status should no other follow."""
    softness: Scalar
    state: Any
    finished: Bool[Array, ""]


class _Run(NamedTuple):
    """One round's minimisation, so far."""

    params: Params
    value: Scalar
    gradient: Params
    scores: Scores
    state: OptimiserState
    steps: Int[Array, ""]
    stalls: Int[Array, ""]
    converged: Bool[Array, ""]
    moved: Bool[Array, ""]
    """Whether the round began measurably away from its minimum."""


def _minimise(dual: Dual, params: Params, optimiser: Any, state: Any, max_steps: Array) -> _Run:
    """Step until the Newton decrement is within the tolerance, or within its rounding error."""
    tolerance = jnp.finfo(params.dtype).eps ** (2 / 3)

    def step(run: _Run) -> _Run:
        updates, state = optimiser.update(
            run.gradient, run.state, run.params, value=run.value, dual=dual, scores=run.scores
        )
        params: Any = optax.apply_updates(run.params, updates)
        value, gradient, scores = dual.evaluate(params)
        metric = state.metric
        before, after = metric.decrement(run.gradient), metric.decrement(gradient)
        # The rounding error is an estimate. Steps that gain nothing show that it was too low.
        stalled = (after >= before) & (value >= run.value)
        stalls = run.stalls + (stalled & (after < _STALL_RANGE * metric.rounding))
        enough = tolerance + metric.rounding * (1 + stalls)
        moved = run.moved | (before > 4 * enough)
        return _Run(
            params, value, gradient, scores, state, run.steps + 1, stalls, after <= enough, moved
        )

    def unfinished(run: _Run) -> Array:
        return ~run.converged & (run.steps < max_steps) & ~_diverged(run)

    no, zero = jnp.bool_(False), jnp.int32(0)
    start = _Run(params, *dual.evaluate(params), state, zero, zero, no, no)
    return jax.lax.while_loop(unfinished, step, start)


def _diverged(run: _Run) -> Bool[Array, ""]:
    """Whether η is so large that its rounding error exceeds any density, which is at most n."""
    eps = jnp.finfo(run.params.dtype).eps
    swamped = eps * jnp.abs(run.params[0]) > len(run.scores)
    return swamped | ~jnp.isfinite(run.gradient).all()


def _judge_round(dual: Dual, run: _Run, last: Solution) -> _Rounds:
    """Give a round's solution its status, and say whether another round follows."""
    multipliers, metric = dual.multipliers(run.params), run.state.metric
    unbiased, nearly_unbiased = _bias_of_ridge(dual, run, multipliers)
    nearest, out_of_reach = _reach(dual, run, multipliers)
    proximal, centre_moved = dual.misfit.recentre(
        dual.misfit.preferred_means(multipliers, dual.lam, dual.proximal),
        metric.curvature * dual.basis.units**2,
        run.moved,
    )

    # A run that ended by stalling is only as accurate as its last decrement.
    largest_error = _largest_error(dual.problem, run.scores)
    accepted = unbiased | nearly_unbiased | nearest | out_of_reach
    accepted &= metric.decrement(run.gradient) < largest_error
    status = jnp.where(accepted, Status.CONVERGED.value, Status.IMPRECISE.value)
    status = jnp.where(run.converged, status, Status.MAX_STEPS.value).astype(jnp.int32)
    steps = last.steps + run.steps
    solution = Solution(run.params, run.scores, proximal, dual.softness, status, steps)

    spoilt = ~(metric.rounding < largest_error) | _diverged(run)
    solution: Any = optax.tree.where(spoilt, last._replace(steps=steps), solution)
    finished = (unbiased & ~centre_moved) | nearest | ~run.converged | spoilt
    softness = jnp.where(unbiased, dual.softness, _smaller_softness(dual, run))
    return _Rounds(solution, softness, run.state, finished)


def _bias_of_ridge(dual: Dual, run: _Run, multipliers: Vector) -> tuple[Array, Array]:
    """Whether the extra ridge's bias, softness · ξ in the means, is negligible, and nearly so."""
    eps, metric = jnp.finfo(multipliers.dtype).eps, run.state.metric
    bias = jnp.abs(dual.basis.transform(dual.softness * multipliers))
    spread = jnp.sqrt(metric.curvature / metric.mass)
    tight, loose = eps**0.7, eps**0.5
    return jnp.all(bias <= tight * (spread + 0.1)), jnp.all(bias <= loose * spread + tight)


def _reach(dual: Dual, run: _Run, multipliers: Vector) -> tuple[Array, Array]:
    """Whether no density comes measurably nearer the target, and whether none can meet it.

    The means miss by ridge · ξ, so the misfit is ridge |ξ|² in the units of `room_to_improve`.
    Once no density can lower that, a smaller ridge would only add rounding error.
    """
    problem, eps = dual.problem, jnp.finfo(multipliers.dtype).eps
    ridged = jnp.where(dual.misfit.ridged_columns(dual.lam), multipliers, 0)
    misfit = dual.ridge * jnp.sum(ridged**2)
    # The other columns could be traded against these, over some ten standard deviations.
    room = problem.room_to_improve(run.scores)
    room += 10 * matmul(jnp.abs(multipliers - ridged), problem.spread)
    nearest = (misfit > 1) & (room < eps**0.5 * misfit)
    out_of_reach = (misfit > 1) & (room < _OUT_OF_REACH * misfit)
    return nearest, out_of_reach & problem.hard_columns(dual.lam).any()


def _largest_error(problem: Problem, scores: Scores) -> Scalar:
    """The root-mean-square error that a density may have and count as solved: 2% in float32."""
    relative = max(jnp.finfo(scores.dtype).eps ** 0.25, 1e-3)
    return relative * problem.terms.regulariser.size(problem.weights, scores)


def _smaller_softness(dual: Dual, run: _Run) -> Scalar:
    shrink = jnp.where(run.steps <= _FEW_STEPS, _FAST_SHRINK, _SHRINK).astype(run.value.dtype)
    softness = dual.softness / shrink
    return jnp.where(softness < _NEGLIGIBLE_SOFTNESS * dual.misfit.ridge(dual.lam), 0, softness)
