"""The smooth dual objective, with its curvature and a line search."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxuq import _weighted
from jaxuq._jax import matmul
from jaxuq.moments import sums
from jaxuq.moments.misfit import Proximal, ProximalMisfit, QuadraticMisfit, misfit_of
from jaxuq.moments.problem import Problem, Scalar, Vector
from jaxuq.moments.whitening import Basis, inverse_factor

Params = Float[Array, " 1+k"]
Scores = Float[Array, " n"]

# The line search ends when the slope is under this share of its first value (strong Wolfe).
_FLAT_ENOUGH = 0.03
_MOST_TRIALS = 50


class Metric(NamedTuple):
    """A factor F of the inverse Hessian F Fᵀ, and what was learnt while making it."""

    factor: Float[Array, "1+k 1+k"]
    rounding: Scalar
    """The rounding error of the decrement."""
    curvature: Vector
    """The integral's second derivative along each centred column."""
    mass: Scalar
    """Its second derivative along η."""

    @staticmethod
    def blank(params: Params) -> "Metric":
        zeros = jnp.zeros_like(params)
        return Metric(jnp.diag(zeros), zeros[0], zeros[1:], zeros[0])

    def decrement(self, gradient: Params) -> Scalar:
        """The Newton decrement: the root-mean-square change that a step would make in ρ."""
        return jnp.linalg.norm(matmul(gradient, self.factor))

    def descent(self, gradient: Params) -> Params:
        return -matmul(self.factor, matmul(gradient, self.factor))


class Dual(eqx.Module):
    """Σ weights · φ*(η + columns @ variables) - η + penalty(variables), of params (η, variables).

    The sum is the *integral*, and the argument of φ* is a node's *score*. The penalty is the
    misfit's conjugate (see `misfit.py`) plus softness |ξ|² / 2, an extra ridge that keeps the
    minimum finite when the target is out of reach.
    """

    problem: Problem
    basis: Basis
    columns: Float[Array, "n k"]
    lam: Scalar
    softness: Scalar
    proximal: Proximal

    def __call__(self, params: Params) -> Scalar:
        return self.evaluate(params)[0]

    def evaluate(self, params: Params) -> tuple[Scalar, Params, Scores]:
        """The value, the gradient and the scores."""
        regulariser, weights = self.problem.terms.regulariser, self.problem.weights
        scores = self.scores(params)
        penalty, of_penalty = jax.value_and_grad(self.penalty)(params[1:])
        value = jnp.sum(weights * regulariser.conjugate(scores)) - params[0] + penalty
        # Written out, because the product that `jax.grad` would make drifts in float32.
        mass = weights * regulariser.density(scores)
        gradient = jnp.append(mass.sum() - 1, self._total(mass) + of_penalty)
        return value, gradient, scores

    def _total(self, weights: Scores) -> Vector:
        """`weights @ columns`. Where rows are long, it pays to pick out those with weight."""
        if self.basis.rank is None or not self.problem.terms.regulariser.sparse:
            return _weighted.total(weights, self.columns)
        return sums.sum_rows(_weighted.total, weights, self.columns, sparse=True)

    def scores(self, params: Params) -> Scores:
        return params[0] + matmul(self.columns, params[1:])

    def multipliers(self, params: Params) -> Vector:
        return self.basis.multipliers(params[1:])

    @property
    def misfit(self) -> QuadraticMisfit | ProximalMisfit:
        return misfit_of(self.problem)

    @property
    def ridge(self) -> Scalar:
        return self.softness + self.misfit.ridge(self.lam)

    def penalty(self, variables: Vector) -> Scalar:
        linear = matmul(self.basis.transform(self.misfit.slope()), variables)
        return linear + self._curved_part(self.basis.multipliers(variables))

    def _curved_part(self, multipliers: Vector) -> Scalar:
        envelope = self.misfit.envelope(multipliers, self.lam, self.proximal)
        return self.ridge / 2 * jnp.sum(multipliers**2) + envelope

    def row_weights(self, scores: Scores) -> Scores:
        """Each row's weight in the Hessian."""
        return self.problem.weights * self.problem.terms.regulariser.curvature(scores)

    def centring(self, scores: Scores) -> tuple[Scores, Scalar, Vector]:
        """The `row_weights`, their sum, and the columns' means under them.

        Centring the rows decouples η, and avoids cancellation when the density is narrow and far
        from the prior's mean.
        """
        curvature = self.row_weights(scores)
        mass = jnp.maximum(curvature.sum(), jnp.finfo(scores.dtype).eps ** 2)
        return curvature, mass, self._total(curvature) / mass

    def metric(self, params: Params, scores: Scores) -> Metric:
        """Factor the Hessian, Σ weights · φ*''(score) (1, row)(1, row)ᵀ plus the penalty's."""
        eps, (curvature, mass, mean) = jnp.finfo(params.dtype).eps, self.centring(scores)
        of_multipliers = jax.hessian(self._curved_part)(self.multipliers(params))

        def refactored() -> Array:
            hessian = sums.gram(curvature, self.columns, lambda rows: matmul(rows - mean, first))
            along = self.basis.multipliers(first)
            hessian += matmul(along.T, matmul(of_multipliers, along))
            return matmul(
                first, inverse_factor(hessian + 100 * eps * jnp.eye(mean.size, dtype=mean.dtype))
            )

        sparse = self.problem.terms.regulariser.sparse
        gram = sums.gram(curvature, self.columns, lambda rows: rows - mean, sparse=sparse)
        penalty = self.basis.transform(self.basis.transform(of_multipliers).T)
        first = inverse_factor(gram + penalty)
        # A Gram matrix squares the condition number. Where that leaves under two digits, a second
        # pass over the rows, whitened by the first factor, recovers the rest.
        condition = jnp.sum(jnp.diag(gram + penalty)[:, None] * first**2)
        inner = jax.lax.cond(condition > 0.01 / eps, refactored, lambda: first)
        top = jnp.concatenate([jax.lax.rsqrt(mass)[None], -matmul(mean, inner)])
        factor = jnp.vstack([top, jnp.pad(inner, ((0, 0), (1, 0)))])
        through = partial(matmul, jnp.abs(penalty)), lambda errors: errors[:, None] * inner
        rounding = self.decrement_rounding(params, mean, jnp.diag(gram), mass, *through)
        return Metric(factor, rounding, jnp.diag(gram), mass)

    def decrement_rounding(
        self,
        params: Params,
        mean: Vector,
        curvature: Vector,
        mass: Scalar,
        through_penalty: Callable[[Vector], Vector],
        through_factor: Callable[[Vector], Array],
    ) -> Scalar:
        """The decrement's error: from the scores, the gradient through the factor, and the mass.

        A sum's rounding error is about eps times the size of its terms.
        """
        size, typical = jnp.abs(params[1:]), jnp.abs(mean) + jnp.sqrt(curvature / mass)
        in_scores = jnp.sqrt(mass) * (1 + jnp.abs(params[0]) + matmul(typical, size))
        in_prox = self.basis.variables(self.misfit.cancellation(self.proximal))
        in_gradient = jnp.linalg.norm(through_factor(typical + through_penalty(size + in_prox)))
        return 4 * jnp.finfo(params.dtype).eps * (in_scores + in_gradient + jax.lax.rsqrt(mass))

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
            slope += _weighted.total(regulariser.density(moved), weights * change) - direction[0]
            curvature += _weighted.total(regulariser.curvature(moved), weights * change**2)
            return slope, curvature

        zero = jnp.zeros((), params.dtype)
        start = -slope_and_curvature(zero)[0]

        def refine(state: _Bracket) -> _Bracket:
            slope, curvature = slope_and_curvature(state.t)
            low = jnp.where(slope < 0, state.t, state.low)
            high = jnp.where(slope < 0, state.high, state.t)
            middle = jnp.where(low > 0, jnp.sqrt(low * high), high / 8)
            middle = jnp.where(jnp.isfinite(high), middle, 8 * low)
            guess = state.t - slope / curvature
            # Down the side of an exponential Newton's steps are tiny, so bisection takes over.
            crawling = (slope > 10 * start) & (guess > state.t / 2)
            guess = jnp.where((guess > low) & (guess < high) & ~crawling, guess, middle)
            found = jnp.abs(slope) <= _FLAT_ENOUGH * start
            return _Bracket(jnp.where(found, state.t, guess), low, high, found, state.tries + 1)

        state = _Bracket(zero + 1, zero, zero + jnp.inf, ~(start > 0), jnp.int32(0))
        state = jax.lax.while_loop(lambda s: ~s.found & (s.tries < _MOST_TRIALS), refine, state)
        return jnp.where(state.found & (start > 0), state.t, state.low)


class _Bracket(NamedTuple):
    t: Scalar
    low: Scalar
    high: Scalar
    found: Array
    tries: Array
