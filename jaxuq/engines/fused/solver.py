"""Find or build a model's kernel, and run it on rows of inputs."""

import functools
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from jaxuq._checks import is_traced
from jaxuq.engines.batches import Kernel, Results
from jaxuq.engines.fused.build import build
from jaxuq.engines.fused.cpu import CpuKernel
from jaxuq.engines.fused.cuda import CudaKernel
from jaxuq.engines.fused.parameters import Signature, shared_values, signature_of
from jaxuq.engines.fused.scalars import Unforeseen, Unsupported
from jaxuq.engines.jaxprs import primitives
from jaxuq.engines.retry import Attempt, retry_rows
from jaxuq.engines.scheme import Scheme
from jaxuq.engines.system import System
from jaxuq.engines.task import Demand

_KERNELS = {"cpu": CpuKernel, "cuda": CudaKernel}
# XLA takes at least this long to compile a solve. A longer wait for the fused kernel is repaid
# within this many rows, since compiling and solving both grow with the size of the program.
_SECONDS_FOR_XLA, _ROWS_TO_REPAY = 1.0, 1000
# Kernels that stay loaded. Dropping one frees its machine code.
_MOST_KERNELS = 64


def kernel(
    system: System, arrays: list[Any], attempt: Attempt, rows: Any, demand: Demand
) -> Kernel:
    """The kernel, or an error that says why there can be none."""
    return _as_kernel(_required(system, arrays, attempt, rows), arrays, attempt, rows)


def kernel_if_better(
    system: System, arrays: list[Any], attempt: Attempt, rows: Any, demand: Demand
) -> Kernel | None:
    """The kernel, if it can run the model and the rows repay compiling it."""
    # The CUDA kernel has not been checked on a GPU, so it runs only when asked for.
    if not isinstance(rows, np.ndarray):
        return None
    try:
        compiled = find(system, arrays, attempt, rows)
    except Unsupported:
        return None
    waits = compiled.compile_seconds() > _seconds_for_xla(system, attempt, demand.rows)
    if waits and demand.rows < _ROWS_TO_REPAY:
        return None
    return _as_kernel(compiled, arrays, attempt, rows)


def _seconds_for_xla(system: System, attempt: Attempt, rows: int) -> float:
    """About how long the Diffrax engine takes to compile, and for dense factorisations."""
    seconds = _SECONDS_FOR_XLA + 0.01 * sum(1 for _ in primitives(system.field.jaxpr))
    is_implicit = attempt.scheme is not None and not attempt.scheme.is_explicit
    return seconds + is_implicit * rows * 1e-8 * system.states**2 * (system.states + 300)


def run_traced(
    system: System, arrays: list[Any], attempts: Sequence[Attempt], x: Float[Array, "n d"]
) -> Results:
    """Under `jit` or `vmap` the kernels run in a callback, on every core."""
    compiled = {attempt: _required(system, arrays, attempt, x) for attempt in attempts}
    outputs = jax.ShapeDtypeStruct((len(x), system.observe.results.size), x.dtype)
    shapes = outputs, jax.ShapeDtypeStruct((len(x),), np.int32)

    def on_host(arrays: list[Any], x: Any) -> tuple[np.ndarray, ...]:
        arrays, x = jax.tree.map(np.asarray, (arrays, x))

        def run(attempt: Attempt, rows: np.ndarray) -> Any:
            return _launch(compiled[attempt], shared_values(arrays, attempt.tighter, x.dtype), rows)

        def solve(rows: np.ndarray) -> Any:
            return retry_rows(attempts, run, rows, *run(attempts[0], rows))

        with ThreadPoolExecutor() as pool:
            parts = list(pool.map(solve, np.array_split(x, 1 + min(len(x) // 512, 255))))
        return tuple(map(np.concatenate, zip(*parts, strict=True)))

    @eqx.filter_custom_jvp
    def call(arrays: list[Any], x: Array) -> Results:
        return jax.pure_callback(on_host, shapes, arrays, x, vmap_method="sequential")

    @call.def_jvp
    def _(primals: Any, tangents: Any) -> Any:
        raise ValueError('`backend="fused"` has no derivatives. Leave `backend` unset.')

    return call(arrays, x)


def _as_kernel(compiled: Any, arrays: list[Any], attempt: Attempt, rows: Any) -> Kernel:
    shared = shared_values(arrays, attempt.tighter, rows.dtype)
    if isinstance(compiled, CpuKernel):
        call, group, most = _launch, 64, 2**14
    else:
        call, group, most = _launch_on_gpu, 2**20, 2**20
    return Kernel(functools.partial(call, compiled, shared), group, most, compiled.outputs, "fused")


def _launch(compiled: Any, shared: np.ndarray, x: Any) -> tuple[Any, Any]:
    xp = compiled.xp
    u, status = xp.empty((len(x), compiled.outputs), x.dtype), xp.empty(len(x), x.dtype)
    compiled.launch(xp.ascontiguousarray(x), xp.asarray(shared), u, status)
    u[status != 0] = np.nan
    return u, status.astype(np.int32)


def _launch_on_gpu(compiled: Any, shared: np.ndarray, x: Array) -> tuple[Array, Array]:
    """DLPack lends each library the other's memory, and orders their streams."""
    cupy = compiled.xp
    rows = cupy.from_dlpack(x)
    with rows.device, jax.enable_x64(x.dtype == np.float64):
        u, status = _launch(compiled, shared, rows)
        # The kernel must have read `x` before JAX may reuse its memory.
        cupy.cuda.get_current_stream().synchronize()
        return jax.dlpack.from_dlpack(u), jax.dlpack.from_dlpack(status)


def _required(system: System, arrays: list[Any], attempt: Attempt, x: Any) -> Any:
    try:
        return find(system, arrays, attempt, x)
    except Unsupported as reason:
        raise ValueError(f'`backend="fused"` cannot run this model: {reason}.') from None


def find(system: System, arrays: list[Any], attempt: Attempt, x: Any) -> Any:
    """The `CpuKernel` or `CudaKernel` for inputs like `x`. It compiles on its first launch."""
    signature = signature_of(system, arrays, x.shape[1], x.dtype)
    found = _kernel_or_reason(signature, attempt.scheme, _platform(x))
    if isinstance(found, str):
        raise Unsupported(found)
    return found


def _platform(x: Any) -> str:
    if isinstance(x, np.ndarray):
        return "cpu"
    device, *others = jax.devices()[:1] if is_traced(x) else x.devices()
    if device.platform == "cpu":
        return "cpu"
    if is_traced(x):
        raise Unsupported("on a GPU it runs eagerly only")
    if others or "cuda" not in device.client.platform_version.lower():
        raise Unsupported("its inputs must lie on the CPU or on one NVIDIA GPU")
    return "cuda"


@functools.lru_cache(maxsize=_MOST_KERNELS)
def _kernel_or_reason(signature: Signature, scheme: Scheme, platform: str) -> Any:
    """A refusal is remembered too, since finding it may take a second of tracing."""
    kind = _KERNELS[platform]
    try:
        kind.require_compiler()
        return kind(build(signature, scheme, kind.most_to_unroll), signature.dtype)
    except Unforeseen as failure:
        _warn_once(str(failure))
        return str(failure)
    except Unsupported as refusal:
        return str(refusal)


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"The fused kernel failed in an unforeseen way: {reason}. Diffrax gives the same answers, "
        f"several times more slowly. Please report this, with JAX's version, {jax.__version__}.",
        RuntimeWarning,
        stacklevel=2,
    )
