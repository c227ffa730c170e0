"""Typical values, spreads and the rest, with confidence limits at every level."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit, ndtr, stdtrit

from jaxuq._arrays import central_slopes
from jaxuq.population.learnt import Candidate
from jaxuq.reference.coordinates import placed
from jaxuq.reference.family import Family

# Limits are kept at these normal quantiles of the level, from −3.3 (0.05%) to 3.3.
SCORES = np.linspace(-3.3, 3.3, 133)
MIDDLE, MOST_LEVEL = len(SCORES) // 2, 0.999
_DRAWS = 1024
# A log-spread this uncertain is lost in noise, and its errors are normal in the variance.
_DROWNED = 0.4


class Quantities(NamedTuple):
    """What is reported, or the standard errors or limits of that. Leading axes may be added."""

    typical: Any
    spread: Any
    correlation: Any
    share: Any
    typical_within: Any
    spread_within: Any
    noise: Any


def _quantities(family: Family, phi: np.ndarray) -> Quantities:
    """In y, and on scales where errors are about normal: logarithms, Fisher's z and log-odds."""
    law: Any = family.law(phi)
    (means, variances), shares, location = (
        law.moments(),
        law.shares[..., None],
        family.location(phi),
    )
    apart, sds = means - (shares * means).sum(-2, keepdims=True), np.sqrt(variances)
    covariance = ((shares * sds).mT @ sds) * (law.factor @ law.factor.mT) + (
        shares * apart
    ).mT @ apart
    spread = np.sqrt(np.diagonal(covariance, axis1=-2, axis2=-1))
    first, second = np.triu_indices(len(family.varying), 1)
    return Quantities(
        placed(law.median(), family.varying, location[..., 0, :]),
        np.log(spread),
        np.arctanh(covariance[..., first, second] / spread[..., first] / spread[..., second]),
        logit(np.minimum(law.shares, 1 - 1e-15)),
        placed(law.component_medians(), family.varying, location),
        np.log(sds),
        family.split(phi).noise,
    )


def linearised(solution: Candidate) -> tuple[Quantities, Quantities]:
    """The quantities, and how each moves with the standard normal draws of each design."""
    phi, roots = np.asarray(solution.phi), np.asarray(solution.roots)
    slopes = central_slopes(lambda phi: _quantities(solution.family, phi), phi)
    moves = (np.moveaxis(np.tensordot(slope, roots, (0, 1)), -2, 0) for slope in slopes)
    return _quantities(solution.family, phi), Quantities(*moves)


def _medians_of_draws(solution: Candidate) -> np.ndarray:
    """The median jumps from one component to the next, which no linearisation follows."""
    z = np.random.default_rng(0).normal(size=(solution.roots.shape[-1], _DRAWS // 2))
    return np.asarray(
        solution.family.law(solution.phi + (solution.roots @ np.hstack([z, -z])).mT).median()
    )


def standard_errors(moves: Any) -> np.ndarray:
    """Under whichever design gives the larger."""
    return np.linalg.norm(moves, axis=-1).max(0)


def reach(scores: Any, excess: Any, subjects: Any) -> np.ndarray:
    """How many standard errors the limits at normal `scores` lie from a solution; NaN if nowhere.

    An interval holds all that fits within score² of the best, so a worse solution has less room.
    Student's t allows for spreads that were estimated from few `subjects`.
    """
    with np.errstate(invalid="ignore"):
        left = np.sign(scores) * np.sqrt(np.square(scores) - float(excess))
    return stdtrit(max(float(subjects) - 1, 3), ndtr(left))


def limits_of(solutions: Sequence[Candidate], subjects: float) -> Quantities:
    """The limits at each of `SCORES`, in y. For the whole population they span every solution."""
    best, *rivals = (_limits(solution, subjects) for solution in solutions)
    for rival in rivals:
        spanned = [
            np.concatenate([np.fmin(a, b)[:MIDDLE], a[MIDDLE, None], np.fmax(a, b)[MIDDLE + 1 :]])
            for a, b in zip(best[:3], rival[:3], strict=True)
        ]
        best = Quantities._make([*spanned, *best[3:]])
    return best


def _limits(solution: Candidate, subjects: float) -> Quantities:
    values, moves = linearised(solution)
    errors, t = Quantities(*map(standard_errors, moves)), reach(SCORES, solution.excess, subjects)
    normal = Quantities(
        *(value + np.multiply.outer(t, error) for value, error in zip(values, errors, strict=True))
    )
    if solution.family.components > 1:
        draws = _medians_of_draws(solution)
        each = np.quantile(draws, ndtr(np.nan_to_num(t)), axis=1)
        spanned = np.where(t[:, None] < 0, each.min(1), each.max(1)) + 0 * t[:, None]
        normal.typical[:, list(solution.family.varying)] = spanned
    return normal._replace(
        spread=_of_a_spread(values.spread, errors.spread, t),
        correlation=np.tanh(normal.correlation),
        share=expit(normal.share),
        spread_within=_of_a_spread(values.spread_within, errors.spread_within, t),
        noise=_of_a_spread(values.noise, errors.noise, t),
    )


def _of_a_spread(log_spread: np.ndarray, error: np.ndarray, t: np.ndarray) -> np.ndarray:
    """σ (1 + p t e)^(1/p) for an error e in log σ, which is σ exp(t e) as p → 0.

    A spread that stands out has normal errors in log σ. One that is lost in noise has them in σ²,
    p = 2, and its lower limit can be zero. The upper limit is always the first's, the higher one.
    """
    move = np.multiply.outer(t, error)
    power = np.where(move < 0, 2 * np.clip(error / _DROWNED, 1e-3, 1) ** 2, 1e-6)
    return np.exp(log_spread) * np.maximum(1 + power * move, 0) ** (1 / power)
