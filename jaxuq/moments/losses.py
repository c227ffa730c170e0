"""Losses on the residuals (predicted - y) / sigma."""

import abc
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxuq._checks import as_vector, require
from jaxuq.moments.constraints import Bounds

Residuals = Float[Array, " m"]


class Loss(eqx.Module):
    """A convex function of each residual, zero at its minimum. Subclass it to add a loss."""

    @abc.abstractmethod
    def __call__(self, residuals: Residuals) -> Residuals:
        """Each residual's loss."""

    @abc.abstractmethod
    def prox(self, residuals: Residuals, step: Residuals) -> Residuals:
        """For each residual r, the v that minimises step · loss(v) + (v - r)² / 2."""


class Quadratic(Loss):
    """r² / 2."""

    def __call__(self, residuals: Residuals) -> Residuals:
        return residuals**2 / 2

    def prox(self, residuals: Residuals, step: Residuals) -> Residuals:
        return residuals / (1 + step)


class L1(Loss):
    """|r|, which matches many readouts exactly and gives up on a few."""

    def __call__(self, residuals: Residuals) -> Residuals:
        return jnp.abs(residuals)

    def prox(self, residuals: Residuals, step: Residuals) -> Residuals:
        return jnp.where(jnp.abs(residuals) > step, residuals - jnp.sign(residuals) * step, 0)


class Huber(Loss):
    """r² / 2 for |r| up to `delta`, and linear beyond, which limits the pull of an outlier."""

    delta: Float[Array, " #m"]

    def __init__(self, delta: Any = 1.345) -> None:
        delta = as_vector(delta, "delta")
        self.delta = require(delta > 0, "`delta` must be positive.", delta)

    def __call__(self, residuals: Residuals) -> Residuals:
        clipped = jnp.clip(residuals, -self.delta, self.delta)
        return clipped * (residuals - clipped / 2)

    def prox(self, residuals: Residuals, step: Residuals) -> Residuals:
        shrunk = residuals / (1 + step)
        shifted = residuals - jnp.sign(residuals) * step * self.delta
        return jnp.where(jnp.abs(shrunk) > self.delta, shifted, shrunk)


class Interval(Loss):
    """Half the squared distance of r from [`lower`, `upper`]. With `lam=0`, r must lie there.

    Either end may be left infinite: `Interval(upper=0)` reads `y` as an upper limit.
    """

    bounds: Bounds

    def __init__(self, lower: Any = -jnp.inf, upper: Any = jnp.inf) -> None:
        self.bounds = Bounds(lower, upper)

    def __call__(self, residuals: Residuals) -> Residuals:
        return (residuals - self.bounds.project(residuals)) ** 2 / 2

    def prox(self, residuals: Residuals, step: Residuals) -> Residuals:
        nearest = self.bounds.project(residuals)
        return nearest + (residuals - nearest) / (1 + step)
