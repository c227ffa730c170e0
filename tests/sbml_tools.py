"""Write small SBML files from short descriptions."""

import libsbml

import jaxuq as uq

COMP = 'xmlns:comp="http://www.sbml.org/sbml/level3/version1/comp/version1" comp:required="true"'
_LISTS = "FunctionDefinitions Compartments Species Parameters InitialAssignments Rules"
_LISTS += " Constraints Reactions Events"


def math(formula):
    if formula.startswith("<"):
        return f'<math xmlns="http://www.w3.org/1998/Math/MathML">{formula}</math>'
    return libsbml.writeMathMLToString(libsbml.parseL3Formula(formula)).partition("?>")[2]


def function(name, formula):
    return (
        "FunctionDefinitions",
        f'<functionDefinition id="{name}">{math(formula)}</functionDefinition>',
    )


def compartment(name, size, constant="false"):
    size = "" if size is None else f'size="{size}"'
    return "Compartments", f'<compartment id="{name}" {size} constant="{constant}"/>'


def species(name, concentration, inside="cell", boundary="false", more=""):
    return "Species", (
        f'<species id="{name}" compartment="{inside}" initialConcentration="{concentration}" '
        f'hasOnlySubstanceUnits="false" boundaryCondition="{boundary}" constant="false" {more}/>'
    )


def parameter(name, value=None):
    value = "" if value is None else f'value="{value}"'
    return "Parameters", f'<parameter id="{name}" {value} constant="false"/>'


def initial(name, formula):
    element = f'<initialAssignment symbol="{name}">{math(formula)}</initialAssignment>'
    return "InitialAssignments", element


def rule(name, formula, kind="assignment"):
    variable = f'variable="{name}"' if name else ""
    return "Rules", f"<{kind}Rule {variable}>{math(formula)}</{kind}Rule>"


def reaction(name, reactant, product, rate, more="", **local):
    def side(kind, name):
        reference = f'<speciesReference species="{name}" stoichiometry="1" constant="true"/>'
        return f"<listOf{kind}>{reference}</listOf{kind}>" if name else ""

    own = "".join(f'<localParameter id="{k}" value="{v}"/>' for k, v in local.items())
    own = own and f"<listOfLocalParameters>{own}</listOfLocalParameters>"
    law = f"<kineticLaw>{math(rate)}{own}</kineticLaw>" if rate else ""
    sides = side("Reactants", reactant) + side("Products", product)
    return "Reactions", f'<reaction id="{name}" reversible="false" {more}>{sides}{law}</reaction>'


def event(name, trigger, more="", *, early=True, persistent=True, initially=True, **assignments):
    early, persistent, initially = (str(flag).lower() for flag in (early, persistent, initially))
    items = "".join(
        f'<eventAssignment variable="{k}">{math(v)}</eventAssignment>'
        for k, v in assignments.items()
    )
    return "Events", (
        f'<event id="{name}" useValuesFromTriggerTime="{early}">'
        f'<trigger initialValue="{initially}" persistent="{persistent}">{math(trigger)}</trigger>'
        f"{more}<listOfEventAssignments>{items}</listOfEventAssignments></event>"
    )


def document(*elements, version=2, packages="", inside="", after=""):
    lists = {kind: "\n".join(text for k, text in elements if k == kind) for kind in _LISTS.split()}
    body = "\n".join(f"<listOf{k}>\n{text}\n</listOf{k}>" for k, text in lists.items() if text)
    return (
        '<?xml version="1.0" encoding="UTF-8"?>\n'
        f'<sbml xmlns="http://www.sbml.org/sbml/level3/version{version}/core" level="3" '
        f'version="{version}" {packages}>\n<model id="m">\n{body}{inside}</model>{after}</sbml>\n'
    )


def submodels(*references):
    items = (
        f'<comp:submodel comp:id="s{i}" comp:modelRef="{r}"/>' for i, r in enumerate(references)
    )
    return f"<comp:listOfSubmodels>{''.join(items)}</comp:listOfSubmodels>"


def external(source):
    return (
        '<comp:listOfExternalModelDefinitions><comp:externalModelDefinition comp:id="outer" '
        f'comp:source="{source}" comp:modelRef="m"/></comp:listOfExternalModelDefinitions>'
    )


def read(folder, *elements, **options):
    (path := folder / "model.xml").write_text(document(*elements, **options))
    return uq.read_sbml(path)
