"""Skip rare work when none of the samples that run in lockstep needs it.

Under `vmap`, a `cond` on one sample's flag runs both branches. `anywhere` gives one flag for the
whole batch, so a `cond` on it stays a branch, under XLA and in the fused kernel.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jaxtyping import Array, Bool

T = TypeVar("T")

_anywhere = Primitive("anywhere")
_anywhere.def_impl(jnp.any)
_anywhere.def_abstract_eval(lambda flags: ShapedArray((), bool))
mlir.register_lowering(_anywhere, mlir.lower_fun(jnp.any, multiple_results=False))
batching.primitive_batchers[_anywhere] = lambda flags, _: (_anywhere.bind(*flags), None)


def where_needed(needed: Bool[Array, ""], compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` for the samples that need it, and `otherwise` for the rest."""

    def for_some() -> Any:
        return jax.tree.map(lambda new, old: jnp.where(needed, new, old), compute(), otherwise)

    return jax.lax.cond(_anywhere.bind(needed), for_some, lambda: otherwise)
