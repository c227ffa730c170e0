"""The marginal likelihood of a Gaussian process, from the eigenvectors of its covariance matrix.

Output j is first transformed to t = asinh(u / s), which is linear for a large *knee* s and a
logarithm for a small one. Then t has the covariance σ²(K + νI), where the *nugget* ν takes up what
the process cannot follow. K is common to the outputs. Each has its own σ², s and ν.
"""

from typing import NamedTuple

import numpy as np

# In units of K's mean diagonal. Below the first, its eigenvalues are rounding.
_NUGGETS = np.logspace(-12, 2, 29)


class Transformed(NamedTuple):
    """The outputs under each candidate knee. The first axes are the candidate and the output."""

    knees: np.ndarray
    centres: np.ndarray
    values: np.ndarray
    """Less their centres, with a last axis for the runs."""
    log_stretch: np.ndarray
    """The sum over the runs of log du/dt."""

    @staticmethod
    def of(u: np.ndarray) -> "Transformed":
        least, quartile, median, most = np.quantile(np.abs(u), [0, 0.25, 0.5, 1], 0)
        most = np.where(most > 0, most, 1)
        one_sign = ((u > 0).all(0) | (u < 0).all(0)) & (least > 1e-25 * most) & (least > 1e-30)
        # A knee among values that are exactly zero would win by fitting those alone.
        bent = np.where(least > 0, np.maximum([median, quartile / 4], 1e-6 * most), most)
        knees = np.stack([1e4 * most, bent[0], np.where(one_sign, least / 100, bent[1])])
        t = np.arcsinh(u.T / knees[..., None])
        log_stretch = np.log(np.hypot(knees[..., None], u.T)).sum(-1)
        return Transformed(knees, t.mean(-1), t - t.mean(-1, keepdims=True), log_stretch)


class Spectrum(NamedTuple):
    """K = vectors · diag(values) · vectorsᵀ. There may be fewer vectors than runs."""

    values: np.ndarray
    vectors: np.ndarray

    @staticmethod
    def of(covariance: np.ndarray) -> "Spectrum":
        values, vectors = np.linalg.eigh(covariance)
        return Spectrum(np.maximum(values, 0), vectors)

    @staticmethod
    def of_features(features: np.ndarray) -> "Spectrum":
        """For K = features · featuresᵀ."""
        if len(features) <= features.shape[1]:
            return Spectrum.of(features @ features.T)
        vectors, roots, _ = np.linalg.svd(features, full_matrices=False)
        return Spectrum(roots**2, vectors)

    @property
    def nuggets(self) -> np.ndarray:
        return _NUGGETS * self.values.sum() / len(self.vectors)

    def costs(self, outputs: Transformed) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each candidate, output and nugget: −log likelihood at the best σ², and nσ².

        The third array holds the transformed outputs in the basis of the eigenvectors.
        """
        (n, rank), nuggets = self.vectors.shape, self.nuggets
        parts, total = outputs.values @ self.vectors, self.values[:, None] + nuggets
        squares = parts**2 @ (1 / total) + 1e-300
        if rank < n:
            rest = outputs.values - parts @ self.vectors.T
            squares += (rest**2).sum(-1, keepdims=True) / nuggets
        log_det = np.log(total).sum(0) + (n - rank) * np.log(nuggets)
        return (n * np.log(squares) + log_det) / 2 + outputs.log_stretch[..., None], squares, parts
