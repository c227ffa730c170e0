"""The eager driver: blocks of rows, sent from a pool of threads, with a progress bar."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._checks import require_fits
from jaxuq.ensemble.kernels import Job, run_block

_NUMBERS_PER_BLOCK = 2**17
# Calls are sized to last about this long: short enough for Ctrl-C, and to balance the threads.
_SECONDS_PER_CALL = 0.02
_SECONDS_BEFORE_BAR = 2.0


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def progress_bar(total: int, wanted: bool | None) -> Iterator[Callable[[int], None]]:
    """Give a function that shows how many rows are done. By default only long runs show it."""
    started, bars = time.perf_counter(), []

    def show(done: int) -> None:
        slow = time.perf_counter() - started > _SECONDS_BEFORE_BAR and done < total
        if not bars and (wanted or wanted is None and slow):
            from tqdm.auto import tqdm

            bars.append(tqdm(total=total, initial=done, unit="run", leave=False, file=sys.stderr))
        for bar in bars:
            bar.update(done - bar.n)

    try:
        yield show
    finally:
        for bar in bars:
            bar.close()


def run_chunks(job: Job, x: Any, progress: bool | None) -> tuple[Any, Any]:
    """Run every row of `x`. On the CPU, arrays in and out are NumPy's."""
    require_fits((len(x), job.outputs), "n")
    run = _on_cores if isinstance(x, np.ndarray) else _on_accelerator
    with progress_bar(len(x), progress) as show:
        return run(job, job.group_for(len(x)), x, show)


def _on_accelerator(job: Job, size: int, x: Any, show: Any) -> tuple[Any, Any]:
    padded, parts = jnp.pad(x, ((0, -len(x) % size), (0, 0)), mode="edge"), []
    for start in range(0, len(x), size):
        block = jax.lax.dynamic_slice_in_dim(padded, start, size)
        parts.append(run_block(job.model, job.only, size, block, np.int32(1)))
        # Stay one block ahead of the device, so that it is never idle and Ctrl-C is heard.
        jax.block_until_ready(parts[-2:-1])
        show(start)
    u, status = (jnp.concatenate(column)[: len(x)] for column in zip(*parts, strict=True))
    return u, status


def _on_cores(job: Job, size: int, x: np.ndarray, show: Any) -> tuple[Any, Any]:
    """XLA runs a loop on one core, so each core's thread takes the next rows when it is free."""
    n, outputs, x64 = len(x), job.outputs, jax.config.read("jax_enable_x64")
    most = min(max(_NUMBERS_PER_BLOCK // (size * (x.shape[1] + outputs)), 1), 64)
    u, status = _aligned_empty((n, outputs), x.dtype), np.empty(n, np.int32)
    lock, stop = threading.Lock(), threading.Event()
    workers, taken, done = min(cores(), -(-n // size)), 0, 0

    def work(report: bool) -> None:
        nonlocal taken, done
        groups, block = 1, np.empty((most * size, x.shape[1]), x.dtype)
        while not stop.is_set():
            with lock:
                start = taken
                groups = min(groups, most, -(-(n - start) // (size * workers)))
                end = taken = min(start + groups * size, n)
            if start == end:
                return
            block[: end - start], block[end - start : groups * size] = x[start:end], x[end - 1]
            began = time.perf_counter()
            with jax.enable_x64(x64):
                results = run_block(job.model, job.only, size, block, np.int32(groups))
            u[start:end], status[start:end] = (np.asarray(r)[: end - start] for r in results)
            pace = _SECONDS_PER_CALL / (time.perf_counter() - began)
            groups = max(int(groups * pace), 1)
            with lock:
                done += end - start
            if report:
                show(done)

    if workers == 1:
        work(True)
        return u, status
    # Compile here, once, where errors and Ctrl-C reach the caller.
    run_block(job.model, job.only, size, np.zeros((most * size, x.shape[1]), x.dtype), np.int32(0))
    with ThreadPoolExecutor(workers - 1) as pool:
        try:
            tasks = [pool.submit(work, False) for _ in range(workers - 1)]
            work(True)
            for task in wait(tasks, return_when=FIRST_EXCEPTION).done:
                task.result()
        finally:
            stop.set()
    return u, status


def _aligned_empty(shape: tuple[int, int], dtype: Any) -> np.ndarray:
    """An array that JAX can adopt without a copy."""
    size = shape[0] * shape[1] * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
