"""The moment fit.

`fit_moments` on the flow network's 20 readouts with λ = 10⁻³, including whitening and the result.
The error is the sum of absolute differences from the weights that Clarabel gives at tolerances of
1e-12, or Newton's method where Clarabel is not run. Clarabel's time is its own, without cvxpy's.
empirical_calibration is given our misfit as its `l2_norm`, which makes its problem ours. Whether it
converges depends on rounding, so it is timed on an order of the nodes that it solves, if any.
"""

import importlib.util
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax

import jaxuq as uq
from benchmarks.harness import Row, measure, skipped
from jaxuq.problems import flow

DTYPES = ("float64", "float32")
ORDERS = 40


def clarabel(u: np.ndarray, y: np.ndarray, **tolerances: float) -> tuple[np.ndarray, float]:
    import cvxpy as cp

    density = cp.Variable(len(u), nonneg=True)
    misfit = cp.sum_squares(u.T @ density / len(u) - y)
    objective = cp.sum_squares(density) / (2 * len(u)) + misfit / (2 * flow.LAM)
    problem = cp.Problem(cp.Minimize(objective), [cp.sum(density) == len(u)])
    problem.solve(cp.CLARABEL, **tolerances)
    return density.value / len(u), problem.solver_stats.solve_time


def run() -> Iterator[Row]:
    y = flow.observations("A", jax.random.key(1))
    for n in (10**3, 10**4, 10**5, 10**6):
        yield from compare(
            uq.push_forward(flow.model(), flow.domain(), n, key=jax.random.key(0)), y
        )


def compare(ensemble: uq.Ensemble, y: Any) -> Iterator[Row]:
    n, u = len(ensemble.u), np.asarray(ensemble.u, float)
    case, with_peers = f"N = {n:,}", n in (10**4, 10**5) and jax.config.read("jax_enable_x64")
    has_cvxpy = importlib.util.find_spec("cvxpy") is not None
    best = []

    def error(weights: Any) -> float:
        if not best and has_cvxpy and n <= 10**4:
            tight = dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), 1e-12)
            best.append(clarabel(u, np.asarray(y, float), **tight)[0])
        elif not best:
            best.append(np.asarray(weights))
        return np.abs(np.asarray(weights) - best[0]).sum()

    def fit(ensemble: uq.Ensemble, solver: Any = None) -> Any:
        return uq.fit_moments(ensemble, y, lam=flow.LAM, solver=solver).weights

    yield measure(case, "jaxuq", lambda: fit(ensemble), error=error if n <= 10**5 else None)
    jitted = jax.jit(fit)
    yield measure(case, "jaxuq under jit", lambda: jitted(ensemble))
    if not with_peers:
        return
    solvers = {
        "`nesterov()`": uq.nesterov(),
        "`sgd()`": uq.sgd(),
        "`optax.adam(0.1)`": optax.adam(0.1),
    }
    for who, solver in solvers.items():
        yield measure(
            case, f"jaxuq, {who}", lambda solver=solver: fit(ensemble, solver), error=error
        )
    if has_cvxpy:
        runs = [clarabel(u, np.asarray(y)) for _ in range(3 if n == 10**4 else 1)]
        yield Row(case, "Clarabel", np.median([run[1] for run in runs]), error=error(runs[0][0]))
    else:
        yield skipped(case, "Clarabel", "cvxpy is not installed")
    yield calibration(case, u, np.asarray(y), np.linalg.norm(best[0] @ u - y), error)


def calibration(case: str, u: np.ndarray, y: np.ndarray, misfit: Any, error: Any) -> Row:
    who = "empirical_calibration"
    if not importlib.util.find_spec(who):
        return skipped(case, who, "not installed")
    import empirical_calibration

    def calibrate(rows: np.ndarray) -> np.ndarray:
        return empirical_calibration.calibrate(rows, y[None], l2_norm=float(misfit))[0]

    random = np.random.default_rng(0)
    orders = [random.permutation(len(u)) for _ in range(ORDERS if len(u) <= 10**4 else 3)]
    solved = [order for order in orders if error(calibrate(u[order])[order.argsort()]) < 1e-3]
    order = (solved or orders)[0]
    rows, note = u[order], f"solves {len(solved)} of {len(orders)} orders of the nodes"
    return measure(
        case, who, lambda: calibrate(rows), error=lambda w: error(w[order.argsort()]), note=note
    )
