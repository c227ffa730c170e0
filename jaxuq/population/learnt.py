"""A fitted family as a measure on the inputs, with densities and fresh draws."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr, ndtri
from jax.scipy.stats import norm
from jaxtyping import Array, Float, PRNGKeyArray

from jaxuq._compiled import jit
from jaxuq._jax import drive
from jaxuq.population.study import allowed
from jaxuq.priors.base import Prior, Rows, inside_cube
from jaxuq.reference.coordinates import Coordinates, placed
from jaxuq.reference.family import Family, Vector
from jaxuq.results.distribution import log_prob_at


class Candidate(eqx.Module):
    """One population that fits the data, and the uncertainty of its parameters."""

    family: Family
    phi: Vector
    roots: Float[Array, "designs parameters draws"]
    """Under each design of the study, a matrix R with R Rᵀ the covariance of `phi`."""
    excess: Float[Array, ""]
    """How much higher its penalised χ² is than the best solution's."""


class Learnt(Prior):
    """The family at `phi`, on the support of the user's `prior`, where `mass` of it lies.

    Shared inputs count as fixed, so the density is that of the inputs that vary.
    """

    prior: Prior
    family: Family
    phi: Vector
    mass: Float[Array, ""]

    @property
    def names(self) -> tuple[str, ...]:
        return self.prior.names

    @property
    def uniform_on_cube(self) -> bool:
        return False

    @property
    def drawable(self) -> bool:
        return self.prior.drawable

    @property
    def log_scaled(self) -> tuple[bool, ...]:
        return self.prior.log_scaled

    @property
    def bounds(self) -> tuple[Float[Array, " d"], Float[Array, " d"]]:
        return self.prior.bounds

    @property
    def fixed(self) -> tuple[bool, ...]:
        varying = [self.family.coordinates.free[index] for index in self.family.varying]
        return tuple(index not in varying for index in range(self.dim))

    def to_unit(self, x: Rows) -> Rows:
        return _to_unit(self.family.coordinates, *self._frame(), x)

    def from_unit(self, unit: Rows) -> Rows:
        return _from_unit(self.family.coordinates, *self._frame(), unit)[0]

    def unit_log_prob(self, unit: Rows) -> Float[Array, " n"]:
        x, log_stretch = _from_unit(self.family.coordinates, *self._frame(), unit)
        return self._log_prob(x) + log_stretch

    def _frame(self) -> tuple[Array, Array]:
        """The mean and SD in y of each free input, whose normal law gives unit coordinates."""
        law, varying = self.family.law(self.phi), self.family.varying
        location, mean = self.family.location(self.phi)[0], law.shares @ law.location
        sd = (law.shares @ (law.spread**2 + (law.location - mean) ** 2)) ** 0.5
        return placed(mean, varying, location), placed(sd, varying, 0 * location)

    def _log_prob(self, x: Rows) -> Float[Array, " n"]:
        return _log_density(self.family, self.phi, x, log_prob_at(self.prior, x), self.mass)

    def _sample(self, key: PRNGKeyArray, n: int) -> Rows:
        def redraw(state: tuple[Rows, Array, PRNGKeyArray]) -> tuple[Rows, Array, PRNGKeyArray]:
            x, key = _redraw(self.family, self.phi, self.bounds, *state)
            return x, allowed(self.prior, x), key

        empty = np.zeros((n, self.dim), jnp.result_type(float)), np.zeros(n, bool), key
        return drive(lambda state: ~_all(state[1]), redraw, empty)[0]  # pyright: ignore


_all = jit(jnp.all)


@jit
def _to_unit(coordinates: Coordinates, mean: Array, sd: Array, x: Rows) -> Rows:
    free = ndtr((coordinates.to_y(x) - mean) / jnp.where(sd > 0, sd, jnp.inf))
    return placed(free, coordinates.free, jnp.full_like(x, 0.5))


@jit
def _from_unit(coordinates: Coordinates, mean: Array, sd: Array, unit: Rows) -> tuple[Rows, Array]:
    """The points, and the log of the Jacobian determinant."""
    z = ndtri(inside_cube(unit[:, np.array(coordinates.free)]))
    logs = coordinates.log_stretch(mean + sd * z) + jnp.log(sd) - norm.logpdf(z)
    return coordinates.to_x(mean + sd * z), logs.sum(1, where=sd > 0)


@jit
def _log_density(
    family: Family, phi: Vector, x: Rows, log_prior: Array, mass: Array
) -> Float[Array, " n"]:
    coordinates, varying = family.coordinates, np.array(family.varying, int)
    location, inside = family.location(phi)[0], jnp.isfinite(log_prior)
    y = jnp.where(inside[:, None], coordinates.to_y(x), location)
    # A shared input has one value, which a round trip through x moves by rounding.
    rounding = 64 * jnp.finfo(y.dtype).eps * (3 + jnp.abs(coordinates.centre / coordinates.scale))
    inside &= (jnp.abs(y - location) <= rounding).at[:, varying].set(True).all(1)
    log_stretch = coordinates.log_stretch(y)[:, varying].sum(1) + jnp.log(mass)
    return jnp.where(inside, family.law(phi).log_density(y[:, varying]) - log_stretch, -jnp.inf)


@jit
def _redraw(
    family: Family, phi: Vector, bounds: Any, x: Rows, kept: Array, key: PRNGKeyArray
) -> tuple[Rows, PRNGKeyArray]:
    """Fresh draws in the rows that are not `kept`, and the next key."""
    n, (of_scores, of_components, following) = len(x), jax.random.split(key, 3)
    y, _ = family.nodes(phi, jax.random.normal(of_scores, (n, len(family.varying)), phi.dtype))
    chosen = jax.random.choice(of_components, family.components, (n,), p=family.law(phi).shares)
    fresh = family.coordinates.to_x(y[family.components * jnp.arange(n) + chosen])
    return jnp.where(kept[:, None], x, jnp.clip(fresh, *bounds).astype(x.dtype)), following
