"""The fused engine: whole adaptive solves in one compiled kernel, for the CPU or an NVIDIA GPU.

A kernel takes any number of rows with no new compilation, and uses one core without the GIL.
The compilers are imported on first use, and a missing one is a reason to fall back.

A model goes through `parameters` (what is compiled in), `tracing` (jaxprs to `scalars`), `steps`
and `build` (the solve as a `program`), `sensitivities` or `adjoint` for derivatives, a `listing`, a
printer, and `cpu` or `cuda`. `solver` finds the result, and `launch` runs it.
"""

from jaxuq.engines.fused.parameters import Signature, signature_of
from jaxuq.engines.fused.scalars import Unsupported
from jaxuq.engines.fused.solver import (
    find,
    kernel,
    kernel_if_better,
    platform_of,
    refusal,
    run_traced,
)

__all__ = [
    "Signature",
    "Unsupported",
    "find",
    "kernel",
    "kernel_if_better",
    "platform_of",
    "refusal",
    "run_traced",
    "signature_of",
]
