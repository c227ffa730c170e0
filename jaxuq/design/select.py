"""Choose the QoIs to measure."""

import itertools
import math
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxuq._checks import as_count, as_floats, as_scalar, is_traced
from jaxuq.design.measures import Average, as_weights, averages, is_harmonic
from jaxuq.design.screen import screen

MAX_SUBSETS = 10**7
MAX_CANDIDATES = 2000
_LISTED = 1000
_AUTO_WORK = 5 * 10**9
_BEAM = 256
_RESCORED = 32


class Selection(NamedTuple):
    """Subsets of QoIs, best first, with their mean skewness and scaling.

    `exhaustive` is false if the search was greedy, and so may have missed a better subset.
    """

    indices: Int[Array, "k size"]
    skewness: Float[Array, " k"]
    scaling: Float[Array, " k"]
    exhaustive: bool


class _Criterion(NamedTuple):
    """`mix` is the weight of scaling, or None for the Pareto front."""

    mix: float | None
    unit_rows: bool
    harmonic: bool

    @property
    def wanted(self) -> tuple[int, ...]:
        return (0,) if self.mix == 0 else (1,) if self.mix == 1 else (0, 1)

    def best(self, scores: np.ndarray, count: int) -> np.ndarray:
        """The positions of the best `count`, in order. The Pareto front comes first, and whole."""
        mix = 0.5 if self.mix is None else self.mix
        with np.errstate(divide="ignore"):
            costs = sum(w * np.log(row) for w, row in zip((1 - mix, mix), scores, strict=True) if w)
        few = (
            np.argpartition(costs, count)[:count]
            if count < scores.shape[1]
            else np.arange(scores.shape[1])
        )
        few = few[np.lexsort([few, scores[1, few], np.asarray(costs)[few]])]
        if self.mix is not None:
            return few
        front = _pareto_front(scores)
        return np.concatenate([front, few[~np.isin(few, front)]])


def select_qois(
    J: Any,
    size: Any,
    *,
    by: Literal["skewness", "scaling", "pareto"] | float = "skewness",
    weights: Any = None,
    average: Average = "harmonic",
    unit_rows: bool = False,
    search: Literal["auto", "exhaustive", "greedy"] = "auto",
    keep: Any = None,
    regions: Any = None,
) -> Any:
    """Rank the subsets of `size` QoIs, and return a `Selection`. Eager only.

    Args:
        J: Jacobians `J[n, candidates, d]` of all candidate QoIs, as from `jacobians`.
        size: How many QoIs to choose, at most d.
        by: What to minimise. A number w from 0 to 1 minimises skewness^(1 - w) × scaling^w.
            `"pareto"` returns the subsets that no other beats in both, by rising skewness.
        weights, average, unit_rows: As in `scaling`.
        search: `"greedy"` adds one QoI at a time to the best 256 subsets so far. `"auto"` does so
            past 10⁷ subsets, or 5·10⁹ subsets times Jacobians.
        keep: How many subsets to return: by default all of up to 1,000, and else the best 100.
        regions: A label for each Jacobian. Returns a dict with a `Selection` for each label.
    """
    if is_traced(J, weights, regions):
        raise TypeError("`select_qois` is eager only: call it outside `jit`.")
    J, size = np.asarray(as_floats(J, "J")), as_count(size, "size")
    J = J[None] if J.ndim == 2 else J
    if J.ndim != 3:
        raise ValueError(f"`J` must have shape (n, candidates, d), but has shape {J.shape}.")
    if size > min(J.shape[1:]):
        raise ValueError(
            f"`size` is {size}, but `J` has {J.shape[1]} candidates and {J.shape[2]} inputs, and "
            "no more QoIs than either can be independent."
        )
    if J.shape[1] > MAX_CANDIDATES:
        raise ValueError(f"`J` has {J.shape[1]:,} candidates, and the limit is {MAX_CANDIDATES:,}.")
    criterion = _Criterion(_as_mix(by), bool(unit_rows), is_harmonic(average))
    weights = np.asarray(as_weights(weights, len(J), J.dtype))
    subsets = math.comb(J.shape[1], size)
    exhaustive = _is_exhaustive(search, subsets, int(np.count_nonzero(weights))) or size <= 2
    keep = (subsets if subsets <= _LISTED else 100) if keep is None else as_count(keep, "keep")

    def within(region: np.ndarray) -> Selection:
        region = region & (weights > 0)
        shares = weights[region] / weights[region].sum()
        return _select(J[region], shares, size, criterion, exhaustive, keep)

    if regions is None:
        return within(np.ones(len(J), bool))
    labels = np.asarray(regions)
    if labels.shape != (len(J),) or (labels != labels).any():
        raise ValueError(f"`regions` must be {len(J)} labels, one for each Jacobian, without NaN.")
    return {label: within(labels == label) for label in np.unique(labels[weights > 0]).tolist()}


def _as_mix(by: Any) -> float | None:
    named = {"skewness": 0.0, "scaling": 1.0, "pareto": None}
    if isinstance(by, str) and by in named:
        return named[by]
    if not isinstance(by, str) and 0 <= (mix := float(as_scalar(by, "by"))) <= 1:
        return mix
    raise ValueError(f"`by` must be one of {list(named)} or a number from 0 to 1, but is {by!r}.")


def _is_exhaustive(search: Any, subsets: int, n: int) -> bool:
    if search not in ("auto", "exhaustive", "greedy"):
        raise ValueError(f'`search` must be "auto", "exhaustive" or "greedy", but is {search!r}.')
    if search == "auto":
        return subsets <= MAX_SUBSETS and subsets * n <= _AUTO_WORK
    if search == "exhaustive" and subsets > MAX_SUBSETS:
        raise ValueError(
            f"An exhaustive `search` would list {subsets:,} subsets, and the limit is "
            f'{MAX_SUBSETS:,}. Use `search="greedy"`.'
        )
    return search == "exhaustive"


def _select(
    J: np.ndarray,
    weights: np.ndarray,
    size: int,
    criterion: _Criterion,
    exhaustive: bool,
    keep: int,
) -> Selection:
    count = J.shape[1]
    if size == 1 or (exhaustive and math.comb(count, size) <= min(keep, _LISTED)):
        subsets = _combinations(count, size)
        scores = _accurately(J, weights, subsets, criterion)
    else:
        first = size if exhaustive else 2
        prefixes = _combinations(count - 1, first - 1)
        prefixes = prefixes[np.argsort(prefixes[:, -1], kind="stable")]
        subsets, scores = _extend(
            J, weights, prefixes, prefixes[:, -1] + 1, criterion, keep if exhaustive else _BEAM
        )
        for _ in range(first, size):
            starts = np.zeros(len(subsets), int)
            subsets, scores = _extend(J, weights, subsets, starts, criterion, max(keep, _BEAM))
    order = _pareto_front(scores) if criterion.mix is None else criterion.best(scores, keep)
    skewness, scaling = (jnp.asarray(row[order].astype(J.dtype)) for row in scores)
    return Selection(jnp.asarray(subsets[order].astype(np.int32)), skewness, scaling, exhaustive)


def _combinations(count: int, size: int) -> np.ndarray:
    flat = itertools.chain.from_iterable(itertools.combinations(range(count), size))
    return np.fromiter(flat, np.int32).reshape(-1, size)


def _extend(
    J: np.ndarray,
    weights: np.ndarray,
    prefixes: np.ndarray,
    starts: np.ndarray,
    criterion: _Criterion,
    keep: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The best subsets of one more QoI, scored accurately."""
    # Single precision is twice as fast, and the winners' accurate scores show if it was enough.
    hasty = criterion.mix == 0 and criterion.harmonic and J.dtype == np.float64

    def shortlist(dtype: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, bool]:
        subsets, rough = _screened(J, weights, prefixes, starts, criterion, np.dtype(dtype))
        best = criterion.best(rough, max(keep, _RESCORED))
        scores = _accurately(J, weights, subsets[best], criterion)
        agree = np.isfinite(scores[0, 0]) and np.allclose(rough[0, best], scores[0], rtol=1e-5)
        return subsets, subsets[best], scores, agree

    subsets, winners, scores, agree = shortlist(np.float32 if hasty else J.dtype)
    if hasty and not agree:
        subsets, winners, scores, _ = shortlist(J.dtype)
    # Where even the winners are this skewed, the screen could not tell subsets apart.
    if scores[0].min() > 0.1 * np.finfo(J.dtype).eps ** -0.5 and len(winners) < len(subsets):
        scores = _accurately(J, weights, subsets, criterion)
        order = criterion.best(scores, keep)
        return subsets[order], scores[:, order]
    return winners, scores


def _screened(
    J: np.ndarray,
    weights: np.ndarray,
    prefixes: np.ndarray,
    starts: np.ndarray,
    criterion: _Criterion,
    dtype: np.dtype,
) -> tuple[np.ndarray, np.ndarray]:
    subsets, rough = screen(J, weights, prefixes, starts, criterion.wanted, *criterion[1:], dtype)
    if starts.any():
        return subsets, rough
    # A greedy step meets a subset more than once, and QoIs that it has already.
    subsets.sort(1)
    distinct = np.flatnonzero(np.diff(subsets).all(1))
    subsets, first = np.unique(subsets[distinct], axis=0, return_index=True)
    return subsets, rough[:, distinct[first]]


def _accurately(
    J: np.ndarray, weights: np.ndarray, subsets: np.ndarray, criterion: _Criterion
) -> np.ndarray:
    each = len(J) * subsets.shape[1] * J.shape[2]
    block = min(max(1, 2**15 // each), 1 << (len(subsets) - 1).bit_length())
    blocks = np.resize(subsets, (-(-len(subsets) // block), block, subsets.shape[1]))
    scores = [
        np.asarray(averages(J[:, block].swapaxes(0, 1), weights, *criterion[1:]))  # pyright: ignore[reportArgumentType]
        for block in blocks
    ]
    return np.hstack(scores)[:, : len(subsets)]


def _pareto_front(scores: np.ndarray) -> np.ndarray:
    order = np.lexsort(scores[::-1])
    scaling = scores[1, order]
    return order[np.append(True, scaling[1:] < np.minimum.accumulate(scaling)[:-1])]
