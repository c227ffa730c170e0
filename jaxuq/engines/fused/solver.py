"""Find or build a model's kernels, and lay out their arguments and results."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxuq.engines.batches import Kernel, nudge
from jaxuq.engines.fused.adjoint import write_adjoint
from jaxuq.engines.fused.build import build
from jaxuq.engines.fused.cpu import CpuKernel
from jaxuq.engines.fused.cuda import ROWS_TO_CHECK, CudaKernel
from jaxuq.engines.fused.launch import call_back, launch, launch_on_gpu, with_tolerances
from jaxuq.engines.fused.linearise import Activity
from jaxuq.engines.fused.parameters import Signature, signature_of
from jaxuq.engines.fused.program import MOST_IN_REGISTERS, Program
from jaxuq.engines.fused.rolling import roll
from jaxuq.engines.fused.scalars import Unforeseen, Unsupported
from jaxuq.engines.fused.sensitivities import Sensitivities
from jaxuq.engines.jaxprs import primitives
from jaxuq.engines.retry import Attempt
from jaxuq.engines.scheme import Scheme
from jaxuq.engines.status import SolveStatus
from jaxuq.engines.system import System
from jaxuq.engines.task import Demand
from jaxuq.engines.tolerances import rtol_in

_KERNELS = {"cpu": CpuKernel, "cuda": CudaKernel}
# XLA takes at least this long to compile a solve. A longer wait for the fused kernel is repaid
# within this many rows, since compiling and solving both grow with the size of the program.
_SECONDS_FOR_XLA, _ROWS_TO_REPAY = 1.0, 1000
# Kernels that stay loaded. Dropping one frees its machine code.
_MOST_KERNELS = 128
# In the arguments and results of one eager call.
_MOST_NUMBERS = {"cpu": 2**22, "cuda": 2**28}


def kernel(
    system: System, arrays: list[Any], attempt: Attempt, rows: Any, demand: Demand
) -> Kernel:
    """The kernel, or an error that says why there can be none."""
    try:
        return _as_kernel(*_for_rows(system, arrays, attempt, rows, demand), arrays, attempt)
    except Unsupported as reason:
        raise refusal(reason) from None


def refusal(reason: Unsupported) -> ValueError:
    return ValueError(f'`backend="fused"` cannot run this model: {reason}.')


def kernel_if_better(
    system: System,
    arrays: list[Any],
    attempt: Attempt,
    rows: Any,
    demand: Demand,
    other: Callable[[Any], Kernel],
) -> Kernel:
    """The kernel, if it can run the model and the rows repay compiling it, or else `other(rows)`.

    On a GPU, it must also agree with that other kernel on some of the rows.
    """
    try:
        signature, compiled = _for_rows(system, arrays, attempt, rows, demand)
    except Unsupported:
        return other(rows)
    allowed = _seconds_for_xla(system, attempt, demand.rows) * (4 if demand.jacobian else 1)
    if demand.rows < _ROWS_TO_REPAY and compiled.compile_seconds() > allowed:
        return other(rows)
    own = _as_kernel(signature, compiled, arrays, attempt)
    if isinstance(compiled, CpuKernel):
        return own
    sample, (device,) = rows[:: -(-len(rows) // ROWS_TO_CHECK)], rows.devices()
    agrees = compiled.agrees_with_diffrax(
        device.device_kind, lambda: own.call(sample), lambda: other(sample).call(sample)
    )
    return own if agrees else other(rows)


def _seconds_for_xla(system: System, attempt: Attempt, rows: int) -> float:
    """About how long the Diffrax engine takes to compile, and for dense factorisations."""
    seconds = _SECONDS_FOR_XLA + 0.01 * sum(1 for _ in primitives(system.field.jaxpr))
    is_implicit = attempt.scheme is not None and not attempt.scheme.is_explicit
    return seconds + is_implicit * rows * 1e-8 * system.states**2 * (system.states + 300)


def _for_rows(
    system: System, arrays: list[Any], attempt: Attempt, rows: Any, demand: Demand
) -> tuple[Signature, Any]:
    signature = signature_of(system, arrays, dim := rows.shape[1], rows.dtype)
    if demand.jacobian:
        signature = signature.marked(varied=[False] * len(arrays) + [True])._replace(directions=dim)
    return signature, find(signature, attempt.scheme, _platform(rows))


def _as_kernel(signature: Signature, compiled: Any, arrays: list[Any], attempt: Attempt) -> Kernel:
    shared = with_tolerances(signature.shared(arrays, (), np), attempt)
    call = functools.partial(_jacobians if signature.varied else launch, compiled, shared)
    on_cpu, outputs = (
        isinstance(compiled, CpuKernel),
        signature.outputs * (signature.directions or 1),
    )
    most = _MOST_NUMBERS["cpu" if on_cpu else "cuda"] // (
        compiled.outputs + signature.directions**2
    )
    if not on_cpu:
        call, most = functools.partial(launch_on_gpu, call, compiled.xp), min(most, 2**20)
        return Kernel(call, most, most, outputs, "fused")
    group = 64 if signature.system.states * (1 + signature.directions) < 256 else compiled.lanes
    return Kernel(call, group, max(min(most, 2**14), group), outputs, "fused")


def _jacobians(compiled: Any, shared: Any, x: Any) -> tuple[Any, Any]:
    """Each row's Jacobian in x, flattened by its rows."""
    xp, (n, dim) = compiled.xp, x.shape
    changes = xp.broadcast_to(xp.eye(dim, dtype=x.dtype).ravel(), (n, dim * dim))
    found, status = launch(compiled, shared, xp.concatenate([x, changes, nudge(x, xp, 1)], 1))
    slopes = found.reshape(n, 1 + dim, compiled.outputs // (1 + dim))[:, 1:].transpose(0, 2, 1)
    slopes = xp.ascontiguousarray(slopes).reshape(n, dim * slopes.shape[1])
    status[(status == 0) & ~xp.isfinite(slopes).all(1)] = SolveStatus.BAD_OUTPUT.value
    slopes[status != 0] = np.nan
    return slopes, status


def run_traced(
    signature: Signature, attempts: Sequence[Attempt], platform: str, *operands: Array
) -> tuple[Array, Array]:
    """Every attempt on every row, from inside a traced program. A failed row is NaN.

    The model's operands may be followed by one of these, to give more after each row's outputs:

        nothing                      with operands that vary, their Jacobian, by columns
        changes of those that vary   the outputs' changes along each; the first is the probe's
        the outputs' weights         with no directions, the gradient of their weighted sum
    """
    kernels = {attempt: find(signature, attempt.scheme, platform) for attempt in attempts}
    count, n = len(signature.operands), len(operands[len(signature.operands) - 1])
    own, given, varied = operands[:count], operands[count:], signature.varied
    if not varied:
        return call_back(kernels, signature.shared(own, (), jnp), signature.rows(own, (), jnp))

    def joined(parts: Sequence[Array], lead: tuple[int, ...]) -> Array:
        flat = [part.reshape(*lead, -1) for part in parts] or [jnp.zeros((*lead, 0))]
        return jnp.concatenate(flat, -1, dtype=signature.dtype)

    split, directions = len(signature.chosen(per_row=True, varied=True)), signature.directions
    in_row = joined([nudge(own[i], jnp, 1) for i in varied[:split]], (n,))
    in_common = joined([nudge(own[i], jnp) for i in varied[split:]], ())
    if not directions:
        extras = in_row, jnp.ones((n, 1)), *given
        shared, rows = signature.shared(own, [in_common], jnp), signature.rows(own, extras, jnp)
        return call_back(kernels, shared, rows, signature.outputs)
    if given:
        others = (
            joined(given[:split], (n, directions - 1)),
            joined(given[split:], (directions - 1,)),
        )
        weights = jnp.broadcast_to(jnp.arange(directions) == 0, (n, directions))
        extras, common = [in_row, others[0], weights], [in_common, others[1]]
    else:
        unit, width = np.eye(directions, dtype=signature.dtype), in_row.shape[1]
        changes = jnp.broadcast_to(unit[:, :width], (n, directions, width))
        extras = [changes, in_row, jnp.broadcast_to(in_common, (n, len(in_common)))]
        common = [unit[:, width:]]
    return call_back(kernels, signature.shared(own, common, jnp), signature.rows(own, extras, jnp))


def find(signature: Signature, scheme: Scheme | None, platform: str) -> Any:
    """The `CpuKernel` or `CudaKernel`. It compiles on its first launch."""
    found = _kernel_or_reason(signature, scheme, platform)
    if isinstance(found, str):
        raise Unsupported(found)
    if isinstance(found, CudaKernel) and found.fault:
        raise Unsupported(found.fault)
    return found


def platform_of(device: Any) -> str:
    return "cuda" if "cuda" in device.client.platform_version.lower() else device.platform


def _platform(x: Any) -> str:
    """The eager driver keeps rows in NumPy arrays on the CPU, and only there."""
    if isinstance(x, np.ndarray):
        return "cpu"
    device, *others = x.devices()
    return "cuda" if not others and platform_of(device) == "cuda" else "other devices"


def write(signature: Signature, scheme: Scheme, most_to_unroll: int) -> Program:
    """The solve, with the derivatives that the signature asks for."""
    program = build(signature, scheme, most_to_unroll)
    if signature.directions:
        forward = Sensitivities(Activity(program), signature.directions, reported=True)
        program.statements = forward.of(program.statements)
    elif signature.varied:
        write_adjoint(Activity(program))
    if signature.system.states > MOST_IN_REGISTERS:
        roll(program)
    return program


@functools.lru_cache(maxsize=_MOST_KERNELS)
def _kernel_or_reason(signature: Signature, scheme: Scheme, platform: str) -> Any:
    """A refusal is remembered too, since finding it may take a second of tracing."""
    if (kind := _KERNELS.get(platform)) is None:
        return f"its inputs must lie on the CPU or on one NVIDIA GPU, not on {platform}"
    try:
        kind.require_compiler()
        with _without_collecting():
            most = kind.most_to_unroll(scheme.is_explicit and not signature.varied)
            program, dtype = write(signature, scheme, most), signature.dtype
            if kind is CpuKernel:
                return CpuKernel(program, dtype, scheme.watches_stiffness)
            return CudaKernel(program, dtype, 100 * rtol_in(dtype, scheme.rtol))
    except Unforeseen as failure:
        _warn_once(str(failure))
        return str(failure)
    except Unsupported as reason:
        return str(reason)


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Python's collector would walk the formulas again and again, for half of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"The fused kernel failed in an unforeseen way: {reason}. Diffrax gives the same answers, "
        f"several times more slowly. Please report this, with JAX's version, {jax.__version__}.",
        RuntimeWarning,
        stacklevel=2,
    )
