"""How large an error each state may have, whatever its units."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array

from jaxuq.engines.system import State


def rtol_in(dtype: Any, rtol: float | None) -> float:
    """A model's relative tolerance, or the default for this precision."""
    return rtol or (1e-6 if dtype == np.float64 else 1e-5)


def is_attainable(rtol: float | None, dtype: Any) -> bool:
    return rtol is None or rtol >= 4 * float(np.finfo(dtype).eps)


def require_attainable(rtol: float | None, dtype: Any) -> None:
    if not is_attainable(rtol, dtype):
        advice = "" if dtype == np.float64 else " Turn on x64, call the model eagerly, or raise it."
        raise ValueError(f"`rtol` is {rtol:g}, beyond {np.dtype(dtype)}'s precision.{advice}")


class Tolerances(NamedTuple):
    """A step may err in state i by

        rtol |yᵢ| + atol[i] + of_peak peakᵢ + of_seed min(seed, max peak) + of_largest max peak,

    where peakᵢ is the largest |yᵢ| so far, and the seed is the smallest initial value that is not
    zero. So no default has units. A state that has been zero so far has no size of its own: its
    error is ignored in a step shorter than `brief` times the time since the last stop.

    The fields from `longest` on are None unless the model needs them: the longest step, the first
    step of a transient, and 1 for each state that the readouts may magnify.
    """

    rtol: Any
    atol: Any
    of_peak: Any
    of_seed: Any
    of_largest: Any
    seed: Any
    brief: Any
    tighter: Any
    longest: Any = None
    first: Any = None
    magnified: Any = None

    @staticmethod
    def of(rtol: float | None, atol: State | None, y0: State, tighter: Array) -> "Tolerances":
        """A model's tolerances, with defaults that suit the precision where it gives none.

        A last attempt is 100 times `tighter`, which keeps a solution from straying where it is
        unstable, such as below zero. It also has a floor at float64's rounding error, so that a
        state which holds only such noise passes.
        """
        dtype, sizes = y0.dtype, jnp.abs(stop_gradient(y0))
        eps, double = float(np.finfo(dtype).eps), dtype == np.float64
        require_attainable(rtol, dtype)
        rtol = rtol_in(dtype, rtol)
        factor = jnp.where(tighter, min(1.0, max(1e-2, 8 * eps / rtol)), 1).astype(dtype)
        automatic = atol is None
        return Tolerances(
            rtol=rtol * factor,
            atol=0.0 if automatic else stop_gradient(atol) * factor,
            of_peak=max(1e-6 * rtol, eps) * factor if automatic else 0.0,
            of_seed=(1e-18 if double else 1e-14) if automatic else 0.0,
            of_largest=jnp.where(tighter, 8 * eps, 0).astype(dtype) if double else 0.0,
            seed=sizes.min(where=sizes > 0, initial=jnp.inf),
            brief=max(1e-2 * rtol, 64 * eps),
            tighter=jnp.asarray(tighter, dtype),
        )

    def relative(self, size: State, peak: State) -> State:
        """The error allowed in each state, apart from `atol`."""
        return self.rtol * size + self.floor(peak)

    def floor(self, peak: State) -> State:
        largest = peak.max()
        common = self.of_seed * jnp.minimum(self.seed, largest) + self.of_largest * largest
        return self.of_peak * peak + (common + jnp.finfo(peak.dtype).tiny)

    def is_brief(self, h: Array, elapsed: Array, length: Array) -> Array:
        return h <= self.brief * (elapsed + self.brief * length)

    def is_lost(self, y: State) -> Array:
        """Whether each state is too near underflow to be followed."""
        return jnp.abs(y) < 1e3 * self.underflow(y.dtype)

    @staticmethod
    def underflow(dtype: Any) -> float:
        """The size below which a state's products with small rates lose their digits."""
        return 1e3 * float(np.finfo(dtype).tiny)
