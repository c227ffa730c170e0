"""Drawing nodes of a prior.

Each row draws scrambled Sobol points from a fresh seed and maps them onto the prior. SciPy's
`qmc.Sobol` is followed by the quickest NumPy code for that map, in float64 throughout. The error is
the root mean square, over the inputs, of the error in the nodes' mean, in standard deviations of
the prior. The 10-dimensional simplex is drawn by hit-and-run as a general polytope, beside the same
number of sweeps in NumPy.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special
from scipy.stats import qmc

import jaxuq as uq
from benchmarks.harness import Row, measure

DTYPES = ("float64", "float32")


class Case(NamedTuple):
    name: str
    prior: uq.Prior
    n: int
    mean: float
    peer: Callable[[int, int], np.ndarray]
    peer_name: str = "SciPy qmc.Sobol"


def _unit(n: int, dim: int) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):  # It asks for a power of two.
        return qmc.Sobol(dim, seed=0).random(n)


def _box(n: int, dim: int) -> np.ndarray:
    x = _unit(n, dim)
    x *= np.full(dim, 2.0)
    x += np.ones(dim)
    return x


def _log_box(n: int, dim: int) -> np.ndarray:
    x = _box(n, dim)
    return np.exp(x, out=x)


def _normal(n: int, dim: int) -> np.ndarray:
    x = _unit(n, dim)
    return special.ndtri(x, out=x)


def _ball(n: int, dim: int) -> np.ndarray:
    unit = _unit(n, dim + 1)
    x = special.ndtri(unit[:, 1:])
    x *= (unit[:, 0] ** (1 / dim) / np.sqrt(np.einsum("nd,nd->n", x, x)))[:, None]
    return x


def _in_simplex(n: int, dim: int) -> np.ndarray:
    x = _unit(int(1.02 * n * math.factorial(dim)), dim)
    return x[x @ np.ones(dim) <= 1][:n]


def _hit_and_run(n: int, dim: int) -> np.ndarray:
    rng, faces = np.random.default_rng(0), np.vstack([-np.eye(dim), np.ones(dim)])
    x, blocks = rng.dirichlet(np.ones(dim + 1), 4096).T[:dim].copy(), []
    slack = np.eye(dim + 1)[:, -1:] - faces @ x
    for _ in range(-(-n // 4096)):
        for axis in list(range(dim)) * (8 + dim):
            rates = faces[:, axis, None] / slack
            low, high = 1 / rates.min(0), 1 / rates.max(0)
            move = low + (high - low) * rng.random(4096)
            x[axis] += move
            slack -= faces[:, axis, None] * move
        blocks.append(x.T.copy())
    return np.vstack(blocks)[:n]


def _cases() -> Iterator[Case]:
    log_box, log_mean = uq.LogBox(math.e, math.e**3), (math.e**3 - math.e) / 2
    yield Case("Box", uq.Box(np.ones(3), 3), 1000, 2, _box)
    yield Case("Box", uq.Box(np.ones(3), 3), 10**6, 2, _box)
    yield Case("Product of LogBoxes", uq.Product(*[log_box] * 7), 300_001, log_mean, _log_box)
    yield Case("LogBox", uq.LogBox(np.full(98, math.e), math.e**3), 10**5, log_mean, _log_box)
    yield Case("Normal", uq.Normal(np.zeros(10)), 10**5, 0, _normal)
    yield Case("Ball", uq.Ball(3), 10**5, 0, _ball)
    yield Case("Ball", uq.Ball(20), 10**5, 0, _ball)
    below_plane = uq.Truncated(uq.Box(np.zeros(3), 1), where=lambda x: x.sum() <= 1)
    yield Case("simplex by rejection from a box", below_plane, 10**5, 1 / 4, _in_simplex)
    yield Case("simplex as a Polytope", uq.Polytope(np.ones(3), 1, 0), 10**5, 1 / 4, _in_simplex)
    simplex = uq.Polytope(np.ones(10), 1, 0)
    yield Case("simplex as a Polytope", simplex, 20_000, 1 / 11, _hit_and_run, "NumPy hit-and-run")


def _rows(case: Case) -> Iterator[Row]:
    prior, n, key = case.prior, case.n, jax.random.key(0)
    name = f"{case.name}, d = {prior.dim}, n = {n:,}"

    def error(x: Any) -> float:
        x = np.asarray(x, float)
        return math.sqrt(np.mean(((x.mean(0) - case.mean) / x.std(0)) ** 2))

    jitted = jax.jit(lambda prior, key: prior.nodes(key, n))
    yield measure(name, "jaxuq", lambda: prior.nodes(key, n), error=error)
    yield measure(name, "jaxuq, jitted", lambda: jitted(prior, key), error=error)
    yield measure(name, case.peer_name, lambda: case.peer(n, prior.dim), error=error)


def run() -> Iterator[Row]:
    for case in _cases():
        yield from _rows(case)
