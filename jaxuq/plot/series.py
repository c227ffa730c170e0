"""The numbers of a predictive check: for each arm and observable, the model's and the data's."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxuq.models.readouts import Readout
from jaxuq.plot.clouds import Cloud
from jaxuq.plot.measured import Data, Mark, Observations, percentile
from jaxuq.plot.simulated import assay_at, at_more_times, simulate
from jaxuq.population.result import Population
from jaxuq.results.distribution import Distribution
from jaxuq.results.readouts import readouts_of

# With more curves than this, those that have no data are left out.
_MOST_WITHOUT_DATA = 6


class Track(NamedTuple):
    """One statistic: the model's at the series' `x`, and the data's, with limits, at its `at`."""

    name: str | float
    model: np.ndarray
    data: np.ndarray
    """Rows: the value, its lower limit and its upper limit."""


class Series(NamedTuple):
    """One curve, or all the outputs if they have no times."""

    arm: str | None
    name: str | None
    x: np.ndarray
    band: np.ndarray
    tracks: list[Track]
    """The first is the centre."""
    at: np.ndarray
    measured: list[Observations]
    limits: tuple[float, float]
    """Those of the assay."""
    prior: np.ndarray | None
    """Rows: the model's own times, and its mean there under the prior."""
    dense: bool
    noisy: bool


def labels_of(result: Distribution, data: Data) -> dict[int, Readout]:
    """The arm, time and name of each column of `data.values` that can be drawn."""
    plain = dict.fromkeys(range(data.values.shape[1]), Readout())
    if data.of_outputs:
        return readouts_of(result) or plain
    if data.values.shape == result.ensemble.x.shape and np.all(data.values == result.ensemble.x):
        return {index: Readout(name=name) for index, name in enumerate(result.names)}
    return plain


def name_in_table(result: Distribution, outputs: list[int], readout: Readout) -> str | None:
    rows = result.measured_readouts
    return next((rows[i].name for i in outputs if i in rows and rows[i].name), readout.name)


def over_time(
    result: Distribution, data: Data, readouts: dict[int, Readout], level: float, model: Any
) -> list[Series]:
    finer, found = at_more_times(result, model), []
    fine_curves = {} if finer is None else _curves(dict(enumerate(finer[1])))
    curves = _curves(readouts)
    for (arm, name), (times, outputs) in curves.items():
        measured = [each for each in data.measured if each.output in outputs]
        if data.measured and not measured and len(curves) > _MOST_WITHOUT_DATA:
            continue
        at = np.array([each.time or readouts[each.output].time for each in measured], float)
        # The model's one observable may have no name of its own.
        fine = fine_curves.get((arm, name)) or fine_curves.get((arm, None))
        if model is not None and fine is None:
            raise ValueError(
                f"`model` has the arms and names {[*fine_curves]}, but not {arm, name}."
            )
        x, cloud = times, Cloud.of(data.values[:, outputs], result.weights)
        if finer is not None and fine is not None:
            x, cloud = fine[0], Cloud(finer[0].rows[:, fine[1]], finer[0].weights)
        columns = np.full(len(x), -1)
        if measured:
            columns = np.array([each.column for each in measured])[abs(x - at[:, None]).argmin(0)]
        assay = _along_a_curve(assay_at(data.assay, columns))
        series = _series(x, cloud, assay, at, measured, level, _has_percentiles(data, level))
        found.append(
            series._replace(
                arm=arm,
                name=name_in_table(result, outputs, Readout(name=name)),
                prior=_prior_mean(result, data, times, outputs),
                dense=len(x) > len(times),
            )
        )
    return found


def side_by_side(result: Distribution, data: Data, outputs: list[int], level: float) -> Series:
    columns = {each.output: each.column for each in data.measured}
    assay = assay_at(data.assay, np.array([columns.get(output, -1) for output in outputs]))
    x, at = np.array(outputs, float), np.array([each.output for each in data.measured], float)
    cloud = Cloud.of(data.values[:, outputs], result.weights)
    series = _series(x, cloud, assay, at, data.measured, level, _has_percentiles(data, level))
    return series._replace(prior=_prior_mean(result, data, x, outputs), limits=(-np.inf, np.inf))


def _curves(readouts: dict[int, Readout]) -> dict[tuple[Any, Any], tuple[np.ndarray, list[int]]]:
    """For each arm and name, the times in order, and the outputs at them."""
    members: dict[tuple[Any, Any], list[int]] = {}
    for index, (arm, _, name) in readouts.items():
        members.setdefault((arm, name), []).append(index)
    for outputs in members.values():
        outputs.sort(key=lambda index: readouts[index].time or 0.0)
    return {key: (np.array([readouts[i].time for i in own]), own) for key, own in members.items()}


def _along_a_curve(assay: Any) -> Any:
    """An assay's limits hold at all times, though a table shows them only where they matter."""
    extremes = {"lower": np.max, "upper": np.min, "least_for_log": np.min}
    fields = {name: getattr(assay, name) for name in extremes}
    same = {n: np.full_like(v, extremes[n](v)) for n, v in fields.items() if v is not None}
    return dataclasses.replace(assay, **same)


def _prior_mean(result: Distribution, data: Data, x: np.ndarray, outputs: list[int]) -> Any:
    if isinstance(result, Population):  # Its nodes are not the prior's.
        return None
    return np.stack([x, np.asarray(result.ensemble.weights, float) @ data.values[:, outputs]])


def _has_percentiles(data: Data, level: float) -> bool:
    """Whether most outputs have enough single readings for the percentiles at the band's edges."""
    sizes = [len(each.readings) for each in data.measured if each.readings is not None]
    return bool(sizes and (np.median(sizes) + 1) * (1 - level) / 2 > 1 - 1e-6)


def _series(
    x: np.ndarray,
    cloud: Cloud,
    assay: Any,
    at: np.ndarray,
    measured: list[Observations],
    level: float,
    percentiles: bool,
) -> Series:
    simulated, tails = (
        simulate(cloud, assay),
        [round((1 + side * level) / 2, 12) for side in (-1, 1)],
    )
    limits = (-np.inf, np.inf) if assay.lower is None else (assay.lower.min(), assay.upper.max())
    marks: list[dict[Any, Mark]] = [each.marks for each in measured]
    if percentiles:
        marks = [{q: percentile(each, q, level) for q in (0.5, *tails)} for each in measured]
        # Beyond a limit, the readings do not say where a percentile lies.
        marks = [{q: m for q, m in row.items() if limits[0] <= m[0] < limits[1]} for row in marks]
        names = [0.5, *tails]
    else:
        names = list(dict.fromkeys(name for row in marks for name in row)) or ["mean"]
        names.sort(key=lambda name: (name != "mean", name != 0.5))
    shares = list({*tails, *(name for name in names if not isinstance(name, str))})
    quantiles = dict(zip(shares, simulated.quantiles(shares), strict=True))
    tracks = [
        Track(
            name,
            simulated.statistic(name) if isinstance(name, str) else quantiles[name],
            np.array([row.get(name, Mark()) for row in marks]).reshape(-1, 3).T,
        )
        for name in names
    ]
    band, noisy = np.array([quantiles[tail] for tail in tails]), simulated.readings is not cloud
    return Series(None, None, x, band, tracks, at, measured, limits, None, False, noisy)
