"""Independent normal and lognormal priors."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from jax.scipy.stats import norm
from jaxtyping import Array, Float

from jaxuq._checks import readable, require
from jaxuq.priors.base import Prior, Rows, as_matching_vectors, as_names
from jaxuq.priors.separable import Separable


class Normal(Prior):
    """Independent normals with mean `loc` and standard deviation `scale`."""

    loc: Float[Array, " d"]
    scale: Float[Array, " d"]
    names: tuple[str, ...] = eqx.field(static=True)

    def __init__(
        self, loc: Any = 0.0, scale: Any = 1.0, *, names: Sequence[str] | None = None
    ) -> None:
        self.loc, scale = as_matching_vectors(loc=loc, scale=scale)
        self.scale = require(readable(scale) > 0, "`scale` must be positive.", scale)
        self.names = as_names(names, scale.size)

    @property
    def fills_bounds(self) -> bool:
        return True

    def to_unit(self, x: Rows) -> Rows:
        return ndtr((x - self.loc) / self.scale)

    def from_unit(self, unit: Rows) -> Rows:
        return self._separable().from_unit(unit)

    def _separable(self) -> Separable:
        return Separable.of(self.loc, self.scale, self.bounds, normal=True, log=False)

    def _log_prob(self, x: Rows) -> Float[Array, " n"]:
        return norm.logpdf((x - self.loc) / self.scale).sum(-1) - jnp.log(self.scale).sum()


class LogNormal(Prior):
    """Independent inputs whose logarithms have mean `loc` and standard deviation `scale`."""

    logarithm: Normal

    def __init__(
        self, loc: Any = 0.0, scale: Any = 1.0, *, names: Sequence[str] | None = None
    ) -> None:
        self.logarithm = Normal(loc, scale, names=names)

    @property
    def names(self) -> tuple[str, ...]:
        return self.logarithm.names

    @property
    def log_scaled(self) -> tuple[bool, ...]:
        return (True,) * self.dim

    @property
    def bounds(self) -> tuple[Float[Array, " d"], Float[Array, " d"]]:
        return jax.device_put((np.zeros(self.dim), np.full(self.dim, np.inf)))

    @property
    def fills_bounds(self) -> bool:
        return True

    def to_unit(self, x: Rows) -> Rows:
        return jnp.where(x > 0, self.logarithm.to_unit(jnp.log(jnp.where(x > 0, x, 1))), 0)

    def from_unit(self, unit: Rows) -> Rows:
        return self._separable().from_unit(unit)

    def _separable(self) -> Separable:
        loc, scale = self.logarithm.loc, self.logarithm.scale
        return Separable.of(loc, scale, self.bounds, normal=True, log=True)

    def _log_prob(self, x: Rows) -> Float[Array, " n"]:
        logs = jnp.log(jnp.where(x > 0, x, 1))
        return jnp.where(
            jnp.all(x > 0, -1), self.logarithm._log_prob(logs) - logs.sum(-1), -jnp.inf
        )
