"""Run compiled kernels on rows of inputs, passing the rows that fail to the next attempt."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxuq._checks import is_traced
from jaxuq.engines.fused.build import build
from jaxuq.engines.fused.cpu import CpuKernel
from jaxuq.engines.fused.cuda import CudaKernel
from jaxuq.engines.fused.parameters import RETRYING, Signature, split
from jaxuq.engines.fused.scalars import Unsupported
from jaxuq.engines.integrate import Method
from jaxuq.engines.status import Status
from jaxuq.models.ode import ODEModel

_KERNELS = {"cpu": CpuKernel, "cuda": CudaKernel}


class FusedSolver:
    """`jax.vmap(lambda row: model.solve(row, only))`, with each whole solve in one kernel.

    `x` gives the width, dtype and device of the inputs. Making one traces the model, or raises
    `Unsupported`. It compiles on the first call. Both steps are cached.
    """

    def __init__(self, model: ODEModel, x: Float[Array, "n d"], only: int | None = None) -> None:
        if not isinstance(model, ODEModel):
            raise Unsupported("it is not an ODEModel")
        self.platform = _platform(x)
        self._signature, self._shared = split(model, x.shape[1], x.dtype)
        if self.platform != "cpu" and is_traced(x, self._shared):
            raise Unsupported("on a GPU it runs eagerly only")
        self._methods = model.methods if only is None else (model.methods[only],)
        self._kernels = [_kernel(self._signature, m, self.platform) for m in self._methods]
        self.outputs: int = self._kernels[0].outputs

    @property
    def compile_seconds(self) -> float:
        """Roughly what the first method still costs to compile: zero once it is cached."""
        return self._kernels[0].compile_seconds()

    def __call__(self, x: Any) -> tuple[Any, Any]:
        """The readings, NaN where a solve failed, and each row's `Status`, for any number of rows.

        On the CPU the results are NumPy arrays, and a call uses one core without holding the GIL,
        so give each thread its own rows. Under `jit` or `vmap` it is a callback on every core, and
        has no derivative. On a GPU, JAX arrays go in and come out.
        """
        dim, dtype = self._signature.dim, self._signature.dtype
        if x.ndim != 2 or x.shape[1] != dim or x.dtype != dtype:
            raise ValueError(f"`x` must be {dtype} with {dim} columns, not {x.dtype}{x.shape}.")
        if self.platform != "cpu":
            return self._run_on_gpu(x)
        if not is_traced(x, self._shared):
            return self._run(x, self._shared)
        u = jax.ShapeDtypeStruct((len(x), self.outputs), dtype)
        shapes = u, jax.ShapeDtypeStruct((len(x),), np.int32)
        return jax.pure_callback(
            self._run_in_threads, shapes, x, self._shared, vmap_method="sequential"
        )

    def _run_in_threads(self, x: Any, shared: Any) -> tuple[np.ndarray, ...]:
        x, run = np.asarray(x), functools.partial(self._run, shared=np.asarray(shared))
        with ThreadPoolExecutor() as pool:
            parts = list(pool.map(run, np.array_split(x, 1 + min(len(x) // 512, 255))))
        return tuple(map(np.concatenate, zip(*parts, strict=True)))

    def _run_on_gpu(self, x: Array) -> tuple[Array, Array]:
        """DLPack lends each library the other's memory, and orders their streams."""
        cupy = self._kernels[0].xp
        rows = cupy.from_dlpack(x)
        with rows.device:
            u, status = self._run(rows, self._shared)
            # The kernels must have read `x` before JAX may reuse its memory.
            cupy.cuda.get_current_stream().synchronize()
            return jax.dlpack.from_dlpack(u), jax.dlpack.from_dlpack(status)

    def _run(self, x: Any, shared: Any) -> tuple[Any, Any]:
        xp = self._kernels[0].xp
        x = xp.ascontiguousarray(x)
        first, *others = [
            (kernel, again)
            for kernel, method in zip(self._kernels, self._methods, strict=True)
            for again in ([False] if method.hands_over else [False, True])
        ]
        u, status = _attempt(*first, x, shared)
        for attempt in others:
            hard = xp.flatnonzero(status > float(Status.BAD_INPUT))
            hard = hard[status[hard] != float(Status.BAD_OUTPUT)]
            if not hard.size:
                break
            u[hard], status[hard] = _attempt(*attempt, x[hard], shared)
        return u, status.astype(np.int32)


def _attempt(kernel: Any, again: bool, x: Any, shared: Any) -> tuple[Any, Any]:
    shared = np.array(shared)
    shared[RETRYING] = again
    u, status = kernel.xp.empty((len(x), kernel.outputs), x.dtype), kernel.xp.empty(len(x), x.dtype)
    kernel.launch(x, kernel.xp.asarray(shared), u, status)
    return u, status


def _platform(x: Any) -> str:
    if isinstance(x, np.ndarray):
        return "cpu"
    concrete = isinstance(x, jax.Array) and not is_traced(x)
    device, *others = x.devices() if concrete else jax.devices()[:1]
    if device.platform == "cpu":
        return "cpu"
    if others or "cuda" not in device.client.platform_version.lower():
        raise Unsupported("its inputs must lie on the CPU or on one NVIDIA GPU")
    return "cuda"


def _kernel(signature: Signature, method: Method, platform: str) -> Any:
    try:
        hash((signature, method))
    except TypeError:
        raise Unsupported("it holds an object that cannot be hashed") from None
    kernel = _kernel_or_reason(signature, method, platform)
    if isinstance(kernel, str):
        raise Unsupported(kernel)
    return kernel


@functools.lru_cache(maxsize=64)
def _kernel_or_reason(signature: Signature, method: Method, platform: str) -> Any:
    """A refusal is remembered too, since finding it may take a second of tracing."""
    kind = _KERNELS[platform]
    try:
        kind.require_compiler()
        return kind(build(signature, method, kind.most_to_unroll), signature.dtype)
    except Unsupported as refusal:
        return str(refusal)
