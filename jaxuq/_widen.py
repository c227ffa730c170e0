"""Run a float32 program's function in float64, without running its Python under x64.

JAX remembers its conversion of a NumPy array by the array's identity, whatever the precision. A
function that closes over such an array therefore crashes if it is traced in both precisions.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

T = TypeVar("T")


def in_float64(function: Callable[..., T], *arguments: Any) -> T:
    """Trace `function` without x64, and evaluate that with every float32 widened. Needs x64."""
    arrays, others = eqx.partition(arguments, eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)
    with jax.enable_x64(False):
        shapes = [_shaped(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype)) for leaf in leaves]
        traced, results = jax.make_jaxpr(
            lambda *leaves: function(*eqx.combine(structure.unflatten(leaves), others)),
            return_shape=True,
        )(*shapes)
    return jax.tree.unflatten(jax.tree.structure(results), _evaluate(traced, leaves))


def _evaluate(traced: Any, arguments: Sequence[Any]) -> list[Any]:
    jaxpr, constants = getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(variable: Any) -> Any:
        value = variable.val if isinstance(variable, Literal) else values[variable]
        xp = jnp if isinstance(value, jax.Array) else np
        like: Any = variable.aval
        return xp.array(value, _widened(like.dtype))

    for equation in jaxpr.eqns:
        inputs = list(map(read, equation.invars))
        if "call_jaxpr" in equation.params:
            # A custom derivative's rule is Python too, so the function stands without it.
            outputs = _evaluate(equation.params["call_jaxpr"], inputs)
        else:
            params = {name: _widened(value) for name, value in equation.params.items()}
            outputs = equation.primitive.bind(*inputs, **params)
            outputs = outputs if equation.primitive.multiple_results else [outputs]
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _widened(value: Any) -> Any:
    """A parameter of an equation, which may be a type, a loop's body or a tuple of branches."""
    if isinstance(value, np.dtype):
        return np.dtype(np.float64) if value == np.float32 else value
    if type(value) is tuple:
        return tuple(map(_widened, value))
    if not hasattr(value, "eqns"):
        return value
    inputs = getattr(value, "jaxpr", value).invars
    shapes = [_shaped(variable.aval, _widened(variable.aval.dtype)) for variable in inputs]
    traced = jax.make_jaxpr(lambda *arguments: _evaluate(value, arguments))(*shapes)
    return traced if hasattr(value, "consts") else traced.jaxpr


def _shaped(like: Any, dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(like.shape, dtype)
