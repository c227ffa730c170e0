"""A simulated study of an oral dose in one compartment, for testing the whole workflow."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxuq._checks import as_count, as_key
from jaxuq.data.summary import Summary
from jaxuq.ensemble.evaluate import evaluate
from jaxuq.models.ode import ODEModel
from jaxuq.priors import LogBox, LogNormal, Prior, Product

TIMES = np.array([0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 12.0, 24.0])
NOISE = 0.1


def field(t: Any, y: Float[Array, " 2"], x: Float[Array, " 3"]) -> Float[Array, " 2"]:
    ka, ke, volume = x
    return jnp.stack([-ka * y[0], ka * y[0] / volume - ke * y[1]])


def _concentration(ys: Float[Array, "times 2"], x: Float[Array, " 3"]) -> Float[Array, " times"]:
    return ys[:, 1]


def model(ts: Any = TIMES, **options: Any) -> ODEModel:
    """The map from (ka, ke, volume) to the concentration at each time, after a unit dose."""
    return ODEModel(field, [1.0, 0.0], ts, observe=_concentration, **options)


def prior() -> Prior:
    """Wide ranges for the absorption rate, the elimination rate and the volume."""
    return Product(ka=LogBox(0.2, 12.0), ke=LogBox(0.02, 0.2), volume=LogBox(0.1, 2.0))


def population() -> Prior:
    """The truth that the studies are drawn from."""
    return LogNormal(np.log([1.5, 0.08, 0.5]), [0.4, 0.25, 0.2], names=prior().names)


def study(key: PRNGKeyArray, animals: int = 10) -> Summary:
    """The summary of `animals` different animals at each time, read with 10% assay noise."""
    animals, (draw_key, noise_key) = as_count(animals, "animals"), jax.random.split(as_key(key))
    curves, _ = evaluate(model(), population().sample(draw_key, animals * TIMES.size))
    true = np.diagonal(np.reshape(curves, (animals, TIMES.size, TIMES.size)), axis1=1, axis2=2)
    readings = true * (1 + NOISE * np.asarray(jax.random.normal(noise_key, true.shape)))
    return Summary(readings.mean(0), readings.std(0, ddof=1), animals, relative_noise=NOISE)
