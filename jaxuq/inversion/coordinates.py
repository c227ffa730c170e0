"""Coordinates in which to measure distances between outputs, chosen from the observations."""

import numpy as np

from jaxuq.inversion.reach import some_of


def best_logarithms(rows: np.ndarray) -> np.ndarray:
    """The columns whose logarithms make the rows most nearly normal, by Box-Cox likelihood."""
    positive, rows = np.asfortranarray(rows).min(0) > 0, rows[some_of(rows, 1024)]
    logs = np.log(np.where(positive, rows, 1))
    # In units of the geometric mean, the transformation's Jacobian is 1.
    plain, logs = rows / np.exp(logs.mean(0)), logs - logs.mean(0)

    def log_volume(logged: np.ndarray) -> float:
        centred = np.where(logged, logs, plain - plain.mean(0))
        cov = centred.T @ centred
        return np.linalg.slogdet(cov + np.diag(1e-8 * np.diag(cov) + 1e-300))[1]

    singly = positive & (logs.std(0) < plain.std(0))
    return min((np.zeros_like(positive), singly, positive), key=log_volume)


def straighten(rows: np.ndarray, logged: np.ndarray) -> np.ndarray:
    """Take the logarithms of the `logged` columns."""
    return np.log(rows.clip(1e-300), where=logged, out=rows.copy()) if logged.any() else rows


def whiten(
    u: np.ndarray, samples: np.ndarray, inputs: int, rounding: float
) -> tuple[np.ndarray, np.ndarray]:
    """Both, in coordinates in which the samples have mean zero and unit covariance."""
    # NumPy is slow along short rows, so the columns are made contiguous.
    u, samples = np.asfortranarray(u), np.asfortranarray(samples)
    mean = samples.mean(0)
    scale = np.maximum(samples.std(0), rounding * np.abs(mean))
    if not scale.all():
        scale = np.where(scale > 0, scale, rounding * (1 + np.abs(u).max(0)))
    # Clipping keeps squared distances finite.
    u, samples = (((rows - mean) / scale).clip(-1e9, 1e9) for rows in (u, samples))
    variances, axes = np.linalg.eigh(samples.T @ samples / len(samples))
    # The outputs have at most `inputs` true dimensions. Thinner ones are not stretched further.
    least = max(variances[-inputs:][0], 1e-5 * variances[-1], 1e-30)
    matrix = axes / np.sqrt(np.maximum(variances, least))
    return u @ matrix, samples @ matrix
