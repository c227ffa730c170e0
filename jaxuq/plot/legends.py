"""The legends of a predictive check."""

from typing import Any

import numpy as np
from matplotlib.legend_handler import HandlerTuple
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from jaxuq.plot.canvas import FIT, joined
from jaxuq.plot.series import Series

LIMIT: dict[str, Any] = {"color": "0.4", "lw": 0.7, "ls": "-."}
# The width of an entry in inches: that of its symbol, and of each letter.
_SYMBOL, _LETTER = 0.75, 0.065


def line_style(central: bool) -> dict[str, Any]:
    return {"lw": 1.8} if central else {"lw": 1, "ls": "--"}


def mark_style(central: bool, ink: str) -> dict[str, Any]:
    fill = {"mfc": ink, "ms": 4.5} if central else {"mfc": "white", "ms": 3.5}
    return {"ls": "none", "marker": "o", "color": ink, "mew": 0.8, **fill}


def add_legends(
    axes: np.ndarray, groups: list[list[Series]], level: float, timed: bool, own_figure: bool
) -> None:
    """One for the kinds of mark, and one on each panel that holds several curves."""
    series = [each for group in groups for each in group]
    keys = _keys(series, FIT if len(series) == len(groups) else "0.3", level, timed)
    options: dict[str, Any] = {"edgecolor": "none", "fontsize": "small", "handlelength": 2.8}
    options["handler_map"] = {tuple: HandlerTuple(ndivide=None)}
    if own_figure:
        figure, (handles, labels) = axes[0].figure, zip(*keys, strict=True)
        widest = _SYMBOL + _LETTER * max(map(len, labels))
        columns = max(1, int(figure.get_figwidth() / widest))
        figure.legend(handles, labels, loc="outside lower center", ncols=columns, **options)
    for one, group in zip(axes, groups, strict=True):
        names, arms = ({getattr(each, part) for each in group} for part in ("name", "arm"))
        entries = [
            (
                Line2D([], [], color=f"C{number}"),
                joined(each.name if len(names) > 1 else None, each.arm if len(arms) > 1 else None),
            )
            for number, each in enumerate(group if len(group) > 1 else [])
        ]
        if entries := entries + (keys if one is axes[0] and not own_figure else []):
            one.legend(*zip(*entries, strict=True), ncols=1 + len(entries) // 9, **options)


def _keys(series: list[Series], colour: str, level: float, timed: bool) -> list[tuple[Any, str]]:
    keys, share = [], f"{100 * level:.4g}%"
    for central in (True, False):
        names = dict.fromkeys(_describe(each, central) for each in series)
        if label := " or ".join(filter(None, names)):
            line = Line2D([], [], color=colour, **line_style(central))
            if any(len(each.at) for each in series):
                mark = Line2D([], [], **mark_style(central, "black"))
                keys.append(((line, mark), f"{label}: fit, data"))
            else:
                keys.append((line, label))
    of = "fitted readings, with noise" if any(s.noisy for s in series) else "the fitted population"
    keys.append((Patch(color=colour, alpha=0.2, lw=0), f"{share} of {of}"))
    if any(np.isfinite(track.data[1]).any() for each in series for track in each.tracks):
        bar = Line2D([], [], color="black", ls="none", marker="|", ms=10)
        keys.append((bar, f"{share} interval of the data"))
    if series[0].prior is not None:
        style: dict[str, Any] = {"ls": ":"} if timed else {"ls": "none", "marker": "x"}
        keys.append((Line2D([], [], color=colour, **style), "mean under the prior"))
    if any(np.isfinite(each.limits).any() for each in series):
        keys.append((Line2D([], [], **LIMIT), "limit of the assay"))
    return keys


def _describe(series: Series, central: bool) -> str:
    """In words, a series' first statistic, or all its others."""
    geometric = any(each.geometric for each in series.measured)
    words = {"mean": "geometric mean" if geometric else "mean", 0.5: "median", "-SD": ""}
    words["+SD"] = "×/÷ geometric SD" if geometric else "mean ± SD"
    names = [track.name for track in (series.tracks[:1] if central else series.tracks[1:])]
    parts = [words[name] for name in names if name in words]
    if shares := sorted(100 * float(name) for name in names if name not in words):
        noun = "percentiles " if len(shares) > 1 else "percentile "
        parts.append(noun + " and ".join(f"{share:.4g}" for share in shares))
    return ", ".join(filter(None, parts))
