"""JAX's gathers, scatters and dynamic slices, on NumPy arrays of scalars."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn
from jax.lax import GatherScatterMode

from jaxuq.engines.fused import elementwise
from jaxuq.engines.fused import scalars as s
from jaxuq.engines.fused.arrays import Scalars, all_known, apply, from_values, result_shape
from jaxuq.engines.fused.scalars import Node, Scalar, Unsupported

MAX_TABLE = 1024


def _look_up(index: Scalars, size: int, entry: Callable[[int], Scalars]) -> Scalars:
    """`entry(index)`, with the index clipped below `size`, even if it is not yet known."""
    if index.ndim == 0 and all_known(index):
        return entry(int(min(max(index[()], 0), size - 1)))
    if size > MAX_TABLE:
        raise Unsupported(f"it looks up a table of {size:,} entries; the limit is {MAX_TABLE:,}")
    result = entry(0)
    if size * result.size > MAX_TABLE**2 // 4:
        raise Unsupported("it is too large: it looks up too many entries of a table")
    for number in range(1, size):
        reached = apply(functools.partial(s.compare, "le", float(number)), index)
        result = apply(s.where, reached, entry(number), result)
    return result


def _dynamic_slice(eqn: JaxprEqn, a: Scalars, *starts: Scalars) -> Scalars:
    for axis, (start, width) in enumerate(zip(starts, eqn.params["slice_sizes"], strict=True)):
        a = _look_up(start, a.shape[axis] - width + 1, functools.partial(_window, a, axis, width))
    return a


def _window(a: Scalars, axis: int, width: int, start: int) -> Scalars:
    return a.take(np.arange(start, start + width), axis)


def _dynamic_update_slice(eqn: JaxprEqn, a: Scalars, update: Scalars, *starts: Scalars) -> Scalars:
    corner = [_as_indices(eqn, start) for start in starts]
    corner = np.clip(np.array(corner, int), 0, np.subtract(a.shape, update.shape))
    a = a.copy()
    a[(*map(slice, corner, corner + update.shape), ...)] = update
    return a


def _as_indices(eqn: JaxprEqn, indices: Scalars) -> np.ndarray:
    if not all_known(indices):
        raise Unsupported(f"it uses `{eqn.primitive.name}` at indices that are not constant")
    return indices.astype(int)


def _places(
    whole: tuple[int, ...], part: tuple[int, ...], indices: np.ndarray, layout: Sequence[Any]
) -> tuple[np.ndarray, np.ndarray]:
    """Where each entry of a gathered or scattered part lies in the flattened whole.

    Windows are moved inside the whole, and the second result marks the entries that had to move.
    """
    part_window_axes, dropped, indexed, whole_batch_axes, index_batch_axes = layout
    grid = np.indices(part, sparse=True)
    batch = tuple(grid[axis] for axis in range(len(part)) if axis not in part_window_axes)
    window_axes = [a for a in range(len(whole)) if a not in (*dropped, *whole_batch_axes)]
    coordinates, widths = [np.zeros(part, int) for _ in whole], [1] * len(whole)
    for axis, part_axis in zip(window_axes, part_window_axes, strict=True):
        coordinates[axis] += grid[part_axis]
        widths[axis] = part[part_axis]
    for axis, index_axis in zip(whole_batch_axes, index_batch_axes, strict=True):
        coordinates[axis] += batch[index_axis]
    moved = np.zeros(part, bool)
    for number, axis in enumerate(indexed):
        start = indices[(*batch, number)]
        inside = np.clip(start, 0, whole[axis] - widths[axis])
        coordinates[axis] += inside
        moved |= inside != start
    return np.asarray(np.ravel_multi_index(coordinates, whole)), moved


def _gather(eqn: JaxprEqn, a: Scalars, indices: Scalars) -> Scalars:
    layout, fill = eqn.params["dimension_numbers"], eqn.params["fill_value"]
    pool = np.append(a, from_values([math.nan if fill is None else fill]))

    def at(indices: np.ndarray) -> Scalars:
        places, moved = _places(a.shape, result_shape(eqn), indices, layout)
        if eqn.params["mode"] == GatherScatterMode.FILL_OR_DROP:
            places = np.where(moved, a.size, places)
        return pool[places.ravel()].reshape(places.shape)

    if indices.shape[-1] != 1 or all_known(indices):
        return at(_as_indices(eqn, indices))
    # One place before the table and one after it stand for all the indices out of range.
    shifted = np.expand_dims(apply(lambda i: i + 1.0, indices)[..., 0], layout.offset_dims)
    axis = layout.start_index_map[0]
    if eqn.params["slice_sizes"][axis] == 1 and _can_be_loaded(np.moveaxis(a, axis, -1), indices):
        first, outside = (at(np.full(indices.shape, number)) for number in (0, -1))
        return apply(functools.partial(_load, a.shape[axis]), first, shifted, outside)
    size = a.shape[axis] + 2
    return _look_up(shifted, size, lambda number: at(np.full(indices.shape, number - 1)))


def _can_be_loaded(tables: Scalars, indices: Scalars) -> bool:
    """Whether each table is an array of the kernel, and all samples share the indices.

    So it is with the states at each stop, when the times of the readings are traced.
    """
    loads = (node for node in s.nodes_of(indices.flat) if node.op == "load")
    return all(load.args[0].place == "shared" for load in loads) and all(
        s.is_result_of("load", table[0])
        and table[0].args[0].place == "local"
        and all(s.is_load(a, table[0].args[0]) and a.args[1] == i for i, a in enumerate(table))
        for table in tables.reshape(-1, tables.shape[-1])
    )


def _load(size: int, first: Node, shifted: Scalar, outside: Scalar) -> Scalar:
    """The entry before `shifted` of the array that starts with `first`."""
    place = s.smaller(s.larger(shifted - 1.0, 0.0), size - 1.0)
    entry = first.args[0][int(place) if s.is_known(place) else Node("to_index", "index", place)]
    is_filled = s.is_known(outside)
    return s.where(s.compare("eq", place, shifted - 1.0), entry, outside) if is_filled else entry


def _scatter(
    combine: Callable[[Scalar, Scalar], Scalar],
    eqn: JaxprEqn,
    a: Scalars,
    indices: Scalars,
    updates: Scalars,
) -> Scalars:
    layout = eqn.params["dimension_numbers"]
    unknown = [c for c in range(indices.shape[-1]) if not all_known(indices[..., c])]
    if len(unknown) == 1:
        return _scatter_anywhere(combine, eqn, a, indices, updates, *unknown)
    places, moved = _places(a.shape, updates.shape, _as_indices(eqn, indices), layout)
    kept = (~moved | (eqn.params["mode"] == GatherScatterMode.CLIP)).ravel()
    arrivals = [[entry] for entry in a.flat]
    for place, update in zip(places.ravel()[kept], updates.ravel()[kept], strict=True):
        arrivals[place].append(update)
    merge = s.total if combine is s.add else functools.partial(functools.reduce, combine)
    return np.array(list(map(merge, arrivals)), object).reshape(a.shape)


def _scatter_anywhere(
    combine: Callable[[Scalar, Scalar], Scalar],
    eqn: JaxprEqn,
    a: Scalars,
    indices: Scalars,
    updates: Scalars,
    column: int,
) -> Scalars:
    """Try each value of the one `column` of the indices that is not known."""
    layout, clips = eqn.params["dimension_numbers"], eqn.params["mode"] == GatherScatterMode.CLIP
    size, result = a.shape[layout.scatter_dims_to_operand_dims[column]], a.flatten()
    if clips or size * updates.size > MAX_TABLE**2 // 4:
        raise Unsupported(f"it uses `{eqn.primitive.name}` at indices that are not constant")
    given, tried = np.expand_dims(indices[..., column], layout.update_window_dims), indices.copy()
    for number in range(size):
        tried[..., column] = number
        places, moved = _places(a.shape, updates.shape, tried.astype(int), layout)
        hits = np.broadcast_to(
            apply(functools.partial(s.compare, "eq", number), given), moved.shape
        )
        for place, hit, update in zip(places[~moved], hits[~moved], updates[~moved], strict=True):
            result[place] = s.where(hit, combine(result[place], update), result[place])
    return result.reshape(a.shape)


def _scatter_set(eqn: JaxprEqn, *operands: Scalars) -> Scalars:
    # `a.at[i].apply(f)` is this primitive too, with f as its rule.
    if eqn.params["update_jaxpr"] is not None:
        raise Unsupported("it uses `.at[...].apply`")
    return _scatter(lambda _, update: update, eqn, *operands)


RULES: dict[str, Callable[..., Any]] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "scatter": _scatter_set,
    **{
        f"scatter_{name}": functools.partial(_scatter, elementwise.RULES[name])
        for name in ("add", "sub", "mul", "min", "max")
    },
}
