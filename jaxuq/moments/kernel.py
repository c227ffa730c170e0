"""The fit as one pure function of arrays."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxuq import _weighted
from jaxuq._jax import divide, matmul
from jaxuq.moments.audit import Verdict, audit
from jaxuq.moments.choose import Choice, Discrepancy, Rule, chi_squared, choose_lam, most_chi2
from jaxuq.moments.implicit import Found, Inputs, Optimum, differentiable, scores_of
from jaxuq.moments.problem import Problem, Scalar, Terms, Vector
from jaxuq.moments.solve import Settings, Solver, Status
from jaxuq.moments.whitening import Basis, whiten

FEWEST_NODES = 5


class Nodes(NamedTuple):
    x: Float[Array, "n d"]
    u: Float[Array, "n q"]
    weights: Float[Array, " n"]
    ok: Bool[Array, " n"]
    model_error: Any


class Score(eqx.Module):
    """The affine function of a node's standardised columns from which its density follows."""

    centre: Vector
    level: Scalar
    slopes: Vector
    idle: Vector

    def __call__(self, terms: Terms, x: Float[Array, "n d"], u: Float[Array, "n q"]) -> Array:
        columns = terms.standardise(terms.columns(x, u) - self.centre)
        return self.level + scores_of(columns, self.slopes, self.idle)


class Outcome(NamedTuple):
    weights: Float[Array, " n"]
    score: Score
    lam: Scalar
    predicted: Float[Array, " q"]
    residuals: Float[Array, " m"]
    violation: Vector
    chi2: Scalar
    least_chi2: Scalar
    objective: Scalar
    gap: Scalar
    status: Int[Array, ""]
    steps: Int[Array, ""]


@partial(jax.jit, static_argnames="settings")
def fit_kernel(
    nodes: Nodes, terms: Terms, lam: Scalar | Rule, start: Score | None, settings: Settings
) -> Outcome:
    dtype = nodes.u.dtype
    lam = lam if isinstance(lam, Rule) else lam.astype(dtype)
    valid, terms, lam = _make_harmless(terms, lam)
    exact = jnp.bool_(False) if isinstance(lam, Rule) else lam == 0
    problem = Problem.build(terms, *nodes[:4], exact=exact, model_error=nodes.model_error)
    basis = whiten(problem)
    choice, verdict = _search(*jax.lax.stop_gradient((problem, basis, lam, start)), settings)
    optimum = differentiable(Inputs(problem, lam), Found(choice, basis))
    outcome = outcome_of(nodes, problem, optimum, choice, verdict)
    status = outcome.status
    if isinstance(lam, Discrepancy):
        fine = status == Status.CONVERGED
        collapsed = (_weighted.ess(outcome.weights) < FEWEST_NODES) & jnp.isfinite(choice.lam)
        status = jnp.where(fine & collapsed, Status.COLLAPSED.value, status)
        inconsistent = outcome.least_chi2 > most_chi2(terms.m)
        status = jnp.where(fine & inconsistent, Status.INCONSISTENT.value, status)
    return outcome._replace(status=jnp.where(valid, status, Status.INVALID.value))


def _make_harmless(terms: Terms, lam: Any) -> tuple[Array, Terms, Any]:
    """Replace a target or λ that is invalid, so that no NaN reaches a shared gradient."""
    y = terms.target.y
    valid = jnp.isfinite(y).all()
    if not isinstance(lam, Rule):
        valid &= lam >= 0
        # λ must not depend on y here, or a `vmap` over targets would whiten once for each.
        lam = jnp.where(lam >= 0, lam, jnp.inf)
    return valid, eqx.tree_at(lambda t: t.target.y, terms, jnp.where(valid, y, 0)), lam


def _search(
    problem: Problem, basis: Basis, lam: Any, start: Score | None, settings: Settings
) -> tuple[Choice, Verdict]:
    def choose(solver: Solver, lam: Any, start: Score | None) -> Choice:
        if isinstance(lam, Rule):
            return choose_lam(solver, lam)
        solution = solver.cold_start(lam)
        if start is not None:
            solution = solution._replace(params=_warm_params(solver, start, solution.params))
        solution = solver(lam, solution)
        return Choice(lam, solution, solver.problem.node_weights(solution.scores), jnp.bool_(False))

    def search(solver: Solver, lam: Any, start: Score | None) -> tuple[Choice, Verdict]:
        choice = choose(solver, lam, start)
        return choice, audit(solver.problem, Found(choice, solver.basis))

    if jax.default_backend() == "cpu":
        # A batch would wait for its slowest member at every step, and fall out of the cache.
        search = jax.custom_batching.sequential_vmap(search)
    return search(Solver(problem, basis, settings), lam, start)


def _warm_params(solver: Solver, start: Score, cold: Array) -> Array:
    problem = solver.problem
    moved = problem.terms.standardise(problem.centre - start.centre)
    variables = matmul(solver.basis.inverse, start.slopes * problem.scale)
    params = jnp.append(start.level + matmul(moved, start.slopes), variables).astype(cold.dtype)
    return jnp.where(jnp.isfinite(params).all(), params, cold)


def outcome_of(
    nodes: Nodes, problem: Problem, optimum: Optimum, choice: Choice, verdict: Verdict
) -> Outcome:
    terms, lam, regulariser = problem.terms, optimum.lam, problem.terms.regulariser
    # A failed solve may leave no density at all.
    usable = matmul(problem.weights, regulariser.density(optimum.scores)) > 0
    scores = jnp.where(usable, optimum.scores, regulariser.prior_score)
    weights = problem.node_weights(scores)
    means = matmul(weights, problem.z)
    density = regulariser.density(scores) / matmul(problem.weights, regulariser.density(scores))
    roughness = matmul(problem.weights, regulariser(density))

    def loss_over_lam(means: Vector) -> Scalar:
        return divide(problem.loss(means), jnp.where(jnp.isfinite(lam), lam, 0))

    # The gap is the sum of two Fenchel-Young gaps: the regulariser's, and G's.
    multipliers, preferred = optimum.multipliers + optimum.idle, choice.solution.anchor.means
    if terms.smooth:
        residuals = -jnp.where(jnp.isfinite(lam), lam, 0) * multipliers / problem.scale
        preferred = jnp.where(
            jnp.isfinite(lam), (residuals - problem.offset) / problem.scale, means
        )
    gap = roughness + matmul(problem.weights, regulariser.conjugate(scores) - density * scores)
    gap += loss_over_lam(means) - loss_over_lam(preferred) + matmul(multipliers, means - preferred)

    target, predicted = terms.target, matmul(weights, nodes.u)
    if target.of_inputs:
        predicted = _weighted.mean(weights, nodes.x)
    predicted = predicted if target.A is None else matmul(target.A, predicted)
    slopes, idle = optimum.multipliers / problem.scale, optimum.idle / problem.scale
    return Outcome(
        weights=weights,
        score=Score(problem.centre, optimum.eta, slopes, idle),
        lam=lam,
        predicted=predicted,
        residuals=target.correlate((problem.offset + problem.scale * means)[: terms.m]),
        violation=verdict.violation,
        chi2=2 * problem.loss(means),
        least_chi2=chi_squared(problem, choice.best),
        objective=roughness + loss_over_lam(means),
        gap=jax.lax.stop_gradient(jnp.abs(gap)),
        status=verdict.status,
        steps=choice.solution.steps,
    )
