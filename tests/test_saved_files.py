"""Files of every format version must open whole.

To write the current version's files, which must not exist yet, run this with JAXUQ_WRITE_SAVED=1.
"""

import dataclasses
import json
import os

import numpy as np
import pytest
import saved_cases as cases

import jaxuq as uq
from jaxuq.files.classes import CLASSES, FORMAT_VERSION, fields_of


def layout():
    """Each stored class's fields, and what the stored status codes mean."""
    found = {"status codes": {status.name: status.value for status in uq.Status}}
    for name, kind in CLASSES.items():
        fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        static = {field.name for field in fields if field.metadata.get("static")}
        found[name] = sorted(
            field + " (static)" * (attribute in static)
            for field, attribute in fields_of(kind).items()
        )
    return found


def write_current_version():
    results = cases.build()
    facts = {name: cases.facts(result) for name, result in results.items()}
    cases.CURRENT.mkdir(parents=True)
    for name, result in results.items():
        uq.save(cases.CURRENT / f"{name}.npz", result)
    for name, content in (("facts", facts), ("layout", layout())):
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
        (cases.CURRENT / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if os.environ.get("JAXUQ_WRITE_SAVED") and not cases.CURRENT.exists():
    write_current_version()


def recorded(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def test_a_change_of_stored_fields_needs_a_new_version():
    assert layout() == recorded(cases.CURRENT, "layout"), (
        "A stored class has changed. Raise FORMAT_VERSION and read the old layout in `decode`: "
        "see docs/files.md."
    )


def test_every_version_has_its_files():
    for version in range(1, FORMAT_VERSION + 1):
        folder = cases.SAVED / f"v{version}"
        assert {path.stem for path in folder.glob("*.npz")} == set(recorded(folder, "facts"))
        text = b"".join(np.load(path)["jaxuq_description"].item() for path in folder.glob("*.npz"))
        unused = {name for name in recorded(folder, "layout") if f'"{name}"'.encode() not in text}
        assert unused <= {"status codes", "UnsavedModel"}


def test_every_public_class_is_stored_or_holds_code():
    kinds = (uq.Prior, uq.Loss, uq.Constraint)
    public = {v for v in vars(uq).values() if isinstance(v, type) and issubclass(v, kinds)}
    with_code = {uq.Star, uq.ConvexBody, uq.External}
    assert public - set(CLASSES.values()) == {*kinds, uq.Distribution, *with_code}


@pytest.mark.parametrize(
    "path", sorted(cases.SAVED.glob("*/*.npz")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_a_saved_file_opens_whole(path):
    found = cases.facts(uq.load(path, **cases.code_of(path.stem)))
    for name, expected in recorded(path.parent, "facts")[path.stem].items():
        if name in ("names", "labels", "converged"):
            assert found[name] == expected
        else:
            # The normalisers of two of these densities are estimated from draws.
            estimated = name == "pdf" and path.stem in ("inversion", "own_code")
            np.testing.assert_allclose(found[name], expected, rtol=1e-2 if estimated else 1e-8)
