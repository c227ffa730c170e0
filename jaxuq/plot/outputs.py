"""The outputs of the fitted population, against the data."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from jaxuq._checks import as_scalar
from jaxuq.data.summary import Summary
from jaxuq.models.readouts import Readout
from jaxuq.moments.result import MomentFit
from jaxuq.moments.target import Covariance, Target
from jaxuq.plot.canvas import as_axes, literal, panels
from jaxuq.plot.clouds import Cloud, as_result
from jaxuq.population.result import Population
from jaxuq.results.distribution import Distribution
from jaxuq.results.readouts import readouts_of

_MOST_NAMED = 30
_OUTER, _INNER = 0.13, 0.22


class _Numbers(NamedTuple):
    """One value for each output, NaN where there is none."""

    prior: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    sd: np.ndarray
    data: np.ndarray
    data_error: np.ndarray
    data_sd: np.ndarray

    def at(self, indices: list[int]) -> "_Numbers":
        return _Numbers(*(values[indices] for values in self))


def predictions(fit: Distribution, *, level: Any = 0.9, ax: Any = None) -> Any:
    """Draw the population's outputs against the data, over time if the model or table has times.

    The line is the fitted mean, and the pale band holds the central `level` of the population.
    Where spreads were measured, the darker band is the fitted mean ± SD with the assay's noise, to
    compare with the data's thin bars. Thick bars are standard errors.

    Args:
        fit: A moment fit or a population. Any other result is drawn without data.
        level: The share of the population in the pale band.
        ax: One set of axes for everything, or an array with one for each observable.

    Returns:
        The axes: one set, or a vector if there are several.
    """
    fit = as_result(fit, "predictions", "fit")
    if not 0 < (level := float(as_scalar(level, "level"))) < 1:
        raise ValueError(f"`level` must lie between 0 and 1, but is {level}.")
    target = fit.terms.target if isinstance(fit, MomentFit) else None
    if isinstance(fit, Population):
        target = Target(fit.data.target, fit.data.sigma, None, fit.data)
    numbers = _numbers(fit, target, level)
    readouts = _readouts(fit, target, len(numbers.mean))
    timed = all(readout.time is not None for readout in readouts.values())
    names = list(dict.fromkeys(readout.name for readout in readouts.values()))
    together = not timed or (ax is not None and as_axes(ax).size == 1)
    groups = [names] if together else [[name] for name in names]
    axes = panels(ax, len(groups), "observables", (5.2, 3.8))
    for one, group in zip(axes, groups, strict=True):
        shown = {index: readout for index, readout in readouts.items() if readout.name in group}
        series = (_over_time if timed else _side_by_side)(one, shown, numbers)
        _add_prior_to_view(one, numbers.at(list(shown)))
        if handles := series + (_key(numbers, level, timed) if one is axes[0] else []):
            columns = 1 + len(handles) // 8
            one.legend(handles=handles, edgecolor="none", fontsize="small", ncols=columns)
    return axes[0] if len(axes) == 1 else axes


def _numbers(fit: Distribution, target: Target | None, level: float) -> _Numbers:
    ensemble = fit.ensemble
    values = np.asarray(ensemble.x if target is not None and target.of_inputs else ensemble.filled)
    if target is not None and target.A is not None:
        values = values @ np.asarray(target.A).T
    cloud, prior = Cloud.of(values, fit.weights), Cloud.of(values, ensemble.weights)
    size, tails = values.shape[1], [(1 - level) / 2, (1 + level) / 2]
    low, high = np.transpose([cloud.quantile(tails, column) for column in range(size)])
    readings, noise = cloud.rows.copy(), np.zeros(size)
    data, error, spread = np.full((3, size), np.nan)
    if target is not None:
        statistics, measured = target.statistics, np.arange(size)
        if isinstance(statistics, Summary):
            measured = np.asarray(statistics.readout)[: statistics.mean.size]
            true: Any = readings[:, measured]
            readings[:, measured], variance = statistics.assay.moments(true)
            noise[measured] = cloud.weights @ np.asarray(variance)
            sd = np.asarray(statistics.sd)
            spread[measured] = np.where(sd > 0, sd, np.nan)
        elif isinstance(statistics, Covariance):
            spread = np.sqrt(np.diag(statistics.cov))
        data[measured] = np.asarray(target.y)[: len(measured)]
        if target.sigma is not None:
            error[measured] = np.asarray(target.standard_errors)[: len(measured)]
    mean = cloud.weights @ readings
    sd = np.sqrt(cloud.weights @ (readings - mean) ** 2 + noise)
    sd = sd if np.isfinite(spread).any() else np.full(size, np.nan)
    # A population's nodes are not the prior's.
    before = np.full(size, np.nan) if isinstance(fit, Population) else prior.weights @ prior.rows
    return _Numbers(before, mean, low, high, sd, data, error, spread)


def _readouts(fit: Distribution, target: Target | None, size: int) -> dict[int, Readout]:
    plain = dict.fromkeys(range(size), Readout())
    if target is not None and target.A is not None:
        return plain
    if target is not None and target.of_inputs:
        return {index: Readout(name=name) for index, name in enumerate(fit.names)}
    return readouts_of(fit) or plain


def _over_time(ax: Axes, readouts: dict[int, Readout], numbers: _Numbers) -> list[Any]:
    """Draw one curve for each observable and arm, and give their legend entries."""
    series: dict[tuple[str | None, str | None], list[tuple[Any, int]]] = {}
    for index, (arm, time, name) in readouts.items():
        series.setdefault((name, arm), []).append((time, index))
    names, handles = {name for name, _ in series}, []
    for number, ((name, arm), members) in enumerate(series.items()):
        times, indices = zip(*sorted(members), strict=True)
        line = _draw(ax, np.array(times), numbers.at(list(indices)), f"C{number}", len(times) > 1)
        if label := _join(name if len(names) > 1 else None, arm):
            line.set_label(label)
            handles.append(line)
    times = np.unique([readout.time or 0.0 for readout in readouts.values()])
    if times[0] > 0 and times[-1] > 1e3 * times[0]:
        ax.set_xscale("log")
    ax.set(xlabel="time", ylabel=(_join(*names) if len(names) == 1 else "") or "output")
    return handles


def _side_by_side(ax: Axes, readouts: dict[int, Readout], numbers: _Numbers) -> list[Any]:
    """Draw outputs that have no times, in order."""
    indices = sorted(readouts)
    _draw(ax, np.array(indices), numbers.at(indices), "C0", False)
    labels = [
        _join(name, arm, None if time is None else f"t = {time:g}")
        for arm, time, name in map(readouts.__getitem__, indices)
    ]
    if all(labels) and len(labels) <= _MOST_NAMED:
        ax.set_xticks(indices, labels, rotation=0 if len("".join(labels)) < 40 else 90)
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        ax.set_xlabel("readout")
    ax.set(xlim=(indices[0] - 0.6, indices[-1] + 0.6), ylabel="value")
    return []


def _draw(ax: Axes, x: np.ndarray, at: _Numbers, colour: str, joined: bool) -> Line2D:
    bands = [(at.low, at.high, _OUTER)]
    if np.isfinite(at.sd).any():
        bands.append((at.mean - at.sd, at.mean + at.sd, _INNER))
    for low, high, alpha in bands:
        if joined:
            ax.fill_between(x, low, high, color=colour, alpha=alpha, linewidth=0)
        else:
            ax.vlines(x, low, high, color=colour, alpha=1.5 * alpha, linewidth=12)
    apart: dict[str, Any] = {"linestyle": "none", "marker": "_", "markersize": 14}
    style = {} if joined else apart
    (line,) = ax.plot(x, at.mean, color=colour, gid="fit", **style)
    # Added as an artist, so that a far-off prior does not set the limits.
    ax.add_artist(Line2D(x, at.prior, color=colour, alpha=0.7, gid="prior", **_prior_style(joined)))
    for bars, width, caps in ((at.data_sd, 0.8, 2.5), (at.data_error, 2.5, 0)):
        if (known := np.isfinite(bars)).any():
            centres = x[known], at.data[known]
            ax.errorbar(*centres, bars[known], fmt="none", c=colour, lw=width, capsize=caps)
    if np.isfinite(at.data).any():
        ax.plot(x, at.data, "o", color=colour, mec="black", mew=0.7, ms=4.5, gid="data")
    return line


def _prior_style(joined: bool) -> dict[str, Any]:
    return {"linestyle": ":"} if joined else {"linestyle": "none", "marker": "x"}


def _add_prior_to_view(ax: Axes, at: _Numbers) -> None:
    """Show as much of the prior's mean as leaves the fit over half of the height."""
    low, high = np.nanmin([at.low, at.data]), np.nanmax([at.high, at.data])
    near = np.abs(at.prior - (low + high) / 2) <= high - low
    x = np.full(near.sum(), ax.dataLim.x0)
    ax.update_datalim(np.column_stack([x, at.prior[near]]), updatex=False)
    ax.autoscale_view()


def _key(numbers: _Numbers, level: float, joined: bool) -> list[Any]:
    data = "data" + " ± s.e." * bool(np.isfinite(numbers.data_error).any())
    data += ", ± SD" * bool(np.isfinite(numbers.data_sd).any())
    entries = [
        (numbers.data, Line2D([], [], color="0.3", marker="o", ms=4.5, ls="none", label=data)),
        (numbers.mean, Line2D([], [], color="0.3", label="fitted mean")),
        (numbers.sd, Patch(color="0.3", alpha=_OUTER + _INNER, lw=0, label="fitted ± SD")),
        (numbers.low, Patch(color="0.3", alpha=_OUTER, lw=0, label=f"{100 * level:.4g}% of fit")),
        (numbers.prior, Line2D([], [], color="0.3", label="prior mean", **_prior_style(joined))),
    ]
    return [handle for values, handle in entries if np.isfinite(values).any()]


def _join(*parts: str | None) -> str:
    return literal(", ".join(part for part in parts if part is not None))
