"""While loops that run a whole `vmap` batch in step, and leave the masking to their bodies."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool

T = TypeVar("T")


@custom_vmap
def any_in_batch(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """Whether `flag` holds for any member of the enclosing `vmap`s."""
    return flag


@any_in_batch.def_vmap
def _any_in_batch_rule(size: int, batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return any_in_batch(flag.any()), False


def select(flag: Bool[Array, ""], chosen: T, otherwise: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), chosen, otherwise)


def run_while(unfinished: Callable[[T], Array], body: Callable[[T], T], state: T) -> T:
    """Apply `body` until the whole batch has finished. It must leave a finished state alone."""
    return jax.lax.while_loop(lambda state: any_in_batch(unfinished(state)), body, state)


def run_reversibly(
    unfinished: Callable[[T], Array], body: Callable[[T], T], state: T, most: int
) -> T:
    """Like `run_while` for `most` rounds at most, but differentiable in both modes.

    Three nested scans skip what is left once the batch has finished, and keep only their own
    states for the reverse pass. So memory and idle time grow as the cube root of `most`.
    """
    length = math.ceil(most ** (1 / 3))

    def repeat(inner: Callable[[T], T]) -> Callable[[T], T]:
        def unless_finished(state: T, _: None) -> tuple[T, None]:
            return jax.lax.cond(any_in_batch(unfinished(state)), inner, lambda s: s, state), None

        return lambda state: jax.lax.scan(jax.checkpoint(unless_finished), state, length=length)[0]

    return repeat(repeat(repeat(body)))(state)
