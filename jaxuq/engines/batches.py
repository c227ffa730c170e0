"""Run a function of one row on many rows with XLA, a vmapped group of rows at a time."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxuq._compiled import jit
from jaxuq.engines.status import SolveStatus

Backend = Literal["diffrax", "fused"]
Row = Callable[[Float[Array, " d"]], tuple[Float[Array, " q"], Int[Array, ""]]]
"""A PyTree that takes one input to its outputs, NaN on failure, and its `SolveStatus`."""
Results = tuple[Float[Array, "n q"], Int[Array, " n"]]

# The name of the JAX primitive that solves an ODE model on rows.
SOLVE_ROWS = "solve_rows"

_NUMBERS_PER_BLOCK = 2**17
_MOST_GROUPS_PER_BLOCK = 64


class Kernel(NamedTuple):
    """What an engine gives the eager driver. On the CPU, `call` takes and gives NumPy arrays.

    `call` runs up to `most` rows on one core or device, and does best on a multiple of `group`.
    """

    call: Callable[[Any], tuple[Any, Any]]
    group: int
    most: int
    outputs: int
    backend: Backend | None


def nudge(array: Any, xp: Any, row_axes: int = 0) -> Any:
    """The probe's direction in one input: in proportion to each entry, with irregular signs."""
    shape = array.shape[row_axes:]
    signs = xp.cos(1 + 2.4 * xp.arange(math.prod(shape))).reshape(shape)
    return (signs * xp.where(array == 0, 1, array)).astype(array.dtype)


def xla_kernel(row: Row, rows: Any, outputs: int, group: int, backend: Backend | None) -> Kernel:
    """A kernel for inputs like `rows`. It pads them to one shape, and so compiles once."""
    on_cpu, x64 = isinstance(rows, np.ndarray), jax.config.read("jax_enable_x64")
    fitting = _NUMBERS_PER_BLOCK // (group * (rows.shape[1] + outputs))
    most = group * min(max(fitting, 1), _MOST_GROUPS_PER_BLOCK if on_cpu else 1)

    def call(x: Any) -> tuple[Any, Any]:
        groups = -(-len(x) // group)
        # A new thread does not inherit the caller's `jax.enable_x64` context. The caller's own
        # thread enters none, since Ctrl-C could stop it from leaving.
        with nullcontext() if jax.config.read("jax_enable_x64") == x64 else jax.enable_x64(x64):
            if on_cpu:
                block: Any = np.empty((most, x.shape[1]), x.dtype)
                block[: len(x)], block[len(x) : groups * group] = x, x[-1:]
            else:
                block = jnp.pad(x, ((0, most - len(x)), (0, 0)), mode="edge")
            results = _run_block(row, group, block, np.int32(groups))
            u, status = map(np.asarray, results) if on_cpu else results
            return u[: len(x)], status[: len(x)]

    return Kernel(call, group, most, outputs, backend)


def _run_group(row: Row, x: Float[Array, "size d"]) -> Results:
    # A batch axis of one would still turn slices into gathers.
    if len(x) == 1:
        return jax.tree.map(lambda leaf: leaf[None], row(x[0]))
    return jax.vmap(row)(x)


@partial(jit, static_argnums=1)
def _run_block(row: Row, size: int, x: Float[Array, "rows d"], groups: Any) -> Results:
    """Run the first `groups` groups of `size` rows. One compilation serves any number of them."""
    run_group = jax.jit(partial(_run_group, row), inline=True)

    def run(index: Array, results: Results) -> Results:
        new = run_group(jax.lax.dynamic_slice_in_dim(x, index * size, size))
        put = partial(jax.lax.dynamic_update_slice_in_dim, start_index=index * size, axis=0)
        return jax.tree.map(put, results, new)

    shapes = run_group.eval_shape(x[:size])
    empty = jax.tree.map(lambda leaf: jnp.zeros((len(x), *leaf.shape[1:]), leaf.dtype), shapes)
    return jax.lax.fori_loop(0, groups, run, empty)


@partial(jit, static_argnums=1)
def run_all(row: Row, size: int, x: Float[Array, "n d"]) -> Results:
    """Run every row, in a way that any transformation can pass through."""
    return _run_all(row, x, size=size)


def _in_groups(row: Row, x: Float[Array, "n d"], size: int) -> Results:
    count = -(-len(x) // size)
    if count == 1:
        return _run_group(row, x)
    size = -(-len(x) // count)
    padded = jnp.pad(x, ((0, count * size - len(x)), (0, 0)), mode="edge")
    results = jax.lax.map(partial(_run_group, row), padded.reshape(count, size, -1))
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[: len(x)], results)


@eqx.filter_custom_jvp
def _run_all(row: Row, x: Float[Array, "n d"], *, size: int) -> Results:
    return _in_groups(row, x, size)


@_run_all.def_jvp
def _run_all_jvp(primals: Any, tangents: Any, *, size: int) -> tuple[Results, tuple[Array, None]]:
    """Masking a failed row's output leaves 0 × NaN in gradients, so a good row stands in for it."""
    row, x = jax.lax.stop_gradient(primals)
    _, status = _in_groups(row, x, size)
    ok = status == SolveStatus.OK
    stand_in = x[jnp.argmax(ok)]

    def masked(row: Row, x: Array) -> Array:
        u, _ = _in_groups(row, jnp.where(ok[:, None], x, stand_in), size)
        return jnp.where(ok[:, None], u, jnp.nan)

    u, change = eqx.filter_jvp(masked, primals, tangents)
    return (u, status), (jnp.zeros_like(u) if change is None else change, None)
