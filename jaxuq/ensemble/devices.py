"""Spread rows over devices, so that each draws, solves and keeps its own."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, PRNGKeyArray

from jaxuq._checks import as_count, as_key
from jaxuq._compiled import jit
from jaxuq._jax import Packed
from jaxuq.engines import eager
from jaxuq.priors.base import Method, Prior

BY_ROWS = PartitionSpec("nodes")


def mesh_of(devices: Any) -> Mesh | None:
    """One axis over `devices`, or None if that is just the default device."""
    devices = [devices] if isinstance(devices, jax.Device) else devices
    valid = isinstance(devices, list | tuple) and all(isinstance(d, jax.Device) for d in devices)
    if not valid or not 0 < len(set(devices)) == len(devices):
        raise ValueError(
            f"`devices` must be distinct devices from `jax.devices()`, but is {devices!r}."
        )
    return None if list(devices) == jax.local_devices()[:1] else Mesh(np.array(devices), "nodes")


def mesh_under(x: Any) -> Mesh | None:
    """The devices that `x` is split over, if it is split."""
    if not isinstance(x, jax.Array) or x.is_fully_replicated:
        return None
    sharding = x.sharding
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh):
        return mesh_of(list(sharding.mesh.devices.flat))
    return mesh_of(sorted(x.sharding.device_set, key=lambda device: device.id))


def place(x: Array, mesh: Mesh) -> Array:
    """Split the rows evenly over the mesh. JAX has no uneven split, so otherwise copy them all."""
    return jax.device_put(x, _sharding(mesh, len(x)))


def _sharding(mesh: Mesh, rows: int) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec() if rows % mesh.size else BY_ROWS)


def draw(prior: Prior, key: Any, n: Any, method: Method, mesh: Mesh) -> Float[Array, "n d"]:
    """`prior.nodes`, placed on the mesh. A node of a cube follows from its index alone."""
    if prior.uniform_on_cube:
        return _draw_in_place(Packed(prior), as_key(key), as_count(n, "n"), method, mesh)
    return place(prior.nodes(key, n, method=method), mesh)


@partial(jit, static_argnums=(2, 3, 4))
def _draw_in_place(
    prior: Packed[Prior], key: PRNGKeyArray, n: int, method: Method, mesh: Mesh
) -> Array:
    x = prior.unpack().nodes(key, n, method=method)
    return jax.lax.with_sharding_constraint(x, _sharding(mesh, n))


@partial(jit, static_argnums=1)
def pad_evenly(x: Array, mesh: Mesh) -> Array:
    """Repeat the last row until every device has as many."""
    padded = jnp.pad(x, ((0, -len(x) % mesh.size), (0, 0)), mode="edge")
    return jax.lax.with_sharding_constraint(padded, NamedSharding(mesh, BY_ROWS))


@partial(jit, static_argnums=(1, 2))
def trim(results: Any, rows: int, mesh: Mesh) -> Any:
    """Undo `pad_evenly`."""
    kept = jax.tree.map(lambda leaf: leaf[:rows], results)
    return jax.lax.with_sharding_constraint(kept, _sharding(mesh, rows))


@partial(jit, static_argnums=(1, 2))
def every_nth(x: Array, stride: int, mesh: Mesh) -> Array:
    """A few rows of a split array, the same ones for every process."""
    return jax.lax.with_sharding_constraint(x[::stride], NamedSharding(mesh, PartitionSpec()))


def local_parts(x: Array) -> list[Any]:
    """This process's parts of a split array."""
    return [eager.local(shard.data) for shard in x.addressable_shards]


def joined(x: Array, *parts: Any) -> Array:
    """One array from a part for each of `local_parts(x)`, split as `x` is."""
    shards = x.addressable_shards
    placed = [jax.device_put(part, s.device) for part, s in zip(parts, shards, strict=True)]
    return jax.make_array_from_single_device_arrays(
        (len(x), *parts[0].shape[1:]), x.sharding, placed
    )
