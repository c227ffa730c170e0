"""The prior's measure of each node's Voronoi cell."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxuq._checks import as_count, require_fits
from jaxuq._compiled import filter_jit, jit
from jaxuq._neighbours import nearest
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.inversion.cells import prior_of, sites_of
from jaxuq.priors.base import Prior, Rows


def with_volumes(ensemble: Ensemble, volumes: Any, key: PRNGKeyArray) -> Ensemble:
    """The ensemble, weighted by volumes that are `"exact"` or counted from so many points."""
    if isinstance(volumes, str) and volumes != "exact":
        raise ValueError(
            f'`volumes` must be "weights", "exact" or a number of points, but is {volumes!r}.'
        )
    prior = prior_of(ensemble)
    if not isinstance(volumes, str):
        count = as_count(volumes, "volumes")
        require_fits((count, prior.dim), "volumes")
        measured = _counted(prior, ensemble.x, prior.nodes(key, count))
    elif prior.dim <= 2 and prior.uniform_on_cube:
        measured = _exact(prior, ensemble.x)
    else:
        raise ValueError(
            '`volumes="exact"` needs one or two inputs and a prior that is uniform in its unit '
            "coordinates. Pass a number of points, such as `volumes=1e6`."
        )
    return eqx.tree_at(lambda e: e.weights, ensemble, _shares(measured, ensemble.ok, ensemble.u))


@jit
def _shares(measured: Array, ok: Array, u: Rows) -> Float[Array, " n"]:
    kept = jnp.where(ok, measured, 0).astype(u.dtype)
    return kept / kept.sum()


@filter_jit
def _counted(prior: Prior, x: Rows, points: Rows) -> Float[Array, " n"]:
    sites, owners = sites_of(prior, x)
    counts = jnp.bincount(owners[nearest(sites, prior.to_unit(points))[:, 0]], length=len(x))
    # A cell that no point hit is small, but it is not empty.
    return jnp.maximum(counts, 0.1)


@filter_jit
def _exact(prior: Prior, x: Rows) -> Float[Array, " n"]:
    sites, _ = jax.lax.stop_gradient(sites_of(prior, x))
    shape = jax.ShapeDtypeStruct((len(x),), sites.dtype)
    return jax.pure_callback(
        _measure, shape, sites, jnp.isfinite(x).all(1), vmap_method="sequential"
    )


def _measure(sites: Any, real: Any) -> np.ndarray:
    """Repeats of a site share its cell equally."""
    sites, real = np.asarray(sites), np.asarray(real)
    distinct, which = np.unique(sites.astype(float), axis=0, return_inverse=True)
    sizes = (_lengths if sites.shape[1] == 1 else _areas)(distinct)
    shares = sizes / np.bincount(which.ravel(), real)
    return np.maximum(shares[which.ravel()], 1e-30).astype(sites.dtype)


def _lengths(sites: np.ndarray) -> np.ndarray:
    return np.diff(np.clip((sites[1:, 0] + sites[:-1, 0]) / 2, 0, 1), prepend=0, append=1)


def _areas(sites: np.ndarray) -> np.ndarray:
    """By Green's theorem, a cell's area in the unit square is ∮ clip(x) d clip(y)."""
    from scipy.spatial import Voronoi  # Slow to import.

    # Four distant sites close every cell, and own no part of the square.
    reach = 4 * max(1, np.abs(sites).max())
    guards = reach * np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]])
    diagram = Voronoi(np.vstack([sites, guards]))
    real = diagram.ridge_points.min(1) < len(sites)
    pairs = diagram.ridge_points[real]
    start, end = diagram.vertices[np.array(diagram.ridge_vertices)[real]].transpose(1, 2, 0)

    heights = np.clip([start[1], end[1]], 0, 1)
    (run, rise), across = end - start, np.diff(diagram.points[pairs], axis=1)[:, 0].T
    along = np.clip((heights - start[1]) / np.where(rise == 0, 1, rise), 0, 1)
    left, right = np.sort(start[0] + along * run, 0)
    low, high = np.clip([left, right], 0, 1)
    integral = (high - low) * (high + low) / 2 + (np.maximum(right, 1) - np.maximum(left, 1))
    mean = np.divide(integral, right - left, out=low, where=right > left)
    # Positive where the ridge runs anticlockwise around the first site of its pair.
    terms = np.sign(across[0] * rise - across[1] * run) * mean * (heights[1] - heights[0])
    totals = np.bincount(pairs.ravel(), np.outer(terms, [1, -1]).ravel(), len(diagram.points))
    return totals[: len(sites)]
