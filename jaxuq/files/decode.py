"""Put a result together from what `encode` made of it."""

from typing import Any

import jax
import numpy as np

from jaxuq.files.archive import Arrays
from jaxuq.files.schema import KINDS
from jaxuq.files.schema.fields import REQUIRED
from jaxuq.models.base import ModelLike

_NEWER = "If a newer jaxuq wrote it, upgrade"


def decode(description: Any, arrays: Arrays, model: ModelLike) -> Any:
    """Raises OverflowError if JAX cannot hold an array, and other errors if the file is damaged."""
    on_device: dict[str, jax.Array] = {}

    def build(part: Any, numpy: bool = False) -> Any:
        match part:
            case None | str() | int() | float():
                return part
            case list():
                return tuple(build(item, numpy) for item in part)
            case {"float": "inf" | "-inf" | "nan" as text}:
                return float(text)
            case {"given": "model"}:
                return model
            case {"array": str(name), "dtype": str(dtype), "shape": list(shape)}:
                array = _checked(arrays[name], name, dtype, tuple(shape))
                if not numpy and name not in on_device:
                    on_device[name] = jax.device_put(_in_working_precision(array, name))
                return array if numpy else on_device[name]
            case {"kind": str(kind), "entries": dict(stored)}:
                return build_kind(kind, stored)
        raise ValueError(f"its description has {str(part)[:60]}")

    def build_kind(kind: str, stored: dict[str, Any]) -> Any:
        if kind not in KINDS:
            raise ValueError(f"it holds a {kind[:60]!r}, which is no kind of the format. {_NEWER}")
        entries = KINDS[kind].entries
        if unknown := sorted(stored.keys() - entries.keys()):
            raise ValueError(f"its {kind} has the unknown entry {unknown[0][:60]!r}. {_NEWER}")
        values = {}
        for name, entry in entries.items():
            if name not in stored and entry.default is REQUIRED:
                raise ValueError(f"its {kind} lacks the entry {name!r}")
            values[name] = build(stored[name], entry.numpy) if name in stored else entry.default
        return KINDS[kind].join(values)

    return build(description)


def _checked(array: np.ndarray, name: str, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    if (array.dtype.name, array.shape) != (dtype, shape) or array.dtype.kind not in "biuf":
        raise ValueError(f"{name} should be {dtype}{shape}, but is {array.dtype}{array.shape}")
    return array.astype(dtype, copy=False)  # In this machine's byte order.


def _in_working_precision(array: np.ndarray, name: str) -> np.ndarray:
    """With x64 off, round to float32 as for any argument, unless that would lose the numbers."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype != array.dtype and dtype == np.float32:
        largest = np.abs(array).max(where=np.isfinite(array), initial=0)
        # A tiny scalar, such as a lost mass, may round to zero. A whole array may not.
        if largest > np.finfo(dtype).max or (array.ndim and 0 < largest < np.finfo(dtype).tiny):
            raise OverflowError(f"the largest number in {name} is {largest:.3g}")
    return array.astype(dtype, copy=False)
