"""Skewness, and the choice of QoIs.

The Jacobians are random. The peer in `benchmarks/set_based.py` loops over subsets with one batched
NumPy SVD for each. The error is the largest relative difference from it.
"""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import jax
import numpy as np

import jaxuq as uq
from benchmarks import set_based
from benchmarks.harness import Row, measure

DTYPES = ("float64", "float32")


def run() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    for n, candidates, dim, size in ((1000, 100, 3, 3), (100, 10, 2, 2), (300, 40, 12, 4)):
        yield from _select(rng.normal(size=(n, candidates, dim)), size)
    J = rng.normal(size=(100_000, 3, 5))
    case, peer = "Mean skewness of 100,000 Jacobians, 3 × 5", partial(set_based.mean_skewness, J)
    expected, mean = peer([range(3)])[0], partial(uq.skewness, average=True)
    for who, call in (("jaxuq", mean), ("jaxuq, jitted", jax.jit(mean))):
        call = partial(call, jax.device_put(J))
        yield measure(case, who, call, error=lambda value: abs(value / expected - 1))
    yield measure(case, "NumPy SVD", partial(peer, [range(3)]))


def _select(J: np.ndarray, size: int) -> Iterator[Row]:
    n, candidates, dim = J.shape
    case = f"Best {size} of {candidates} QoIs, {n:,} Jacobians, {dim} inputs"

    def error(found: uq.Selection) -> float:
        return np.abs(found.skewness / set_based.mean_skewness(J, found.indices.tolist()) - 1).max()

    yield measure(case, "jaxuq", partial(uq.select_qois, J, size), error=error)
    some = list(itertools.islice(itertools.combinations(range(candidates), size), 200))
    total = math.comb(candidates, size)
    note = f"scaled from {len(some)} of {total:,} subsets" if total > len(some) else ""
    peer = partial(set_based.mean_skewness, J, some)
    yield measure(case, "loop of NumPy SVDs", peer, scale=total / len(some), note=note)
