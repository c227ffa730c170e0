"""Read chemical equations such as "2 B -> B + C"."""

import re
from typing import NamedTuple

_ARROW = re.compile(r"<=>|<->|<-->|⇌|⇄|↔|-->|->|=>|→")
_REVERSIBLE = ("<=>", "<->", "<-->", "⇌", "⇄", "↔")
_NOTHING = ("", "0", "∅")
# A name starts with a letter and may end in a charge. A "+" is a charge only if no term follows.
_TERM = re.compile(
    r"""\s* (?P<count> \d+\.?\d* | \.\d+ )? \s* \*? \s*
        (?P<name> [^\W\d] (?: [\w()\[\]'*:.,\#-] )* (?: \++ (?= \s*$ | \s+\+ ) )? )
        \s* (?: \+ (?!\s*$) | $ )""",
    re.VERBOSE,
)


class Reaction(NamedTuple):
    """A one-way reaction, as species and their coefficients. The rate has the given `orders`."""

    equation: str
    reactants: dict[str, float]
    products: dict[str, float]
    orders: dict[str, float]


def parse(equation: str) -> list[Reaction]:
    """One reaction, or the forward and the reverse one if the arrow points both ways."""
    if not isinstance(equation, str):
        raise TypeError(f"`equations` must be strings, but one is {equation!r}.")
    arrows = _ARROW.findall(equation)
    if len(arrows) != 1:
        raise _unreadable(equation, 'it needs exactly one arrow, "->" or "<=>"')
    left, right = (_side(text.strip(), equation) for text in _ARROW.split(equation))
    if not left and not right:
        raise _unreadable(equation, "it names no species")
    directions = [(left, right), (right, left)] if arrows[0] in _REVERSIBLE else [(left, right)]
    return [one_way(reactants, products) for reactants, products in directions]


def one_way(reactants: dict[str, float], products: dict[str, float]) -> Reaction:
    """A reaction whose orders are its reactants' coefficients."""
    left, right = (
        " + ".join(name if count == 1 else f"{count:g} {name}" for name, count in side.items())
        for side in (reactants, products)
    )
    return Reaction(f"{left or 0} -> {right or 0}", reactants, products, reactants)


def _side(text: str, equation: str) -> dict[str, float]:
    counts: dict[str, float] = {}
    position = len(text) if text in _NOTHING else 0
    while position < len(text):
        term = _TERM.match(text, position)
        if term is None or float(term["count"] or 1) == 0:
            raise _unreadable(equation, f'{text[position:].strip()!r} is not a term like "2 B"')
        counts[term["name"]] = counts.get(term["name"], 0) + float(term["count"] or 1)
        position = term.end()
    return counts


def _unreadable(equation: str, why: str) -> ValueError:
    return ValueError(f"Cannot read {equation!r} in `equations`: {why}.")
