"""Refuse a constant index that is out of range. JAX would clamp it, or drop the update."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal
from jax.lax import GatherScatterMode

from jaxuq._checks import is_traced


class OutOfRangeError(IndexError, ValueError):
    """A model reads or writes past the end of an array."""


def _broadcast(value: Any, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    new_axes = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(value, new_axes), shape)


# The operations by which indexing gets from the user's numbers to positions.
_RULES: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, **_: a + b,
    "sub": lambda a, b, **_: a - b,
    "mul": lambda a, b, **_: a * b,
    "lt": lambda a, b, **_: a < b,
    "select_n": lambda which, *cases, **_: np.choose(which, cases),
    "convert_element_type": lambda a, new_dtype, **_: a.astype(new_dtype),
    "broadcast_in_dim": _broadcast,
    "iota": lambda shape, dimension, **_: np.indices(shape)[dimension],
    "concatenate": lambda *parts, dimension, **_: np.concatenate(parts, dimension),
    "stack": lambda *parts, axis, **_: np.stack(parts, axis),
    "squeeze": lambda a, dimensions, **_: np.squeeze(a, dimensions),
}


def require_in_range(closed: Any, arrays: Sequence[Any], names: list[str], function: str) -> None:
    """Check a closed jaxpr whose inputs are `arrays`, and then arguments with these `names`."""
    labels = dict(zip(closed.jaxpr.invars[len(arrays) :], names, strict=True))
    _check(closed, arrays, labels, function)


def _check(closed: Any, inputs: Sequence[Any], labels: dict[Any, str], function: str) -> list[Any]:
    """Follow the constant integers through a jaxpr, and give those among its results."""
    jaxpr = getattr(closed, "jaxpr", closed)
    given = [
        *zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=False),
        *zip(jaxpr.invars, inputs, strict=False),
    ]
    known = {
        var: np.asarray(a)
        for var, a in given
        if _is_whole(var) and not is_traced(a) and a is not None
    }

    def read(variable: Any) -> Any:
        return np.asarray(variable.val) if isinstance(variable, Literal) else known.get(variable)

    for eqn in jaxpr.eqns:
        name, values = eqn.primitive.name, list(map(read, eqn.invars))
        for axis, positions, extent in _accesses(eqn, values):
            array, shape = eqn.invars[0], eqn.invars[0].aval.shape
            size = shape[axis]
            if (wrong := positions[(positions < 0) | (positions + extent > size)]).size:
                # A negative index has had the size added to it.
                index = wrong[0] - size if wrong[0] < 0 else wrong[0] + extent - 1
                label = "an array" if isinstance(array, Literal) else labels.get(array, "an array")
                raise OutOfRangeError(
                    f"{function} uses index {index}, which is out of range for axis {axis} of "
                    f"{label} with shape {shape}."
                )
        if name in ("jit", "pjit"):
            results = _check(eqn.params["jaxpr"], values, {}, function)
            known.update(zip(eqn.outvars, results, strict=True))
        elif name in _RULES and _is_whole(eqn.outvars[0]) and all(v is not None for v in values):
            known[eqn.outvars[0]] = np.asarray(_RULES[name](*values, **eqn.params))
        else:
            for inner in (*eqn.params.values(), *eqn.params.get("branches", ())):
                if hasattr(inner, "eqns"):
                    _check(inner, (), {}, function)
    return list(map(read, jaxpr.outvars))


def _is_whole(variable: Any) -> bool:
    return getattr(getattr(variable.aval, "dtype", None), "kind", None) in ("b", "i", "u")


def _accesses(eqn: Any, values: list[Any]) -> list[tuple[int, np.ndarray, int]]:
    """For each axis with constant positions: the axis, the positions, and the entries at each."""
    name, params = eqn.primitive.name, eqn.params
    if name == "dynamic_slice":
        starts = enumerate(zip(values[1:], params["slice_sizes"], strict=True))
        return [(axis, at.ravel(), extent) for axis, (at, extent) in starts if at is not None]
    if name != "gather" and not name.startswith("scatter") or values[1] is None:
        return []
    # A user who asks to clip, or gives a value to fill with, means to go past the end.
    fill = params.get("fill_value")
    if params["mode"] == GatherScatterMode.CLIP or fill is not None and not math.isnan(fill):
        return []
    numbers = params["dimension_numbers"]
    axes = numbers.start_index_map if name == "gather" else numbers.scatter_dims_to_operand_dims
    return [(axis, values[1][..., column].ravel(), 1) for column, axis in enumerate(axes)]
