"""The sampling error of a fit, from fits to moved data."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxuq._arrays import on_one_cpu
from jaxuq._checks import as_count, as_key, require_fits
from jaxuq._compiled import jit
from jaxuq.data.summary import Summary
from jaxuq.ensemble.chunks import map_on_cores
from jaxuq.models.base import replaced
from jaxuq.moments.fit import Fitter, checked, settings_for_refits
from jaxuq.moments.kernel import Outcome
from jaxuq.moments.learnt import labels_of, on_nodes, outcome_at
from jaxuq.moments.misfit import is_quadratic
from jaxuq.moments.nodes import Nodes
from jaxuq.moments.precision import call_kernel
from jaxuq.moments.problem import Terms
from jaxuq.moments.refits import refit, share
from jaxuq.moments.result import MomentFit
from jaxuq.moments.status import Status
from jaxuq.moments.target import Target
from jaxuq.moments.uncertainty import Statistic, as_level, check_fit
from jaxuq.reference.replicates import Replicator
from jaxuq.reference.weighting import Reference
from jaxuq.results.prediction import Range

# A solve may begin on one node in this many, if that makes at least the second number.
_LIKELY_SHARE, _FEWEST_LIKELY = 5, 512
# How many references one call learns, which spreads the cost of the call.
_BATCH = 8

_replicator = on_nodes(Replicator.of)


def bootstrap(
    fit: MomentFit,
    statistic: Statistic = MomentFit.mean,
    *,
    key: PRNGKeyArray,
    n: int = 200,
    level: float = 0.9,
) -> Range:
    """A confidence interval for `statistic(fit)`, from the sampling error of the data.

    Each of `n` replicates moves the data by a draw of that error. It is fitted at the fit's λ, and
    again at a λ too low for the prior to bias the result, and the interval spans the percentiles
    of both. So it is wider on the side away from the prior. A learnt reference is learnt again for
    each replicate instead, from a moved first guess, and for either design if it is not known
    whether the subjects were the same. Eager only.
    """
    check_fit(fit, "bootstrap", statistic=statistic)
    if fit.terms.target.sigma is None:
        raise ValueError("`fit` has no error bars to draw from: give `sigma` or a Summary.")
    n, tail = as_count(n, "n", minimum=2), (1 - as_level(level)) / 2
    estimate = jnp.asarray(statistic(fit))
    require_fits((n, estimate.size), "n")
    fitter = Fitter(fit.ensemble, settings_for_refits(fit))
    draw = _at_two_lams if fit.reference is None else _relearnt
    limits = [
        np.quantile([statistic(each) for each in fits], [tail, 1 - tail], axis=0, method="weibull")
        for fits in draw(fitter, fit, as_key(key), n)
    ]
    return Range(estimate, *jax.device_put((np.min(limits, (0, 1)), np.max(limits, (0, 1)))))


def _at_two_lams(fitter: Fitter, fit: MomentFit, key: PRNGKeyArray, n: int) -> Iterator[Any]:
    highest, targets = np.asarray(fit.lam), np.asarray(_resampled(fit.terms.target, key, n))
    for lam in (highest, np.minimum(highest, 1) / 100):
        start = fitter(fit.terms, jax.device_put(lam))
        if is_quadratic(fit.terms) and start.status == Status.CONVERGED:
            yield _whitened_once(fitter, start, targets, fit.lam)
        else:
            yield (_replicate(fitter, start, y, fit.lam) for y in targets)


def _whitened_once(
    fitter: Fitter, start: MomentFit, targets: np.ndarray, highest: Float[Array, ""]
) -> Iterator[MomentFit]:
    """The replicates about `start`. One that is not accurate is left to `_replicate`.

    Where few nodes carry the density, a solve begins on those whose scores have come nearest the
    highest, in any replicate of an earlier batch.
    """
    nodes, settings, call = fitter.nodes, fitter.settings, partial(call_kernel, widen=fitter.widen)
    if settings.then_newton:
        settings = (
            settings.on_trial(start.terms.m) if float(start.lam) > 0 else settings.for_certain
        )
    shared = call(
        share, nodes, start.terms.without_readings(), start.lam, start.outcome.score, settings
    )
    weights, count = np.asarray(start.weights), len(nodes.u) // _LIKELY_SHARE
    screens = on_one_cpu() and count >= _FEWEST_LIKELY and 3 * np.count_nonzero(weights) < count
    screens &= float(start.lam) > 0
    # Until there are scores to go by, the fit's own nodes are joined by a random choice.
    rng = np.random.default_rng(0)
    nearness = (
        np.pad(weights, (0, len(nodes.u) - len(weights))) - 1e3 - 1e-9 * rng.random(len(nodes.u))
    )
    for batch in np.split(targets, [4, 16, *range(48, len(targets), 64)]):
        likely = np.sort(np.argpartition(-nearness, count)[:count]) if screens else None
        solved = map_on_cores(
            lambda y, likely=likely: call(refit, shared, y, likely), list(batch), ahead=8
        )
        for y, (outcome, accurate, scores) in zip(batch, solved, strict=True):
            np.fmax(nearness, np.asarray(scores) if screens else nearness, out=nearness)
            if accurate:
                yield fitter.result(start.terms.with_target(jax.device_put(y)), None, outcome)
            else:
                yield _replicate(fitter, start, y, highest)


def _relearnt(fitter: Fitter, fit: MomentFit, key: PRNGKeyArray, n: int) -> Iterator[Any]:
    reference, nodes, terms = fit.reference, fitter.nodes, fit.terms.without_readings()
    assert reference is not None
    phi, roots = reference.estimate.phi, np.asarray(reference.estimate.noise_roots)
    replicator = _replicator(nodes, terms, labels_of(fit.ensemble, fit.terms), phi)
    lam, size, (key, data_key) = float(fit.lam), roots.shape[1], jax.random.split(key)
    draws = np.asarray(jax.random.normal(key, (n, size + phi.size), roots.dtype))
    # The last batch is filled with repeats, which are not used.
    draws = np.resize(draws, (-(-n // _BATCH), _BATCH, draws.shape[1]))
    errors, guesses = np.split(draws, [size], 2)
    targets = None if lam == np.inf else np.asarray(_resampled(fit.terms.target, data_key, n))

    def replicate(index: int, learnt: tuple[Array, Array, Outcome]) -> MomentFit:
        phi, log_mass, outcome = learnt
        estimate, moved = reference.estimate._replace(phi=phi), fit.terms
        if targets is not None:
            moved = moved.with_target(jax.device_put(targets[index]))
        again = replaced(reference, estimate=estimate, log_mass=log_mass)
        return fitter.about(moved, again, outcome, lam)

    def learn(draws: tuple[np.ndarray, np.ndarray]) -> list[tuple[Array, Array, Outcome]]:
        return _learn_again(replicator, reference, nodes, terms, *draws)

    # The statistics' errors have a covariance for each design.
    for root in roots:
        batches = map_on_cores(learn, list(zip(errors @ root.T, guesses, strict=True)), ahead=3)
        yield map(replicate, range(n), chain.from_iterable(batches))


@jit
def _learn_again(
    replicator: Replicator, fit: Reference, nodes: Nodes, terms: Terms, errors: Any, guesses: Any
) -> list[tuple[Array, Array, Outcome]]:
    phi, log_mass, weights = jax.lax.map(lambda draws: replicator(*draws), (errors, guesses))
    outcomes = jax.vmap(partial(outcome_at, nodes, terms))(fit.mixed(weights, nodes.weights))
    return [jax.tree.map(itemgetter(i), (phi, log_mass, outcomes)) for i in range(len(errors))]


def _replicate(
    fitter: Fitter, fit: MomentFit, y: np.ndarray, highest: Float[Array, ""]
) -> MomentFit:
    """Fit moved data. If that does not converge, raise λ, but not past `highest`."""
    terms = fit.terms.with_target(jax.device_put(y))
    replicate = fitter(terms, fit.lam, fit)
    while replicate.status in (Status.IMPRECISE, Status.MAX_STEPS) and replicate.lam < highest:
        lam = jnp.minimum(3 * replicate.lam, highest)
        replicate = fitter(terms, lam)
    # Moved data may have no exact match, and the nearest density then stands for them.
    return checked(replicate, unless=replicate.status == Status.INFEASIBLE)


@partial(jit, static_argnames="n")
def _resampled(target: Target, key: PRNGKeyArray, n: int) -> Float[Array, "n m"]:
    def moved(key: PRNGKeyArray) -> Float[Array, " m"]:
        if isinstance(target.statistics, Summary):
            return target.statistics.resampled(key).target
        noise = jax.random.normal(key, target.y.shape, target.y.dtype)
        return target.y + target.correlate(noise) * target.standard_errors

    return jax.lax.map(moved, jax.random.split(key, n))
