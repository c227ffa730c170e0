"""Derivatives that stay finite where an operation's own is not, as that of y^0.7 is at zero.

A state that rests at zero has sensitivity zero, and the chain rule then gives ∞ × 0. The limit is
zero, so an infinite or undefined partial derivative counts as zero. If the state leaves zero at
once, that affects one stage of one step, and error control covers it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array


def with_finite_derivatives(function: Callable[..., Array]) -> Callable[..., Array]:
    """An elementwise function whose derivatives of every order are finite."""
    tamed: Any = jax.custom_jvp(lambda *operands: function(*operands))

    def rule(operands: Any, tangents: Any) -> tuple[Array, Array]:
        value = tamed(*operands)
        terms = [
            with_finite_derivatives(partial(_partial, function, place))(*operands) * tangent
            for place, tangent in enumerate(tangents)
            if type(tangent) is not SymbolicZero and tangent.dtype != jax.dtypes.float0
        ]
        return value, sum(terms, jnp.zeros_like(value))

    tamed.defjvp(rule, symbolic_zeros=True)
    return tamed


def _partial(function: Callable[..., Array], place: int, *operands: Array) -> Array:
    def along(a: Array) -> Array:
        return function(*operands[:place], a, *operands[place + 1 :])

    _, slope = jax.jvp(along, (operands[place],), (jnp.ones_like(operands[place]),))
    return jnp.where(jnp.isfinite(slope), slope, 0)
