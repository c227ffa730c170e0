"""Fit a population: search for normal laws, split them, test them, and reweight if they fail."""

from collections.abc import Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxuq._checks import as_count, as_key, as_strings, require_eager
from jaxuq.data.summary import Summary
from jaxuq.emulator.accuracy import counted
from jaxuq.ensemble.push_forward import solve_nodes
from jaxuq.models.base import ModelLike, as_model
from jaxuq.moments.fit import FitError, InfeasibleError
from jaxuq.population.assemble import assemble
from jaxuq.population.components import MOST_COMPONENTS, with_components
from jaxuq.population.doubts import AT_EDGE
from jaxuq.population.intervals import linearised, standard_errors
from jaxuq.population.readings import READINGS_PER_BIN, from_readings
from jaxuq.population.result import Population
from jaxuq.population.solve import Fitted, finish, start, with_fresh_errors
from jaxuq.population.starts import Start, find_starts
from jaxuq.population.study import Study, standard_nodes
from jaxuq.priors.base import Prior, as_prior
from jaxuq.reference.coordinates import Coordinates
from jaxuq.reference.estimator import LEAST_P_VALUE
from jaxuq.reference.family import Family
from jaxuq.reference.measured import groupings, statistics_of
from jaxuq.reference.statistics import Statistics

MAX_INPUTS, MAX_READOUTS = 100, 500
_MOST_CORRELATED = 32
_PILOT_NODES = 1024
# Another solution is reported if its penalised χ² is within this of the best. That is generous,
# since a swap of two rates fits exactly as well, and is told apart only by the penalty.
_RIVAL_EXCESS = 25.0


def fit_population(
    model: ModelLike,
    prior: Prior,
    data: Summary,
    *,
    key: PRNGKeyArray,
    shared: str | Sequence[str] = (),
    components: int | None = None,
    throw: bool = True,
) -> Population:
    """Estimate how a model's inputs are distributed over the population that gave `data`.

    The population is taken to be near normal in the prior's scale (lognormal for a log-scaled
    input), or a mixture of such subpopulations. If that fails the test of fit, it is reweighted as
    in `fit_moments`. Assay noise that `data` does not state is estimated. Eager only.

    Args:
        model: a JAX function of one individual's inputs, such as an `ODEModel`.
        prior: the range of plausible inputs. It may be far wider than the population.
        data: a `Summary`, from arrays or from `read_measurements`.
        key: chooses the nodes on which averages are taken.
        shared: the names of the inputs that are unknown, but the same in every individual.
        components: the number of subpopulations. By default single readings choose it, and
            means and SDs give one.
        throw: whether to raise an error if nothing fits. Otherwise read `converged` and `doubts`.
    """
    require_eager("fit_population", model, prior, data, key)
    prior, key = as_prior(prior, "prior"), as_key(key)
    varying = _varying(prior, shared)
    components = _as_components(components, _as_data(data), varying)
    pilot_key, key = jax.random.split(key)
    study, family, starts, data = _prepare(model, prior, data, varying, pilot_key, key)
    found = _search(study, family, starts, components)
    found = [with_fresh_errors(study, each, pilot_key) for each in found]
    population = assemble(study, data, found, key)
    if throw and not population.converged:
        failure = InfeasibleError if population.p_value < LEAST_P_VALUE else FitError
        message = [population.doubts[0], *(d for d in population.doubts if d.startswith(AT_EDGE))]
        raise failure(" ".join(message), population)  # pyright: ignore[reportArgumentType]
    return population


def _prepare(
    model: ModelLike,
    prior: Prior,
    data: Summary,
    varying: tuple[int, ...],
    pilot_key: Any,
    key: Any,
) -> tuple[Study, Family, list[Start], Summary]:
    # The model need only run where the population lies, so any share of the prior may fail.
    pilot = solve_nodes(model, prior.nodes(pilot_key, _PILOT_NODES), prior, 1, progress=False)
    x = np.asarray(pilot.x, float)
    assert pilot.model is not None
    data = jax.tree.map(_in_numpy, counted(data.aligned(model, pilot.u.shape[1]), pilot))
    table = as_model(model).readouts(jax.ShapeDtypeStruct(x.shape[1:], pilot.x.dtype))
    arms, observables, names = groupings(data, table)
    if not data.noise_stated:
        data = data.with_noise(*_first_guess_of_noise(data, observables))
    error = max(pilot.model_error, 8 * float(np.finfo(pilot.u.dtype).eps))
    statistics = statistics_of(data, arms, observables, error, from_readings(data))
    coordinates = Coordinates.of(prior, x, np.full(len(x), 1 / len(x)))
    family = Family(
        coordinates,
        varying,
        correlated=len(varying) <= _MOST_CORRELATED,
        shaped=True,
        pooled=True,
        assays=0 if data.noise_stated else len(names),
    )
    z = standard_nodes(key, _nodes_for(statistics, len(varying)), len(varying))
    study = Study(pilot.model, prior, coordinates, statistics, names, z, error**0.5)
    return study, family, find_starts(study, pilot, varying), data


def _nodes_for(statistics: Statistics, inputs: int) -> int:
    """Enough that the error of the averages is far below that of the data."""
    n = float(np.max(statistics.count))
    return 2048 if n > 4096 else 1024 if n > 200 or inputs > 12 else 512


def _first_guess_of_noise(data: Summary, observables: np.ndarray) -> np.ndarray:
    """Noise is part of every SD, so it starts at a share of each observable's smaller ones."""
    mean, sd, n, sigma = map(np.asarray, (data.mean, data.sd, data.n, data.sigma))
    sd = np.where(sd > 0, sd, data.of_means(sigma, 1) * np.sqrt(n))
    cv, guesses = data.assay.if_log(sd, sd / np.maximum(np.abs(mean), sd)), np.empty((2, len(n)))
    sd = sd * np.exp(data.assay.if_log(mean, 0))
    for group in (observables == number for number in np.unique(observables)):
        guesses[:, group] = [[sd[group].min() / 5], [np.quantile(cv[group], 0.25) / 2.5]]
    return guesses


def _search(
    study: Study, family: Family, starts: list[Start], components: int | None
) -> list[Fitted]:
    """The best fit, and then the distinct ones that fit about as well."""

    def fits_from(starts: list[Start], slack: float | None = None) -> Iterator[Fitted]:
        """`slack` is the variance that is at first added to every statistic's."""
        for y, spread in starts:
            phi = family.parameters(y[None], np.full((1, len(family.varying)), spread), np.ones(1))
            if search := start(study, family, phi, slack or 0.1 * spread**2):
                yield finish(study, family, search)

    def rank(fitted: Fitted) -> float:
        return float(fitted.estimate.cost)

    found = sorted(fits_from(starts), key=rank)
    if not found or not found[0].estimate.passes:
        # No one individual need resemble the means of a wide population, so start wide as well.
        wide = Start(np.zeros(len(family.coordinates.free)), 0.5)
        found = sorted([*found, *fits_from([wide], 1.0)], key=rank)
    if not found:
        raise ValueError("`model` fails on most of every population that could fit the data.")
    found = _distinct(
        [each for each in found if rank(each) <= 1.5 * rank(found[0]) + _RIVAL_EXCESS]
    )
    if components != 1:
        best = with_components(study, found[0], components)
        others = (with_components(study, each, best.family.components) for each in found[1:])
        found = _distinct(sorted([best, *others], key=rank))
    return [each for each in found if rank(each) <= rank(found[0]) + _RIVAL_EXCESS]


def _distinct(found: list[Fitted]) -> list[Fitted]:
    """Those whose typical values lie over two standard errors from every better one's."""
    if len(found) == 1:
        return found
    kept: list[tuple[Fitted, np.ndarray, np.ndarray]] = []
    for each in found:
        values, moves = linearised(each.solution(each))
        typical, error = np.asarray(values.typical), standard_errors(moves.typical_within).max(0)
        if all(np.any(np.abs(typical - t) > 2 * np.minimum(error, e)) for _, t, e in kept):
            kept.append((each, typical, error))
    return [each for each, _, _ in kept]


def _varying(prior: Prior, shared: Any) -> tuple[int, ...]:
    """The positions, among the inputs that the prior does not fix, of those that are not shared."""
    free = [name for name, fixed in zip(prior.names, prior.fixed, strict=True) if not fixed]
    if not 0 < len(free) <= MAX_INPUTS:
        raise ValueError(
            f"`prior` must have 1 to {MAX_INPUTS} unknown inputs, but has {len(free)}."
        )
    shared = as_strings(shared, "shared")
    for name in shared:
        if name not in free:
            why = "the prior fixes" if name in prior.names else f"is not among {free}"
            raise ValueError(f"`shared` names {name!r}, which {why}.")
    return tuple(index for index, name in enumerate(free) if name not in shared)


def _as_data(data: Any) -> Summary:
    if not isinstance(data, Summary):
        raise TypeError(
            "`data` must be a Summary, from `Summary(mean, sd, n)` or `read_measurements`, but is "
            f"a {type(data).__name__}."
        )
    if data.mean.ndim > 1:
        raise ValueError("`data` is a batch of summaries: fit one at a time, as in `data[0]`.")
    if data.mean.size > MAX_READOUTS:
        raise ValueError(f"`data` has {data.mean.size:,} readouts. The limit is {MAX_READOUTS}.")
    return data


def _as_components(components: Any, data: Summary, varying: tuple[int, ...]) -> int | None:
    """None where the data are to choose."""
    binned = data.readings is not None and np.max(data.n) >= 3 * READINGS_PER_BIN
    shaped = binned or any(column.kind in ("quantile", "fraction") for column in data.columns)
    if components is None:
        return None if shaped and varying else 1
    components = as_count(components, "components")
    if components > MOST_COMPONENTS:
        raise ValueError(f"`components` is {components}, and the limit is {MOST_COMPONENTS}.")
    if components > 1 and not varying:
        raise ValueError("`components` must be 1, since `shared` names every unknown input.")
    if components > 1 and not shaped:
        raise ValueError(
            f"`components` is {components}, but means and SDs cannot show subpopulations. That "
            f"takes quantiles, or at least {3 * READINGS_PER_BIN} single readings of a readout."
        )
    return components


def _in_numpy(array: Any) -> np.ndarray:
    return np.asarray(array, float if eqx.is_inexact_array(array) else None)
