"""Fit a family with the model itself: its nodes move with the parameters, and are solved again."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from jaxuq._arrays import central_slopes
from jaxuq.population.learnt import Candidate
from jaxuq.population.study import Study, standard_nodes
from jaxuq.reference.estimator import (
    Averages,
    Inferred,
    Local,
    Search,
    advance,
    begin,
    conclude,
    linearise,
)
from jaxuq.reference.family import Family
from jaxuq.reference.law import Law, Warp

# In standard errors of the parameters.
_TOLERANCE = 0.15
# Averages of smooth functions on these nodes are as accurate as on this many times more draws.
_GAIN_OF_SOBOL = 32
# A population must not be fitted by moving more than this much of it to where the model fails.
_MOST_LOST = 0.5
_NUDGE = 1e-6
# With fewer statistics than this, fresh readings would change standard errors by only about 1%.
_MANY_STATISTICS, _FRESH_NODES = 40, 4096


class Fitted(NamedTuple):
    family: Family
    estimate: Inferred

    def solution(self, best: "Fitted") -> Candidate:
        """Where the test of fit fails, errors are scaled up by as much as χ² is too large."""
        estimate: Any = self.estimate
        factor = 1.0 if best.estimate.passes else max(best.estimate.chi2 / best.estimate.dof, 1)
        excess: Any = np.asarray((estimate.cost - best.estimate.cost) / factor)
        return Candidate(self.family, estimate.phi, estimate.roots * factor**0.5, excess)


def start(study: Study, family: Family, phi: Any, slack: float) -> Search | None:
    """None if the model fails on most of the population at `phi`."""
    first = _linearised(study, family, phi, slack)
    return (
        None if first is None else advance(begin(study.statistics, phi, slack), first, _TOLERANCE)
    )


def run(study: Study, family: Family, search: Search, steps: float = np.inf) -> Search:
    """Go on until the search is done, or has taken `steps` in all."""
    while not search.done and search.steps < steps:
        new = _linearised(study, family, search.trial, search.slack)
        nowhere = search.local._replace(phi=search.trial, predicted=np.nan * search.local.predicted)
        search = advance(search, new or nowhere, _TOLERANCE)
    return search


def finish(study: Study, family: Family, search: Search) -> Fitted:
    return Fitted(family, conclude(run(study, family, search)))


def with_fresh_errors(study: Study, fitted: Fitted, key: Any) -> Fitted:
    """The same estimate, with its errors worked out on individuals that did not set its weights.

    The statistics are weighted by the inverse of a simulated covariance, which favours whichever
    contrasts happened to vary too little in that simulation. The same simulation then understates
    the estimate's errors: by 7% for a spread, with 130 statistics.
    """
    statistics: Any = study.statistics
    family, m = fitted.family, len(statistics.observed)
    if m < _MANY_STATISTICS:
        return fitted
    estimate: Any = fitted.estimate
    y, weights = family.nodes(estimate.phi, standard_nodes(key, _FRESH_NODES, len(family.varying)))
    u, ok = study.outputs(y)
    weights, assay = (
        weights * ok / (weights @ ok),
        statistics.noisy(family.split(estimate.phi).noise),
    )
    moments = statistics.moments(weights @ statistics.features(u, assay))
    normal = np.random.default_rng(1).normal(size=statistics.simulated_shape(len(u)))
    accuracy = _accuracy(study, family)
    covariances = statistics.sampling_error(u, weights, assay, moments, normal, accuracy)[1]
    # How the estimate moves with each statistic.
    gain = solve_triangular(estimate.noise_roots[0].T, estimate.roots[0, :, :m].T).T
    noise_roots = np.linalg.cholesky(covariances)
    roots = np.concatenate([gain @ noise_roots, estimate.roots[..., m:]], -1)
    return Fitted(family, estimate._replace(roots=roots, noise_roots=noise_roots))


def _accuracy(study: Study, family: Family) -> float:
    return _GAIN_OF_SOBOL * len(study.z) if family.varying else np.inf


def _linearised(study: Study, family: Family, phi: Any, slack: Any) -> Local | None:
    statistics: Any = study.statistics  # Its methods are annotated for JAX, and get NumPy here.
    y, weights = family.nodes(phi, study.z)
    law, noise = family.law(phi), family.split(phi).noise
    assay = statistics.noisy(noise)
    # The features bend over about one spread, so differences must span much less.
    narrowest = law.spread.min(0)
    size = np.full(y.shape[1], min(study.step, narrowest.max(initial=0) / 20 or 1))
    size[list(family.varying)] = np.clip(study.step, narrowest / 100, narrowest / 20)
    size = np.maximum(size, study.step / 30)
    u, features, slopes, ok = study.differentiate(y, size, lambda u: statistics.features(u, assay))
    if weights @ ok < 1 - _MOST_LOST:
        return None
    weights = weights * ok / (weights @ ok)
    averages = weights @ features
    by_phi = _chain(
        family, phi, study.z, slopes * weights[:, None], (features - averages) * weights[:, None]
    )
    for index, nudge in enumerate(_NUDGE * np.eye(noise.size), phi.size - noise.size):
        nudged = statistics.features(u, statistics.noisy(noise + nudge.reshape(noise.shape)))
        by_phi[index] = (weights @ nudged - averages) / _NUDGE
    accuracy = _accuracy(study, family)
    normal = _normal_draws(statistics.simulated_shape(len(u)))
    at: Any = Averages(u, weights, assay, averages, by_phi, normal, accuracy)  # pyright: ignore
    return linearise(statistics, at, phi, slack)


def _chain(family: Family, phi: Any, z: np.ndarray, by_y: np.ndarray, pulls: np.ndarray) -> Any:
    """The averages' derivatives by φ, from each node's weighted slopes and weighted deviation.

    A point depends on φ only through its input's location, spread, shape and score, so the sum
    over nodes is taken once for each of those, and not for each parameter.
    """
    law, varying, shape = family.law(phi), list(family.varying), (len(z), family.components, -1)
    by_y, scores = by_y.reshape(len(by_y), *shape), law.scores(z)
    assert law.shape is not None
    y, (skew, tail) = law.from_scores(scores), law.shape

    def along(moved: Law, by: Any = 0.0, size: Any = 1.0) -> np.ndarray:
        """Axes: input, component, node."""
        return ((moved.from_scores(scores + by) - y) / (_NUDGE * size)).T

    step = _NUDGE * law.spread
    moves = [
        along(law._replace(location=law.location + step), size=law.spread),
        along(law._replace(spread=law.spread + step), size=law.spread),
        along(law._replace(shape=Warp(skew + _NUDGE, tail))),
        along(law._replace(shape=Warp(skew, tail + _NUDGE))),
        *(along(law, _NUDGE) * z.T[:, None, None]),
    ]
    # Axes: input, component, which of the above, feature.
    sums = np.stack(moves, 2) @ by_y[varying].transpose(0, 2, 1, 3)

    def parts(phi: np.ndarray) -> list[Any]:
        law: Any = family.law(phi)
        own = np.broadcast_arrays(law.location, law.spread, *law.shape)
        factor = np.repeat(law.factor[:, :, None], family.components, 2)
        own = np.concatenate([np.stack(own, -1).transpose(0, 2, 1, 3), factor], -1)
        return [own, np.delete(family.location(phi)[:, 0], varying, 1), np.log(law.shares)]

    of_own, of_shared, of_shares = central_slopes(parts, phi)
    total = np.tensordot(of_own, sums, 3) + of_shared @ np.delete(by_y, varying, 0).sum((1, 2))
    return total + of_shares @ pulls.reshape(shape).sum(0)


@lru_cache(maxsize=2)
def _normal_draws(shape: tuple[int, int]) -> np.ndarray:
    return np.random.default_rng(0).normal(size=shape)
