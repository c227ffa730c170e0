"""Check a solution against the columns themselves, which the whitened solver never sees."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxuq._jax import matmul
from jaxuq.moments import sums
from jaxuq.moments.dual import scaled_lam
from jaxuq.moments.implicit import Found, as_found
from jaxuq.moments.problem import Problem, Vector
from jaxuq.moments.solve import Status

_MOST_GAP = 0.05


class Verdict(NamedTuple):
    status: Int[Array, ""]
    violation: Vector
    """How far each column that must be met exactly is missed, where that is more than rounding."""


def audit(problem: Problem, found: Found) -> Verdict:
    lam, solution = found.choice.lam, found.choice.solution
    weights, eps = problem.node_weights(solution.scores), jnp.finfo(problem.z.dtype).eps
    means, hard = matmul(weights, problem.z), problem.hard_columns(lam)

    # At the optimum the means are where the multipliers put them. Their distance is the gap.
    optimum, ridge = as_found(problem, found), scaled_lam(problem, lam) + solution.softness
    multipliers, residuals = (
        optimum.multipliers + optimum.idle,
        means + problem.offset / problem.scale,
    )
    if problem.terms.smooth:
        astray = residuals + ridge * multipliers
    else:
        astray = means + solution.softness * multipliers - solution.anchor.means
    astray, residuals = jnp.where(hard, 0, astray), jnp.where(hard, 0, residuals)
    wide_gap = jnp.sum(astray**2) > _MOST_GAP * (jnp.sum(residuals**2) + ridge)

    def measure() -> tuple[Array, Vector]:
        variance = sums.mean(weights, problem.z, lambda rows: (rows - means) ** 2)
        rounding = problem.noise + 3 * jnp.sqrt(eps * variance)
        miss = means - problem.nearest_exact(means)
        missed = jnp.abs(miss) > rounding + 30 * problem.noise + 10 * eps**0.7 * problem.spread
        imprecise = wide_gap & jnp.any(jnp.abs(astray) > rounding)
        return imprecise, jnp.where(hard & missed, miss * problem.scale, 0)

    imprecise, violation = jax.lax.cond(
        hard.any() | wide_gap, measure, lambda: (jnp.bool_(False), jnp.zeros_like(means))
    )
    status = jnp.select(
        [solution.status != Status.CONVERGED, violation.any(), imprecise],
        [solution.status, Status.INFEASIBLE.value, Status.IMPRECISE.value],
    )
    return Verdict(status.astype(jnp.int32), violation)
