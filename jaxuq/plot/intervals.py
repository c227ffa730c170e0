"""A population's typical values and spreads, with their confidence intervals."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxuq.plot.canvas import FIT, TRUTH, as_axes, literal, new_axes
from jaxuq.plot.clouds import as_inputs, as_result, as_truth
from jaxuq.population.result import Population

MAX_ROWS = 40


def estimates(
    population: Population,
    inputs: Any = None,
    *,
    level: Any = 0.9,
    truth: Any = None,
    ax: Any = None,
) -> np.ndarray:
    """Draw `population.table(level)`: a row for each input, with its typical value and its spread.

    Args:
        population: A result of `fit_population`.
        inputs: Names or positions; by default, all that the prior does not fix.
        level: The confidence level of the intervals.
        truth: Rows of inputs whose own medians and spreads to mark, as in a simulated study.
            One point marks only the typical values.
        ax: An array with two columns and a row for each input, which is returned.
    """
    if not isinstance(as_result(population, "estimates", "population"), Population):
        raise TypeError("`population` must be a result of `fit_population`. Use `marginals`.")
    table, family = population.table(level), population.solutions[0].family
    indices = list(family.coordinates.free) if inputs is None else as_inputs(population, inputs)
    if ax is None and len(indices) > MAX_ROWS:
        raise ValueError(f"Choose at most {MAX_ROWS} of the {len(indices)} inputs, with `inputs`.")
    truth, shape = as_truth(truth, population), (len(indices), 2)
    if ax is None:
        axes = new_axes(*shape, (3.6, 0.62 + 0.75 / len(indices)))
    elif (axes := np.atleast_2d(as_axes(ax))).shape != shape:
        raise ValueError(f"`ax` has shape {axes.shape}, but {shape[0]} inputs need {shape}.")
    logs, true = np.array(population.prior.log_scaled), np.full((2, population.dim), np.nan)
    if truth is not None:
        true = np.array([np.median(truth, 0), np.log(truth, truth.copy(), where=logs).std(0)])
        if len(truth) == 1:  # One point gives typical values, and says nothing of a spread.
            true[1] = np.nan
    numbers = table.to_numpy().reshape(-1, 2, 3)
    # SDs of logarithms have no unit, so they share a scale.
    alike = [index for index in indices if logs[index]]
    widest = np.nanmax([0, *numbers[alike, 1, 2], *true[1, alike]])
    for (left, right), index in zip(axes, indices, strict=True):
        _draw(left, numbers[index, 0], true[0, index])
        left.set_ylabel(literal(population.names[index]), rotation=0, ha="right", va="center")
        if numbers[index, 1, 2] == 0:
            right.text(0.5, 0.3, "the same in all", ha="center", color="0.4", fontsize="small")
            right.set_axis_off()
            continue
        _draw(right, numbers[index, 1], true[1, index])
        right.set_xlim(0, 1.1 * (widest if logs[index] else right.get_xlim()[1]))
    kinds = {"SD of log" if logs[i] else "SD" for i in indices if numbers[i, 1, 2]} or {"SD"}
    marked = "" if truth is None else "; red is the truth"
    axes[0, 0].set_title(
        f"typical value, {100 * float(level):.4g}% interval{marked}", size="medium"
    )
    axes[0, 1].set_title(f"spread ({' or '.join(sorted(kinds))})", size="medium")
    return axes


def _draw(ax: Axes, numbers: np.ndarray, true: float) -> None:
    value, low, high = numbers
    ax.plot([low, high], [0, 0], color=FIT, linewidth=2.5, solid_capstyle="butt", gid="interval")
    ax.plot(value, 0, "o", color=FIT, ms=7, gid="estimate")
    if np.isfinite(true):
        ax.plot(true, 0, "|", color=TRUTH, ms=16, mew=2, gid="truth")
    # Enough digits to tell the limits apart.
    digits = int(np.clip(2 + np.log10(abs(value) / (high - low or np.inf) + 1), 3, 9))
    text = "{:.9g} ({:.9g} to {:.9g})".format(*(float(f"{each:.{digits}g}") for each in numbers))
    ax.text(0.5, 1, text, transform=ax.transAxes, ha="center", va="top", fontsize="small")
    ax.margins(x=0.35)
    ax.set(ylim=(-0.8, 1.9), yticks=[])
    ax.spines[["left", "right", "top"]].set_visible(False)
    ax.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    ax.xaxis.set_major_formatter(lambda tick, _: f"{tick:.7g}")
    ax.tick_params(labelsize="small")
