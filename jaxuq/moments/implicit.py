"""Differentiate a fit at its optimum, by the implicit function theorem."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxuq._jax import matmul
from jaxuq.moments.choose import Choice, Rule
from jaxuq.moments.dual import Scores, scaled_lam
from jaxuq.moments.problem import Problem, Scalar, Vector
from jaxuq.moments.whitening import Basis


class Inputs(NamedTuple):
    """What the optimum depends on. `lam` is a number, or the rule that chose it."""

    problem: Problem
    lam: Scalar | Rule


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

    return jax.jvp(optimum, (inputs,), (tangents[0],))


def as_found(problem: Problem, found: Found) -> Optimum:
    (lam, solution, *_), basis = found.choice, found.basis
    ridge = jnp.where(lam > 0, scaled_lam(problem, lam) + solution.softness, jnp.inf)
    idle = -basis.null_part(problem.offset / problem.scale) / ridge
    multipliers = matmul(basis.live, solution.params[1:])
    return Optimum(lam, solution.params[0], multipliers, idle, solution.scores)


def _shifted(shift: Array, inputs: Inputs, found: Found) -> Optimum:
    """The point at `shift` in (log λ, η, variables) from the one found."""
    problem, frozen = inputs.problem, jax.lax.stop_gradient(inputs.problem)
    lam, eta, multipliers, idle, scores = as_found(frozen, found)
    moved, moved_idle = matmul(found.basis.live, shift[2:]), matmul(found.basis.null, shift[2:])
    scores += shift[1] + matmul(problem.z, moved)
    scores += matmul(problem.z - frozen.z, multipliers + idle + moved_idle)
    if isinstance(inputs.lam, Rule):
        lam = jnp.where(found.choice.binding, jnp.minimum(lam, _huge(lam)) * jnp.exp(shift[0]), lam)
    else:
        lam = inputs.lam
    return Optimum(lam, eta + shift[1], multipliers + moved, idle + moved_idle, scores)


def _huge(like: Array) -> float:
    return float(jnp.finfo(like.dtype).max) ** 0.9


def _conditions(shift: Array, inputs: Inputs, found: Found) -> Array:
    """Zero at the optimum: the rule for λ holds, the mass is one, and the prox is at rest."""
    problem, basis, choice = inputs.problem, found.basis, found.choice
    point = _shifted(shift, inputs, found)
    mass = problem.weights * problem.terms.regulariser.density(point.scores)
    multipliers = point.multipliers + point.idle
    means = matmul(mass, problem.z) + choice.solution.softness * multipliers
    if problem.terms.smooth:
        misses = means + problem.offset / problem.scale
        misses += scaled_lam(problem, point.lam) * multipliers
    else:
        step = choice.solution.anchor.step
        misses = means - problem.prox(means - step * multipliers, step, point.lam)
    # In an exact fit the idle multipliers are arbitrary, so they stay at zero.
    free = basis.is_live | (choice.lam > 0)
    misses = jnp.where(free, matmul(misses, basis.live + basis.null), shift[2:])
    for_lam = shift[0]
    if isinstance(inputs.lam, Rule):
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
    jacobian = jax.jacfwd(_conditions)(shift, inputs, found)
    _, push = jax.jvp(lambda inputs: _conditions(shift, inputs, found), (inputs,), (tangents[0],))
    size = jax.lax.stop_gradient(jnp.abs(jacobian))
    # Scale to a unit diagonal, then damp at the level of rounding in case constraints repeat.
    scale = jax.lax.rsqrt(jnp.where(jnp.diag(size) > 0, jnp.diag(size), 1)).at[0].set(1)
    damping = 8 * jnp.finfo(shift.dtype).eps * jnp.eye(shift.size, dtype=shift.dtype)
    balanced = jacobian * scale * scale[:, None] + damping
    return shift, -scale * jnp.linalg.solve(balanced, scale * push)
