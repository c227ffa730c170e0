"""Fit a sum of products of Chebyshev polynomials to runs, by regularised least squares.

This is a Gaussian process written in its own basis. The usual sum of kernels has huge coefficients
that cancel, which float32 cannot evaluate. These coefficients are no larger than the function.
"""

from typing import NamedTuple

import numpy as np
from numpy.polynomial.chebyshev import chebvander

from jaxuq.emulator.likelihood import Spectrum, Transformed
from jaxuq.emulator.smoothness import log_variances

_MOST_TERMS = 2048
# Terms are left out until they would add this share to an output's mean squared error.
_PRUNED = 0.02
# An error, as a share of the output's SD, that is not worth another fit.
_GOOD_ENOUGH = 1e-4


class Expansion(NamedTuple):
    """u = knees · sinh(Σ coefficients · Π T_degree(z)), with a row of each array for each term."""

    degrees: np.ndarray
    coefficients: np.ndarray
    knees: np.ndarray


class _Fit(NamedTuple):
    """Each array's last axis is the output. `misses` are `errors` on the scale of the fit."""

    coefficients: np.ndarray
    knees: np.ndarray
    misses: np.ndarray
    errors: np.ndarray
    costs: np.ndarray


def fit_expansion(z: np.ndarray, u: np.ndarray) -> tuple[Expansion, np.ndarray]:
    """The expansion, and for each run its error there if that run is left out of the fit.

    The smoothest outputs dominate a joint likelihood, so the worst are fitted again on their own.
    """
    degrees, fit = _fit_together(z, u)
    outputs, spread = np.arange(u.shape[1]), np.where(np.ptp(u, 0) > 0, u.std(0), np.inf)
    for share_of_worst in (0.03, 0.3):
        relative = (np.sqrt(np.mean(fit.errors**2, 0)) / spread)[outputs]
        hard = relative >= share_of_worst * relative.max()
        if hard.all() or relative.max() < _GOOD_ENOUGH:
            continue
        outputs = outputs[hard]
        more, again = _fit_together(z, u[:, outputs])
        degrees, place = np.unique(np.vstack([degrees, more]), axis=0, return_inverse=True)
        before, after = np.split(place.ravel(), [len(fit.coefficients)])
        fit, again = _among(fit, before, len(degrees)), _among(again, after, len(degrees))
        better = again.costs < fit.costs[outputs]
        for old, new in zip(fit, again, strict=True):
            old[..., outputs[better]] = new[..., better]
    kept = _worth_keeping(fit.coefficients, np.mean(fit.misses**2, 0))
    return Expansion(degrees[kept], fit.coefficients[kept], fit.knees), fit.errors


def _among(fit: _Fit, places: np.ndarray, terms: int) -> _Fit:
    """With its terms at these places in a longer list."""
    coefficients = np.zeros((terms, len(fit.knees)))
    coefficients[places] = fit.coefficients
    return fit._replace(coefficients=coefficients)


def _fit_together(z: np.ndarray, u: np.ndarray) -> tuple[np.ndarray, _Fit]:
    """The terms' degrees, and a fit in which the outputs share one prior on the coefficients."""
    degrees, log_variance = _likeliest_terms(log_variances(z, u))
    prior_sd = np.exp(log_variance / 2)
    features = _features(z, degrees) * prior_sd
    spectrum, outputs = Spectrum.of_features(features), Transformed.of(u)
    costs, _, parts = spectrum.costs(outputs)
    best = costs.swapaxes(0, 1).reshape(u.shape[1], -1).argmin(1)
    knee, nugget = np.unravel_index(best, costs.shape[::2])
    chosen, nuggets, vectors = (knee, np.arange(u.shape[1])), spectrum.nuggets[nugget], spectrum[1]
    knees, centres, t, parts = (array[chosen] for array in (*outputs[:3], parts))

    # With C = K + νI, leaving run i out misses it by (C⁻¹t)ᵢ / (C⁻¹)ᵢᵢ (Dubrule, 1983).
    inverses = 1 / (spectrum.values[:, None] + nuggets)
    weights, diagonal = vectors @ (parts.T * inverses), vectors**2 @ inverses
    coefficients = prior_sd[:, None] * (features.T @ weights)
    if vectors.shape[1] < len(z):
        weights += (t.T - vectors @ parts.T) / nuggets
        diagonal += np.maximum(1 - (vectors**2).sum(1, keepdims=True), 0) / nuggets
    misses = weights / diagonal
    coefficients[0] += centres
    errors = knees * np.sinh(centres + t.T - misses) - u
    return degrees, _Fit(coefficients, knees, misses, errors, costs.min((0, 2)))


def _likeliest_terms(log_variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The degrees of the terms with the largest prior variances, the constant first, and those."""
    degrees, total = np.zeros((1, 0), np.int32), np.zeros(1)
    for row in log_variances:
        sums = (total[:, None] + row).ravel()
        best = np.argsort(-sums, kind="stable")[:_MOST_TERMS]
        best = best[sums[best] > -40]  # Smaller ones are below rounding.
        term, degree = np.divmod(best, len(row))
        degrees, total = np.column_stack([degrees[term], degree]).astype(np.int32), sums[best]
    return degrees, total


def _features(z: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """Each term's product of polynomials, at each row."""
    features = np.ones((len(degrees), len(z)))
    for column, of_terms in zip(z.T, degrees.T, strict=True):
        features *= np.ascontiguousarray(chebvander(column, of_terms.max()).T)[of_terms]
    return features.T


def _worth_keeping(coefficients: np.ndarray, squared_errors: np.ndarray) -> np.ndarray:
    shares = coefficients**2 / (squared_errors + 1e-300)
    order = np.argsort(shares.max(1))
    dropped = order[np.cumsum(shares[order], 0).max(1) < _PRUNED]
    return np.union1d(0, np.setdiff1d(order, dropped))
