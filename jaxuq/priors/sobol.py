"""Scrambled Sobol points, computed on the device from their indices."""

import math
from collections.abc import Callable
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, UInt32

from jaxuq.priors.separable import Separable

MAX_DIM = 21_201


def sobol(
    key: PRNGKeyArray,
    n: int,
    dim: int,
    block: ArrayLike = 0,
    onto: Separable | Callable[[Array], Array] | None = None,
) -> Float[Array, "n dim"]:
    """`n` points of the sequence that `key` scrambles: in the open unit cube, or mapped `onto`.

    A function for `onto` must treat all numbers alike.
    The points start at `block` times `n`, which must then be a power of two.
    """
    # Short rows do not vectorise, so each holds several points. The sequence is linear in the bits
    # of the index, so two small tables give every point.
    copies = min(1 << (63 // dim).bit_length(), 1 << (n.bit_length() - 1))
    rows = 1 << ((n // copies).bit_length() // 2)
    if n % (8 * copies) == 0:  # No points are left over to be cut off in a second pass.
        rows = math.gcd(rows, n // copies)
    stride, first = copies * rows, jnp.asarray(block, jnp.uint32) * np.uint32(n)
    low = _unscrambled(jnp.arange(stride, dtype=jnp.uint32), dim).reshape(rows, copies * dim)
    high = _unscrambled(first + stride * jnp.arange(-(-n // stride), dtype=jnp.uint32), dim)
    high, constants = (
        jnp.tile(high, (1, copies)),
        jnp.tile(_hashed(key, (3, 3, dim)), (1, 1, copies)),
    )
    mapped = onto.tiled(copies).from_unit if isinstance(onto, Separable) else onto

    def points() -> Array:
        unit = _to_open_interval(_reverse_bits(_scramble(constants, low ^ high[:, None])))
        return unit if mapped is None else mapped(unit)

    return _unfused(points, constants[0, 0, 0]).reshape(-1, dim)[:n]


def _unfused(compute: Callable[[], Array], word: UInt32[Array, ""]) -> Array:
    """Keep XLA from fusing the tiling and the final slice into `compute`, at ten times its cost.

    The CPU drops an `optimization_barrier` too early. It cannot drop a branch, not knowing that a
    square is never 2 or 3 modulo 4.
    """
    result = jax.eval_shape(compute)
    return jax.lax.cond((word * word) & 2 == 0, compute, lambda: jnp.zeros_like(result))


def _unscrambled(indices: UInt32[Array, " n"], dim: int) -> UInt32[Array, "n dim"]:
    bits = jnp.zeros((indices.size, dim), jnp.uint32)
    for byte, table in enumerate(_byte_tables(dim)):
        bits ^= jnp.asarray(table).at[(indices >> 8 * byte) & 255].get(mode="promise_in_bounds")
    return bits


def _hashed(key: PRNGKeyArray, shape: tuple[int, ...]) -> UInt32[Array, "*shape"]:
    """Bits from rounds of MurmurHash3's finaliser: sooner compiled than Threefry, and quicker."""
    bits = jnp.arange(1, math.prod(shape) + 1, dtype=jnp.uint32) * np.uint32(0x9E3779B9)
    for word in (*jax.random.key_data(key), np.uint32(0)):
        bits ^= word
        for shift, odd in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            bits = (bits ^ (bits >> shift)) * np.uint32(odd)
    return bits.reshape(shape)


def quick_uniform(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "*shape"]:
    """A small array of numbers in (0, 1), for chains that use hundreds to make one draw."""
    return _to_open_interval(_hashed(key, shape))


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


def _scramble(constants: Array, bits: UInt32[Array, "*n dim"]) -> UInt32[Array, "*n dim"]:
    """A hash in which each bit depends on lower bits only: Owen scrambling, on reversed bits.

    The construction is Laine and Karras's (2011). Multiplying by an even number and then
    XOR-ing, adding, and multiplying by an odd number all have that property.
    """
    for offset, odd, even in constants:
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
