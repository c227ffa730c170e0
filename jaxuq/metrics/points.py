"""Weighted points on which two densities are compared."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxuq._checks import as_count, as_key, require, require_fits
from jaxuq._compiled import jit
from jaxuq._jax import divide
from jaxuq.inversion.cells import CellDensity, OnCells
from jaxuq.priors.base import Prior, Rows
from jaxuq.priors.proposal import REPLICATES, Proposal, replicated_nodes
from jaxuq.results.distribution import Distribution, add_log, log_prob_at


class EvaluationPoints(eqx.Module):
    """Points `x`, and the logarithm of the volume that each stands for."""

    x: Rows
    log_volumes: Float[Array, " n"]

    def weigh(self, measure: Prior | Callable[[Rows], Any]) -> "Weighed":
        """Evaluate a measure once, for use in many distances.

        It may also be a function from rows of inputs to their densities, up to a constant.
        """
        if isinstance(measure, Prior) or not callable(measure):
            measure = as_measure(measure, "measure", self.x.shape[1])
            return Weighed(self, log_density(measure, self.x))
        density = jnp.asarray(measure(self.x), self.x.dtype)
        if density.shape != self.log_volumes.shape:
            raise ValueError(
                f"`measure` must return one density for each of {len(self.x)} rows, but returns "
                f"shape {density.shape}."
            )
        valid = (density >= 0) & jnp.isfinite(density)
        density = require(valid, "`measure` must return finite densities, none negative.", density)
        return Weighed(self, add_log(jnp.zeros_like(density), density))


class Weighed(eqx.Module):
    """A measure's log-density, up to a constant, at fixed evaluation points."""

    points: EvaluationPoints
    log_density: Float[Array, " n"]


def evaluation_points(*measures: Prior, n: Any = 100_000, key: PRNGKeyArray) -> EvaluationPoints:
    """About `n` quasi-random points from an even mixture that covers the given measures.

    They cover each result's whole prior, so they also serve other results on that prior.
    """
    if not measures:
        raise ValueError("`measures` is empty: give at least one result or prior.")
    first = as_measure(measures[0], "measures")
    sources = [_source(as_measure(measure, "measures", first.dim)) for measure in measures]
    n, key = as_count(n, "n"), as_key(key)
    require_fits((n, first.dim), "n")
    # Every replicate holds the same number of points from each source.
    each = REPLICATES * -(-n // (REPLICATES * len(sources)))
    draws = [_draw(source, jax.random.fold_in(key, i), each) for i, source in enumerate(sources)]
    x = jax.lax.stop_gradient(jnp.vstack([rows for rows, _ in draws]))
    log_probs = [
        source.log_prob(x) if isinstance(source, Proposal) else log_prob_at(source, x)
        for source in sources
    ]
    return EvaluationPoints(x, _log_volumes(log_probs, [weights for _, weights in draws]))


def as_measure(measure: Any, name: str, dim: int | None = None) -> Prior:
    """Check a measure. A result that cannot run its model is extended to its nodes' cells."""
    if not isinstance(measure, Prior):
        raise TypeError(
            f"`{name}` must be a result or a prior, but is a {type(measure).__name__}. For sets "
            "of points, use `discrepancy` or `prokhorov`."
        )
    if dim is not None and measure.dim != dim:
        raise ValueError(f"`{name}` has {measure.dim} inputs, where {dim} are needed to compare.")
    if isinstance(measure, Distribution) and not isinstance(measure, OnCells):
        ensemble = measure.ensemble
        if not ensemble.runnable or ensemble.prior is None:
            return CellDensity(ensemble, measure.weights)  # pyright: ignore[reportCallIssue]
    return measure


def log_density(measure: Prior, x: Rows) -> Float[Array, " n"]:
    """The log-density up to a constant."""
    if isinstance(measure, Distribution):
        return measure.unnormalised_log_prob(x)
    return log_prob_at(measure, x)


def masses_of(log_masses: Float[Array, " n"]) -> Float[Array, " n"]:
    """Normalise, with finite derivatives where a mass is zero."""
    positive = jnp.isfinite(log_masses)
    peak = jax.lax.stop_gradient(log_masses.max(where=positive, initial=-jnp.inf))
    masses = jnp.where(positive, jnp.exp(jnp.where(positive, log_masses - peak, 0)), 0)
    return divide(masses, masses.sum())


def _source(measure: Prior) -> Prior | Proposal:
    return measure.proposal()[0] if isinstance(measure, Distribution) else measure


def _draw(source: Prior | Proposal, key: PRNGKeyArray, n: int) -> tuple[Rows, Array]:
    if isinstance(source, Proposal):
        return source.spread(key, n)
    return replicated_nodes(source, key, n), jnp.ones(n)


@jit
def _log_volumes(log_probs: list[Array], importance: list[Array]) -> Float[Array, " n"]:
    log_rate = functools.reduce(jnp.logaddexp, jax.lax.stop_gradient(log_probs))
    counts = (jnp.concatenate(importance) > 0) & jnp.isfinite(log_rate)
    return jnp.where(counts, -log_rate - jnp.log(len(importance[0])), -jnp.inf)
