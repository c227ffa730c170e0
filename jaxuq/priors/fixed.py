"""An input that has one value."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxuq._checks import as_scalar, broadcast
from jaxuq.priors.base import Prior, Rows, default_names
from jaxuq.priors.separable import Separable


class Fixed(Prior):
    """What a number stands for in a `Product`. It adds nothing to the density of the other inputs.

    Its unit coordinate is ½, and every other unit coordinate maps to the same value.
    """

    value: Float[Array, " 1"]

    def __init__(self, value: Any, name: str) -> None:
        self.value = broadcast(as_scalar(value, name), 1)

    @property
    def names(self) -> tuple[str, ...]:
        return default_names(1)

    @property
    def fixed(self) -> tuple[bool, ...]:
        return (True,)

    @property
    def bounds(self) -> tuple[Float[Array, " d"], Float[Array, " d"]]:
        return self.value, self.value

    @property
    def fills_bounds(self) -> bool:
        return True

    def to_unit(self, x: Rows) -> Rows:
        return jnp.full_like(x, 0.5)

    def from_unit(self, unit: Rows) -> Rows:
        return self._separable().from_unit(unit)

    def _separable(self) -> Separable:
        scale = jnp.zeros_like(self.value)
        return Separable.of(self.value, scale, self.bounds, normal=False, log=False)

    def _log_prob(self, x: Rows) -> Float[Array, " n"]:
        return jnp.where(x[:, 0] == self.value.astype(x.dtype), jnp.zeros((), x.dtype), -jnp.inf)
