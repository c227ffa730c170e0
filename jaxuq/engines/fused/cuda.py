"""Compile a program with NVRTC, through CuPy, and run it on an NVIDIA GPU.

A kernel is not trusted until it has agreed with another way of solving the same rows. Its first
launch is compared with the CPU's build of the same program, which can be done from inside `jit`.
An eager call also compares it with the Diffrax engine, once for each kernel and kind of card.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxuq.engines.fused import cache
from jaxuq.engines.fused.cpu import CpuKernel
from jaxuq.engines.fused.listing import Listing
from jaxuq.engines.fused.print_cuda import THREADS, print_cuda
from jaxuq.engines.fused.program import Program
from jaxuq.engines.fused.scalars import Unsupported

SECONDS_PER_INSTRUCTION = 1e-4
# The driver sets aside this much for every thread that the card can hold at once.
MAX_CELLS = 4096
ROWS_TO_CHECK = 256
# Rounding changes a step now and then, and with it a result or, rarely, a status.
_SHARE_THAT_MAY_DIFFER = 0.02
# Fewer rows that differ prove nothing. They are solved the other way, and the check comes again.
_FEWEST_TO_CONDEMN = 8


class CudaKernel:
    """Runs one sample in each thread. CuPy keeps the compiled code in its own disk cache.

    Two results agree if they differ by `tolerance` times the size of their row. `fault` says why
    the kernel is not to be used. A program that already holds it then gets the CPU's results.
    """

    @staticmethod
    def most_to_unroll(is_plain: bool) -> int:
        """Stages that are written out stay in registers, where a loop would keep them in memory."""
        return 400

    def __init__(self, program: Program, dtype: np.dtype, tolerance: float = 1e-3) -> None:
        if program.trail.size:
            raise Unsupported("it has no reverse mode on a GPU")
        cupy, listing = self.require_compiler(), Listing(program)
        listing.require_at_most(MAX_CELLS)
        self.xp: Any = cupy
        self.outputs, self.tolerance = program.outputs.size, tolerance
        self.fault: str | None = None
        self._on_cpu, self._is_checked = CpuKernel(program, dtype), False
        self._source = print_cuda(listing, dtype)
        self._key = cache.key_of(cupy.__version__, self._source)
        self._seconds = SECONDS_PER_INSTRUCTION * len(listing.instructions)

    @staticmethod
    def require_compiler() -> Any:
        try:
            import cupy  # pyright: ignore[reportMissingImports]
        except ImportError:
            raise Unsupported("on a GPU it needs CuPy, such as `cupy-cuda13x`") from None
        return cupy

    def compile_seconds(self) -> float:
        return self._seconds if cache.read(self._key) is None else 0.0

    def launch(self, inputs: Any, shared: Any, outputs: Any, status: Any) -> None:
        """Run on contiguous arrays on the current device."""
        if not len(inputs):
            return
        if not self._is_checked:
            sample = self.xp.ascontiguousarray(inputs[:: -(-len(inputs) // ROWS_TO_CHECK)])
            found = functools.partial(self._run_on_card, sample, shared)
            expected = self._run_on_cpu(sample, shared)
            self._is_checked = self._agrees(found, expected, "its build for the CPU")
        if self._is_checked and self.fault is None:
            self._start(inputs, shared, outputs, status)
        else:
            outputs[...], status[...] = map(self.xp.asarray, self._run_on_cpu(inputs, shared))

    def agrees_with_diffrax(
        self, card: str, own: Callable[[], Any], other: Callable[[], Any]
    ) -> bool:
        """Each function gives the outputs and statuses of the same rows."""
        key = cache.key_of(self._key, card)
        if cache.read(key) is not None:
            return True
        if agrees := self._agrees(own, other(), "the Diffrax engine"):
            cache.write(key, b"")
        return agrees

    def _agrees(self, run: Callable[[], Any], expected: Any, other: str) -> bool:
        if self.fault is not None:
            return False
        right, right_status = map(np.asarray, expected)
        try:
            u, status = map(np.asarray, run())
        except Exception as error:
            # CuPy has many errors for a driver, a compiler or memory that is missing.
            return self._condemn(f"its CUDA build raised {error!r}")
        sizes = np.nan_to_num(np.abs(right).max(1))
        with np.errstate(invalid="ignore"):
            close = np.abs(u - right).max(1) <= self.tolerance * np.maximum(sizes, np.median(sizes))
        wrong = int(((status != right_status) | ~close & (status == 0)).sum())
        if wrong <= _SHARE_THAT_MAY_DIFFER * len(u) or self.fault is not None:
            return self.fault is None
        if wrong < _FEWEST_TO_CONDEMN:
            return False
        return self._condemn(f"its CUDA build disagrees with {other} on {wrong} of {len(u)} rows")

    def _condemn(self, fault: str) -> bool:
        self.fault = fault
        message = f"The fused kernel will not be used on the GPU for this model: {fault}."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False

    def _run_on_cpu(self, inputs: Any, shared: Any) -> tuple[np.ndarray, np.ndarray]:
        results = (
            np.empty((len(inputs), self.outputs), inputs.dtype),
            np.empty(len(inputs), inputs.dtype),
        )
        self._on_cpu.launch(self.xp.asnumpy(inputs), self.xp.asnumpy(shared), *results)
        return results

    def _run_on_card(self, inputs: Any, shared: Any) -> list[np.ndarray]:
        results = [
            self.xp.empty(shape, inputs.dtype)
            for shape in ((len(inputs), self.outputs), len(inputs))
        ]
        self._start(inputs, shared, *results)
        return list(map(self.xp.asnumpy, results))

    def _start(self, *arrays: Any) -> None:
        count = len(arrays[0])
        self._kernel((-(-count // THREADS),), (THREADS,), (*arrays, np.int64(count)))

    @functools.cached_property
    def _kernel(self) -> Any:
        kernel = self.xp.RawKernel(self._source, "solve")
        kernel.compile()
        # An empty entry records that CuPy has the code.
        cache.write(self._key, b"")
        return kernel
