"""Simulators, emulators and noisy inversion.

The simulator is a damped oscillation with four inputs, read at 60 times. An emulator's error is the
worst output's root-mean-square error on new runs, over its SD. An inversion's is the largest
relative error in an input's SD, for 200 specimens. The times of running show the cost of the
executor and the checkpoint, since this simulator takes microseconds.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from typing import Any

import jax
import numpy as np
from scipy.interpolate import RBFInterpolator

import jaxuq as uq
from benchmarks.harness import Row, measure, skipped

DTYPES = ("float32",)
TIMES = np.linspace(0.1, 6, 60)
LOWER, UPPER = np.array([1, 0.1, 1, 0]), np.array([3, 0.8, 2.5, 1.0])


def simulator(x: np.ndarray) -> np.ndarray:
    size, damping, frequency, level = x.T[..., None]
    wave = size * np.exp(-damping * TIMES) * np.cos(frequency * TIMES)
    return wave + level * (1 - np.exp(-TIMES / 2))


def run() -> Iterator[Row]:
    prior, key, rng = uq.Box(LOWER, UPPER), jax.random.key(0), np.random.default_rng(0)
    with ThreadPoolExecutor(2) as pool:
        push = partial(uq.push_forward, simulator, prior, key=key, executor=pool)
        runs, few = push(1024), push(256)
        x = np.asarray(runs.x, float)
        yield measure("1,024 runs on two threads", "jaxuq", partial(push, 1024))
        yield measure("1,024 runs on two threads", "`map`", lambda: list(pool.map(simulator, x)))
    yield from _emulators(few, rng.uniform(LOWER, UPPER, (4096, 4)))
    truth = LOWER + (UPPER - LOWER) * rng.beta([8, 4, 10, 6], [8, 10, 6, 4], (200, 4))
    for noise in (0.05, 0.25):
        yield measure(
            f"`invert`, 1,024 runs, noise {noise}",
            "jaxuq",
            partial(uq.invert, runs, rng.normal(simulator(truth), noise), noise=noise),
            error=lambda result: abs(result.std() / truth.std(0) - 1).max(),
        )


def _emulators(runs: uq.Ensemble, new: np.ndarray) -> Iterator[Row]:
    case, truth = "Emulate 256 runs, and predict 4,096", simulator(new)
    u, (x, at) = np.asarray(runs.u, float), ((a - LOWER) / (UPPER - LOWER) for a in (runs.x, new))

    def error(found: Any) -> float:
        return np.max(np.sqrt(np.mean((found - truth) ** 2, 0)) / truth.std(0))

    def gaussian_process() -> np.ndarray:
        from sklearn.gaussian_process import GaussianProcessRegressor, kernels

        kernel = kernels.ConstantKernel() * kernels.RBF(np.full(4, 0.5), (0.1, 1000))
        process = GaussianProcessRegressor(kernel, alpha=1e-8, normalize_y=True)
        return process.fit(x, u).predict(at)

    yield measure(case, "jaxuq", lambda: uq.push_forward(uq.emulate(runs), new).u, error=error)
    quintic = partial(RBFInterpolator, x, u, kernel="quintic")
    yield measure(case, "SciPy `RBFInterpolator`, quintic", lambda: quintic()(at), error=error)
    who = "scikit-learn's Gaussian process"
    if find_spec("sklearn"):
        yield measure(case, who, gaussian_process, error=error)
    else:
        yield skipped(case, who, "not installed")
