"""JAX's elementwise primitives, on scalars. Integers are held as whole reals."""

from collections.abc import Callable
from functools import partial
from math import inf

import numpy as np

from jaxuq.engines.fused import scalars as s
from jaxuq.engines.fused.calculus import power_links, times
from jaxuq.engines.fused.scalars import Node, Scalar


def as_real(a: Scalar) -> Scalar:
    return s.where(a, 1.0, 0.0) if s.is_bool(a) else a


def _comparison(op: str, *, swap: bool = False) -> Callable[[Scalar, Scalar], Scalar]:
    return lambda a, b: s.compare(op, *map(as_real, (b, a) if swap else (a, b)))


def _is_nan(a: Scalar) -> Scalar:
    return s.compare("ne", a, a)


def _sorts_before(a: Scalar, b: Scalar) -> Scalar:
    """`a < b` in the order that `searchsorted` uses, where NaN comes last."""
    return s.both(s.invert(_is_nan(a)), s.invert(s.compare("le", b, a)))


def _extremum(
    pick: Callable[[Scalar, Scalar], Scalar], of_bools: Callable[[Scalar, Scalar], Scalar]
) -> Callable[[Scalar, Scalar], Scalar]:
    def rule(a: Scalar, b: Scalar) -> Scalar:
        if s.is_bool(a):
            return of_bools(a, b)
        if s.is_known(a):
            a, b = b, a
        # JAX passes on a NaN from either side.
        return s.where(_is_nan(b), b, pick(a, b))

    return rule


maximum, minimum = _extremum(s.larger, s.either), _extremum(s.smaller, s.both)


def _ordering_zeros(rule: Callable[..., Scalar], a: Scalar, b: Scalar) -> Scalar:
    """A maximum or minimum in which, as in JAX, 0.0 is above -0.0."""
    known = [c for c in (a, b) if s.is_known(c)]
    if s.is_bool(a) or any(known) or len(known) == 2:
        return rule(a, b)
    # A sum of zeros is -0.0 only if both are, so it is their maximum.
    sign = 1.0 if rule is maximum else -1.0
    tie = sign * Node("add", "real", sign * a, sign * b)
    tie = s.alias(tie, lambda: [(a, times(0.5)), (b, times(0.5))])
    return s.where(s.compare("eq", abs(a) + abs(b), 0.0), tie, rule(a, b))


def integer_power(a: Scalar, exponent: int) -> Scalar:
    """By repeated squaring, in JAX's order."""
    if exponent < 0:
        return s.divide(1.0, integer_power(a, -exponent))
    result = 1.0
    for bit in reversed(f"{exponent:b}"):
        result = s.multiply(result, a) if bit == "1" else result
        a = s.multiply(a, a)
    return result


def _power(a: Scalar, exponent: Scalar) -> Scalar:
    """Products and a square root are many times faster than `pow`."""
    if s.is_known(a) or not s.is_known(exponent) or abs(exponent) > 64 or exponent % 0.5:
        return s.call("pow", a, exponent)
    if exponent % 1 == 0:
        return integer_power(a, int(exponent))
    # Unlike `sqrt`, `pow` ignores the signs of -0.0 and -inf.
    root = s.call("sqrt", s.where(s.compare("eq", a, -inf), inf, a))
    result = abs(s.multiply(integer_power(a, int(abs(exponent))), root))
    result = result if exponent > 0 else s.divide(1.0, result)
    return s.alias(result, lambda: power_links(a, exponent, result, _power(a, exponent - 1)))


def _logistic(a: Scalar) -> Scalar:
    """Its derivative must not pass through the exponential, which may overflow."""
    result = s.divide(1.0, 1.0 + s.call("exp", -a))
    if not s.is_known(result):
        result = s.alias(result, lambda: [(a, times(result * (1.0 - result)))])
    return result


def _keeping_nan(op: str, rule: Callable[..., Scalar], a: Scalar, b: Scalar) -> Scalar:
    """A product or quotient in which a constant zero is folded only if the result must be zero."""
    other = b if s.is_zero(a) else a if s.is_zero(b) else 0.0
    if s.is_known(other) or (op == "mul" and s.is_polynomial([other])):
        return rule(a, b)
    return Node(op, "real", a, b)


def to_single(a: Scalar) -> Scalar:
    """Round to float32."""
    return float(np.float32(a)) if s.is_known(a) else Node("single", "real", a)


def to_integer(limits: np.iinfo, a: Scalar) -> Scalar:
    """As in JAX, NaN becomes 0 and a number out of range becomes the nearest limit."""
    inside = s.smaller(s.larger(s.call("trunc", a), float(limits.min)), float(limits.max))
    return s.where(_is_nan(a), 0.0, inside)


def from_integer(a: Scalar) -> Scalar:
    """Integers have no -0.0."""
    return s.where(s.compare("eq", a, 0.0), 0.0, a)


def overflowing(limits: np.iinfo, a: Scalar) -> Scalar:
    """Wrap an integer around into its type's range."""
    span = 2.0**limits.bits
    # A signed range is centred on -0.5.
    turns = s.call("rint", (a + 0.5) / span) if limits.min else s.call("floor", a / span)
    return a - span * turns


def _sign(a: Scalar) -> Scalar:
    return s.where(a > 0, 1.0, s.where(a < 0, -1.0, s.frozen(a)))


def select_case(which: Scalar, *cases: Scalar) -> Scalar:
    """`cases[which]`, with `which` clipped to the range."""
    if s.is_bool(which):
        return s.where(which, cases[-1], cases[0])
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = s.where(which >= float(number), case, result)
    return result


def divide_whole(a: Scalar, b: Scalar) -> Scalar:
    return s.where(s.compare("eq", b, 0.0), -1.0, s.call("trunc", s.divide(a, b)))


def remainder_whole(a: Scalar, b: Scalar) -> Scalar:
    return s.where(s.compare("eq", b, 0.0), a, s.call("fmod", a, b))


def round_half_away(a: Scalar) -> Scalar:
    whole = s.call("trunc", a)
    return s.where(abs(a - whole) >= 0.5, whole + _sign(a), whole)


LOGIC: dict[str, Callable[..., Scalar]] = {
    "and": s.both,
    "or": s.either,
    "not": s.invert,
    "xor": _comparison("ne"),
}

RULES: dict[str, Callable[..., Scalar]] = {
    **{name: partial(s.call, name) for name in s.FUNCTIONS},
    **{name: _comparison(name) for name in ("lt", "le", "eq", "ne")},
    "lt_to": _sorts_before,
    "le_to": lambda a, b: s.invert(_sorts_before(b, a)),
    "gt": _comparison("lt", swap=True),
    "ge": _comparison("le", swap=True),
    "add": s.add,
    "add_any": s.add,
    "sub": s.subtract,
    "mul": s.multiply,
    "div": s.divide,
    "neg": s.negate,
    "pow": _power,
    "abs": abs,
    "stop_gradient": s.frozen,
    "rem": partial(s.call, "fmod"),
    "square": lambda a: s.multiply(a, a),
    "rsqrt": lambda a: s.divide(1.0, s.call("sqrt", a)),
    "logistic": _logistic,
    "one_minus_square": lambda a: s.multiply(1.0 - a, 1.0 + a),
    "max": maximum,
    "min": minimum,
    "clamp": lambda low, a, high: minimum(maximum(a, low), high),
    "sign": _sign,
    "is_finite": s.is_finite,
    "select_n": select_case,
}

# Slower rules, which also give JAX's NaN and signs of zero.
EXACT_RULES = RULES | {
    **{op: partial(_keeping_nan, op, RULES[op]) for op in ("mul", "div")},
    **{op: partial(_ordering_zeros, RULES[op]) for op in ("max", "min")},
}

# What each reduction repeats, and its value for an empty array.
REDUCTIONS: dict[str, tuple[Callable[[Scalar, Scalar], Scalar], Scalar]] = {
    "sum": (s.add, 0.0),
    "prod": (s.multiply, 1.0),
    "max": (maximum, -inf),
    "min": (minimum, inf),
    "and": (s.both, True),
    "or": (s.either, False),
}
