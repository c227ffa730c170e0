"""Differentiate a fit at its optimum, by the implicit function theorem.

The unknown is a *shift* s of (log λ, η, variables) from the point that the solver found. The
optimality conditions F(s, inputs) = 0 hold at s = 0, so ds = -(∂F/∂s)⁻¹ (∂F/∂inputs) d inputs.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.sparse.linalg import gmres
from jaxtyping import Array, Float

from jaxuq import _weighted
from jaxuq._jax import divide, matmul
from jaxuq.moments.choose import Choice, LamRule
from jaxuq.moments.dual import Dual, Scores
from jaxuq.moments.low_rank import low_rank_metric
from jaxuq.moments.misfit import Proximal, misfit_of
from jaxuq.moments.problem import Problem, Scalar, Vector
from jaxuq.moments.solve import split_multipliers
from jaxuq.moments.whitening import Basis

_RESTART, _MOST_RESIDUAL = 100, 1e-2


class Inputs(NamedTuple):
    """What the optimum depends on. `lam` is a number, or the rule that chose it."""

    problem: Problem
    lam: Scalar | LamRule


class Found(NamedTuple):
    """What the solver found, which carries no derivative."""

    choice: Choice
    basis: Basis


class Optimum(NamedTuple):
    """The scores are η + z @ (multipliers + idle), and z @ idle is zero."""

    lam: Scalar
    eta: Scalar
    multipliers: Vector
    idle: Vector
    scores: Scores


def scores_of(z: Float[Array, "n k"], multipliers: Vector, idle: Vector) -> Scores:
    """`idle` can be huge. It adds only rounding to the value, but it does affect derivatives."""
    idle_part = matmul(z, idle)
    return matmul(z, multipliers) + (idle_part - jax.lax.stop_gradient(idle_part))


@jax.custom_jvp
def differentiable(inputs: Inputs, found: Found) -> Optimum:
    """The optimum that was found, with its derivatives of every order attached."""
    return as_found(jax.lax.stop_gradient(inputs.problem), found)


@differentiable.defjvp
def _optimum_jvp(primals: tuple[Inputs, Found], tangents: tuple[Inputs, Found]) -> tuple[Any, Any]:
    inputs, found = primals

    def optimum(inputs: Inputs) -> Optimum:
        return _shifted(_solve_for_shift(inputs, found), inputs, found)

    # The values come from the function itself. `vmap` fixes which of its outputs are batched, and
    # along which axis, before an outer `grad` runs this rule, and the two must agree.
    return differentiable(inputs, found), jax.jvp(optimum, (inputs,), (tangents[0],))[1]


def as_found(problem: Problem, found: Found) -> Optimum:
    lam, solution = found.choice.lam, found.choice.solution
    multipliers, idle = split_multipliers(problem, found.basis, lam, solution)
    return Optimum(lam, solution.params[0], multipliers, idle, solution.scores)


def _shifted(shift: Array, inputs: Inputs, found: Found) -> Optimum:
    """The point at `shift` in (log λ, η, variables) from the one found."""
    problem, frozen = inputs.problem, jax.lax.stop_gradient(inputs.problem)
    lam, eta, multipliers, idle, scores = as_found(frozen, found)
    moved, moved_idle = found.basis.multipliers(shift[2:]), found.basis.idle(shift[2:])
    scores += shift[1] + _weighted.combine(problem.z, moved)
    scores += matmul(problem.z - frozen.z, multipliers + idle + moved_idle)
    if isinstance(inputs.lam, LamRule):
        lam = jnp.where(found.choice.binding, jnp.minimum(lam, _huge(lam)) * jnp.exp(shift[0]), lam)
    else:
        lam = inputs.lam
    return Optimum(lam, eta + shift[1], multipliers + moved, idle + moved_idle, scores)


def _huge(like: Array) -> float:
    return float(jnp.finfo(like.dtype).max) ** 0.9


def _conditions(shift: Array, inputs: Inputs, found: Found) -> Array:
    """Zero at the optimum: the rule for λ holds, the mass is one, and ξ is -∇G(means)."""
    problem, basis, choice = inputs.problem, found.basis, found.choice
    point = _shifted(shift, inputs, found)
    mass = problem.weights * problem.terms.regulariser.density(point.scores)
    multipliers = point.multipliers + point.idle
    means = _weighted.total(mass, problem.z) + choice.solution.softness * multipliers
    proximal = Proximal(means, choice.solution.proximal.step)
    misses = means - misfit_of(problem).preferred_means(multipliers, point.lam, proximal)
    # In an exact fit the idle multipliers are arbitrary, so they stay at zero.
    free = basis.is_live | (choice.lam > 0)
    misses = jnp.where(free, basis.transform(misses) + basis.transform_idle(misses), shift[2:])
    for_lam = shift[0]
    if isinstance(inputs.lam, LamRule):
        excess = inputs.lam.excess(problem, mass / mass.sum(), choice.best)
        for_lam = jnp.where(choice.binding, excess, for_lam)
    return jnp.concatenate([jnp.stack([for_lam, mass.sum() - 1]), misses])


@jax.custom_jvp
def _solve_for_shift(inputs: Inputs, found: Found) -> Array:
    # Under `vmap` this zero must be batched, as its tangent is, so it is made from the solution.
    solution = found.choice.solution
    return jnp.full(solution.params.size + 1, jnp.minimum(solution.steps, 0), solution.params.dtype)


@_solve_for_shift.defjvp
def _shift_jvp(
    primals: tuple[Inputs, Found], tangents: tuple[Inputs, Found]
) -> tuple[Array, Array]:
    inputs, found = primals
    shift = _solve_for_shift(inputs, found)
    _, push = jax.jvp(lambda inputs: _conditions(shift, inputs, found), (inputs,), (tangents[0],))
    if found.basis.rank is not None:
        return shift, -_solve_by_iteration(shift, inputs, found, push)
    jacobian = jax.jacfwd(_conditions)(shift, inputs, found)
    size = jax.lax.stop_gradient(jnp.abs(jacobian))
    # Scale to a unit diagonal, then damp at the level of rounding in case constraints repeat.
    scale = jax.lax.rsqrt(jnp.where(jnp.diag(size) > 0, jnp.diag(size), 1)).at[0].set(1)
    damping = 8 * jnp.finfo(shift.dtype).eps * jnp.eye(shift.size, dtype=shift.dtype)
    balanced = jacobian * scale * scale[:, None] + damping
    return shift, -scale * jnp.linalg.solve(balanced, scale * push)


def _solve_by_iteration(shift: Array, inputs: Inputs, found: Found, push: Array) -> Array:
    """(∂F/∂s)⁻¹ push from products alone. But for λ's row and column, ∂F/∂s is the dual's Hessian.

    With a proximal misfit that is only roughly so, which is enough for a preconditioner.
    """
    problem, solution = jax.lax.stop_gradient(inputs.problem), found.choice.solution
    columns = found.basis.transform(problem.z)
    dual = Dual(
        problem, found.basis, columns, found.choice.lam, solution.softness, solution.proximal
    )
    assert found.basis.rank is not None
    metric = low_rank_metric(dual, solution.params, solution.scores, found.basis.rank)
    _, product = jax.linearize(lambda shift: _conditions(shift, inputs, found), shift)

    def solve(product: Callable[[Array], Array], right: Array) -> Array:
        def to_local(vector: Array) -> Array:
            return jnp.append(vector[0], metric.to_local(vector[1:]))

        def from_local(vector: Array) -> Array:
            return jnp.append(vector[0], metric.from_local(vector[1:]))

        return from_local(_gmres(lambda v: to_local(product(from_local(v))), to_local(right)))

    return jax.lax.custom_linear_solve(product, push, solve, transpose_solve=solve)


def _gmres(product: Callable[[Array], Array], right: Array) -> Array:
    """Restart GMRES while that lowers the residual. The result is NaN if it ends far from zero."""
    tolerance, size = float(jnp.finfo(right.dtype).eps) ** 0.6, jnp.linalg.norm(right)
    unit = divide(right, size)

    def cycle(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        solution, residual, _ = state
        options: Any = {"restart": _RESTART, "maxiter": 1, "solve_method": "incremental"}
        solution, _ = gmres(product, unit, solution, tol=tolerance, **options)
        return solution, jnp.linalg.norm(product(solution) - unit), residual

    solution, residual, _ = jax.lax.while_loop(
        lambda state: (state[1] > 2 * tolerance) & (state[1] < 0.9 * state[2]),
        cycle,
        (jnp.zeros_like(unit), jnp.linalg.norm(unit), jnp.full_like(size, jnp.inf)),
    )
    return jnp.where(residual < _MOST_RESIDUAL, size * solution, jnp.nan)
