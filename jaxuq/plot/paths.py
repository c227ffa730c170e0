"""How a result changes with λ, and with the number of nodes."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxuq._checks import as_rows, as_scalar, as_vector, require_eager
from jaxuq.metrics.stopping import Convergence
from jaxuq.moments.path import LamPath
from jaxuq.moments.result import MomentFit
from jaxuq.plot.canvas import FIT, literal, panel, panels, tick_logarithm

_REFERENCE: dict[str, Any] = {"color": "0.3", "linewidth": 1}


def lam_path(path: LamPath, fit: MomentFit | None = None, *, ax: Any = None) -> np.ndarray:
    """Draw the misfit, and beside it the effective sample size, along a `jaxuq.lam_path`.

    With a `fit`, its λ is marked, and so is the χ² that its error bars allow. Crosses are solves
    that did not converge. `ax` holds two sets of axes, and is returned as a vector.
    """
    if not isinstance(path, LamPath):
        raise TypeError(f"`path` must come from `jaxuq.lam_path`, but is a {type(path).__name__}.")
    if fit is not None and not isinstance(fit, MomentFit):
        raise TypeError(f"`fit` must come from `fit_moments`, but is a {type(fit).__name__}.")
    require_eager("plot.lam_path", path, fit)
    lam, failed = np.asarray(path.lam), ~np.asarray(path.converged)
    misfit, size = axes = panels(ax, 2, "panels", (4.4, 3.4))
    for one, values, colour, label in (
        (misfit, path.chi2, FIT, "fitted averages"),
        (misfit, path.cv, "C1", "left-out averages"),
        (size, path.ess, FIT, None),
    ):
        values = np.asarray(values)
        one.loglog(lam, np.where(failed, np.nan, values), ".-", color=colour, label=label)
        if failed.any():
            one.plot(lam[failed], values[failed], "x", color=colour)
    if failed.any():
        misfit.plot([], [], "x", color="0.3", label="not converged")
    if fit is not None and fit.terms.target.sigma is not None:
        misfit.axhline(fit.terms.m, linestyle=":", label="number of averages", **_REFERENCE)
    if fit is not None and 0 < fit.lam < np.inf:
        for one in axes:
            one.axvline(float(fit.lam), linestyle="--", label="the fit's λ", **_REFERENCE)
    misfit.set(xlabel="λ", ylabel="χ²")
    size.set(xlabel="λ", ylabel="effective sample size")
    for one in axes:
        tick_logarithm(one.yaxis, *one.get_ylim())
    misfit.legend(frameon=False, fontsize="small")
    return axes


def convergence(
    sizes: Any, errors: Any = None, *, rate: Any = 0.5, label: Any = None, ax: Any = None
) -> Axes:
    """Draw errors against the number N of nodes, on log axes, with a guide that falls as N^-`rate`.

    Args:
        sizes: Each N, or the result of `double_until_stable`.
        errors: One for each N, or a row of repeats for each, drawn as their median and range.
        rate: The guide's slope, or None for no guide.
        label: This curve's name in the legend. Call again with `ax` to add another.
    """
    require_eager("plot.convergence", sizes, errors)
    measure = "error"
    if isinstance(sizes, Convergence):
        if errors is not None:
            raise ValueError("`errors` cannot be given with a result of `double_until_stable`.")
        sizes, errors, measure = sizes.sizes[1:], sizes.distances, "Hellinger distance from N / 2"
    sizes, errors = np.asarray(as_vector(sizes, "sizes")), np.asarray(as_rows(errors, "errors"))
    if len(errors) != len(sizes):
        raise ValueError(f"`errors` has {len(errors)} rows, but `sizes` has {len(sizes)} values.")
    if sizes.min() <= 0 or errors.min() < 0 or errors.max() == 0:
        raise ValueError("`sizes` and `errors` must be positive, to lie on log axes.")
    rate = None if rate is None else float(as_scalar(rate, "rate"))
    sizes, errors = np.sort(sizes), errors[np.argsort(sizes)]
    axes, middle = panel(ax), np.median(errors, 1)
    (line,) = axes.loglog(
        sizes, middle, "o-", ms=4, label=None if label is None else literal(label)
    )
    if errors.shape[1] > 1:
        band = errors.min(1), errors.max(1)
        axes.fill_between(sizes, *band, color=line.get_color(), alpha=0.2, linewidth=0)
    if rate is not None and len(sizes) > 1:
        name, guide = f"slope {-rate:.3g}", middle[0] * (sizes / sizes[0]) ** -rate
        named = name in axes.get_legend_handles_labels()[1]
        axes.plot(sizes, guide, linestyle=":", label=None if named else name, **_REFERENCE)
    axes.set(xlabel="nodes N", ylabel=measure)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(frameon=False, fontsize="small")
    return axes
