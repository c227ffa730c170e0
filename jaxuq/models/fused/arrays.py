"""JAX's primitives that move or combine entries, on NumPy arrays of scalars."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jaxuq.models.fused import elementwise
from jaxuq.models.fused import scalars as s
from jaxuq.models.fused.scalars import Scalar, Unsupported

Scalars: TypeAlias = np.ndarray

MAX_PRODUCTS = 200_000
MAX_TABLE = 1024


def from_values(values: Any) -> Scalars:
    values = np.asarray(values)
    return (values if values.dtype == bool else values.astype(float)).astype(object)


def apply(rule: Callable[..., Scalar], *arrays: Scalars) -> Scalars:
    return np.asarray(np.frompyfunc(rule, len(arrays), 1)(*arrays), object)


def all_known(*arrays: Scalars) -> bool:
    return all(all(map(s.is_known, array.flat)) for array in arrays)


def bind(eqn: JaxprEqn, *arrays: np.ndarray) -> Any:
    """Have JAX evaluate an equation on numbers."""
    with jax.ensure_compile_time_eval():
        return eqn.primitive.bind(*arrays, **eqn.params)


def typed(array: Scalars, variable: Any) -> np.ndarray:
    return array.astype(variable.aval.dtype)


def _broadcast(eqn: JaxprEqn, a: Scalars) -> Scalars:
    shape, kept = eqn.params["shape"], eqn.params["broadcast_dimensions"]
    sides = dict(zip(kept, a.shape, strict=True))
    return np.broadcast_to(a.reshape([sides.get(axis, 1) for axis in range(len(shape))]), shape)


def _slice(eqn: JaxprEqn, a: Scalars) -> Scalars:
    strides = eqn.params["strides"] or [1] * a.ndim
    return a[(*map(slice, eqn.params["start_indices"], eqn.params["limit_indices"], strides), ...)]


def _reshape(eqn: JaxprEqn, a: Scalars) -> Scalars:
    order = eqn.params.get("dimensions")
    return (a if order is None else a.transpose(order)).reshape(eqn.outvars[0].aval.shape)  # pyright: ignore[reportAttributeAccessIssue]


def _iota(eqn: JaxprEqn) -> Scalars:
    return from_values(np.indices(eqn.params["shape"])[eqn.params["dimension"]])


def _pad(eqn: JaxprEqn, a: Scalars, value: Scalars) -> Scalars:
    for axis, (low, high, between) in enumerate(eqn.params["padding_config"]):
        a = np.moveaxis(a, axis, 0)
        places = low + (between + 1) * np.arange(len(a))
        size = low + high + len(a) + between * max(len(a) - 1, 0)
        inside = (places >= 0) & (places < size)
        padded = np.full((size, *a.shape[1:]), value)
        padded[places[inside]] = a[inside]
        a = np.moveaxis(padded, 0, axis)
    return a


def _look_up(index: Scalars, size: int, entry: Callable[[int], Scalars]) -> Scalars:
    """`entry(index)` for an index that is known only when the kernel runs."""
    if size > MAX_TABLE:
        raise Unsupported(f"it looks up a table of {size:,} entries; the limit is {MAX_TABLE:,}")
    result = entry(0)
    for number in range(1, size):
        reached = apply(functools.partial(s.compare, "le", float(number)), index)
        result = apply(s.where, reached, entry(number), result)
    return result


def _dynamic_slice(eqn: JaxprEqn, a: Scalars, *starts: Scalars) -> Scalars:
    for axis, (start, width) in enumerate(zip(starts, eqn.params["slice_sizes"], strict=True)):
        last = a.shape[axis] - width
        window = functools.partial(_window, a, axis, width)
        known = all_known(start)
        a = (
            window(int(min(max(start[()], 0), last)))
            if known
            else _look_up(start, last + 1, window)
        )
    return a


def _window(a: Scalars, axis: int, width: int, start: int) -> Scalars:
    return a.take(range(start, start + width), axis)


def _dynamic_update_slice(eqn: JaxprEqn, a: Scalars, update: Scalars, *starts: Scalars) -> Scalars:
    _require_known(eqn, *starts)
    corner = np.clip(np.array(starts, int), 0, np.subtract(a.shape, update.shape))
    a = a.copy()
    a[(*map(slice, corner, corner + update.shape), ...)] = update
    return a


def _require_known(eqn: JaxprEqn, *indices: Scalars) -> None:
    if not all_known(*indices):
        raise Unsupported(f"it uses `{eqn.primitive.name}` at indices that are not constant")


def _positions(a: Scalars) -> np.ndarray:
    """Number the entries from 1, so that JAX can show where an operation puts each of them."""
    return np.arange(1, a.size + 1, dtype=np.float32).reshape(a.shape)


def _gather(eqn: JaxprEqn, a: Scalars, indices: Scalars) -> Scalars:
    fill = eqn.params.get("fill_value")
    pool = np.concatenate([from_values([math.nan if fill is None else fill]), a.ravel()])
    numbered = eqn.replace(params=eqn.params | {"fill_value": 0})

    def at(indices: Scalars) -> Scalars:
        sources = np.asarray(bind(numbered, _positions(a), typed(indices, eqn.invars[1])), int)
        return pool[sources.ravel()].reshape(sources.shape)

    if all_known(indices) or indices.shape[-1] > 1:
        _require_known(eqn, indices)
        return at(indices)
    layout = eqn.params["dimension_numbers"]
    # One place before the table and one after it stand for all indices out of range.
    shifted = np.expand_dims(apply(lambda i: i + 1.0, indices)[..., 0], layout.offset_dims)
    size = a.shape[layout.start_index_map[0]] + 2
    return _look_up(shifted, size, lambda number: at(np.full(indices.shape, number - 1)))


def _scatter(
    combine: Callable[[Scalar, Scalar], Scalar],
    eqn: JaxprEqn,
    a: Scalars,
    indices: Scalars,
    updates: Scalars,
) -> Scalars:
    _require_known(eqn, indices)

    def spread(values: jax.Array) -> jax.Array:
        zeros, where = np.zeros(a.shape, np.float32), typed(indices, eqn.invars[1])
        layout, mode = eqn.params["dimension_numbers"], eqn.params["mode"]
        return jax.lax.scatter_add(zeros, where, values, layout, mode=mode)

    # The transpose carries each target's position back to the updates that land on it.
    with jax.ensure_compile_time_eval():
        (targets,) = jax.jit(jax.linear_transpose(spread, _positions(updates)))(_positions(a))
    result = a.flatten()
    for target, update in zip(np.asarray(targets, int).flat, updates.flat, strict=True):
        if target:
            result[target - 1] = combine(result[target - 1], update)
    return result.reshape(a.shape)


def _grouped(a: Scalars, *groups: Any) -> Scalars:
    """Flatten each group of axes to one, with the axes that are in no group last."""
    named = [axis for group in groups for axis in group]
    rest = [axis for axis in range(a.ndim) if axis not in named]
    sizes = [math.prod(a.shape[axis] for axis in group) for group in (*groups, rest)]
    return a.transpose(named + rest).reshape(sizes)


def _dot(eqn: JaxprEqn, a: Scalars, b: Scalars) -> Scalars:
    summed, batched = eqn.params["dimension_numbers"]
    a = _grouped(apply(elementwise.as_real, a), batched[0], summed[0])
    b = _grouped(apply(elementwise.as_real, b), batched[1], summed[1])
    in_a, in_b = (~apply(s.is_zero, side).astype(bool) for side in (a, b))
    if (products := int((in_a.sum(2) * in_b.sum(2)).sum())) > MAX_PRODUCTS:
        raise Unsupported(f"it is too large: one matrix product has {products:,} terms")
    result = np.empty((len(a), a.shape[2], b.shape[2]), object)
    for batch, i, j in np.ndindex(result.shape):
        terms = np.flatnonzero(in_a[batch, :, i] & in_b[batch, :, j])
        result[batch, i, j] = s.total(map(s.multiply, a[batch, terms, i], b[batch, terms, j]))
    return result.reshape(eqn.outvars[0].aval.shape)  # pyright: ignore[reportAttributeAccessIssue]


def _reduce(name: str, eqn: JaxprEqn, a: Scalars) -> Scalars:
    rule, empty = elementwise.REDUCTIONS[name]
    columns = _grouped(a, eqn.params["axes"]).T
    result = np.full(len(columns), empty, object)
    for i, column in enumerate(columns if a.size else ()):
        result[i] = s.total(column) if name == "sum" else functools.reduce(rule, column)
    return result.reshape(eqn.outvars[0].aval.shape)  # pyright: ignore[reportAttributeAccessIssue]


def _accumulate(name: str, eqn: JaxprEqn, a: Scalars) -> Scalars:
    axis = eqn.params["axis"]
    flipped = (axis,) if eqn.params["reverse"] else ()
    rule = np.frompyfunc(elementwise.REDUCTIONS[name][0], 2, 1)
    return np.flip(rule.accumulate(np.flip(a, flipped), axis), flipped)


def _unstack(eqn: JaxprEqn, a: Scalars) -> list[Scalars]:
    a = np.moveaxis(a, eqn.params["axis"], 0)
    return [a[i, ...] for i in range(len(a))]


def _split(eqn: JaxprEqn, a: Scalars) -> list[Scalars]:
    return np.split(a, np.cumsum(eqn.params["sizes"])[:-1], eqn.params["axis"])


RULES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "reshape": _reshape,
    "squeeze": lambda eqn, a: a.squeeze(tuple(eqn.params["dimensions"])),
    "transpose": lambda eqn, a: a.transpose(eqn.params["permutation"]),
    "rev": lambda eqn, a: np.flip(a, tuple(eqn.params["dimensions"])),
    "tile": lambda eqn, a: np.tile(a, eqn.params["reps"]),
    "concatenate": lambda eqn, *parts: np.concatenate(parts, eqn.params["dimension"]),
    "stack": lambda eqn, *parts: np.stack(parts, eqn.params["axis"]),
    "unstack": _unstack,
    "split": _split,
    "iota": _iota,
    "pad": _pad,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "scatter": functools.partial(_scatter, lambda _, update: update),
    "dot_general": _dot,
    **{
        f"scatter_{name}": functools.partial(_scatter, elementwise.RULES[name])
        for name in ("add", "sub", "mul", "min", "max")
    },
    **{f"reduce_{name}": functools.partial(_reduce, name) for name in elementwise.REDUCTIONS},
    **{
        f"cum{name}": functools.partial(_accumulate, name) for name in ("sum", "prod", "max", "min")
    },
}
