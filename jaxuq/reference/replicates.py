"""Learn a reference again for moved data, many times over, as a bootstrap must.

Each replicate starts from the fit's law, and keeps the fit's covariance of the statistics. Let z be
a node's coordinates in which that law is standard normal. Relative to it, the log-density of any
other normal law is a sum θ · t(z) of the monomials t in z of degree one and two. An average's
derivative by θ is its covariance with t, so each step is one pass over fixed columns.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxuq._arrays import library
from jaxuq._jax import matmul
from jaxuq.reference.estimator import Local, Search, advance, begin
from jaxuq.reference.family import Family, Vector
from jaxuq.reference.statistics import Statistics, Values, Weights
from jaxuq.reference.weighting import (
    Weighted,
    first_guess,
    linearised,
    log_tilt,
    normal_law,
    pairs_of,
    tilt,
)

# In standard errors.
_TOLERANCE = 0.3


class Replicator(NamedTuple):
    """What all replicates share."""

    family: Family
    statistics: Statistics
    fitted: Local
    weights: Weights
    """The nodes' weights under the prior."""
    log_tilt: Float[Array, " n"]
    """The log-density of the fit's law, relative to the prior."""
    monomials: Float[Array, "monomials n"]
    features: Float[Array, "features n"]

    @staticmethod
    def of(nodes: Weighted, phi: Vector) -> "Replicator":
        xp, (rows, columns) = library(phi), pairs_of(nodes.family)
        logs, z, _ = log_tilt(nodes.family, phi, nodes.y)
        monomials = xp.hstack([z, z[:, rows] * z[:, columns]]).T
        shared = nodes.family, nodes.statistics, linearised(nodes, phi, 0), nodes.weights
        return Replicator(*shared, logs, monomials, nodes.features.T)

    def __call__(self, errors: Values, guess: Vector) -> tuple[Vector, Float[Array, ""], Weights]:
        """φ, its law's log-mass and the weights, given errors in the data and the first guess."""

        def step(search: Search) -> Search:
            return advance(search, self._linearised(search.trial, errors, guess), _TOLERANCE)

        start = begin(self.statistics, self.fitted.phi, 0.0)
        phi = jax.lax.while_loop(lambda search: ~search.done, step, start).local.phi
        theta, constant = self._coefficients(phi)
        weights, log_mass = self._tilted(theta)
        return phi, log_mass + constant, weights

    def _coefficients(self, phi: Vector) -> tuple[Float[Array, " monomials"], Float[Array, ""]]:
        """θ and the constant term of (|z|² − |A z + b|²) / 2, where A z + b is z for the law φ."""
        (mean, factor), (rows, columns) = normal_law(self.family, phi), pairs_of(self.family)
        fit_mean, fit_factor = normal_law(self.family, self.fitted.phi)
        solve = partial(jax.scipy.linalg.solve_triangular, factor, lower=True)
        both = solve(jnp.column_stack([fit_factor, fit_mean - mean]))
        products = matmul(both.T, both)
        quadratic = jnp.where(
            rows == columns, 0.5 - products[rows, rows] / 2, -products[rows, columns]
        )
        return jnp.concatenate([-products[-1, :-1], quadratic]), -products[-1, -1] / 2

    def _tilted(self, theta: Float[Array, " monomials"]) -> tuple[Weights, Array]:
        return tilt(self.weights, self.log_tilt + matmul(theta, self.monomials))

    def _linearised(self, phi: Vector, errors: Values, guess: Vector) -> Local:
        statistics, family, fitted = self.statistics, self.family, self.fitted
        by_phi, theta = jax.jacfwd(lambda phi: 2 * (self._coefficients(phi)[0],), has_aux=True)(phi)
        weights, _ = self._tilted(theta)
        averages, means = matmul(self.features, weights), matmul(self.monomials, weights)
        covariances = matmul((self.monomials - means[:, None]) * weights, self.features.T)
        moments = statistics.moments(averages)
        jacobian = statistics.first_order(moments, matmul(by_phi.T, covariances)).T
        centre = first_guess(family, matmul(fitted.whitener, jacobian), self._kept(phi, means))
        return fitted._replace(
            phi=phi,
            predicted=statistics.values(moments),
            jacobian=jacobian,
            expected=fitted.expected + errors,
            centre=centre + guess,
        )

    def _kept(self, phi: Vector, means: Float[Array, " monomials"]) -> Float[Array, " free"]:
        """The variance of each y, over the family's before it is cut off at the bounds."""
        factor, (rows, columns) = normal_law(self.family, self.fitted.phi)[1], pairs_of(self.family)
        of_z = means[len(factor) :] - means[rows] * means[columns]
        terms = factor[:, rows] * factor[:, columns] * jnp.where(rows == columns, of_z, 2 * of_z)
        return terms.sum(1) / self.family.law(phi).spread[0] ** 2
