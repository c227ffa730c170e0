"""Densities that are constant, relative to the prior, on the Voronoi cell of each node."""

import weakref

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxuq._checks import is_traced
from jaxuq._compiled import filter_jit, jit
from jaxuq._jax import divide
from jaxuq._neighbours import nearest
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.priors.base import Prior, Rows
from jaxuq.priors.box import Box
from jaxuq.priors.proposal import integrate
from jaxuq.results.distribution import Distribution, add_log

_TOTALS: dict[int, Array] = {}


class OnCells(Distribution):
    """A result whose ratio at any point is that of the nearest node, in unit coordinates.

    It needs no model. With no prior, the nodes are taken to be uniform on their bounding box.
    """

    @property
    def prior(self) -> Prior:
        return prior_of(self.ensemble)

    @property
    def _exact_volumes(self) -> bool:
        return False

    def ratio(self, x: Rows) -> Float[Array, " n"]:
        return self._cell_ratio(x) / self._total()

    def _cell_ratio(self, x: Rows, inside: Array | bool = True) -> Float[Array, " n"]:
        return jnp.where(inside, _cell_ratio(self._root, *self._nodes(), x), 0)

    def unnormalised_log_prob(self, x: Rows) -> Float[Array, " n"]:
        if isinstance(prior := self.prior, Distribution):
            return add_log(prior.unnormalised_log_prob(x), self._cell_ratio(x))
        return _cell_log_prob(prior, *self._nodes(), x)

    def _nodes(self) -> tuple[Rows, Array, Array]:
        return self.ensemble.x, self.weights, self.ensemble.weights

    def _sample(self, key: PRNGKeyArray, n: int) -> Rows:
        return self._draw_by(self._cell_ratio, key, n)

    def _total(self) -> Float[Array, ""]:
        """The integral of the cells' ratios: not 1, as node weights only estimate volumes."""
        if self._exact_volumes:
            return jnp.ones((), self.weights.dtype)
        if id(self) in _TOTALS:
            return _TOTALS[id(self)]
        batch = max(2**16, 1 << (len(self.weights).bit_length() - 1))
        total = integrate(self.proposal()[0], self._from_root(self._cell_ratio), batch)
        if not is_traced(total):
            _TOTALS[id(self)] = total
            weakref.finalize(self, _TOTALS.pop, id(self), None)
        return total


class CellDensity(OnCells):
    """Any result's weights, extended from its nodes to their cells."""

    ensemble: Ensemble
    weights: Float[Array, " n"]


def prior_of(ensemble: Ensemble) -> Prior:
    """The ensemble's prior, or else the uniform one on the bounding box of its nodes."""
    return Box(*_bounding_box(ensemble.x)) if ensemble.prior is None else ensemble.prior


@jit
def _bounding_box(x: Rows) -> tuple[Array, Array]:
    lower = x.min(0, where=jnp.isfinite(x), initial=jnp.inf)
    upper = x.max(0, where=jnp.isfinite(x), initial=-jnp.inf)
    margin = jnp.where(lower < upper, 0, 0.5 * jnp.maximum(jnp.abs(lower), 1))
    return jax.lax.stop_gradient((lower - margin, upper + margin))


def sites_of(prior: Prior, x: Rows) -> tuple[Rows, Int[Array, " n"]]:
    """The nodes in unit coordinates, and the node that owns each: a NaN node has no cell."""
    finite: Bool[Array, " n"] = jnp.isfinite(x).all(1)
    owners = jnp.where(finite, jnp.arange(len(x)), finite.argmax())
    return prior.to_unit(jnp.where(finite[:, None], x, x[finite.argmax()])), owners


@filter_jit
def _cell_ratio(
    prior: Prior, nodes: Rows, weights: Array, volumes: Array, x: Rows
) -> Float[Array, " n"]:
    sites, owners = sites_of(prior, nodes)
    unit, ratios = (
        jnp.clip(jnp.nan_to_num(prior.to_unit(x)), 0, 1),
        divide(weights, volumes)[owners],
    )
    return ratios[nearest(sites, unit, alike=ratios == 0)[:, 0]]


@filter_jit
def _cell_log_prob(prior: Prior, nodes: Rows, weights: Array, volumes: Array, x: Rows) -> Array:
    return add_log(prior.log_prob_of_rows(x), _cell_ratio(prior, nodes, weights, volumes, x))
