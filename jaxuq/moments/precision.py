"""Do in float64 what float32 cannot, without changing JAX's settings outside the call."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxuq._checks import is_transformed

T = TypeVar("T")


def can_widen(u: jax.Array, *arguments: Any) -> bool:
    """Whether the outputs `u` are float32, and the call is eager.

    Under a transformation the caller's trace is lowered later, outside any `jax.enable_x64`.
    """
    return u.dtype == jnp.float32 and not is_transformed(u, arguments)


def call_kernel(kernel: Callable[..., T], *arguments: Any, widen: bool) -> T:
    """Call a kernel whose static argument `widen` tells it to cast its inputs to float64."""
    if not widen:
        return kernel(*arguments, widen=False)
    with jax.enable_x64(True):
        return kernel(*arguments, widen=True)


def cast(tree: T, dtype: Any) -> T:
    """Give every floating-point array this type."""
    return jax.tree.map(
        lambda leaf: leaf.astype(dtype) if eqx.is_inexact_array(leaf) else leaf, tree
    )
