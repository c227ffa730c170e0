"""Compile a program with NVRTC, through CuPy, and run it on an NVIDIA GPU."""

import functools
from typing import Any

import numpy as np

from jaxuq.engines.fused import cache
from jaxuq.engines.fused.listing import Listing
from jaxuq.engines.fused.print_cuda import THREADS, print_cuda
from jaxuq.engines.fused.program import Program
from jaxuq.engines.fused.scalars import Unsupported

SECONDS_PER_INSTRUCTION = 1e-4
# The driver sets aside this much for every thread that the card can hold at once.
MAX_CELLS = 4096


class CudaKernel:
    """Runs one sample in each thread. CuPy keeps the compiled code in its own disk cache."""

    # Stages that are written out stay in registers, where a loop would keep them in memory.
    most_to_unroll = 400

    def __init__(self, program: Program, dtype: np.dtype) -> None:
        cupy, listing = self.require_compiler(), Listing(program)
        listing.require_at_most(MAX_CELLS)
        self.xp: Any = cupy
        self.outputs = program.outputs.size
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

    def launch(self, *arrays: Any) -> None:
        """Run on contiguous inputs, shared values, outputs and statuses on the current device."""
        kernel, count = self._kernel, len(arrays[0])
        if count:
            kernel((-(-count // THREADS),), (THREADS,), (*arrays, np.int64(count)))

    @functools.cached_property
    def _kernel(self) -> Any:
        kernel = self.xp.RawKernel(self._source, "solve")
        kernel.compile()
        # An empty entry records that CuPy has the code.
        cache.write(self._key, b"")
        return kernel
