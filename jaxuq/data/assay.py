"""What an assay reads, on average, when the true value is known."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax.scipy.special import ndtr
from jax.scipy.stats import norm
from jaxtyping import Array, Float

from jaxuq._jax import safe_sqrt

Outputs = Float[Array, "n r"]

_FAR = 40.0


class Assay(eqx.Module):
    """Normal noise on each readout, and the limits outside which it gives no number.

    A reading under `lower` counts as `stand_in(lower)` and one over `upper` as `upper`. The model's
    outputs get the same treatment as the data, so those values bias nothing.
    """

    noise: Float[Array, " r"]
    relative_noise: Float[Array, " r"]
    lower: Float[Array, " r"] | None = None
    upper: Float[Array, " r"] | None = None

    def variance(self, u: Outputs) -> Outputs:
        return self.noise**2 + (self.relative_noise * u) ** 2

    def moments(self, u: Outputs) -> tuple[Outputs, Outputs]:
        """The mean and the variance of a reading."""
        variance = self.variance(u)
        if self.lower is None or self.upper is None:
            return u, variance
        sd = safe_sqrt(variance)
        low, high = _score(self.lower, u, sd), _score(self.upper, u, sd)
        low = jnp.where((sd == 0) & (u == self.lower), -_FAR, low)
        under, over = ndtr(low), ndtr(-high)
        down = jnp.where(jnp.isfinite(self.lower), stand_in(self.lower), 0) - u
        up = jnp.where(jnp.isfinite(self.upper), self.upper, 0) - u
        shift = under * down + over * up + sd * (norm.pdf(low) - norm.pdf(high))
        inside = 1 - under - over + low * norm.pdf(low) - high * norm.pdf(high)
        square = under * down**2 + over * up**2 + variance * inside
        return u + shift, jnp.maximum(square - shift**2, 0)


def stand_in(lower: Any) -> Any:
    """The value that counts for a reading under the limit: half of it, if it is positive."""
    return lower / (1 + (lower > 0))


def chance_at_most(threshold: Array, u: Array, variance: Array) -> Array:
    """The probability that a reading of `u` does not exceed `threshold`."""
    return ndtr(_score(threshold, u, safe_sqrt(variance)))


def _score(limit: Array, u: Array, sd: Array) -> Array:
    """(limit - u) / sd, finite and with a finite derivative even for no noise or no limit."""
    usable = (sd > 0) & jnp.isfinite(limit)
    score = jnp.where(usable, limit - u, 0) / jnp.where(usable, sd, 1)
    return jnp.where(usable, jnp.clip(score, -_FAR, _FAR), jnp.where(u <= limit, _FAR, -_FAR))
