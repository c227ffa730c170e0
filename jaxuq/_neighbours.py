"""Exact nearest neighbours, by the method that suits the device."""

import itertools
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxuq._compiled import jit

Sites = Float[Array, "n d"]
Queries = Float[Array, "m d"]

_BLOCK = 2**24  # The most distances that brute force holds at once.
_SITES_PER_CELL = 3
_GRID_FROM = 20_000
# The most sites that a query looks at in three adjacent cells. Even sites put about nine there.
_LONGEST_RUN = 32


@partial(jit, static_argnames="k")
def nearest(
    sites: Sites, queries: Queries, k: int = 1, alike: Bool[Array, " n"] | None = None
) -> Int[Array, "m k"]:
    """The positions of the `k` sites nearest to each query, nearest first. All must be finite.

    With k = 1, the sites marked `alike` may stand in for one another, which saves searching.
    """
    sites, queries = jax.lax.stop_gradient((sites, queries.astype(sites.dtype)))
    use_grid = k == 1 and sites.shape[1] <= 3 and len(sites) >= _GRID_FROM
    alike = jnp.zeros(len(sites), bool) if alike is None or k > 1 else alike
    return jax.lax.platform_dependent(
        sites,
        queries,
        cpu=partial(by_tree, k=k, alike=alike),
        default=by_grid if use_grid else partial(by_brute_force, k=k),
    )


def by_tree(sites: Sites, queries: Queries, k: int, alike: Array) -> Int[Array, "m k"]:
    """SciPy's k-d tree, on the host."""
    shape = jax.ShapeDtypeStruct((len(queries), k), jnp.int32)
    search = partial(_search_batches, k=k)
    return jax.pure_callback(search, shape, sites, queries, alike, vmap_method="expand_dims")


def _search_batches(sites: Any, queries: Any, alike: Any, k: int) -> np.ndarray:
    sites, queries, alike = map(np.asarray, (sites, queries, alike))
    search, (n, dim) = partial(_search_unsettled, k=k), sites.shape[-2:]
    if sites.size == n * dim and alike.size == n:
        found = search(sites.reshape(n, dim), queries.reshape(-1, dim), alike.ravel())
        return found.reshape(*queries.shape[:-1], k)
    return np.vectorize(search, signature="(n,d),(m,d),(n)->(m,k)")(sites, queries, alike)


def _search_unsettled(
    sites: np.ndarray, queries: np.ndarray, alike: np.ndarray, k: int
) -> np.ndarray:
    """Use a grid to settle the queries that have only alike sites around them.

    Without it, a Hellinger distance between inversions takes 40% to 60% longer.
    """
    from scipy.ndimage import maximum_filter

    dim = sites.shape[1]
    if dim > 3 or alike.mean() < 0.5 or 4 * len(queries) < len(sites):
        return _search(sites, queries, k)
    side = max(1, int((len(sites) / _SITES_PER_CELL) ** (1 / dim)))
    span = min(sites.min(), queries.min()), max(sites.max(), queries.max())
    site_cells, query_cells = (_cells(rows.T, side, [span] * dim) for rows in (sites, queries))
    resident, special = np.full(side**dim, -1, np.int32), np.zeros(side**dim, bool)
    resident.put(site_cells, np.arange(len(sites)))
    special.put(site_cells[~alike], True)
    # A site in the query's own cell is under two cells' widths away, so the nearest one is too.
    resident = np.where(maximum_filter(special.reshape((side,) * dim), 5).ravel(), -1, resident)
    found = resident.take(query_cells)[:, None]
    if (unsettled := np.flatnonzero(found < 0)).size:
        found[unsettled] = _search(sites, queries.take(unsettled, 0), 1)
    return found


def _search(sites: np.ndarray, queries: np.ndarray, k: int) -> np.ndarray:
    order = _spatial_order(sites)
    found = query(tree_of(sites.take(order, 0)), queries, k)[1]
    return order.take(found, mode="clip").astype(np.int32)


def tree_of(rows: np.ndarray) -> Any:
    """SciPy's k-d tree, with the options that build it fastest."""
    from scipy.spatial import KDTree  # Slow to import.

    return KDTree(rows, 16, compact_nodes=False, balanced_tree=False)


def query(tree: Any, rows: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The distances to the `k` nearest points of the tree, or to all, and their positions."""
    k = min(k, tree.n)
    if len(rows) <= 4096:
        found = tree.query(rows, k, workers=-1 if len(rows) * k > 2**15 else 1)
        return found[0].reshape(-1, k), found[1].reshape(-1, k)
    order, back = _spatial_order(rows), np.empty(len(rows), np.intp)
    back[order] = np.arange(len(rows))
    distances, near = tree.query(rows.take(order, 0), k, workers=-1)
    return distances.reshape(-1, k).take(back, 0), near.reshape(-1, k).take(back, 0)


def _spatial_order(rows: np.ndarray) -> np.ndarray:
    """An order that keeps rows close in memory if they are close in space, to halve a search."""
    columns = rows.T[:3]
    side = max(1, int((len(rows) / 8) ** (1 / len(columns))))
    probes = columns[:, :: max(1, len(rows) // 1024)]
    keys = _cells(columns, side, zip(probes.min(1), probes.max(1), strict=True))
    # Sorting keys that carry their positions is several times faster than `argsort`.
    keys <<= 32
    keys |= np.arange(len(rows))
    keys.sort()
    return keys & 0xFFFFFFFF


def _cells(columns: np.ndarray, side: int, spans: Iterable[tuple[Any, Any]]) -> np.ndarray:
    cells = np.zeros(columns.shape[1], np.int64)
    for column, (lower, upper) in zip(columns, spans, strict=True):
        with np.errstate(all="ignore"):
            scaled = (column - lower) * (side / ((upper - lower) or 1))
            cells *= side
            cells += scaled.clip(0, side - 1, out=scaled).astype(np.int32)
    return cells


def by_brute_force(sites: Sites, queries: Queries, k: int) -> Int[Array, "m k"]:
    """Every distance, a block of queries at a time."""

    def search(query: Float[Array, " d"]) -> Int[Array, " k"]:
        distances = jnp.sum((sites - query) ** 2, 1)
        found = distances.argmin()[None] if k == 1 else jax.lax.top_k(-distances, k)[1]
        return found.astype(jnp.int32)

    return jax.lax.map(search, queries, batch_size=max(1, _BLOCK // len(sites)))


def by_grid(sites: Sites, queries: Queries) -> Int[Array, "m 1"]:
    """Look in the cells around each query, and in a k-d tree where that proves nothing."""
    n, dim = sites.shape
    side = max(1, int((n / _SITES_PER_CELL) ** (1 / dim)))
    lower = sites.min(0)
    width = jnp.maximum(jnp.ptp(sites, 0).max() / side, jnp.finfo(sites.dtype).tiny)
    strides = (side + 2) ** np.arange(dim, dtype=np.int32)

    def cell_of(rows: Sites) -> Int[Array, " n"]:
        # A border of empty cells keeps every neighbouring cell inside the table.
        cells = jnp.clip((rows - lower) / width, 0, side - 1).astype(jnp.int32) + 1
        return jnp.sum(cells * strides, 1, dtype=jnp.int32)

    keys, order = jax.lax.sort_key_val(cell_of(sites), jnp.arange(n, dtype=jnp.int32))
    starts = jnp.searchsorted(keys, jnp.arange((side + 2) ** dim + 1)).astype(jnp.int32)
    # Three cells in a row along the first axis are one run of the sorted sites.
    shifts = [strides[1:] @ step for step in itertools.product((-1, 0, 1), repeat=dim - 1)]
    middles = cell_of(queries) + np.array(shifts, np.int32)[:, None]
    first, end, ordered = starts[middles - 1], starts[middles + 2], sites[order]

    def look(step: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        for run in jnp.minimum(first + step.astype(jnp.int32), n - 1):
            distances = jnp.sum((ordered[run] - queries) ** 2, 1)
            best = jnp.minimum(distances, best[0]), jnp.where(distances < best[0], run, best[1])
        return best

    nothing = jnp.full(len(queries), jnp.inf, sites.dtype), jnp.zeros(len(queries), jnp.int32)
    runs = jnp.max(end - first, 0)
    passes = jnp.minimum(runs.max(), _LONGEST_RUN)
    distances, found = jax.lax.fori_loop(jnp.int32(0), passes, look, nothing)
    doubtful = (distances > (0.999 * width) ** 2) | (runs > _LONGEST_RUN)
    settled = partial(_settle_by_leaves, sites, queries, doubtful)
    return jax.lax.cond(doubtful.any(), settled, lambda found: found, order[found])[:, None]


class _Leaves(NamedTuple):
    """The leaves of a balanced k-d tree: about √n boxes, each with as many sites."""

    positions: Int[Array, "leaves size"]
    sites: Float[Array, "leaves size d"]

    @staticmethod
    def of(sites: Sites) -> "_Leaves":
        depth = len(sites).bit_length() // 2
        count, size = 2**depth, -(-len(sites) // 2**depth)

        def split(level: Array, positions: Array) -> Array:
            """Sort each part of this level along its widest axis, so that its halves are boxes."""
            points, part = sites[positions], jnp.arange(count) >> (depth - level)
            highest = jax.ops.segment_max(points.max(1), part, count)
            axis = jnp.argmax(highest - jax.ops.segment_min(points.min(1), part, count), 1)[part]
            keys = jnp.repeat(part, size), sites[positions, axis[:, None]].ravel()
            return jax.lax.sort((*keys, positions.ravel()), num_keys=2)[2].reshape(count, size)

        # The first few sites are repeated, to fill the leaves.
        positions = jnp.arange(count * size, dtype=jnp.int32).reshape(count, size) % len(sites)
        positions = jax.lax.fori_loop(0, depth, split, positions)
        return _Leaves(positions, sites[positions])

    def search(self, queries: Queries) -> tuple[Int[Array, " m"], Int[Array, ""]]:
        """Each query's nearest site, and the number of passes that it took.

        A query visits the leaves nearest first, until the next is further than its best site.
        """
        points, rows = queries[:, None], jnp.arange(len(queries))
        outside = jnp.maximum(self.sites.min(1) - points, points - self.sites.max(1))

        def visit(state: tuple[Array, ...]) -> tuple[Array, ...]:
            gaps, best, found, passes = state
            leaf = gaps.argmin(1)
            distances = jnp.sum((self.sites[leaf] - points) ** 2, 2)
            least, site = distances.min(1), self.positions[leaf, distances.argmin(1)]
            gaps, found = gaps.at[rows, leaf].set(jnp.inf), jnp.where(least < best, site, found)
            return gaps, jnp.minimum(least, best), found, passes + 1

        gaps, none = jnp.sum(jnp.maximum(outside, 0) ** 2, 2), jnp.zeros(len(queries), jnp.int32)
        start = gaps, jnp.full_like(gaps[:, 0], jnp.inf), none, none[0]
        found = jax.lax.while_loop(lambda s: jnp.any(s[0].min(1) < s[1]), visit, start)
        return found[2], found[3]


def _settle_by_leaves(
    sites: Sites, queries: Queries, doubtful: Bool[Array, " m"], found: Int[Array, " m"]
) -> Int[Array, " m"]:
    leaves, pending = _Leaves.of(sites), jnp.flatnonzero(doubtful, size=len(queries))
    block = min(len(queries), max(1, _BLOCK // (len(leaves.sites) + leaves.sites[0].size)))

    def settle(index: Array, found: Array) -> Array:
        rows = jax.lax.dynamic_slice_in_dim(pending, index * block, block)
        return found.at[rows].set(leaves.search(queries[rows])[0])

    return jax.lax.fori_loop(0, -(-doubtful.sum() // block), settle, found)
