"""What the predictive plots draw, against closed forms."""

import jax.numpy as jnp
import numpy as np
import pytest
from saved_cases import CURRENT
from scipy import stats
from test_plots import axes, lines

import jaxuq as uq
from jaxuq.inversion.invert import Inversion
from jaxuq.moments.result import MomentFit
from jaxuq.moments.target import as_target
from jaxuq.plot.measured import Observations, percentile

TIMES = np.array([1.0, 4.0, 12.0])
# Individuals differ in their starting level, which is lognormal with this log-SD.
SPREAD = 0.3
STARTS = np.exp(SPREAD * stats.norm.ppf((np.arange(512) + 0.5) / 512))[:, None]


def decay(times):
    return uq.Labelled(lambda x: x * jnp.exp(-0.5 * times.copy()), times)


def exact_fit(model, data, u=None):
    """A fit whose weights are the true population's, so that no solver is needed."""
    u = STARTS * np.exp(-0.5 * TIMES) if u is None else u
    ensemble, saved = uq.Ensemble(STARTS, u, model=model), uq.load(CURRENT / "huber.npz")
    terms = type(saved.terms)(as_target(ensemble, data, None, None), None, None, None)
    outcome = saved.outcome._replace(weights=ensemble.weights)
    return MomentFit(ensemble, terms, None, outcome, saved.settings)


def readings(n, **options):
    rng = np.random.default_rng(0)
    values = rng.lognormal(0, SPREAD, (n, 1)) * np.exp(-0.5 * TIMES) * rng.normal(1, 0.2, (n, 3))
    table = {"day": np.tile(TIMES, n), "R": values.ravel()}
    return values, uq.read_measurements(table, value={"radius": "R"}, relative_noise=0.2, **options)


def test_percentiles_with_noise_on_a_log_axis_named_as_in_the_table():
    (values, data), fine = readings(200), np.linspace(0, 12, 25)
    ax = uq.plot.predictions(exact_fit(decay(TIMES), data), model=decay(fine), ax=axes())
    assert (ax.get_ylabel(), ax.get_yscale()) == ("radius", "log")
    rng = np.random.default_rng(1)
    noisy = rng.lognormal(0, SPREAD, 10**6) * rng.normal(1, 0.2, 10**6)
    for share, suffix in ((0.5, ""), (0.05, " 0.05"), (0.95, " 0.95")):
        (curve,), (marks,) = lines(ax, "fit" + suffix), lines(ax, "data" + suffix)
        expected = np.quantile(noisy, share) * np.exp(-0.5 * fine)
        np.testing.assert_allclose(curve, np.c_[fine, expected], rtol=0.015)
        np.testing.assert_allclose(marks[:, 1], np.quantile(values, share, 0, method="weibull"))
        assert ax.get_ylim()[0] < curve[-1, 1]


def test_a_percentile_s_interval_covers_as_often_as_it_says():
    samples = np.random.default_rng(0).exponential(size=(1000, 100))
    marks = np.array([percentile(Observations(0, 0, readings=row), 0.05, 0.9) for row in samples])
    true = stats.expon.ppf(0.05)
    assert np.mean((marks[:, 1] < true) & (true < marks[:, 2])) == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("kind", ["arithmetic", "geometric", "quartiles"])
def test_each_kind_of_summary_is_drawn_as_it_was_printed(kind):
    law, levels = stats.lognorm(SPREAD), np.exp(-0.5 * TIMES)
    if kind == "quartiles":
        data = uq.Summary(n=12, quantiles={q: law.ppf(q) * levels for q in (0.25, 0.5, 0.75)})
        expected = {"": 1, " 0.75": law.ppf(0.75)}
    elif kind == "geometric":
        data = uq.Summary(levels, np.exp(SPREAD), 12, geometric=True)
        expected = {"": 1, " +SD": np.exp(SPREAD)}
    else:
        data = uq.Summary(law.mean() * levels, law.std() * levels, 12)
        expected = {"": law.mean(), " +SD": law.mean() + law.std()}
    ax = uq.plot.predictions(exact_fit(decay(TIMES), data), ax=axes())
    for suffix, start in expected.items():
        (curve,), (marks,) = lines(ax, "fit" + suffix), lines(ax, "data" + suffix)
        np.testing.assert_allclose(marks[:, 1], start * levels)
        # Interpolation in logarithms follows a decay exactly.
        np.testing.assert_allclose(curve[:, 1], start * np.exp(-0.5 * curve[:, 0]), rtol=0.005)


@pytest.mark.parametrize("hours", [1, pytest.param(24, marks=pytest.mark.slow)])
def test_an_ode_is_solved_between_its_readings_and_across_a_dose(hours):
    def level(t):
        return np.exp(-0.5 * t) + (t >= 6) * np.exp(-0.5 * (t - 6))

    dose = uq.Bolus(6.0, lambda x: x[0])
    model = uq.ODEModel(lambda t, y, x: -0.5 * y, lambda x: x, TIMES, events=dose)
    model = model if hours == 1 else uq.Arms(a=uq.Labelled(model, hours * TIMES))
    fit = exact_fit(model, level(TIMES), STARTS * level(TIMES))
    ((times, means),) = (curve.T for curve in lines(uq.plot.predictions(fit, ax=axes()), "fit"))
    assert times[0] == 0 and np.diff(times).max() < 0.25 * hours
    assert np.count_nonzero(np.abs(times / hours - 6) < 0.01) >= 2
    np.testing.assert_allclose(means, STARTS.mean() * level(times / hours), rtol=1e-3)


@pytest.mark.parametrize(
    "observe",
    [
        lambda ys, x: ys[:, 0] * TIMES.copy() / TIMES.copy(),
        pytest.param(lambda ys, x: ys[:, 0] * len(ys) / 3, marks=pytest.mark.slow),
    ],
)
def test_an_observe_that_is_written_for_its_own_times_is_not_solved_at_others(observe):
    model = uq.ODEModel(lambda t, y, x: -0.5 * y, lambda x: x, TIMES, observe=observe)
    (curve,) = lines(uq.plot.predictions(exact_fit(model, np.ones(3)), ax=axes()), "fit")
    np.testing.assert_allclose(curve[:, 1], STARTS.mean() * np.exp(-0.5 * curve[:, 0]))


def test_histograms_of_readings_have_the_assay_s_noise():
    values, data = readings(4000)
    ax = uq.plot.histograms(exact_fit(decay(TIMES), data), 1, bins=10, ax=axes())
    observed, fitted = (patch.get_data() for patch in ax.patches)
    counts = np.histogram(values[:, 1], observed.edges)[0]
    np.testing.assert_allclose(
        observed.values * np.diff(observed.edges), counts / 4000, atol=3e-4
    )  # One is on an edge.
    assert np.abs(fitted.values - observed.values) @ np.diff(observed.edges) < 0.06
    assert (ax.get_title(), ax.get_xlabel()) == ("t = 4", "radius")


def test_an_inversion_is_checked_against_what_was_observed(tmp_path):
    grid = (np.arange(2048)[:, None] + 0.5) / 2048
    ensemble = uq.Ensemble(grid, 10 * grid, prior=uq.Box(0, 1))
    samples = np.random.default_rng(0).normal(4, 1, (2000, 1))
    uq.save(tmp_path / "a.npz", uq.invert(ensemble, samples, bins=30))
    found = uq.load(tmp_path / "a.npz")
    assert isinstance(found, Inversion)
    for patch in uq.plot.predictions(found, ax=axes()).patches:
        values, edges, _ = patch.get_data()
        np.testing.assert_allclose(
            values, np.diff(stats.norm.cdf(edges, 4)) / np.diff(edges), atol=0.06
        )


@pytest.mark.slow
def test_a_noisy_inversion_is_checked_with_its_noise(key):
    model, rng = decay(TIMES / 4), np.random.default_rng(0)
    observed = STARTS * np.exp(-0.5 * TIMES / 4) + 0.15 * rng.normal(size=(512, 3))
    ensemble = uq.push_forward(model, uq.LogBox(0.1, 10), 512, key=key)
    ax = uq.plot.predictions(uq.invert(ensemble, observed, noise=0.15), ax=axes())
    for suffix in (" 0.05", " 0.95"):
        (curve,), (marks,) = lines(ax, "fit" + suffix), lines(ax, "data" + suffix)
        np.testing.assert_allclose(np.interp(marks[:, 0], *curve.T), marks[:, 1], atol=0.06)


def test_estimates_are_the_table():
    population = uq.load(CURRENT / "population.npz")
    table, truth = population.table(0.8), np.asarray(population.ensemble.x)
    grid = uq.plot.estimates(population, level=0.8, truth=truth, ax=axes(len(table), 2))
    for pair, (_, row) in zip(grid, table.iterrows(), strict=True):
        for ax, column in zip(pair, ["typical", "spread"][: 1 + (row.spread > 0)], strict=False):
            assert lines(ax, "estimate")[0][0, 0] == row[column]
            assert lines(ax, "interval")[0][:, 0].tolist() == [
                row[column + e] for e in ("_low", "_high")
            ]
            assert len(lines(ax, "truth")) == 1
    grid = uq.plot.estimates(population, truth=truth[0], ax=axes(len(table), 2))
    assert [[len(lines(ax, "truth")) for ax in pair] for pair in grid] == [[1, 0]] * len(table)
