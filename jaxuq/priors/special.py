"""A logarithm and a normal quantile in plain arithmetic.

On the CPU, XLA takes logarithms one at a time, so with `jnp.log` and `ndtri` a whole job (draw,
evaluate and fit) on a cheap model takes 15 to 20% longer.
"""

import math
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.polynomial import Chebyshev, Polynomial
from scipy import special

Values = Float[Array, "*shape"]

# The quantile over 2u - 1 is smooth in (_OFFSET - log 4u(1 - u))^¼, which stays in _RANGE.
_OFFSET = 4.0
_RANGE = (_OFFSET**0.25, (_OFFSET + 35.5) ** 0.25)


def inside_cube(unit: Values) -> Values:
    """Pull unit coordinates off the cube's faces, where quantile functions are infinite."""
    margin = jnp.finfo(unit.dtype).epsneg
    return jnp.clip(unit, margin, 1 - margin)


def _horner(coefficients: list[float], t: Values) -> Values:
    total = jnp.full_like(t, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * t + coefficient
    return total


@jax.custom_jvp
def log(value: Values) -> Values:
    """The logarithm of numbers that are positive, finite and not subnormal."""
    info = jnp.finfo(value.dtype)
    integer = jnp.dtype(f"int{info.bits}")
    bits = jax.lax.bitcast_convert_type(value, integer)
    exponent = (bits - np.array(math.sqrt(0.5), value.dtype).view(integer)) >> info.nmant
    near_one = jax.lax.bitcast_convert_type(bits - (exponent << info.nmant), value.dtype)
    s = (near_one - 1) / (near_one + 1)
    series = _horner([2 / (2 * k + 1) for k in range(info.bits // 6)], s * s)
    return exponent.astype(jnp.int32).astype(value.dtype) * math.log(2) + s * series


log.defjvps(lambda tangent, _, value: tangent / value)


def probit(unit: Values) -> Values:
    """The standard normal quantile, to 12 digits, with 0 and 1 pulled inside the interval."""
    unit = jnp.clip(unit, 2.0**-53, 1 - jnp.finfo(unit.dtype).epsneg)
    root = jnp.sqrt(jnp.sqrt(_OFFSET - log(4 * unit * (1 - unit))))
    t = (2 * root - sum(_RANGE)) / (_RANGE[1] - _RANGE[0])
    return (2 * unit - 1) * _horner(_probit_coefficients(jnp.finfo(unit.dtype).bits), t)


@cache
def _probit_coefficients(bits: int) -> list[float]:
    def exact(root: np.ndarray) -> np.ndarray:
        depth = root**4 - _OFFSET
        size = np.sqrt(-np.expm1(-depth))
        tail = -special.ndtri(np.exp(-depth) / (2 + 2 * size))
        return np.where(size < 0.5, math.sqrt(2) * special.erfinv(size), tail) / size

    fit = Chebyshev.interpolate(exact, 35 if bits == 64 else 16, domain=_RANGE)
    return Chebyshev(fit.coef).convert(kind=Polynomial).coef.tolist()
