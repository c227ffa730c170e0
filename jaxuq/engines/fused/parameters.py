"""Split a model into what is compiled in and the array values that a kernel reads as it runs."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxuq._checks import is_traced
from jaxuq.engines.fused.program import Cells
from jaxuq.engines.fused.scalars import Scalar, Unsupported
from jaxuq.engines.system import System

MAX_PARAMETERS = 200_000
# The shared argument holds whether the tolerances are tighter, and then the model's arrays.
TIGHTER = 0


class _Leaf(NamedTuple):
    """`known` is the entries in float64, with NaN for those that are read at run time."""

    shape: tuple[int, ...]
    dtype: np.dtype
    known: bytes | None


class Signature(NamedTuple):
    """Models with equal signatures share their kernels."""

    system: System
    leaves: tuple[_Leaf, ...]
    dim: int
    dtype: np.dtype

    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in self.leaves]

    def scalars(self, shared: Cells) -> list[list[Scalar]]:
        """The entries of each array."""
        arrays, start = [], TIGHTER + 1
        for leaf in self.leaves:
            entries: list[Scalar] = shared.part(start, math.prod(leaf.shape))
            if leaf.known is not None:
                pairs = zip(np.frombuffer(leaf.known).tolist(), entries, strict=True)
                entries = [entry if math.isnan(value) else value for value, entry in pairs]
            arrays.append([e > 0 for e in entries] if leaf.dtype == bool else entries)
            start += len(entries)
        return arrays


def signature_of(system: System, arrays: list[Any], dim: int, dtype: Any) -> Signature:
    if (size := sum(array.size for array in arrays)) > MAX_PARAMETERS:
        raise Unsupported(f"its arrays hold {size:,} numbers, and the limit is {MAX_PARAMETERS:,}")
    return Signature(system, tuple(map(_describe, arrays)), dim, np.dtype(dtype))


def shared_values(arrays: list[Any], tighter: bool, dtype: Any) -> np.ndarray:
    """The kernel's shared argument."""
    return np.concatenate([np.asarray(a).ravel() for a in (tighter, *arrays)], dtype=dtype)


def _describe(array: Any) -> _Leaf:
    """Indices, masks and a matrix's pattern are structure. Other values may change freely."""
    if not isinstance(array.dtype, np.dtype) or array.dtype.kind not in "biuf":
        raise Unsupported(f"it holds an array of type {array.dtype}")
    known = None
    if (array.dtype.kind != "f" or array.ndim > 1) and not is_traced(array):
        values = np.asarray(array, float)
        whole = array.dtype.kind != "f" or np.array_equal(values, np.rint(values))
        known = (values if whole else np.where(values == 0, 0, np.nan)).tobytes()
    return _Leaf(array.shape, jax.dtypes.canonicalize_dtype(array.dtype), known)
