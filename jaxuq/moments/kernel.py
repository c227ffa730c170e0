"""The fit as one pure function of arrays."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from jaxuq import _weighted
from jaxuq._checks import is_traced
from jaxuq._compiled import jit
from jaxuq._jax import divide, matmul
from jaxuq.moments.audit import Verdict, audit
from jaxuq.moments.choose import Choice, Discrepancy, LamRule, choose_lam, given_lam, most_chi2
from jaxuq.moments.implicit import Found, Inputs, Optimum, differentiable, scores_of
from jaxuq.moments.misfit import misfit_of
from jaxuq.moments.nodes import Nodes
from jaxuq.moments.optimisers import Settings
from jaxuq.moments.precision import cast
from jaxuq.moments.problem import Problem, Scalar, Terms, Vector
from jaxuq.moments.solve import Solver
from jaxuq.moments.status import Status

FEWEST_NODES = 5
# A fit is accurate if `Solver.rounding` is below this. It overstates the error some 30-fold.
_MOST_ROUNDING = 0.03


class Score(eqx.Module):
    """The affine function of a node's standardised columns from which its density follows."""

    centre: Vector
    level: Scalar
    slopes: Vector
    idle: Vector

    def __call__(self, terms: Terms, x: Float[Array, "n d"], u: Float[Array, "n q"]) -> Array:
        columns = terms.standardise(terms.columns(x, u) - self.centre)
        return self.level + scores_of(columns, self.slopes, self.idle)

    def about(self, centre: Vector, terms: Terms) -> "Score":
        """The same function, written about another centre."""
        change = scores_of(terms.standardise(centre - self.centre), self.slopes, self.idle)
        return Score(centre, self.level + change, self.slopes, self.idle)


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


def fit_kernel(
    nodes: Nodes,
    terms: Terms,
    lam: Scalar | LamRule,
    start: Score | None,
    settings: Settings,
    widen: bool,
) -> tuple[Outcome, Bool[Array, ""]]:
    """The outcome, in the nodes' type, and whether more precision could not change it."""
    fit = partial(_fit_kernel, nodes, terms, lam, start, widen=widen)
    for_certain = partial(fit, settings.for_certain)
    # Only whitening tells the combinations of columns that an exact fit must leave out.
    exact = isinstance(lam, np.generic) and lam == 0
    # Columns that are not whitened need float64.
    if not settings.then_newton or exact or not (widen or nodes.u.dtype == jnp.float64):
        return for_certain()
    tried = fit(settings.on_trial(terms.count_columns(nodes.u)))
    stands = tried[1] & (tried[0].lam > 0)
    if not is_traced(stands):
        return tried if stands else for_certain()
    return jax.lax.cond(
        _in_every_member(stands),
        lambda: tried,
        lambda: optax.tree.where(stands, tried, for_certain()),
    )


@jax.custom_batching.custom_vmap
def _in_every_member(flags: Array) -> Array:
    """One flag for a whole `vmap`, so that a `cond` on it does not run both branches."""
    return flags.all()


_in_every_member.def_vmap(lambda size, batched, flags: (_in_every_member(flags), False))


@partial(jit, static_argnames=("settings", "widen"))
def _fit_kernel(
    nodes: Nodes,
    terms: Terms,
    lam: Scalar | LamRule,
    start: Score | None,
    settings: Settings,
    widen: bool,
) -> tuple[Outcome, Bool[Array, ""]]:
    dtype = nodes.u.dtype
    if widen:
        nodes, terms, lam, start = cast((nodes, terms, lam, start), jnp.float64)
    lam = lam if isinstance(lam, LamRule) else lam.astype(nodes.u.dtype)
    valid, terms, lam = _make_harmless(terms, lam)
    exact = jnp.bool_(False) if isinstance(lam, LamRule) else lam == 0
    problem = Problem.build(terms, nodes, exact=exact)
    found, verdict = _search(*jax.lax.stop_gradient((problem, lam, start)), settings)
    optimum = differentiable(Inputs(problem, lam), found)
    outcome = outcome_of(nodes, problem, optimum, found.choice, verdict)
    accurate = is_accurate(outcome, found.choice)
    status = _judge_discrepancy(terms, outcome) if isinstance(lam, Discrepancy) else outcome.status
    outcome = outcome._replace(status=jnp.where(valid, status, Status.INVALID.value))
    return narrowed(outcome, nodes, terms, dtype) if widen else outcome, accurate


def is_accurate(outcome: Outcome, choice: Choice) -> Bool[Array, ""]:
    return (outcome.status == Status.CONVERGED) & (choice.rounding < _MOST_ROUNDING)


def narrowed(outcome: Outcome, nodes: Nodes, terms: Terms, dtype: Any) -> Outcome:
    """An outcome in a shorter type.

    The score is centred afresh, on the fitted means. About the prior's means, which may be far
    away, its terms would be large and would cancel.
    """
    means = _weighted.total(outcome.weights, terms.columns(nodes.x, nodes.u))
    centre = jax.lax.stop_gradient(means).astype(dtype).astype(means.dtype)
    return cast(outcome._replace(score=outcome.score.about(centre, terms)), dtype)


def _judge_discrepancy(terms: Terms, outcome: Outcome) -> Int[Array, ""]:
    """A λ from the error bars promises a fit within them, that rests on enough nodes."""
    collapsed = (_weighted.ess(outcome.weights) < FEWEST_NODES) & jnp.isfinite(outcome.lam)
    return jnp.select(
        [outcome.status != Status.CONVERGED, outcome.least_chi2 > most_chi2(terms), collapsed],
        [outcome.status, Status.INCONSISTENT.value, Status.COLLAPSED.value],
    ).astype(jnp.int32)


def _make_harmless(terms: Terms, lam: Any) -> tuple[Array, Terms, Any]:
    """Replace a target or λ that is invalid, so that no NaN reaches a shared gradient."""
    y = terms.target.y
    valid = jnp.isfinite(y).all()
    if not isinstance(lam, LamRule):
        valid &= lam >= 0
        # λ must not depend on y here, or a `vmap` over targets would whiten once for each.
        lam = jnp.where(lam >= 0, lam, jnp.inf)
    return valid, eqx.tree_at(lambda t: t.target.y, terms, jnp.where(valid, y, 0)), lam


def _search(
    problem: Problem, lam: Any, start: Score | None, settings: Settings
) -> tuple[Found, Verdict]:
    def choose(solver: Solver, lam: Any, start: Score | None) -> Choice:
        if isinstance(lam, LamRule):
            return choose_lam(solver, lam)
        solution = solver.cold_start(lam)
        if start is not None:
            solution = solution._replace(params=warm_params(solver, start, solution.params))
        return given_lam(solver, lam, solver(lam, solution))

    def search(solver: Solver, lam: Any, start: Score | None) -> tuple[Choice, Verdict]:
        choice = choose(solver, lam, start)
        return choice, audit(solver.problem, Found(choice, solver.basis))

    if jax.default_backend() == "cpu":
        # A batch would wait for its slowest member at every step, and fall out of the cache.
        search = jax.custom_batching.sequential_vmap(search)
    solver = Solver(problem, settings)
    choice, verdict = search(solver, lam, start)
    return Found(choice, solver.basis), verdict


def warm_params(solver: Solver, start: Score, cold: Array) -> Array:
    problem = solver.problem
    variables = solver.basis.variables(start.slopes * problem.scale)
    params = jnp.append(start.about(problem.centre, problem.terms).level, variables).astype(
        cold.dtype
    )
    return jnp.where(jnp.isfinite(params).all(), params, cold)


def outcome_of(
    nodes: Nodes, problem: Problem, optimum: Optimum, choice: Choice, verdict: Verdict
) -> Outcome:
    terms, lam, regulariser = problem.terms, optimum.lam, problem.terms.regulariser
    # A failed solve may leave no density at all.
    usable = _weighted.total(problem.weights, regulariser.density(optimum.scores)) > 0
    scores = jnp.where(usable, optimum.scores, regulariser.prior_score)
    weights = problem.node_weights(scores)
    means = _weighted.total(weights, problem.z)
    density = regulariser.density(scores) / _weighted.total(
        problem.weights, regulariser.density(scores)
    )
    roughness = _weighted.total(problem.weights, regulariser(density))

    def loss_over_lam(means: Vector) -> Scalar:
        return divide(problem.loss(means), jnp.where(jnp.isfinite(lam), lam, 0))

    # The duality gap is the sum of two Fenchel-Young gaps: the regulariser's, and the misfit's.
    multipliers = optimum.multipliers + optimum.idle
    preferred = misfit_of(problem).preferred_means(multipliers, lam, choice.solution.proximal)
    gap = roughness + _weighted.total(
        problem.weights, regulariser.conjugate(scores) - density * scores
    )
    gap += loss_over_lam(means) - loss_over_lam(preferred) + matmul(multipliers, means - preferred)

    target, predicted = terms.target, _weighted.total(weights, nodes.u)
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
        least_chi2=problem.chi2(choice.best),
        objective=roughness + loss_over_lam(means),
        gap=jax.lax.stop_gradient(jnp.abs(gap)),
        status=verdict.status,
        steps=choice.solution.steps,
    )
