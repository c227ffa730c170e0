"""What a file's symbols mean, as formulas in the time, a vector of states and given values.

Each state is held as its symbol's own quantity, so a concentration stays one. The exception is a
compartment that changes: its species keep their amounts as it does, and so are held as amounts.
"""

import difflib
import math
from collections.abc import Iterable, Sequence

from jaxuq.models.sbml.contents import Contents
from jaxuq.models.sbml.formulas import (
    ONE,
    TIME,
    ZERO,
    Formula,
    Recursion,
    apply,
    combined,
    each,
    node,
    number,
    symbol,
    unwound,
)

# The fused kernel's limit. Past it a stiff solve would factorise dense matrices.
MAX_STATES = 4000


def split(contents: Contents, name: object, argument: str) -> tuple[str, bool]:
    """The symbol that a user's name refers to, and whether "[S]" asks for a concentration."""
    if isinstance(name, str):
        if name in contents.quantities:
            return name, False
        inner = contents.quantities.get(name[1:-1]) if name == f"[{name[1:-1]}]" else None
        if inner is not None and inner.compartment is not None:
            return name[1:-1], True
    known = list(contents.quantities)
    known += [f"[{s}]" for s in known if contents.quantities[s].compartment is not None]
    folded = {choice.casefold(): choice for choice in known}
    # A local parameter is also found by the name that its reaction knows it by.
    local = [choice for choice in known if choice.endswith(f".{name}")]
    nearest = [folded[m] for m in difflib.get_close_matches(str(name).casefold(), folded, 5, 0)]
    raise ValueError(
        f"`{argument}` names {name!r}, which is not in the model. The nearest names are "
        f"{', '.join(list(dict.fromkeys(local + nearest))[:5])}."
    )


class Equations:
    """The ODE in which the symbols `given` start at values from outside, and `dosed` ones may jump.

    Given value i is that of `given[i]`, and the one after those is the start time. `states` maps
    each symbol that is integrated to its position.
    """

    def __init__(
        self, contents: Contents, given: Sequence[tuple[str, bool]], dosed: Iterable[str] = ()
    ) -> None:
        self.contents = contents
        self._given = {name: (i, by_volume) for i, (name, by_volume) in enumerate(given)}
        targets = [name for event in contents.events for name in event.assignments]
        moved = {*contents.flows, *contents.rates, *targets, *dosed}
        self.states = {s: i for i, s in enumerate(s for s in contents.quantities if s in moved)}
        if len(self.states) > MAX_STATES:
            raise ValueError(
                f"The model has {len(self.states):,} states, and the limit is {MAX_STATES:,}."
            )
        self._resolved: dict[tuple[Formula, bool], Formula | None] = {}
        self._changing: dict[Formula, bool] = {}

    def __call__(self, formula: Formula) -> Formula:
        """A formula of the file, with its symbols replaced by what they stand for."""
        return unwound(self._resolve(formula, False))

    def reading(self, name: str, concentration: bool) -> Formula:
        own = self.contents.quantities[name].is_concentration
        if self.holds_amount(name) and not concentration:
            return self(self._held(name))
        return self(self.converted(name, symbol(name), own, concentration))

    def start(self, name: str, concentration: bool) -> Formula:
        """A reading at the start, before any event."""
        if name in self.contents.assigned:
            own = self.contents.quantities[name].is_concentration
            return self(node("at_start", self.converted(name, symbol(name), own, concentration)))
        return self(node("at_start", self._start(name, concentration)))

    def initial_state(self) -> list[Formula]:
        return [self.start(s, self.holds_concentration(s)) for s in self.states]

    def slopes(self) -> list[Formula]:
        return [self(self._slope(name)) for name in self.states]

    def state_names(self) -> tuple[str, ...]:
        return tuple(f"[{s}]" if self.holds_concentration(s) else s for s in self.states)

    def holds_amount(self, name: str) -> bool:
        """Whether the symbol is a concentration that is computed from an amount."""
        contents, quantity = self.contents, self.contents.quantities[name]
        if not quantity.is_concentration or name in contents.rates or name in contents.assigned:
            return False
        return unwound(self._changes(self.size_around(name)))

    def holds_concentration(self, name: str) -> bool:
        return self.contents.quantities[name].is_concentration and not self.holds_amount(name)

    def size_around(self, name: str) -> Formula:
        compartment = self.contents.quantities[name].compartment
        return ONE if compartment is None else symbol(compartment)

    def converted(self, name: str, value: Formula, given: bool, wanted: bool) -> Formula:
        """A species' `value` in another form. Each flag is true for a concentration."""
        if given == wanted or value is ZERO:
            return value
        return value / self.size_around(name) if wanted else value * self.size_around(name)

    def _start(self, name: str, concentration: bool) -> Formula:
        quantity = self.contents.quantities[name]
        if name in self._given:
            place, is_concentration = self._given[name]
            value = node("given", detail=place)
        elif name in self.contents.initial:
            value, is_concentration = self.contents.initial[name], quantity.is_concentration
        elif quantity.value is None or math.isnan(quantity.value):
            return node("missing", detail=name)
        else:
            value, is_concentration = number(quantity.value), quantity.value_is_concentration
        return self.converted(name, value, is_concentration, concentration)

    def _held(self, name: str) -> Formula:
        if name in self.states:
            return node("state", detail=self.states[name])
        return node("at_start", self._start(name, self.holds_concentration(name)))

    def _slope(self, name: str) -> Formula:
        if name in self.contents.rates:
            return self.contents.rates[name]
        flow = combined("add", self.contents.flows.get(name, ()), 0)
        return flow * (ONE / self.size_around(name)) if self.holds_concentration(name) else flow

    def _definition(self, name: str, at_start: bool) -> Formula:
        if name not in self.contents.quantities:
            raise ValueError(f"A formula of the model reads {name!r}, which has no value in SBML.")
        if name in self.contents.assigned:
            return self.contents.assigned[name]
        if at_start:
            return self._start(name, self.contents.quantities[name].is_concentration)
        return self._held(name) / (self.size_around(name) if self.holds_amount(name) else ONE)

    def _rate_of(self, target: Formula) -> Formula:
        name = target.detail
        if target.op != "symbol" or name in self.contents.assigned:
            raise ValueError("`rateOf` is supported only of a symbol that no rule assigns.")
        if not self.holds_amount(name):
            return self._slope(name)
        size = self.size_around(name)
        return (self._slope(name) - target * node("rate_of", size)) / size

    def _resolve(self, formula: Formula, at_start: bool) -> Recursion:
        if formula is TIME and at_start:
            return node("given", detail=len(self._given))
        if not formula.args and formula.op != "symbol":
            return formula
        if (key := (formula, at_start)) in self._resolved:
            if self._resolved[key] is None:
                raise ValueError(f"The model defines {formula.detail or 'a value'} by itself.")
            return self._resolved[key]
        self._resolved[key] = None
        if formula.op == "symbol":
            result = yield self._resolve(self._definition(formula.detail, at_start), at_start)
        elif formula.op == "rate_of":
            result = yield self._resolve(self._rate_of(*formula.args), at_start)
        elif formula.op == "at_start":
            result = yield self._resolve(formula.args[0], True)
        else:
            result = apply(
                formula.op, *(yield each(self._resolve(a, at_start) for a in formula.args))
            )
        self._resolved[key] = result
        return result

    def _changes(self, formula: Formula) -> Recursion:
        """Whether a formula of the file may change in time."""
        if formula not in self._changing:
            # What is met again while it is being judged counts as changing, which is always safe.
            self._changing[formula], parts = True, formula.args
            name = formula.detail if formula.op == "symbol" else None
            if name in self.contents.assigned:
                parts = [self.contents.assigned[name]]
            elif name in self.contents.quantities:
                parts = [self.size_around(name)]
            moves = formula is TIME or name in self.states
            self._changing[formula] = moves or any((yield each(map(self._changes, parts))))
        return self._changing[formula]
