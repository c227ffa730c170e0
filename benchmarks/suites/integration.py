"""Error against model runs.

The oscillator on the unit disc with λ = 0.01. The error is the root mean square of the fitted
density less the one from a Gauss rule of 2¹⁸ nodes, relative to that density's own, averaged over
four seeds for the random methods.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jaxuq as uq
from benchmarks.harness import Row, measure
from jaxuq.problems import oscillator

LAM = 0.01


def run() -> Iterator[Row]:
    model, prior = oscillator.model(), uq.Ball(2)
    y, points = model(oscillator.TRUTH), prior.nodes(jax.random.key(9), 4096)

    def fit(ensemble: uq.Ensemble) -> uq.MomentFit:
        return uq.fit_moments(ensemble, y, lam=LAM)

    exact = fit(uq.cubature(model, prior, 512)).pdf(points)

    def error(method: Callable[[Any], uq.MomentFit]) -> float:
        fits = map(method, jax.random.split(jax.random.key(0), 4))
        return np.mean([np.linalg.norm(f.pdf(points) - exact) for f in fits]) / np.linalg.norm(
            exact
        )

    def methods(n: int) -> dict[str, Callable[[Any], uq.MomentFit]]:
        push = functools.partial(uq.push_forward, model, prior, n)
        return {
            "Sobol": lambda key: fit(push(key=key)),
            "cubature": lambda key: fit(uq.cubature(model, prior, int(n**0.5))),
            "Monte Carlo": lambda key: fit(push(key=key, method="monte_carlo")),
            "SGD, 256 nodes at a time": lambda key: uq.fit_stochastic(
                model, prior, y, lam=LAM, key=key, n=256, batch=256, steps=n // 256 - 1
            ),
        }

    for n in (2**12, 2**14, 2**16):
        for who, method in methods(n).items():
            call = functools.partial(method, jax.random.key(0))
            yield measure(f"{n:,} runs", who, call, error=lambda _, method=method: error(method))
