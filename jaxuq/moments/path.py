"""Fits along a path of λ, with cross-validation over the measured averages."""

from functools import partial
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxuq import _weighted
from jaxuq._checks import as_count, as_vector, require
from jaxuq._compiled import jit
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.moments.arguments import as_settings, as_terms
from jaxuq.moments.choose import lam_near_prior
from jaxuq.moments.constraints import Constraint
from jaxuq.moments.losses import Loss
from jaxuq.moments.nodes import Nodes, as_nodes
from jaxuq.moments.optimisers import Settings
from jaxuq.moments.precision import call_kernel, can_widen, cast
from jaxuq.moments.problem import Problem, Scalar, Terms
from jaxuq.moments.solve import Solution, Solver
from jaxuq.moments.status import Status

_FOLDS = 5
_DECADES = 9
_POINTS_PER_DECADE = 3


class LamPath(NamedTuple):
    """Fits at each `lam`, largest first. `cv` is the χ² of averages left out of the fit."""

    lam: Float[Array, " path"]
    chi2: Float[Array, " path"]
    ess: Float[Array, " path"]
    cv: Float[Array, " path"]
    converged: Bool[Array, " path"]


def lam_path(
    ensemble: Ensemble,
    y: Any,
    *,
    sigma: Any = None,
    lams: Any = None,
    folds: int = _FOLDS,
    A: Any = None,
    loss: Loss | None = None,
    constraint: Constraint | None = None,
    regulariser: Literal["l2", "entropy"] = "l2",
) -> LamPath:
    """Fit at each of `lams`, starting each solve from the last. See `fit_moments` for the rest.

    The default path falls nine decades from a λ that leaves the prior almost as it is. Average j
    is left out in fold j mod `folds`.
    """
    terms = as_terms(ensemble, y, sigma, A, loss, constraint, regulariser)
    if lams is not None:
        lams = as_vector(lams, "lams")
        lams = require(lams > 0, "`lams` must be positive.", lams)
    folds = min(as_count(folds, "folds", minimum=2), terms.m)
    settings = as_settings(None, None, terms.count_columns(ensemble.u))
    return _path(as_nodes(ensemble), terms, lams, folds, settings.for_certain)


def cross_validate(nodes: Nodes, terms: Terms, settings: Settings) -> Scalar:
    """The largest λ of the default path that predicts within 1% of the best."""
    if terms.m < 2:
        raise ValueError('`lam="cv"` leaves averages out, so `y` needs at least two.')
    path = _path(nodes, terms, None, _FOLDS, settings)
    errors = jnp.where(path.converged, path.cv, jnp.inf)
    return path.lam[jnp.argmax(errors <= 1.01 * errors.min())]


def _path(
    nodes: Nodes, terms: Terms, lams: Array | None, folds: int, settings: Settings
) -> LamPath:
    # A path runs down to a λ that float32 cannot resolve, so it is not tried.
    widen = can_widen(nodes.u, nodes, terms, lams)
    return call_kernel(_path_kernel, nodes, terms, lams, folds, settings, widen=widen)


@partial(jit, static_argnames=("folds", "settings", "widen"))
def _path_kernel(
    nodes: Nodes, terms: Terms, lams: Array | None, folds: int, settings: Settings, widen: bool
) -> LamPath:
    dtype = nodes.u.dtype
    nodes, terms, lams = jax.lax.stop_gradient((nodes, terms, lams))
    if widen:
        nodes, terms = cast((nodes, terms), jnp.float64)
    full = Problem.build(terms, nodes, exact=jnp.bool_(False))
    if lams is None:
        lams = lam_near_prior(full) * jnp.logspace(0, -_DECADES, _POINTS_PER_DECADE * _DECADES + 1)
    lams, columns = -jnp.sort(-lams).astype(full.z.dtype), jnp.arange(full.offset.size)

    def without(fold: Array) -> tuple[Array, ...]:
        left_out = (columns % folds == fold) & (columns < terms.m)
        kept = [jnp.where(left_out, 0, part) for part in (full.z, full.offset, full.spread)]
        problem = eqx.tree_at(lambda p: [p.z, p.offset, p.spread], full, kept)
        solver = Solver(problem, settings)

        def solve(last: Solution, lam: Scalar) -> tuple[Solution, tuple[Array, ...]]:
            solution = solver(lam, last)
            weights = problem.node_weights(solution.scores)
            solved = solution.status == Status.CONVERGED
            residuals = (full.offset + full.scale * _weighted.total(weights, full.z))[: terms.m]
            missed = 2 * terms.loss(residuals).sum(where=left_out[: terms.m])
            return solution, (full.chi2(weights), _weighted.ess(weights), missed, solved)

        return jax.lax.scan(solve, solver.cold_start(lams[0]), lams)[1]

    # Fold -1 leaves nothing out.
    chi2, ess, missed, solved = jax.lax.map(without, jnp.arange(-1, min(folds, terms.m)))
    return cast(LamPath(lams, chi2[0], ess[0], missed.sum(0), solved.all(0)), dtype)
