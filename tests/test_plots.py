import io

import jax
import jax.numpy as jnp
import matplotlib as mpl
import numpy as np
import pytest
import saved_cases as cases
from matplotlib.figure import Figure
from saved_cases import CURRENT
from scipy.stats import norm, qmc

import jaxuq as uq
from jaxuq.inversion.cells import CellDensity
from jaxuq.metrics.stopping import Convergence
from jaxuq.moments.path import LamPath

mpl.use("agg")
NAMES = (r"$\nosuch$", "rate", "narrow")


def axes(*shape):
    return Figure(dpi=30).subplots(*shape)


def shown_text(ax):
    """What a reader sees, from an SVG that keeps its text."""
    with mpl.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(svg := io.StringIO(), format="svg")
    return svg.getvalue()


def lines(ax, gid):
    return [line.get_xydata() for line in ax.lines if line.get_gid() == gid]


@pytest.fixture(scope="module")
def known():
    """Density 2a in the first input, the prior in the second, and N(50, 1) in the third."""
    unit = qmc.Sobol(3, seed=0).random_base2(15)
    x = np.column_stack([unit[:, 0], 100 ** unit[:, 1], 100 * unit[:, 2]])
    parts = uq.Box(0, 1), uq.LogBox(1, 100), uq.Box(0, 100)
    prior = uq.Product(**dict(zip(NAMES, parts, strict=True)))
    weights = x[:, 0] * norm.pdf(x[:, 2], 50)
    return CellDensity(uq.Ensemble(x, x[:, :2], prior=prior), jnp.asarray(weights / weights.sum()))


def test_marginals_are_the_densities(known):
    given = axes(2, 2)
    drawn = uq.plot.marginals(known, ax=given, bins=8)
    assert list(drawn) == list(given.flat[:3])
    (linear, flat), (per_decade, log_flat), (bell, low) = (
        [patch.get_data() for patch in ax.patches] for ax in drawn
    )
    np.testing.assert_allclose(linear.values, linear.edges[1:] + linear.edges[:-1], atol=0.03)
    np.testing.assert_allclose(flat.values, 1, rtol=0.01)
    np.testing.assert_allclose([per_decade.values, log_flat.values], 0.5, rtol=0.05)
    np.testing.assert_allclose(log_flat.edges, np.geomspace(1, 100, 9))
    exact = np.diff(norm.cdf(bell.edges, 50)) / np.diff(bell.edges)
    np.testing.assert_allclose(bell.values, exact, atol=0.01)
    np.testing.assert_allclose(low.values, 0.01, rtol=0.02)
    assert [ax.get_xscale() for ax in drawn] == ["linear", "log", "linear"]
    assert 40 < drawn[2].get_xlim()[0] < 47 and "zoomed" in drawn[2].get_xlabel()
    assert NAMES[0] in shown_text(drawn[0])


def test_new_figures(known):
    import matplotlib.pyplot as plt

    assert uq.plot.marginals(known, "rate").get_xlabel() == "rate"
    assert uq.plot.marginals(known, np.array([2, 0])).shape == (2,)
    assert uq.plot.predictions(uq.load(CURRENT / "table.npz")).shape == (4,)
    plt.close("all")


def test_pairs_show_the_fit_over_the_prior(known):
    grid = uq.plot.pairs(known, [1, 0], ax=axes(2, 2))
    before, after = (dots.get_offsets() for dots in grid[1, 0].collections)
    assert before[:, 1].mean() == pytest.approx(1 / 2, abs=0.03)
    assert after[:, 1].mean() == pytest.approx(2 / 3, abs=0.03)
    assert grid[1, 0].get_xscale() == "log" and not grid[0, 1].get_visible()


def test_the_truth_is_drawn_beside_the_marginals(known):
    rows = np.column_stack([np.linspace(0, 1, 50), np.full(50, 10), np.full(50, 50)])
    first, second, _ = uq.plot.marginals(known, truth=rows, ax=axes(1, 3))
    np.testing.assert_allclose(first.patches[-1].get_data().values, 1, atol=0.1)
    assert lines(second, "truth")[0][0, 0] == 10


@pytest.mark.parametrize("model", [cases.ARMS, None])
def test_predictions_put_each_reading_on_its_own_curve(model):
    import pandas as pd

    fit = uq.load(CURRENT / "table.npz", model, check=False)
    panels = [ax for ax in uq.plot.predictions(fit, ax=axes(2, 2)) if "ave" in ax.get_ylabel()]
    means = pd.DataFrame(cases.table()).groupby(["arm", "time"])["$ave$"].mean()
    x, weights = np.asarray(fit.ensemble.x), np.asarray(fit.weights)
    assert sorted(ax.get_title() for ax in panels) == ["high", "low"]
    for ax in panels:
        arm, (data,), (curve,) = ax.get_title(), lines(ax, "data"), lines(ax, "fit")
        np.testing.assert_allclose(data, means[arm].reset_index())
        made = {"low": 1, "high": 3}[arm] * x[:, 1:] * -np.expm1(-x[:, :1] * data[:, 0])
        np.testing.assert_allclose(np.interp(data[:, 0], *curve.T), weights @ made)
    assert [len(lines(ax, "fit")) for ax in uq.plot.predictions(fit, ax=axes(1, 2))] == [2, 2]
    assert len(lines(uq.plot.predictions(fit, ax=(one := axes())), "fit")) == 4
    assert "$ave$, high" in shown_text(one)


def test_predictions_without_times(known):
    mapped = uq.plot.predictions(fit := uq.load(CURRENT / "huber.npz"), ax=axes())
    np.testing.assert_allclose(lines(mapped, "data"), [[[0, 0.9]]])
    np.testing.assert_allclose(lines(mapped, "fit")[0][:, 1], fit.predicted)
    spread = uq.plot.predictions(uq.load(CURRENT / "covariance.npz"), ax=axes())
    upper, lower = (lines(spread, f"data {side}SD")[0][:, 1] for side in "+-")
    np.testing.assert_allclose(upper - lower, 2 * np.sqrt([0.1, 0.2]))
    band = uq.plot.predictions(known, level=0.5, ax=axes()).collections[0].get_segments()[0]
    np.testing.assert_allclose(band[:, 1], np.sqrt([0.25, 0.75]), atol=0.01)


@pytest.mark.parametrize(
    ("observe", "curves"), [(None, 2), (lambda ys, x: jnp.concatenate(ys.T), 1)]
)
def test_unnamed_outputs_get_times_only_from_a_table(observe, curves):
    model = uq.ODEModel(lambda t, y, x: -y, lambda x: x, [1.0, 2.0, 3.0], observe=observe)
    ensemble = uq.Ensemble(np.eye(2), np.arange(12).reshape(2, 6), model=model)
    ax = uq.plot.predictions(CellDensity(ensemble, ensemble.weights), ax=axes())
    assert len(lines(ax, "fit")) == curves
    assert ax.get_xlabel() == ("time" if curves == 2 else "readout")


@pytest.fixture(scope="module")
def quadrants():
    """Four nodes whose cells are quadrants in the logarithms. The last has failed."""
    x = 10 ** np.array([[0.5, 0.5], [1.5, 0.5], [0.5, 1.5], [1.5, 1.5]])
    u = np.where(np.arange(4)[:, None] < 3, x, np.nan)
    return uq.Ensemble(x, u, prior=uq.LogBox([1, 1], [100, 100]), max_dropped=0.3)


def corners(mesh):
    return mesh.get_array().filled(-1)[[0, 0, -1, -1], [0, -1, 0, -1]]


def test_voronoi_cells_follow_the_prior_s_scale(quadrants):
    ax = uq.plot.voronoi(CellDensity(quadrants, jnp.array([0.5, 0.4, 0.1, 0])), ax=axes())
    shading, failed, outlines, _ = ax.collections
    np.testing.assert_allclose(corners(shading), [1.5, 1.2, 0.3, 0])
    assert corners(failed).tolist() == [-1, -1, -1, 0]
    assert np.isclose(np.concatenate(outlines.get_segments()), 10).any(1).all()


def test_skewness_is_mapped_where_it_is(quadrants):
    angles = np.radians([90, 30, 0, 90])
    J = np.array([[[1, 0], [np.cos(angle), np.sin(angle)]] for angle in angles])
    shading = uq.plot.skewness(quadrants, inputs=[1, 0], J=J, ax=axes()).collections[0]
    square, parallel, slanted, _ = corners(shading)
    assert (square, slanted) == pytest.approx((1, 2)) and parallel > shading.norm.vmax


def test_lam_path_keeps_failed_solves_off_the_curve():
    path = LamPath(*np.array([[10, 1, 0.1], [9, 3, 2], [9, 4, 5], [99, 50, 5]]), np.arange(3) < 2)
    fit = uq.load(CURRENT / "table.npz")
    misfit, size = uq.plot.lam_path(path, fit, ax=axes(1, 2))
    np.testing.assert_array_equal(misfit.lines[0].get_ydata(), [9, 3, np.nan])
    np.testing.assert_array_equal(size.lines[1].get_xydata(), [[0.1, 5]])
    assert size.lines[-1].get_xdata()[0] == fit.lam


def test_convergence():
    ax = uq.plot.convergence([400, 100], [[1, 2, 9], [4, 8, 9]], label="_$a$", ax=axes())
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines], [[8, 2], [8, 4]])
    assert "_$a$" in shown_text(ax)
    doubled = Convergence(None, (8, 16, 32), np.array([0.2, 0.1]), True)
    (line,) = uq.plot.convergence(doubled, rate=None, ax=axes()).lines
    np.testing.assert_allclose(line.get_xydata(), [[16, 0.2], [32, 0.1]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: uq.plot.marginals(r, ["typo"]), "`inputs` must be among"),
        (lambda r: uq.plot.marginals(r, []), "`inputs` is empty"),
        (lambda r: uq.plot.marginals(r, ax=axes()), "`ax` has 1 axes, but there are 3"),
        (lambda r: uq.plot.marginals(r, ax=Figure()), "`ax` must be"),
        (lambda r: uq.plot.marginals(r.ensemble), "`result` must be a fit"),
        (lambda r: jax.jit(uq.plot.marginals)(r), "eager only"),
        (lambda r: uq.plot.pairs(r, ax=axes(2, 2)), r"need \(3, 3\)"),
        (lambda r: uq.plot.predictions(r, level=90), "`level`"),
        (lambda r: uq.plot.histograms(r), "no single readings"),
        (lambda r: uq.plot.estimates(r), "`fit_population`"),
        (lambda r: uq.plot.marginals(r, truth=[1, 2]), "`truth`"),
        (lambda r: uq.plot.voronoi(r), "two inputs"),
        (lambda r: uq.plot.skewness(r, [0, 5]), "`outputs`"),
        (lambda r: uq.plot.convergence([1, 2], [1]), "`errors` has 1 rows"),
    ],
)
def test_bad_arguments_are_named(known, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(known)
