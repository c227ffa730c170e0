"""Formulas as graphs in which equal parts are one object, with constants folded in float64."""

import functools
import math
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from scipy import special

MAX_OPERATIONS = 500_000
# The bits of `Formula.reads`.
READS_TIME, READS_STATE = 1, 2
COMPARISONS = ("less", "less_equal", "equal", "not_equal")
_LOGIC = ("logical_and", "logical_or", "logical_xor", "logical_not")

Recursion: TypeAlias = Generator[Any, Any, Any]
"""A recursive function that yields its calls, and is sent their results. See `unwound`."""


class Formula:
    """An operation on `args`, named as in NumPy, or a leaf with a `detail`.

    The leaves are a "number", the "time", a "symbol" of the file, entry `detail` of the "state" or
    of the "given" values, and a value that is "missing", with the reason.
    """

    __slots__ = ("__weakref__", "args", "detail", "op", "reads")

    def __init__(self, op: str, args: tuple["Formula", ...], detail: Any) -> None:
        self.op, self.args, self.detail = op, args, detail
        self.reads = {"time": READS_TIME, "state": READS_STATE}.get(op, 0)
        for arg in args:
            self.reads |= arg.reads

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy must again be the one object with these parts.
        return functools.partial(node, detail=self.detail), (self.op, *self.args)

    @property
    def is_number(self) -> bool:
        return self.op == "number"

    def __add__(self, other: "Formula | float") -> "Formula":
        return apply("add", self, other)

    def __sub__(self, other: "Formula | float") -> "Formula":
        return apply("subtract", self, other)

    def __mul__(self, other: "Formula | float") -> "Formula":
        return apply("multiply", self, other)

    def __truediv__(self, other: "Formula | float") -> "Formula":
        return apply("divide", self, other)

    def __pow__(self, other: "Formula | float") -> "Formula":
        return apply("power", self, other)

    def __neg__(self) -> "Formula":
        return apply("negative", self)


_distinct: "weakref.WeakValueDictionary[Any, Formula]" = weakref.WeakValueDictionary()


def node(op: str, *args: Formula, detail: Any = None) -> Formula:
    """The one formula with these parts, not simplified."""
    # By `repr`, NaN equals itself and 0.0 is not -0.0.
    key = op, repr(detail), *map(id, args)
    if (found := _distinct.get(key)) is None:
        found = _distinct[key] = Formula(op, args, detail)
    return found


def number(value: Any) -> Formula:
    return node("number", detail=float(value))


def symbol(name: str) -> Formula:
    return node("symbol", detail=name)


ZERO, ONE, TIME = number(0), number(1), node("time")


def truth(formula: Formula) -> Formula:
    """As a condition: any number but zero is true. A known truth is the number 0 or 1."""
    if formula.op == "where" and formula.args[1:] == (ONE, ZERO):
        return formula.args[0]
    return formula if formula.op in COMPARISONS + _LOGIC else apply("not_equal", formula, ZERO)


def real(formula: Formula) -> Formula:
    """As a number: a condition is 1 or 0."""
    return node("where", formula, ONE, ZERO) if formula.op in COMPARISONS + _LOGIC else formula


def apply(op: str, *operands: Formula | float) -> Formula:
    """An operation, simplified."""
    args = [a if isinstance(a, Formula) else number(a) for a in operands]
    conditions = len(args) if op in _LOGIC else op == "where"
    args = [truth(a) if place < conditions else real(a) for place, a in enumerate(args)]
    if all(a.is_number for a in args):
        with np.errstate(all="ignore"):
            return number(_in_numpy(op)(*(a.detail for a in args)))
    return _simpler(op, *args) or node(op, *args)


def _simpler(op: str, a: Formula, b: Formula = ZERO, c: Formula = ZERO) -> Formula | None:
    if op in ("add", "multiply", *_LOGIC[:3]) and a.is_number:
        a, b = b, a
    if op == "where":
        return b if a is ONE or b is c else c if a is ZERO else None
    if op == "negative":
        return a.args[0] if a.op == "negative" else None
    if op == "add" and b.op == "negative":
        return a - b.args[0]
    if op == "subtract" and a is ZERO:
        return -b
    match op, b.detail if b.is_number else None:
        case ("add" | "subtract" | "logical_or" | "logical_xor", 0):
            return a
        case ("multiply" | "divide" | "power" | "logical_and", 1):
            return a
        case ("multiply" | "logical_and", 0):
            return ZERO
        case ("logical_or", 1) | ("power", 0):
            return ONE
        case ("logical_xor", 1):
            return apply("logical_not", a)
        case ("multiply", -1):
            return -a
        case ("power", 2 | 3 | 4):
            return a ** (b.detail - 2) * (a * a)
    return None


def combined(op: str, terms: Iterable[Formula], empty: float) -> Formula:
    """An associative operation on many terms, in pairs, so that the graph stays shallow."""
    terms = list(terms) or [number(empty)]
    while len(terms) > 1:
        pairs = zip(terms[::2], terms[1::2], strict=False)
        terms = [apply(op, *pair) for pair in pairs] + terms[len(terms) // 2 * 2 :]
    return terms[0]


def unwound(call: Recursion) -> Any:
    """The result of a recursion, kept off Python's stack, since a file may nest deeply."""
    calls, result = [call], None
    while calls:
        try:
            calls.append(calls[-1].send(result))
            result = None
        except StopIteration as returned:
            calls.pop()
            result = returned.value
    return result


def each(calls: Iterable[Recursion]) -> Recursion:
    results = []
    for call in calls:
        results.append((yield call))
    return results


def in_order(formulas: Iterable[Formula]) -> list[Formula]:
    """Every part of the formulas once, each after its own parts."""
    found: dict[Formula, None] = {}
    pending = [(formula, False) for formula in formulas][::-1]
    while pending:
        formula, ready = pending.pop()
        if ready:
            found[formula] = None
        elif formula not in found:
            pending += [(formula, True), *((arg, False) for arg in reversed(formula.args))]
    return list(found)


def substituted(formula: Formula, leaves: Mapping[Formula, Formula]) -> Formula:
    new: dict[Formula, Formula] = {}
    for part in in_order([formula]):
        new[part] = apply(part.op, *map(new.__getitem__, part.args)) if part.args else part
        new[part] = leaves.get(part, new[part])
    return new[formula]


@np.errstate(all="ignore")
def evaluated(formulas: Sequence[Formula], leaves: Mapping[Formula, Any]) -> list[Any]:
    """In NumPy, at these values of the leaves. What is missing is NaN."""
    values = dict(leaves)
    for part in in_order(formulas):
        if part.args:
            values[part] = _in_numpy(part.op)(*map(values.__getitem__, part.args))
        elif part not in values:
            values[part] = part.detail if part.is_number else math.nan
    return [values[formula] for formula in formulas]


def _in_numpy(op: str) -> Callable[..., Any]:
    return special.gammaln if op == "gammaln" else getattr(np, op)


def require_few(operations: int, what: str) -> None:
    if operations > MAX_OPERATIONS:
        raise ValueError(f"The model is too large: {what} over {MAX_OPERATIONS:,} operations.")
