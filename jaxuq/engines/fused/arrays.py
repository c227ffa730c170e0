"""JAX's primitives that move or combine entries, on NumPy arrays of scalars."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from jax.extend.core import JaxprEqn

from jaxuq.engines.fused import elementwise
from jaxuq.engines.fused import scalars as s
from jaxuq.engines.fused.scalars import Scalar, Unsupported

Scalars: TypeAlias = np.ndarray

MAX_PRODUCTS = 50_000


def from_values(values: Any) -> Scalars:
    values = np.asarray(values)
    return (values if values.dtype == bool else values.astype(float)).astype(object)


def apply(rule: Callable[..., Scalar], *arrays: Scalars) -> Scalars:
    return np.asarray(np.frompyfunc(rule, len(arrays), 1)(*arrays), object)


def all_known(*arrays: Scalars) -> bool:
    return all(all(map(s.is_known, array.flat)) for array in arrays)


def result_shape(eqn: JaxprEqn) -> tuple[int, ...]:
    made: Any = eqn.outvars[0].aval
    return made.shape


def _broadcast(eqn: JaxprEqn, a: Scalars) -> Scalars:
    shape, kept = eqn.params["shape"], eqn.params["broadcast_dimensions"]
    sides = dict(zip(kept, a.shape, strict=True))
    return np.broadcast_to(a.reshape([sides.get(axis, 1) for axis in range(len(shape))]), shape)


def _slice(eqn: JaxprEqn, a: Scalars) -> Scalars:
    strides = eqn.params["strides"] or [1] * a.ndim
    return a[(*map(slice, eqn.params["start_indices"], eqn.params["limit_indices"], strides), ...)]


def _reshape(eqn: JaxprEqn, a: Scalars) -> Scalars:
    order = eqn.params.get("dimensions")
    return (a if order is None else a.transpose(order)).reshape(result_shape(eqn))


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


def _grouped(a: Scalars, *groups: Any) -> Scalars:
    """Flatten each group of axes to one, with the axes that are in no group last."""
    named = [axis for group in groups for axis in group]
    rest = [axis for axis in range(a.ndim) if axis not in named]
    sizes = [math.prod(a.shape[axis] for axis in group) for group in (*groups, rest)]
    return a.transpose(named + rest).reshape(sizes)


def _dot(eqn: JaxprEqn, a: Scalars, b: Scalars) -> Scalars:
    if eqn.params["preferred_element_type"] == np.bool_:
        raise Unsupported("it multiplies matrices of booleans")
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
    return result.reshape(result_shape(eqn))


def _reduce(name: str, eqn: JaxprEqn, a: Scalars) -> Scalars:
    rule, empty = elementwise.REDUCTIONS[name]
    if name in elementwise.LOGIC and not all(map(s.is_bool, a.flat)):
        raise Unsupported("it combines the bits of integers")
    columns = _grouped(a, eqn.params["axes"]).T
    result = np.full(len(columns), empty, object)
    for i, column in enumerate(columns if a.size else ()):
        result[i] = s.total(column) if name == "sum" else s.combined(rule, column)
    return result.reshape(result_shape(eqn))


def _locate(beats: Callable[[Scalar, Scalar], Scalar], eqn: JaxprEqn, a: Scalars) -> Scalars:
    """The position of the first extreme entry, or of the first NaN."""

    def position(column: Scalars) -> Scalar:
        place, best = 0.0, column[0]
        for i, entry in enumerate(column[1:], 1):
            first_nan = s.both(s.compare("ne", entry, entry), s.compare("eq", best, best))
            wins = s.either(beats(entry, best), first_nan)
            place, best = s.where(wins, float(i), place), s.where(wins, entry, best)
        return place

    columns = _grouped(apply(elementwise.as_real, a), eqn.params["axes"]).T
    return np.array(list(map(position, columns)), object).reshape(result_shape(eqn))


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
    "dot_general": _dot,
    "argmax": functools.partial(_locate, operator.gt),
    "argmin": functools.partial(_locate, operator.lt),
    **{f"reduce_{name}": functools.partial(_reduce, name) for name in elementwise.REDUCTIONS},
    **{
        f"cum{name}": functools.partial(_accumulate, name) for name in ("sum", "prod", "max", "min")
    },
}
