"""Bins that the user chose, and the sharing of a bin's probability among its nodes."""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxuq import _weighted
from jaxuq._compiled import filter_jit
from jaxuq._jax import divide
from jaxuq._neighbours import nearest
from jaxuq.inversion.observed import Observed, is_box
from jaxuq.priors.base import Rows

Masses = Float[Array, " n"]

_BLOCK = 2048  # A float32 running sum of this many terms does not drift.


def _share_out(
    probabilities: Float[Array, " m"], bins: Int[Array, " n"], volumes: Masses
) -> Masses:
    """Give each node its volume's share of its bin's probability."""
    size, blocks = len(probabilities), len(bins) // _BLOCK + 1
    if volumes.dtype == jnp.float32 and size <= 2 * _BLOCK:
        # With few bins, each block of nodes can have totals of its own, which is twice as fast.
        places = jnp.arange(len(bins), dtype=bins.dtype) // _BLOCK * size + bins
        totals = jnp.zeros(blocks * size, volumes.dtype).at[places].add(volumes)
        totals = totals.reshape(blocks, size).sum(0)
    else:
        totals = _weighted.binned_sum(volumes, bins, size)
    return volumes * divide(probabilities.astype(volumes.dtype), totals)[bins]


def _frequencies(bins: Int[Array, " n"], size: int) -> Float[Array, " size"]:
    return jnp.bincount(bins.astype(jnp.int32), length=size) / len(bins)


@filter_jit
def on_grid(u: Rows, volumes: Masses, observed: Observed, sides: tuple[int, ...]) -> Masses:
    """The nodes' probabilities, with `sides` bins across the observed box."""
    size = math.prod(sides)

    def bins_of(unit: Rows) -> Int[Array, " n"]:
        bins = jnp.zeros(len(unit), jnp.int32)
        for column, side in zip(unit.T, sides, strict=True):
            bins = side * bins + jnp.clip(column * side, 0, side - 1).astype(jnp.int32)
        # Unsigned positions spare the scatter and the gather their checks for negative ones.
        return bins.astype(jnp.uint32)

    if is_box(observed.measure):
        probabilities = jnp.full(size, 1 / size)
    else:
        assert observed.samples is not None
        probabilities = _frequencies(bins_of(observed.in_box(observed.samples)[0]), size)
    unit, inside = observed.in_box(u)
    return _share_out(jnp.append(probabilities, 0), jnp.where(inside, bins_of(unit), size), volumes)


@filter_jit
def on_voronoi(u: Rows, volumes: Masses, observed: Observed, centres: Rows) -> Masses:
    """The nodes' probabilities, with the observed box cut into the cells of `centres`."""
    assert observed.samples is not None
    (sites, _), (samples, _), (unit, inside) = map(observed.in_box, (centres, observed.samples, u))
    bins = nearest(sites, jnp.vstack([jnp.clip(unit, 0, 1), samples]))[:, 0]
    probabilities = _frequencies(bins[len(u) :], len(centres))
    return _share_out(probabilities, bins[: len(u)], jnp.where(inside, volumes, 0))
