"""The whole job.

Drawing nodes, solving the flow network on them and fitting its 20 means with λ = 10⁻³. The peer is
the paper's loop of SciPy RK45 solves at the paper's tolerances, with no fit. The error is the
largest in any readout of the first 200 nodes, against the matrix exponential.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import jaxuq as uq
from benchmarks.harness import Row, measure
from jaxuq.problems import flow

DTYPES = ("float64", "float32")
CHECKED = 200


def matrix(x: np.ndarray) -> np.ndarray:
    return np.array([[-1, 0, 0, 0], [1, -1 - x[4], 0, x[5]], [0, 1, 0, 0], [0, x[4], 0, -x[5]]])


def error(x: Any, u: Any) -> float:
    rows = np.asarray(x[:CHECKED], float)
    exact = [(expm(flow.TIMES[:, None, None] * matrix(row)) @ row[:4])[:, ::2] for row in rows]
    return np.abs(np.reshape(exact, (CHECKED, -1)) - np.asarray(u[:CHECKED])).max()


def rk45(x: np.ndarray) -> np.ndarray:
    rates = matrix(x)
    options = {"t_eval": flow.TIMES, "rtol": 1e-6, "atol": 1e-4}
    return solve_ivp(lambda t, v: rates @ v, (0, 10), x[:4], **options).y[::2].T.ravel()


def run() -> Iterator[Row]:
    key, model, prior = jax.random.key(0), flow.model(), flow.domain()
    y = flow.observations("A", jax.random.key(1))

    def job(key: Any, n: int, backend: Any = None) -> uq.MomentFit:
        ensemble = uq.push_forward(model, prior, n, key=key, backend=backend, progress=False)
        return uq.fit_moments(ensemble, y, lam=flow.LAM)

    def ours(n: int, who: str, call: Any = job, backend: Any = None) -> Row:
        return measure(
            f"N = {n:,}",
            who,
            lambda: call(key, n, backend),
            error=lambda fit: error(fit.ensemble.x, fit.ensemble.u),
        )

    for n in (10**4, 10**5, 10**6):
        yield ours(n, "jaxuq")
        yield ours(n, 'jaxuq, `backend="diffrax"`', backend="diffrax")
        if n == 10**4:
            yield ours(n, "jaxuq under jit", jax.jit(job, static_argnums=(1, 2)))
            x = np.asarray(prior.nodes(key, n), float)[:CHECKED]
            yield measure(
                f"N = {n:,}",
                "SciPy RK45 loop",
                lambda x=x: np.array([rk45(row) for row in x]),
                error=lambda u, x=x: error(x, u),
                scale=n / CHECKED,
                note=f"scaled from {CHECKED} solves",
            )
    if jax.config.read("jax_enable_x64"):
        yield Row("demo", "`python -m jaxuq`", first_s=demo_seconds(), note="with empty caches")


def demo_seconds() -> float:
    with tempfile.TemporaryDirectory() as folder:
        settings = {"JAXUQ_CACHE_DIR": folder, "PYTHONPATH": str(Path(uq.__file__).parents[1])}
        start = time.perf_counter()
        command = [sys.executable, "-m", "jaxuq"]
        subprocess.run(
            command, cwd=folder, env=os.environ | settings, check=True, capture_output=True
        )
        return time.perf_counter() - start
