"""The default bins: a grid as fine as the nodes allow, of which only occupied bins are stored.

It follows the observed measure's principal axes, so it copes with many collinear outputs. Whether
the model reaches the data is judged apart from the grid: a coarse bin would hide a failure to,
and a fine one would invent it.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxuq import _weighted
from jaxuq._jax import divide, matmul
from jaxuq._neighbours import nearest
from jaxuq.inversion.bins import Masses, share_out, tally
from jaxuq.inversion.observed import Observed, is_box
from jaxuq.priors.base import Rows

_SIDES = np.unique(np.geomspace(1, 8192, 72).round())
_FEWEST_NODES, _FEWEST_SAMPLES = 6, 2
_NEIGHBOURS = 8
# With this many bins a side, none of them empty, the model reaches all but a sliver of the data.
_FINE = 24


class _Binning(NamedTuple):
    """Each bin is named by one observed sample inside it. The last name stands for no bin."""

    of_nodes: Int[Array, " n"]
    of_samples: Int[Array, " m"]
    nodes: Int[Array, " m+1"]
    samples: Int[Array, " m+1"]


@eqx.filter_jit
def on_default_bins(
    u: Rows, volumes: Masses, observed: Observed, inputs: int
) -> tuple[Masses, Float[Array, ""]]:
    """The nodes' probabilities, and the probability of bins that are empty but within reach.

    That goes to the nearest nodes.
    """
    points, samples = _coordinates(*jax.lax.stop_gradient((u, observed)))
    usable = observed.supports(u) & (volumes > 0)
    boxed, count, dim = is_box(observed.measure), len(samples), min(inputs, u.shape[1])

    def binned(side: Array) -> _Binning:
        def cells(rows: Rows) -> Int[Array, "n q"]:
            if boxed:
                return jnp.clip(jnp.floor(rows * side), 0, side - 1).astype(jnp.int32)
            return jnp.clip(jnp.round(rows * side), -(2**30), 2**30).astype(jnp.int32)

        of_nodes, of_samples = _name_cells(cells(points), cells(samples))
        of_nodes = jnp.where(usable, of_nodes, count)
        tallies = (tally(bins, bins < count, count + 1) for bins in (of_nodes, of_samples))
        return _Binning(of_nodes, of_samples, *tallies)

    def bisect(_: Array, span: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (span[0] + span[1]) // 2
        binning = binned(sides[middle])
        full = _full_enough(binning, dim, observed.measure is None)
        return jnp.where(full, middle, span[0]), jnp.where(full, span[1], middle)

    sides, whole = jnp.asarray(_SIDES, u.dtype), (jnp.int32(0), jnp.int32(len(_SIDES)))
    side = sides[jax.lax.fori_loop(0, (len(_SIDES) - 1).bit_length(), bisect, whole)[0]]
    binning = binned(side)
    stranded = binning.nodes[binning.of_samples] == 0
    reached, receivers = jax.lax.cond(
        (side < _FINE) | stranded.any(),
        lambda: _reach(points, volumes > 0, usable, samples, dim),
        lambda: (jnp.ones(count, bool), jnp.full(count, len(u), jnp.int32)),
    )
    found = tally(binning.of_samples, reached & ~stranded, count + 1)
    probabilities = divide(found, binning.samples) / side ** u.shape[1] if boxed else found / count
    masses = share_out(probabilities, binning.of_nodes, volumes)
    moved = tally(receivers, reached & stranded, len(u) + 1).astype(masses.dtype) / count
    return masses + moved[:-1], moved.sum()


def _coordinates(u: Rows, observed: Observed) -> tuple[Rows, Rows]:
    """The outputs and the samples, in units of the observed measure's width."""
    assert observed.samples is not None
    if is_box(observed.measure):
        return _bounded(observed.in_box(u)[0]), observed.in_box(observed.samples)[0]
    u, samples = observed.straighten(u), observed.straighten(observed.samples)
    even = jnp.full(len(samples), 1 / len(samples), samples.dtype)
    mean, rounding = _weighted.mean(even, samples), 64 * jnp.finfo(u.dtype).eps
    unit = jnp.maximum(jnp.abs(samples - mean).max(0), rounding * jnp.abs(mean))
    unit = jnp.where(unit > 0, unit, rounding * (1 + jnp.abs(u).max(0)))
    scale = unit * jnp.maximum(_weighted.std(even, (samples - mean) / unit), len(samples) ** -0.5)
    variances, axes = jnp.linalg.eigh(_weighted.cov(even, (samples - mean) / scale))
    # Directions in which the samples hardly vary are not stretched without limit.
    whiten = axes / (4 * jnp.sqrt(jnp.maximum(variances, 1e-5 * variances[-1])))
    points, samples = (matmul(_bounded((rows - mean) / scale), whiten) for rows in (u, samples))
    return points, samples


def _bounded(rows: Rows) -> Rows:
    """Keep squared distances finite."""
    return jnp.clip(rows, -1e9, 1e9)


def _name_cells(nodes: Int[Array, "n q"], samples: Int[Array, "m q"]) -> tuple[Array, Array]:
    """For each row, a sample in the same cell, or m. A hash table finds it without sorting."""
    count, bits = len(samples), (4 * len(samples)).bit_length()
    names = [jnp.full(len(rows), count, jnp.int32) for rows in (nodes, samples)]
    # Cells that lose their slot to another get a second table. The few left count as empty.
    for factors in np.random.default_rng(0).integers(2**32, size=(2, nodes.shape[1]), dtype="u4"):
        slots = [_hash(rows, factors | 1) >> (32 - bits) for rows in (nodes, samples)]
        claims = jnp.where(names[1] == count, jnp.arange(count, dtype=jnp.int32), count)
        table = jnp.full(2**bits, count, jnp.int32).at[slots[1]].min(claims)
        for index, rows in enumerate((nodes, samples)):
            owner = table[slots[index]]
            same = jnp.all(samples[jnp.minimum(owner, count - 1)] == rows, 1)
            names[index] = jnp.minimum(names[index], jnp.where(same, owner, count))
    return names[0], names[1]


def _hash(cells: Int[Array, "n q"], factors: np.ndarray) -> Array:
    mixed = jnp.sum(cells.astype(jnp.uint32) * factors, 1, dtype=jnp.uint32)
    return (mixed ^ (mixed >> 15)) * np.uint32(0x9E3779B1)


def _full_enough(binning: _Binning, dim: int, samples_are_data: bool) -> Bool[Array, ""]:
    """Scott's rule, recast in counts so that it adapts to ridges, modes and heavy tails.

    With K effective bins, a histogram's noise matches its bias at about K^(2/dim) rows a bin.
    """
    mass = jnp.where(binning.nodes > 0, binning.samples, 0).astype(float)
    mass = divide(mass, mass.sum())
    # Drawn samples are quasi-random, so fewer of them make as little noise.
    rows = jnp.stack([binning.nodes, binning.samples * (1 if samples_are_data else 4)])
    typical = jnp.exp(jnp.sum(mass * jnp.log(jnp.maximum(rows, 1)), 1))
    fewest = jnp.array([_FEWEST_NODES, _FEWEST_SAMPLES])
    return jnp.all(typical >= jnp.maximum(fewest, _weighted.ess(mass) ** (2 / dim) / 4))


def _reach(
    points: Rows, alive: Bool[Array, " n"], usable: Bool[Array, " n"], samples: Rows, dim: int
) -> tuple[Bool[Array, " m"], Int[Array, " m"]]:
    """Which samples lie among the outputs, and the nearest usable node to each, or n.

    A sample does if the nearest outputs surround it, or if it is close to one of them, judged by
    their spacing.
    """
    # Failed nodes go far away, and apart, since repeats slow a tree.
    exile = 4e12 * (1 + jnp.arange(len(points), dtype=points.dtype)[:, None] / len(points))
    points = jnp.where(alive[:, None], points, exile)
    near = nearest(points, samples, min(_NEIGHBOURS, len(points)))
    gap = jnp.sum((samples - points[near[:, 0]]) ** 2, 1)
    spreads = jnp.sum((points[near] - points[near[:, :1]]) ** 2, 2)
    # Neighbours' distances are more alike in more dimensions, so there the test must be milder.
    strictness = min(1, 0.4 + 0.12 * dim) ** 2
    reached = gap <= strictness * spreads.max(1, where=alive[near], initial=1e-10)
    offsets = points[near] - samples[:, None]
    lopsided = 2 * jnp.sum(offsets.mean(1) ** 2, 1) > jnp.sum(offsets**2, 2).mean(1)
    reached |= ~lopsided & alive[near].all(1)
    first = jnp.take_along_axis(near, usable[near].argmax(1, keepdims=True), 1)[:, 0]
    return reached, jnp.where(usable[first], first, len(points))
