"""Axes, colours and labels that every plot shares."""

import math
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from jaxuq._checks import as_count, as_scalar

FIT = "C0"
PRIOR = "0.6"
TRUTH = "C3"
MAX_PANELS, MAX_BINS = 64, 10_000


def new_axes(rows: int, columns: int, size: tuple[float, float]) -> np.ndarray:
    """A new figure with a grid of panels, each of `size` inches."""
    import matplotlib.pyplot as plt  # It picks a backend, which a user's own axes never need.

    inches = (columns * size[0], rows * size[1])
    return plt.subplots(rows, columns, figsize=inches, squeeze=False, layout="constrained")[1]


def as_axes(ax: Any) -> np.ndarray:
    axes = np.atleast_1d(np.asarray(ax, object))
    if axes.size == 0 or not all(isinstance(one, Axes) for one in axes.flat):
        raise TypeError(f"`ax` must be Matplotlib axes or an array of them, but is {ax!r}.")
    return axes


def panels(ax: Any, count: int, of: str, size: tuple[float, float] = (3.2, 2.5)) -> np.ndarray:
    """`count` axes in a vector: the first of `ax`, or new ones."""
    if ax is not None:
        axes = as_axes(ax).ravel()
        if axes.size < count:
            raise ValueError(f"`ax` has {axes.size} axes, but there are {count} {of} to draw.")
        return axes[:count]
    if count > MAX_PANELS:
        raise ValueError(f"There are {count} {of} to draw, and a new figure holds {MAX_PANELS}.")
    rows = math.ceil(count / max(3, math.ceil(math.sqrt(count))))
    axes = new_axes(rows, math.ceil(count / rows), size).ravel()
    for spare in axes[count:]:
        spare.remove()
    return axes[:count]


def panel(ax: Any) -> Axes:
    """One set of axes."""
    if ax is not None and as_axes(ax).size > 1:
        raise ValueError(f"`ax` has {as_axes(ax).size} axes, but this plot takes one.")
    return panels(ax, 1, "plots", (5.2, 4.0))[0]


def literal(name: Any) -> str:
    """A user's name, as a label that Matplotlib shows as it is written."""
    text = str(name).replace("$", r"\$") if mpl.rcParams["text.parse_math"] else str(name)
    return f" {text}" if text.startswith("_") else text  # Legends skip a leading underscore.


def joined(*parts: str | None) -> str:
    """Users' names as one label."""
    return literal(", ".join(part for part in parts if part is not None))


def of_arm(arm: str | None) -> str | None:
    """A title, in which a bare number would say nothing."""
    return f"arm {arm}" if arm and not any(map(str.isalpha, arm)) else arm


def as_level(level: Any) -> float:
    if not 0 < (level := float(as_scalar(level, "level"))) < 1:
        raise ValueError(f"`level` must lie between 0 and 1, but is {level}.")
    return level


def as_bins(bins: Any) -> int | None:
    if bins is not None and (bins := as_count(bins, "bins")) > MAX_BINS:
        raise ValueError(f"`bins` is {bins:,}, and the limit is {MAX_BINS:,}.")
    return bins


def tick_logarithm(axis: Axis, lower: float, upper: float) -> None:
    """Label a log axis in plain numbers, since the default labels collide within a decade."""
    decades = math.log10(upper / lower)
    if decades > 3:
        return
    steps = (1.0, 3.0) if decades > 1.5 else (1.0, 2.0, 5.0)
    if decades > 2.5 or (decades > 1.95 and not 2e-3 < lower < upper < 1e4):
        steps = (1.0,)  # Many labels, or long ones, would collide too.
    axis.set_major_locator(LogLocator(subs=steps) if decades > 0.8 else MaxNLocator(4))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.6g}"))
    axis.set_minor_formatter(NullFormatter())
