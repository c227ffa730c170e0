"""The rest of the workflow.

On the dosing study. pandas and NumPy are given the bare job, with none of jaxuq's checks or
statistics: the mean, SD and count of each group, and the arrays alone.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jaxuq as uq
from benchmarks.harness import Row, measure
from jaxuq.problems import pharmacokinetics as study

DTYPES = ("float64", "float32")


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        for n in (10**3, 10**5):
            yield from at_size(n, Path(folder))


def at_size(n: int, folder: Path) -> Iterator[Row]:
    key, table, saved = jax.random.key(0), folder / "study.csv", folder / "fit.npz"
    readings = np.random.default_rng(0).lognormal(size=n)
    pd.DataFrame({"time": np.resize(study.TIMES, n), "conc": readings}).to_csv(table, index=False)
    case = f"`read_measurements`, {n:,} rows"
    yield measure(case, "jaxuq", lambda: uq.read_measurements(table))
    yield measure(
        case, "pandas", lambda: pd.read_csv(table).groupby("time").agg(["mean", "std", "size"])
    )

    ensemble, later = uq.push_forward(study.model(), study.prior(), n, key=key), study.model(48.0)
    fit = uq.fit_moments(ensemble, study.study(key))
    case, arrays = f"`save`, N = {n:,}", (ensemble.x, ensemble.u, ensemble.weights, fit.weights)
    yield measure(case, "jaxuq", lambda: uq.save(saved, fit))
    yield measure(case, "NumPy", lambda: np.savez(folder / "arrays.npz", *arrays))
    for name, call in {
        "load": lambda: uq.load(saved),
        "predict": lambda: uq.predict(fit, later).mean(),
        "jacobians": lambda: uq.jacobians(ensemble),
        "total_variation": lambda: uq.total_variation(fit, fit.prior, n=n, key=key),
    }.items():
        yield measure(f"`{name}`, N = {n:,}", "jaxuq", call)
    if n <= 10**3:
        a, b = (ensemble.x[:500], ensemble.x[500:])
        for metric in (uq.discrepancy, uq.prokhorov):
            yield measure(
                f"`{metric.__name__}`, 500 points each", "jaxuq", lambda f=metric: f(a, b)
            )
