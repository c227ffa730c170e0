"""A model with its data, run with finite differences, so that any model and engine will serve."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray
from scipy.special import ndtri

from jaxuq._arrays import library
from jaxuq._compiled import filter_jit
from jaxuq.ensemble.evaluate import evaluate
from jaxuq.models.base import ModelLike
from jaxuq.priors.base import Prior
from jaxuq.priors.sobol import sobol_in_numpy
from jaxuq.reference.coordinates import Coordinates
from jaxuq.reference.statistics import Statistics


class Study(NamedTuple):
    """All that stays the same while families are fitted to one data set. Its arrays are NumPy's."""

    model: ModelLike
    prior: Prior
    coordinates: Coordinates
    statistics: Statistics
    observables: list[str]
    z: np.ndarray
    """The standard normal points from which a family's nodes are made."""
    step: float
    """A difference in y that stands well above the model's rounding and its solver's error."""

    def outputs(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """At rows `y`: the outputs, and which rows count."""
        x = self.coordinates.to_x(y)
        u, ok = map(np.asarray, evaluate(self.model, x))
        return u.astype(float), ok & np.asarray(allowed(self.prior, x))

    def differentiate(
        self, y: np.ndarray, size: Any, function: Callable[[np.ndarray], np.ndarray]
    ) -> tuple[np.ndarray, ...]:
        """At rows `y`: the outputs, a `function` of them, its slopes by y, and which rows count.

        Steps of `size` alternate in sign, so that their bias cancels in averages.
        """
        (n, free), coordinates = y.shape, self.coordinates
        steps = np.where(np.arange(n)[:, None] % 4 < 2, size, -size) + 0 * y
        outside = (y + steps > coordinates.upper) | (y + steps < coordinates.lower)
        steps = np.where(outside, -steps, steps)
        x = coordinates.to_x(y + np.eye(1 + free, free, -1)[:, None] * steps)
        u, ok = map(np.asarray, evaluate(self.model, x.reshape(-1, x.shape[-1])))
        u = u.astype(float)
        values, ok = function(u).reshape(1 + free, n, -1), ok.reshape(1 + free, n)
        slopes = (values[1:] - values[0]) * ((ok[1:] & ok[0]) / steps.T)[..., None]
        return u[:n], values[0], slopes, ok[0] & np.asarray(allowed(self.prior, x[0]))


def allowed(prior: Prior, x: Any) -> Bool[Array, " n"]:
    """Which rows lie on the prior's support. Rounding past one of its bounds excludes none."""
    if prior.fills_bounds:
        return library(x).isfinite(x).all(1)
    # Any other prior may be an earlier result, whose model runs best eagerly.
    return (_compiled_allowed if prior.uniform_on_cube else _allowed)(prior, x)


def _allowed(prior: Prior, x: Any) -> Bool[Array, " n"]:
    return jnp.isfinite(prior.log_prob_of_rows(jnp.clip(x, *prior.bounds)))


_compiled_allowed = filter_jit(_allowed)


def standard_nodes(key: PRNGKeyArray, n: int, dim: int) -> np.ndarray:
    """Sobol points of the standard normal law, in opposite pairs and with covariance exactly I."""
    if not dim:
        return np.zeros((1, 0))
    z = ndtri(sobol_in_numpy(key, n // 2, dim))
    values, vectors = np.linalg.eigh(z.T @ z / len(z))
    z = z @ (vectors / np.sqrt(values)) @ vectors.T
    return np.stack([z, -z], 1).reshape(n, dim)
