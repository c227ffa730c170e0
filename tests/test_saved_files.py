"""Files of every format version must open whole.

To write the current version's files, which must not exist yet, run this with JAXUQ_WRITE_SAVED=1.
"""

import copy
import dataclasses
import json
import os

import equinox as eqx
import numpy as np
import pytest
import saved_cases as cases

import jaxuq as uq
from jaxuq.files import archive
from jaxuq.files.encode import encode
from jaxuq.files.schema import FORMAT_VERSION, KIND_OF_CLASS, KINDS
from jaxuq.files.schema.fields import REQUIRED, Entry, Fields
from jaxuq.files.schema.moments import STATUSES
from jaxuq.files.upgrade import from_version_1

THIS_VERSION = cases.SAVED / f"v{FORMAT_VERSION}"


def layout():
    """The names that the format fixes."""
    return {"statuses": STATUSES} | {kind: list(fields.entries) for kind, fields in KINDS.items()}


def write_current_version():
    results = cases.build()
    facts = {name: cases.facts(result) for name, result in results.items()}
    THIS_VERSION.mkdir(parents=True)
    for name, result in results.items():
        uq.save(THIS_VERSION / f"{name}.npz", result)
    for name, content in (("facts", facts), ("layout", layout())):
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
        (THIS_VERSION / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if os.environ.get("JAXUQ_WRITE_SAVED") and not THIS_VERSION.exists():
    write_current_version()


def recorded(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def test_the_format_only_gains_kinds_and_optional_entries():
    before = recorded(THIS_VERSION, "layout")
    statuses = before.pop("statuses")
    assert STATUSES[: len(statuses)] == statuses
    for kind, names in before.items():
        entries = KINDS[kind].entries
        required = {name for name, entry in entries.items() if entry.default is REQUIRED}
        assert required <= set(names) <= set(entries), "This needs a new version: docs/files.md."


def test_every_version_has_its_files():
    for version in range(1, FORMAT_VERSION + 1):
        folder = cases.SAVED / f"v{version}"
        assert {path.stem for path in folder.glob("*.npz")} == set(recorded(folder, "facts"))
        text = b"".join(np.load(path)["jaxuq_description"].item() for path in folder.glob("*.npz"))
        unused = {name for name in recorded(folder, "layout") if f'"{name}"'.encode() not in text}
        assert unused <= {"status codes", "statuses", "UnsavedModel"}


def entry_names(fields):
    """Each entry's name, once it is checked that no field of a class is left without one."""
    kind = fields.cls
    names = getattr(kind, "_fields", None) or [field.name for field in dataclasses.fields(kind)]
    assert set(fields.parts) == set(names), f"The schema is out of step with {kind.__name__}."
    for part in fields.parts.values():
        yield from entry_names(part) if isinstance(part, Fields) else [part.name]


def test_every_field_has_an_entry_of_its_own():
    for fields in KINDS.values():
        assert list(entry_names(fields)) == list(fields.entries)
    assert set(STATUSES) == {status.name for status in uq.Status}


@pytest.mark.parametrize("path", sorted(cases.V1.glob("*.npz")), ids=lambda path: path.stem)
def test_the_upgrade_is_pure_and_keeps_every_array(path):
    _, old, arrays = archive.read(path)
    untouched = copy.deepcopy((old, arrays))
    assert '"class"' not in json.dumps(from_version_1(old, arrays)[0])
    assert old == untouched[0]
    np.testing.assert_equal(arrays, untouched[1])
    now = list(encode(uq.load(path))[1].values())
    for name, array in arrays.items():
        if not name.startswith("jaxuq_") and (path.stem, name) != ("priors", "u"):
            assert any(np.array_equal(array, other, equal_nan=True) for other in now), name


def test_a_failed_row_of_version_1_opens_as_nan():
    stored, ensemble = np.load(cases.V1 / "priors.npz")["u"], uq.load(cases.V1 / "priors.npz")
    assert not stored[3].any() and np.isnan(ensemble.u[3]).all()
    np.testing.assert_array_equal(ensemble.filled, stored)


def test_renaming_nesting_and_adding_fields_needs_no_new_version(monkeypatch, tmp_path):
    class Corners(eqx.Module):
        low: object
        high: object

    class NewBox(eqx.Module):
        corners: Corners
        labels: tuple
        unit: str

    before, after = tmp_path / "before.npz", tmp_path / "after.npz"
    uq.save(before, uq.load(cases.V1 / "huber.npz").ensemble)
    corners = Fields(Corners, low="lower", high="upper")
    new = Fields(NewBox, corners=corners, labels="names", unit=Entry("unit", default="m"))
    monkeypatch.setitem(KINDS, "Box", new)
    monkeypatch.setitem(KIND_OF_CLASS, NewBox, "Box")
    for path in (cases.V1 / "huber.npz", before):
        result = uq.load(path)
        ensemble = getattr(result, "ensemble", result)
        box = ensemble.prior
        assert (box.corners.high.tolist(), box.labels, box.unit) == ([1, 1], ("a", "β"), "m")
    uq.save(after, ensemble)
    np.testing.assert_equal(dict(np.load(after)), dict(np.load(before)))
    uq.save(after, eqx.tree_at(lambda ensemble: ensemble.prior.unit, ensemble, "km"))
    assert uq.load(after).prior.unit == "km"


def test_every_public_class_is_stored_or_holds_code():
    kinds = (uq.Prior, uq.Loss, uq.Constraint)
    public = {v for v in vars(uq).values() if isinstance(v, type) and issubclass(v, kinds)}
    with_code = {uq.Star, uq.ConvexBody, uq.External}
    assert public - set(KIND_OF_CLASS) == {*kinds, uq.Distribution, *with_code}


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
