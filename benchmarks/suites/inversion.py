"""Set-based inversion and the density ratio.

Both start from an ensemble of random nodes with two outputs. The peers are the NumPy and SciPy
versions in `benchmarks/set_based.py`. The error is the largest relative difference from the peer's
weights, or without `bins` the error of the outputs' mean.
"""

from collections.abc import Iterator
from functools import partial

import equinox as eqx
import jax
import numpy as np

import jaxuq as uq
from benchmarks import set_based
from benchmarks.harness import Row, measure

DTYPES = ("float64", "float32")


def run() -> Iterator[Row]:
    for n in (1000, 10**6):
        yield from _invert(n)
    for n, outputs in ((1000, 2), (30_000, 2), (30_000, 5)):
        yield from _density_ratio(n, outputs)


def _invert(n: int) -> Iterator[Row]:
    x, box = np.random.default_rng(0).random((n, 2)), uq.Box([0.2, 0.2], 0.8)
    ensemble, bounds = uq.Ensemble(x, x), np.array(box.bounds)
    for side in (1, 50) if n > 1000 else (5,):
        case = f"`invert`, N = {n:,}, {side**2:,} bins"
        peer = partial(set_based.invert, np.asarray(ensemble.u), *bounds, side)
        expected = peer()

        def error(result: uq.Inversion, expected: np.ndarray = expected) -> float:
            return np.abs(result.weights - expected).max() / expected.max()

        for who, invert in (("jaxuq", uq.invert), ("jaxuq, jitted", eqx.filter_jit(uq.invert))):
            yield measure(case, who, partial(invert, ensemble, box, bins=side), error=error)
        yield measure(case, "NumPy", peer)
    yield measure(
        f"`invert`, N = {n:,}, default bins",
        "jaxuq",
        partial(uq.invert, ensemble, box),
        error=lambda result: np.abs(result.mean() - 0.5).max(),
    )
    samples = jax.device_put(np.random.default_rng(1).normal(0.5, 0.1, (200, 2)))
    yield measure(
        f"`invert`, N = {n:,}, 200 samples",
        "jaxuq",
        partial(uq.invert, ensemble, samples),
        error=lambda result: np.abs(result.mean() - samples.mean(0)).max(),
    )


def _density_ratio(n: int, outputs: int) -> Iterator[Row]:
    u, rows = np.random.default_rng(0).normal(size=(n, outputs)), min(n, 3000)
    ensemble, observed = uq.Ensemble(u, u), uq.Normal(np.full(outputs, 0.2), 0.8)
    peer = partial(set_based.density_ratio, u, lambda u: np.asarray(observed.log_prob(u)), rows)
    case, expected = f"`density_ratio`, N = {n:,}, {outputs} outputs", peer()

    def error(result: uq.DensityRatio) -> float:
        return np.abs(result.weights[:rows] * result.expected_ratio * n / expected - 1).max()

    for who, update in (("jaxuq", uq.density_ratio), ("jaxuq, jitted", jax.jit(uq.density_ratio))):
        yield measure(case, who, partial(update, ensemble, observed), error=error)
    note = f"scaled from {rows:,} rows" if rows < n else ""
    yield measure(case, "SciPy `gaussian_kde`", peer, scale=n / rows, note=note)
