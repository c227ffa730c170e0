"""What a file says, as formulas in its own symbols, with nothing of libSBML left."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from jaxuq.models.sbml.formulas import Formula

Kind = Literal["parameter", "compartment", "species", "stoichiometry", "reaction"]


class Quantity(NamedTuple):
    """A named value. `value` is the file's number for it, if it gives one.

    A species may have a `compartment` with a size. Then its symbol may stand for a concentration,
    and so, separately, may its `value`.
    """

    kind: Kind
    value: float | None = None
    compartment: str | None = None
    is_concentration: bool = False
    value_is_concentration: bool = False


class Trigger(NamedTuple):
    """An event. `from_trigger_time` and `persistent` matter only when events coincide."""

    name: str
    condition: Formula
    assignments: dict[str, Formula]
    at_start: bool
    from_trigger_time: bool
    persistent: bool


@dataclass
class Contents:
    """`assigned` holds assignment rules and reactions' rates, and `rates` holds rate rules.

    `flows` are the terms by which reactions change the amount of each species.
    """

    name: str
    time_unit: str | None
    quantities: dict[str, Quantity] = field(default_factory=dict)
    initial: dict[str, Formula] = field(default_factory=dict)
    assigned: dict[str, Formula] = field(default_factory=dict)
    rates: dict[str, Formula] = field(default_factory=dict)
    flows: dict[str, list[Formula]] = field(default_factory=lambda: defaultdict(list))
    events: list[Trigger] = field(default_factory=list)

    def names(self, kind: Kind) -> list[str]:
        return [name for name, quantity in self.quantities.items() if quantity.kind == kind]
