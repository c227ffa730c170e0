"""Take a result apart into a description, which is plain JSON, and named arrays.

A tuple becomes a list. An object becomes `{"kind": name, "entries": {...}}`, an array becomes
`{"array": name, "dtype": ..., "shape": [...]}`, and an infinite float becomes `{"float": "inf"}`.
`{"given": "model"}` marks where `load` puts the model.
"""

import math
from typing import Any

import jax
import numpy as np

from jaxuq.files.archive import Arrays
from jaxuq.files.schema import KIND_OF_CLASS, KINDS
from jaxuq.files.schema.fields import Entry
from jaxuq.files.stand_ins import NOT_GIVEN, UnsavedModel, unwrapped
from jaxuq.models.labelled import Selected

Place = tuple[str, ...]
"""The names of the entries that lead from the result to a value."""


class _HoldsCode(TypeError):
    pass


def encode(result: Any) -> tuple[Any, Arrays]:
    encoder = _Encoder(getattr(getattr(result, "ensemble", result), "model", None))
    description = encoder.describe(result, (), None)
    return description, {name: np.asarray(array) for name, array in encoder.arrays.values()}


class _Encoder:
    def __init__(self, model: Any) -> None:
        self.model = unwrapped(model)
        self.arrays: dict[int, tuple[str, Any]] = {}  # By `id`, to store each array once.

    def describe(self, value: Any, place: Place, argument: str | None) -> Any:
        """`argument` names the outermost part around `value` that `load` can replace."""
        if isinstance(value, jax.Array | np.ndarray):
            name, _ = self.arrays.setdefault(id(value), (".".join(place), value))
            return {"array": name, "dtype": value.dtype.name, "shape": value.shape}
        if isinstance(value, UnsavedModel) and value == NOT_GIVEN:
            return {"given": "model"}
        if kind := KIND_OF_CLASS.get(type(value)):
            entries = {}
            for name, part in KINDS[kind].split(value).items():
                entry = KINDS[kind].entries[name]
                if type(part) is not type(entry.default) or part != entry.default:
                    entries[name] = self._entry(entry, part, (*place, name), argument)
            return {"kind": kind, "entries": entries}
        if type(value) is tuple:
            return [self.describe(v, (*place, str(i)), argument) for i, v in enumerate(value)]
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if isinstance(value, str | int | float | None):
            return value
        raise _HoldsCode(
            f"A file cannot hold the {type(value).__name__} at `{'.'.join(('result', *place))}`."
        )

    def _entry(self, entry: Entry, value: Any, place: Place, argument: str | None) -> Any:
        """All of `value`, or the entry's stand-in if any of it is code."""
        if entry.stand_in is None:
            return self.describe(value, place, argument)
        argument, before = argument or entry.name, dict(self.arrays)
        try:
            return self.describe(value, place, argument)
        except _HoldsCode:
            self.arrays = before
        if entry.name == "model" and _same_model(unwrapped(value), self.model):
            return self.describe(_without_code(value), place, argument)
        return self.describe(entry.stand_in(value, argument), place, argument)


def _without_code(model: Any) -> Any:
    """Keep which outputs were selected, so that `load` takes the whole model."""
    if isinstance(model, Selected):
        return Selected(_without_code(model.model), model.columns, model.among)
    return NOT_GIVEN


def _same_model(a: Any, b: Any) -> bool:
    """Unpacking rebuilds a model, but from the same leaves."""
    (leaves, structure), (others, other_structure) = jax.tree.flatten(a), jax.tree.flatten(b)
    return structure == other_structure and all(x is y for x, y in zip(leaves, others, strict=True))
