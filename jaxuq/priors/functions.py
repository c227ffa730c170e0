"""Users' functions of one point, applied to rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxuq._jax import Packed
from jaxuq.priors.base import Rows

Test = Callable[[Float[Array, " d"]], Any]


def output_of(function: Any, name: str, dim: int) -> jax.ShapeDtypeStruct:
    """Trace `function` once, so that a mistake in it is reported under its own name."""
    if not callable(function):
        raise TypeError(f"`{name}` must be a function of one point, but is {function!r}.")
    try:
        return jax.eval_shape(lambda x: jnp.asarray(function(x)), jnp.zeros(dim))
    except (TypeError, ValueError) as error:
        raise TypeError(f"`{name}` must be a JAX function of {dim} numbers: {error}") from error


def as_test(function: Any, name: str, dim: int) -> Packed[Test]:
    """Hold a function that says whether a point is in a set, by one or several conditions."""
    dtype = output_of(function, name, dim).dtype
    if dtype != jnp.bool_:
        raise TypeError(f"`{name}` must return true or false, but returns {dtype}.")
    return Packed(function)


def passes(test: Packed[Test], x: Rows) -> Bool[Array, " n"]:
    function = test.unpack()
    return jax.vmap(lambda row: jnp.all(jnp.asarray(function(row))))(x)
