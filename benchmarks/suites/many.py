"""Many averages.

`fit_moments` on 10⁴ nodes, with error bars and λ = 10. "Curves" reads an oral dose of three inputs
at m times, so its columns are nearly collinear. "Thresholds" are the shares of a population beyond
m random planes, which are far less so. The target at 2,000 averages is five times the speed of
`newton()`. The error is the sum of absolute differences between the two sets of weights.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import jaxuq as uq
from benchmarks.harness import Row, measure

NODES = 10**4


def curves(x: np.ndarray, m: int) -> np.ndarray:
    (ka, ke, volume), times = (x[:, [i]] for i in range(3)), np.linspace(0.1, 24, m)
    return (np.exp(-0.02 * 10**ke * times) - np.exp(-0.5 * 20**ka * times)) / (0.1 * 20**volume)


def thresholds(x: np.ndarray, m: int) -> np.ndarray:
    normals = np.random.default_rng(1).normal(size=(4, m))
    return 1.0 * ((x - 0.45) @ normals[:3] > 0.2 * normals[3])


def run() -> Iterator[Row]:
    for model, m in ((curves, 300), (thresholds, 300), (curves, 2000), (curves, 5000)):
        yield from compare(model, m)


def compare(model: Any, m: int) -> Iterator[Row]:
    rng, case = np.random.default_rng(0), f"{model.__name__}, m = {m:,}"
    x, readings = rng.random((NODES, 3)), model(0.45 + 0.12 * rng.normal(size=(4000, 3)), m)
    ensemble, sigma = uq.Ensemble(x, model(x, m)), readings.std(0) / 10 + 1e-3
    y = readings.mean(0) + sigma * rng.normal(size=m)

    def fit(solver: Any = None) -> Any:
        return uq.fit_moments(ensemble, y, sigma=sigma, lam=10.0, solver=solver).weights

    yield measure(case, "jaxuq", fit)
    if m <= 2000:
        default, note = np.asarray(fit()), "target 5×" * (m == 2000)
        error = lambda weights: np.abs(weights - default).sum()  # noqa: E731
        yield measure(case, "jaxuq, `newton()`", partial(fit, uq.newton()), error=error, note=note)
