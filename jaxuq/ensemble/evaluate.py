"""Run a model on rows of inputs."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxuq.ensemble.ensemble import Model


@eqx.filter_jit
def evaluate(model: Model, x: Float[Array, "n d"]) -> tuple[Float[Array, "n q"], Bool[Array, " n"]]:
    """The model's flat output for each row, zero where it failed, and which rows succeeded."""
    u = jax.vmap(lambda row: jnp.ravel(jnp.asarray(model(row), x.dtype)))(x)
    ok = jnp.isfinite(u).all(1)
    return jnp.where(ok[:, None], u, 0), ok
