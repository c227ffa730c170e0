"""The distribution of each output's single readings, observed and fitted."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxuq.models.readouts import Readout
from jaxuq.plot.canvas import FIT, as_bins, joined, of_arm, panels, tick_logarithm
from jaxuq.plot.clouds import Cloud, as_result, is_single
from jaxuq.plot.measured import Observations, data_of
from jaxuq.plot.series import labels_of, name_in_table
from jaxuq.plot.simulated import assay_at, read
from jaxuq.results.distribution import Distribution

MOST_BY_DEFAULT = 16
_TAILS, _SPAN_FOR_LOG = [0.002, 0.998], 50


def histograms(
    result: Distribution,
    outputs: Any = None,
    *,
    bins: Any = None,
    log: bool | None = None,
    ax: Any = None,
) -> Any:
    """Draw the single readings of each output as a histogram, under the fitted one.

    The fitted readings have the assay's noise and limits, as the observed ones do.

    Args:
        result: An inversion, or a fit to a table of single readings.
        outputs: Positions among the model's outputs. By default, up to 16 of those measured.
        bins: Bins across each panel. By default they follow the number of readings.
        log: Whether the axis is logarithmic. By default it is if the readings span decades.
        ax: An array with axes for each output.

    Returns:
        The axes: one set, or a vector if there are several.
    """
    result, bins = as_result(result, "histograms"), as_bins(bins)
    data = data_of(result, 0.9)
    measured = {each.output: each for each in data.measured if each.readings is not None}
    if not measured:
        raise ValueError("`result` holds no single readings. For summaries, use `predictions`.")
    if outputs is None:
        picked = np.linspace(0, len(measured) - 1, min(len(measured), MOST_BY_DEFAULT)).round()
        outputs = np.array(sorted(measured))[picked.astype(int)]
    chosen = np.ravel([outputs] if is_single(outputs) else list(outputs)).tolist()
    if not chosen or not set(chosen) <= set(measured):
        raise ValueError(f"`outputs` must be among {list(measured)}, but is {outputs!r}.")
    axes, readouts = panels(ax, len(chosen), "`outputs`"), labels_of(result, data)
    for one, output in zip(axes, chosen, strict=True):
        each = measured[output]
        assay: Any = assay_at(data.assay, np.array([each.column]))
        cloud = Cloud.of(assay.sampled(data.values[:, [output]]), result.weights)
        assert each.readings is not None
        # Rice's rule. The fit is no smoother than its effective number of nodes allows.
        rice = int(np.clip(2 * min(len(each.readings), cloud.ess) ** (1 / 3), 6, 50))
        _draw(one, each, read(cloud, assay, 2**16), bins or rice, log)
        readout = readouts.get(output, Readout())
        name = name_in_table(result, [output], readout)
        one.set_xlabel(
            joined(name) or ("output" if readout.time is not None else f"output {output}")
        )
        time = None if readout.time is None else f"t = {readout.time:g}"
        one.set_title(joined(of_arm(readout.arm), time), fontsize="medium")
    axes[0].legend(loc="upper center", ncols=2, frameon=False, fontsize="small")
    return axes[0] if len(axes) == 1 else axes


def _draw(ax: Axes, each: Observations, fitted: Cloud, bins: int, log: bool | None) -> None:
    assert each.readings is not None
    observed = Cloud.of(each.readings[:, None], np.ones(len(each.readings)))
    seen = observed.quantile(_TAILS, 0)
    if log is None:
        log = bool(seen[0] > 0 and seen[1] > _SPAN_FOR_LOG * seen[0])
    ends = np.array([seen, fitted.quantile([0.01, 0.99], 0)])
    if log and not np.any(each.readings > 0):
        raise ValueError("`log` needs positive readings, and there are none.")
    lower = np.min([each.readings[each.readings > 0].min(), *ends[ends > 0]]) if log else ends.min()
    upper = ends.max()
    if lower == upper:
        lower, upper = np.sort([lower / 2, 2 * upper]) if lower else (-1, 1)
    edges = (np.geomspace if log else np.linspace)(lower, upper, bins + 1)
    widths = np.diff(np.log10(edges) if log else edges)
    data, model = (
        np.histogram(cloud.rows[:, 0], edges, weights=cloud.weights)[0] / widths
        for cloud in (observed, fitted)
    )
    ax.stairs(data, edges, fill=True, color="0.75", label="observed")
    ax.stairs(model, edges, color=FIT, linewidth=1.8, label="fitted")
    ax.set(ylim=(0, 1.25 * max(data.max(), model.max())), xscale="log" if log else "linear")
    ax.set_ylabel("density per decade" if log else "density")
    if log:
        tick_logarithm(ax.xaxis, lower, upper)
