"""Unit coordinates for a prior that has no quantile function."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxuq._compiled import jit
from jaxuq.priors.base import Prior, Rows, inside_cube
from jaxuq.priors.separable import clip


class Chart(eqx.Module):
    """Maps each input into (0, 1) on its own, free of its scale.

    Where `log`, logarithms are mapped. Between two bounds the map is linear. Otherwise it is the
    distribution function of a law with power tails in x, fitted to the draws `x`.
    """

    lower: Float[Array, " d"]
    upper: Float[Array, " d"]
    centre: Float[Array, " d"]
    scale: Float[Array, " d"]
    log: tuple[bool, ...] = eqx.field(static=True)

    def __init__(self, x: Rows, lower: Array, upper: Array, log: tuple[bool, ...]) -> None:
        self.lower, self.upper, self.log = lower, upper, log
        self.centre, self.scale = _location(self._straight(jax.lax.stop_gradient(x)))

    def _straight(self, x: Array) -> Array:
        log = np.array(self.log)
        usable = log & (x > 0) & jnp.isfinite(x)
        return jnp.where(
            usable, jnp.log(jnp.where(usable, x, 1)), jnp.where(log & (x <= 0), -jnp.inf, x)
        )

    def _ends(self) -> tuple[Array, Array, Array]:
        """Which inputs are linear, and where the bounds lie after `_squashed`."""
        ends = self._straight(jnp.stack([self.lower, self.upper]))
        linear = jnp.isfinite(ends).all(0)
        start, end = self._squashed(ends, linear)
        # A fixed input lies in the middle of an interval of width 1.
        fixed = self.lower == self.upper
        return linear, jnp.where(fixed, start - 0.5, start), jnp.where(fixed, 1, end - start)

    def _squashed(self, z: Array, linear: Array) -> Array:
        finite = jnp.isfinite(z)
        t = (jnp.where(finite, z, self.centre) - self.centre) / self.scale
        bent = jnp.where(np.array(self.log), jnp.tanh(t / 2), t / (1 + jnp.abs(t)))
        return jnp.where(finite, jnp.where(linear, t, bent), jnp.sign(z))

    def to_unit(self, x: Rows) -> Rows:
        linear, start, width = self._ends()
        return (self._squashed(self._straight(x), linear) - start) / width

    def from_unit(self, unit: Rows) -> Rows:
        linear, start, width = self._ends()
        s = start + width * unit
        bent, log = 2 * inside_cube((1 + s) / 2) - 1, np.array(self.log)
        t = jnp.where(log, 2 * jnp.arctanh(bent), bent / (1 - jnp.abs(bent)))
        z = self.centre + self.scale * jnp.where(linear, s, t)
        return clip(jnp.where(log, jnp.exp(jnp.where(log, z, 0)), z), self.lower, self.upper)

    def log_stretch(self, x: Rows) -> Float[Array, " n"]:
        """The log of the volume of x for each volume of unit coordinates."""
        linear, _, width = self._ends()
        z = self._straight(x)
        t, log = jnp.abs(z - self.centre) / self.scale, np.array(self.log)
        tails = jnp.where(log, t + 2 * jnp.log1p(jnp.exp(-t)) - math.log(2), 2 * jnp.log1p(t))
        logs = jnp.log(self.scale * width) + jnp.where(linear, 0, tails) + jnp.where(log, z, 0)
        return logs.sum(1)


@jit
def _location(z: Rows) -> tuple[Array, Array]:
    low, centre, high = jnp.quantile(z, jnp.array([0.1, 0.5, 0.9], z.dtype), axis=0)
    return centre, jnp.where(high > low, (high - low) / 2, 1)


class ChartedPrior(Prior):
    """A prior that can be drawn from and evaluated, and takes its unit coordinates from a chart."""

    chart: eqx.AbstractVar[Chart]

    @property
    def uniform_on_cube(self) -> bool:
        return False

    @property
    def log_scaled(self) -> tuple[bool, ...]:
        return self.chart.log

    @property
    def bounds(self) -> tuple[Float[Array, " d"], Float[Array, " d"]]:
        return self.chart.lower, self.chart.upper

    def to_unit(self, x: Rows) -> Rows:
        return self.chart.to_unit(x)

    def from_unit(self, unit: Rows) -> Rows:
        return self.chart.from_unit(unit)

    def unit_log_prob(self, unit: Rows) -> Float[Array, " n"]:
        x = self.from_unit(unit)
        return self._log_prob(x) + self.chart.log_stretch(x)
