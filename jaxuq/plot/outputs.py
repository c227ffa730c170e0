"""The visual predictive check: what the fitted population would read, against the data."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy.interpolate import PchipInterpolator

from jaxuq.models.readouts import Readout
from jaxuq.plot.canvas import (
    FIT,
    as_axes,
    as_level,
    joined,
    new_axes,
    of_arm,
    panels,
    tick_logarithm,
)
from jaxuq.plot.clouds import as_result
from jaxuq.plot.legends import LIMIT, add_legends, line_style, mark_style
from jaxuq.plot.measured import Data, data_of
from jaxuq.plot.series import Series, Track, labels_of, over_time, side_by_side
from jaxuq.plot.snapshots import MOST_BY_DEFAULT, histograms
from jaxuq.results.distribution import Distribution

_MOST_NAMED, _MOST_DOTS, _FEWEST_FOR_A_HISTOGRAM = 30, 200, 20
_SIZE, _MOST_COLUMNS = (4.4, 3.3), 4
# The axis is logarithmic if the data span this factor. It then reaches this far beyond them.
_SPAN_FOR_LOG, _BEYOND_DATA = 50, 30


def predictions(
    fit: Distribution,
    *,
    level: Any = 0.9,
    log: bool | None = None,
    model: Any = None,
    ax: Any = None,
) -> Any:
    """Draw a visual predictive check, with a panel for each arm and observable.

    Lines are statistics of the readings that the fitted population would give, with the assay's
    noise. Marks are the same statistics of the data, with confidence intervals: percentiles if
    there are enough single readings, and otherwise those that the table gave. Single readings with
    no course in time are drawn by `histograms`.

    Args:
        fit: A population, a moment fit or an inversion.
        level: The share of readings in the band, and the confidence level of the intervals.
        log: Whether the axis of values is logarithmic. By default it is if the data span decades.
        model: The same model at more times. An `ODEModel` is solved at more by itself, but any
            other is known only at its own times, and is interpolated between them.
        ax: An array with axes for each panel, or for each observable; or one set for everything.

    Returns:
        The axes: one set, or a vector if there are several.
    """
    fit, level = as_result(fit, "predictions", "fit"), as_level(level)
    data = data_of(fit, level)
    readouts = labels_of(fit, data)
    if model is None and _is_snapshot(data, readouts, ax):
        return histograms(fit, log=log, ax=ax)
    timed = all(readout.time is not None for readout in readouts.values())
    if timed:
        series = over_time(fit, data, readouts, level, model)
    else:
        series = [side_by_side(fit, data, sorted(readouts), level)]
    axes, groups = _arranged(series, ax)
    for one, group in zip(axes, groups, strict=True):
        # The arms of one observable get the same kind of axis.
        alike = [each for each in series if each.name in {member.name for member in group}]
        logarithmic = _spans_decades(alike) if log is None else log
        _panel(one, group, timed, _view(alike if logarithmic else group, logarithmic), logarithmic)
        if not timed:
            _name_outputs(one, readouts)
    add_legends(axes, groups, level, timed, own_figure=ax is None)
    return axes[0] if len(axes) == 1 else axes


def _is_snapshot(data: Data, readouts: dict[int, Readout], ax: Any) -> bool:
    room = MOST_BY_DEFAULT if ax is None else as_axes(ax).size
    sizes = [0 if each.readings is None else len(each.readings) for each in data.measured]
    times = {readouts[each.output].time for each in data.measured}
    return 0 < len(sizes) <= room and min(sizes) >= _FEWEST_FOR_A_HISTOGRAM and len(times) == 1


def _arranged(series: list[Series], ax: Any) -> tuple[np.ndarray, list[list[Series]]]:
    """The axes, and the curves on each. A new figure has a row for each observable, if it can."""
    names = list(dict.fromkeys(each.name for each in series))
    by_name = [[each for each in series if each.name == name] for name in names]
    apart = [[each] for group in by_name for each in group]
    if ax is not None:
        size = as_axes(ax).size
        groups = apart if size >= len(apart) else by_name if size > 1 else [series]
        return panels(ax, len(groups), "observables"), groups
    arms = {len(group) for group in by_name}
    if len(arms) == 1 and 1 < min(arms) <= _MOST_COLUMNS and len(names) <= 8:
        return new_axes(len(names), min(arms), _SIZE).ravel(), apart
    size = _SIZE if len(series) > 1 else (6.4, 4.4)
    return panels(None, len(apart), "arms and observables", size), apart


def _data_values(series: list[Series], tracks: slice = slice(None)) -> np.ndarray:
    """The measured statistics, or the model's centre if there are none."""
    values = np.concatenate([t.data[0] for each in series for t in each.tracks[tracks]])
    values = values[np.isfinite(values)]
    return values if values.size else np.concatenate([each.tracks[0].model for each in series])


def _spans_decades(series: list[Series]) -> bool:
    """Judged by the centres, since a mean less its SD may be near zero by chance."""
    values = _data_values(series, slice(1))
    positive = values[values > 0]
    mostly = len(positive) > len(values) / 2 and values.min() > -0.01 * values.max()
    return bool(mostly and positive.max() >= _SPAN_FOR_LOG * positive.min())


def _view(series: list[Series], log: bool) -> tuple[float, float]:
    """The limits of the axis of values. They hold the data, and the band as far as is useful."""
    data = [_data_values(series), *(t.data[1:].ravel() for s in series for t in s.tracks[:1])]
    data += [m.readings for s in series for m in s.measured if m.readings is not None]
    outer = [t.data[1:].ravel() for s in series for t in s.tracks] + [
        s.band.ravel() for s in series
    ]
    if not log:
        values = np.concatenate([*data, *outer, *(t.model for s in series for t in s.tracks)])
        low, high = np.nanmin(values), np.nanmax(values)
        margin = 0.05 * (high - low or abs(high) or 1)
        return low - margin, high + margin
    centres, shown = _data_values(series, slice(1)), np.concatenate(data)
    if not np.any(centres > 0):
        raise ValueError("`log` needs positive values, and there are none.")
    # Before the first reading a curve may rise from zero, which no log axis can show.
    lows = [np.interp(s.at[s.tracks[0].data[0] > 0], s.x, s.band[0]) for s in series]
    lows = np.concatenate([shown, *lows])
    low = max(lows[lows > 0].min(), centres[centres > 0].min() / _BEYOND_DATA)
    high = np.nanmax(np.concatenate([shown, *outer]))
    margin = (high / low) ** 0.05 * 1.01
    return low / margin, high * margin


def _panel(
    ax: Axes, group: list[Series], timed: bool, view: tuple[float, float], log: bool
) -> None:
    for number, series in enumerate(group):
        colour = FIT if len(group) == 1 else f"C{number}"
        ink = "black" if len(group) == 1 else colour
        (_curves if timed and len(series.x) > 1 else _bars)(ax, series, colour)
        _readings(ax, series, ink)
        for track in series.tracks:
            _marks(ax, series.at, track, track is series.tracks[0], ink)
        for limit in filter(np.isfinite, series.limits):
            ax.axhline(limit, gid="limit", **LIMIT)
    ax.set(yscale="log" if log else "linear", ylim=view)
    if log:
        tick_logarithm(ax.yaxis, *view)
    names, arms = ({getattr(each, part) for each in group} for part in ("name", "arm"))
    ax.set_ylabel((joined(*names) if len(names) == 1 else "") or ("output" if timed else "value"))
    if len(arms) == 1:
        ax.set_title(joined(of_arm(*arms)), fontsize="medium")
    if timed:
        ax.set_xlabel("time")
        times = np.concatenate([each.at if len(each.at) else each.x for each in group])
        if times.min() > 0 and times.max() > 1e3 * times.min():
            ax.set(xscale="log", xlim=(times.min() / 1.5, times.max() * 1.5))


def _smooth(x: np.ndarray, y: np.ndarray, dense: bool) -> tuple[np.ndarray, np.ndarray]:
    """Between sparse times: the cubic that adds no peak, in logarithms where that can be."""
    x, first = np.unique(x, return_index=True)
    y = y[..., first]
    if dense or len(x) < 3:
        return x, y
    fine = np.interp(np.arange(12 * len(x) - 11) / 12, np.arange(len(x)), x)
    values = PchipInterpolator(x, y, axis=-1)(fine)
    # A curve may start from zero, and decay exponentially later.
    start = np.flatnonzero(np.any(np.atleast_2d(y) <= 0, 0)).max(initial=-1) + 1
    if len(x) - start > 2:
        later = fine >= x[start]
        logs = PchipInterpolator(x[start:], np.log(y[..., start:]), axis=-1)(fine[later])
        values[..., later] = np.exp(logs)
    return fine, values


def _curves(ax: Axes, series: Series, colour: str) -> None:
    x, (low, high) = _smooth(series.x, series.band, series.dense)
    ax.fill_between(x, low, high, color=colour, alpha=0.16, linewidth=0, gid="band")
    for track in series.tracks:
        central = track is series.tracks[0]
        style: dict[str, Any] = line_style(central) | {
            "gid": "fit" if central else f"fit {track.name}"
        }
        ax.plot(*_smooth(series.x, track.model, series.dense), color=colour, **style)
    if series.prior is not None:
        prior = _smooth(series.prior[0], series.prior[1], False)
        ax.plot(*prior, color=colour, alpha=0.7, lw=1.2, ls=":", gid="prior")


def _bars(ax: Axes, series: Series, colour: str) -> None:
    """For outputs that are not joined in time."""
    ax.vlines(series.x, *series.band, color=colour, alpha=0.25, linewidth=16, gid="band")
    for track in series.tracks:
        style: dict[str, Any] = {"mew": 2, "gid": "fit"} if track is series.tracks[0] else {}
        ax.plot(series.x, track.model, "_", color=colour, ms=16, **style)
    if series.prior is not None:
        ax.plot(*series.prior, "x", color=colour, alpha=0.7, gid="prior")


def _readings(ax: Axes, series: Series, ink: str) -> None:
    rng, dots = np.random.default_rng(0), []
    # Dots are spread a little sideways, so that they do not hide each other or the marks.
    gaps = np.diff(np.unique(series.at))
    width = min(0.012 * np.ptp(series.x), 0.3 * gaps.min()) if gaps.size else 0
    for time, each in zip(series.at, series.measured, strict=True):
        if each.readings is not None and not each.drawn:
            shown = rng.permutation(each.readings)[:_MOST_DOTS]
            dots.append([time + width * rng.uniform(-1, 1, len(shown)), shown])
    if dots:
        colour = "0.45" if ink == "black" else ink
        x, y = np.hstack(dots)
        ax.scatter(x, y, 6, colour, alpha=0.35, linewidths=0, gid="readings")


def _marks(ax: Axes, x: np.ndarray, track: Track, central: bool, ink: str) -> None:
    value, low, high = track.data
    if np.isfinite(low).any():
        ax.vlines(x, low, high, color=ink, linewidth=1.2 if central else 0.7, zorder=3)
    if np.isfinite(value).any():
        style: dict[str, Any] = mark_style(central, ink) | {
            "gid": "data" if central else f"data {track.name}"
        }
        ax.plot(x, value, zorder=4 + central, **style)


def _name_outputs(ax: Axes, readouts: dict[int, Readout]) -> None:
    indices = sorted(readouts)
    labels = [
        joined(name, arm, None if time is None else f"t = {time:g}")
        for arm, time, name in map(readouts.__getitem__, indices)
    ]
    if all(labels) and len(labels) <= _MOST_NAMED:
        ax.set_xticks(indices, labels, rotation=0 if len("".join(labels)) < 40 else 90)
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        ax.set_xlabel("readout")
    ax.set_xlim(indices[0] - 0.6, indices[-1] + 0.6)
