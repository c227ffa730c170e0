"""The smooth dual objective, with its curvature and a line search."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jaxuq._jax import matmul
from jaxuq.moments import sums
from jaxuq.moments.problem import Problem, Scalar, Vector
from jaxuq.moments.whitening import Basis

Params = Float[Array, " 1+k"]
Scores = Float[Array, " n"]


class Metric(NamedTuple):
    """A factor F of the inverse Hessian F Fᵀ, and what was learnt while making it."""

    factor: Float[Array, "1+k 1+k"]
    rounding: Scalar
    """The size of Fᵀ gradient that is only rounding."""
    curvature: Vector
    """The integral's second derivative along each centred column."""
    mass: Scalar
    """Its second derivative along η."""

    def decrement(self, gradient: Params) -> Scalar:
        """The root-mean-square change of the density that a Newton step would make."""
        return jnp.linalg.norm(matmul(gradient, self.factor))

    def descent(self, gradient: Params) -> Params:
        return -matmul(self.factor, matmul(gradient, self.factor))


class Anchor(NamedTuple):
    """The proximal term Σ (v - means)² / (2 step)."""

    means: Vector
    step: Vector


class Dual(eqx.Module):
    """Σ weights · φ*(η + columns @ variables) - η + penalty(variables), of params (η, variables).

    The penalty is G's conjugate plus a ridge of size `softness`, which keeps the minimum finite
    when the target is out of reach. Where G is not quadratic, a proximal term about `anchor` is
    added to it. That smooths the conjugate, and has no effect once the anchor is the solution.
    """

    problem: Problem
    basis: Basis
    columns: Float[Array, "n k"]
    lam: Scalar
    softness: Scalar
    anchor: Anchor

    def __call__(self, params: Params) -> Scalar:
        return self.value_and_scores(params)[0]

    def value_and_scores(self, params: Params) -> tuple[Scalar, Scores]:
        scores = self.scores(params)
        integral = jnp.sum(self.problem.weights * self.problem.terms.regulariser.conjugate(scores))
        return integral - params[0] + self.penalty(params[1:]), scores

    def scores(self, params: Params) -> Scores:
        return params[0] + matmul(self.columns, params[1:])

    def multipliers(self, params: Params) -> Vector:
        return matmul(self.basis.live, params[1:])

    @property
    def ridge(self) -> Scalar:
        if not self.problem.terms.smooth:
            return self.softness
        return self.softness + scaled_lam(self.problem, self.lam)

    def penalty(self, variables: Vector) -> Scalar:
        problem, value = self.problem, self._curved_part(matmul(self.basis.live, variables))
        if not problem.terms.smooth:
            return value
        return value + matmul(matmul(problem.offset / problem.scale, self.basis.live), variables)

    def _curved_part(self, multipliers: Vector) -> Scalar:
        ridge = self.ridge / 2 * jnp.sum(multipliers**2)
        return ridge if self.problem.terms.smooth else ridge + _envelope(multipliers, self)

    def preferred_means(self, multipliers: Vector) -> Vector:
        """The means at which the proximal G has slope -multipliers."""
        means, step = self.anchor
        return self.problem.prox(means - step * multipliers, step, self.lam)

    def metric(self, params: Params, scores: Scores) -> Metric:
        """Factor the Hessian, which sums over the active rows."""
        eps = jnp.finfo(params.dtype).eps
        curvature = self.problem.weights * self.problem.terms.regulariser.curvature(scores)
        mass = jnp.maximum(curvature.sum(), eps**2)
        # Centring eliminates η, and keeps the digits of a narrow density far from the prior's mean.
        mean = matmul(curvature, self.columns) / mass
        bend = jax.hessian(self._curved_part)(self.multipliers(params))

        def penalty_along(factor: Array) -> Array:
            return matmul(factor.T, matmul(bend, factor))

        def refactored() -> Array:
            hessian = sums.gram(curvature, self.columns, lambda rows: matmul(rows - mean, first))
            hessian += penalty_along(matmul(self.basis.live, first))
            return matmul(
                first, inverse_factor(hessian + 100 * eps * jnp.eye(mean.size, dtype=mean.dtype))
            )

        sparse = self.problem.terms.regulariser.sparse
        gram = sums.gram(curvature, self.columns, lambda rows: rows - mean, sparse=sparse)
        penalty = penalty_along(self.basis.live)
        first = inverse_factor(gram + penalty)
        # A Gram matrix has half the digits. Where that is too few, a second pass gets the rest.
        condition = jnp.sum(jnp.diag(gram + penalty)[:, None] * first**2)
        inner = jax.lax.cond(condition > 0.01 / eps, refactored, lambda: first)
        top = jnp.concatenate([jax.lax.rsqrt(mass)[None], -matmul(mean, inner)])
        factor = jnp.vstack([top, jnp.pad(inner, ((0, 0), (1, 0)))])

        size = jnp.abs(params[1:])
        typical = jnp.abs(mean) + jnp.sqrt(jnp.diag(gram) / mass)
        in_scores = jnp.sqrt(mass) * (1 + jnp.abs(params[0]) + matmul(typical, size))
        in_gradient = typical + matmul(jnp.abs(penalty), size)
        in_gradient += matmul(jnp.abs(penalty), self._lost_in_prox())
        rounding = in_scores + jnp.linalg.norm(in_gradient[:, None] * inner) + jax.lax.rsqrt(mass)
        return Metric(factor, 4 * eps * rounding, jnp.diag(gram), mass)

    def _lost_in_prox(self) -> Vector:
        problem = self.problem
        if problem.terms.smooth:
            return jnp.zeros_like(self.anchor.means)
        size = jnp.abs(self.anchor.means) + jnp.abs(problem.offset / problem.scale)
        return matmul(self.basis.inverse, size / self.anchor.step)

    def line_search(self, params: Params, scores: Scores, direction: Params) -> Scalar:
        """A step along `direction` close to the best one: Newton's method inside a bracket.

        It reads slopes only, since differences of the objective round away near the minimum.
        """
        regulariser, weights = self.problem.terms.regulariser, self.problem.weights
        change = self.scores(direction)
        penalty_slope = jax.grad(lambda t: self.penalty(params[1:] + t * direction[1:]))

        def slope_and_curvature(t: Scalar) -> tuple[Scalar, Scalar]:
            moved = scores + t * change
            slope, curvature = jax.jvp(penalty_slope, (t,), (jnp.ones_like(t),))
            slope += matmul(regulariser.density(moved), weights * change) - direction[0]
            return slope, curvature + matmul(regulariser.curvature(moved), weights * change**2)

        zero = jnp.zeros((), params.dtype)
        start = -slope_and_curvature(zero)[0]

        def refine(state: _Bracket) -> _Bracket:
            slope, curvature = slope_and_curvature(state.t)
            low = jnp.where(slope < 0, state.t, state.low)
            high = jnp.where(slope < 0, state.high, state.t)
            middle = jnp.where(low > 0, jnp.sqrt(low * high), high / 8)
            middle = jnp.where(jnp.isfinite(high), middle, 8 * low)
            guess = state.t - slope / curvature
            crawling = (slope > 10 * start) & (guess > state.t / 2)
            guess = jnp.where((guess > low) & (guess < high) & ~crawling, guess, middle)
            found = jnp.abs(slope) <= 0.03 * start
            return _Bracket(jnp.where(found, state.t, guess), low, high, found, state.tries + 1)

        state = _Bracket(zero + 1, zero, zero + jnp.inf, ~(start > 0), jnp.int32(0))
        state = jax.lax.while_loop(lambda s: ~s.found & (s.tries < 50), refine, state)
        return jnp.where(state.found & (start > 0), state.t, state.low)


class _Bracket(NamedTuple):
    t: Scalar
    low: Scalar
    high: Scalar
    found: Array
    tries: Array


def scaled_lam(problem: Problem, lam: Scalar) -> Scalar:
    """λ for a quadratic loss on the scaled columns. Any more than the cap leaves the prior."""
    unit = problem.scale[: problem.terms.m].max()
    cap = jnp.finfo(unit.dtype).eps ** -2
    return jnp.minimum(jnp.minimum(lam, jnp.finfo(unit.dtype).max) / unit / unit, cap)


@jax.custom_jvp
def _envelope(multipliers: Vector, dual: Dual) -> Scalar:
    means, (anchor, step) = dual.preferred_means(multipliers), dual.anchor
    loss = jnp.where(dual.lam > 0, dual.problem.loss(means) / dual.lam, 0)
    return -matmul(multipliers, means) - loss - jnp.sum((means - anchor) ** 2 / step) / 2


@_envelope.defjvp
def _envelope_jvp(
    primals: tuple[Vector, Dual], tangents: tuple[Vector, Dual]
) -> tuple[Array, Array]:
    # The envelope theorem: differentiating through the maximiser would only add rounding.
    multipliers, dual = primals
    return _envelope(*primals), -matmul(tangents[0], dual.preferred_means(multipliers))


def inverse_factor(hessian: Float[Array, "k k"]) -> Float[Array, "k k"]:
    """F with F Fᵀ the inverse, damped at the level of rounding where the matrix is singular."""
    eps, identity = jnp.finfo(hessian.dtype).eps, jnp.eye(len(hessian), dtype=hessian.dtype)
    scale = jax.lax.rsqrt(jnp.where(jnp.diag(hessian) > 0, jnp.diag(hessian), 1))
    dampings = jnp.array([8 * eps, eps**0.5], hessian.dtype)[:, None, None]
    light, heavy = jnp.linalg.cholesky(hessian * scale * scale[:, None] + dampings * identity)
    lower = jnp.where(jnp.isfinite(light).all(), light, heavy)
    return scale[:, None] * solve_triangular(lower, identity, lower=True).T
