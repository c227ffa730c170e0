"""Whole adaptive solves of an `ODEModel` in one compiled kernel, for the CPU or an NVIDIA GPU.

    try:
        solver = FusedSolver(model, x, only=0)  # traces, or finds the kernel in memory
    except Unsupported as reason:               # "it uses the JAX primitive `eigh`"
        ...                                     # use Diffrax
    solver.compile_seconds                      # an estimate; zero when cached on disk
    u, status = solver(x[start:stop])           # as vmap of model.solve(row, only)

A call takes any number of rows with no new compilation, and uses one core without the GIL.
The compilers are imported on first use. A missing one is a reason for `Unsupported`.

A model goes through `parameters` (what is compiled in), `tracing` (jaxprs to `scalars`), `steps`
and `build` (the solve as a `program`), a printer, and `cpu` or `cuda`.
"""

from jaxuq.engines.fused.scalars import Unsupported
from jaxuq.engines.fused.solver import FusedSolver

__all__ = ["FusedSolver", "Unsupported"]
