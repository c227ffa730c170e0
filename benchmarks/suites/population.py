"""Fitting a population.

Each time includes the search, the intervals and their table. The studies are those of
[the evidence](population-evidence.md), with the noise unknown. In the snapshot study both libraries
fit exponential growth to 100 cells at each of 6 times, and the notes give their 90% intervals.
chi's one short chain starts at the truth.
"""

import importlib.util
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxuq as uq
from benchmarks import filter_peer, studies
from benchmarks.harness import Row, measure, skipped

DTYPES = ("float64", "float32")


def run() -> Iterator[Row]:
    problem = studies.metabolite()
    for n in (12, 2000):
        data = studies.as_means(studies.readings(problem, "lognormal", n, True, 0))
        yield measure(
            f"6-input ODE, means and SDs, n = {n:,}", "jaxuq", partial(fit, problem, data)
        )
    data = studies.as_table(problem, studies.readings(problem, "lognormal", 100, True, 0), True)
    yield measure("6-input ODE, 100 subjects' readings", "jaxuq", partial(fit, problem, data))
    problem = studies.oral()
    data = studies.as_table(problem, studies.readings(problem, "bimodal", 2000, False, 0), False)
    yield measure("3-input ODE, two kinds of cell, n = 2,000", "jaxuq", partial(fit, problem, data))

    data = studies.as_means(studies.readings(problem, "lognormal", 12, True, 0), relative_noise=0.1)
    for n in (10**4, 10**5):
        ensemble = uq.push_forward(problem.model, problem.prior, n, key=jax.random.key(0))
        case, learn = f"`fit_moments` on a summary, N = {n:,}", partial(weights, ensemble)
        yield measure(case, "learnt reference", partial(learn, data))
        yield measure(case, "learnt reference, under `jit`", partial(jax.jit(learn), data))
        yield measure(case, '`reference="prior"`', partial(learn, data, reference="prior"))
    if jax.config.jax_enable_x64:
        yield from beside_chi()


def fit(problem: studies.Problem, data: uq.Summary) -> Any:
    return uq.fit_population(problem.model, problem.prior, data, key=jax.random.key(0)).table()


def weights(ensemble: uq.Ensemble, data: uq.Summary, **options: Any) -> Any:
    return uq.fit_moments(ensemble, data, **options).weights


def beside_chi() -> Iterator[Row]:
    case, values = "Snapshots of growth", filter_peer.snapshots()
    row = measure(case, "jaxuq", partial(filter_peer.by_jaxuq, values))
    row.note = described(filter_peer.by_jaxuq(values))
    yield row
    if importlib.util.find_spec("chi") is None:
        yield skipped(case, "chi", "it is not installed")
        return
    start, limits = time.perf_counter(), filter_peer.by_chi(values)
    yield Row(case, "chi, filter inference", time.perf_counter() - start, note=described(limits))


def described(limits: np.ndarray) -> str:
    spans = [f"{low:.3g}–{high:.3g}" for low, high in limits]
    return f"typical {', '.join(spans[:2])}; spread {', '.join(spans[2:])}"
