"""The first step of fitting a summary: learn a normal reference on the ensemble's nodes."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxuq import _weighted
from jaxuq._arrays import in_numpy_if_eager, library
from jaxuq._compiled import jit
from jaxuq._jax import matmul
from jaxuq.data.summary import Summary
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.models.base import as_model
from jaxuq.moments.kernel import Outcome, Score
from jaxuq.moments.nodes import Nodes
from jaxuq.moments.precision import cast
from jaxuq.moments.problem import Terms
from jaxuq.moments.status import Status
from jaxuq.reference import weighting
from jaxuq.reference.coordinates import Extent
from jaxuq.reference.measured import groupings, statistics_of
from jaxuq.reference.weighting import Weighted

T = TypeVar("T")


class Labels(NamedTuple):
    """What learning needs to know of the prior, and of each readout's arm and observable."""

    extent: Extent | None
    arms: Any
    observables: Any


def has_spreads(terms: Terms) -> bool:
    """Whether the data say how wide the population is, so that a reference can be learnt."""
    data = terms.target.statistics
    kinds = {column.kind for column in data.columns} if isinstance(data, Summary) else set()
    return "variance" in kinds or "quantile" in kinds and "mean" not in kinds


def labels_of(ensemble: Ensemble, terms: Terms) -> Labels:
    model, target = ensemble.model, terms.target
    table = None if model is None or target.A is not None else as_model(model).readouts()
    assert isinstance(target.statistics, Summary)
    extent = None if ensemble.prior is None else Extent.of(ensemble.prior)
    return Labels(extent, *groupings(target.statistics, table)[:2])


def weighted_nodes(nodes: Nodes, terms: Terms, labels: Labels) -> Weighted:
    target: Any = terms.target
    xp, dtype = library(nodes.u), nodes.u.dtype
    u = nodes.u if target.A is None else xp.matmul(nodes.u, target.A.T).astype(dtype)
    error = xp.maximum(nodes.model_error, 8 * nodes.eps).astype(dtype)
    statistics = statistics_of(
        target.statistics.astype(dtype), labels.arms, labels.observables, error
    )
    return Weighted.of(labels.extent, nodes.x.astype(dtype), u, nodes.weights, statistics)


def on_nodes(function: Callable[..., T]) -> Callable[..., T]:
    """Give `function` the `weighted_nodes`, and any further arguments.

    An eager call on one CPU works in NumPy and float64, in a hundredth of the time to compile.
    """

    @in_numpy_if_eager
    def call(nodes: Nodes, terms: Terms, labels: Labels, *rest: Any) -> T:
        arguments, dtype = (nodes, terms, labels, rest), nodes.u.dtype
        if isinstance(nodes.u, np.ndarray):
            nodes, terms, labels, rest = cast(arguments, float)
        return cast(function(weighted_nodes(nodes, terms, labels), *rest), dtype)

    return call


learn = on_nodes(weighting.learn)


@jit
def outcome_at(nodes: Nodes, terms: Terms, weights: Float[Array, " n"]) -> Outcome:
    """The outcome of a fit that leaves a reference with these weights as it is, with λ = ∞."""
    target, regulariser = terms.target, terms.regulariser
    means = _weighted.total(weights, terms.columns(nodes.x, nodes.u))
    misses = target.standardise(means[: terms.m] - target.y).astype(weights.dtype)
    chi2, predicted = 2 * terms.loss(misses).sum(), _weighted.total(weights, nodes.u)
    zeros, zero = jnp.zeros_like(means), jnp.zeros((), weights.dtype)
    return Outcome(
        weights=weights,
        score=Score(zeros, zero + regulariser.prior_score, zeros, zeros),
        lam=zero + jnp.inf,
        predicted=predicted if target.A is None else matmul(target.A, predicted),
        residuals=misses,
        violation=zeros,
        chi2=chi2,
        least_chi2=chi2,
        objective=regulariser(zero + 1),
        gap=zero,
        status=jnp.int32(Status.CONVERGED),
        steps=jnp.int32(0),
    )


@jit
def least_cost(nodes: Nodes, terms: Terms, labels: Labels) -> Float[Array, ""]:
    return weighting.least_cost(weighted_nodes(nodes, terms, labels))
