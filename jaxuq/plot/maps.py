"""Maps over two inputs: the nodes' Voronoi cells, and the skewness of the model."""

from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import ListedColormap, LogNorm, Normalize

from jaxuq import design
from jaxuq._checks import as_floats, require_eager
from jaxuq._neighbours import nearest
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.inversion.cells import prior_of, sites_of
from jaxuq.plot.canvas import panel, tick_logarithm
from jaxuq.plot.clouds import Cloud, Span, as_inputs, as_result, prior_cloud, span_of
from jaxuq.results.distribution import Distribution

_PIXELS = 600
_MOST_OUTLINED = 2_500
_MOST_DOTS = 20_000
_FAILED = "#e8b4b4"


def voronoi(result: Distribution | Ensemble, *, ax: Any = None) -> Axes:
    """Draw the Voronoi cells of two inputs, shaded by the density relative to the prior.

    They are the cells that `invert` uses, so nearness is measured in the prior's unit coordinates.
    Cells where the model failed are pink. An ensemble is drawn without shading.
    """
    ensemble, weights = _nodes_of(result, "voronoi")
    if ensemble.x.shape[1] != 2:
        raise ValueError(
            f"Cells can be drawn for two inputs, but `result` has {ensemble.x.shape[1]}. Use "
            "`plot.pairs` or `plot.marginals`."
        )
    axes, (across, up) = panel(ax), _spans(ensemble, weights, [0, 1])
    owners, volumes = _owners(ensemble, across, up), np.asarray(ensemble.weights)
    if isinstance(result, Distribution):
        ratios = np.divide(weights, volumes, out=np.zeros(len(volumes)), where=volumes > 0)
        colours = Normalize(0, ratios.max())
        shading = _shade(axes, across, up, owners, ratios, cmap="Blues", norm=colours)
        axes.figure.colorbar(shading, ax=axes, label="density / prior density")
    _mark_failures(axes, across, up, owners, ensemble)
    x = np.asarray(ensemble.x)
    x = x[across.holds(x) & up.holds(x)]
    if len(x) <= _MOST_OUTLINED:
        axes.add_collection(_outlines(across, up, owners))
        axes.scatter(*x.T, s=np.clip(800 / max(len(x), 1), 0.5, 6), c="black", linewidths=0)
    across.apply(axes.xaxis)
    up.apply(axes.yaxis)
    return axes


def skewness(
    result: Distribution | Ensemble,
    outputs: Any = None,
    inputs: Any = None,
    *,
    J: Any = None,
    ax: Any = None,
) -> Axes:
    """Colour two inputs by the local skewness of some outputs: 1 is best, and red is off the scale.

    Args:
        result: An ensemble, or a result, whose population then sets the view.
        outputs: Positions of the outputs, such as `select_qois(J, 2).indices[0]`; by default, all.
        inputs: Two names or positions; by default, the first two. With more than two inputs in
            all, each node is a dot.
        J: The Jacobian of every output at each node. The default is `jacobians(ensemble)`.
    """
    ensemble, weights = _nodes_of(result, "skewness")
    (n, dim), q = ensemble.x.shape, ensemble.u.shape[1]
    indices = as_inputs(ensemble, inputs)[: 2 if inputs is None else None]
    if len(set(indices)) != 2 or len(indices) != 2:
        chosen = [ensemble.names[index] for index in indices]
        raise ValueError(f"A map needs two different `inputs`, but has {chosen}.")
    rows = np.arange(q) if outputs is None else np.atleast_1d(np.asarray(outputs))
    if rows.ndim > 1 or not 0 < rows.size <= dim or not np.isin(rows, range(q)).all():
        given = f"all {q}" if outputs is None else repr(outputs)
        raise ValueError(
            f"`outputs` must be at most {dim} positions below {q}, but is {given}. `select_qois` "
            "chooses them."
        )
    J = design.jacobians(ensemble) if J is None else as_floats(J, "J")
    if J.shape != (n, q, dim):
        raise ValueError(f"`J` must have shape {(n, q, dim)}, but has {J.shape}.")
    values = np.asarray(design.skewness(np.asarray(J)[:, rows.astype(int)]))
    axes, (across, up) = panel(ax), _spans(ensemble, weights, indices)
    x = np.asarray(ensemble.x)
    shown = np.flatnonzero(np.asarray(ensemble.ok) & across.holds(x) & up.holds(x))
    finite = values[shown][np.isfinite(values[shown])]
    top = max(2.0, 1.01 * float(np.quantile(finite, 0.98)) if finite.size else 0)
    # Matplotlib would leave an infinite value blank.
    values = np.clip(values, 1, 10 * top)
    style = {"cmap": mpl.colormaps["viridis"].with_extremes(over="red"), "norm": LogNorm(1, top)}
    if dim == 2:
        owners = _owners(ensemble, across, up)
        shading = _shade(axes, across, up, owners, values, **style)
        _mark_failures(axes, across, up, owners, ensemble)
    else:
        shown = np.random.default_rng(0).permutation(shown)[:_MOST_DOTS]
        dots, area = x[shown][:, indices].T, np.clip(40_000 / max(len(shown), 1), 4, 30)
        shading = axes.scatter(*dots, s=area, c=values[shown], lw=0, rasterized=True, **style)
    bar = axes.figure.colorbar(shading, ax=axes, label="skewness", extend="max")
    tick_logarithm(bar.ax.yaxis, 1, top)
    across.apply(axes.xaxis)
    up.apply(axes.yaxis)
    return axes


def _nodes_of(result: Any, function: str) -> tuple[Ensemble, np.ndarray]:
    if isinstance(result, Ensemble):
        require_eager(f"plot.{function}", result)
        return result, np.asarray(result.weights)
    if not isinstance(result, Distribution):
        raise TypeError(f"`result` must be an Ensemble or a result, not a {type(result).__name__}.")
    return as_result(result, function).ensemble, np.asarray(result.weights)


def _spans(ensemble: Ensemble, weights: np.ndarray, indices: list[int]) -> list[Span]:
    fit, prior = Cloud.of(ensemble.x, weights), prior_cloud(ensemble)
    return [span_of(ensemble, index, fit, prior) for index in indices]


def _owners(ensemble: Ensemble, across: Span, up: Span) -> np.ndarray:
    """The node that owns each pixel, or -1 off the prior. Unit coordinates may bend the edges."""
    prior = prior_of(ensemble)
    while isinstance(prior, Distribution):
        prior = prior.prior
    points = np.empty((_PIXELS, _PIXELS, 2), ensemble.x.dtype)
    points[..., across.index] = across.grid(2 * _PIXELS + 1)[1::2]
    points[..., up.index] = up.grid(2 * _PIXELS + 1)[1::2, None]
    points = as_floats(points.reshape(-1, 2), "points")
    inside = np.isfinite(prior.log_prob(points))
    sites, nodes = sites_of(prior, ensemble.x)
    cells = nearest(sites, np.clip(np.nan_to_num(prior.to_unit(points)), 0, 1))  # pyright: ignore[reportArgumentType]
    return np.where(inside, np.asarray(nodes)[np.ravel(cells)], -1).reshape(_PIXELS, _PIXELS)


def _shade(
    ax: Axes, across: Span, up: Span, owners: np.ndarray, values: np.ndarray, **style: Any
) -> Any:
    edges = across.grid(_PIXELS + 1), up.grid(_PIXELS + 1)
    pixels = np.ma.masked_where(owners < 0, values[owners])
    return ax.pcolormesh(*edges, pixels, rasterized=True, **style)


def _mark_failures(ax: Axes, across: Span, up: Span, owners: np.ndarray, nodes: Ensemble) -> None:
    ok = np.asarray(nodes.ok)
    if not ok.all():
        failed = np.where(ok[owners], -1, owners)
        _shade(ax, across, up, failed, ok.astype(float), cmap=ListedColormap([_FAILED]))


def _outlines(across: Span, up: Span, owners: np.ndarray) -> LineCollection:
    x, y = across.grid(_PIXELS + 1), up.grid(_PIXELS + 1)
    row, column = np.nonzero(np.diff(owners, axis=1))
    upright = [[x[column + 1], y[row]], [x[column + 1], y[row + 1]]]
    row, column = np.nonzero(np.diff(owners, axis=0))
    level = [[x[column], y[row + 1]], [x[column + 1], y[row + 1]]]
    segments: Any = np.concatenate([upright, level], axis=2).transpose(2, 0, 1)
    return LineCollection(segments, colors="0.45", linewidths=0.4, snap=False, rasterized=True)
