"""What a result was fitted to, for each of the model's outputs."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from jaxuq.data.assay import Assay
from jaxuq.data.summary import Summary
from jaxuq.inversion.density_ratio import DensityRatio
from jaxuq.inversion.invert import Inversion
from jaxuq.inversion.kernel_density import KernelDensity
from jaxuq.moments.result import MomentFit
from jaxuq.moments.target import Covariance, Target
from jaxuq.population.result import Population
from jaxuq.priors.base import Prior
from jaxuq.results.distribution import Distribution

_DRAWS = 4096


class Mark(NamedTuple):
    """A measured statistic, and its confidence limits. Any may be NaN."""

    value: float = np.nan
    low: float = np.nan
    high: float = np.nan


@dataclass
class Observations:
    """The data on one output. `column` is its place in the assay's arrays."""

    output: int
    column: int
    time: float | None = None
    """The table's time, if that is not exactly the model's."""
    geometric: bool = False
    marks: dict[str | float, Mark] = field(default_factory=dict)
    """By "mean", "+SD", "-SD", or a quantile's probability."""
    readings: np.ndarray | None = None
    drawn: bool = False
    """Whether the `readings` are draws from a distribution that was given as the data."""


class Data(NamedTuple):
    """`values` holds, for each node, the quantities that were measured: as a rule its outputs."""

    values: np.ndarray
    of_outputs: bool
    measured: list[Observations]
    assay: Assay | None


def data_of(result: Distribution, level: float) -> Data:
    """Marks have intervals at the confidence `level`."""
    u, score = np.asarray(result.ensemble.filled), float(special.ndtri((1 + level) / 2))
    if isinstance(result, Population):
        return Data(u, True, *_of_summary(result.data, score))
    if isinstance(result, Inversion | DensityRatio):
        return Data(u, True, *_of_samples(result, score))
    if not isinstance(result, MomentFit):
        return Data(u, True, [], None)
    target = result.terms.target
    values = np.asarray(result.ensemble.x) if target.of_inputs else u
    values = values if target.A is None else values @ np.asarray(target.A).T
    of_outputs = target.A is None and not target.of_inputs
    if isinstance(target.statistics, Summary):
        return Data(values, of_outputs, *_of_summary(target.statistics, score))
    return Data(values, of_outputs, _of_averages(target, values.shape[1], score), None)


def _about(value: float, reach: float) -> Mark:
    return Mark(value, value - reach, value + reach)


def _add_sd(marks: dict[Any, Mark], sd: Mark) -> None:
    mean = marks["mean"].value
    marks["+SD"] = Mark(*(mean + np.array(sd)))
    marks["-SD"] = Mark(mean - sd.value, mean - sd.high, mean - sd.low)


def _of_averages(target: Target, size: int, score: float) -> list[Observations]:
    errors = np.asarray(target.standard_errors) * (np.nan if target.sigma is None else score)
    means = map(_about, np.asarray(target.y, float)[:size], errors)
    found = [Observations(index, index, marks={"mean": mark}) for index, mark in enumerate(means)]
    if isinstance(target.statistics, Covariance):
        for each, variance in zip(found, np.diag(target.statistics.cov), strict=True):
            _add_sd(each.marks, Mark(variance**0.5))
    return found


def _of_summary(summary: Summary, score: float) -> tuple[list[Observations], Assay]:
    summary = jax.tree.map(np.asarray, summary)
    assay, mean, sd = summary.assay, np.asarray(summary.mean), np.asarray(summary.sd)
    logged = np.broadcast_to(assay.if_log(True, False), mean.shape).tolist()
    found = list(map(Observations, summary.positions.tolist(), range(mean.size)))
    numbers = (part.tolist() for part in (summary.target, summary.sigma, summary.threshold))
    for column, target, error, at in zip(summary.columns, *numbers, strict=True):
        group, reach = column.group, score * error
        marks = found[group].marks
        if column.kind == "mean":
            marks["mean"] = _about(target, reach)
        elif column.kind == "variance" and target > 0:
            _add_sd(marks, Mark(*np.sqrt(np.maximum(_about(target, reach), 0))))
        elif column.kind == "quantile" and summary.readings is None:
            # The error of the share, over the density there of a normal law.
            density = np.exp(-(special.ndtri(column.level) ** 2) / 2) / np.sqrt(2 * np.pi)
            marks[column.level] = _about(at, reach * sd[group] / density)
    for each in found:
        if logged[each.column]:
            each.geometric = True
            each.marks = {name: Mark(*np.exp(mark)) for name, mark in each.marks.items()}
        if assay.lag is not None and summary.rows is not None:
            each.time = summary.rows[each.column].time
    if summary.readings is not None:
        value, group = np.asarray(summary.readings.value, float), summary.readings.readout
        ends = np.cumsum(np.bincount(group))[:-1]
        for each, readings in zip(found, np.split(value[np.argsort(group)], ends), strict=True):
            each.readings = readings
    return found, assay


def _of_samples(result: Inversion | DensityRatio, score: float) -> tuple[list[Observations], Any]:
    observed = result.observed
    if isinstance(observed, KernelDensity):
        # Its centres are the samples, though perhaps drawn towards their mean.
        offsets = np.asarray(observed.centres, float) - np.asarray(observed.mean)
        observed = observed.mean + offsets * (observed.std / offsets.std(0, ddof=1))
    drawn = isinstance(observed, Prior)
    if observed is None or isinstance(observed, Prior) and not observed.drawable:
        return [], None
    rows = observed.nodes(jax.random.key(0), _DRAWS) if isinstance(observed, Prior) else observed
    found = []
    for index, values in enumerate(np.asarray(rows, float).T):
        if (values := values[np.isfinite(values)]).size > 1:
            sd, reach = values.std(ddof=1), np.nan if drawn else score / np.sqrt(values.size)
            marks: dict[Any, Mark] = {"mean": _about(values.mean(), reach * sd)}
            _add_sd(marks, _about(sd, reach * sd / np.sqrt(2)))
            found.append(Observations(index, index, marks=marks, readings=values, drawn=drawn))
    noises = result.noises if isinstance(result, Inversion) else None
    return found, None if noises is None else Assay(*np.asarray(noises, float))


def percentile(each: Observations, share: float, level: float) -> Mark:
    """A quantile of the readings, with limits that hold for any distribution.

    The number of readings under the true quantile is binomial. A limit stops at the furthest one.
    """
    assert each.readings is not None
    ordered, n = np.sort(each.readings), len(each.readings)
    rank = share * (n + 1)
    if not 1 - 1e-6 <= rank <= n + 1e-6:
        return Mark()
    ranks = np.arange(1, n + 1)
    chance_below = special.bdtr(ranks - 1, n, share)
    limits = np.interp([(1 - level) / 2, (1 + level) / 2], chance_below, ranks)
    mark = Mark(*np.interp([rank, *limits], ranks, ordered))
    return Mark(mark.value) if each.drawn else mark
