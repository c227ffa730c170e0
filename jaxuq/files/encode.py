"""Take a result apart into a description, which is plain JSON, and named arrays.

A tuple becomes a list. An object becomes `{"class": name, "fields": {...}}`, an array becomes
`{"array": name, "dtype": ..., "shape": [...]}`, and an infinite float becomes `{"float": "inf"}`.
`{"packed": ...}` is a `Packed`, and `{"given": "model"}` marks where `load` puts the model.
"""

import math
from typing import Any

import jax
import numpy as np

from jaxuq._jax import Packed
from jaxuq.files.archive import Arrays
from jaxuq.files.classes import CLASSES, fields_of
from jaxuq.files.stand_ins import (
    NOT_GIVEN,
    UnsavedConstraint,
    UnsavedLoss,
    UnsavedModel,
    UnsavedPrior,
)

_NAMES = {kind: name for name, kind in CLASSES.items()}
# The fields that may hold a user's code. `load` has an argument named for each.
_OPEN = ("prior", "observed", "loss", "constraint")
_GIVEN = {"given": "model"}


class _HoldsCode(TypeError):
    pass


def encode(result: Any) -> tuple[Any, Arrays]:
    encoder = _Encoder(getattr(result, "ensemble", result).model)
    return encoder.describe(result, ()), dict(encoder.arrays.values())


class _Encoder:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.arrays: dict[int, tuple[str, np.ndarray]] = {}
        self.alive: list[Any] = []  # So that no `id` is used twice.

    def describe(self, value: Any, place: tuple[str, ...]) -> Any:
        if isinstance(value, jax.Array | np.ndarray):
            return self._array(value, place)
        if type(value) in _NAMES:
            fields = {}
            for name, attribute in fields_of(type(value)).items():
                part = self._storable if name in _OPEN else self.describe
                fields[name] = part(getattr(value, attribute), (*place, name))
            return {"class": _NAMES[type(value)], "fields": fields}
        if isinstance(value, Packed):
            part = self._storable if place[-1] == "model" else self.describe
            return {"packed": part(value.unpack(), place)}
        if type(value) is tuple:
            return [self.describe(item, (*place, str(index))) for index, item in enumerate(value)]
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if isinstance(value, str | int | float | None):
            return value
        raise _HoldsCode(
            f"A file cannot hold the {type(value).__name__} at `{'.'.join(('result', *place))}`."
        )

    def _array(self, value: Any, place: tuple[str, ...]) -> Any:
        if id(value) not in self.arrays:
            # A NumPy array counts for as many digits as JAX would take from it.
            array = value if isinstance(value, jax.Array) else jax.numpy.asarray(value)
            self.arrays[id(value)] = ".".join(place), np.asarray(array)
            self.alive.append(value)
        name, array = self.arrays[id(value)]
        return {"array": name, "dtype": array.dtype.name, "shape": array.shape}

    def _storable(self, value: Any, place: tuple[str, ...]) -> Any:
        """All of `value`, or a stand-in if any of it is code."""
        if type(value) is UnsavedModel and value == NOT_GIVEN:
            return _GIVEN
        known = dict(self.arrays)
        try:
            return self.describe(value, place)
        except _HoldsCode:
            self.arrays = known
        if place[-1] == "model" and _same_model(value, self.model):
            return _GIVEN
        return self.describe(_stand_in(value, place), place)


def _same_model(a: Any, b: Any) -> bool:
    """Unpacking rebuilds a model, but from the same leaves."""
    (leaves, structure), (others, other_structure) = jax.tree.flatten(a), jax.tree.flatten(b)
    return structure == other_structure and all(x is y for x, y in zip(leaves, others, strict=True))


def _stand_in(value: Any, place: tuple[str, ...]) -> Any:
    kind, argument = type(value).__name__, next(name for name in place if name in _OPEN)
    if place[-1] == "model":
        return UnsavedModel("earlier result's model", argument)
    if place[-1] in ("loss", "constraint"):
        return (UnsavedLoss if place[-1] == "loss" else UnsavedConstraint)(kind, argument)
    lower, upper = map(jax.numpy.asarray, value.bounds)
    names, log = tuple(value.names), tuple(value.log_scaled)
    return UnsavedPrior(
        kind=kind, argument=argument, names=names, lower=lower, upper=upper, log=log
    )
