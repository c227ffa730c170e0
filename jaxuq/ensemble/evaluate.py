"""Run a model on rows of inputs: choose its solver, and pass failed rows to the next one."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxuq._checks import is_traced
from jaxuq._jax import Packed
from jaxuq.ensemble.chunks import run_chunks
from jaxuq.ensemble.ensemble import Model
from jaxuq.ensemble.kernels import Job, run_all
from jaxuq.models.ode import ODEModel
from jaxuq.models.status import Status

_PILOT_ROWS = 256


class Runs(NamedTuple):
    """Outputs, which are NaN in failed rows, each row's `Status`, and the model as it was run."""

    u: Float[Array, "n q"]
    status: Int[Array, " n"]
    model: Model


def evaluate(model: Model, x: Float[Array, "n d"]) -> tuple[Float[Array, "n q"], Bool[Array, " n"]]:
    """The model's flat output for each row, zero where it failed, and which rows succeeded."""
    return _zero_failures(*run(model, x)[:2])


@jax.jit
def _zero_failures(u: Array, status: Array) -> tuple[Array, Array]:
    ok = status == Status.OK
    return jnp.where(ok[:, None], u, 0), ok


def run(model: Model, x: Float[Array, "n d"], progress: bool | None = None) -> Runs:
    """Run every row: from threads where values can be read, and as one kernel elsewhere."""
    model = _hashable(model)
    if not (is_traced(x, model) or _is_staging()):
        is_ode = isinstance(model, ODEModel)
        first = model.resolved(stiff=False) if is_ode and model.solver is None else model
        job = Job.of(first, x, 0 if is_ode else None)
        if not job.closes_over_tracers:
            rows: Any = np.asarray(x) if jax.default_backend() == "cpu" else x
            if is_ode:
                u, status, model = _solve(job, first is not model, rows, progress)
            else:
                u, status = run_chunks(job, rows, progress)
            return Runs(*jax.device_put((u, status)), model)
    job = Job.of(model, x)
    return Runs(*run_all(job.model, job.group, x), model)


def _solve(job: Job, choose: bool, rows: Any, progress: bool | None) -> tuple[Any, Any, ODEModel]:
    """Run an `ODEModel`'s methods in turn, so that the stiff one compiles only if it is needed."""
    model: Any = job.model.unpack()
    if choose and len(rows) > 4 * _PILOT_ROWS:
        _, status = run_chunks(job, rows[:: -(-len(rows) // _PILOT_ROWS)], False)
        if _mostly_stiff(status):
            model = model.resolved(stiff=True)
            job = Job.of(model, rows, 0)
        choose = False
    u, status = run_chunks(job, rows, progress)
    if len(model.methods) > 1 and (hard := np.flatnonzero(_worth_retrying(status))).size:
        stiff = model.resolved(stiff=True)
        model = stiff if choose and _mostly_stiff(status) else model
        again = run_chunks(Job.of(stiff, rows, 0), rows[hard], progress)
        u, status = _put(u, hard, again[0]), _put(status, hard, again[1])
    return u, status, model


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


def _hashable(model: Model) -> Model:
    try:
        hash(Packed(model).others)
    except TypeError:
        return partial(model)
    return model


def _is_staging() -> bool:
    """Whether this is inside `jit` or a loop's body, where even constants give tracers."""
    return is_traced(jax.lax.neg(np.int32(0)))
