"""The package keeps the shape that docs/architecture.md describes."""

import ast
import graphlib
import inspect
import typing
from collections import Counter, defaultdict
from pathlib import Path

import jaxuq as uq

ROOT = Path(uq.__file__).parent
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text())
    for path in ROOT.rglob("*.py")
    if path.parent != ROOT or path.stem not in ("__init__", "__main__")
}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("jaxuq"):
            for name in node.names:
                module = f"{node.module}.{name.name}".removeprefix("jaxuq.")
                yield module if module in TREES else node.module.removeprefix("jaxuq.")


def test_no_import_cycle_between_modules_or_packages():
    modules, packages = {name: set(imports(tree)) for name, tree in TREES.items()}, defaultdict(set)
    for name, imported in modules.items():
        own = name.split(".")[0]
        packages[own] |= {other.split(".")[0] for other in imported} - {own}
    for graph in (modules, packages):
        assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(graph)
    assert "files" not in packages["plot"] and "models" not in packages["engines"]
    ode = ("models.ode", "models.events", "engines.ode", "engines.diffrax", "engines.fused")
    for name in filter(lambda name: name.startswith("ensemble."), modules):
        assert not any(other.startswith(ode) for other in modules[name])


def test_no_class_name_has_two_meanings():
    classes = (node for tree in TREES.values() for node in tree.body)
    names = Counter(node.name for node in classes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and name[0] != "_"] == []


def test_the_types_that_public_functions_return_are_public():
    public = [getattr(uq, name) for name in uq.__all__]
    functions = [value for value in public if inspect.isfunction(value)]
    returned = [inspect.get_annotations(function).get("return") for function in functions]
    returned += [part for kind in returned for part in typing.get_args(kind)]
    ours = [k for k in returned if isinstance(k, type) and k.__module__.startswith("jaxuq")]
    assert len(ours) > 15 and [kind for kind in ours if kind not in public] == []
