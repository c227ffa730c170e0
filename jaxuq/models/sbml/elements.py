"""Read each element of a flat, valid model, or refuse it by name."""

import math
from pathlib import Path
from typing import Any

import libsbml

from jaxuq.models.sbml.contents import Contents, Quantity, Trigger
from jaxuq.models.sbml.document import load, unsupported
from jaxuq.models.sbml.formulas import ONE, ZERO, Formula, number, symbol
from jaxuq.models.sbml.mathml import MathReader

_SECONDS = {1e-3: "ms", 1.0: "s", 60.0: "min", 3600.0: "h", 86400.0: "d"}


def read_contents(path: Path) -> Contents:
    document = load(path)
    reader = _Reader(document.getModel(), path.stem)
    if reader.refused:
        raise unsupported(path, list(dict.fromkeys(reader.refused)))
    return reader.contents


class _Reader:
    """An element whose formula is absent has no effect, as Level 3 Version 2 says."""

    def __init__(self, model: Any, name: str) -> None:
        self.model, self.refused = model, list[str]()
        self.contents = contents = Contents(model.getId() or name, _time_unit(model))
        functions = model.getListOfFunctionDefinitions()
        self.math = MathReader({f.getId(): f for f in functions if f.getBody() is not None})
        self._flux_balance()
        for compartment in model.getListOfCompartments():
            size = compartment.getSize() if compartment.isSetSize() else None
            contents.quantities[compartment.getId()] = Quantity("compartment", size)
        for species in model.getListOfSpecies():
            contents.quantities[species.getId()] = self._species(species)
        for parameter in model.getListOfParameters():
            contents.quantities[parameter.getId()] = _parameter(parameter)
        for assignment in filter(_has_math, model.getListOfInitialAssignments()):
            contents.initial[assignment.getSymbol()] = self._formula(assignment)
        for rule in filter(_has_math, model.getListOfRules()):
            if rule.isAlgebraic():
                self._refuse("an algebraic rule", rule)
            else:
                rules = contents.rates if rule.isRate() else contents.assigned
                rules[rule.getVariable()] = self._formula(rule)
        for constraint in filter(_has_math, model.getListOfConstraints()):
            self._refuse("a constraint", constraint)
        for reaction in model.getListOfReactions():
            self._reaction(reaction)
        for event in model.getListOfEvents():
            self._event(event)

    def _refuse(self, feature: str, element: Any) -> None:
        name = f" in {element.getId()!r}" if element.getId() else ""
        self.refused.append(f"{feature}{name} (line {element.getLine()})")

    def _formula(self, element: Any, local: dict[str, Formula] | None = None) -> Formula:
        formula = self.math(element.getMath(), local)
        while self.math.unread:
            self._refuse(self.math.unread.pop(), element)
        return formula

    def _flux_balance(self) -> None:
        """Kinetic models also use `fbc`, only to give each species a formula and a charge."""
        if (package := self.model.getPlugin("fbc")) is not None:
            reactions = [r.getPlugin("fbc") for r in self.model.getListOfReactions()]
            bounded = (r.isSetLowerFluxBound() or r.isSetUpperFluxBound() for r in reactions if r)
            if package.getNumObjectives() or package.getNumFluxBounds() or any(bounded):
                self.refused.append("flux balance, from the `fbc` package")

    def _species(self, species: Any) -> Quantity:
        if species.isSetSpatialSizeUnits():
            self._refuse("`spatialSizeUnits`", species)
        compartment = self.model.getCompartment(species.getCompartment())
        is_point = compartment.getSpatialDimensionsAsDouble() == 0
        value = species.getInitialAmount() if species.isSetInitialAmount() else None
        if by_concentration := species.isSetInitialConcentration():
            value = species.getInitialConcentration()
        if is_point and not compartment.isSetSize():
            return Quantity("species", value)
        is_concentration = not (species.getHasOnlySubstanceUnits() or is_point)
        return Quantity("species", value, compartment.getId(), is_concentration, by_concentration)

    def _reaction(self, reaction: Any) -> None:
        contents, name, law = self.contents, reaction.getId(), reaction.getKineticLaw()
        if reaction.isSetFast() and reaction.getFast():
            self._refuse("a fast reaction", reaction)
        contents.quantities[name], contents.assigned[name] = Quantity("reaction"), ZERO
        if law is None:
            self._refuse("a reaction with no kinetic law", reaction)
        elif law.isSetTimeUnits() or law.isSetSubstanceUnits():
            self._refuse("a kinetic law with units of its own", reaction)
        elif _has_math(law):
            local = {}
            for parameter in map(law.getParameter, range(law.getNumParameters())):
                full_name = f"{name}.{parameter.getId()}"
                contents.quantities[full_name] = _parameter(parameter)
                local[parameter.getId()] = symbol(full_name)
            contents.assigned[name] = self._formula(law, local)
        for sign, side in ((-1, reaction.getListOfReactants()), (1, reaction.getListOfProducts())):
            for reference in side:
                count = self._stoichiometry(reference) * sign
                species = self.model.getSpecies(reference.getSpecies())
                if not (species.getBoundaryCondition() or species.getConstant()):
                    factor = species.getConversionFactor() or self.model.getConversionFactor()
                    count *= symbol(factor) if factor else ONE
                    contents.flows[species.getId()].append(count * symbol(name))

    def _stoichiometry(self, reference: Any) -> Formula:
        value = reference.getStoichiometry() / reference.getDenominator()
        value = 1.0 if math.isnan(value) else value
        has_math = _has_math(reference.getStoichiometryMath())
        count = self._formula(reference.getStoichiometryMath()) if has_math else number(value)
        if not (name := reference.getId()):
            return count
        self.contents.quantities[name] = Quantity("stoichiometry", value)
        if has_math:
            self.contents.assigned[name] = count
        return symbol(name)

    def _event(self, event: Any) -> None:
        if not _has_math(trigger := event.getTrigger()):
            return
        if _has_math(event.getDelay()):
            self._refuse("an event with a delay", event)
        if _has_math(event.getPriority()):
            self._refuse("an event with a priority", event)
        assignments = filter(_has_math, event.getListOfEventAssignments())
        self.contents.events.append(
            Trigger(
                f"event {event.getId()!r} (line {event.getLine()})",
                self._formula(trigger),
                {assignment.getVariable(): self._formula(assignment) for assignment in assignments},
                at_start=not trigger.getInitialValue(),
                from_trigger_time=event.getUseValuesFromTriggerTime(),
                persistent=trigger.getPersistent(),
            )
        )


def _has_math(element: Any) -> bool:
    return element is not None and element.isSetMath()


def _parameter(parameter: Any) -> Quantity:
    return Quantity("parameter", parameter.getValue() if parameter.isSetValue() else None)


def _time_unit(model: Any) -> str | None:
    """The unit of time, if the file states one."""
    name = model.getTimeUnits() if model.getLevel() > 2 else "time"
    if (definition := model.getUnitDefinition(name)) is None:
        return "s" if name == "second" else None
    units = list(definition.getListOfUnits())
    if len(units) != 1 or units[0].getKind() != libsbml.UNIT_KIND_SECOND:
        return None
    seconds = float(f"1e{units[0].getScale()}") * units[0].getMultiplier()
    return _SECONDS.get(seconds, f"{seconds:g} s")
