"""From draws of each specimen's posterior to weights on nodes: steps 3 and 4 of `noisy.py`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import logsumexp, softmax

from jaxuq._neighbours import query, tree_of
from jaxuq.inversion.reach import some_of

_PLACED = 2**12
# The prior SD of each coefficient of the quadratic, where s has unit variance.
_TILT_SD = 2.0


def reduction(
    z: np.ndarray, u: np.ndarray, variance: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """The map from outputs to s: their ridge regression for z, less the directions that it misses.

    The ridge leaves out whatever lies far below the noise. On these rows s has unit covariance.
    """
    from scipy.linalg import eigh  # Slow to import.

    z, u = z[some_of(z, 4096)], u[some_of(z, 4096)]
    centre, sd = u.mean(0), np.sqrt(variance)
    left, values, right = np.linalg.svd((u - centre) / sd, full_matrices=False)
    gains = values / (values**2 + 0.1 * len(u))
    slopes = (right.T * gains) @ (left.T @ (z - z.mean(0))) / sd[:, None]
    shares, axes = eigh(*(np.atleast_2d(np.cov(each.T)) for each in ((u - centre) @ slopes, z)))
    seen = shares >= min(0.02, shares[-1])
    matrix = slopes @ axes[:, seen] / np.sqrt(np.maximum(shares[seen], 0.02))
    return lambda u: (u - centre) @ matrix


def under_population(
    s: np.ndarray, log_weights: np.ndarray, nodes: np.ndarray, volumes: np.ndarray
) -> np.ndarray:
    """Each specimen's posterior weights under the population prior × exp(b·s + sᵀCs).

    b and C maximise Σᵢ log E_i[exp(b·s + sᵀCs)] − m log E[exp(b·s + sᵀCs)] and a weak prior on
    them, where E_i is over the posterior of specimen i and E is over the prior.
    """
    from scipy.optimize import minimize  # Slow to import.

    m, rank = len(s), s.shape[2]

    def tilted(theta: np.ndarray, s: np.ndarray, log_weights: np.ndarray) -> np.ndarray:
        return log_weights + ((s @ theta[1:] + theta[0]) * s).sum(-1)

    def log_mean(theta: np.ndarray, s: np.ndarray, log_weights: np.ndarray) -> Any:
        logs = tilted(theta, s, log_weights)
        totals = np.asarray(logsumexp(logs, -1, keepdims=True))
        weighted = (np.exp(logs - totals)[..., None] * s).reshape(-1, rank)
        return totals.sum(), np.vstack([weighted.sum(0), weighted.T @ s.reshape(-1, rank)])

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        theta = flat.reshape(1 + rank, rank)
        own, by_own = log_mean(theta, s, log_weights)
        whole, by_whole = log_mean(theta, nodes, np.log(volumes))
        cost = whole + (flat @ flat / (2 * _TILT_SD**2) - own) / m
        return cost, (by_whole + (theta / _TILT_SD**2 - by_own) / m).ravel()

    log_weights = log_weights - logsumexp(log_weights, 1, keepdims=True)
    first, options = -0.5 * np.eye(1 + rank, rank, -1), {"maxfun": 100, "gtol": 2e-3}
    theta = minimize(objective, first.ravel(), jac=True, method="L-BFGS-B", options=options).x
    return softmax(tilted(theta.reshape(first.shape), s, log_weights), 1)


def placed(
    draws: np.ndarray,
    s: np.ndarray,
    posteriors: np.ndarray,
    z_of_nodes: np.ndarray,
    s_of_nodes: np.ndarray,
) -> np.ndarray:
    """The nodes' weights: the draws are resampled, and each is shared by its nearest four."""
    dim, count, total = draws.shape[2], max(_PLACED, len(draws)), np.cumsum(posteriors)
    chosen = np.searchsorted(total, total[-1] * (np.arange(count) + 0.5) / count)
    draws, s = draws.reshape(-1, dim)[chosen], s.reshape(len(total), -1)[chosen]
    root = np.linalg.cholesky(np.atleast_2d(np.cov(draws.T)) + 1e-12 * np.eye(dim))
    points, sites = (np.linalg.solve(root, rows.T).T for rows in (draws, z_of_nodes))
    if s.shape[1] < dim:
        # Contours may be thin and curved, and a draw must stay on its own.
        points, sites = np.hstack([points / 5, s]), np.hstack([sites / 5, s_of_nodes])
    near = query(tree_of(sites), points, 4)[1]
    weights = np.bincount(near.ravel(), minlength=len(sites)) / near.size
    used = np.flatnonzero(weights)
    scores = (z_of_nodes[used] - draws.mean(0)) / (draws.std(0) + 1e-12)
    weights[used] = _standardising(weights[used], scores)
    return weights


def _standardising(weights: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The weights, tilted until each score has mean 0 and variance 1, by Newton's method.

    With many inputs the nearest nodes are far enough away to change a spread by several per cent.
    """
    columns = np.hstack([scores, scores**2 - 1])
    for _ in range(8):
        misses = weights @ columns
        curvature = (columns.T * weights) @ columns + 0.05 * np.eye(len(misses))
        weights = weights * np.exp(np.clip(-columns @ np.linalg.solve(curvature, misses), -1, 1))
        weights /= weights.sum()
    return weights
