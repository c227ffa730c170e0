"""JAX's elementwise primitives, on scalars. Integers are held as whole reals."""

from collections.abc import Callable
from functools import partial

from jaxuq.engines.fused import scalars as s
from jaxuq.engines.fused.scalars import Scalar


def as_real(a: Scalar) -> Scalar:
    return s.where(a, 1.0, 0.0) if s.is_bool(a) else a


def _comparison(op: str, *, swap: bool = False) -> Callable[[Scalar, Scalar], Scalar]:
    return lambda a, b: s.compare(op, *map(as_real, (b, a) if swap else (a, b)))


def _extremum(
    pick: Callable[[Scalar, Scalar], Scalar], of_bools: Callable[[Scalar, Scalar], Scalar]
) -> Callable[[Scalar, Scalar], Scalar]:
    def rule(a: Scalar, b: Scalar) -> Scalar:
        if s.is_bool(a):
            return of_bools(a, b)
        if s.is_known(a):
            a, b = b, a
        # JAX passes on a NaN from either side.
        return s.where(s.compare("ne", b, b), b, pick(a, b))

    return rule


maximum, minimum = _extremum(s.larger, s.either), _extremum(s.smaller, s.both)


def _sign(a: Scalar) -> Scalar:
    return s.where(a > 0, 1.0, s.where(a < 0, -1.0, a))


def select_case(which: Scalar, *cases: Scalar) -> Scalar:
    """`cases[which]`, with `which` clipped to the range."""
    if s.is_bool(which):
        return s.where(which, cases[-1], cases[0])
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = s.where(which >= float(number), case, result)
    return result


def divide_whole(a: Scalar, b: Scalar) -> Scalar:
    # The remainder is exact, so rounding repairs any error of the division.
    return s.call("rint", s.divide(a - s.call("fmod", a, b), b))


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
    **{name: _comparison(name[:2]) for name in ("lt", "le", "eq", "ne", "lt_to", "le_to", "eq_to")},
    "gt": _comparison("lt", swap=True),
    "ge": _comparison("le", swap=True),
    "add": s.add,
    "add_any": s.add,
    "sub": s.subtract,
    "mul": s.multiply,
    "div": s.divide,
    "neg": s.negate,
    "pow": s.power,
    "abs": abs,
    "rem": partial(s.call, "fmod"),
    "square": lambda a: a * a,
    "rsqrt": lambda a: s.power(a, -0.5),
    "logistic": lambda a: s.divide(1.0, 1.0 + s.call("exp", -a)),
    "one_minus_square": lambda a: (1.0 - a) * (1.0 + a),
    "max": maximum,
    "min": minimum,
    "clamp": lambda low, a, high: minimum(maximum(a, low), high),
    "sign": _sign,
    "is_finite": s.is_finite,
    "select_n": select_case,
}

# What each reduction repeats, and its value for an empty array.
REDUCTIONS: dict[str, tuple[Callable[[Scalar, Scalar], Scalar], Scalar]] = {
    "sum": (s.add, 0.0),
    "prod": (s.multiply, 1.0),
    "max": (maximum, -float("inf")),
    "min": (minimum, float("inf")),
    "and": (s.both, True),
    "or": (s.either, False),
}
