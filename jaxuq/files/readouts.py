"""Which arm, observable and time each output is."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxuq.distribution import Distribution
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.models.ode import ODEModel
from jaxuq.moments.result import MomentFit
from jaxuq.summary import Summary


class Readout(NamedTuple):
    arm: str | None = None
    name: str | None = None
    time: float | None = None


def readouts_of(result: Distribution) -> dict[int, Readout]:
    """The outputs that the model or the data can name, by position."""
    target = result.terms.target if isinstance(result, MomentFit) else None
    table = None if target is None or target.A is not None else target.statistics
    return _of_model(result.ensemble) or _of_table(table) or {}


def positions(summary: Summary) -> np.ndarray:
    """The output that each group of readings measured."""
    return np.asarray(summary.readout)[: summary.mean.size]


def _of_model(ensemble: Ensemble) -> dict[int, Readout] | None:
    """Every output, if the model's times and names account for them."""
    arms = getattr(ensemble.model, "arms", None) or {None: ensemble.model}
    found = []
    for arm, model in arms.items():
        ts, names = getattr(model, "ts", None), getattr(model, "observables", None)
        if names is None and isinstance(model, ODEModel):
            names = _column_names(model, ensemble.x)
            if not names:
                return None
        times = [None] if ts is None else np.asarray(ts, float).tolist()
        found += [Readout(arm, name, time) for time in times for name in names or [None]]
    return dict(enumerate(found)) if len(found) == ensemble.u.shape[1] else None


def _of_table(summary: Any) -> dict[int, Readout] | None:
    """The outputs that a table measured, which it can name without the model."""
    if not isinstance(summary, Summary) or summary.rows is None:
        return None
    pairs = zip(positions(summary).tolist(), summary.rows, strict=True)
    return {index: Readout(row.arm, row.name, row.time) for index, row in pairs}


def _column_names(model: ODEModel, nodes: Any) -> list[str | None]:
    """Empty unless the model observes a table with one row for each time."""
    x = jax.ShapeDtypeStruct(nodes.shape[1:], nodes.dtype)
    y0 = jax.eval_shape(_as_array(model.y0), x) if callable(model.y0) else model.y0
    table = jax.ShapeDtypeStruct((model.ts.size, y0.size), nodes.dtype)
    if model.observe is not None:
        table = jax.eval_shape(_as_array(model.observe), table, x)
    if table.shape[:1] != model.ts.shape:
        return []
    columns, noun = table.size // model.ts.size, "state" if model.observe is None else "output"
    return [None] if columns == 1 else [f"{noun} {column}" for column in range(columns)]


def _as_array(function: Any) -> Any:
    return lambda *arguments: jax.numpy.asarray(function(*arguments))
