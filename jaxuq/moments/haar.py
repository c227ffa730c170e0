"""The finite-dimensional problem on Haar wavelets."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxuq import _weighted
from jaxuq._checks import as_count
from jaxuq._compiled import filter_jit
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.priors.base import Prior

MAX_CELLS_LOG2 = 22


class _CellMeans(eqx.Module):
    """A model that is constant on each dyadic cell, and NaN on a cell that had no node."""

    prior: Prior
    means: Float[Array, "cells q"]
    side: int = eqx.field(static=True)

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, " q"]:
        return self.means[_cells(self.prior, x[None], self.side)[0]]


def haar_average(ensemble: Ensemble, level: int) -> Ensemble:
    """Replace each node's outputs by their mean over its cell of a dyadic grid.

    The grid has 2^(level + 1) cells a side in the prior's unit coordinates. Fitting means on the
    result solves the problem on Haar wavelets up to that level (Villalón, Yang and Sing Long 2024,
    Theorem 2). To fit higher moments that way, make them outputs first.
    """
    if not isinstance(ensemble, Ensemble) or ensemble.prior is None:
        raise ValueError("`ensemble` must be an Ensemble that has its prior.")
    prior, level = ensemble.prior, as_count(level, "level", minimum=0)
    if (bits := (level + 1) * prior.dim) > MAX_CELLS_LOG2:
        raise ValueError(f"`level` asks for 2^{bits} cells. The limit is 2^{MAX_CELLS_LOG2}.")
    model, u = _average(
        prior, ensemble.x, ensemble.filled, ensemble.weights, ensemble.ok, 2 ** (level + 1)
    )
    averaged = Ensemble(ensemble.x, u, ensemble.weights, prior=prior, model=model, max_dropped=1)
    return eqx.tree_at(lambda e: e.dropped_mass, averaged, ensemble.dropped_mass)


@filter_jit
def _average(
    prior: Prior, x: Array, u: Array, weights: Array, ok: Array, side: int
) -> tuple[_CellMeans, Float[Array, "n q"]]:
    cells = _cells(prior, jnp.where(ok[:, None], x, 0), side)
    mass = _weighted.binned_sum(weights, cells, side**prior.dim)[:, None]
    totals = _weighted.binned_sum(weights[:, None] * u, cells, side**prior.dim)
    means = totals / jnp.where(mass > 0, mass, 1)
    model = _CellMeans(prior, jnp.where(mass > 0, means, jnp.nan), side)
    return model, jnp.where(ok[:, None], means[cells], jnp.nan)


def _cells(prior: Prior, x: Float[Array, "n d"], side: int) -> Int[Array, " n"]:
    corners = jnp.floor(prior.to_unit(x) * side).astype(jnp.int32)
    return jnp.ravel_multi_index(tuple(corners.T), (side,) * prior.dim, mode="clip")
