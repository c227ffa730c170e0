"""Hellinger distances between solutions on Voronoi cells.

The peer in `benchmarks/set_based.py` draws uniform points and queries one `cKDTree` for each
measure on all cores. Both sides build their trees within the time. In 3-D the error is the
distance from the closed form for the two boxes. In Example 2 it is the mean relative difference
from the published table.
"""

from collections.abc import Iterator
from functools import partial

import equinox as eqx
import jax
import numpy as np

import jaxuq as uq
from benchmarks import set_based
from benchmarks.harness import Row, measure
from jaxuq.problems import skewed_maps


def run() -> Iterator[Row]:
    for n in (10**4, 10**6):
        yield from in_a_cube(n)
    yield from _example_2()


def in_a_cube(n: int) -> Iterator[Row]:
    rng, cube, key = np.random.default_rng(0), uq.Box([0, 0, 0], 1), jax.random.key(0)
    boxes = uq.Box([0.1, 0.1], 0.6), uq.Box([0.3, 0.2], [0.8, 0.7])
    a, b = (
        uq.invert(uq.Ensemble(x, x[:, :2], prior=cube), box, bins=1)
        for x, box in zip(rng.random((2, n, 3)), boxes, strict=True)
    )
    arrays = [(np.asarray(result.ensemble.x), np.asarray(result.weights)) for result in (a, b)]

    def peer() -> float:
        points = rng.random((n, 3))
        return set_based.hellinger_squared(*(set_based.on_cells(*pair)(points) for pair in arrays))

    case = f"{n:,} cells each and {n:,} points in 3-D"
    for who, call in (
        ("jaxuq", partial(uq.hellinger, a, b, n=n, key=key, squared=True)),
        ("jaxuq, jitted", partial(eqx.filter_jit(uq.hellinger), a, b, n=n, key=key, squared=True)),
        ("SciPy `cKDTree`", peer),
    ):
        yield measure(case, who, call, error=lambda value: abs(value - (1 - 0.12 / 0.25)))


def _example_2() -> Iterator[Row]:
    columns = [column for column in skewed_maps.table() if column.example == 2]
    case, sizes, trials = "Example 2: 900 inversions and distances", skewed_maps.SIZES, 5
    peer = partial(set_based.study, sizes=sizes, trials=trials)

    def error(studies: list[np.ndarray]) -> float:
        ratios = [s.mean(1) / c.published for s, c in zip(studies, columns, strict=True)]
        return np.abs(np.array(ratios) - 1).mean()

    for who, study in (
        ("jaxuq", partial(skewed_maps.study, key=jax.random.key(0), trials=trials)),
        ("SciPy `cKDTree`", peer),
        ("the same, reference queried once", partial(peer, share_reference=True)),
    ):
        yield measure(
            case,
            who,
            lambda study=study: [study(column.matrix) for column in columns],
            error=error,
            scale=50 / trials,
            note=f"scaled from {trials} trials of 50",
        )
