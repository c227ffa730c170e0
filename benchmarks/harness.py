"""Time one call, and describe the result as a row of a table."""

import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

OUTPUT = Path(__file__).parent / "output"


@dataclass
class Row:
    """One way of doing one case. Times are compared with the case's first row."""

    case: str
    who: str
    warm_s: float | None = None
    first_s: float | None = None
    error: float | None = None
    peak_mb: float | None = None
    note: str = ""


def measure(
    case: str,
    who: str,
    call: Callable[[], Any],
    *,
    error: Callable[[Any], float] | None = None,
    scale: float = 1.0,
    note: str = "",
) -> Row:
    """Time a first call, then take the median of a second's worth of warm calls.

    `error` scores the call's result. `scale` multiplies the times of a peer that was given only
    part of the work, which `note` should say.
    """
    first, result = _timed(call)
    score = None if error is None else float(error(result))
    del result
    _reset_peak_memory()
    times = [_timed(call)[0]]
    while sum(times) < 1 and len(times) < 200:
        times.append(_timed(call)[0])
    peak = _peak_memory_mb()
    return Row(case, who, statistics.median(times) * scale, first * scale, score, peak, note)


@contextmanager
def empty_kernel_cache() -> Iterator[None]:
    """So that a first call includes compiling the fused kernel."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(JAXUQ_CACHE_DIR=folder, CUPY_CACHE_DIR=folder)
        yield


def skipped(case: str, who: str, why: str) -> Row:
    return Row(case, who, note=f"skipped: {why}")


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start, result


def _reset_peak_memory() -> None:
    reset = Path("/proc/self/clear_refs")
    if reset.exists():
        reset.write_text("5")


def _peak_memory_mb() -> float:
    """The whole process's resident peak: since the last reset on Linux, else since it began."""
    status = Path("/proc/self/status")
    if status.exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1e3
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
