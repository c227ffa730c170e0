"""Run a model on rows of inputs: from threads where values can be read, or as one traced kernel."""

from functools import partial
from typing import Any

import jax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float

from jaxuq._arrays import in_numpy_if_eager, where_ok
from jaxuq._checks import is_transformed
from jaxuq.engines import eager
from jaxuq.engines.batches import Backend, Kernel
from jaxuq.engines.status import SolveStatus
from jaxuq.engines.task import Demand, Runs, Task
from jaxuq.ensemble import devices
from jaxuq.ensemble.chunks import run_chunks
from jaxuq.models.base import Driver, ModelLike, as_model

_PILOT_ROWS = 256


def evaluate(
    model: ModelLike, x: Float[Array, "n d"]
) -> tuple[Float[Array, "n q"], Bool[Array, " n"]]:
    """The model's flat output for each row, zero where it failed, and which rows succeeded."""
    runs, _ = run(model, x)
    return _zero_failures(runs.u, runs.status)


@in_numpy_if_eager
def _zero_failures(u: Array, status: Array) -> tuple[Array, Array]:
    ok = status == SolveStatus.OK.value
    return where_ok(ok, u, 0), ok


def run(
    model: ModelLike,
    x: Float[Array, "n d"],
    progress: bool | None = None,
    backend: Backend | None = None,
    mesh: Mesh | None = None,
) -> tuple[Runs, ModelLike]:
    """The runs of every row, and the model with any solver that was chosen filled in."""
    x = x if isinstance(x, jax.Array) else jax.device_put(x)
    row = jax.ShapeDtypeStruct(x.shape[1:], x.dtype)
    return as_model(model).run(row, driver_for(x, progress, backend, mesh))


def driver_for(
    x: Float[Array, "n d"],
    progress: bool | None = None,
    backend: Backend | None = None,
    mesh: Mesh | None = None,
) -> Driver:
    """Shares the rows over `mesh`, or eagerly over the devices that `x` is split over."""

    def driver(task: Task) -> Runs:
        if is_transformed(x, task.arrays):
            return _run_traced(task, x, backend, mesh)
        return _run_eagerly(task, x, progress, backend, mesh or devices.mesh_under(x))

    return driver


def _run_traced(task: Task, x: Array, backend: Backend | None, mesh: Mesh | None) -> Runs:
    kernel = partial(task.run_traced, backend=backend)
    if mesh is None:
        u, status = kernel(x)
    else:
        # Left to itself, XLA would keep the devices in step through every adaptive loop.
        specs: Any = {"in_specs": devices.BY_ROWS, "out_specs": devices.BY_ROWS}
        spread = jax.jit(jax.shard_map(kernel, mesh=mesh, check_vma=False, **specs))
        u, status = devices.trim(spread(devices.pad_evenly(x, mesh)), len(x), mesh)
    return Runs(u, status, task.traced_backend(backend))


def _run_eagerly(
    task: Task, x: Array, progress: bool | None, backend: Backend | None, mesh: Mesh | None
) -> Runs:
    def launch(kernel: Kernel, parts: list[Any], is_pilot: bool) -> list[tuple[Any, Any]]:
        return run_chunks(kernel, parts, False if is_pilot else progress)

    demand, stride = Demand(backend, len(x)), -(-len(x) // _PILOT_ROWS)
    if mesh is None:
        rows = eager.local(x)
        # A few rows are their own pilot.
        pilot = rows[::stride] if task.needs_pilot and stride > 4 else None
        (runs,) = eager.run_eagerly(task, [rows], launch, demand, pilot)
        u, status = jax.device_put((runs.u, runs.status))
        return runs._replace(u=u, status=status)
    # The pilot's rows, and so the choice of solver, are the same however `x` is split.
    pilot = eager.local(devices.every_nth(x, stride, mesh)) if task.needs_pilot else None
    padded = devices.pad_evenly(x, mesh)
    parts = eager.run_eagerly(task, devices.local_parts(padded), launch, demand, pilot)
    results = jax.tree.map(partial(devices.joined, padded), *((p.u, p.status) for p in parts))
    u, status = devices.trim(results, len(x), mesh) if len(x) % mesh.size else results
    return parts[0]._replace(u=u, status=status)
