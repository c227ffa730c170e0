"""What the fitted population would read, with the assay's noise, at as many times as possible."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import ndtri

from jaxuq.data.assay import Assay
from jaxuq.ensemble.evaluate import evaluate
from jaxuq.models.base import as_model
from jaxuq.models.readouts import Readout
from jaxuq.plot.clouds import Cloud
from jaxuq.results.distribution import Distribution

_MOST_NODES, _READINGS, _TIMES = 4096, 8192, 120


class Simulated(NamedTuple):
    """Readings in columns, without the assay's limits, and their moments, with them."""

    readings: Cloud
    mean: np.ndarray
    sd: np.ndarray
    logged: np.ndarray
    """Where the moments are those of logarithms."""

    def statistic(self, name: str) -> np.ndarray:
        """The statistic that `Observations.marks` has under this name."""
        values = self.mean + {"mean": 0, "+SD": 1, "-SD": -1}[name] * self.sd
        return np.exp(values, values, where=self.logged)

    def quantiles(self, shares: Any) -> np.ndarray:
        rows, weights = self.readings
        return np.quantile(rows, shares, 0, weights=weights, method="inverted_cdf")


def assay_at(assay: Assay | None, columns: np.ndarray) -> Assay:
    """The assay of each of some of its `columns`, in NumPy. Column -1 has no noise or limit."""
    if assay is None:
        return Assay(*np.zeros((2, len(columns))))  # pyright: ignore[reportArgumentType]
    blanks = {"lower": -np.inf, "upper": np.inf}
    fields = {
        name: np.where(columns < 0, blanks.get(name, 0), np.asarray(value, float)[..., columns])
        for name, value in vars(assay).items()
        if value is not None
    }
    return Assay(**fields)  # pyright: ignore[reportArgumentType]


def simulate(cloud: Cloud, assay: Any) -> Simulated:
    """`cloud` holds the true values, with a column for each of the assay's."""
    u, weights = cloud
    means, variances = assay.moments(u)
    mean = weights @ means
    sd = np.sqrt(weights @ ((means - mean) ** 2 + variances))
    logged = np.broadcast_to(assay.if_log(True, False), mean.shape)
    if np.any(variances):
        readings = read(cloud, dataclasses.replace(assay, lower=None, upper=None))
        return Simulated(readings, mean, sd, logged)
    return Simulated(cloud, mean, sd, logged)


def read(cloud: Cloud, assay: Any, count: int = _READINGS) -> Cloud:
    """At least `count` noisy readings. One draw serves every column, so that curves are smooth."""
    copies = -(-count // len(cloud.rows))
    size = copies * len(cloud.rows)
    normal = ndtri((np.random.default_rng(0).permutation(size) + 0.5) / size)
    readings = assay.read(np.tile(cloud.rows, (copies, 1)), normal[:, None])
    readings = np.exp(readings, readings, where=assay.if_log(True, False))
    return Cloud(readings, np.tile(cloud.weights, copies) / copies)


def at_more_times(result: Distribution, model: Any) -> tuple[Cloud, list[Readout]] | None:
    """The outputs of the user's `model`, or else of the result's on a fine grid, if it has one."""
    ensemble = result.ensemble
    x = jax.ShapeDtypeStruct(ensemble.x.shape[1:], ensemble.x.dtype)
    if model is not None:
        table = as_model(model).readouts(x)
        if table is None or np.isnan(table.times).any():
            raise ValueError(
                "`model` must have times, as an ODEModel or a `Labelled` function has."
            )
        return _solved(result, model)[0], table.rows()
    if not ensemble.runnable:
        return None
    own = as_model(ensemble.model)
    finer = own.at_more_times(_finer)
    coarse = own.readouts(x)
    # `observe` may be written for the model's own times, and then fails or gives other numbers.
    try:
        table = finer.readouts(x)
        if coarse is None or table is None or len(table.names) == len(coarse.names):
            return None
        cloud, nodes = _solved(result, finer)
    except (TypeError, ValueError, IndexError):
        return None
    place = {row: index for index, row in enumerate(table.rows())}
    if cloud.rows.shape[1] != len(table.names) or not len(nodes):
        return None
    again = cloud.rows[:, [place[row] for row in coarse.rows()]]
    before = np.asarray(ensemble.u)[nodes]
    scale = 0.01 * np.abs(before).mean(0) + 1e-4 * np.abs(before).max()
    return (cloud, table.rows()) if np.all(np.abs(again - before).mean(0) <= scale) else None


def _solved(result: Distribution, model: Any) -> tuple[Cloud, np.ndarray]:
    """The outputs of the nodes that carry weight, or of a sample of them, and which those are."""
    weights = np.asarray(result.weights, float)
    nodes = np.flatnonzero(weights > 0)
    weights = weights[nodes]
    if len(nodes) > _MOST_NODES:
        # Stratified along the outputs' size, the sample keeps their quantiles well.
        order = np.argsort(np.asarray(result.ensemble.u)[nodes].sum(1))
        ends = np.cumsum(weights[order]) / weights.sum()
        picked = np.searchsorted(ends, (np.arange(_MOST_NODES) + 0.5) / _MOST_NODES)
        nodes, weights = np.unique(nodes[order][picked], return_counts=True)
    x = jax.device_put(np.asarray(result.ensemble.x)[nodes])
    u, ok = map(np.asarray, evaluate(model, x))
    return Cloud.of(u[ok], weights[ok]), nodes[ok]


def _finer(start: float, ts: np.ndarray, events: np.ndarray) -> np.ndarray:
    """Even steps, more where readings are close, and a time on each side of every event."""
    first, last = ts.min(), ts.max()
    if first == last:
        return ts
    # Readings that begin long after the start, as at steady state, leave that stretch out.
    start = start if first - start <= last - first else first
    events = events[(events >= start) & (events < last)]
    knots = np.unique([start, *ts, *events])
    parts = np.linspace(
        0, len(knots) - 1, max(_TIMES // (2 * len(knots)), 1) * (len(knots) - 1) + 1
    )
    around = events + 1e-4 * (last - start) * np.array([[-1], [1]])
    times = [np.interp(parts, np.arange(len(knots)), knots), np.linspace(start, last, _TIMES // 2)]
    return np.unique(np.concatenate([*times, around.ravel()]).clip(start, last))
