"""Check and convert the arguments of a `Summary`."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxuq._arrays import in_numpy_if_eager, library
from jaxuq._checks import as_floats, as_vector, readable, require
from jaxuq.data.columns import per_group


def first_statistic(mean: Any, quantiles: Any) -> Array:
    """The means, or else some quantiles: whichever gives the shape of a summary."""
    if mean is not None:
        return as_floats(mean, "mean")
    if not isinstance(quantiles, Mapping) or not quantiles:
        raise TypeError("Give `mean` and `sd`, or `quantiles` such as {0.25: ..., 0.75: ...}.")
    return as_floats(next(iter(quantiles.values())), "quantiles")


def least_for_log(mean: Array, sd: Array, logged: np.ndarray) -> Float[Array, " r"]:
    """So far under the readings that only a solver's error or an exact zero lies below it."""
    least = jnp.exp(jnp.where(logged, mean - 10 - 6 * sd, 0))
    return jax.lax.stop_gradient(jnp.maximum(least, jnp.finfo(least.dtype).tiny) * logged)


def optional(array: Any) -> Array | None:
    return None if array is None else jax.device_put(array)


@in_numpy_if_eager
def zero_if_single(sd: Array, n: Array) -> tuple[Array, Array]:
    """`sd` without the NaNs of single readings, and which of its values are then valid."""
    xp = library(sd, n)
    sd = xp.where(xp.isnan(sd) & (n == 1), 0, sd)
    return sd, xp.isfinite(sd) & (sd >= 0)


def not_negative(value: Any, name: str, size: int) -> Float[Array, " r"]:
    vector = per_group(0.0 if value is None else value, name, size)
    return require(readable(vector) >= 0, f"`{name}` must not be negative.", vector)


def as_floor(value: Any) -> Float[Array, " 2"]:
    floor = as_vector(value, "error_floor")
    if floor.size > 2:
        raise ValueError("`error_floor` must be one number, or a pair for means and variances.")
    floor = require(readable(floor) >= 0, "`error_floor` must not be negative.", floor)
    return floor if floor.size == 2 else readable(floor) * np.array([1, 2], floor.dtype)
