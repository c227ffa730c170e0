"""Run a model on rows of inputs: choose its solver, and pass failed rows to the next one."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxuq._checks import is_transformed
from jaxuq._jax import Packed
from jaxuq.engines.status import Status
from jaxuq.ensemble import devices
from jaxuq.ensemble.backends import Backend, engine_for, fused_callback
from jaxuq.ensemble.chunks import run_chunks
from jaxuq.ensemble.kernels import Job, run_all
from jaxuq.models.base import ModelLike
from jaxuq.models.ode import ODEModel

_PILOT_ROWS = 256


class Runs(NamedTuple):
    """Outputs, which are NaN in failed rows, each row's `Status`, and how they were got."""

    u: Float[Array, "n q"]
    status: Int[Array, " n"]
    model: ModelLike
    backend: Backend | None


def evaluate(
    model: ModelLike, x: Float[Array, "n d"]
) -> tuple[Float[Array, "n q"], Bool[Array, " n"]]:
    """The model's flat output for each row, zero where it failed, and which rows succeeded."""
    return _zero_failures(*run(model, x)[:2])


@jax.jit
def _zero_failures(u: Array, status: Array) -> tuple[Array, Array]:
    ok = status == Status.OK
    return jnp.where(ok[:, None], u, 0), ok


def run(
    model: ModelLike,
    x: Float[Array, "n d"],
    progress: bool | None = None,
    backend: Backend | None = None,
    mesh: Mesh | None = None,
) -> Runs:
    """Run every row: from threads where values can be read, and as one kernel elsewhere.

    The rows are shared over `mesh`, or eagerly over the devices that `x` is split over.
    """
    model, x = _hashable(model), jnp.asarray(x)
    if hasattr(model, "arms"):
        return _run_arms(model, x, progress, backend, mesh)
    if backend == "fused" and not isinstance(model, ODEModel):
        raise ValueError('`backend="fused"` needs `model` to be an ODEModel.')
    if is_transformed(x, model) or Job.of(model, x).closes_over_tracers:
        return _run_traced(model, x, backend, mesh)
    mesh = devices.mesh_under(x) if mesh is None else mesh
    # A few rows are their own pilot.
    unresolved = isinstance(model, ODEModel) and model.solver is None
    if unresolved and (mesh is not None or len(x) > 4 * _PILOT_ROWS):
        model = _resolve(model, x, backend, mesh)
    driver = _Driver(model, backend, progress)
    if mesh is None:
        u, status = jax.device_put(driver.run([devices.local(x)])[0])
    else:
        results = devices.on_each_shard(driver.run, devices.pad_evenly(x, mesh))
        u, status = devices.trim(results, len(x), mesh) if len(x) % mesh.size else results
    return Runs(u, status, driver.model, driver.ran)


def _run_arms(model: Any, x: Array, *options: Any) -> Runs:
    """Run a study's arms apart, so that each gets its own solver and backend."""
    u, statuses, models, backends = zip(
        *(run(arm, x, *options) for arm in model.models), strict=True
    )
    status = jnp.stack(statuses).max(0)
    u = jnp.where(status[:, None] == Status.OK, jnp.hstack(u), jnp.nan)
    model = eqx.tree_at(lambda arms: arms.models, model, models)
    return Runs(u, status, model, backends[0] if len(set(backends)) == 1 else None)


def _run_traced(model: ModelLike, x: Array, backend: Backend | None, mesh: Mesh | None) -> Runs:
    job = Job.of(model, x)
    kernel = (
        partial(fused_callback, model)
        if backend == "fused"
        else partial(run_all, job.model, job.group)
    )
    if mesh is None:
        u, status = kernel(x)
    else:
        # Left to itself, XLA would keep the devices in step through every adaptive loop.
        specs: Any = {"in_specs": devices.BY_ROWS, "out_specs": devices.BY_ROWS}
        spread = jax.jit(jax.shard_map(kernel, mesh=mesh, check_vma=False, **specs))
        u, status = devices.trim(spread(devices.pad_evenly(x, mesh)), len(x), mesh)
    return Runs(u, status, model, (backend or "diffrax") if isinstance(model, ODEModel) else None)


def _resolve(model: Any, x: Array, backend: Backend | None, mesh: Mesh | None) -> ODEModel:
    """Choose the solver from a few rows, which are the same however `x` is split."""
    stride, explicit = -(-len(x) // _PILOT_ROWS), model.resolved(stiff=False)
    pilot = (
        devices.local(x)[::stride]
        if mesh is None
        else devices.local(devices.every_nth(x, stride, mesh))
    )
    ((_, status),) = run_chunks(engine_for(explicit, pilot, backend, len(x)), [pilot], False)
    return model.resolved(stiff=True) if _mostly_stiff(status) else explicit


class _Driver:
    """Runs a model's methods in turn, so that the stiff one compiles only if a row needs it."""

    def __init__(self, model: Any, backend: Backend | None, progress: bool | None) -> None:
        self.model, self.progress = model, progress
        self.backend: Backend | None = backend
        self.ran: Backend | None = None

    def run(self, parts: list[Any]) -> list[tuple[Any, Any]]:
        choosing = isinstance(self.model, ODEModel) and self.model.solver is None
        if choosing:
            self.model = self.model.resolved(stiff=False)
        engine = engine_for(self.model, parts[0], self.backend, len(parts[0]))
        results, self.ran = run_chunks(engine, parts, self.progress), engine.backend
        if not isinstance(self.model, ODEModel) or len(self.model.methods) == 1:
            return results
        if choosing and _mostly_stiff(results[0][1]):
            self.model = self.model.resolved(stiff=True)
        return [self._hand_over(rows, *result) for rows, result in zip(parts, results, strict=True)]

    def _hand_over(self, rows: Any, u: Any, status: Any) -> tuple[Any, Any]:
        hard = np.flatnonzero(_worth_retrying(status))
        if not hard.size:
            return u, status
        engine = engine_for(self.model.resolved(stiff=True), rows[hard], self.backend, hard.size)
        ((new_u, new_status),) = run_chunks(engine, [rows[hard]], self.progress)
        return _put(u, hard, new_u), _put(status, hard, new_status)


def _mostly_stiff(status: Any) -> bool:
    return bool(np.mean(np.asarray(status) == Status.STIFF) > 0.5)


def _worth_retrying(status: Any) -> np.ndarray:
    status = np.asarray(status)
    return (status == Status.STIFF) | (status == Status.STALLED) | (status == Status.OUT_OF_STEPS)


def _put(array: Any, rows: np.ndarray, values: Any) -> Any:
    if isinstance(array, jax.Array):
        return array.at[rows].set(values)
    array[rows] = values
    return array


def _hashable(model: ModelLike) -> ModelLike:
    try:
        hash(Packed(model).others)
    except TypeError:
        return partial(model)
    return model
