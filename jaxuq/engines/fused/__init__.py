"""The fused engine: whole adaptive solves in one compiled kernel, for the CPU or an NVIDIA GPU.

A kernel takes any number of rows with no new compilation, and uses one core without the GIL. It has
no derivatives. The compilers are imported on first use, and a missing one is a reason to fall back.

A model goes through `parameters` (what is compiled in), `tracing` (jaxprs to `scalars`), `steps`
and `build` (the solve as a `program`), a printer, and `cpu` or `cuda`. `solver` runs the result.
"""

from jaxuq.engines.fused.scalars import Unsupported
from jaxuq.engines.fused.solver import kernel, kernel_if_better, run_traced

__all__ = ["Unsupported", "kernel", "kernel_if_better", "run_traced"]
