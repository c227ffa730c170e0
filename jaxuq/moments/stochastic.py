"""Stochastic approximation: descend the dual on fresh batches of the prior."""

from functools import partial
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxuq._checks import as_count, as_key, as_scalar, require, require_eager, require_fits
from jaxuq._compiled import jit
from jaxuq._jax import divide, matmul
from jaxuq.ensemble.push_forward import push_forward, solve_nodes
from jaxuq.models.base import ModelLike
from jaxuq.moments.arguments import as_settings, as_terms, require_dense
from jaxuq.moments.audit import audit
from jaxuq.moments.choose import given_lam
from jaxuq.moments.dual import Params
from jaxuq.moments.fit import checked
from jaxuq.moments.implicit import Found, as_found
from jaxuq.moments.kernel import Outcome, narrowed, outcome_of
from jaxuq.moments.nodes import Nodes, as_nodes, without_padding
from jaxuq.moments.precision import call_kernel, can_widen, cast
from jaxuq.moments.problem import Problem, Scalar, Terms
from jaxuq.moments.result import MomentFit
from jaxuq.moments.solve import Solution, Solver
from jaxuq.moments.status import Status
from jaxuq.priors.base import Prior, as_prior

_DEFAULT = optax.sgd(lambda step: 0.5 / jnp.sqrt(1 + step / 10))


class _Frame(NamedTuple):
    """The pilot's solution, and coordinates about it in which its Hessian is the identity."""

    solver: Solver
    lam: Scalar
    solution: Solution
    factor: Float[Array, "k k"]
    reach: Scalar
    """The norm of the pilot's density, which bounds each step."""


class _State(NamedTuple):
    position: Params
    optimiser: Any
    sums: Float[Array, "3 k"]
    """Over the averaged steps: of the positions, the gradients and their squares."""


def fit_stochastic(
    model: ModelLike,
    prior: Prior,
    y: Any,
    *,
    lam: Any,
    key: PRNGKeyArray,
    sigma: Any = None,
    batch: int = 1024,
    steps: int = 200,
    n: int = 16_384,
    solver: optax.GradientTransformation | None = None,
    throw: bool = True,
    A: Any = None,
    regulariser: Literal["l2", "entropy"] = "l2",
) -> MomentFit:
    """Solve `fit_moments`'s problem by averaged SGD, with a fresh `batch` of nodes at each step.

    Memory does not grow with `steps`. A pilot of `n` nodes gives the start and the preconditioner,
    and holds the result's statistics. The result's `pdf`, `sample` and `dual` have the accuracy of
    all the batches. `solver` is any Optax optimiser; it sees a dual of curvature near one. The
    loss is quadratic. Eager only.
    """
    require_eager("fit_stochastic", model, prior, y, lam, key, sigma, A)
    lam = as_scalar(lam, "lam")
    require(lam >= 0, "`lam` must not be negative.", None)
    batch, steps = as_count(batch, "batch"), as_count(steps, "steps", minimum=10)
    require_fits((batch, as_prior(prior, "prior").dim), "batch")
    solver = _DEFAULT if solver is None else solver
    if not isinstance(solver, optax.GradientTransformation):
        raise TypeError(f"`solver` must be an Optax optimiser, but is {solver!r}.")
    pilot_key, key = jax.random.split(as_key(key))
    pilot = solve_nodes(model, prior.nodes(pilot_key, n), prior)
    terms = as_terms(pilot, y, sigma, A, None, None, regulariser)
    require_dense(terms.m, "`fit_stochastic`", "`fit_moments` has none.")
    nodes = as_nodes(pilot)
    # The batches' sums cost little beside the model, so they are always taken in float64.
    call = partial(call_kernel, widen=can_widen(nodes.u))
    frame, state, outcome = call(_begin, nodes, terms, lam, solver)
    if int(outcome.status) == Status.CONVERGED:
        burn_in = steps // 5
        for step in range(steps):
            # One small batch may lose more than the pilot, which has vouched for the model.
            x = prior.nodes(jax.random.fold_in(key, step), batch)
            fresh = push_forward(pilot.model, x, max_dropped=1, progress=False)  # pyright: ignore
            state = call(_step, state, frame, as_nodes(fresh), step >= burn_in, solver)
        outcome = call(_finish, nodes, frame, state.sums, steps - burn_in)
        outcome = outcome._replace(steps=jnp.int32(steps))
    outcome = outcome._replace(weights=without_padding(outcome.weights, len(pilot.u)))
    fit = MomentFit(pilot, terms, None, outcome, frame.solver.settings)
    return checked(fit) if throw else fit


@partial(jit, static_argnames=("optimiser", "widen"))
def _begin(
    nodes: Nodes, terms: Terms, lam: Scalar, optimiser: optax.GradientTransformation, widen: bool
) -> tuple[_Frame, _State, Outcome]:
    dtype = jnp.float64 if widen else nodes.u.dtype
    terms, lam = cast((terms, lam), dtype)
    problem = Problem.build(terms, cast(nodes, dtype), exact=lam == 0)
    solver = Solver(problem, as_settings(None, None))
    solution = solver(lam, solver.cold_start(lam))
    dual = solver.dual(lam, solution.softness, solution.proximal)
    factor = dual.metric(solution.params, solution.scores).factor
    reach = terms.regulariser.size(problem.weights, solution.scores)
    frame, origin = _Frame(solver, lam, solution, factor, reach), jnp.zeros_like(solution.params)
    state = _State(origin, optimiser.init(origin), jnp.stack(3 * [origin]))
    return frame, state, _outcome(nodes, frame, solution, widen)


@partial(jit, static_argnames=("optimiser", "widen"))
def _step(
    state: _State,
    frame: _Frame,
    nodes: Nodes,
    averaging: bool,
    optimiser: optax.GradientTransformation,
    widen: bool,
) -> _State:
    nodes = cast(nodes, jnp.float64) if widen else nodes
    problem, solution = frame.solver.problem, frame.solution
    z = problem.terms.standardise(problem.terms.columns(nodes.x, nodes.u) - problem.centre)
    columns = frame.solver.basis.transform(jnp.where(nodes.ok[:, None], z / problem.scale, 0))
    dual = frame.solver.dual(frame.lam, solution.softness, solution.proximal)
    dual = eqx.tree_at(lambda d: (d.columns, d.problem.weights), dual, (columns, nodes.weights))
    _, gradient, _ = dual.evaluate(solution.params + matmul(frame.factor, state.position))
    gradient = matmul(gradient, frame.factor)
    move: Any
    move, inner = optimiser.update(gradient, state.optimiser, state.position)
    move *= jnp.minimum(1, divide(frame.reach, jnp.linalg.norm(move)))
    sums = state.sums + averaging * jnp.stack([state.position, gradient, gradient**2])
    return _State(state.position + move, inner, sums)


@partial(jit, static_argnames="widen")
def _finish(
    nodes: Nodes, frame: _Frame, sums: Float[Array, "3 k"], count: int, widen: bool
) -> Outcome:
    position, gradient, square = sums / count
    params = frame.solution.params + matmul(frame.factor, position)
    # At the optimum the mean gradient is within three standard errors of zero.
    settled = jnp.sum(gradient**2) <= 9 * square.sum() / count + jnp.finfo(nodes.u.dtype).eps
    scores = params[0] + matmul(frame.solver.columns, params[1:])
    solution = frame.solution._replace(params=params, scores=scores)
    status = jnp.where(settled, Status.CONVERGED.value, Status.MAX_STEPS.value).astype(jnp.int32)
    return _outcome(nodes, frame, solution, widen)._replace(status=status)


def _outcome(nodes: Nodes, frame: _Frame, solution: Solution, widen: bool) -> Outcome:
    problem, dtype = frame.solver.problem, nodes.u.dtype
    nodes = cast(nodes, problem.z.dtype)
    found = Found(given_lam(frame.solver, frame.lam, solution), frame.solver.basis)
    outcome = outcome_of(
        nodes, problem, as_found(problem, found), found.choice, audit(problem, found)
    )
    return narrowed(outcome, nodes, problem.terms, dtype) if widen else outcome
