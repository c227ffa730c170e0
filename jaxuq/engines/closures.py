"""Make what a function closes over visible to a custom derivative rule."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax.core import eval_jaxpr


class Traced(eqx.Module):
    """A function of arrays, traced once, whose leaves are the arrays that it closed over.

    Unlike `eqx.filter_closure_convert`, it accepts arguments of another sharding or weak type.
    """

    constants: list[Any]
    jaxpr: Any = eqx.field(static=True)
    structure: Any = eqx.field(static=True)

    def __init__(self, function: Callable[..., Any], *examples: Any) -> None:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
        self.constants, self.jaxpr = list(closed.consts), closed.jaxpr
        self.structure = jax.tree.structure(shapes)

    def __call__(self, *arguments: Any) -> Any:
        results = eval_jaxpr(self.jaxpr, self.constants, *arguments)
        return jax.tree.unflatten(self.structure, results)


def frozen(tree: Any) -> Any:
    """`stop_gradient` on a PyTree's arrays."""
    return jax.tree.map(lambda a: jax.lax.stop_gradient(a) if eqx.is_array(a) else a, tree)
