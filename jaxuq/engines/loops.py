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
    """Like `run_while` for about `most` rounds at most, but differentiable in both modes.

    Two nested scans skip what is left once the batch has finished, and keep only their own states
    for the reverse pass. So memory and idle time grow as the square root of `most`.
    """

    def if_unfinished(inner: Callable[[T], T]) -> Callable[[T], T]:
        def maybe(state: T) -> T:
            return jax.lax.cond(any_in_batch(unfinished(state)), inner, lambda s: s, state)

        return jax.checkpoint(maybe)

    def repeat(inner: Callable[[T], T]) -> Callable[[T], T]:
        step, length = if_unfinished(inner), math.ceil(math.sqrt(most))
        return lambda state: jax.lax.scan(lambda s, _: (step(s), None), state, length=length)[0]

    return if_unfinished(repeat(repeat(body)))(state)


def fold_positive(body: Callable[[T, Array], T], state: T, values: Array) -> T:
    """Apply `body` with each value that is positive anywhere in the batch, with checkpoints."""

    @jax.checkpoint
    def maybe(state: T, value: Array) -> tuple[T, None]:
        return jax.lax.cond(any_in_batch(value > 0), body, lambda s, _: s, state, value), None

    return jax.checkpoint(lambda state: jax.lax.scan(maybe, state, values)[0])(state)
