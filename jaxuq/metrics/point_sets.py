"""The discrepancy and Prokhorov metrics between weighted sets of points. Both are eager only."""

import bisect
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxuq._checks import as_rows, is_traced
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.priors.base import Prior
from jaxuq.results.distribution import Distribution

MAX_DISCREPANCY_POINTS = 20_000
MAX_PROKHOROV_PAIRS = 4_000_000
_UNITS = 2**30  # SciPy's flows are 32-bit integers.

PointSet = tuple[np.ndarray, np.ndarray]


def discrepancy(a: Any, b: Any, *, weights: tuple[Any, Any] = (None, None)) -> Float[Array, ""]:
    """The largest difference in probability over closed Euclidean balls.

    `a` and `b` are results, or rows of points with optional `weights`, one array for each. In one
    dimension the value is exact, at any size. In more it is a lower bound, from balls of every
    radius centred on the points, of which at most 20,000 in all may carry weight.
    """
    from scipy.spatial.distance import cdist  # Slow to import.

    (x, p), (y, q) = _as_point_sets(a, b, weights)
    points, which = np.unique(np.vstack([x, y]), axis=0, return_inverse=True)
    excess = np.bincount(which.ravel(), np.concatenate([p, -q]))
    if points.shape[1] == 1:
        return jnp.asarray(min(1.0, np.ptp(np.append(np.cumsum(excess), 0))))
    if len(points) > MAX_DISCREPANCY_POINTS:
        raise ValueError(
            f"`a` and `b` have {len(points):,} points with weight, and the limit is "
            f"{MAX_DISCREPANCY_POINTS:,}. Pass fewer, as from `resample`."
        )
    largest = 0.0
    for centres in np.array_split(points, -(-(len(points) ** 2) // 2**18)):
        distances = cdist(centres, points, "sqeuclidean")
        order = distances.argsort(1)
        # A ball takes all the points at one distance, or none of them.
        whole = np.diff(np.take_along_axis(distances, order, 1), append=np.inf) > 0
        largest = np.abs(excess[order].cumsum(1)).max(where=whole, initial=largest)
    return jnp.asarray(min(1.0, largest))


def prokhorov(a: Any, b: Any, *, weights: tuple[Any, Any] = (None, None)) -> Float[Array, ""]:
    """The Lévy-Prokhorov metric, in the Euclidean distance of the coordinates given.

    By Strassen's theorem it is the least ε for which all but ε of the mass can be matched within
    distance ε, and a maximum flow decides that. The arguments are `discrepancy`'s. It is exact
    once each weight is rounded to a multiple of 2⁻³⁰, for up to 4 million pairs of points.
    """
    from scipy.spatial.distance import cdist  # Slow to import.

    (x, p), (y, q) = _as_point_sets(a, b, weights)
    if len(x) * len(y) > MAX_PROKHOROV_PAIRS:
        raise ValueError(
            f"`a` and `b` have {len(x):,} × {len(y):,} points with weight, and the limit is "
            f"{MAX_PROKHOROV_PAIRS:,} pairs. Pass fewer, as from `resample`."
        )
    distances = cdist(x, y)
    radii = np.unique(np.append(distances[distances < 1], [0, 1]))
    supply, demand = (np.diff(np.rint(np.cumsum(w) * _UNITS), prepend=0) for w in (p, q))

    def unmatched(radius: float) -> float:
        return 1 - _largest_flow(supply, demand, distances <= radius) / _UNITS

    def enough(radius: float) -> bool:
        return unmatched(radius) <= radius

    # Small radii make small graphs, so the search starts from them.
    upper = 1
    while upper < len(radii) - 1 and not enough(radii[upper]):
        upper = min(4 * upper, len(radii) - 1)
    first = bisect.bisect_left(radii, True, upper // 4, upper, key=enough)
    return jnp.asarray(min(radii[first], unmatched(radii[first - 1])) if first else 0.0)


def _largest_flow(supply: np.ndarray, demand: np.ndarray, allowed: np.ndarray) -> int:
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import maximum_flow

    n, m = allowed.shape
    source, sink, (rows, columns) = n + m, n + m + 1, np.nonzero(allowed)
    tails = np.concatenate([rows, n + np.arange(m), np.full(n, source)]).astype(np.int32)
    heads = np.concatenate([n + columns, np.full(m, sink), np.arange(n)]).astype(np.int32)
    capacities = np.concatenate([supply[rows], demand, supply]).astype(np.int32)
    graph = csr_array((capacities, (tails, heads)), shape=(sink + 1, sink + 1))
    return maximum_flow(graph, source, sink).flow_value


def _as_point_sets(a: Any, b: Any, weights: Any) -> tuple[PointSet, PointSet]:
    if is_traced(a, b, weights):
        raise TypeError("`discrepancy` and `prokhorov` are eager only: call them outside `jit`.")
    if not isinstance(weights, tuple | list) or len(weights) != 2:
        raise ValueError("`weights` must be a pair: an array or None for each of `a` and `b`.")
    first, second = _as_point_set(a, weights[0], "a"), _as_point_set(b, weights[1], "b")
    if first[0].shape[1] != second[0].shape[1]:
        raise ValueError(f"`a` has {first[0].shape[1]} columns, but `b` has {second[0].shape[1]}.")
    return first, second


def _as_point_set(points: Any, weights: Any, name: str) -> PointSet:
    if isinstance(points, Distribution | Ensemble):
        if weights is not None:
            raise ValueError(f"`{name}` has weights of its own, so its `weights` must be None.")
        x = points.ensemble.x if isinstance(points, Distribution) else points.x
        weights = points.weights
    elif isinstance(points, Prior):
        raise TypeError(f"`{name}` is a prior, not a set of points: pass its `nodes(key, n)`.")
    else:
        x = as_rows(points, name)
        weights = Ensemble(x, x, weights).weights
    x, weights = np.asarray(x, float), np.asarray(weights, float)
    return x[weights > 0], weights[weights > 0] / weights.sum()
