"""Set-based inversion and its relatives in plain NumPy and SciPy, as peers for the benchmarks."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from scipy.spatial import cKDTree
from scipy.stats import gaussian_kde

Density = Callable[[np.ndarray], np.ndarray]


def invert(u: np.ndarray, lower: np.ndarray, upper: np.ndarray, side: int) -> np.ndarray:
    """Algorithm 1 for a uniform box on a regular grid, with equal cell volumes."""
    inside = np.flatnonzero(((u >= lower) & (u <= upper)).all(1))
    cells = np.minimum(((u[inside] - lower) / (upper - lower) * side).astype(int), side - 1)
    bins = np.ravel_multi_index(cells.T, (side,) * u.shape[1])
    weights = np.zeros(len(u))
    weights[inside] = 1 / np.bincount(bins)[bins]
    return weights / weights.sum()


def on_cells(x: np.ndarray, weights: np.ndarray) -> Density:
    tree = cKDTree(x)
    return lambda points: weights[tree.query(points, workers=-1)[1]]


def hellinger_squared(f: np.ndarray, g: np.ndarray) -> float:
    """From two densities at uniform points."""
    return 1 - np.sqrt(f * g).sum() / np.sqrt(f.sum() * g.sum())


def study(
    matrix: np.ndarray, sizes: Sequence[int], trials: int, *, share_reference: bool = False
) -> np.ndarray:
    """Example 2, with one tree query for each measure of each distance unless that is shared."""
    rng, centre, half = np.random.default_rng(0), matrix.sum(1) / 2, np.sqrt(0.1) / 2

    def solve(x: np.ndarray) -> Density:
        return on_cells(x, invert(x @ matrix.T, centre - half, centre + half, 1))

    points = rng.random((100_000, 2))
    reference = solve((np.indices((200, 200)).reshape(2, -1).T + 0.5) / 200)
    shared = reference(points)
    distances = [
        hellinger_squared(
            solve(rng.random((n, 2)))(points), shared if share_reference else reference(points)
        )
        for n, _ in itertools.product(sizes, range(trials))
    ]
    return np.reshape(distances, (len(sizes), trials))


def density_ratio(u: np.ndarray, log_observed: Density, rows: int) -> np.ndarray:
    """The ratio at the first `rows` outputs."""
    return np.exp(log_observed(u[:rows])) / gaussian_kde(u.T)(u[:rows].T)


def mean_skewness(J: np.ndarray, subsets: Sequence[Sequence[int]]) -> np.ndarray:
    """The harmonic mean for each subset, from one batched SVD of its Jacobians."""
    means = []
    for subset in subsets:
        rows = J[:, list(subset)]
        left, values, _ = np.linalg.svd(rows, full_matrices=False)
        inverse_heights = np.linalg.norm(left / values[:, None], axis=2)
        means.append(1 / np.mean(1 / (np.linalg.norm(rows, axis=2) * inverse_heights).max(1)))
    return np.array(means)
