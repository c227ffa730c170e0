"""Run compiled kernels on rows of inputs: eagerly, or from inside a traced program."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, Float

from jaxuq.engines.batches import Results
from jaxuq.engines.fused.cpu import CpuKernel
from jaxuq.engines.fused.parameters import TIGHTER
from jaxuq.engines.retry import Attempt, retry_rows


def launch(compiled: Any, shared: Any, rows: Any) -> tuple[Any, Any]:
    """The outputs, NaN on failure, and the statuses, as arrays of NumPy or of CuPy."""
    xp = compiled.xp
    u, status = xp.empty((len(rows), compiled.outputs), rows.dtype), xp.empty(len(rows), np.int32)
    _launch_into(compiled, xp.asarray(shared), xp.ascontiguousarray(rows), u, status)
    return u, status


def _launch_into(compiled: Any, shared: Any, rows: Any, u: Any, status: Any) -> None:
    codes = compiled.xp.empty(len(rows), rows.dtype)
    compiled.launch(rows, shared, u, codes)
    status[...] = codes
    u[codes != 0] = np.nan


def launch_on_gpu(call: Callable[[Any], tuple[Any, Any]], cupy: Any, x: Array) -> Results:
    """DLPack lends each library the other's memory, and orders their streams."""
    rows = cupy.from_dlpack(x)
    with rows.device, jax.enable_x64(x.dtype == np.float64):
        u, status = call(rows)
        # The kernel must have read `x` before JAX may reuse its memory.
        cupy.cuda.get_current_stream().synchronize()
        return jax.dlpack.from_dlpack(u), jax.dlpack.from_dlpack(status)


def with_tolerances(shared: Any, attempt: Attempt) -> Any:
    shared = shared.copy()
    shared[TIGHTER] = attempt.tighter
    return shared


def call_back(
    kernels: Mapping[Attempt, Any], shared: Array, rows: Float[Array, "n width"], pulls: int = 0
) -> Results:
    """Make every attempt from inside a traced program, on XLA's own buffers.

    A row whose last `pulls` entries are all zero is not solved, and gets zeros.
    """
    attempts, first = list(kernels), next(iter(kernels.values()))
    xp, on_cpu = first.xp, isinstance(first, CpuKernel)
    to_host = np.asarray if on_cpu else xp.asnumpy

    def solve(shared: Any, rows: Any, u: Any, status: Any) -> None:
        def run(attempt: Attempt, chosen: Any) -> tuple[Any, Any]:
            """The policy sees only statuses, on the host. The outputs stay where they are."""
            compiled, values = kernels[attempt], with_tolerances(shared, attempt)
            if chosen is None:
                (_on_cores if on_cpu else _launch_into)(compiled, values, rows, u, status)
                return None, to_host(status)
            at = xp.asarray(chosen)
            part = rows[at], u[at], status[at]
            (_on_cores if on_cpu else _launch_into)(compiled, values, *part)
            u[at], status[at] = part[1:]
            return chosen, to_host(part[2])

        numbers = np.arange(len(rows))
        if pulls and not (wanted := rows[:, -pulls:].any(1)).all():
            u[...], status[...], numbers = 0, 0, numbers[wanted]
        _, found = run(attempts[0], None if len(numbers) == len(rows) else numbers)
        retry_rows(attempts, run, numbers, numbers.copy(), found.copy())

    def callback(context: Any, results: Any, *arguments: Any) -> None:
        with contextlib.nullcontext() if on_cpu else _on_stream(xp, context, results[0]):
            solve(*map(xp.asarray, (*arguments, *results)))

    u = jax.ShapeDtypeStruct((len(rows), first.outputs), rows.dtype)
    return buffer_callback(callback, (u, jax.ShapeDtypeStruct((len(rows),), np.int32)))(
        shared, rows
    )


@contextlib.contextmanager
def _on_stream(cupy: Any, context: Any, buffer: Any) -> Iterator[None]:
    with cupy.asarray(buffer).device, cupy.cuda.ExternalStream(context.stream) as stream:
        yield
        # CuPy's own arrays go back to its pool when the callback returns.
        stream.synchronize()


def _on_cores(compiled: CpuKernel, shared: np.ndarray, *arrays: np.ndarray) -> None:
    """Each thread takes a share of the rows that are left, so that all end together."""
    n, lanes, lock, taken = len(arrays[0]), compiled.lanes, threading.Lock(), 0
    workers = min(_cores(), -(-n // lanes))

    def work() -> None:
        nonlocal taken
        while True:
            with lock:
                start = taken
                end = taken = min(n, start + lanes * -(-(n - start) // (lanes * (2 * workers - 1))))
            if start == end:
                return
            _launch_into(compiled, shared, *(array[start:end] for array in arrays))

    helpers = [_helpers().submit(work) for _ in range(workers - 1)]
    try:
        work()
    finally:
        # One that has not started is busy with another call's rows.
        for helper in helpers:
            if not helper.cancel():
                helper.result()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(_cores() - 1, 1), "jaxuq")
