"""`fit_population` is judged by whether it recovers a known truth."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxuq as uq
from benchmarks import outside_data, recovery, studies

TIMES = np.array([0.25, 0.5, 1, 2, 4, 8, 12, 24])
TYPICAL, SPREAD = np.array([1.5, 0.08, 0.5]), np.array([0.4, 0.25, 0.2])
OUTSIDE = Path(__file__).parents[2] / "shared" / "data" / "outside"
needs_outside_data = pytest.mark.skipif(not OUTSIDE.exists(), reason="The data are not ours.")


def oral(x, xp=jnp, times=TIMES):
    ka, ke, volume = (x[..., index, None] for index in range(3))
    times = times.copy()
    return ka / volume / (ka - ke) * (xp.exp(-ke * times) - xp.exp(-ka * times))


def box(ka=(0.3, 12), ke=(0.01, 0.25)):
    return uq.Product(ka=uq.LogBox(*ka), ke=uq.LogBox(*ke), volume=uq.LogBox(0.01, 10))


def levels(n, spread=SPREAD, noise=0.1, seed=0):
    rng = np.random.default_rng(seed)
    u = oral(TYPICAL * np.exp(spread * rng.normal(size=(n, 3))), np)
    return u * (1 + noise * rng.normal(size=u.shape))


def table_of(values, **options):
    subject, time = np.indices(values.shape).reshape(2, -1)
    table = {"id": subject, "time": TIMES[time], "conc": values.ravel()}
    return uq.read_measurements(table, **options)


def fit(data, model=None, prior=None, **options):
    model = uq.Labelled(oral, TIMES) if model is None else model
    return uq.fit_population(model, prior or box(), data, key=jax.random.key(0), **options)


def covers(table, name, truth):
    return np.all((table[f"{name}_low"] <= truth) & (truth <= table[f"{name}_high"]))


@pytest.fixture(scope="module")
def population():
    return fit(studies.as_means(levels(2000), relative_noise=0.1, same_subjects=True))


def test_means_and_sds_give_the_true_spreads(population):
    table = population.table(0.99)
    assert list(table.index) == ["ka", "ke", "volume"] and population.components == 1
    assert list(table) == [f"{a}{b}" for a in ("typical", "spread") for b in ("", "_low", "_high")]
    np.testing.assert_allclose(table.typical, TYPICAL, rtol=0.04)
    np.testing.assert_allclose(table.spread, SPREAD, rtol=0.1)
    assert covers(table, "typical", TYPICAL) and covers(table, "spread", SPREAD)
    assert population.converged and population.doubts == () and population.reweighting is None


def test_the_table_the_nodes_the_draws_and_the_density_agree(population, key):
    table, draws = population.table(), np.asarray(population.sample(key, 20_000))
    np.testing.assert_allclose(population.quantile(0.5), table.typical, rtol=0.005)
    np.testing.assert_allclose(np.median(draws, 0), table.typical, rtol=0.015)
    np.testing.assert_allclose(np.log(draws).std(0), table.spread, rtol=0.02)
    wide = uq.LogNormal(np.log(TYPICAL), 1.5 * SPREAD)
    x = wide.nodes(key, 2**14)
    ratios = np.asarray(population.pdf(x) / wide.pdf(x))
    assert ratios.mean() == pytest.approx(1, abs=0.005)
    np.testing.assert_allclose(ratios @ np.asarray(x) / len(x), population.mean(), rtol=0.005)
    assert population.log_prob(jnp.array([20.0, 0.08, 0.5])) == -np.inf


def test_a_normal_sample_gets_the_textbook_intervals():
    values = np.random.default_rng(0).normal(3, 0.5, (30, 1))
    data = studies.as_means(values, noise=0)
    table = fit(data, jnp.asarray, uq.Box(-10, 10)).table().iloc[0]
    mean, sd = values.mean(), values.std(ddof=1)
    low, high = stats.t.interval(0.9, 29, mean, sd / 30**0.5)
    np.testing.assert_allclose([table.typical_low, table.typical_high], [low, high], atol=0.015)
    limits = sd * np.sqrt(29 / stats.chi2.ppf([0.95, 0.05], 29))
    np.testing.assert_allclose([table.spread_low, table.spread_high], limits, rtol=0.05)


def test_a_population_cut_off_by_its_bounds(key):
    truth = stats.truncnorm(-0.5, 9.5, 0.05, 0.1)
    data = uq.read_measurements({"value": truth.rvs(4000, 0)}, noise=0)
    found = fit(data, uq.Labelled(jnp.asarray, observables="value"), uq.Box(0, 1))
    table, at = found.table(), np.array([0.02, 0.1, 0.2])
    np.testing.assert_allclose(table.typical, truth.median(), rtol=0.04)
    np.testing.assert_allclose(table.spread, truth.std(), rtol=0.04)
    np.testing.assert_allclose(found.pdf(at), truth.pdf(at), rtol=0.1)
    assert found.sample(key, 1000).min() >= 0 and found.components == 1


def test_nodes_and_draws_keep_to_a_support_that_is_no_box(key):
    x = np.random.default_rng(0).normal([0.5, 0.5], 0.2, (4000, 2))
    x = x[np.linalg.norm(x, axis=1) < 1]
    found = fit(studies.as_means(x, noise=0), jnp.asarray, uq.Ball(2))
    np.testing.assert_allclose(found.mean(), x.mean(0), atol=0.01)
    np.testing.assert_allclose(found.table().spread, x.std(0), rtol=0.05)
    assert np.linalg.norm(found.sample(key, 2000), axis=1).max() <= 1


def test_shared_fixed_and_unknown_noise(float32):
    data = table_of(levels(200, np.array([0, 0.25, 0])))
    prior = uq.Product(ka=uq.LogBox(0.3, 12), ke=uq.LogBox(0.01, 0.25), volume=0.5)
    found = fit(data, prior=prior, shared="ka")
    table = found.table(0.99)
    assert covers(table, "typical", TYPICAL) and covers(table, "spread", [0, 0.25, 0])
    assert table.spread_high.ka == 0 and table.typical_high.ka < 1.1 * table.typical_low.ka
    assert found.noise().relative_noise.item() == pytest.approx(0.1, rel=0.1)
    assert found.mean().dtype == np.float32 and found.correlations().empty
    assert "relative_noise" in str(found) and found.fixed == (True, False, True)


def test_every_input_may_be_shared():
    found = fit(studies.as_means(levels(50, 0 * SPREAD)), shared=["ka", "ke", "volume"])
    assert covers(found.table(0.99), "typical", TYPICAL) and found.doubts == ()
    assert found.noise().relative_noise.item() == pytest.approx(0.1, rel=0.15)


def test_an_input_that_does_not_vary_is_not_given_a_spread():
    found = fit(studies.as_means(levels(24, np.array([0, 0.25, 0.25])), relative_noise=0.1))
    assert found.table().spread_low.ka == 0 and found.table().spread.ka < 0.2
    assert any("do not fix the spread of: ka" in doubt for doubt in found.doubts)


def test_noise_that_mimics_a_spread_gives_a_wide_interval_and_says_so():
    columns = [levels(2000, noise=0.15, seed=time)[:, time] for time in range(len(TIMES))]
    found = fit(studies.as_means(np.stack(columns, 1), same_subjects=False))
    volume = found.table().loc["volume"]
    stated = fit(studies.as_means(np.stack(columns, 1), same_subjects=False, relative_noise=0.15))
    narrow = stated.table().loc["volume"]
    assert covers(volume, "spread", 0.2) and stated.doubts == ()
    assert volume.spread_high - volume.spread_low > 2 * (narrow.spread_high - narrow.spread_low)
    assert re.search("cannot tell assay noise from the spread of: .*volume", str(found))


def test_an_input_that_the_model_ignores_is_said_to_rest_on_the_prior():
    data = studies.as_means(levels(100), relative_noise=0.1)
    found = fit(data, prior=uq.Product(box(), idle=uq.Box(0, 1)))
    assert found.table().typical_high.idle - found.table().typical_low.idle > 0.7
    assert any("typical value of: idle" in doubt for doubt in found.doubts)


def test_swapped_rates_are_a_second_solution():
    data = studies.as_means(levels(30), relative_noise=0.1, same_subjects=True)
    found = fit(data, prior=box((0.01, 10), (0.01, 10)))
    assert len(found.solutions) == 2 and "Another solution fits" in str(found)
    assert "ka = 0.07" in str(found)
    np.testing.assert_allclose(found.table().typical, TYPICAL, rtol=0.15)


def test_intervals_span_solutions_that_nothing_tells_apart():
    values = np.random.default_rng(0).normal(2, 0.1, (50, 1)) ** 2
    table = fit(studies.as_means(values, noise=0), jnp.square, uq.Box(-5, 5)).table()
    assert table.typical_low.item() < -1.95 and table.typical_high.item() > 1.95


def test_readings_with_subjects_fix_a_correlation():
    rng = np.random.default_rng(0)
    z = rng.multivariate_normal(np.zeros(3), [[1, 0, 0], [0, 1, -0.7], [0, -0.7, 1]], 300)
    values = oral(TYPICAL * np.exp(SPREAD * z), np) * (1 + 0.1 * rng.normal(size=(300, 8)))
    data = table_of(values)
    found = fit(data).correlations(0.99)
    assert data.same_subjects is True and covers(found, "correlation", [0, 0, -0.7])
    assert found.correlation_high["ke", "volume"] < -0.5


def test_the_same_subjects_read_four_times_are_no_more_subjects():
    values = np.random.default_rng(0).normal(3, 0.5, (40, 1)).repeat(4, 1)
    for same, subjects in ((True, 40), (False, 160), (None, 40)):
        data = studies.as_means(values, noise=0.01, same_subjects=same)
        table = fit(data, lambda x: x.repeat(4), uq.Box(-10, 10)).table()
        low, high = stats.t.interval(0.9, subjects - 1, 0, values.std() / subjects**0.5)
        assert (table.typical_high - table.typical_low).item() == pytest.approx(high - low, rel=0.2)


def test_two_kinds_of_cell_are_found(key):
    problem = studies.two_compartments()
    values = studies.readings(problem, "bimodal", 2000, False, 0)
    found = fit(studies.as_table(problem, values, False), problem.model, problem.prior)
    kinds = found.subpopulations().xs("V1", level="input")
    assert found.components == 2 and kinds.share[1] == pytest.approx(studies.SHARE, abs=0.03)
    np.testing.assert_allclose(kinds.typical, 8 * np.exp([0, studies.GAP * 0.25]), rtol=0.05)
    typical, spread = studies.true_values(problem, "bimodal")
    np.testing.assert_allclose(found.table().typical, typical, rtol=0.06)
    np.testing.assert_allclose(found.table().spread.V1, spread[1], rtol=0.05)
    assert np.mean(found.sample(key, 4000)[:, 1] > 15) == pytest.approx(studies.SHARE, abs=0.04)


@pytest.mark.slow
def test_what_the_family_misses_is_reweighted(key, tmp_path):
    rng = np.random.default_rng(0)
    values = rng.normal(np.where(rng.random(3000) < 0.5, -1, 1), 0.35)
    model = uq.Labelled(jnp.asarray, observables="value")
    found = fit(
        uq.read_measurements({"value": values}, noise=0), model, uq.Box(-5, 5), components=1
    )
    assert found.reweighting is not None and "was reweighted" in found.doubts[0]
    # The bins at the data's quantiles are all that the reweighting sees.
    edge = np.quantile(np.abs(values), 1 / 6)
    assert found.probability(lambda x: abs(x[0]) < edge) == pytest.approx(1 / 6, abs=0.04)
    assert np.mean(np.abs(found.prior.sample(key, 2000)) < edge) > 0.3
    uq.save(tmp_path / "population.npz", found)
    again = uq.load(tmp_path / "population.npz", model)
    assert np.mean(np.abs(again.sample(key, 2000)) < edge) == pytest.approx(1 / 6, abs=0.05)
    assert str(again) == str(found)


def test_a_wrong_model_is_refused_by_readout_and_a_floor_accepts_it():
    values = levels(20_000) * np.where(TIMES == 4, 1.06, 1)
    with pytest.raises(uq.InfeasibleError, match=r"mean of readout 4.*`error_floor`") as error:
        fit(studies.as_means(values, relative_noise=0.1))
    assert not error.value.fit.converged
    found = fit(studies.as_means(values, relative_noise=0.1, error_floor=0.03))
    assert covers(found.table(0.99), "typical", TYPICAL)


def test_readings_under_a_limit_bias_nothing():
    values = levels(500)
    cells = np.where(values < 0.3, "<0.3", values.astype(str))
    table = fit(table_of(cells, relative_noise=0.1)).table(0.99)
    assert covers(table, "typical", TYPICAL) and covers(table, "spread", SPREAD)


def test_predictions_carry_the_doubt_about_the_population():
    """For the identity, the interval of the mean is Student's, and a new model rescales it."""
    values = np.random.default_rng(0).normal(3, 0.5, (30, 1))
    found = fit(studies.as_means(values, noise=0), jnp.asarray, uq.Box(-10, 10))
    expected = stats.t.interval(0.9, 29, values.mean(), stats.sem(values[:, 0]))
    prediction = uq.predict(found, lambda x: -2 * x)
    np.testing.assert_allclose(np.ravel(prediction.interval()[:0:-1]) / -2, expected, atol=0.01)
    sd = prediction.interval(lambda prediction: prediction.std())
    table = found.table()
    np.testing.assert_allclose(sd.upper, 2 * table.spread_high, rtol=0.02)
    # A normal 95% point has the standard error σ √((1 + 1.645² / 2) / n).
    _, lower, upper = prediction.interval(lambda prediction: prediction.quantile(0.95))
    error = 2 * values.std(ddof=1) * np.sqrt((1 + 1.645**2 / 2) / 30)
    assert (upper - lower).item() == pytest.approx(2 * 1.7 * error, rel=0.15)


def test_many_statistics_give_no_narrower_interval_than_the_likelihood():
    """Each subject is read 16 times. Their means are sufficient, so they set the least errors."""
    rng, n, times = np.random.default_rng(0), 400, np.arange(16.0)
    values = rng.normal(3, 0.5, (n, 1)) + rng.normal(0, 0.5, (n, 16))
    table = {"id": np.arange(16 * n) // 16, "time": np.tile(times, n), "y": values.ravel()}
    model = uq.Labelled(lambda x: jnp.repeat(x, 16), times)
    found = fit(uq.read_measurements(table, noise=0.5), model, uq.Box(-10, 10))
    ((_, low, high, spread, least, most),) = found.table().to_numpy()
    variance = spread**2 + 0.5**2 / 16
    bounds = np.array([variance**0.5, variance / spread / 2**0.5]) / n**0.5
    ratios = np.array([high - low, most - least]) / (2 * 1.645 * bounds)
    print(f"interval over the Cramér–Rao bound {ratios}")
    assert len(found.labels) > 300 and np.all((ratios > 1) & (ratios < 1.3))


def test_a_prediction_prints_its_outputs_by_name(population):
    prediction = uq.predict(population, uq.Labelled(lambda x: x[:2], [3, 6], "<drug>"))
    label, *numbers = str(prediction).splitlines()[-1].rsplit(None, 5)
    expected = [prediction.mean(), prediction.std(), *prediction.quantile([0.05, 0.5, 0.95])]
    np.testing.assert_allclose(np.array(numbers, float), np.array(expected)[:, 1], rtol=1e-3)
    assert label == "<drug> at t = 6" and "&lt;drug&gt;" in prediction._repr_html_()
    assert len(str(uq.predict(population)).splitlines()) == 3 + len(TIMES)
    failed = uq.Prediction(jnp.array([[1], [jnp.nan]]), jnp.array([1.0, 0.0]), jnp.array(0.02))
    assert "u[0]" in str(failed) and "nan" not in str(failed) and "on 2%" in str(failed)


def test_a_population_is_saved_plotted_and_exported(population, tmp_path):
    uq.save(tmp_path / "population.npz", population)
    again = uq.load(tmp_path / "population.npz")
    pd.testing.assert_frame_equal(again.table(0.8), population.table(0.8))
    assert str(again) == str(population) and "<table>" in again._repr_html_()
    model = uq.Labelled(oral, TIMES)
    np.testing.assert_allclose(
        uq.predict(again, model).interval(), uq.predict(population).interval()
    )
    assert list(uq.virtual_population(again))[:3] == ["ka", "ke", "volume"]
    assert uq.plot.marginals(population)[2].get_xlabel() == "volume (zoomed in)"
    (data,) = (line for line in uq.plot.predictions(population).lines if line.get_gid() == "data")
    np.testing.assert_allclose(data.get_ydata(), population.data.mean)


def test_thirty_inputs_a_thousand_times_narrower_than_their_prior(float32):
    rng = np.random.default_rng(0)
    mixing, centre = np.eye(60, 30) + rng.normal(size=(60, 30)) / 8, rng.uniform(-2, 2, 30)
    spread = np.log(1e3) / 1000 * rng.uniform(0.7, 1.4, 30)
    values = np.exp((centre + spread * rng.normal(size=(1000, 30))) @ mixing.T)
    data = studies.as_means(values, noise=0)
    prior = uq.LogBox(np.full(30, 1e3**-0.5), 1e3**0.5)
    table = fit(data, lambda x: jnp.exp(mixing @ jnp.log(x)), prior).table()
    np.testing.assert_allclose(np.log(table.typical), centre, atol=0.002)
    np.testing.assert_allclose(table.spread, spread, rtol=0.2)


def test_a_study_of_an_ode_in_arms_is_recovered(float32):
    def field(t, y, x):
        return jnp.array([-x[0] * y[0], x[0] * y[0] / x[2] - x[1] * y[1]])

    arms = {
        dose: uq.ODEModel(field, [dose, 0], TIMES, observe=lambda ys, x: ys[:, 1])
        for dose in (1, 4)
    }
    rows = [
        (dose, time, dose * column.mean(), dose * column.std(ddof=1), 100)
        for dose in arms
        for time, column in zip(TIMES, levels(100, seed=dose).T, strict=True)
    ]
    data = uq.read_measurements(pd.DataFrame(rows, columns=["dose", "time", "mean", "sd", "n"]))
    table = fit(data, uq.Arms(arms)).table(0.99)
    assert covers(table, "typical", TYPICAL) and covers(table, "spread", SPREAD)


@pytest.mark.slow
def test_intervals_cover_as_often_as_they_say(float32):
    problem = studies.two_compartments()
    cases = [
        recovery.Case("two_compartments", n, truth, same)
        for n, truth in ((12, "lognormal"), (100, "correlated"), (100, "uniform"))
        for same in (True, False)
    ]
    scores = pd.concat(recovery.score(problem, case, range(12)) for case in cases)
    assert not scores.refused.any()
    scores = scores[scores.identified]
    assert 0.85 <= scores[["typical_covered", "spread_covered"]].to_numpy().mean() <= 0.95
    assert scores.groupby("input").ratio.median().between(0.85, 1.15).all()


@pytest.mark.parametrize("inputs", [2, 6])
def test_sound_problems_are_not_refused(inputs, float32):
    for seed in range(8):
        assert uq.fit_population(
            *studies.exponentials(inputs, seed), key=jax.random.key(seed)
        ).converged


def test_the_share_of_receptors_that_recycle_is_estimated():
    table = outside_data.cells().table()
    assert covers(table.loc[["lam", "beta", "p"]], "typical", outside_data.INTERNALISATION.typical)
    assert table.typical_high.p < 0.1


@needs_outside_data
def test_warfarin_agrees_with_a_fit_to_individual_records():
    table = outside_data.warfarin(OUTSIDE).table().loc[["CL", "V"]]
    np.testing.assert_allclose(table.typical, outside_data.WARFARIN.typical, rtol=0.1)
    np.testing.assert_allclose(table.spread, outside_data.WARFARIN.spread, rtol=0.3)


@needs_outside_data
def test_examplomycins_truth_is_recovered_from_aggregates():
    table = outside_data.examplomycin(OUTSIDE, covariances=True).table()
    np.testing.assert_allclose(table.typical, outside_data.EXAMPLOMYCIN.typical, rtol=0.1)
    np.testing.assert_allclose(table.spread, outside_data.EXAMPLOMYCIN.spread, rtol=0.25)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"shared": ["kA"]}, ValueError, "`shared` names 'kA', which is not among"),
        ({"components": 2}, ValueError, "means and SDs cannot show subpopulations"),
        ({"components": 9}, ValueError, "the limit is 4"),
        ({"components": 0}, ValueError, "`components` must be a whole number"),
        ({"data": [1.0] * 8}, TypeError, "`data` must be a Summary"),
        ({"prior": np.ones((5, 3))}, TypeError, "`prior` must be a prior"),
        ({"model": jnp.asarray}, ValueError, "has 8 readouts, but the model has 3"),
        ({"model": lambda x: jnp.nan * oral(x)}, ValueError, "failed on every node"),
        ({"key": 0}, TypeError, "`key` must be one JAX key"),
    ],
)
def test_bad_input_names_its_argument(options, error, message, key):
    arguments = {"model": oral, "prior": box(), "data": studies.as_means(levels(10)), "key": key}
    with pytest.raises(error, match=message):
        uq.fit_population(**arguments | options)


def test_a_bad_level_and_a_moment_fits_interval_are_refused(population):
    with pytest.raises(ValueError, match="`level` must be above 0"):
        population.table(90)
    inversion = uq.invert(population.ensemble.select(0), uq.Box(0.5, 0.7), bins=1)
    with pytest.raises(TypeError, match="need a result of `fit_population`"):
        uq.predict(inversion).interval()
