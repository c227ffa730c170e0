"""Put a result together from what `encode` made of it. No constructor is run."""

from typing import Any

import jax
import numpy as np

from jaxuq._jax import Packed
from jaxuq.files.archive import Arrays
from jaxuq.files.classes import CLASSES, fields_of
from jaxuq.models.base import ModelLike


def decode(description: Any, arrays: Arrays, model: ModelLike) -> Any:
    """Raises KeyError or ValueError where the description does not hold together."""
    placed: dict[str, jax.Array] = {}

    def build(part: Any) -> Any:
        match part:
            case None | str() | int() | float():
                return part
            case list():
                return tuple(map(build, part))
            case {"float": "inf" | "-inf" | "nan" as text}:
                return float(text)
            case {"packed": inner}:
                return Packed(build(inner))
            case {"given": "model"}:
                return model
            case {"array": str(name), "dtype": str(dtype), "shape": list(shape)}:
                if name not in placed:
                    placed[name] = _placed(arrays[name], name, dtype, tuple(shape))
                return placed[name]
            case {"class": str(name), "fields": dict(fields)}:
                return _instance(name, {key: build(value) for key, value in fields.items()})
        raise ValueError(f"its description has {str(part)[:60]}")

    return build(description)


def _placed(array: np.ndarray, name: str, dtype: str, shape: tuple[int, ...]) -> jax.Array:
    if (array.dtype.name, array.shape) != (dtype, shape) or array.dtype.kind not in "biuf":
        raise ValueError(f"{name} should be {dtype}{shape}, but is {array.dtype}{array.shape}")
    return jax.device_put(array.astype(array.dtype.name, copy=False))  # In this byte order.


def _instance(name: str, values: dict[str, Any]) -> Any:
    if name not in CLASSES:
        raise ValueError(f"it names {name[:60]!r}, which is no class of the format")
    kind, fields = CLASSES[name], fields_of(CLASSES[name])
    if set(values) != set(fields):
        raise ValueError(f"its {name} has the fields {sorted(values)}, not {sorted(fields)}")
    if issubclass(kind, tuple):
        return tuple.__new__(kind, [values[field] for field in fields])
    instance = object.__new__(kind)
    for field, attribute in fields.items():
        object.__setattr__(instance, attribute, values[field])
    return instance


def replaced(owner: Any, place: tuple[str, ...], value: Any) -> Any:
    """A copy of `owner` with another `value` at the end of a chain of attributes."""
    if not place:
        return value
    copy = object.__new__(type(owner))
    for attribute in fields_of(type(owner)).values():
        part = getattr(owner, attribute)
        part = replaced(part, place[1:], value) if attribute == place[0] else part
        object.__setattr__(copy, attribute, part)
    return copy
