"""Scrambled Sobol points, computed on the device from their indices."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, UInt32

MAX_DIM = 21_201


def sobol(key: PRNGKeyArray, indices: UInt32[Array, " n"], dim: int) -> Float[Array, "n dim"]:
    """The points at `indices` of the sequence that `key` scrambles, inside the open unit cube."""
    bits = jnp.zeros((indices.size, dim), jnp.uint32)
    for byte, table in enumerate(_byte_tables(dim)):
        bits ^= jnp.asarray(table).at[(indices >> 8 * byte) & 255].get(mode="promise_in_bounds")
    return _to_open_interval(_reverse_bits(_scramble(key, bits)))


def uniform(key: PRNGKeyArray, n: int, dim: int) -> Float[Array, "n dim"]:
    """Independent points inside the open unit cube."""
    return _to_open_interval(jax.random.bits(key, (n, dim), jnp.uint32))


@cache
def _byte_tables(dim: int) -> np.ndarray:
    """For each byte of an index, the XOR of the direction numbers it selects, bits reversed."""
    from scipy.stats import qmc  # Slow to import.

    if dim > MAX_DIM:
        raise ValueError(
            f"Sobol points have at most {MAX_DIM:,} dimensions, but the prior has {dim:,}. "
            'Pass `method="monte_carlo"`.'
        )
    # SciPy has no public accessor; a test compares these points with its public generator.
    directions = _reverse_bits(vars(qmc.Sobol(dim, scramble=False, bits=32))["_sv"].T)
    tables = np.zeros((4, 256, dim), np.uint32)
    for bit in range(8):
        tables[:, 2**bit : 2 ** (bit + 1)] = tables[:, : 2**bit] ^ directions[bit::8, None]
    return tables


def _scramble(key: PRNGKeyArray, bits: UInt32[Array, "n dim"]) -> UInt32[Array, "n dim"]:
    """A hash in which each bit depends on lower bits only: Owen scrambling, on reversed bits.

    The construction is Laine and Karras's (2011). Multiplying by an even number and then
    XOR-ing, adding, and multiplying by an odd number all have that property.
    """
    for offset, odd, even in jax.random.bits(key, (3, 3, bits.shape[1]), jnp.uint32):
        bits = (bits + offset) * (odd | 1)
        bits ^= bits * (even << 1)
    return bits


def _reverse_bits(bits: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    for shift, mask in ((1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F), (8, 0x00FF00FF)):
        bits = ((bits >> shift) & mask) | ((bits & mask) << shift)
    return (bits >> 16) | (bits << 16)


def _to_open_interval(bits: UInt32[Array, "*shape"]) -> Float[Array, "*shape"]:
    dtype = jnp.result_type(float)
    kept = min(32, jnp.finfo(dtype).nmant)
    return ((bits >> (32 - kept)).astype(dtype) + 0.5) * 2.0**-kept
