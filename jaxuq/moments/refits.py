"""Fit the same columns to many targets, whitening them only once."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxuq._compiled import jit
from jaxuq.moments.audit import audit
from jaxuq.moments.choose import given_lam
from jaxuq.moments.dual import Params
from jaxuq.moments.implicit import Found, as_found
from jaxuq.moments.kernel import Outcome, Score, is_accurate, narrowed, outcome_of, warm_params
from jaxuq.moments.nodes import Nodes
from jaxuq.moments.optimisers import Settings
from jaxuq.moments.precision import cast
from jaxuq.moments.problem import Problem, Scalar, Terms
from jaxuq.moments.solve import Solver


class Shared(NamedTuple):
    """A problem, and where its solves start."""

    nodes: Nodes
    solver: Solver
    lam: Scalar
    params: Params


@partial(jit, static_argnames=("settings", "widen"))
def share(
    nodes: Nodes, terms: Terms, lam: Scalar, start: Score, settings: Settings, widen: bool
) -> Shared:
    if widen:
        nodes, terms, start = cast((nodes, terms, start), jnp.float64)
    lam = lam.astype(nodes.u.dtype)
    solver = Solver(Problem.build(terms, nodes, exact=lam == 0), settings)
    cold = jnp.zeros(solver.columns.shape[1] + 1, lam.dtype)
    return Shared(nodes, solver, lam, warm_params(solver, start, cold))


@partial(jit, static_argnames="widen")
def refit(
    shared: Shared, y: Float[Array, " m"], likely: Int[Array, " few"] | None, widen: bool
) -> tuple[Outcome, Bool[Array, ""], Float[Array, " n"]]:
    """As `fit_kernel` for the target `y`, and also each node's score over the highest.

    The solve begins on the `likely` nodes alone, if there are any, and ends on them all.
    """
    nodes, solver, lam, params = shared
    problem = solver.problem.with_target(y)
    solver = eqx.tree_at(lambda solver: solver.problem, solver, problem)
    start = solver.cold_start(lam)._replace(params=params)
    if likely is not None:

        def rows(solver: Solver) -> list[Any]:
            return [solver.columns, solver.problem.z, solver.problem.weights]

        few = eqx.tree_at(rows, solver, [part[likely] for part in rows(solver)])
        rough = few(lam, start._replace(scores=start.scores[likely]))
        start = rough._replace(scores=start.scores)
    found = Found(given_lam(solver, lam, solver(lam, start)), solver.basis)
    verdict, scores = audit(problem, found), found.choice.solution.scores
    outcome = outcome_of(nodes, problem, as_found(problem, found), found.choice, verdict)
    accurate = is_accurate(outcome, found.choice)
    if widen:
        outcome = narrowed(outcome, nodes, problem.terms, jnp.float32)
    return outcome, accurate, jnp.where(problem.weights > 0, scores / scores.max(), -jnp.inf)
