"""Split a model into what is compiled in and the array values that a kernel reads as it runs.

The *operands* are the model's arrays and then x. Each is either shared by all the rows, or is part
of a row of inputs. In both arguments, the operands that are differentiated come last.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxuq._checks import is_traced
from jaxuq.engines.fused.program import Program
from jaxuq.engines.fused.scalars import Scalar, Unsupported
from jaxuq.engines.system import System

MAX_PARAMETERS = 200_000
# The shared argument starts with whether the tolerances are tighter, and the room for a trail.
TIGHTER, ROOM = 0, 1
# The status of a solve whose trail needs more.
OUT_OF_ROOM = -1


class Operand(NamedTuple):
    """`known` is the entries in float64, with NaN for those that are read at run time."""

    shape: tuple[int, ...]
    dtype: np.dtype
    known: bytes | None = None
    per_row: bool = False
    varied: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Signature(NamedTuple):
    """Models with equal signatures share their kernels.

    If any operand is varied, the kernel gives its derivatives along so many `directions`, or with
    none, the gradient of a weighted sum of the outputs.
    """

    system: System
    operands: tuple[Operand, ...]
    directions: int = 0

    @property
    def dtype(self) -> np.dtype:
        return self.operands[-1].dtype

    @property
    def outputs(self) -> int:
        return self.system.observe.results.size

    @property
    def varied(self) -> list[int]:
        """The numbers of the varied operands: those in the row, and then the shared ones."""
        return self.chosen(per_row=True, varied=True) + self.chosen(per_row=False, varied=True)

    def chosen(self, *, per_row: bool, varied: bool) -> list[int]:
        kinds = [(operand.per_row, operand.varied) for operand in self.operands]
        return [number for number, kind in enumerate(kinds) if kind == (per_row, varied)]

    def marked(self, **marks: Sequence[Any]) -> "Signature":
        """With a new value of each named field for each operand."""
        changes = [dict(zip(marks, row, strict=True)) for row in zip(*marks.values(), strict=True)]
        pairs = zip(self.operands, changes, strict=True)
        return self._replace(operands=tuple(operand._replace(**new) for operand, new in pairs))

    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(operand.shape, operand.dtype) for operand in self.operands]

    def scalars(self, program: Program) -> list[list[Scalar]]:
        """Lay out a new program's arguments, and give the entries of each operand."""
        found = {}
        for cells in (program.inputs, program.shared):
            per_row = cells is program.inputs
            for varied in (False, True):
                # A gap keeps any run of entries from being partly varied.
                first = cells.size + (0 if per_row else 1 if varied else ROOM + 1)
                cells.size = first
                for number in self.chosen(per_row=per_row, varied=varied):
                    operand = self.operands[number]
                    found[number] = _entries(
                        operand, cells.part(cells.grow(operand.size), operand.size)
                    )
                program.varied[cells] = range(first, cells.size)
        return [found[number] for number in range(len(self.operands))]

    def rows(self, operands: Sequence[Any], extras: Sequence[Any], xp: Any) -> Any:
        """The kernel's rows of inputs, which end with these `extras`."""
        numbers = self.chosen(per_row=True, varied=False) + self.chosen(per_row=True, varied=True)
        parts = [*(operands[number] for number in numbers), *extras]
        parts = [a.reshape(len(a), math.prod(a.shape[1:])) for a in parts]
        return parts[0] if len(parts) == 1 else xp.concatenate(parts, 1, dtype=self.dtype)

    def shared(self, operands: Sequence[Any], extras: Sequence[Any], xp: Any) -> Any:
        """The kernel's shared argument, for the first tolerances."""
        fixed, varied = (
            [operands[number] for number in self.chosen(per_row=False, varied=kind)]
            for kind in (False, True)
        )
        parts = np.zeros(ROOM + 1), *fixed, np.zeros(1), *varied, *extras
        return xp.concatenate([xp.asarray(part, self.dtype).ravel() for part in parts])


def _entries(operand: Operand, entries: list[Any]) -> list[Scalar]:
    if operand.known is not None and not (operand.per_row or operand.varied):
        pairs = zip(np.frombuffer(operand.known).tolist(), entries, strict=True)
        entries = [entry if math.isnan(value) else value for value, entry in pairs]
    return [entry > 0 for entry in entries] if operand.dtype == bool else entries


def signature_of(system: System, arrays: list[Any], dim: int, dtype: Any) -> Signature:
    if (size := sum(array.size for array in arrays)) > MAX_PARAMETERS:
        raise Unsupported(f"its arrays hold {size:,} numbers, and the limit is {MAX_PARAMETERS:,}")
    x = Operand((dim,), np.dtype(dtype), per_row=True)
    return Signature(system, (*map(_describe, arrays), x))


def _describe(array: Any) -> Operand:
    """Indices, masks and a matrix's pattern are structure. Other values may change freely."""
    if not isinstance(array.dtype, np.dtype) or array.dtype.kind not in "biuf":
        raise Unsupported(f"it holds an array of type {array.dtype}")
    known = None
    if (array.dtype.kind != "f" or array.ndim > 1) and not is_traced(array):
        values = np.asarray(array, float)
        whole = array.dtype.kind != "f" or np.array_equal(values, np.rint(values))
        known = (values if whole else np.where(values == 0, 0, np.nan)).tobytes()
    return Operand(array.shape, jax.dtypes.canonicalize_dtype(array.dtype), known)
