"""The two ways to run rows eagerly: XLA on vmapped groups, and the fused kernel."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxuq.ensemble.kernels import Job, Outcome, run_block
from jaxuq.models.base import ModelLike
from jaxuq.models.ode import ODEModel

Backend = Literal["diffrax", "fused"]

_NUMBERS_PER_BLOCK = 2**17
_MOST_GROUPS_PER_BLOCK = 64
# XLA takes at least this long to compile a solve. A longer wait for the fused kernel is repaid
# within this many rows, since compiling and solving both grow with the size of the program.
_SECONDS_FOR_XLA, _ROWS_TO_REPAY = 1.0, 1000


class Engine(NamedTuple):
    """`call` runs up to `most` rows, and does best on a multiple of `group`."""

    call: Callable[[Any], tuple[Any, Any]]
    group: int
    most: int
    outputs: int
    backend: Backend | None


def engine_for(model: ModelLike, rows: Any, backend: Backend | None, total: int) -> Engine:
    """What runs a model, or an `ODEModel`'s first method, on `total` rows like `rows`."""
    if not isinstance(model, ODEModel):
        return _xla(Job.of(model, rows), rows, None)
    on_cpu = isinstance(rows, np.ndarray)
    # The CUDA kernel has not been checked on a GPU, so it runs only when asked for.
    if backend == "fused" or backend is None and on_cpu:
        solver = _fused(model, rows, 0, required=backend == "fused")
        if solver and (backend or _repays(solver.compile_seconds, total)):
            group, most = (64, 2**14) if on_cpu else (2**20, 2**20)
            return Engine(solver, group, most, solver.outputs, "fused")
    return _xla(Job.of(model, rows, 0), rows, "diffrax")


def _repays(compile_seconds: float, rows: int) -> bool:
    return compile_seconds <= _SECONDS_FOR_XLA or rows >= _ROWS_TO_REPAY


def _fused(model: ModelLike, x: Any, only: int | None, *, required: bool) -> Any:
    from jaxuq.engines.fused import FusedSolver, Unsupported

    try:
        return FusedSolver(model, x, only)  # pyright: ignore[reportArgumentType]
    except Unsupported as reason:
        if required:
            raise ValueError(f'`backend="fused"` cannot run this model: {reason}.') from None
        return None


@eqx.filter_custom_jvp
def fused_callback(model: ModelLike, x: Any) -> Outcome:
    """The fused kernel under `jit` or `vmap`."""
    return _fused(model, x, None, required=True)(x)


@fused_callback.def_jvp
def _(primals: Any, tangents: Any) -> Any:
    raise ValueError('`backend="fused"` has no derivatives. Leave `backend` unset.')


def _xla(job: Job, rows: Any, backend: Backend | None) -> Engine:
    group, x64 = job.group_for(len(rows)), jax.config.read("jax_enable_x64")
    on_cpu = isinstance(rows, np.ndarray)
    fitting = _NUMBERS_PER_BLOCK // (group * (rows.shape[1] + job.outputs))
    most = group * min(max(fitting, 1), _MOST_GROUPS_PER_BLOCK if on_cpu else 1)

    def call(x: Any) -> tuple[Any, Any]:
        groups = -(-len(x) // group)
        if on_cpu:
            block = np.empty((most, x.shape[1]), x.dtype)
            block[: len(x)], block[len(x) : groups * group] = x, x[-1:]
        else:
            block = jnp.pad(x, ((0, most - len(x)), (0, 0)), mode="edge")
        # A new thread does not inherit the caller's `jax.enable_x64` context.
        with jax.enable_x64(x64):
            results = run_block(job.model, job.only, group, block, np.int32(groups))
        u, status = map(np.asarray, results) if on_cpu else results
        return u[: len(x)], status[: len(x)]

    return Engine(call, group, most, job.outputs, backend)
