"""One JAX primitive for "do this job on these rows", so that transformations keep the fused kernel.

`vmap` adds rows, or directions of change. A first derivative becomes another job, and a higher one
goes to the Diffrax engine. When the primitive is compiled, it calls the kernel if that can do the
job on that platform, and is otherwise the Diffrax engine's program.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from jaxuq._compiled import jit
from jaxuq.engines import fused
from jaxuq.engines.batches import SOLVE_ROWS, Backend, Results
from jaxuq.engines.jobs import RowJob
from jaxuq.engines.retry import Attempt
from jaxuq.engines.status import SolveStatus
from jaxuq.engines.system import System

# Up to this many numbers, their whole Jacobian costs less than a reverse sweep and its compilation.
MOST_SENSITIVITIES = 5
# The same, where the kernel has no reverse sweep and the Diffrax engine would run.
_MOST_SENSITIVITIES_WITHOUT_REVERSE = 100
# With this many rows for each member of a batch, the members' own arrays are not copied into rows.
_ROWS_TO_RUN_APART = 256
# In the gradients of the rows of one call.
_MOST_NUMBERS = 2**23

_solve = Primitive(SOLVE_ROWS)
_solve.multiple_results = True


def job_for(
    system: System, arrays: list[Any], attempts: Sequence[Attempt], x: Any, backend: Backend | None
) -> RowJob | None:
    """The job of solving inputs like `x`, or None if that is for the Diffrax engine."""
    # XLA would gather the rows of all devices for a callback, and run all of them on each. And
    # under a mesh, types say how arrays are split, which the primitive does not follow.
    if backend is None and (jax.device_count() > 1 or not jax.sharding.get_abstract_mesh().empty):
        return None
    try:
        job = RowJob(
            fused.signature_of(system, arrays, x.shape[-1], x.dtype), tuple(attempts), backend
        )
    except fused.Unsupported as reason:
        if backend == "fused":
            raise fused.refusal(reason) from None
        return None
    return job if job.is_fused(_platform()) else None


def solve_rows(job: RowJob, arrays: list[Any], x: Float[Array, "n d"]) -> Results:
    u, status = _solve.bind(*arrays, x, job=job)
    return u, status


def _platform() -> str:
    return fused.platform_of(jax.devices()[0])


@partial(jit, static_argnums=0)
def _compiled(job: RowJob, *operands: Array) -> list[Array]:
    return _solve.bind(*operands, job=job)


def _shapes(*operands: Any, job: RowJob) -> list[ShapedArray]:
    return [ShapedArray(*result) for result in job.results(operands[job.count - 1].shape[0])]


def _lower(context: Any, *operands: Any, job: RowJob) -> Any:
    platform = " and ".join(context.platforms or context.module_context.platforms)
    return mlir.lower_fun(partial(job.run, platform), multiple_results=True)(context, *operands)


def _differentiate(operands: Any, changes: Any, *, job: RowJob) -> tuple[list[Any], list[Any]]:
    moving = [type(c) is not ad.Zero and c.dtype != jax.dtypes.float0 for c in changes]
    moving = [flag and np.size(operand) > 0 for flag, operand in zip(moving, operands, strict=True)]
    if not any(moving):
        results = _solve.bind(*operands, job=job)
        return results, list(map(_no_change, results))
    if job.kind != "values" or (first := _first_derivative(job.marked(varied=moving))) is None:

        def of_moving(*moved: Array) -> list[Array]:
            new = iter(moved)
            pairs = zip(operands, moving, strict=True)
            return job.by_diffrax(*(next(new) if flag else operand for operand, flag in pairs))

        chosen = np.flatnonzero(moving)
        return jax.jvp(of_moving, [operands[i] for i in chosen], [changes[i] for i in chosen])

    changes, per_row = [changes[number] for number in first.signature.varied], first.per_row
    leads = [int(per_row[number]) for number in first.signature.varied]
    if first.kind == "forward":
        u, status = _solve.bind(*operands, job=job)
        (change,) = _solve.bind(*operands, *map(jnp.expand_dims, changes, leads), job=first)
        change = jnp.where((status == SolveStatus.OK)[:, None], change[:, 0], 0)
        return [u, status], [change, _no_change(status)]
    u, status, jacobian = _solve.bind(*operands, job=first)
    return [u, status], [_product(tuple(leads), status, jacobian, changes), _no_change(status)]


@partial(jit, static_argnums=0)
def _product(leads: tuple[int, ...], status: Array, jacobian: Array, changes: list[Array]) -> Array:
    """A failed row neither changes nor passes on a gradient, even a NaN."""
    n, ok = len(status), (status == SolveStatus.OK)[:, None]
    flat = [c.reshape(n if lead else 1, -1) for c, lead in zip(changes, leads, strict=True)]
    joined = jnp.hstack([jnp.broadcast_to(part, (n, part.shape[1])) for part in flat])
    terms = jnp.where(ok[..., None], jacobian, 0) * joined[..., None].astype(jacobian.dtype)
    return jnp.where(ok, terms.sum(1), 0)


def _first_derivative(job: RowJob) -> RowJob | None:
    """The job that gives a derivative in both modes, if the kernel can do one."""
    numbers, optional = sum(job.sizes), RowJob(job.signature, job.attempts)
    if job.backend == "diffrax":
        return None
    if numbers > MOST_SENSITIVITIES and optional.becoming("reverse").is_fused(_platform()):
        return job.becoming("forward", 1)
    whole = job.becoming("jacobian")
    is_small = numbers <= _MOST_SENSITIVITIES_WITHOUT_REVERSE or job.backend == "fused"
    return whole if is_small and whole.is_fused(_platform()) else None


def _no_change(result: Array) -> Any:
    return ad.Zero(jax.typeof(result).to_tangent_aval())


def _transpose(pulls: Any, *operands: Any, job: RowJob) -> list[Any]:
    """A "forward" job is linear in its changes."""
    own, changes, reverse = operands[: job.count], operands[job.count :], job.becoming("reverse")
    per_row = job.per_row[: job.count]
    split = sum(job.sizes[: sum(job.per_row[job.count :])])

    def gradient(pull: Array, *own: Array) -> tuple[Array, Array]:
        (rows,) = _solve.bind(*own, pull, job=reverse)
        return rows[:, :split], rows[:, split:].sum(0)

    def in_blocks(pull: Array) -> tuple[Array, Array]:
        """A row's gradient has every shared number, so a few rows are summed at a time."""
        n, size = len(pull), max(_MOST_NUMBERS // sum(job.sizes), 256)
        if n <= size:
            return gradient(pull, *own)

        def blocks(a: Array) -> Array:
            padded = jnp.pad(a, [(0, -n % size)] + [(0, 0)] * (a.ndim - 1))
            return padded.reshape(-1, size, *a.shape[1:])

        def of_block(block: Any) -> tuple[Array, Array]:
            return gradient(block[0], *(block[1].get(i, a) for i, a in enumerate(own)))

        rows = {i: blocks(a) for i, a in enumerate(own) if per_row[i]}
        in_rows, in_common = jax.lax.map(of_block, (blocks(pull), rows))
        return in_rows.reshape(len(in_rows) * size, split)[:n], in_common.sum(0)

    in_rows, in_common = jax.vmap(in_blocks, 1, (1, 0))(ad.instantiate_zeros(pulls[0]))
    found, start = [], 0
    for change, number, size in zip(changes, job.signature.varied, job.sizes, strict=True):
        source, first = (in_rows, start) if per_row[number] else (in_common, start - split)
        part, start = source[..., first : first + size], start + size
        is_wanted = ad.is_undefined_primal(change)
        found.append(
            part.reshape(change.aval.shape).astype(change.aval.dtype) if is_wanted else None
        )
    return [None] * job.count + found


def _batch(_: Any, operands: Any, axes: Any, *, job: RowJob) -> tuple[list[Array], list[Any]]:
    mapped = [axis is not None for axis in axes]
    if not any(mapped):
        return (results := _solve.bind(*operands, job=job)), [None] * len(results)
    operands = [
        a if axis is None else jnp.moveaxis(a, axis, 0)
        for a, axis in zip(operands, axes, strict=True)
    ]
    size, n = len(operands[mapped.index(True)]), operands[job.count - 1].shape[-2]
    triples = list(zip(operands, mapped, job.per_row, strict=True))

    def with_batch(operand: Array, is_mapped: bool) -> Array:
        return operand if is_mapped else jnp.broadcast_to(operand, (size, *np.shape(operand)))

    if job.kind == "forward" and not any(mapped[: job.count]):
        directions = job.signature.directions - 1
        changes = [
            jax.lax.collapse(jnp.moveaxis(with_batch(a, flag), 0, int(lead)), lead, lead + 2)
            for a, flag, lead in triples[job.count :]
        ]
        wider = job.becoming("forward", size * directions)
        (found,) = _solve.bind(*operands[: job.count], *changes, job=wider)
        return [found.reshape(n, size, directions, job.signature.outputs)], [1]

    if n >= _ROWS_TO_RUN_APART and any(flag and not per_row for _, flag, per_row in triples):

        def member(own: dict[int, Array]) -> list[Array]:
            return _solve.bind(*(own.get(i, a) for i, a in enumerate(operands)), job=job)

        results = jax.lax.map(member, {i: a for i, a in enumerate(operands) if mapped[i]})
        return results, [0] * len(results)

    # Whatever is mapped joins the rows. An operand and its changes must do so together.
    owners = [
        *range(job.count),
        *(job.signature.varied if job.kind == "forward" else [job.count - 1]),
    ]
    in_rows = {
        owner for owner, (_, flag, per_row) in zip(owners, triples, strict=False) if flag or per_row
    }
    folded = list(operands)
    for place, (operand, flag, per_row) in enumerate(triples):
        if owners[place] in in_rows:
            operand = with_batch(operand, flag)
            folded[place] = (
                jax.lax.collapse(operand, 0, 2) if per_row else jnp.repeat(operand, n, 0)
            )
    new = job.marked(per_row=[number in in_rows for number in range(job.count)])
    before, after = job.signature.varied, new.signature.varied
    if job.kind == "forward":
        folded[job.count :] = [folded[job.count + before.index(number)] for number in after]
    results = _solve.bind(*folded, job=new)
    if job.kind in ("jacobian", "reverse") and before != after:
        places = np.split(np.arange(sum(new.sizes)), np.cumsum(new.sizes)[:-1])
        results[-1] = results[-1][:, np.concatenate([places[after.index(a)] for a in before])]
    return [result.reshape(size, n, *result.shape[1:]) for result in results], [0] * len(results)


_solve.def_impl(lambda *operands, job: _compiled(job, *operands))
_solve.def_abstract_eval(_shapes)
mlir.register_lowering(_solve, _lower, cacheable=False)
ad.primitive_jvps[_solve] = _differentiate
ad.primitive_transposes[_solve] = _transpose
batching.fancy_primitive_batchers[_solve] = _batch
