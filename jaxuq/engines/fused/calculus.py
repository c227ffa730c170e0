"""Derivatives of formulas, in either mode. They are as sparse as the formulas themselves.

Each node has *links*: for each operand, the linear map that takes a change in the operand to the
change in the node. A map from one number to one number is its own transpose, so the links serve
both modes. A map is given `recall`, which turns a formula that it needs, such as a partial
derivative, into one that can be read where the derivative is computed.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from jaxuq.engines.fused import scalars as s
from jaxuq.engines.fused.scalars import Node, Scalar, Unsupported

Recall: TypeAlias = Callable[[Scalar], Scalar]
Map: TypeAlias = Callable[[Scalar, Recall], Scalar]
Link: TypeAlias = tuple[Scalar, Map]

MAX_TERMS = 2_000_000


def times(partial: Scalar) -> Map:
    return lambda change, recall: change * recall(partial)


def times_singular(partial: Scalar) -> Map:
    """For a partial derivative that may be infinite, as √y's is at 0. No change gives none."""
    return lambda change, recall: s.where(
        s.compare("eq", change, 0.0), 0.0, change * recall(partial)
    )


def power_links(base: Scalar, exponent: Scalar, value: Scalar, lower: Scalar) -> list[Link]:
    """`lower` is base ** (exponent − 1)."""
    slope = s.where(s.compare("eq", exponent, 0.0), 0.0, exponent * lower)
    logarithm = s.call("log", s.where(s.compare("eq", base, 0.0), 1.0, base))
    is_bounded = s.is_known(exponent) and exponent >= 1
    return [
        (base, (times if is_bounded else times_singular)(slope)),
        (exponent, times_singular(value * logarithm)),
    ]


def _root(a: Scalar) -> Scalar:
    return s.call("sqrt", a)


def _digamma(a: Scalar) -> Scalar:
    """By reflection, recurrence and the asymptotic series."""
    is_reflected = s.compare("lt", a, 0.0)
    near = s.where(is_reflected, 1.0 - a, a)
    far, series = near + 10.0, 0.0
    for coefficient in (-691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12):
        series = (series + coefficient) / (far * far)
    value = s.call("log", far) - 0.5 / far - series - sum(1.0 / (near + k) for k in range(10))
    return s.where(is_reflected, value - math.pi / s.call("tan", math.pi * a), value)


# From the operand and the result to the derivative.
_SLOPES: dict[str, Callable[[Node, Node], Scalar]] = {
    **dict.fromkeys(("floor", "ceil", "trunc", "rint", "from_index"), lambda a, r: 0.0),
    "neg": lambda a, r: -1.0,
    "single": lambda a, r: 1.0,
    "fabs": lambda a, r: s.where(a >= 0, 1.0, -1.0),
    "exp": lambda a, r: r,
    "exp2": lambda a, r: math.log(2) * r,
    "expm1": lambda a, r: r + 1.0,
    "log": lambda a, r: 1.0 / a,
    "log2": lambda a, r: (1 / math.log(2)) / a,
    "log1p": lambda a, r: 1.0 / (a + 1.0),
    "sin": lambda a, r: s.call("cos", a),
    "cos": lambda a, r: -s.call("sin", a),
    "tan": lambda a, r: 1.0 + r * r,
    "asin": lambda a, r: 1.0 / _root(1.0 - a * a),
    "acos": lambda a, r: -1.0 / _root(1.0 - a * a),
    "atan": lambda a, r: 1.0 / (1.0 + a * a),
    "sinh": lambda a, r: s.call("cosh", a),
    "cosh": lambda a, r: s.call("sinh", a),
    "tanh": lambda a, r: (1.0 - r) * (1.0 + r),
    "asinh": lambda a, r: 1.0 / _root(a * a + 1.0),
    "acosh": lambda a, r: 1.0 / _root(a * a - 1.0),
    "atanh": lambda a, r: 1.0 / (1.0 - a * a),
    "sqrt": lambda a, r: 0.5 / r,
    "cbrt": lambda a, r: (1 / 3) / (r * r),
    "lgamma": lambda a, r: _digamma(a),
    "erf": lambda a, r: 2 / math.sqrt(math.pi) * s.call("exp", -(a * a)),
    "erfc": lambda a, r: -2 / math.sqrt(math.pi) * s.call("exp", -(a * a)),
}


def _partials(node: Node) -> Sequence[Scalar] | None:
    op, (a, *others) = node.op, node.args
    if op in _SLOPES:
        return [_SLOPES[op](a, node)]
    b: Scalar = others[0] if others else 0.0
    if op in ("add", "sub"):
        return 1.0, 1.0 if op == "add" else -1.0
    if op in ("mul", "fusible_mul"):
        return b, a
    if op == "div":
        inverse = s.divide(1.0, b)
        return inverse, 0.0 if s.is_zero(a) else -(node * inverse)
    if op == "fmod":
        return 1.0, -s.call("trunc", s.divide(a, b))
    if op == "atan2":
        return b / (a * a + b * b), -a / (a * a + b * b)
    return None


def _refusal(what: str) -> Map:
    def refuse(change: Scalar, recall: Recall) -> Scalar:
        raise Unsupported(f"it cannot differentiate {what}")

    return refuse


def _links(node: Node) -> list[Link]:
    if node.op == "load" or node.kind != "real":
        return []
    if node.op == "alias":
        return node.args[1]()
    if node.op == "select":
        condition, a, b = node.args
        return [
            (a, lambda change, recall: s.where(recall(condition), change, 0.0)),
            (b, lambda change, recall: s.where(recall(condition), 0.0, change)),
        ]
    if node.op == "pow":
        base, exponent = node.args
        return power_links(base, exponent, node, s.call("pow", base, exponent - 1.0))
    if (partials := _partials(node)) is None:
        return [(arg, _refusal(f"`{node.op}`")) for arg in node.args]
    scaled = times_singular if node.op in ("sqrt", "cbrt") else times
    return [(a, scaled(p)) for a, p in zip(node.args, partials, strict=True) if not s.is_zero(p)]


def _as_it_is(formula: Scalar) -> Scalar:
    return formula


class Calculus:
    """Differentiates formulas by their *leaves*: the nodes for which `is_leaf` holds."""

    def __init__(self, is_leaf: Callable[[Node], bool]) -> None:
        self.is_leaf = is_leaf
        self.known: dict[Node, list[Link]] = {}

    def links(self, node: Node) -> list[Link]:
        if (links := self.known.get(node)) is None:
            found = [] if self.is_leaf(node) else _links(node)
            links = self.known[node] = [link for link in found if type(link[0]) is Node]
        return links

    def ordered(self, formulas: Iterable[Scalar]) -> list[Node]:
        """The nodes that a change can reach the formulas through, each after its operands."""
        return s.in_order(formulas, lambda node: [operand for operand, _ in self.links(node)])

    def leaves(self, formulas: Iterable[Scalar]) -> list[Node]:
        return list(filter(self.is_leaf, self.ordered(formulas)))

    def gradients(
        self,
        formulas: Sequence[Scalar],
        seed: Callable[[Node], dict[Any, Scalar]],
        recall: Recall = _as_it_is,
    ) -> list[dict[Any, Scalar]]:
        """Forward mode along several named directions. A missing direction is a zero."""
        found: dict[Any, dict[Any, Scalar]] = {}
        terms = 0
        for node in self.ordered(formulas):
            if self.is_leaf(node):
                row = seed(node)
            elif node.op == "select" and node.kind == "real":
                condition, a, b = node.args
                a, b = found.get(a, {}), found.get(b, {})
                row = {k: s.where(recall(condition), a.get(k, 0.0), b.get(k, 0.0)) for k in a | b}
            else:
                row = {}
                for operand, scale in self.links(node):
                    for k, change in found[operand].items():
                        row[k] = s.add(row.get(k, 0.0), scale(change, recall))
            found[node] = {k: change for k, change in row.items() if not s.is_zero(change)}
            if (terms := terms + len(row)) > MAX_TERMS:
                raise Unsupported("it is too large: its Jacobian has too many terms")
        return [found.get(formula, {}) for formula in formulas]

    def forward(
        self, formulas: Sequence[Scalar], seed: Callable[[Node], Scalar], recall: Recall = _as_it_is
    ) -> list[Scalar]:
        """The change in each formula, given that of each leaf."""
        rows = self.gradients(
            formulas, lambda leaf: {} if s.is_zero(change := seed(leaf)) else {0: change}, recall
        )
        return [row.get(0, 0.0) for row in rows]

    def backward(
        self,
        formulas: Sequence[Scalar],
        pulls: Sequence[Scalar],
        varies: Callable[[Node], bool],
        recall: Recall = _as_it_is,
    ) -> dict[Node, Scalar]:
        """Reverse mode: the derivative of Σ pull · formula by each leaf that `varies`."""
        terms: dict[Node, list[Scalar]] = {}
        for node in self.ordered(formulas):
            if varies(node) if self.is_leaf(node) else any(a in terms for a, _ in self.links(node)):
                terms[node] = []
        for formula, pull in zip(formulas, pulls, strict=True):
            terms.get(formula, []).append(pull)
        results = {}
        for node in reversed(terms):
            if s.is_zero(pull := s.total(terms[node])):
                continue
            if self.is_leaf(node):
                results[node] = pull
            for operand, scale in self.links(node):
                if operand in terms:
                    terms[operand].append(scale(pull, recall))
        return results


def jacobian(formulas: Sequence[Scalar], variables: Sequence[Node]) -> list[dict[int, Scalar]]:
    """For each formula, its derivatives that are not zero, by the number of the variable."""
    seeds = {variable.args: {number: 1.0} for number, variable in enumerate(variables)}
    calculus = Calculus(lambda node: node.steady or node.op == "load")
    return calculus.gradients(
        formulas, lambda leaf: seeds.get(leaf.args, {}) if leaf.op == "load" else {}
    )


def linear_links(formula: Scalar, changes: dict[Node, Node], operands: set[Node]) -> list[Link]:
    """The links of a custom rule, whose `formula` is linear in the `changes` of its `operands`."""
    linear: dict[Node, None] = {}
    for node in s.in_order([formula], lambda node: [] if node in operands else s.operands(node)):
        if node in changes or any(arg in linear for arg in node.args):
            linear[node] = None
    # A rule may apply itself to the changes, as that of a linear solve does. Its operations then
    # stand for it, which is right for first derivatives only.
    nested = [node for node in linear if node.op == "alias"]
    calculus = Calculus(lambda node: node in changes or node not in linear)
    calculus.known |= {node: [(node.args[0], times(1.0))] for node in nested}

    def once(partial: Scalar) -> Scalar:
        if s.is_known(partial) or partial.kind != "real":
            return partial
        return s.alias(partial, lambda: [(partial, _refusal("a linear solve twice"))])

    def link(leaf: Node) -> Link:
        def scale(change: Scalar, recall: Recall) -> Scalar:
            guarded = (lambda partial: recall(once(partial))) if nested else recall
            return calculus.forward([formula], lambda n: change if n is leaf else 0.0, guarded)[0]

        return changes[leaf], scale

    return [link(leaf) for leaf in linear if leaf in changes]
