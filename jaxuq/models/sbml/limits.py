"""Measure a file before libSBML reads it, since that recurses and copies without limit."""

import contextlib
import graphlib
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

MAX_BYTES = 20_000_000
MAX_ELEMENTS = 500_000
# Each operand of an operator counts as a level, since libSBML nests a sum term by term.
MAX_DEPTH = 2000
MAX_SUBMODEL_DEPTH = 20
# libSBML's search for cycles takes time as the cube of a chain's length, or a higher power.
MAX_CHAINED_FUNCTIONS, MAX_CHAINED_ASSIGNMENTS = 30, 300

_COMP = "{http://www.sbml.org/sbml/level3/version1/comp/version1}"


def checked_text(path: Path) -> str:
    """The text of a file that is within the limits, as are the files that it includes."""
    text = _text(path)
    # libSBML stops at the same fault, and reports it.
    with contextlib.suppress(ElementTree.ParseError):
        files = _Files({path: _tree(path, text)})
        files.require_small(path)
    return text


def _text(path: Path) -> str:
    if not path.is_file():
        raise FileNotFoundError(f"There is no SBML file at {str(path)!r}.")
    if (size := path.stat().st_size) > MAX_BYTES:
        raise ValueError(f"{path.name} has {size:,} bytes, and the limit is {MAX_BYTES:,}.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path.name} is not SBML, which is text in UTF-8 (unpack an archive first): {error}."
        ) from None
    if "<!ENTITY" in text:
        raise ValueError(f"{path.name} defines an XML entity, which is not supported.")
    return text


def _tree(path: Path, text: str) -> Element:
    parser: Any = ElementTree.XMLPullParser(["start", "end"])
    parser.feed(text)
    # For each open element: how deep its children go, and how many it has had.
    open_elements, element = [[0, 0]], None
    for event, element in parser.read_events():
        if event == "start":
            open_elements.append([0, 0])
        else:
            below, children = open_elements.pop()
            depth = below + (children if element.tag.endswith("apply") else 1)
            open_elements[-1] = [max(open_elements[-1][0], depth), open_elements[-1][1] + 1]
        if len(open_elements) + open_elements[-1][0] > MAX_DEPTH:
            raise ValueError(f"{path.name} nests elements or operands over {MAX_DEPTH:,} deep.")
    parser.close()
    assert element is not None
    return element


class _Files:
    """Counts the elements that each model has once its submodels are copied in."""

    def __init__(self, trees: dict[Path, Element]) -> None:
        self._trees = trees
        self._models: dict[Path, dict[str | None, Element]] = {}
        self._sizes: dict[Element, int] = {}

    def require_small(self, path: Path) -> None:
        total = sum(self._size(path, model, 0) for model in set(self._models_of(path).values()))
        if total > MAX_ELEMENTS:
            raise ValueError(
                f"{path.name} has {total:,} elements, with those of its submodels, and the limit "
                f"is {MAX_ELEMENTS:,}."
            )

    def _models_of(self, path: Path) -> dict[str | None, Element]:
        """By name. The main one is also under None."""
        if path not in self._models:
            if path not in self._trees:
                try:
                    self._trees[path] = _tree(path, _text(path))
                except ElementTree.ParseError as error:
                    raise ValueError(f"{path.name} is not valid XML: {error}.") from None
            root = self._trees[path]
            main = root.findall("{*}model")
            kinds = "modelDefinition", "externalModelDefinition"
            models = main + [model for kind in kinds for model in root.iter(_COMP + kind)]
            self._models[path] = {None: main[0]} if main else {}
            self._models[path] |= {_attribute(model, "id"): model for model in models}
        return self._models[path]

    def _size(self, path: Path, model: Element | None, depth: int) -> int:
        if model is None:
            return 0
        if depth > MAX_SUBMODEL_DEPTH:
            raise ValueError(
                f"In {path.name}, a model includes itself, or submodels nest over "
                f"{MAX_SUBMODEL_DEPTH} deep."
            )
        if model not in self._sizes:
            _require_short_chains(path, model)
            references = list(model.iter(_COMP + "submodel"))
            if (source := _attribute(model, "source")) is not None:
                path, references = _included(path, source), [model]
            models = self._models_of(path)
            parts = [models.get(_attribute(part, "modelRef")) for part in references]
            own = sum(1 for _ in model.iter())
            self._sizes[model] = own + sum(self._size(path, part, depth + 1) for part in parts)
        return self._sizes[model]


def _require_short_chains(path: Path, model: Element) -> None:
    assignments = {"assignmentRule": "variable", "initialAssignment": "symbol"}
    for what, keys, limit in (
        ("functions", {"functionDefinition": "id"}, MAX_CHAINED_FUNCTIONS),
        ("assignments", assignments, MAX_CHAINED_ASSIGNMENTS),
    ):
        reads = {
            element.get(key): {(name.text or "").strip() for name in element.iterfind(".//{*}ci")}
            for tag, key in keys.items()
            for element in model.iterfind(f"*/{{*}}{tag}")
        }
        order = graphlib.TopologicalSorter({k: names & reads.keys() for k, names in reads.items()})
        with contextlib.suppress(graphlib.CycleError):
            order.prepare()
        # Whatever a cycle holds up counts as one long chain.
        length = len(reads)
        while ready := order.get_ready():
            order.done(*ready)
            length -= len(ready) - 1
        if length > limit:
            raise ValueError(
                f"{path.name} has a chain or a cycle of over {limit} {what}, each using the next."
            )


def _attribute(element: Element, name: str) -> str | None:
    return element.get(_COMP + name, element.get(name))


def _included(path: Path, source: str) -> Path:
    if not (included := path.parent / source.removeprefix("file:")).is_file():
        raise FileNotFoundError(
            f"{path.name} includes a model from {source!r}, which must be the path of a file, "
            "from its own folder."
        )
    return included.resolve()
