"""Run a task where values can be read: pilot, first attempt, and retries of the failed rows."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxuq._checks import is_transformed
from jaxuq.engines.batches import Kernel
from jaxuq.engines.retry import Attempt, retry_rows
from jaxuq.engines.snapshot import trace_context
from jaxuq.engines.status import SolveStatus
from jaxuq.engines.task import Demand, Runs, Task

# Runs a kernel on each device's rows. The flag is true for the pilot, which needs no progress bar.
Launch = Callable[[Kernel, list[Any], bool], list[tuple[Any, Any]]]

# One row in so many is solved again more tightly, up to about this many rows.
_ROWS_PER_CHECK, _MOST_CHECKS = 64, 16

_NO_FLOAT64 = (
    "Some solves are doubtful in float32, and stay in it, since the model cannot be traced in "
    'float64. Turn on x64 at the start, with `jax.config.update("jax_enable_x64", True)`. {}'
)


def run_eagerly(
    task: Task, parts: list[Any], launch: Launch, demand: Demand, pilot: Any = None
) -> list[Runs]:
    """The runs of each device's rows.

    The `pilot` is a sample of all the rows. Without one, the first attempt serves as the pilot.
    A few rows are then checked against a tighter solve, and all run again if they differ.
    """
    solver, is_checked = None, task.needs_pilot and not demand.alone
    if pilot is not None:
        kernel = _kernel(task, task.attempts(eager=True)[0], pilot, demand)
        task, solver = task.after_pilot(launch(kernel, [pilot], True)[0][1])
    attempts = task.attempts(eager=True)
    first = _kernel(task, attempts[0], parts[0], demand)
    results = launch(first, parts, False)
    if task.needs_pilot:
        task, solver = task.after_pilot(results[0][1])

    def run(attempt: Attempt, rows: Any) -> tuple[Any, Any]:
        kernel = _kernel(task, attempt, rows, demand._replace(rows=len(rows)))
        return launch(kernel, [rows], False)[0]

    results = [retry_rows(attempts, run, rows, *r) for rows, r in zip(parts, results, strict=True)]
    chosen = {} if solver is None else {"solver": solver}
    rows, u = (
        a[:: max(_ROWS_PER_CHECK, len(a) // _MOST_CHECKS)] for a in (parts[0], results[0][0])
    )

    def error(other: Task) -> float:
        """How far these rows lie from a much tighter solve, on the scale of each readout."""
        attempt = other.attempts(eager=True)[0]

        def solve(attempt: Attempt) -> np.ndarray:
            return np.asarray(launch(_kernel(other, attempt, parts[0], demand), [rows], True)[0][0])

        found = np.asarray(u) if other is task else solve(attempt)
        return _relative_error(found, solve(attempt._replace(tighter=True)))

    if is_checked and (tightened := task.tightened(error)):
        chosen["rtol"] = tightened[1]
        return [r._replace(chosen=chosen) for r in run_eagerly(tightened[0], parts, launch, demand)]
    return [Runs(*result, first.backend, chosen) for result in results]


def _relative_error(u: np.ndarray, reference: np.ndarray) -> float:
    """A readout's scale is its largest size, and at least a thousandth of any other's."""
    solved = np.isfinite(u + reference).all(1)
    sizes = np.abs(reference[solved]).max(0, initial=0)
    scales = np.maximum(sizes, 1e-3 * sizes.max() + np.finfo(u.dtype).tiny)
    return float((np.abs(u - reference)[solved] / scales).max(initial=0))


def run_alone(task: Task, x: Array) -> tuple[Array, Any]:
    """One input's outputs, and its `SolveStatus`, which under a transformation is a number."""
    if is_transformed(x, task.arrays):
        # Inside another model's trace too, a solve that has been traced need not be traced again.
        with trace_context(None):
            return task.run_one(x)
    demand = Demand(None, 1, alone=True)
    (runs,) = run_eagerly(task, [local(x)[None]], lambda k, parts, _: [k.call(*parts)], demand)
    return jax.device_put(runs.u[0]), SolveStatus(int(runs.status[0]))


def local(x: Array) -> Any:
    """This process's copy of an array that is not split: NumPy's if it lies on the CPU."""
    data = x.addressable_data(0) if len(x.sharding.device_set) > 1 else x
    return np.asarray(data) if next(iter(data.devices())).platform == "cpu" else data


def _kernel(task: Task, attempt: Attempt, rows: Any, demand: Demand) -> Kernel:
    if not attempt.widened:
        return task.kernel(attempt, rows, demand)
    with jax.enable_x64(True):
        try:
            wide = task.retrace(jax.ShapeDtypeStruct(task.x.shape, np.float64))
        except TypeError as error:
            # The model fixes some type as float32, as in the carry of a loop.
            wide = None
            if attempt.scheme is not None:
                warnings.warn(_NO_FLOAT64.format(error), RuntimeWarning, stacklevel=2)
        kernel = wide and wide.kernel(attempt, rows.astype(np.float64), demand)
    if kernel is None:
        return task.kernel(attempt, rows, demand)

    def call(x: Any) -> tuple[Any, Any]:
        xp = x.__array_namespace__()
        with jax.enable_x64(True), np.errstate(over="ignore"):
            u, status = kernel.call(x.astype(np.float64))
            u = u.astype(np.float32)
            overflows = xp.isinf(u).any(1)
            status = xp.where(overflows, np.int32(SolveStatus.BAD_OUTPUT), status)
            return xp.where(overflows[:, None], np.float32(np.nan), u), status

    return kernel._replace(call=call)
