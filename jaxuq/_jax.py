"""Small JAX tools that several parts of the package share."""

from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxuq._arrays import library
from jaxuq._checks import is_traced

T = TypeVar("T")

# NVIDIA cards otherwise multiply float32 matrices to about three digits.
matmul = partial(jnp.matmul, precision="highest")
einsum = partial(jnp.einsum, precision="highest")


class Packed(eqx.Module, Generic[T]):
    """Holds any function or PyTree so that only its arrays are leaves.

    A result that carries a model can then enter and leave a plain `jax.jit` or `jax.vmap`.
    """

    arrays: list[Array | None]
    others: tuple[Any, ...] = eqx.field(static=True)
    structure: Any = eqx.field(static=True)

    def __init__(self, tree: T) -> None:
        leaves, self.structure = jax.tree.flatten(tree)
        self.arrays = [leaf if eqx.is_array(leaf) else None for leaf in leaves]
        self.others = tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)

    def unpack(self) -> T:
        pairs = zip(self.arrays, self.others, strict=True)
        return jax.tree.unflatten(self.structure, [a if b is None else b for a, b in pairs])


def divide(numerator: ArrayLike, denominator: ArrayLike) -> Array:
    """Divide, giving zero with a finite derivative where the denominator is zero."""
    xp = library(numerator, denominator)
    nonzero = xp.not_equal(denominator, 0)
    return xp.where(nonzero, numerator / xp.where(nonzero, denominator, 1), 0)


def safe_sqrt(value: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The square root, with derivative zero at zero."""
    positive = value > 0
    return jnp.where(positive, jnp.sqrt(jnp.where(positive, value, 1)), 0)


def drive(keep_going: Callable[[T], Any], step: Callable[[T], T], state: T) -> T:
    """A while loop that stays in Python when it can, so that `step` may use threads."""
    while not is_traced(state):
        if not keep_going(state):
            return state
        state = step(state)
    return jax.lax.while_loop(keep_going, step, state)


def heaviest(weights: Float[Array, " n"], values: Array) -> Array:
    """`values[argmax(weights)]`, in a way that does not gather rows sharded over devices."""
    if jax.device_count() == 1:
        return values[weights.argmax()]
    places = jnp.arange(len(weights))
    first = jnp.min(places, where=weights == weights.max(), initial=len(weights))
    return jnp.where(jnp.expand_dims(places == first, range(1, values.ndim)), values, 0).sum(0)
