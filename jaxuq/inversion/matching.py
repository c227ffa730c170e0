"""The default inversion: observed probability goes to the nodes whose outputs are nearest.

It runs on the host in float64, since its sizes depend on the data and it rests on k-d trees.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxuq._checks import is_traced, require
from jaxuq._neighbours import query, tree_of
from jaxuq.inversion.coordinates import best_logarithms, straighten, whiten
from jaxuq.inversion.reach import out_of_reach, some_of
from jaxuq.priors.base import Rows

_SPREAD_TOLERANCE = 0.025  # The most that smoothing may change a standard deviation.
_FINE_GRID = 32  # A box with this many bins a side, none empty, is in reach but for a sliver.
_MAX_PAIRS = 2**20  # Of a sample and a node within its kernel.
_NEGLIGIBLE_LOG = 16  # Nodes this far below every bin's centre in log-density get nothing.
_SPARSE_GAP = 0.25  # From this gap on, spreads were over 10% too wide in simulations.
_NOTABLE_LOSS = 0.01
MAX_LOST = 0.05


class Match(NamedTuple):
    """The nodes' probabilities, which sum to 1 less the mass that is surely out of reach.

    `likely_lost` includes the mass that is only probably so. `gap` is the median distance from an
    observation to the nearest output, in observed standard deviations for each dimension.
    """

    masses: Float[Array, " n"]
    likely_lost: Float[Array, ""]
    gap: Float[Array, ""]


def match(
    x: Rows, u: Rows, volumes: Array, samples: Rows, log_density: Array | None, boxed: bool = False
) -> Match:
    """Match observed `samples`, or draws of a measure whose `log_density` at `u` is given.

    `boxed` says that the measure is uniform on the unit cube.
    """
    arrays, run = (x, u, volumes, samples, log_density), partial(_on_host, boxed=boxed)
    if not is_traced(arrays):
        return Match(*jax.device_put(run(*arrays)))
    shapes = [jax.ShapeDtypeStruct(shape, volumes.dtype) for shape in (volumes.shape, (), ())]
    arrays = jax.lax.stop_gradient(arrays)
    return Match(*jax.pure_callback(run, shapes, *arrays, vmap_method="sequential"))


def require_enough_nodes(weights: Array, found: Match, lost: Any, max_lost: Any) -> Array:
    """Refuse if the nodes cannot resolve the data, or (below `max_lost=1`) the mass lost."""
    gap, likely = found.gap, found.likely_lost
    gap, likely = (gap, likely) if is_traced(found) else map(np.asarray, (gap, likely))
    # If most of the data are out of reach, the caller's error about that says more.
    weights = require(
        (gap <= 1) | ((lost > max_lost) & (likely > 0.5)),
        "The nodes are too few: their outputs lie further apart than `observed` is wide. Use more "
        "nodes, or a narrower prior. For observed samples, `invert(..., noise=)` interpolates "
        "between the nodes; the noise may be 0.",
        weights,
    )
    return require(
        (likely <= 2 * lost) | (likely <= MAX_LOST) | (max_lost >= 1),
        "The nodes are too few to tell how much of `observed` the model can reach: much of it lies "
        "just beyond their outputs. Use more nodes, or widen the prior.",
        weights,
    )


def doubts_about(lost: Float[Array, ""], gap: Float[Array, ""] | None) -> list[str]:
    """Reasons for distrust, from the mass lost and the `gap` between samples and outputs."""
    doubts = []
    if lost >= _NOTABLE_LOSS:
        doubts.append(f"No output reaches {float(lost):.1%} of the observed mass: it was left out.")
    if gap is not None and gap >= _SPARSE_GAP:
        doubts.append("The nodes lie far from the samples, which widens the spreads. Use more.")
    return doubts


def _on_host(x: Any, u: Any, volumes: Any, samples: Any, log_density: Any, boxed: bool) -> list:
    x, u, volumes, samples = map(np.asarray, (x, u, volumes, samples))
    masses, likely_lost, gap = np.zeros(len(u)), 0, 0
    counted = volumes > 0
    if boxed:
        inside = np.flatnonzero(counted & np.isfinite(np.asarray(log_density)))
        masses[inside] = _on_fine_grid(u.take(inside, 0), volumes[inside])
    # Under `jit`, a bad argument may arrive here before its own check has raised.
    if not masses.any() and counted.any() and np.isfinite(samples).all():
        kept = np.flatnonzero(counted)
        x, u, volumes = (a.take(kept, 0).astype(float, copy=False) for a in (x, u, volumes))
        log_density = None if log_density is None else np.asarray(log_density)[kept]
        with np.errstate(over="ignore"):
            masses[kept], likely_lost, gap = _by_distance(x, u, volumes, samples, log_density)
    return [np.asarray(part, volumes.dtype) for part in (masses, likely_lost, gap)]


def _on_fine_grid(unit: np.ndarray, volumes: np.ndarray) -> np.ndarray | float:
    """The quick way for a box that holds many nodes, or zero if a bin would be empty."""
    count, outputs = unit.shape
    side = int(min(count**0.6, count / 32) ** (1 / outputs))
    if side < _FINE_GRID:
        return 0
    bins = np.ravel_multi_index(tuple((side * unit.T).astype(int)), (side,) * outputs, "clip")
    totals = np.bincount(bins, volumes, side**outputs)
    return volumes / (totals * len(totals))[bins] if totals.all() else 0


def _by_distance(
    x: np.ndarray, u: np.ndarray, volumes: np.ndarray, samples: np.ndarray, log_density: Any
) -> tuple[np.ndarray, float, float]:
    inputs, rounding = x.shape[1], 64 * np.finfo(samples.dtype).eps
    observed = samples.astype(float)
    logged = best_logarithms(observed)
    straight = straighten(u, logged)
    points, samples = whiten(straight, straighten(observed, logged), inputs, rounding)
    first, site_of = _distinct(points)
    sites = tree_of(points.take(first, 0))
    lost, likely = out_of_reach(sites, samples, inputs)
    if logged.any() and likely.any():
        # Logarithms can stretch a part of the range until it looks empty of nodes.
        plain, observed = whiten(u.take(first, 0), observed, inputs, rounding)
        lost = lost & out_of_reach(tree_of(plain), observed, inputs)[1]
    samples, kept = samples[~lost], 1 - lost.mean()
    if not kept:
        return np.zeros(len(u)), 1, 0
    # Nodes that share probability must sample the prior along a contour, if there are contours.
    # Sharing among k nodes undoes about CV²/k of their weights, where CV² = Var(w) / E(w)².
    variation = len(volumes) * (volumes @ volumes) / volumes.sum() ** 2 - 1
    has_contours = u.shape[1] < inputs
    fewest = round(4 + 32 * variation if has_contours else 1 + 3 * min(variation, 1))
    if log_density is None:
        pooled = np.bincount(site_of, volumes)
        # The inputs' spreads are known from the nearest nodes, unless they vary along contours.
        watched = (u if has_contours else x).take(first, 0)
        shares, gaps = _by_kernels(sites, samples, pooled, np.bincount(site_of), fewest, watched)
        masses = volumes * (shares / pooled)[site_of]
    else:
        log_density = log_density + straight[:, logged].sum(1)  # The logarithms' Jacobian.
        masses, gaps = _by_bins(points, volumes, log_density, samples, sites, first, fewest)
    return kept * masses, likely.mean(), np.median(gaps) / min(inputs, u.shape[1]) ** 0.5


def _by_kernels(
    sites: Any,
    samples: np.ndarray,
    volumes: np.ndarray,
    counts: np.ndarray,
    fewest: int,
    watched: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Each of the m samples shares 1/m among the sites around it. Also gives the samples' gaps.

    A site is a distinct output, held by `counts` nodes. The `fewest` nearest nodes always share.
    Others do by Epanechnikov's kernel, whose radius is a fraction of the distance to the √m-th
    nearest sample: the largest fraction that keeps the spreads of the `watched` columns.
    """
    m = len(samples)
    # Search far enough to cover about three times the sites within two SDs of the samples' mean.
    around = np.all(np.abs(sites.data[some_of(sites.data, 4096)]) < 2, 1).mean() * sites.n
    most = max(fewest, 2, int(min(3 * around, _MAX_PAIRS) / m))
    distances, near = query(sites, samples, most)
    some = samples[some_of(samples, 256)]
    radii = query(tree_of(some), samples, 1 + max(2, round(len(some) / m**0.5)))[0][:, -1:]
    core, pair_volumes = counts[near].cumsum(1) - counts[near] < fewest, volumes[near]
    used = np.flatnonzero(np.bincount(near.ravel()))
    nearest, watched = watched.take(near[:, 0], 0), watched.take(used, 0)
    logged = best_logarithms(nearest)
    # Spreads are watched on both scales, where the logarithm is the natural one.
    nearest, watched = (
        np.vstack([a.T, straighten(a, logged).T[logged]]) for a in (nearest, watched)
    )
    origin, spread = nearest.mean(1), nearest.std(1)
    squares = (watched - origin[:, None]) ** 2
    for fraction in (1, 1 / 2, 1 / 4, 1 / 8, 0):
        radius = np.minimum(fraction * np.minimum(radii, 1), distances[:, -1:]) + 1e-30
        shares = pair_volumes * np.maximum(1 - (distances / radius) ** 2, core)
        shares /= m * shares.sum(1, keepdims=True)
        masses = np.bincount(near.ravel(), shares.ravel(), sites.n)
        widening = np.sqrt(squares @ masses[used]) - spread
        if np.all(np.abs(widening) <= _SPREAD_TOLERANCE * spread + 1e-12 * np.abs(origin)):
            break
    return masses, distances[:, 0]


def _by_bins(
    points: np.ndarray,
    volumes: np.ndarray,
    log_density: np.ndarray,
    draws: np.ndarray,
    sites: Any,
    first: np.ndarray,
    fewest: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Voronoi bins around the outputs nearest to the first draws. Also gives those draws' gaps.

    A bin's probability is shared by volume times observed density, so its width adds no spread.
    Where the prior's own outputs thin out as the data do, that would narrow the answer, and a
    lower power of the density is used.
    """
    masses, usable = np.zeros(len(points)), np.isfinite(log_density)
    if not usable.any():
        return masses, np.array(np.inf)
    density = np.exp(log_density - log_density[usable].max())
    shares = volumes * density
    size, outputs = shares.sum() ** 2 / (shares @ shares), points.shape[1]
    # A histogram's noise matches its bias when the bins number about size^(q / (q + 2)).
    count = min(4 * size ** (outputs / (outputs + 2)), size / fewest, len(draws) / 8)
    distances, near = query(sites, draws[: int(count) + 1], 8)
    distances[~usable[first[near]]] = np.inf
    gaps, centres = distances.min(1), first[near[np.arange(len(near)), distances.argmin(1)]]
    centres = np.unique(centres[np.isfinite(gaps)])
    if not centres.size:
        return masses, gaps
    members = np.flatnonzero(log_density >= log_density[centres].min() - _NEGLIGIBLE_LOG)
    bins, points, volumes = tree_of(points[centres]), points.take(members, 0), volumes[members]
    of_nodes, of_draws = (query(bins, rows, 1)[1][:, 0] for rows in (points, draws))
    probabilities = np.bincount(of_draws, minlength=bins.n) / len(draws)
    # The coordinates are centred on the observed measure.
    squares, variance = np.einsum("nq,nq->n", points, points), np.vdot(draws, draws) / len(draws)
    for power in (1, 1 / 2, 1 / 4, 1 / 8):
        shares = volumes * density[members] ** power + 1e-300
        masses[members] = shares * (probabilities / np.bincount(of_nodes, shares))[of_nodes]
        if masses[members] @ squares >= (1 - _SPREAD_TOLERANCE) * variance:
            break
    return masses, gaps


def _distinct(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A node for each distinct row, and each node's position among those."""
    keys = points @ np.sqrt(np.pi + np.arange(points.shape[1]))
    if np.diff(np.sort(keys)).all():
        return np.arange(len(points)), np.arange(len(points))
    return np.unique(keys, return_index=True, return_inverse=True)[1:]
