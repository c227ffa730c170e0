"""Stiff solves: error against time.

The 98 propane reactions, with each rate over a factor of 100 either way. Every solver runs at
several tolerances, with `atol` a millionth of `rtol`, and its time is interpolated on logarithmic
axes to the same measured error. Errors are as in the ensembles suite. Times are for 10,000 solves,
scaled from fewer. jaxuq and numbalsoda use every core. Kvaerno5 is vmapped, and its failed solves
are left out of its error. Radau is a Python loop on one core, with a compiled field and Jacobian.
The curves are drawn in `benchmarks/output/stiff.png`.
"""

import functools
import importlib.util
import os
import tempfile
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure
from scipy.integrate import solve_ivp

import jaxuq as uq
from benchmarks import ode_models
from benchmarks.harness import OUTPUT, Row, skipped
from benchmarks.ode_peers import Peer, Reference, numbalsoda_peer, vmapped_diffrax
from jaxuq.problems import propane

N, ERROR = 10_000, 1e-7
TITLE = f"propane, N = {N:,}, at an error of {ERROR:.0e}"


class Curve(NamedTuple):
    errors: np.ndarray
    seconds: np.ndarray
    compiling: float

    def seconds_at(self, error: float) -> float:
        order = np.argsort(self.errors)
        logs = np.log(self.errors[order]), np.log(self.seconds[order])
        return float(np.exp(np.interp(np.log(error), *logs)))


def run() -> Iterator[Row]:
    if not importlib.util.find_spec("numba"):
        yield skipped(TITLE, "jaxuq", "Numba, which the reference needs, is not installed")
        return
    case = ode_models.propane()
    x = case.prior.nodes(jax.random.key(0), 2048)
    reference, curves = Reference(case, x), {}
    few = len(reference.x)
    contenders: list[tuple[str, Peer, int, tuple[float, ...]]] = [
        ("jaxuq", ours(case, "fused"), 2048, (1e-4, 1e-6, 1e-8)),
        ('jaxuq, `backend="diffrax"`', ours(case, "diffrax"), 256, (1e-4, 1e-6, 1e-8)),
        (*vmapped_diffrax(case, max_steps=10_000), few, (1e-4, 1e-5, 1e-6)),
        ("SciPy Radau loop", radau(case), few, (1e-4, 1e-6, 1e-7)),
    ]
    if importlib.util.find_spec("numbalsoda"):
        contenders.append(("numbalsoda", numbalsoda_peer(case, "lsoda"), 256, (1e-5, 1e-7, 1e-9)))
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JAXUQ_CACHE_DIR"] = folder
        for who, solve, rows, rtols in contenders:
            curves[who] = curve = trace_curve(solve, x[:rows], rtols, reference)
            seconds, error = (
                curve.seconds_at(ERROR),
                np.clip(ERROR, *np.sort(curve.errors)[[0, -1]]),
            )
            note = f"scaled from {rows:,} solves; compiles in {curve.compiling:.1f} s"
            yield Row(TITLE, who, seconds, seconds + curve.compiling, float(error), note=note)
    if "numbalsoda" not in curves:
        yield skipped(TITLE, "numbalsoda", "not installed")
    draw(curves).savefig(OUTPUT / "stiff.png", dpi=130)


def ours(case: ode_models.Case, backend: Any) -> Peer:
    model = functools.cache(lambda rtol: propane.model(rtol=rtol, atol=rtol * case.floor))
    return lambda x, rtol: uq.push_forward(model(rtol), x, backend=backend, progress=False).u


def radau(case: ode_models.Case) -> Peer:
    import numba

    loops, derivative = numba.njit(case.loops), jax.jit(propane.network().field.jacobian)

    def field(t: float, y: np.ndarray, row: np.ndarray) -> np.ndarray:
        slope = np.empty(len(y))
        loops(t, y, slope, row)
        return slope

    def jacobian(t: float, y: np.ndarray, row: np.ndarray) -> np.ndarray:
        return np.asarray(derivative(0.0, y, row))

    def solve(x: Any, rtol: float) -> np.ndarray:
        options = {"jac": jacobian, "rtol": rtol, "atol": rtol * case.floor}
        span, x = (0.0, case.ts[-1]), np.array(x)
        solves = [
            solve_ivp(field, span, case.y0, "Radau", case.ts, args=(row,), **options) for row in x
        ]
        return np.array([solution.y[case.observed].T.ravel() for solution in solves])

    return solve


def trace_curve(solve: Peer, x: Any, rtols: tuple[float, ...], reference: Reference) -> Curve:
    """Time each tolerance, taking the faster of two calls."""
    errors, times = [], []
    for rtol in rtols:
        times.append([])
        for _ in range(2):
            started = time.perf_counter()
            u = jax.block_until_ready(solve(x, rtol))
            times[-1].append(time.perf_counter() - started)
        errors.append(reference.error(u))
    compiling = max(times[0][0] - times[0][1], 0)
    return Curve(np.array(errors), np.min(times, 1) * N / len(x), compiling)


def draw(curves: dict[str, Curve]) -> Figure:
    figure = Figure(figsize=(7.5, 5), layout="constrained")
    axes = figure.subplots()
    for who, curve in curves.items():
        axes.loglog(curve.seconds, curve.errors, "o-", label=who)
    axes.axhline(ERROR, color="0.6", linestyle=":")
    axes.set(xlabel=f"seconds for {N:,} solves", ylabel="relative error")
    axes.set_title("Propane pyrolysis, on a stand-in mechanism of 98 reactions")
    figure.legend(loc="outside lower center", ncols=3)
    return figure
