"""Turn libSBML's syntax trees into formulas. Operators are looked up, and no text is evaluated."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import libsbml

from jaxuq.models.sbml.formulas import (
    ONE,
    TIME,
    Formula,
    Recursion,
    apply,
    combined,
    each,
    node,
    number,
    real,
    require_few,
    symbol,
    truth,
    unwound,
)

# The value that SBML Level 3 fixes.
_AVOGADRO = 6.02214179e23


def _chain(op: str, *args: Formula, swap: bool = False) -> Formula:
    """a < b < c holds if each neighbouring pair does."""
    pairs = itertools.pairwise(args[::-1] if swap else args)
    return combined("logical_and", (apply(op, *pair) for pair in pairs), 1)


def _piecewise(*args: Formula) -> Formula:
    """Value, condition, value, condition, and so on. With no last value, the rest is undefined."""
    result = args[-1] if len(args) % 2 else number(math.nan)
    for value, condition in reversed(list(zip(args[::2], args[1::2], strict=False))):
        result = apply("where", condition, value, result)
    return result


def _root(degree: Formula, a: Formula) -> Formula:
    if degree is number(2):
        return apply("sqrt", a)
    if degree.is_number and degree.detail % 2 == 1:
        size = apply("abs", a) ** (ONE / degree)
        return apply("where", apply("less", a, 0), -size, size)
    return a ** (ONE / degree)


def _quotient(a: Formula, b: Formula) -> Formula:
    return apply("rint", (a - apply("fmod", a, b)) / b)


def _factorial(n: Formula) -> Formula:
    return apply("rint", apply("exp", apply("gammaln", apply("floor", n) + 1)))


def _many(op: str, empty: float, cast: Callable[[Formula], Formula]) -> Callable[..., Formula]:
    return lambda *args: combined(op, map(cast, args), empty)


_RECIPROCALS = {"sec": "cos", "csc": "sin", "cot": "tan"}
_RECIPROCALS |= {f"{name}h": f"{other}h" for name, other in _RECIPROCALS.items()}
_PLAIN = [
    "abs",
    "exp",
    "floor",
    *_RECIPROCALS.values(),
    *(f"arc{f}" for f in _RECIPROCALS.values()),
]

# By the names of libSBML's node types.
_BY_NAME: dict[str, Callable[..., Formula]] = {
    "PLUS": _many("add", 0, real),
    "TIMES": lambda *args: functools.reduce(Formula.__mul__, args, ONE),
    "MINUS": lambda a, b=None: -a if b is None else a - b,
    "DIVIDE": Formula.__truediv__,
    "POWER": Formula.__pow__,
    "NAME_TIME": lambda: TIME,
    "NAME_AVOGADRO": partial(number, _AVOGADRO),
    "CONSTANT_E": partial(number, math.e),
    "CONSTANT_PI": partial(number, math.pi),
    "CONSTANT_TRUE": partial(number, 1),
    "CONSTANT_FALSE": partial(number, 0),
    **{f"FUNCTION_{name}": partial(apply, name) for name in _PLAIN},
    **{f"FUNCTION_{k}": lambda a, f=f: ONE / apply(f, a) for k, f in _RECIPROCALS.items()},
    **{
        f"FUNCTION_ARC{k}": lambda a, f=f: apply(f"arc{f}", ONE / a)
        for k, f in _RECIPROCALS.items()
    },
    "FUNCTION_CEILING": partial(apply, "ceil"),
    "FUNCTION_FACTORIAL": _factorial,
    "FUNCTION_LN": partial(apply, "log"),
    "FUNCTION_LOG": lambda base, a: apply("log", a) / apply("log", base),
    "FUNCTION_MAX": _many("maximum", math.nan, real),
    "FUNCTION_MIN": _many("minimum", math.nan, real),
    "FUNCTION_PIECEWISE": _piecewise,
    "FUNCTION_POWER": Formula.__pow__,
    "FUNCTION_QUOTIENT": _quotient,
    "FUNCTION_RATE_OF": partial(node, "rate_of"),
    "FUNCTION_REM": partial(apply, "fmod"),
    "FUNCTION_ROOT": _root,
    "LOGICAL_AND": _many("logical_and", 1, truth),
    "LOGICAL_OR": _many("logical_or", 0, truth),
    "LOGICAL_XOR": _many("logical_xor", 0, truth),
    "LOGICAL_NOT": partial(apply, "logical_not"),
    "LOGICAL_IMPLIES": lambda a, b: apply("logical_or", apply("logical_not", a), b),
    "RELATIONAL_EQ": partial(_chain, "equal"),
    "RELATIONAL_NEQ": partial(_chain, "not_equal"),
    "RELATIONAL_LT": partial(_chain, "less"),
    "RELATIONAL_LEQ": partial(_chain, "less_equal"),
    "RELATIONAL_GT": partial(_chain, "less", swap=True),
    "RELATIONAL_GEQ": partial(_chain, "less_equal", swap=True),
}
_OPERATORS = {getattr(libsbml, f"AST_{name.upper()}"): rule for name, rule in _BY_NAME.items()}


class MathReader:
    """Reads the formulas of one model, and writes out the calls of its `functions`.

    What it cannot read becomes a "missing" leaf, and its name joins `unread`.
    """

    def __init__(self, functions: Mapping[str, Any]) -> None:
        self._functions, self._operations = functions, 0
        self._calls: dict[tuple[Any, ...], Formula] = {}
        self.unread: list[str] = []

    def __call__(self, tree: Any, local: Mapping[str, Formula] | None = None) -> Formula:
        """The value of a tree. `local` names hide those of the model."""
        return real(unwound(self._read(tree, local or {})))

    def _read(self, tree: Any, local: Mapping[str, Formula]) -> Recursion:
        self._operations += 1
        require_few(self._operations, "with its functions written out, its formulas have")
        kind = tree.getType()
        if kind == libsbml.AST_NAME:
            return local.get(name := tree.getName()) or symbol(name)
        if kind == libsbml.AST_REAL_E and math.isfinite(tree.getMantissa()):
            # libSBML multiplies by a power of ten, which is not the nearest float.
            digits, _, exponent = f"{tree.getMantissa()!r}".partition("e")
            return number(f"{digits}e{int(exponent or 0) + tree.getExponent()}")
        if tree.isNumber():
            return number(tree.getValue())
        args = yield each(self._read(child, local) for child in _operands(tree, kind))
        if kind in _OPERATORS:
            return _OPERATORS[kind](*args)
        if kind == libsbml.AST_FUNCTION and tree.getName() in self._functions:
            return (yield self._call(tree.getName(), args))
        name = "delay" if kind == libsbml.AST_FUNCTION_DELAY else tree.getName()
        self.unread.append(f"the function `{name}`")
        return node("missing", detail=name)

    def _call(self, name: str, args: list[Formula]) -> Recursion:
        if (key := (name, *args)) not in self._calls:
            function = self._functions[name]
            names = [function.getArgument(i).getName() for i in range(function.getNumArguments())]
            self._calls[key] = yield self._read(
                function.getBody(), dict(zip(names, args, strict=True))
            )
        return self._calls[key]


def _operands(tree: Any, kind: int) -> list[Any]:
    """libSBML holds a + b + c as (a + b) + c, which is undone here."""
    later = []
    while kind == libsbml.AST_PLUS and tree.getNumChildren() == 2:
        if tree.getChild(0).getType() != kind:
            break
        later.append(tree.getChild(1))
        tree = tree.getChild(0)
    return [*map(tree.getChild, range(tree.getNumChildren())), *reversed(later)]
