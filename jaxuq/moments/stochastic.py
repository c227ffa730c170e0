"""Stochastic approximation: descend the dual on fresh batches of the prior."""

from functools import partial
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxuq._checks import as_count, as_key, as_scalar, require, require_eager, require_fits
from jaxuq._jax import divide, matmul
from jaxuq.ensemble.push_forward import push_forward
from jaxuq.models.base import ModelLike
from jaxuq.moments.arguments import as_nodes, as_settings, as_terms
from jaxuq.moments.audit import audit
from jaxuq.moments.choose import Choice
from jaxuq.moments.dual import Dual, Params
from jaxuq.moments.fit import checked
from jaxuq.moments.implicit import Found, Inputs, differentiable
from jaxuq.moments.kernel import Nodes, Outcome, outcome_of
from jaxuq.moments.problem import Problem, Scalar, Terms
from jaxuq.moments.result import MomentFit
from jaxuq.moments.solve import Solution, Solver, Status
from jaxuq.moments.whitening import whiten
from jaxuq.priors.base import Prior, as_prior

_DEFAULT = optax.sgd(lambda step: 0.5 / jnp.sqrt(1 + step / 10))


class _Frame(NamedTuple):
    """The pilot's solution, and coordinates about it in which its dual is round."""

    dual: Dual
    solution: Solution
    factor: Float[Array, "k k"]
    reach: Scalar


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
    pilot = push_forward(model, prior, n, key=pilot_key)
    terms = as_terms(pilot, y, sigma, A, None, None, regulariser)
    frame, outcome = _begin(as_nodes(pilot), terms, lam)
    if outcome.status == Status.CONVERGED:
        origin = jnp.zeros_like(frame.solution.params)
        state = _State(origin, solver.init(origin), jnp.stack(3 * [origin]))
        for step in range(steps):
            # One small batch may lose more than the pilot, which has vouched for the model.
            x = prior.nodes(jax.random.fold_in(key, step), batch)
            fresh = push_forward(pilot.model, x, max_dropped=1, progress=False)  # pyright: ignore
            state = _step(state, frame, as_nodes(fresh), step >= steps // 5, solver)
        outcome = _finish(as_nodes(pilot), frame, state.sums, steps - steps // 5)
        outcome = outcome._replace(steps=jnp.int32(steps))
    fit = MomentFit(pilot, terms, None, outcome)
    return checked(fit) if throw else fit


@jax.jit
def _begin(nodes: Nodes, terms: Terms, lam: Scalar) -> tuple[_Frame, Outcome]:
    lam = lam.astype(nodes.u.dtype)
    problem = Problem.build(terms, *nodes[:4], exact=lam == 0, model_error=nodes.model_error)
    solver = Solver(problem, whiten(problem), as_settings(None, None))
    solution = solver(lam, solver.cold_start(lam))
    dual = Dual(problem, solver.basis, solver.columns, lam, solution.softness, solution.anchor)
    factor = dual.metric(solution.params, solution.scores).factor
    frame = _Frame(dual, solution, factor, terms.regulariser.size(problem.weights, solution.scores))
    return frame, _outcome(nodes, dual, solution)


@partial(jax.jit, static_argnames="solver")
def _step(
    state: _State,
    frame: _Frame,
    nodes: Nodes,
    averaging: bool,
    solver: optax.GradientTransformation,
) -> _State:
    problem = frame.dual.problem
    z = problem.terms.standardise(problem.terms.columns(nodes.x, nodes.u) - problem.centre)
    columns = matmul(jnp.where(nodes.ok[:, None], z / problem.scale, 0), frame.dual.basis.live)
    dual = eqx.tree_at(
        lambda d: (d.columns, d.problem.weights), frame.dual, (columns, nodes.weights)
    )
    gradient = jax.grad(lambda at: dual(frame.solution.params + matmul(frame.factor, at)))(
        state.position
    )
    move: Any
    move, optimiser = solver.update(gradient, state.optimiser, state.position)
    # No step may change the density by more than its own size.
    move *= jnp.minimum(1, divide(frame.reach, jnp.linalg.norm(move)))
    sums = state.sums + averaging * jnp.stack([state.position, gradient, gradient**2])
    return _State(state.position + move, optimiser, sums)


@jax.jit
def _finish(nodes: Nodes, frame: _Frame, sums: Float[Array, "3 k"], count: int) -> Outcome:
    position, gradient, square = sums / count
    params = frame.solution.params + matmul(frame.factor, position)
    # At the optimum the mean gradient is no larger than its own noise.
    settled = jnp.sum(gradient**2) <= 9 * square.sum() / count + jnp.finfo(params.dtype).eps
    solution = frame.solution._replace(params=params, scores=frame.dual.scores(params))
    status = jnp.where(settled, Status.CONVERGED.value, Status.MAX_STEPS.value).astype(jnp.int32)
    return _outcome(nodes, frame.dual, solution)._replace(status=status)


def _outcome(nodes: Nodes, dual: Dual, solution: Solution) -> Outcome:
    problem = dual.problem
    choice = Choice(dual.lam, solution, problem.node_weights(solution.scores), jnp.bool_(False))
    found = Found(choice, dual.basis)
    optimum = differentiable(Inputs(problem, dual.lam), found)
    return outcome_of(nodes, problem, optimum, choice, audit(problem, found))
