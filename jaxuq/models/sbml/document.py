"""Have libSBML parse, validate and flatten a file."""

from pathlib import Path
from typing import Any

import libsbml

from jaxuq.models.sbml.limits import checked_text

_MOST_TO_NAME = 5
# Packages that are flattened away, that only draw or annotate, or that `contents.py` looks into.
_PACKAGES = ("comp", "layout", "render", "groups", "l3v2extendedmath", "fbc")
# Nothing is converted between units, and these checks say nothing about what a model computes.
_UNCHECKED = (
    libsbml.LIBSBML_CAT_UNITS_CONSISTENCY,
    libsbml.LIBSBML_CAT_SBO_CONSISTENCY,
    libsbml.LIBSBML_CAT_MODELING_PRACTICE,
    libsbml.LIBSBML_CAT_OVERDETERMINED_MODEL,
)


def load(path: Path) -> Any:
    """A valid document with no submodels. It owns its model, so keep it while using that."""
    text = checked_text(path)
    # libSBML would add a missing declaration on a line of its own, and then count lines wrongly.
    declaration = "" if text.startswith("<?xml") else '<?xml version="1.0" encoding="UTF-8"?>'
    document = libsbml.readSBMLFromString(declaration + text)
    _require_valid(document, path)
    if document.getLevel() < 2:
        raise unsupported(path, ["SBML Level 1"])
    packages = [document.getPlugin(i).getPackageName() for i in range(document.getNumPlugins())]
    if others := [f"the `{name}` package" for name in packages if name not in _PACKAGES]:
        raise unsupported(path, others)
    if document.getModel() is None:
        raise ValueError(f"{path.name} holds no model.")
    document.setLocationURI(f"file:{path.resolve()}")
    for category in _UNCHECKED:
        document.setConsistencyChecks(category, False)
    document.checkConsistency()
    _require_valid(document, path)
    if "comp" in packages:
        options = libsbml.ConversionProperties()
        options.addOption("flatten comp", True)
        options.addOption("performValidation", False)
        failed = document.convert(options) != libsbml.LIBSBML_OPERATION_SUCCESS
        _require_valid(document, path)
        if failed:
            raise ValueError(f"libSBML cannot flatten the submodels of {path.name}.")
    return document


def unsupported(path: Path, features: list[str]) -> ValueError:
    return ValueError(f"{path.name} uses what is not supported: {_first_few(features, '; ')}.")


def _require_valid(document: Any, path: Path) -> None:
    errors = map(document.getError, range(document.getNumErrors()))
    faults = [
        f"Line {error.getLine()}: {' '.join(error.getMessage().split())}"
        for error in errors
        if error.getSeverity() >= libsbml.LIBSBML_SEV_ERROR
        and error.getErrorId() != libsbml.DanglingUnitReference
    ]
    if faults:
        raise ValueError(f"{path.name} is not valid SBML.\n" + _first_few(faults, "\n"))


def _first_few(items: list[str], separator: str) -> str:
    more = len(items) - _MOST_TO_NAME
    return separator.join(items[:_MOST_TO_NAME] + [f"and {more:,} more"] * (more > 0))
