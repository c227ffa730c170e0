"""Random densities from the Legendre prior of Villalón, Yang and Sing Long (2024), Fig. 1."""

from typing import Any

import numpy as np
from jax.random import key_data
from jaxtyping import Float, PRNGKeyArray
from numpy.polynomial import Legendre, legendre

from jaxuq._checks import as_count, as_key, as_scalar, require, require_fits

MAX_DEGREE = 64
_SWEEPS = 100


def random_densities(key: PRNGKeyArray, n: int, *, degree: int, lam: Any = 1.0) -> list[Legendre]:
    """`n` polynomial probability densities on [-1, 1], each callable.

    Their coefficients on the orthonormal Legendre polynomials past the constant are normal with
    variance 1 / `lam`, given that the density is not negative. Each is the end of its own Gibbs
    chain, and the sign is enforced at 32 points for each degree.
    """
    from scipy.stats import truncnorm  # Slow to import.

    n, degree, lam = as_count(n, "n"), as_count(degree, "degree"), float(as_scalar(lam, "lam"))
    require(lam > 0, "`lam` must be positive.", None)
    require(degree <= MAX_DEGREE, f"`degree` is {degree}. The limit is {MAX_DEGREE}.", None)
    require_fits((n, 32 * degree), "n")
    random = np.random.default_rng(np.asarray(key_data(as_key(key))))
    norms = np.sqrt(np.arange(degree + 1) + 0.5)
    points = np.cos(np.linspace(0, np.pi, 32 * degree))
    basis = (legendre.legvander(points, degree) * norms).T[1:] / np.sqrt(lam)
    standard, values = np.zeros((degree, n)), np.full((n, points.size), 0.5)
    for index in np.tile(np.arange(degree), _SWEEPS):
        values -= np.outer(standard[index], basis[index])
        standard[index] = truncnorm.rvs(*_room(values, basis[index]), random_state=random)
        values += np.outer(standard[index], basis[index])
    return [Legendre([0.5, *(draw * norms[1:] / np.sqrt(lam))]) for draw in standard.T]


def _room(
    values: Float[np.ndarray, "n points"], direction: Float[np.ndarray, " points"]
) -> tuple[np.ndarray, np.ndarray]:
    """The multiples of `direction` that leave each row of `values` non-negative."""
    rising, falling = direction > 0, direction < 0
    lowest = (-values[:, rising] / direction[rising]).max(1)
    return lowest, (-values[:, falling] / direction[falling]).min(1)
