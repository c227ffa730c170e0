"""Weighted inputs with their outputs."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxuq._checks import as_rows, as_scalar, as_vector, is_traced, require
from jaxuq._jax import Packed, divide
from jaxuq.priors.base import Prior, default_names

Model = Callable[[Float[Array, " d"]], Any]


class Ensemble(eqx.Module):
    """Nodes `x` of a prior, the outputs `u` of a model there, and the nodes' `weights`.

    `push_forward` makes one, and any outside simulator's arrays will do too. A node whose input
    or output is not finite has failed: `ok` is false, and its weight and its row of `u` are zero.
    `dropped_mass` is the share of the prior lost that way, and more than `max_dropped` is an error.
    """

    x: Float[Array, "n d"]
    u: Float[Array, "n q"]
    weights: Float[Array, " n"]
    ok: Bool[Array, " n"]
    dropped_mass: Float[Array, ""]
    prior: Prior | None
    _model: Packed[Model | None]

    def __init__(
        self,
        x: Any,
        u: Any,
        weights: Any = None,
        *,
        prior: Prior | None = None,
        model: Model | None = None,
        max_dropped: float = 0.05,
    ) -> None:
        x, u = as_rows(x, "x", finite=False), as_rows(u, "u", finite=False)
        if len(u) != len(x):
            raise ValueError(
                f"`u` has {len(u)} rows, but `x` has {len(x)}: give one for each node."
            )
        if weights is not None:
            weights = _as_weights(weights, len(x))
        if prior is not None and not isinstance(prior, Prior):
            raise TypeError(f"`prior` must be a prior, such as a Box, but is {prior!r}.")
        if prior is not None and prior.dim != x.shape[1]:
            raise ValueError(f"`prior` has {prior.dim} inputs, but `x` has {x.shape[1]} columns.")
        if model is not None and not callable(model):
            raise TypeError(f"`model` must be a function of x, but is {model!r}.")
        self.x, self.prior, self._model = x, prior, Packed(model)
        self.u, weights, self.ok, self.dropped_mass = _drop_failures(x, u, weights)
        share = "Too much" if is_traced(self.dropped_mass) else f"{float(self.dropped_mass):.1%}"
        self.weights = require(
            (self.dropped_mass <= as_scalar(max_dropped, "max_dropped")) & self.ok.any(),
            f"{share} of the prior lies on nodes whose `x` or `u` is not finite. Dropping them "
            f"changes the prior; raise `max_dropped` from {max_dropped} to accept that.",
            weights,
        )

    @property
    def model(self) -> Model | None:
        """The function that gave `u`, if known."""
        return self._model.unpack()

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the inputs."""
        return default_names(self.x.shape[-1]) if self.prior is None else self.prior.names


def _as_weights(weights: Any, n: int) -> Float[Array, " n"]:
    weights = as_vector(weights, "weights")
    if weights.size != n:
        raise ValueError(f"`weights` has {weights.size} values, but `x` has {n} rows.")
    weights = require(weights >= 0, "`weights` must not be negative.", weights)
    return require(weights.max() > 0, "`weights` are all zero.", weights)


@jax.jit
def _drop_failures(x: Array, u: Array, weights: Array | None) -> tuple[Array, Array, Array, Array]:
    ok = jnp.isfinite(x).all(1) & jnp.isfinite(u).all(1)
    weights = jnp.ones(len(u), u.dtype) if weights is None else weights.astype(u.dtype)
    kept = jnp.where(ok, weights, 0)
    dropped = jnp.where(ok, 0, weights).sum() / weights.sum()
    return jnp.where(ok[:, None], u, 0), divide(kept, kept.sum()), ok, dropped
