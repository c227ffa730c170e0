"""Formulas on scalars, simplified as they are built.

A scalar is a Python number, when its value is known, or a `Node`. A simplification must round as
the original formula does, because a comparison or a root turns the last bit into another answer.
The exception is that `0 * a` and `0 / a` are zero whatever `a` is, which makes a Jacobian sparse.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeAlias

import numpy as np
from scipy import special

# Reals and bools differ between samples. Indices and flags steer the loops, so the samples that
# run in lockstep share them.
Kind: TypeAlias = Literal["real", "bool", "index", "flag"]
Scalar: TypeAlias = Any


class Unsupported(NotImplementedError):
    """The fused kernel cannot run this model or option. The message gives the reason."""


class Unforeseen(Unsupported):
    """Tracing failed in a way that is no known limit of the kernel, such as a change in JAX."""


class Node:
    """One operation. It is `steady` if its value stays the same throughout a solve."""

    __slots__ = ("args", "kind", "op", "steady")

    def __init__(self, op: str, kind: Kind, *args: Scalar, steady: bool = True) -> None:
        self.op, self.args = op, args
        self.kind: Kind = kind
        for arg in args:
            if type(arg) is Node and not arg.steady:
                steady = False
        self.steady = steady

    def __bool__(self) -> bool:
        raise TypeError("A formula has no value until the kernel runs.")

    def __add__(self, other: Scalar) -> Scalar:
        return add(self, other)

    def __sub__(self, other: Scalar) -> Scalar:
        return subtract(self, other)

    def __rsub__(self, other: Scalar) -> Scalar:
        return subtract(other, self)

    def __mul__(self, other: Scalar) -> Scalar:
        """The solver's own product, which may always join a sum in a fused multiply-add."""
        return multiply(self, other, "fusible_mul" if self.kind == "real" else "mul")

    def __truediv__(self, other: Scalar) -> Scalar:
        return divide(self, other)

    def __rtruediv__(self, other: Scalar) -> Scalar:
        return divide(other, self)

    def __neg__(self) -> Scalar:
        return negate(self)

    def __abs__(self) -> Scalar:
        return call("fabs", self)

    def __lt__(self, other: Scalar) -> Scalar:
        return compare("lt", self, other)

    def __le__(self, other: Scalar) -> Scalar:
        return compare("le", self, other)

    def __gt__(self, other: Scalar) -> Scalar:
        return compare("lt", other, self)

    def __ge__(self, other: Scalar) -> Scalar:
        return compare("le", other, self)

    def __and__(self, other: Scalar) -> Scalar:
        return both(self, other)

    def __or__(self, other: Scalar) -> Scalar:
        return either(self, other)

    def __invert__(self) -> Scalar:
        return invert(self)

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__


_MOST_IN_A_CHAIN = 128
POLYNOMIAL_OPS = ("add", "sub", "mul", "fusible_mul", "neg")
# Functions of the C library, by their names there.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("fabs", "floor", "ceil", "trunc", "rint", "fmod")},
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log1p")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2")},
    **{name: getattr(np, name) for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
    **{name: getattr(np, name) for name in ("sqrt", "cbrt", "pow")},
    **{"erf": math.erf, "erfc": math.erfc, "lgamma": special.gammaln},
}


def is_known(a: Scalar) -> bool:
    return type(a) is not Node


def is_zero(a: Scalar) -> bool:
    return type(a) is not Node and a == 0


def is_load(a: Scalar, cells: Any) -> bool:
    return is_result_of("load", a) and a.args[0] is cells


def is_result_of(op: str, a: Scalar) -> bool:
    return type(a) is Node and a.op == op


def alias(value: Scalar, links: Callable[[], list[Any]], *, steady: bool = True) -> Scalar:
    """`value`, with the derivative that `links` gives when it is needed: see `calculus.py`."""
    return Node("alias", "real", value, links, steady=steady)


def no_links() -> list[Any]:
    return []


def frozen(a: Scalar) -> Scalar:
    """`a`, with a derivative of zero."""
    return a if is_known(a) or a.kind != "real" else alias(bare(a), no_links)


def bare(a: Scalar) -> Scalar:
    """What an alias stands for."""
    while type(a) is Node and a.op == "alias":
        a = a.args[0]
    return a


def _arithmetic(op: str, a: Scalar, b: Scalar) -> Node:
    return Node(op, (b if is_known(a) else a).kind, a, b)


def add(a: Scalar, b: Scalar) -> Scalar:
    if type(a) is not Node:
        if type(b) is not Node:
            return a + b
        a, b = b, a
    return a if is_zero(b) else _arithmetic("add", a, b)


def subtract(a: Scalar, b: Scalar) -> Scalar:
    if is_known(b):
        return add(a, -b)
    return _arithmetic("sub", a, b)


def negate(a: Scalar) -> Scalar:
    if is_known(a):
        return -a
    return a.args[0] if is_result_of("neg", a) else Node("neg", "real", a)


def multiply(a: Scalar, b: Scalar, op: str = "mul") -> Scalar:
    if type(a) is not Node:
        if type(b) is not Node:
            return a * b
        a, b = b, a
    if type(b) is not Node:
        if b == 0:
            return b
        if abs(b) == 1:
            return a if b == 1 else negate(a)
    return _arithmetic(op, a, b)


def divide(a: Scalar, b: Scalar) -> Scalar:
    if is_known(a) and is_known(b):
        with np.errstate(all="ignore"):
            return float(np.divide(a, b))
    # Only a power of two has an exact reciprocal: 49 * (1 / 49) is less than 1.
    if is_known(b) and 1e-30 < abs(b) < 1e30 and math.frexp(abs(b))[0] == 0.5:
        return multiply(a, 1 / b)
    return a if is_zero(a) else Node("div", "real", a, b)


def call(name: str, *args: Scalar) -> Scalar:
    if all(map(is_known, args)):
        with np.errstate(all="ignore"):
            return float(FUNCTIONS[name](*args))
    return Node(name, "real", *args)


def compare(op: str, a: Scalar, b: Scalar) -> Scalar:
    """`op` is one of lt, le, eq and ne."""
    if is_known(a) and is_known(b):
        return bool(getattr(operator, op)(a, b))
    return Node(op, "flag" if (b if is_known(a) else a).kind == "index" else "bool", a, b)


def both(a: Scalar, b: Scalar) -> Scalar:
    if is_known(a):
        a, b = b, a
    return (a if b else False) if is_known(b) else Node("and", a.kind, a, b)


def either(a: Scalar, b: Scalar) -> Scalar:
    if is_known(a):
        a, b = b, a
    return (True if b else a) if is_known(b) else Node("or", a.kind, a, b)


def invert(a: Scalar) -> Scalar:
    return (not a) if is_known(a) else Node("not", a.kind, a)


def is_bool(a: Scalar) -> bool:
    return isinstance(a, bool) if is_known(a) else a.kind == "bool"


def where(condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    if is_known(condition):
        return a if condition else b
    if a is b:
        return a
    if is_known(a) and is_known(b) and a == b and math.copysign(1, a) == math.copysign(1, b):
        return a
    return Node("select", "bool" if is_bool(a) else "real", condition, a, b)


def anywhere(condition: Scalar) -> Scalar:
    """Whether `condition` holds for any of the samples that run in lockstep."""
    return condition if is_known(condition) else Node("any", "flag", condition)


def is_finite(a: Scalar) -> Scalar:
    return abs(a) < math.inf


def finite_or_zero(a: Scalar) -> Scalar:
    return where(is_finite(a), a, 0.0)


def larger(a: Scalar, b: Scalar) -> Scalar:
    """The maximum in one instruction: `a` if either is NaN."""
    return where(a < b, b, a)


def smaller(a: Scalar, b: Scalar) -> Scalar:
    """The minimum in one instruction: `a` if either is NaN."""
    return where(b < a, b, a)


def combined(rule: Callable[[Scalar, Scalar], Scalar], terms: Iterable[Scalar]) -> Scalar:
    """A reduction. Many terms are combined in pairs, and each level of that can become a loop."""
    terms, odd = list(terms), []
    while len(terms) > (2 if odd else _MOST_IN_A_CHAIN):
        odd.append(terms[len(terms) // 2 * 2 :])
        terms = list(map(rule, terms[::2], terms[1::2]))
    return functools.reduce(rule, itertools.chain(terms, *odd))


def total(terms: Iterable[Scalar]) -> Scalar:
    """A sum. A long one is split in four, so that its additions need not wait for each other."""
    terms = [term for term in terms if not is_zero(term)]
    if len(terms) > _MOST_IN_A_CHAIN:
        return combined(add, terms)
    if len(terms) >= 12:
        a, b, c, d = (functools.reduce(add, terms[start::4]) for start in range(4))
        return (a + b) + (c + d)
    return functools.reduce(add, terms, 0.0)


def nodes_of(formulas: Iterable[Scalar]) -> set[Node]:
    """Every node that the formulas depend on."""
    found, pending = set(), list(formulas)
    while pending:
        if type(node := pending.pop()) is Node and node not in found:
            found.add(node)
            pending += node.args
    return found


def operands(node: Node) -> list[Node]:
    return [arg for arg in node.args if type(arg) is Node]


def in_order(roots: Iterable[Any], children: Callable[[Any], Iterable[Any]]) -> list[Any]:
    """All that the roots lead to, each after its children. Roots that are numbers are left out."""
    found: list[Any] = []
    seen, pending = set(), [(None, (r for r in roots if not isinstance(r, int | float)))]
    while pending:
        for child in pending[-1][1]:
            if child not in seen:
                seen.add(child)
                pending.append((child, iter(children(child))))  # pyright: ignore[reportArgumentType]
                break
        else:
            found.append(pending.pop()[0])
    return found[:-1]


def count_operations(formulas: Iterable[Scalar]) -> int:
    return sum(node.op not in ("load", "alias") and not node.steady for node in nodes_of(formulas))


def is_polynomial(formulas: Iterable[Scalar]) -> bool:
    """Whether the formulas only add and multiply, and so are finite where their cells are."""
    return all(node.op in ("load", "alias", *POLYNOMIAL_OPS) for node in nodes_of(formulas))
