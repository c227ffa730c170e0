"""The distribution of the inputs, beside the prior."""

from itertools import product
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxuq.plot.canvas import FIT, PRIOR, TRUTH, as_axes, as_bins, new_axes, panels
from jaxuq.plot.clouds import (
    Cloud,
    Span,
    as_inputs,
    as_result,
    as_truth,
    is_single,
    prior_cloud,
    span_of,
)
from jaxuq.results.distribution import Distribution

MAX_PAIRED = 10
_DOTS = 2_000
_TIGHT = {"handlelength": 1.2, "handletextpad": 0.4, "columnspacing": 0.8}


def marginals(
    result: Distribution, inputs: Any = None, *, bins: Any = None, truth: Any = None, ax: Any = None
) -> Any:
    """Draw each input's density over its prior's. On a log axis the density is per decade.

    Args:
        result: A fit or an inversion.
        inputs: Names or positions; by default, all of them.
        bins: Bins across each panel. By default they follow the effective sample size.
        truth: True inputs to draw beside the result, as in a simulated study: a point, or rows.
        ax: An array with axes for each input.

    Returns:
        A vector of axes, or one set if `inputs` is one name or position.
    """
    result = as_result(result, "marginals")
    indices = as_inputs(result, inputs)
    bins, truth = as_bins(bins), as_truth(truth, result)
    axes = panels(ax, len(indices), "`inputs`")
    fit, prior = Cloud.of(result.ensemble.x, result.weights), prior_cloud(result.ensemble)
    for one, index in zip(axes, indices, strict=True):
        span = span_of(result.ensemble, index, fit, prior)
        _histograms(one, span, fit, prior, bins)
        if truth is not None:
            _truth(one, span, truth[:, index])
        one.set_ylabel("density per decade" if span.log else "density")
    axes[0].legend(loc="upper center", ncols=3, frameon=False, fontsize="small", **_TIGHT)
    return axes[0] if is_single(inputs) else axes


def pairs(result: Distribution, inputs: Any = None, *, ax: Any = None) -> np.ndarray:
    """Draw each pair of inputs as dots, the result's over the prior's, under their marginals.

    `ax` is a square array with a row and a column for each of `inputs`, and is returned. The axes
    above its diagonal are hidden.
    """
    result = as_result(result, "pairs")
    indices = as_inputs(result, inputs)
    size = len(indices)
    if ax is None and size > MAX_PAIRED:
        raise ValueError(f"Choose at most {MAX_PAIRED} of the {size} inputs, with `inputs`.")
    axes = new_axes(size, size, (2.3, 2.2)) if ax is None else np.atleast_2d(as_axes(ax))
    if axes.shape != (size, size):
        raise ValueError(f"`ax` has shape {axes.shape}, but {size} inputs need {(size, size)}.")
    fit, prior = Cloud.of(result.ensemble.x, result.weights), prior_cloud(result.ensemble)
    spans = [span_of(result.ensemble, index, fit, prior) for index in indices]
    for (row, up), (column, across) in product(enumerate(spans), repeat=2):
        one = axes[row, column]
        if column > row:
            one.set_visible(False)
        elif column == row:
            _histograms(one, across, fit, prior, None)
            one.set_yticks([])
        else:
            _dots(one, across, up, fit, prior)
        if row < size - 1:
            one.set_xlabel("")
            one.tick_params(which="both", labelbottom=False)
        if column > 0:
            one.set_ylabel("")
            one.tick_params(which="both", labelleft=False)
    axes[0, 0].legend(loc="upper center", ncols=2, frameon=False, fontsize="small")
    return axes


def _histograms(ax: Axes, span: Span, fit: Cloud, prior: Cloud, bins: int | None) -> None:
    # Rice's rule, over the part of the axis that holds the result.
    bins = bins or int(np.clip(2 * fit.ess ** (1 / 3) / max(span.filled, 0.2), 10, 100))
    edges = span.grid(bins + 1)
    widths = np.diff(np.log10(edges) if span.log else edges)
    before, after = (
        np.histogram(cloud.rows[:, span.index], edges, weights=cloud.weights)[0] / widths
        for cloud in (prior, fit)
    )
    ax.stairs(after, edges, fill=True, color=FIT, alpha=0.75, label="fit")
    ax.stairs(before, edges, baseline=None, color="0.3", linestyle="--", label="prior")
    span.apply(ax.xaxis)
    ax.set_ylim(0, 1.22 * max(after.max(), before.max()))


def _truth(ax: Axes, span: Span, values: np.ndarray) -> None:
    """A line at one true value, or a histogram of several."""
    style: dict[str, Any] = {"color": TRUTH, "linewidth": 1.6, "label": "truth", "gid": "truth"}
    shown = values[values > 0] if span.log else values
    if not shown.size:
        return
    ax.set_xlim(min(span.lower, shown.min()), max(span.upper, shown.max()))
    if not np.ptp(shown):
        ax.axvline(shown[0], ymax=0.82, clip_on=False, zorder=3, **style)
        return
    scaled = np.log10(shown) if span.log else shown
    density, edges = np.histogram(
        scaled, min(int(1.5 * len(values) ** (1 / 3)) + 1, 50), density=True
    )
    ax.stairs(density, 10**edges if span.log else edges, **style)
    ax.set_ylim(0, max(ax.get_ylim()[1], 1.22 * density.max()))


def _dots(ax: Axes, across: Span, up: Span, fit: Cloud, prior: Cloud) -> None:
    for cloud, colour, label in ((prior, PRIOR, "prior"), (fit, FIT, "fit")):
        shown = across.holds(cloud.rows) & up.holds(cloud.rows)
        if shown.any():
            rows = Cloud.of(cloud.rows[shown], cloud.weights[shown]).thinned(_DOTS)
            x, y = rows[:, across.index], rows[:, up.index]
            area = np.clip(6_000 / max(len(rows), 1), 3, 14) if cloud is fit else 3
            ax.scatter(x, y, area, colour, alpha=0.55, linewidths=0, label=label, rasterized=True)
    across.apply(ax.xaxis)
    up.apply(ax.yaxis)
