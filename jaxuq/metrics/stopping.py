"""The stopping rule that Pilosov proposes: double N until successive solutions agree."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxuq._checks import as_count, as_key, as_scalar
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.ensemble.push_forward import push_forward
from jaxuq.metrics.densities import hellinger
from jaxuq.models.base import ModelLike
from jaxuq.priors.base import Prior
from jaxuq.results.distribution import Distribution


class Convergence(NamedTuple):
    """The last `result`, each N tried, and the Hellinger distance at each doubling."""

    result: Distribution
    sizes: tuple[int, ...]
    distances: Float[Array, " doublings"]
    converged: bool


def double_until_stable(
    solve: Callable[[Ensemble], Distribution],
    model: ModelLike,
    prior: Prior,
    *,
    tolerance: Any,
    key: PRNGKeyArray,
    n: Any = 1024,
    max_n: Any = 2**20,
    throw: bool = True,
) -> Convergence:
    """Double the nodes until `solve(ensemble)` moves by at most `tolerance` in Hellinger distance.

    Earlier nodes are kept, so the model runs once on each node of the last ensemble. Reaching
    `max_n` first is an error, unless `throw` is false. Eager only.
    """
    if not callable(solve):
        raise TypeError(f"`solve` must be a function of an ensemble, but is {solve!r}.")
    if not isinstance(prior, Prior):
        raise TypeError(f"`prior` must be a prior, but is a {type(prior).__name__}.")
    if not 0 < (tolerance := float(as_scalar(tolerance, "tolerance"))) < 1:
        raise ValueError(f"`tolerance` must lie between 0 and 1, but is {tolerance}.")
    n = as_count(n, "n")
    max_n = as_count(max_n, "max_n", minimum=2 * n)
    nodes_key, points_key = jax.random.split(as_key(key))
    ensemble = push_forward(model, prior, n, key=nodes_key)
    result, sizes, distances = solve(ensemble), [n], []
    while 2 * sizes[-1] <= max_n and not (distances and distances[-1] <= tolerance):
        ensemble = _doubled(ensemble, model, prior, nodes_key)
        previous, result = result, solve(ensemble)
        sizes.append(len(ensemble.x))
        distances.append(float(hellinger(previous, result, n=2**15, key=points_key)))
    if throw and distances[-1] > tolerance:
        raise RuntimeError(
            f"At {sizes[-1]:,} nodes the solution still moves by {distances[-1]:.3g} in Hellinger "
            f"distance. Raise `max_n` or `tolerance`, or pass `throw=False`."
        )
    return Convergence(result, tuple(sizes), jnp.array(distances), distances[-1] <= tolerance)


def _doubled(ensemble: Ensemble, model: ModelLike, prior: Prior, key: PRNGKeyArray) -> Ensemble:
    n = len(ensemble.x)
    if prior.uniform_on_cube:
        x = prior.nodes(key, 2 * n)[n:]  # The same Sobol sequence, continued.
    else:
        x = prior.sample(jax.random.fold_in(key, n), n)
    parts = ensemble, push_forward(model, x)
    u = jnp.vstack([part.u for part in parts])
    return Ensemble(jnp.vstack([ensemble.x, x]), u, prior=prior, model=model)
