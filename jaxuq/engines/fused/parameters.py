"""Split a model into what is compiled in and the array values that a kernel reads as it runs."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._checks import is_traced
from jaxuq._jax import Packed
from jaxuq.engines.fused.program import Cells
from jaxuq.engines.fused.scalars import Scalar, Unsupported
from jaxuq.models.ode import ODEModel

MAX_PARAMETERS = 200_000
# The shared argument holds whether this is a second attempt, and then the model's arrays.
RETRYING = 0


class _Leaf(NamedTuple):
    """`known` is the entries in float64, with NaN for those that are read at run time."""

    shape: tuple[int, ...]
    dtype: np.dtype
    known: bytes | None


class Signature(NamedTuple):
    """Models with equal signatures share their kernels."""

    structure: Any
    leaves: tuple[_Leaf, ...]
    dim: int
    dtype: np.dtype
    x64: bool

    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in self.leaves]

    def model(self, arrays: list[Any]) -> ODEModel:
        return jax.tree.unflatten(self.structure, arrays).unpack()

    def scalars(self, shared: Cells) -> list[list[Scalar]]:
        """The entries of each array."""
        arrays, start = [], RETRYING + 1
        for leaf in self.leaves:
            entries: list[Scalar] = shared.part(start, math.prod(leaf.shape))
            if leaf.known is not None:
                pairs = zip(np.frombuffer(leaf.known).tolist(), entries, strict=True)
                entries = [entry if math.isnan(value) else value for value, entry in pairs]
            arrays.append([e > 0 for e in entries] if leaf.dtype == bool else entries)
            start += len(entries)
        return arrays


def split(model: ODEModel, dim: int, dtype: Any) -> tuple[Signature, Any]:
    """The model's signature, and the shared argument of a first attempt."""
    arrays, structure = jax.tree.flatten(Packed(model))
    if (size := sum(array.size for array in arrays)) > MAX_PARAMETERS:
        raise Unsupported(f"its arrays hold {size:,} numbers, and the limit is {MAX_PARAMETERS:,}")
    leaves, xp = tuple(map(_describe, arrays)), jnp if is_traced(arrays) else np
    shared = xp.concatenate([np.zeros(1, dtype), *(xp.asarray(a, dtype).ravel() for a in arrays)])
    x64 = jax.dtypes.canonicalize_dtype(float) == np.float64
    return Signature(structure, leaves, dim, np.dtype(dtype), x64), shared


def _describe(array: Any) -> _Leaf:
    """Indices, masks and a matrix's pattern are structure. Other values may change freely."""
    if not isinstance(array.dtype, np.dtype) or array.dtype.kind not in "biuf":
        raise Unsupported(f"it holds an array of type {array.dtype}")
    known = None
    if not is_traced(array) and (array.dtype.kind != "f" or array.ndim > 1):
        values = np.asarray(array, float)
        whole = np.array_equal(values, np.rint(values))
        known = (values if whole else np.where(values == 0, 0, np.nan)).tobytes()
    return _Leaf(array.shape, jax.dtypes.canonicalize_dtype(array.dtype), known)
