"""The quantile functions of independent inputs, in one form that any mix of them shares."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxuq.priors.special import probit

Vector = Float[Array, " d"]


class Separable(NamedTuple):
    """Each input is shift + scale·z, or the exponential of that where `log`, within its bounds.

    z is start + width·u for the unit coordinate u, or the normal quantile of that where `normal`.
    """

    shift: Vector
    scale: Vector
    lower: Vector
    upper: Vector
    start: Vector
    width: Vector
    normal: Bool[np.ndarray, " d"]
    log: Bool[np.ndarray, " d"]

    @staticmethod
    def of(
        shift: Vector, scale: Vector, bounds: tuple[Vector, Vector], *, normal: bool, log: bool
    ) -> "Separable":
        window = np.zeros(len(shift), shift.dtype), np.ones(len(shift), shift.dtype)
        flags = np.full(len(shift), normal), np.full(len(shift), log)
        return Separable(shift, scale, *bounds, *window, *flags)  # pyright: ignore[reportArgumentType]

    @staticmethod
    def joined(parts: Sequence["Separable"]) -> "Separable":
        return Separable(*(_library(f).concatenate(f) for f in zip(*parts, strict=True)))

    def tiled(self, copies: int) -> "Separable":
        """The same for rows that hold several points."""
        return Separable(*(_library([field]).tile(field, copies) for field in self))

    def from_unit(self, unit: Float[Array, "n d"]) -> Float[Array, "n d"]:
        z = self.start + self.width * unit
        if self.normal.any():
            z = probit(z) if self.normal.all() else jnp.where(self.normal, probit(z), z)
        return self.from_standard(z)

    def from_standard(self, z: Float[Array, "n d"]) -> Float[Array, "n d"]:
        x = self.shift + self.scale * z
        if self.log.any():
            power = x if self.log.all() else jnp.where(self.log, x, 0)
            x = jnp.exp(power) if self.log.all() else jnp.where(self.log, jnp.exp(power), x)
        return clip(x, self.lower, self.upper)


def clip(x: Array, lower: Vector, upper: Vector) -> Array:
    """Undo rounding past a face, keeping the derivative on the face itself."""
    return jnp.where(x < lower, lower, jnp.where(x > upper, upper, x))


def _library(arrays: Sequence[object]) -> Any:
    """NumPy for the flags, which must stay concrete under `jit`."""
    return np if all(isinstance(array, np.ndarray) for array in arrays) else jnp
