"""The uniform prior on an ℓp ball."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxuq._checks import as_count, as_scalar, require, require_fits
from jaxuq._compiled import jit
from jaxuq.priors.base import Prior, Rows, as_names, inside_cube
from jaxuq.priors.gamma import log_quantile, logit_cdf
from jaxuq.priors.sobol import sobol
from jaxuq.priors.special import log, probit


class Ball(Prior):
    """Uniform on the ℓp ball about the origin, or on its part in the positive orthant.

    `p` is any positive number, or `inf`. Points are drawn directly, in any dimension: independent
    values with density ∝ exp(-|g|ᵖ) give the direction, and their norm, which is independent of
    it, gives the radius.
    """

    radius: Float[Array, ""]
    p: float = eqx.field(static=True)
    positive: bool = eqx.field(static=True)
    names: tuple[str, ...] = eqx.field(static=True)

    def __init__(
        self,
        dim: int,
        radius: Any = 1.0,
        p: float = 2,
        positive: bool = False,
        *,
        names: Sequence[str] | None = None,
    ) -> None:
        dim = as_count(dim, "dim")
        require_fits((dim, dim), "dim")
        self.names = as_names(names, dim)
        radius = as_scalar(radius, "radius")
        self.radius = require(radius > 0, "`radius` must be positive.", radius)
        with jax.ensure_compile_time_eval():
            require(as_scalar(p, "p", finite=False) > 0, f"`p` must be positive, but is {p}.", p)
        self.p = float(p)
        self.positive = bool(positive)

    @property
    def bounds(self) -> tuple[Float[Array, " d"], Float[Array, " d"]]:
        upper = jnp.full(self.dim, self.radius)
        return (0 if self.positive else -1) * upper, upper

    def from_unit(self, unit: Rows) -> Rows:
        signed = unit if self.positive else 2 * unit - 1
        if self.p == math.inf:
            return self.radius * signed
        if self.p in (1, 2):
            return self._stretched(self._values(unit))
        share = inside_cube(jnp.abs(signed))
        log_powers = log_quantile(1 / self.p, log(share / (1 - share)))
        log_total = jax.nn.logsumexp(log_powers, -1, keepdims=True)
        log_sizes = log_powers / self.p + self._log_stretch(log_total)
        return self.radius * jnp.sign(signed) * jnp.exp(log_sizes)

    def _sobol_nodes(self, key: PRNGKeyArray, n: int) -> Rows:
        return _quick_nodes(self, key, n) if self.p in (1, 2) else super()._sobol_nodes(key, n)

    def _values(self, unit: Array) -> Array:
        """Values with density ∝ exp(-|g|ᵖ), where p is 1 or 2 and needs no table."""
        if self.p == 2:
            return probit((1 + unit) / 2 if self.positive else unit) / math.sqrt(2)
        signed = unit if self.positive else 2 * unit - 1
        return -jnp.sign(signed) * log(1 - inside_cube(jnp.abs(signed)))

    def _stretched(self, values: Rows) -> Rows:
        total = (jnp.abs(values) ** int(self.p)).sum(-1)
        log_total = log(jnp.maximum(total, jnp.finfo(total.dtype).tiny))
        return values * (self.radius * jnp.exp(self._log_stretch(log_total)))[:, None]

    def _log_stretch(self, log_total: Array) -> Array:
        """What takes values whose p-th powers have this sum to their place in the unit ball."""
        log_volume = -log(1 + jnp.exp(-logit_cdf(self.dim / self.p, log_total)))
        return log_volume / self.dim - log_total / self.p

    def to_unit(self, x: Rows) -> Rows:
        signed = x / self.radius
        if self.p != math.inf:
            log_powers = self._log_powers(x)
            log_norm = jax.nn.logsumexp(log_powers, -1, keepdims=True)
            log_volume = jnp.minimum(log_norm * self.dim / self.p, -jnp.finfo(x.dtype).epsneg)
            volume_logit = log_volume - jnp.log(-jnp.expm1(log_volume))
            log_powers += log_quantile(self.dim / self.p, volume_logit) - log_norm
            signed = jnp.sign(x) * jax.nn.sigmoid(logit_cdf(1 / self.p, log_powers))
        return signed if self.positive else (signed + 1) / 2

    def _log_powers(self, x: Rows) -> Rows:
        return self.p * jnp.log(jnp.maximum(jnp.abs(x) / self.radius, jnp.finfo(x.dtype).tiny))

    def _log_prob(self, x: Rows) -> Float[Array, " n"]:
        if self.p == math.inf:
            inside = jnp.all(jnp.abs(x) <= self.radius, -1)
        else:
            log_norm = jax.nn.logsumexp(self._log_powers(x), -1) / self.p
            inside = log_norm <= 4 * jnp.finfo(x.dtype).eps
        if self.positive:
            inside &= jnp.all(x >= 0, -1)
        side = self.radius * (1 if self.positive else 2)
        log_volume = self.dim * (jnp.log(side) + math.lgamma(1 + 1 / self.p))
        return jnp.where(inside, math.lgamma(1 + self.dim / self.p) - log_volume, -jnp.inf)


@partial(jit, static_argnums=2)
def _quick_nodes(ball: Ball, key: PRNGKeyArray, n: int) -> Rows:
    return ball._stretched(sobol(key, n, ball.dim, onto=ball._values))
