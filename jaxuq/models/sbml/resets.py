"""A file's events as resets of the state, which run one after another when they coincide."""

from collections import Counter
from typing import NamedTuple

from jaxuq.models.sbml.contents import Trigger
from jaxuq.models.sbml.equations import Equations
from jaxuq.models.sbml.formulas import (
    TIME,
    ZERO,
    Formula,
    apply,
    in_order,
    node,
    substituted,
    truth,
)

_STEPWISE = ("less", "less_equal", "floor", "ceil", "rint")


class Reset(NamedTuple):
    """When `condition` turns true, the state at each position of `changes` takes that value."""

    condition: Formula
    changes: dict[int, Formula]
    at_start: bool


def resets(equations: Equations) -> tuple[list[Reset], int]:
    """The resets in order, and how many states they need after the model's own.

    In SBML, events that coincide may each compute their values before any of them is applied. So
    an event that reads what another writes first stores its values in extra states.
    """
    events = [event for event in equations.contents.events if event.assignments]
    written = [set(_changes(equations, _values(equations, event))) for event in events]
    writers = Counter(position for positions in written for position in positions)
    moving = [_state(i) for i, slope in enumerate(equations.slopes()) if slope is not ZERO]
    stores, applied, size = [], [], len(equations.states)
    for event, own in zip(events, written, strict=True):

        def is_disturbed(*formulas: Formula, own: set[int] = own) -> bool:
            read = (part.detail for part in in_order(formulas) if part.op == "state")
            return any(writers[position] > (position in own) for position in read)

        condition, values = _locatable(equations, event, moving), _values(equations, event)
        if event.from_trigger_time and is_disturbed(*values.values()):
            stores.append(Reset(condition, dict(enumerate(values.values(), size)), event.at_start))
            values = {name: _state(position) for position, name in enumerate(values, size)}
            size += len(values)
        changes = _changes(equations, values)
        if not event.persistent and is_disturbed(condition):
            changes = {i: apply("where", condition, new, _state(i)) for i, new in changes.items()}
        applied.append(Reset(condition, changes, event.at_start))
    return stores + applied, size - len(equations.states)


def _locatable(equations: Equations, event: Trigger, moving: list[Formula]) -> Formula:
    """The trigger. An equality that holds only for an instant would be stepped over."""
    condition = truth(equations(event.condition))
    if condition.op == "equal" and TIME in condition.args:
        moment = condition.args[condition.args[0] is TIME]
        if not moment.reads:
            is_ahead = apply("less_equal", equations(node("at_start", TIME)), moment)
            return apply("logical_and", is_ahead, apply("less_equal", moment, TIME))
    flowing = {TIME, *moving}
    for part in in_order([condition]):
        if flowing.isdisjoint(part.args) or part.op in _STEPWISE:
            continue
        if part.op in ("equal", "not_equal"):
            raise ValueError(
                f"The trigger of {event.name} tests whether a value that changes continuously "
                "equals another, which is not supported. Write it as an inequality."
            )
        flowing.add(part)
    return condition


def _state(position: int) -> Formula:
    return node("state", detail=position)


def _values(equations: Equations, event: Trigger) -> dict[str, Formula]:
    return {name: equations(value) for name, value in event.assignments.items()}


def _changes(equations: Equations, values: dict[str, Formula]) -> dict[int, Formula]:
    """A compartment that is resized keeps the amounts in it, those just assigned included."""
    changes = {}
    for name, value in values.items():
        size = equations(equations.size_around(name))
        changes[equations.states[name]] = value * size if equations.holds_amount(name) else value
    after = {_state(position): value for position, value in changes.items()}
    for name in filter(equations.holds_concentration, equations.contents.rates):
        size, position = equations(equations.size_around(name)), equations.states[name]
        if (resized := substituted(size, after)) is not size:
            changes[position] = changes.get(position, _state(position)) * size / resized
    return changes
