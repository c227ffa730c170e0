"""Score many subsets of QoIs quickly, from one Gram matrix for each Jacobian.

Subsets that share all but their last QoI share a Cholesky factor. The Gram matrix squares the
condition number, so these scores only choose which subsets to score accurately.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxuq._compiled import jit
from jaxuq._jax import matmul
from jaxuq.design.basis import directions, total
from jaxuq.ensemble.chunks import cores

_PREFIXES, _CANDIDATES, _SAMPLES = 32, 8, 128
_TILES_PER_CALL = 1024


def screen(
    J: np.ndarray,
    weights: np.ndarray,
    prefixes: Int[np.ndarray, "m size-1"],
    starts: Int[np.ndarray, " m"],
    wanted: tuple[int, ...],
    unit_rows: bool,
    harmonic: bool,
    dtype: np.dtype,
) -> tuple[Int[np.ndarray, "k size"], Float[np.ndarray, "2 k"]]:
    """Each prefix followed by each QoI from its start on, and their mean skewness and scaling.

    `starts` is in increasing order. A measure whose position is not in `wanted` is left at 1.
    The Gram matrices are held in `dtype`.
    """
    n, count, _ = J.shape
    rows, firsts = _tiles(starts, count)
    # Each call forms the Gram matrices afresh, so it must have at least as much other work.
    per_call = max(_TILES_PER_CALL, count**2 // (2 * _PREFIXES * _CANDIDATES))
    per_call = min(per_call, 1 << (len(firsts) - 1).bit_length())
    calls = -(-len(firsts) // per_call)
    tiles = [
        np.resize(part, (calls, per_call, *part.shape[1:])).astype(np.int32)
        for part in (prefixes[np.minimum(rows, len(prefixes) - 1)], firsts)
    ]
    on_cpu = jax.default_backend() == "cpu"
    # On the CPU, the Gram matrices of one chunk of Jacobians should stay in the cache.
    most = max(8, min(_SAMPLES, 2**22 // count**2)) if on_cpu else max(8, 2**26 // count**2)
    chunk = 8 * -(-n // (8 * -(-n // most)))
    x64 = jax.config.read("jax_enable_x64")

    def run(job: tuple[int, int]) -> np.ndarray:
        call, start = job
        taken = np.arange(start, start + chunk)
        share = np.where(taken < n, weights[taken % n], 0)
        live = min(per_call, len(firsts) - call * per_call)
        arrays: Any = J[taken % n], share, tiles[0][call], tiles[1][call], np.int32(live)
        with jax.enable_x64(x64):  # A thread does not inherit its parent's context.
            return np.asarray(_score_tiles(*arrays, wanted, unit_rows, harmonic, dtype, on_cpu))  # pyright: ignore[reportCallIssue]

    sums = np.zeros((calls, per_call, len(wanted), _PREFIXES, _CANDIDATES))
    jobs = [(call, start) for call in range(calls) for start in range(0, n, chunk)]
    with ThreadPoolExecutor(min(8, cores()) if on_cpu else 1) as pool:
        for (call, _), part in zip(jobs, pool.map(run, jobs), strict=True):
            sums[call] += part

    lasts = firsts[:, None, None] + np.arange(_CANDIDATES)
    real = lasts >= np.append(starts, np.int64(count)).take(rows[..., None], mode="clip")
    subsets = np.column_stack(
        [
            prefixes[np.broadcast_to(rows[..., None], real.shape)[real]],
            np.broadcast_to(lasts, real.shape)[real],
        ]
    )
    scores = np.ones((2, len(subsets)))
    for which, part in zip(wanted, np.moveaxis(np.concatenate(sums), 1, 0), strict=True):
        with np.errstate(divide="ignore", over="ignore"):
            scores[which] = part[: len(firsts)][real] ** (-1 if harmonic else 1)
    return subsets, scores


def _tiles(starts: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """For each tile, its prefixes' positions and its first candidate, in a cache-friendly order."""
    groups, ends = np.arange(0, len(starts), _PREFIXES), np.arange(count, 0, -_CANDIDATES)
    blocks, chosen = np.nonzero(ends[:, None] > starts[groups])
    return groups[chosen, None] + np.arange(_PREFIXES), ends[blocks] - _CANDIDATES


@functools.partial(jit, static_argnums=(5, 6, 7, 8, 9))
def _score_tiles(
    J: Float[Array, "n count d"],
    weights: Float[Array, " n"],
    prefixes: Int[Array, "tiles prefixes size-1"],
    firsts: Int[Array, " tiles"],
    live: Int[Array, ""],
    wanted: tuple[int, ...],
    unit_rows: bool,
    harmonic: bool,
    dtype: np.dtype,
    on_cpu: bool,
) -> Float[Array, "tiles wanted prefixes candidates"]:
    rows, lengths = directions(jnp.moveaxis(J, 0, -1), unit_rows)
    rows, weights = rows.astype(dtype), weights.astype(dtype)
    absent, floor = lengths == 0, float(jnp.finfo(dtype).tiny) ** 0.5
    # A constant QoI counts as parallel to every other.
    gram = jax.lax.map(
        lambda one: jnp.where(absent | one[1], 1, total(rows * one[0])), (rows, absent)
    )

    def score(prefix: Array, first: Array) -> Array:
        members = jnp.unstack(prefix, axis=1)
        lasts = jnp.maximum(first + np.arange(_CANDIDATES), 0)
        inverse, volume = _factorise(gram, members)
        cosines = [gram.at[m[:, None], lasts].get(mode="promise_in_bounds") for m in members]
        square, coefficients = _project(inverse, cosines)
        square = jnp.where(volume > 0, jnp.maximum(square, 0), 0)
        worst = 1
        for j, coefficient in enumerate(coefficients):
            diagonal = sum(row[j] ** 2 for row in inverse[j:])
            worst = jnp.maximum(worst, diagonal * square + coefficient**2)
        for member in members:
            volume *= lengths[member, None]
        reciprocals = (
            square * jax.lax.rsqrt(square * worst + floor),
            jnp.sqrt(square) * volume * lengths[lasts],
        )
        terms = [reciprocals[i] if harmonic else 1 / (reciprocals[i] + floor) for i in wanted]
        return jnp.stack([matmul(term, weights) for term in terms])

    if not on_cpu:
        return jax.lax.map(lambda tile: score(*tile), (prefixes, firsts), batch_size=128)
    empty = jnp.zeros((len(firsts), len(wanted), _PREFIXES, _CANDIDATES), dtype)
    return jax.lax.fori_loop(
        jnp.int32(0), live, lambda i, out: out.at[i].set(score(prefixes[i], firsts[i])), empty
    )


def _project(inverse: list[list], cosines: list[Array]) -> tuple[Array, list]:
    """A unit row's squared distance from earlier rows' span, and its coefficients on them."""
    along = [sum(entry * c for entry, c in zip(row, cosines, strict=False)) for row in inverse]
    count = len(along)
    coefficients = [sum(along[i] * inverse[i][j] for i in range(j, count)) for j in range(count)]
    return jnp.asarray(1 - sum(part**2 for part in along)), coefficients


def _factorise(gram: Array, members: tuple[Array, ...]) -> tuple[list[list], Array]:
    """The inverse Cholesky factor of the members' Gram matrix, and their volume."""
    inverse: list[list] = [[1]]
    volume, noise = jnp.ones((), gram.dtype), 8 * jnp.finfo(gram.dtype).eps
    for index, member in enumerate(members[1:], 1):
        cosines = [gram[earlier, member, None] for earlier in members[:index]]
        square, coefficients = _project(inverse, cosines)
        scale = jax.lax.rsqrt(jnp.maximum(square, noise))
        inverse.append([-c * scale for c in coefficients] + [scale])
        volume *= jnp.maximum(square - noise, 0) * scale
    return inverse, volume
