"""Scrambled Sobol points, computed on the device from their indices."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, UInt32

from jaxuq._arrays import library
from jaxuq.priors.separable import Separable

MAX_DIM = 21_201
# How many primitive polynomials there are of degree 1, 2 and so on. Each serves one dimension.
_POLYNOMIALS = (1, 1, 2, 2, 6, 6, 18, 16, 48, 60, 176, 144, 630, 756, 1800, 2048, 7710, 7776)
# Joe and Kuo's numbers 2ᵏ⁺¹ vₖ (2008), as SciPy gives them: a row for each k, a byte a dimension.
_FIRST_NUMBERS = (
    "01010101010101010101010101010101010101010101010101010101010101010101010101",
    "01030303010103010101010103030103010301030301030303010301030103030301010103",
    "01050301010305050507050105030101010105070703050101050507070305070105070703",
    "010f09050b030d05050b010305090f0d0f0f050b0d0d090d050b030d05090d030305070905",
    "01111d1f1f190b110513010b1f07151b070d13170d0701091b1303010d19170d0517010d03",
    "0133171d3709250935251b2b2331153105193d0f0f2319233d290d13131d013b35213d3d37",
    "015547513d2b1f0935454f4b71214d237b1b5767453f356b1f3d45013b293711450d7b3121",
    "01ffc5939dfbe32d715b232b33a39d85676dbb415171893995d59db5f703972bffaf8bdf37",
)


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


def sobol_in_numpy(key: PRNGKeyArray, n: int, dim: int) -> Float[np.ndarray, "n dim"]:
    """`sobol` in the unit cube, eagerly and without compiling, for when the points are few."""
    constants = _mixed(np.asarray(jax.random.key_data(key)), (3, 3, dim))
    bits = _scramble(constants, _unscrambled(np.arange(n, dtype=np.uint32), dim))
    return np.asarray(_to_open_interval(_reverse_bits(bits)), float)


def _unfused(compute: Callable[[], Array], word: UInt32[Array, ""]) -> Array:
    """Keep XLA from fusing the tiling and the final slice into `compute`.

    Fused, a whole job (draw, evaluate and fit) on a ball takes five times as long.
    The CPU drops an `optimization_barrier` too early. It cannot drop a branch, not knowing that a
    square is never 2 or 3 modulo 4.
    """
    result = jax.eval_shape(compute)
    return jax.lax.cond((word * word) & 2 == 0, compute, lambda: jnp.zeros_like(result))


def _unscrambled(indices: Any, dim: int) -> UInt32[Array, "n dim"]:
    xp = library(indices)
    bits = xp.zeros((indices.size, dim), np.uint32)
    for byte, table in enumerate(_byte_tables(dim)):
        bits ^= xp.take(table, (indices >> 8 * byte) & 255, 0, mode="clip")
    return bits


def _hashed(key: PRNGKeyArray, shape: tuple[int, ...]) -> UInt32[Array, "*shape"]:
    return _mixed(jax.random.key_data(key), shape)


def _mixed(words: Any, shape: tuple[int, ...]) -> UInt32[Array, "*shape"]:
    """Bits from rounds of MurmurHash3's finaliser: sooner compiled than Threefry, and quicker."""
    bits = library(words).arange(1, math.prod(shape) + 1, dtype=np.uint32) * np.uint32(0x9E3779B9)
    for word in (*words, np.uint32(0)):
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
    if dim > MAX_DIM:
        raise ValueError(
            f"Sobol points have at most {MAX_DIM:,} dimensions, but the prior has {dim:,}. "
            'Pass `method="monte_carlo"`.'
        )
    directions = _reverse_bits(_direction_numbers(dim))
    tables = np.zeros((4, 256, dim), np.uint32)
    for bit in range(8):
        tables[:, 2**bit : 2 ** (bit + 1)] = tables[:, : 2**bit] ^ directions[bit::8, None]
    return tables


def _direction_numbers(dim: int) -> UInt32[np.ndarray, "32 dim"]:
    """Joe and Kuo's numbers v₀ … v₃₁.

    A polynomial of degree s continues them: vₖ = a₁vₖ₋₁ ⊕ … ⊕ aₛvₖ₋ₛ ⊕ (vₖ₋ₛ >> s). Bit 31 − k is
    the lowest that is set in vₖ, so the coefficients can be read off vₛ one by one.
    """
    degrees = np.repeat(np.arange(1, len(_POLYNOMIALS) + 1), _POLYNOMIALS)[: dim - 1]
    numbers = np.tile(2 ** np.arange(31, -1, -1, dtype=np.uint32)[:, None], dim)
    first = _first_numbers(degrees.max(initial=0) + 1, dim)
    numbers[: len(first)] = first
    for degree in np.unique(degrees).tolist():
        v = numbers[:, 1 + degrees.searchsorted(degree) : 1 + degrees.searchsorted(degree, "right")]
        rest, coefficients = v[degree] ^ (v[0] >> degree), np.zeros_like(v[:degree])
        for k in reversed(range(degree)):
            coefficients[k] = (rest >> (31 - k)) & 1
            rest ^= coefficients[k] * v[k]
        for k in range(32 - degree):
            earlier = np.bitwise_xor.reduce(coefficients * v[k : k + degree])
            v[k + degree] = earlier ^ (v[k] >> degree)
    return numbers


def _first_numbers(count: int, dim: int) -> np.ndarray:
    """v₀ … up to `count` of them. SciPy's unscrambled point 2ᵏ⁺¹ − 1 is vₖ."""
    table = np.array([list(bytes.fromhex(row)) for row in _FIRST_NUMBERS])
    if dim <= table.shape[1]:
        return table[:count, :dim] << 31 - np.arange(count)[:, None]
    from scipy.stats import qmc  # Slow to import.

    generator = qmc.Sobol(dim, scramble=False)
    generator.random(1)
    return np.vstack([generator.fast_forward(2**k - 1).random(1) * 2**32 for k in range(count)])


def _scramble(constants: Array, bits: UInt32[Array, "*n dim"]) -> UInt32[Array, "*n dim"]:
    """A hash in which each bit depends on lower bits only: Owen scrambling, on reversed bits.

    The construction is Laine and Karras's (2011). Multiplying by an even number and then
    XOR-ing, adding, and multiplying by an odd number all have that property.
    """
    for offset, odd, even in constants:
        bits = (bits + offset) * (odd | 1)
        bits ^= bits * (even << 1)
    return bits


def _reverse_bits(bits: UInt32[Array | np.ndarray, "*shape"]) -> Any:
    for shift, mask in ((1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F), (8, 0x00FF00FF)):
        bits = ((bits >> shift) & mask) | ((bits & mask) << shift)
    return (bits >> 16) | (bits << 16)


def _to_open_interval(bits: UInt32[Array, "*shape"]) -> Float[Array, "*shape"]:
    dtype = jnp.result_type(float)
    kept = min(32, jnp.finfo(dtype).nmant)
    return ((bits >> (32 - kept)).astype(dtype) + 0.5) * 2.0**-kept
