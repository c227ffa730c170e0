"""The eager driver: blocks of rows, sent from a pool of threads, with a progress bar."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._arrays import on_one_cpu
from jaxuq._checks import require_fits
from jaxuq.engines.batches import Kernel

T = TypeVar("T")

# Calls are sized to last about this long: short enough for Ctrl-C, and to balance the threads.
_SECONDS_PER_CALL = 0.02
_SECONDS_BEFORE_BAR = 2.0
# JAX's contexts that change what is computed or compiled. A new thread inherits none of them.
_CONTEXTS = (
    "enable_x64",
    "default_matmul_precision",
    "default_device",
    "default_prng_impl",
    "numpy_dtype_promotion",
    "numpy_rank_promotion",
    "debug_nans",
    "debug_infs",
    "disable_jit",
)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def progress_bar(total: int, wanted: bool | None) -> Iterator[Callable[[int], None]]:
    """Give a function that counts finished rows. By default only a long run shows them."""
    started, lock, bars, done = 0.0, threading.Lock(), [], 0

    def advance(rows: int) -> None:
        nonlocal started, done
        with lock:
            # The first rows may have waited for a compiler.
            started = started if done else time.perf_counter()
            done += rows
            slow = time.perf_counter() - started > _SECONDS_BEFORE_BAR and done < total
            if bars:
                bars[0].update(rows)
            elif wanted or wanted is None and slow and jax.process_index() == 0:
                from tqdm.auto import tqdm

                bars.append(tqdm(total=total, initial=done, unit="run", leave=False))

    try:
        yield advance
    finally:
        for bar in bars:
            bar.close()


def run_chunks(kernel: Kernel, parts: list[Any], progress: bool | None) -> list[tuple[Any, Any]]:
    """The outputs and statuses of each device's rows. On the CPU, all arrays are NumPy's."""
    total = sum(map(len, parts))
    require_fits((total, kernel.outputs), "n")
    if isinstance(parts[0], np.ndarray):
        # Compile here, once, where errors reach the caller.
        kernel.call(parts[0][:0])
    with progress_bar(total, progress) as advance:
        if isinstance(parts[0], np.ndarray):
            return [_on_cores(kernel, x, advance) for x in parts]
        return _in_threads([partial(_on_accelerator, kernel, x, advance) for x in parts])


def _in_threads(tasks: list[Callable[[threading.Event], Any]]) -> list[Any]:
    """Run the first task here and the others beside it. An error or Ctrl-C tells all to stop."""
    stop, settings = threading.Event(), _jax_settings()

    def guarded(task: Callable[[threading.Event], Any]) -> Any:
        try:
            with ExitStack() as stack:
                for name, _ in settings.items() - _jax_settings().items():
                    stack.enter_context(getattr(jax, name)(settings[name]))
                return task(stop)
        except BaseException:
            stop.set()
            raise

    with ThreadPoolExecutor(max(len(tasks) - 1, 1)) as pool:
        try:
            others = [pool.submit(guarded, task) for task in tasks[1:]]
            return [tasks[0](stop), *(other.result() for other in others)]
        finally:
            stop.set()


def map_on_cores(function: Callable[[Any], T], items: Sequence[Any], ahead: int) -> Iterator[T]:
    """`map`, for a function that runs a compiled program too small to use several cores itself.

    Each core takes `ahead` items at a time. The first item runs alone, so as to compile once.
    """
    workers = cores() if on_one_cpu() else 1

    def work(part: Sequence[Any], stop: threading.Event) -> list[T]:
        return [jax.block_until_ready(function(item)) for item in part if not stop.is_set()]

    yield from map(function, items[:1])
    for start in range(1, len(items), workers * ahead):
        firsts = range(start, min(start + workers * ahead, len(items)), ahead)
        parts = [items[first : first + ahead] for first in firsts]
        for results in _in_threads([partial(work, part) for part in parts]):
            yield from results


def _jax_settings() -> dict[str, Any]:
    """As this thread sees them."""
    return {name: getattr(jax.config, f"jax_{name}") for name in _CONTEXTS}


def _on_accelerator(kernel: Kernel, x: Any, advance: Any, stop: threading.Event) -> Any:
    blocks = []
    for start in range(0, len(x), kernel.most):
        rows = jax.lax.dynamic_slice_in_dim(x, start, min(kernel.most, len(x) - start))
        blocks.append(kernel.call(rows))
        # Stay one block ahead of the device, so that it is never idle and Ctrl-C is heard.
        jax.block_until_ready(blocks[-2:-1])
        advance(len(rows))
        if stop.is_set():
            break
    return tuple(jnp.concatenate(column) for column in zip(*blocks, strict=True))


def _on_cores(kernel: Kernel, x: np.ndarray, advance: Any) -> tuple[np.ndarray, np.ndarray]:
    """A solve runs on one core, so each core's thread takes the next rows when it is free."""
    n, size, lock = len(x), kernel.group, threading.Lock()
    u, status = _aligned_empty((n, kernel.outputs), x.dtype), np.empty(n, np.int32)
    workers, taken = min(cores(), -(-n // size)), 0

    def work(stop: threading.Event) -> None:
        nonlocal taken
        groups = 1
        while not stop.is_set():
            with lock:
                start = taken
                groups = min(groups, kernel.most // size, -(-(n - start) // (size * workers)))
                end = taken = min(start + groups * size, n)
            if start == end:
                return
            began = time.perf_counter()
            u[start:end], status[start:end] = kernel.call(x[start:end])
            groups = max(int(groups * _SECONDS_PER_CALL / (time.perf_counter() - began + 1e-6)), 1)
            advance(end - start)

    _in_threads([work] * workers)
    return u, status


def _aligned_empty(shape: tuple[int, int], dtype: Any) -> np.ndarray:
    """An array that JAX can adopt without a copy."""
    size = shape[0] * shape[1] * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
