"""The quantile functions of independent inputs, in one form that any mix of them shares."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from jax.scipy.stats import norm
from jaxtyping import Array, Bool, Float

from jaxuq.priors.special import inside_cube, probit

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
            normal = probit(self.start + self.width * inside_cube(unit))
            z = normal if self.normal.all() else jnp.where(self.normal, normal, z)
        return self.from_standard(z)

    def to_unit(self, x: Float[Array, "n d"]) -> Float[Array, "n d"]:
        z = jnp.where(self.scale == 0, 0.5, (self._straight(x) - self.shift) / self._divisor)
        return (jnp.where(self.normal, ndtr(z), z) - self.start) / self.width

    @property
    def _divisor(self) -> Vector:
        """The scale, which is zero for a fixed input."""
        return jnp.where(self.scale == 0, 1, self.scale)

    def _straight(self, x: Array) -> Array:
        positive = jnp.where(self.log, jnp.maximum(x, jnp.finfo(x.dtype).tiny), 1)
        return jnp.where(self.log, jnp.log(positive), x)

    def within(self, lower: Vector, upper: Vector) -> tuple[dict[str, Vector], Vector]:
        """The fields that change under tighter bounds, and each input's chance of lying there.

        However small that chance is, the new fields keep their digits, in float32 too.
        """
        ends, eps = jnp.stack([lower, upper]), float(jnp.finfo(lower.dtype).eps)
        finite = jnp.isfinite(ends) & ((ends > 0) | ~self.log)
        ends = self._straight(jnp.where(finite, ends, 1))
        far = np.array([[-40], [40]]) * jnp.sign(self.scale)
        z, gap = jnp.where(finite, (ends - self.shift) / self._divisor, far), ends[1] - ends[0]
        # Probabilities near 1 have few digits, so an upper tail is mirrored onto the lower one.
        mirror = jnp.where(z.sum(0) > 0, -1, 1)
        first, last = ndtr(mirror * z)
        curved = self.shift, mirror * self.scale, first, last - first
        # Over a narrow interval a normal law is flat, and so is its own middle, stretched to fit.
        middle = eps ** (1 / 3)
        stretch = gap / (math.sqrt(2 * math.pi) * middle)
        flat = ends.mean(0), stretch, (1 - middle) / 2, middle
        narrow = finite.all(0) & (abs(last - first) < math.sqrt(eps) * first)
        uniform = ends[0], gap, 0, 1
        fields = {
            name: jnp.where(self.normal, jnp.where(narrow, flat[i], curved[i]), uniform[i])
            for i, name in enumerate(("shift", "scale", "start", "width"))
        }
        by_density = gap / self._divisor * jnp.where(self.normal, norm.pdf(z.mean(0)), 1)
        chance = jnp.where(self.normal & ~narrow, last - first, by_density)
        chance = jnp.where(self.scale == 0, 1, abs(chance / self.width))
        return fields | {"lower": lower, "upper": upper}, chance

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
