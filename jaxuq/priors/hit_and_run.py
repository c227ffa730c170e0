"""Hit-and-run in a convex body: many chains at once, each step along one rounded coordinate."""

import abc
import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxuq._checks import is_traced
from jaxuq._compiled import jit
from jaxuq._jax import matmul
from jaxuq.priors.base import Rows
from jaxuq.priors.star import Shape, Survey, survey

CHAINS = 4096
_MAX_ROUNDS = 60
# Directions enough to carry a volume to better than the chains' own error.
_EFFECTIVE = 10_000


class ConvexShape(Shape):
    @abc.abstractmethod
    def sweep(
        self, y: Float[Array, "d n"], key: PRNGKeyArray, radius: Array | None
    ) -> Float[Array, "d n"]:
        """Move each chain, a column, once along each axis, within `radius` of the centre."""


@jit
def _walk(shape: ConvexShape, y: Rows, key: PRNGKeyArray, radius: Any) -> Rows:
    """Sweep until the chains have forgotten where they were."""

    def sweep(index: Array, columns: Array) -> Array:
        return shape.sweep(columns, jax.random.fold_in(key, index), radius)

    return jax.lax.fori_loop(0, 8 + y.shape[1], sweep, y.T).T


def settled(shape: ConvexShape) -> tuple[ConvexShape, Rows]:
    """The shape, moved to its centroid and rounded, and chains that are uniform in it."""
    dim = len(shape.centre)
    y, calm = np.zeros((CHAINS, dim), shape.centre.dtype), 0
    for key in jax.random.split(jax.random.key(0), _MAX_ROUNDS):
        walked = np.asarray(_walk(shape, jax.device_put(y), key, None), float)
        mean, cov = walked.mean(0), np.atleast_2d(np.cov(walked.T))
        sizes = np.linalg.eigvalsh(cov) if np.isfinite(cov).all() else np.zeros(1)
        if sizes[0] <= 0:
            break
        lower = np.linalg.cholesky(cov)
        y = np.linalg.solve(lower, (walked - mean).T).T.astype(y.dtype)
        shape = shape.moved(
            shape.placed(mean.astype(y.dtype)), matmul(shape.factor, lower.astype(y.dtype))
        )
        noise = 1.05 + 4 * math.sqrt(dim / CHAINS)
        calm = calm + 1 if 1 / noise < sizes[0] and sizes[-1] < noise else 0
        if calm == 2:
            return shape, jax.device_put(y)
    raise ValueError(
        f"The set is unbounded, or too thin for {y.dtype}. An equality has no volume: use it to "
        "remove one input."
    )


def measured(shape: ConvexShape, y: Rows) -> Survey:
    """Survey the body. Where a few directions hold most of it, find its volume in shells.

    The chains give the share of the body inside ever smaller balls, until what is left is round
    enough to survey.
    """
    whole = part = survey(shape)
    log_share, rng, radius = 0.0, np.random.default_rng(0), None
    while part.effective < _EFFECTIVE:
        inner = np.asarray(y)
        norms = np.linalg.norm(inner, axis=1)
        smaller = np.array(np.quantile(norms, 0.25), y.dtype)
        shares = []
        for _ in range(4):
            y = _walk(shape, y, jax.random.key(rng.integers(2**31)), radius)
            shares.append(np.mean(np.linalg.norm(y, axis=1) <= smaller))
        log_share, radius = log_share + math.log(np.mean(shares)), smaller
        part = survey(shape, radius)
        y = jax.device_put(rng.choice(inner[norms <= radius], CHAINS))
        y = _walk(shape, y, jax.random.key(rng.integers(2**31)), radius)
    return whole._replace(log_mean=part.log_mean - log_share)


def draw(shape: ConvexShape, chains: Rows, key: PRNGKeyArray, n: int) -> Rows:
    """`n` draws, from chains that are uniform already and walk on between one draw and the next."""
    keys = jax.random.split(key, -(-n // CHAINS))
    if n < CHAINS:
        chains = jax.random.choice(jax.random.fold_in(keys[0], 2**31), chains, (n,), replace=False)
    shape, chains = jax.lax.stop_gradient((shape, chains))
    if is_traced(shape, chains, keys):
        blocks = jax.lax.scan(lambda y, key: _advance(shape, y, key), chains, keys)[1]
        return blocks.reshape(-1, chains.shape[1])[:n]
    blocks = []
    for index in range(len(keys)):  # In Python, so that Ctrl-C can stop it.
        chains, x = _advance(shape, chains, keys[index])
        blocks.append(np.asarray(x))
    return jax.device_put(np.vstack(blocks)[:n])


@jit
def _advance(shape: ConvexShape, y: Rows, key: PRNGKeyArray) -> tuple[Rows, Any]:
    y = _walk(shape, y, key, None)
    return y, shape.placed(y)
