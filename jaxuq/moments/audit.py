"""Check a solution against the columns themselves, which the whitened solver never sees."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxuq import _weighted
from jaxuq.moments import sums
from jaxuq.moments.implicit import Found, as_found
from jaxuq.moments.misfit import misfit_of
from jaxuq.moments.problem import Problem, Vector
from jaxuq.moments.status import Status

# The largest duality gap of a converged fit, as a share of its objective.
_MOST_GAP = 0.05


class Verdict(NamedTuple):
    status: Int[Array, ""]
    violation: Vector
    """How far each column that must be met exactly is missed, where that is more than rounding."""


def audit(problem: Problem, found: Found) -> Verdict:
    lam, solution = found.choice.lam, found.choice.solution
    weights, eps = problem.node_weights(solution.scores), jnp.finfo(problem.z.dtype).eps
    means, hard = _weighted.total(weights, problem.z), problem.hard_columns(lam)

    # At the optimum the density's means are those that the multipliers prefer. For the quadratic
    # loss, the squared distance between the two is 2 λ times the duality gap.
    optimum = as_found(problem, found)
    multipliers = optimum.multipliers + optimum.idle
    preferred = misfit_of(problem).preferred_means(multipliers, lam, solution.proximal)
    astray = jnp.where(hard, 0, means + solution.softness * multipliers - preferred)
    residuals = jnp.where(hard, 0, means + problem.offset / problem.scale)
    ridge = problem.scaled_lam(lam) + solution.softness
    wide_gap = jnp.sum(astray**2) > _MOST_GAP * (jnp.sum(residuals**2) + ridge)

    def against_rounding() -> tuple[Array, Vector]:
        variance = sums.mean(weights, problem.z, lambda rows: (rows - means) ** 2)
        rounding = problem.noise + 3 * jnp.sqrt(eps * variance)
        miss = means - problem.nearest_exact(means)
        missed = jnp.abs(miss) > rounding + 30 * problem.noise + 10 * eps**0.7 * problem.spread
        imprecise = wide_gap & jnp.any(jnp.abs(astray) > rounding)
        return imprecise, jnp.where(hard & missed, miss * problem.scale, 0)

    imprecise, violation = jax.lax.cond(
        hard.any() | wide_gap, against_rounding, lambda: (jnp.bool_(False), jnp.zeros_like(means))
    )
    status = jnp.select(
        [solution.status != Status.CONVERGED, violation.any(), imprecise],
        [solution.status, Status.INFEASIBLE.value, Status.IMPRECISE.value],
    )
    return Verdict(status.astype(jnp.int32), violation)
