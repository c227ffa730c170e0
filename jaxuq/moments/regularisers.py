"""Penalties ∫φ(ρ)dμ on the density, with what the dual needs of each.

The optimal density is a fixed function of a *score* that is affine in the readouts.
"""

import abc
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax.scipy.special import xlogy
from jaxtyping import Array, Float

from jaxuq._jax import divide

Values = Float[Array, " n"]


class Regulariser(eqx.Module):
    prior_score: ClassVar[float]
    """The score at which the density is one."""
    sparse: ClassVar[bool]
    """Whether the density can be zero."""

    @abc.abstractmethod
    def __call__(self, density: Values) -> Values: ...

    @abc.abstractmethod
    def conjugate(self, scores: Values) -> Values: ...

    @abc.abstractmethod
    def density(self, scores: Values) -> Values:
        """The conjugate's derivative."""

    @abc.abstractmethod
    def curvature(self, scores: Values) -> Values:
        """The conjugate's second derivative."""

    def size(self, weights: Values, scores: Values) -> Float[Array, ""]:
        """The norm of the density in the metric of the dual's Hessian."""
        return jnp.sqrt(
            jnp.sum(weights * divide(self.density(scores) ** 2, self.curvature(scores)))
        )


class L2(Regulariser):
    prior_score, sparse = 1.0, True

    def __call__(self, density: Values) -> Values:
        return density**2 / 2

    def conjugate(self, scores: Values) -> Values:
        return self.density(scores) ** 2 / 2

    def density(self, scores: Values) -> Values:
        return jnp.where(scores > 0, scores, 0)

    def curvature(self, scores: Values) -> Values:
        return (scores > 0).astype(scores.dtype)


class Entropy(Regulariser):
    """ρ log ρ - ρ + 1.

    Past a score that no solution reaches, the exponential goes on as its Taylor polynomial, so
    that a trial step cannot overflow.
    """

    prior_score, sparse = 0.0, False

    def __call__(self, density: Values) -> Values:
        return xlogy(density, jnp.where(density > 0, density, 1)) - density + 1

    def conjugate(self, scores: Values) -> Values:
        return self.curvature(scores) * (1 + _excess(scores) * (1 + _excess(scores) / 2)) - 1

    def density(self, scores: Values) -> Values:
        return self.curvature(scores) * (1 + _excess(scores))

    def curvature(self, scores: Values) -> Values:
        return jnp.exp(jnp.minimum(scores, _LARGEST_SCORE))


_LARGEST_SCORE = 40.0


def _excess(scores: Values) -> Values:
    return jnp.maximum(scores - _LARGEST_SCORE, 0)


_BY_NAME = {"l2": L2(), "entropy": Entropy()}


def as_regulariser(name: str) -> Regulariser:
    if name not in ("l2", "entropy"):
        raise ValueError(f'`regulariser` must be "l2" or "entropy", but is {name!r}.')
    return _BY_NAME[name]
