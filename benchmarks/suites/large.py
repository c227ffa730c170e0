"""Stiff models of 1,000 states.

The Brusselator with diffusion on a line of 500 points, and Fisher's equation on a 32 × 32 grid,
whose factorisation fills in. The error is as in the ensembles suite, on two nodes, against SciPy's
BDF at a tolerance of 1e-11. SciPy has a vectorised field and an analytic sparse Jacobian. It is
timed on one core, and its time is divided by the number of cores. The first call has an empty disk
cache.
"""

import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse
from scipy.integrate import solve_ivp

import jaxuq as uq
from benchmarks.harness import Row, empty_kernel_cache, measure
from benchmarks.ode_peers import Reference, against_target, at_equal_error, gain

N, TIMES = 128, np.arange(1.0, 11)


class Grid(NamedTuple):
    """`field(y, x, xp)` works on the arrays of NumPy or of JAX."""

    name: str
    field: Callable[[Any, Any, Any], Any]
    jacobian: Callable[[np.ndarray, np.ndarray], Any]
    y0: np.ndarray
    prior: Any

    def by_scipy(self, x: Any, rtol: float) -> np.ndarray:
        def solve(row: np.ndarray) -> np.ndarray:
            options = {"jac": lambda t, y: self.jacobian(y, row), "rtol": rtol, "atol": rtol / 100}
            solution = solve_ivp(
                lambda t, y: self.field(y, row, np),
                (0, TIMES[-1]),
                self.y0,
                "BDF",
                TIMES,
                **options,
            )
            return solution.y[::100].T.ravel()

        return np.array(list(map(solve, np.asarray(x))))


def second_differences(points: int) -> Any:
    return (points + 1) ** 2 * sparse.diags([1.0, -2.0, 1.0], [-1, 0, 1], (points, points))


def brusselator(points: int = 500) -> Grid:
    diffusion = sparse.block_diag([second_differences(points)] * 2, "csc")

    def field(y: Any, x: Any, xp: Any) -> Any:
        (u, v), (a, b, rate) = y.reshape(2, points), x
        du, dv = (
            rate * (points + 1) ** 2 * xp.diff(xp.concatenate([edge[None], w, edge[None]]), 2)
            for w, edge in ((u, a), (v, b))
        )
        return xp.concatenate([a + u * u * v - (b + 1) * u + du, b * u - u * u * v + dv])

    def jacobian(y: np.ndarray, x: np.ndarray) -> Any:
        (u, v), (_, b, rate) = y.reshape(2, points), x
        bands = b - 2 * u * v, np.append(2 * u * v - b - 1, -u * u), u * u
        return rate * diffusion + sparse.diags(bands, [-points, 0, points], format="csc")

    y0 = np.append(1 + np.sin(2 * np.pi * np.arange(1, points + 1) / (points + 1)), [3.0] * points)
    return Grid("Brusselator", field, jacobian, y0, uq.Box([0.8, 2.5, 0.01], [1.2, 3.5, 0.05]))


def fisher(side: int = 32) -> Grid:
    diffusion = sparse.kronsum(*[second_differences(side)] * 2, "csc")

    def field(y: Any, x: Any, xp: Any) -> Any:
        u = xp.pad(y.reshape(side, side), 1)
        around = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]).ravel()
        return x[0] * y * (1 - y) + x[1] * (side + 1) ** 2 * (around - 4 * y)

    def jacobian(y: np.ndarray, x: np.ndarray) -> Any:
        return x[1] * diffusion + sparse.diags(x[0] * (1 - 2 * y), format="csc")

    bump = np.exp(-((np.linspace(0, 1, side) - 0.3) ** 2) / 0.05)
    y0, prior = 0.1 * np.outer(bump, bump).ravel(), uq.Box([6.0, 0.15], [9.0, 0.25])
    return Grid("Fisher (held out)", field, jacobian, y0, prior)


class Tight(Reference):
    def __init__(self, grid: Grid, x: Any) -> None:
        self.x, self.u = x[:2], grid.by_scipy(x[:2], 1e-11)


def run() -> Iterator[Row]:
    gains = []
    with empty_kernel_cache():
        for grid in (brusselator(), fisher()):
            ours, peer = compare(grid)
            gains.append(gain(ours, peer))
            yield from (ours, peer)
    yield against_target("geometric mean", "against SciPy", gains, 4)


def compare(grid: Grid) -> tuple[Row, Row]:
    x, title = grid.prior.nodes(jax.random.key(0), N), f"{grid.name}, {grid.y0.size:,} states"
    model = uq.ODEModel(
        lambda t, y, x: grid.field(y, x, jnp), grid.y0, TIMES, observe=lambda ys, x: ys[:, ::100]
    )
    reference, title = Tight(grid, x), f"{title}, N = {N}"
    ours = measure(
        title, "jaxuq", lambda: uq.push_forward(model, x, progress=False).u, error=reference.error
    )
    peer = at_equal_error(title, "SciPy BDF", grid.by_scipy, x, reference, ours.error or 0, rows=4)
    peer.warm_s, peer.first_s = (peer.warm_s or 0) / (os.cpu_count() or 1), None
    return ours, peer
