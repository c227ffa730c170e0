"""The two forms of the misfit G(v): the loss over λ, plus the constraint, at column means v.

The dual holds its convex conjugate G*(-ξ), a function of the columns' multipliers ξ. Each form
writes that as slope · ξ + ridge |ξ|² / 2 + envelope(ξ).
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxuq import _weighted
from jaxuq._jax import divide, matmul
from jaxuq.moments.losses import Quadratic
from jaxuq.moments.problem import Problem, Scalar, Terms, Vector
from jaxuq.moments.regularisers import L2
from jaxuq.moments.whitening import Basis, Whitening, inverse_factor, rescale, whiten


class Proximal(NamedTuple):
    """The proximal term Σ (v - centre)² / (2 step), which smooths G*."""

    centre: Vector
    step: Vector


@dataclass(frozen=True)
class QuadraticMisfit:
    """G(v) = |offset + scale v|² / (2 λ), whose conjugate is quadratic too."""

    problem: Problem

    def basis(self, rank: int | None) -> Basis:
        """`rank` is that of the optimiser's preconditioner, or None if it is exact."""
        return whiten(self.problem) if rank is None else rescale(self.problem, rank)

    def slope(self) -> Vector:
        return self.problem.offset / self.problem.scale

    def ridge(self, lam: Scalar) -> Scalar:
        return self.problem.scaled_lam(lam)

    def envelope(self, multipliers: Vector, lam: Scalar, proximal: Proximal) -> Scalar:
        return jnp.zeros((), multipliers.dtype)

    def preferred_means(self, multipliers: Vector, lam: Scalar, proximal: Proximal) -> Vector:
        """The v at which G has slope -multipliers. At the optimum these are the density's means."""
        return -self.slope() - self.ridge(lam) * multipliers

    def cancellation(self, proximal: Proximal) -> Vector:
        """The size of the terms that cancel in the envelope's gradient, in units of ξ."""
        return jnp.zeros_like(proximal.centre)

    def start(self, basis: Basis, lam: Scalar, softness: Scalar) -> tuple[Vector, Scalar]:
        """The dual variables to start from, and how much of the ridge `softness` they need."""
        softness = jnp.where(self.ridge(lam) > softness / 30, 0, softness)
        if not (isinstance(self.problem.terms.regulariser, L2) and isinstance(basis, Whitening)):
            return jnp.zeros_like(self.problem.offset), softness
        # Without the condition ρ ≥ 0 the dual is quadratic, and its minimum is one linear solve.
        live, ridge = basis.live, softness + self.ridge(lam)
        factor = inverse_factor(jnp.eye(len(live), dtype=live.dtype) + ridge * matmul(live.T, live))
        return -matmul(factor, matmul(matmul(self.slope(), live), factor)), softness

    def recentre(self, means: Vector, variance: Vector, moved: Array) -> tuple[Proximal, Array]:
        """The next round's proximal term, and whether another round is needed for its sake."""
        return Proximal(means, variance), jnp.bool_(False)

    def ridged_columns(self, lam: Scalar) -> Bool[Array, " k"]:
        """The columns whose multipliers nothing but the ridge keeps bounded."""
        return jnp.ones(self.problem.offset.size, bool)

    def chi2_floor(self, weights: Float[Array, " n"]) -> Scalar:
        """A lower bound on every density's χ², from the direction in which these weights miss.

        If every node's residual has a component of at least c along it, so has their mean.
        """
        problem = self.problem
        miss = problem.offset + problem.scale * _weighted.total(weights, problem.z)
        along = matmul(problem.offset, miss) + matmul(problem.z, problem.scale * miss)
        nearest = along.min(where=problem.weights > 0, initial=jnp.inf)
        return divide(jnp.maximum(nearest, 0), jnp.linalg.norm(miss)) ** 2


@dataclass(frozen=True)
class ProximalMisfit:
    """Any other G, known through its prox. See `QuadraticMisfit` for what each method means.

    Adding a proximal term to G makes its conjugate smooth. Each round moves the term's centre to
    the last solution, until it has no effect: the proximal point method (Rockafellar 1976).
    """

    problem: Problem

    def basis(self, rank: int | None) -> Basis:
        # A prox acts on each column apart, so the columns may be scaled but not mixed.
        return rescale(self.problem, rank)

    def slope(self) -> Vector:
        return jnp.zeros_like(self.problem.offset)

    def ridge(self, lam: Scalar) -> Scalar:
        return jnp.zeros((), self.problem.offset.dtype)

    def envelope(self, multipliers: Vector, lam: Scalar, proximal: Proximal) -> Scalar:
        return _envelope(multipliers, self.problem, lam, proximal)

    def preferred_means(self, multipliers: Vector, lam: Scalar, proximal: Proximal) -> Vector:
        return self.problem.prox(proximal.centre - proximal.step * multipliers, proximal.step, lam)

    def cancellation(self, proximal: Proximal) -> Vector:
        size = jnp.abs(proximal.centre) + jnp.abs(self.problem.offset / self.problem.scale)
        return size / proximal.step

    def start(self, basis: Basis, lam: Scalar, softness: Scalar) -> tuple[Vector, Scalar]:
        return jnp.zeros_like(self.problem.offset), softness

    def recentre(self, means: Vector, variance: Vector, moved: Array) -> tuple[Proximal, Array]:
        return Proximal(means, self.problem.prox_step(variance)), moved

    def ridged_columns(self, lam: Scalar) -> Bool[Array, " k"]:
        return self.problem.hard_columns(lam)

    def chi2_floor(self, weights: Float[Array, " n"]) -> Scalar:
        # No bound is known for a general loss, so the solver's least χ² is taken on trust.
        return jnp.full((), jnp.inf, weights.dtype)


def is_quadratic(terms: Terms) -> bool:
    return terms.constraint is None and type(terms.loss) is Quadratic


def misfit_of(problem: Problem) -> QuadraticMisfit | ProximalMisfit:
    return QuadraticMisfit(problem) if is_quadratic(problem.terms) else ProximalMisfit(problem)


@jax.custom_jvp
def _envelope(multipliers: Vector, problem: Problem, lam: Scalar, proximal: Proximal) -> Scalar:
    """The maximum over v of -ξ · v - G(v) - Σ (v - centre)² / (2 step)."""
    means = ProximalMisfit(problem).preferred_means(multipliers, lam, proximal)
    loss = jnp.where(lam > 0, problem.loss(means) / lam, 0)
    distance = jnp.sum((means - proximal.centre) ** 2 / proximal.step) / 2
    return -matmul(multipliers, means) - loss - distance


@_envelope.defjvp
def _envelope_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # The envelope theorem: differentiating through the maximiser would only add rounding error.
    multipliers, problem, lam, proximal = primals
    means = ProximalMisfit(problem).preferred_means(multipliers, lam, proximal)
    return _envelope(*primals), -matmul(tangents[0], means)
