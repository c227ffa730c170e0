"""Pure functions that run a model on rows of inputs, a group of rows at a time."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxuq._checks import is_traced
from jaxuq._jax import Packed
from jaxuq.engines.closures import Traced, frozen
from jaxuq.engines.status import Status
from jaxuq.engines.steps import is_explicit
from jaxuq.models.base import ModelLike
from jaxuq.models.ode import ODEModel

Outcome = tuple[Float[Array, "n q"], Int[Array, " n"]]


class Job(NamedTuple):
    """A model to run on inputs of one length and dtype, and what tracing it has shown.

    For an `ODEModel`, `only` may pick one of its methods. `group` is how many rows to `vmap`
    together at most, and `fewest` how many at least.
    """

    model: Packed[ModelLike]
    only: int | None
    outputs: int
    closes_over_tracers: bool
    group: int
    fewest: int

    @staticmethod
    def of(model: ModelLike, x: Any, only: int | None = None) -> "Job":
        packed = Packed(model)
        leaves, structure = jax.tree.flatten(packed)
        shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        return Job(packed, only, *_inspect(structure, shapes, only, x.shape[1], x.dtype))

    def group_for(self, rows: int) -> int:
        return min(self.group, max(self.fewest, 1 << (rows - 1).bit_length()))


@lru_cache(maxsize=64)
def _inspect(
    structure: Any, shapes: Any, only: int | None, dim: int, dtype: Any
) -> tuple[int, bool, int, int]:
    packed = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*shape) for shape in shapes])
    x, model = jax.ShapeDtypeStruct((dim,), dtype), packed.unpack()
    if isinstance(model, ODEModel):
        jaxpr: Any = jax.make_jaxpr(lambda packed, x: packed.unpack().outline(x))(packed, x)
        # Padding a few solves costs less than compiling for another size.
        group, fewest = _ode_group(model, only, jaxpr.out_avals[1].size), 1024
    else:
        jaxpr = jax.make_jaxpr(run_row, static_argnums=1)(packed, only, x)
        group, fewest = (256 if jax.default_backend() == "cpu" else 2**16), 1
    return jaxpr.out_avals[0].size, is_traced(jaxpr.consts), group, fewest


def _ode_group(model: ODEModel, only: int | None, states: int) -> int:
    """What fits a core's cache, or about 2 GB of a GPU."""
    explicit = [is_explicit(method.solver) for method in model.methods]
    if jax.default_backend() == "cpu":
        if explicit[only or 0]:
            return 256 if states <= 12 else 64
        return 64 if states <= 8 else 1
    per_step = states if only is not None and explicit[only] else states**2
    numbers = 16 * per_step + 4 * model.schedule.stops.size * states
    return 1 << max(2**28 // numbers, 1).bit_length() - 1


@partial(jax.jit, static_argnums=1)
def run_row(
    packed: Packed[ModelLike], only: int | None, x: Float[Array, " d"]
) -> tuple[Array, Array]:
    """The model's flat output, NaN on failure, and a `Status`."""
    model = packed.unpack()
    if isinstance(model, ODEModel):
        return model.solve(x, only)
    leaves = [jnp.ravel(jnp.asarray(leaf)) for leaf in jax.tree.leaves(model(x))]
    if not sum(leaf.size for leaf in leaves) or any(map(jnp.iscomplexobj, leaves)):
        raise ValueError("`model` must return at least one number, and only real ones.")
    u = jnp.concatenate(leaves).astype(x.dtype)
    status = jnp.where(jnp.isfinite(u).all(), Status.OK, Status.BAD_OUTPUT)
    status = jnp.where(jnp.isfinite(x).all(), status, Status.BAD_INPUT).astype(jnp.int32)
    return jnp.where(status == Status.OK, u, jnp.nan), status


def _run_group(row: Callable[[Array], Any], x: Float[Array, "size d"]) -> Outcome:
    # A batch axis of one would still turn slices into gathers.
    if len(x) == 1:
        return jax.tree.map(lambda leaf: leaf[None], row(x[0]))
    return jax.vmap(row)(x)


@partial(jax.jit, static_argnums=(1, 2))
def run_block(
    packed: Packed[ModelLike], only: int | None, size: int, x: Float[Array, "rows d"], groups: Any
) -> Outcome:
    """Run the first `groups` groups of `size` rows. One compilation serves any number of them."""
    row = partial(run_row, packed, only)

    def run(index: Array, results: Outcome) -> Outcome:
        new = _run_group(row, jax.lax.dynamic_slice_in_dim(x, index * size, size))
        put = partial(jax.lax.dynamic_update_slice_in_dim, start_index=index * size, axis=0)
        return jax.tree.map(put, results, new)

    shapes = jax.eval_shape(row, x[0])
    empty = jax.tree.map(lambda leaf: jnp.zeros((len(x), *leaf.shape), leaf.dtype), shapes)
    return jax.lax.fori_loop(0, groups, run, empty)


@partial(jax.jit, static_argnums=1)
def run_all(packed: Packed[ModelLike], size: int, x: Float[Array, "n d"]) -> Outcome:
    """Run every row, in a way that any transformation can pass through."""
    row = Traced(partial(run_row, packed, None), x[0])
    return _run_all(row, x, size=size)


def _in_groups(row: Any, x: Float[Array, "n d"], size: int) -> Outcome:
    count = -(-len(x) // size)
    if count == 1:
        return _run_group(row, x)
    size = -(-len(x) // count)
    padded = jnp.pad(x, ((0, count * size - len(x)), (0, 0)), mode="edge")
    results = jax.lax.map(partial(_run_group, row), padded.reshape(count, size, -1))
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[: len(x)], results)


@eqx.filter_custom_jvp
def _run_all(row: Any, x: Float[Array, "n d"], *, size: int) -> Outcome:
    return _in_groups(row, x, size)


@_run_all.def_jvp
def _run_all_jvp(primals: Any, tangents: Any, *, size: int) -> tuple[Outcome, tuple[Array, None]]:
    """Masking a failed row's output leaves 0 × NaN in gradients, so a good row stands in for it."""
    row, x = frozen(primals)
    _, status = _in_groups(row, x, size)
    ok = status == Status.OK
    stand_in = x[jnp.argmax(ok)]

    def masked(row: Any, x: Array) -> Array:
        u, _ = _in_groups(row, jnp.where(ok[:, None], x, stand_in), size)
        return jnp.where(ok[:, None], u, jnp.nan)

    u, change = eqx.filter_jvp(masked, primals, tangents)
    return (u, status), (jnp.zeros_like(u) if change is None else change, None)
