"""Turn the contents of a file of format 1 into those of format 2. It uses none of our classes.

Format 1 gave each object as `{"class": name, "fields": {...}}`, internal ones too, and wrapped
models and tests in `{"packed": ...}`.
"""

from typing import Any

import numpy as np

from jaxuq.files.archive import Arrays

_KINDS = {"Below": "HalfSpaces", "Row": "Group", "Column": "Statistic"}
_REGULARISERS = {"L2": "l2", "Entropy": "entropy"}
# The fields whose own fields become entries of their owner.
_MERGED = {
    ("LogNormal", "logarithm"),
    ("Mixture", "chart"),
    ("Polytope", "shape"),
    ("Polytope", "survey"),
    ("Summary", "assay"),
    ("Interval", "bounds"),
    ("MomentFit", "terms"),
    ("MomentFit", "outcome"),
    ("Terms", "target"),
    ("Outcome", "score"),
}
_RENAMED = {
    ("Truncated", "parent"): "prior",
    ("Summary", "rows"): "groups",
    ("Summary", "columns"): "statistics",
    ("Summary", "target"): "y",
    ("Influence", "column"): "statistic",
    ("Target", "statistics"): "data",
    ("Outcome", "gap"): "duality_gap",
}
_PREFIXES = {"Outcome": "outcome.", "Score": "dual."}


def from_version_1(description: Any, arrays: Arrays) -> tuple[Any, Arrays]:
    arrays = dict(arrays)

    def upgraded(part: Any) -> Any:
        match part:
            case list():
                return [upgraded(item) for item in part]
            case {"packed": inner}:
                return upgraded(inner)
            case {"class": str(name)} if name in _REGULARISERS:
                return _REGULARISERS[name]
            case {"class": str(name), "fields": dict(fields)}:
                entries = {}
                for field, value in fields.items():
                    if (name, field) in _MERGED:
                        entries |= upgraded(value)["entries"]
                    else:
                        entry = f"{_PREFIXES.get(name, '')}{_RENAMED.get((name, field), field)}"
                        entries[entry] = upgraded(value)
                if name == "Ensemble":
                    entries["u"] = with_nan_where_failed(entries["u"], entries["ok"])
                return {"kind": _KINDS.get(name, name), "entries": entries}
        return part

    def with_nan_where_failed(u: dict, ok: dict) -> dict:
        """Those rows were zeros. Another entry may share the old array, so it is left alone."""
        if (succeeded := arrays[ok["array"]]).all():
            return u
        name = f"{u['array']} with NaN"
        arrays[name] = np.where(succeeded[..., None], arrays[u["array"]], np.nan)
        return u | {"array": name}

    return upgraded(description), arrays
