"""Uniform and log-uniform priors on a box."""

import abc
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxuq._checks import readable, require
from jaxuq.priors.base import Prior, Rows, as_matching_vectors, as_names
from jaxuq.priors.separable import Separable, clip


class _AbstractBox(Prior):
    lower: Float[Array, " d"]
    upper: Float[Array, " d"]
    names: tuple[str, ...] = eqx.field(static=True)

    def __init__(self, lower: Any, upper: Any, names: Sequence[str] | None) -> None:
        lower, upper = as_matching_vectors(lower=lower, upper=upper)
        self.names = as_names(names, lower.size)
        if self.log_scaled[0]:
            lower = require(readable(lower) > 0, "`lower` must be positive in a LogBox.", lower)
        message = "The box is empty: `lower` must be below `upper` for every input."
        self.lower, self.upper = require(readable(lower) < readable(upper), message, (lower, upper))

    @property
    def bounds(self) -> tuple[Float[Array, " d"], Float[Array, " d"]]:
        return self.lower, self.upper

    @property
    def fills_bounds(self) -> bool:
        return True

    def _on_support(self, x: Rows, log_prob: Array) -> Float[Array, " n"]:
        return jnp.where(jnp.all((x >= self.lower) & (x <= self.upper), -1), log_prob, -jnp.inf)

    @abc.abstractmethod
    def _separable(self) -> Separable: ...

    def from_unit(self, unit: Rows) -> Rows:
        return self._separable().from_unit(unit)


class Box(_AbstractBox):
    """Uniform between `lower` and `upper`, which are scalars or vectors."""

    def __init__(self, lower: Any, upper: Any, *, names: Sequence[str] | None = None) -> None:
        super().__init__(lower, upper, names)

    def to_unit(self, x: Rows) -> Rows:
        return (x - self.lower) / (self.upper - self.lower)

    def _separable(self) -> Separable:
        return Separable.of(
            self.lower, self.upper - self.lower, self.bounds, normal=False, log=False
        )

    def _log_prob(self, x: Rows) -> Float[Array, " n"]:
        return self._on_support(x, -jnp.log(self.upper - self.lower).sum())


class LogBox(_AbstractBox):
    """Log-uniform between the positive `lower` and `upper`, which are scalars or vectors."""

    def __init__(self, lower: Any, upper: Any, *, names: Sequence[str] | None = None) -> None:
        super().__init__(lower, upper, names)

    @property
    def log_scaled(self) -> tuple[bool, ...]:
        return (True,) * self.dim

    @property
    def _log_width(self) -> Float[Array, " d"]:
        return jnp.log(self.upper) - jnp.log(self.lower)

    def to_unit(self, x: Rows) -> Rows:
        positive = jnp.maximum(x, jnp.finfo(x.dtype).tiny)
        return (jnp.log(positive) - jnp.log(self.lower)) / self._log_width

    def _separable(self) -> Separable:
        return Separable.of(
            jnp.log(self.lower), self._log_width, self.bounds, normal=False, log=True
        )

    def _log_prob(self, x: Rows) -> Float[Array, " n"]:
        return self._on_support(x, -jnp.log(clip(x, *self.bounds) * self._log_width).sum(-1))
