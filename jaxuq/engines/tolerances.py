"""How large an error each state may have, whatever its units."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike


class Tolerances(NamedTuple):
    """A step may err in state i by

        rtol |yᵢ| + atol[i] + of_peak peakᵢ + of_seed min(seed, max peak) + of_largest max peak,

    where peakᵢ is the largest |yᵢ| so far, and the seed is the smallest initial value that is not
    zero. So no default has units. A state that has been zero so far has no size of its own: its
    error is ignored in a step shorter than `brief` times the time since the last stop.
    """

    rtol: Any
    atol: Any
    of_peak: Any
    of_seed: Any
    of_largest: Any
    brief: Any

    @staticmethod
    def of(rtol: float | None, atol: ArrayLike | None, dtype: Any) -> "Tolerances":
        """A model's tolerances, with defaults that suit `dtype` where it gives none."""
        eps, double = float(np.finfo(dtype).eps), dtype == np.float64
        rtol = (1e-6 if double else 1e-5) if rtol is None else rtol
        if rtol < 4 * eps:
            advice = "" if double else " Turn on x64, or raise it."
            raise ValueError(f"`rtol` is {rtol:g}, beyond {np.dtype(dtype)}'s precision.{advice}")
        brief = max(1e-2 * rtol, 64 * eps)
        if atol is not None:
            return Tolerances(rtol, jnp.asarray(atol, dtype), 0.0, 0.0, 0.0, brief)
        return Tolerances(rtol, 0.0, max(1e-6 * rtol, eps), 1e-18 if double else 1e-14, 0.0, brief)

    def retrying(self, again: ArrayLike, dtype: Any) -> "Tolerances":
        """The tolerances of a second attempt where `again` holds, and these elsewhere.

        Tighter ones keep a solution from straying where it is unstable, such as below zero. A
        floor at float64's rounding error lets a state that holds only such noise pass.
        """
        eps = float(np.finfo(dtype).eps)
        factor = jnp.where(again, min(1.0, max(1e-2, 64 * eps / self.rtol)), 1).astype(dtype)
        noise = jnp.where(again, 8 * eps if dtype == np.float64 else 0, 0).astype(dtype)
        return self._replace(
            rtol=self.rtol * factor,
            atol=self.atol * factor,
            of_peak=self.of_peak * factor,
            of_largest=noise,
        )

    def floor(self, seed: Array, largest: Array) -> Array:
        """The part of the allowance that all states share."""
        floor = self.of_seed * jnp.minimum(seed, largest) + self.of_largest * largest
        return floor + jnp.finfo(largest.dtype).tiny
