"""The bootstrap.

The dosing study on 10⁴ nodes, with 200 replicates, each fitted twice. Beside it are as many fits of
resampled data, at the same λ, each from the start under `jit`. The target is five times their
speed.
"""

from collections.abc import Iterator
from itertools import cycle
from typing import Any

import jax

import jaxuq as uq
from benchmarks.harness import Row, measure
from jaxuq.problems import pharmacokinetics as study

DTYPES = ("float64", "float32")
FITS, TIMED = 400, 40


def run() -> Iterator[Row]:
    key = jax.random.key(0)
    ensemble = uq.push_forward(study.model(), study.prior(), 10**4, key=key)
    for reference in ("learnt", "prior"):
        yield from compare(ensemble, study.study(key), reference, key)


def compare(ensemble: uq.Ensemble, data: uq.Summary, reference: Any, key: Any) -> Iterator[Row]:
    case, fit = f'`reference="{reference}"`', uq.fit_moments(ensemble, data, reference=reference)

    @jax.jit
    def again(ensemble: uq.Ensemble, key: Any, lam: Any) -> Any:
        moved = data.resampled(key)
        return uq.fit_moments(ensemble, moved, lam=lam, reference=reference, throw=False).mean()

    keys, note = list(jax.random.split(key, TIMED)), f"target 5×; scaled from {TIMED} fits"
    yield measure(case, "`bootstrap`", lambda: uq.bootstrap(fit, key=key))
    lams = [None] if reference == "learnt" else [fit.lam, fit.lam.clip(max=1) / 100]
    again(ensemble, key, lams[0])
    loop = lambda: [again(ensemble, *pair) for pair in zip(keys, cycle(lams))]  # noqa: E731
    yield measure(case, "a loop of fits", loop, scale=FITS / TIMED, note=note)
