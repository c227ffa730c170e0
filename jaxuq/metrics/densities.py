"""Distances between densities: Algorithm 2 of Pilosov's report, with importance sampling."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxuq._checks import as_count, as_key, is_traced, require
from jaxuq._compiled import jit
from jaxuq._jax import divide, safe_sqrt
from jaxuq.metrics.points import (
    EvaluationPoints,
    Weighed,
    as_measure,
    evaluation_points,
    log_density,
    masses_of,
)
from jaxuq.priors.base import Prior
from jaxuq.priors.proposal import REPLICATES

Measure = Prior | Weighed
Scalar = Float[Array, ""]
Terms = Callable[[Array, Array], Array]

_MAX_POINTS_ADDED = 2**23
# A measure must rest on this many effective points, or on 1% of those asked for if that is fewer.
_FEWEST_POINTS = 100


class Estimate(NamedTuple):
    """A Monte Carlo estimate and its standard error."""

    value: Scalar
    error: Scalar


def hellinger(
    a: Measure,
    b: Measure,
    *,
    n: Any = 100_000,
    key: PRNGKeyArray | None = None,
    squared: bool = False,
    points: EvaluationPoints | None = None,
    error: bool = False,
) -> Any:
    """The Hellinger distance between two results or priors: the root of ½∫(√f - √g)², in [0, 1].

    Args:
        a, b: Results or priors, or a measure already evaluated by `points.weigh`.
        n, key: How many points to draw from a mixture that covers both, and with what key.
        squared: Leave out the root. Only the squared distance has a derivative at zero.
        points: Points from `evaluation_points`, to use in place of `n` and `key`.
        error: Return an `Estimate` of the value and its Monte Carlo standard error.
    """
    value, spread = _compare(_hellinger_terms, a, b, n, key, points, error)
    if not squared:
        value = _root(value)
        spread = None if spread is None else _root(value**2 + spread) - value
    return value if spread is None else Estimate(value, spread)


def total_variation(
    a: Measure,
    b: Measure,
    *,
    n: Any = 100_000,
    key: PRNGKeyArray | None = None,
    points: EvaluationPoints | None = None,
    error: bool = False,
) -> Any:
    """The total variation distance ½∫|f - g|, in [0, 1]. The arguments are `hellinger`'s."""
    value, spread = _compare(_variation_terms, a, b, n, key, points, error)
    return value if spread is None else Estimate(value, spread)


_root = jit(safe_sqrt)


def _hellinger_terms(f: Array, g: Array) -> Array:
    return (safe_sqrt(f) - safe_sqrt(g)) ** 2


def _variation_terms(f: Array, g: Array) -> Array:
    return jnp.abs(f - g)


def _compare(
    terms: Terms, a: Any, b: Any, n: Any, key: Any, points: Any, error: bool
) -> tuple[Scalar, Scalar | None]:
    named = isinstance(a, Prior) and isinstance(b, Prior)
    if named and a.names != b.names and set(a.names) == set(b.names):
        raise ValueError(f"`a` and `b` order their inputs differently: {a.names} and {b.names}.")
    fixed = [measure.points for measure in (a, b) if isinstance(measure, Weighed)]
    fixed += [] if points is None else [points]
    if fixed:
        columns, fewest = _on_fixed_points(a, b, fixed), 0
    else:
        a = as_measure(a, "a")
        columns, fewest = _on_fresh_points(terms, a, as_measure(b, "b", a.dim), n, key)
    value, hits = _estimate(terms, *columns)
    value = require(
        (hits if is_traced(hits) else np.asarray(hits)) > fewest,
        f"{'Too few evaluation points fall' if fewest else 'No evaluation point falls'} where one "
        "of the measures has density. Raise `n`, or draw `points` that cover both measures.",
        value,
    )
    return value, _standard_error(terms, *columns) if error else None


def _on_fixed_points(a: Any, b: Any, fixed: list[Any]) -> list[Array]:
    points = fixed[0]
    if not all(isinstance(other, EvaluationPoints) for other in fixed):
        raise TypeError("`points` must come from `evaluation_points`.")
    for other in fixed[1:]:
        if other.x is not points.x:
            same = other.x.shape == points.x.shape and jnp.all(other.x == points.x)
            points = require(same, "`a`, `b` and `points` must share the same points.", points)
    return [points.log_volumes] + [
        measure.log_density
        if isinstance(measure, Weighed)
        else log_density(as_measure(measure, name, points.x.shape[1]), points.x)
        for name, measure in (("a", a), ("b", b))
    ]


def _on_fresh_points(terms: Terms, a: Prior, b: Prior, n: Any, key: Any) -> tuple[list, float]:
    """The columns, and the number of effective points that is still an error.

    A traced call cannot add points, so it fails exactly where an eager call would double them.
    """
    n, key, batches = as_count(n, "n"), as_key(key), []
    fewest = min(_FEWEST_POINTS, n / 100)
    while True:
        for _ in range(max(1, len(batches))):
            batch_key = jax.random.fold_in(key, len(batches)) if batches else key
            points = evaluation_points(a, b, n=n, key=batch_key)
            batches.append([points.log_volumes, log_density(a, points.x), log_density(b, points.x)])
        columns = [jnp.concatenate(parts) for parts in zip(*batches, strict=True)]
        if is_traced(columns):
            return columns, fewest
        last = len(batches) >= min(64, _MAX_POINTS_ADDED / n)
        if last or _estimate(terms, *columns)[1] > fewest:
            return columns, 0


@partial(jit, static_argnums=0)
def _estimate(
    terms: Terms, log_volumes: Array, log_f: Array, log_g: Array
) -> tuple[Scalar, Scalar]:
    """The distance, and the effective number of points under the worse-covered measure."""
    f, g = masses_of(log_f + log_volumes), masses_of(log_g + log_volumes)
    hits = divide(1, jnp.maximum(jnp.sum(f**2), jnp.sum(g**2))) * (f.max() > 0) * (g.max() > 0)
    total = terms(f, g).sum() / 2
    return jnp.where(total > 1, 1, total), jax.lax.stop_gradient(hits)


@partial(jit, static_argnums=0)
def _standard_error(terms: Terms, log_volumes: Array, log_f: Array, log_g: Array) -> Scalar:
    """From each independent replicate's influence on the estimate, normalisation included."""

    def distance(shifts: Float[Array, " replicates"]) -> Scalar:
        shifted = (log_volumes.reshape(-1, REPLICATES) + shifts).ravel()
        return _estimate(terms, shifted, log_f, log_g)[0]

    influence = jax.grad(distance)(jnp.zeros(REPLICATES, log_volumes.dtype))
    return safe_sqrt(REPLICATES * influence.var(ddof=1))
