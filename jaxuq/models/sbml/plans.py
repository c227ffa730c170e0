"""Formulas as array code. Operations of one kind and depth run as one call on a vector.

A model of 500 states then traces as a few hundred array operations, not ten thousand scalar ones.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxuq.models.sbml.formulas import READS_TIME, Formula, in_order

_INPUTS = ("time", "state", "given")
# Up to this many operations on the time each run alone, so that the engines see each pulse's form.
_MOST_TO_RUN_ALONE = 500


class _Pick(NamedTuple):
    """The entries at `places` of the arrays `sources` and then `numbers`, laid end to end."""

    sources: tuple[int, ...]
    numbers: tuple[float, ...]
    places: tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    """Gives a vector. Arrays 0 to 2 are the inputs, and each step adds one more."""

    steps: tuple[tuple[str, tuple[_Pick, ...]], ...]
    result: _Pick

    @staticmethod
    def of(formulas: Sequence[Formula], states: int, given: int) -> "Plan":
        parts = in_order(formulas)
        require_values(parts)
        sizes = [1, states, given]
        where = {p: (_INPUTS.index(p.op), p.detail or 0) for p in parts if p.op in _INPUTS}

        def pick(entries: Sequence[Formula]) -> _Pick:
            numbers = {e: i for i, e in enumerate(dict.fromkeys(e for e in entries if e.is_number))}
            sources = sorted({where[e][0] for e in entries if not e.is_number})
            *starts, end = np.cumsum([0, *(sizes[source] for source in sources)]).tolist()
            start = dict(zip(sources, starts, strict=True))
            places = [
                end + numbers[e] if e.is_number else start[where[e][0]] + where[e][1]
                for e in entries
            ]
            return _Pick(tuple(sources), tuple(e.detail for e in numbers), tuple(places))

        steps = []
        for batch in _batches([part for part in parts if part.args]):
            operands = zip(*(part.args for part in batch), strict=True)
            steps.append((batch[0].op, tuple(map(pick, operands))))
            where |= {part: (len(sizes), place) for place, part in enumerate(batch)}
            sizes.append(len(batch))
        return Plan(tuple(steps), pick(formulas))

    def __call__(self, t: Any, y: Array | None, given: Float[Array, " given"]) -> Array:
        arrays = [None if t is None else jnp.reshape(t, 1).astype(given.dtype), y, given]
        picked = functools.cache(lambda pick: _picked(pick, arrays, given.dtype))
        for op, picks in self.steps:
            function = jax.lax.lgamma if op == "gammaln" else getattr(jnp, op)
            arrays.append(function(*map(picked, picks)))
        return picked(self.result)

    @property
    def numbers(self) -> list[float]:
        picks = [self.result, *(pick for _, picks in self.steps for pick in picks)]
        return [value for pick in picks for value in pick.numbers]


def require_values(parts: Sequence[Formula]) -> None:
    if missing := [part.detail for part in parts if part.op == "missing"]:
        raise ValueError(
            f"The file gives no value for {', '.join(missing)}. Give one in `values` or `vary`."
        )


def _batches(operations: list[Formula]) -> list[list[Formula]]:
    """Those that read the time or the state stay apart from those that do not.

    The engines can then tell which values are fixed in a solve, and what a comparison depends on.
    Constant operands stay apart too, so that no derivative by them is ever formed.
    """
    few_in_time = sum(part.reads == READS_TIME for part in operations) <= _MOST_TO_RUN_ALONE
    depths: dict[Formula, int] = {}
    batches = defaultdict(list)
    for place, part in enumerate(operations):
        depths[part] = 1 + max(depths.get(arg, 0) for arg in part.args)
        constants = [arg.is_number for arg in part.args]
        apart = place if few_in_time and part.reads == READS_TIME else 0
        batches[depths[part], part.op, part.reads, apart, *constants].append(part)
    return [batches[key] for key in sorted(batches)]


@np.errstate(over="ignore")
def _picked(pick: _Pick, arrays: list[Any], dtype: Any) -> Array:
    places, numbers = np.array(pick.places, np.int32), np.array(pick.numbers, dtype)
    if not pick.sources:
        return jnp.asarray(numbers[places])
    parts = [arrays[source] for source in pick.sources] + [numbers] * bool(pick.numbers)
    joined = parts[0] if len(parts) == 1 else jax.lax.concatenate(parts, 0)
    if (np.diff(places) == 1).all():
        whole = len(places) == len(joined)
        return joined if whole else jax.lax.slice(joined, pick.places[:1], [pick.places[-1] + 1])
    axes = jax.lax.GatherDimensionNumbers((), (0,), (0,))
    return jax.lax.gather(joined, places[:, None], axes, (1,), mode="promise_in_bounds")
