"""Convex sets in which the fitted means of the model's outputs must lie."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxuq._checks import as_scalar, as_vector, require
from jaxuq._jax import divide, safe_sqrt

Means = Float[Array, " q"]


class Constraint(eqx.Module):
    """A closed convex set. Subclass it to add one."""

    separable: ClassVar[bool] = False
    """Whether the set is a product of intervals, so that each output may be scaled apart."""

    @abc.abstractmethod
    def project(self, means: Means) -> Means:
        """The nearest point of the set."""


class Bounds(Constraint):
    """A box, whose sides may be infinite. `Bounds(lower=0)` is the non-negative orthant."""

    separable: ClassVar[bool] = True
    lower: Float[Array, " #q"]
    upper: Float[Array, " #q"]

    def __init__(self, lower: Any = -jnp.inf, upper: Any = jnp.inf) -> None:
        lower = as_vector(lower, "lower", finite=False)
        upper = as_vector(upper, "upper", finite=False)
        if len({lower.size, upper.size} - {1}) > 1:
            raise ValueError(f"`lower` has {lower.size} values, but `upper` has {upper.size}.")
        self.lower, self.upper = require(
            (lower <= upper) & (lower < jnp.inf) & (upper > -jnp.inf),
            "The range is empty: `lower` must not exceed `upper`, and neither may be NaN.",
            (lower, upper),
        )

    def project(self, means: Means) -> Means:
        capped = jnp.where(means >= self.upper, self.upper, means)
        return jnp.where(means <= self.lower, self.lower, capped)


class Within(Constraint):
    """The Euclidean ball of `radius` about `centre`."""

    centre: Float[Array, " #q"]
    radius: Float[Array, ""]

    def __init__(self, centre: Any, radius: Any) -> None:
        self.centre = as_vector(centre, "centre")
        radius = as_scalar(radius, "radius")
        self.radius = require(radius >= 0, "`radius` must not be negative.", radius)

    def project(self, means: Means) -> Means:
        away = means - self.centre
        distance = safe_sqrt(jnp.sum(away**2))
        on_sphere = self.centre + away * divide(self.radius, distance)
        return jnp.where(distance > self.radius, on_sphere, means)
