"""Populations and tables that are awkward in some way, each with a known truth."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxuq as uq
from benchmarks import table_kinds
from benchmarks.studies import as_means
from jaxuq.population.readings import from_readings

TIMES = np.array([0, 0.5, 1, 2, 4, 8, 16, 32])
TYPICAL = np.array([2.0, 20.0])
PRIOR = uq.Product(CL=uq.LogBox(0.005, 500), V=uq.LogBox(0.1, 5000))


def bolus(x, xp=jnp):
    clearance, volume = x[..., :1], x[..., 1:]
    return 100 / volume * xp.exp(-clearance / volume * TIMES.copy())


def eliminated(x, xp=jnp):
    """Exactly zero at t = 0."""
    return 100 / x[..., 1:] - bolus(x, xp)


def readings(n, spread, seed=0, model=bolus, slow_share=0.0):
    rng = np.random.default_rng(seed)
    x = TYPICAL * np.exp(spread * rng.normal(size=(n, 2)))
    x[rng.random(n) < slow_share, 0] *= 0.3
    return model(x, np) * (1 + 0.1 * rng.normal(size=(n, len(TIMES))))


def table_of(values):
    subject, time = np.indices(values.shape).reshape(2, -1)
    return uq.read_measurements({"id": subject, "time": TIMES[time], "conc": values.ravel()})


def fit(data, model=bolus, prior=PRIOR, **options):
    return uq.fit_population(
        uq.Labelled(model, TIMES), prior, data, key=jax.random.key(0), **options
    )


def test_published_quantiles_of_a_wide_population_that_starts_at_zero():
    values = readings(2000, [0.3, 1.0], model=eliminated)
    quantiles = {level: np.quantile(values, level, 0) for level in (0.05, 0.5)}
    found = fit(as_means(values, relative_noise=0.1, quantiles=quantiles), eliminated)
    assert found.p_value > 0.01 and found.components == 1
    np.testing.assert_allclose(found.table().typical, TYPICAL, rtol=0.08)
    assert found.table().spread["V"] == pytest.approx(1, rel=0.05)


@pytest.mark.slow
def test_heavy_tails_are_no_subpopulation_but_a_minority_of_30_subjects_is():
    assert fit(table_of(readings(2000, [1.0, 0.7], seed=2))).components == 1
    found = fit(table_of(readings(100, 0.25, slow_share=0.3)))
    assert found.components == 2
    kinds = found.subpopulations().xs("CL", level="input")
    np.testing.assert_allclose(kinds.typical, [2, 0.6], rtol=0.2)


def test_tied_readings_make_one_edge_and_count_half_above_it():
    data = table_of(np.tile(np.repeat([1.0, 2.0, 3.0], [20, 60, 20])[:, None], len(TIMES)))
    shares = from_readings(data)
    assert shares.edge[shares.edge_of == 0].tolist() == [1, 2, 3]
    assert data.with_fractions(np.array([0]), np.array([2.0])).target[-1] == pytest.approx(0.5)


@pytest.mark.slow
def test_draws_and_densities_leave_out_where_the_model_fails(key):
    values = readings(500, [0.3, 0])
    data = as_means(values[values[:, -1] > 0.05], relative_noise=0.1)
    found = fit(data, lambda x: jnp.where(x[0] > 2.8, jnp.nan, bolus(x)), shared="V")
    assert found.dropped_mass > 0.03 and found.sample(key, 500)[:, 0].max() <= 2.8
    clearance = np.linspace(0.2, 4, 2000)
    density = found.pdf(np.stack([clearance, 0 * clearance + found.ensemble.x[0, 1]], 1))
    assert np.trapezoid(density, clearance) == pytest.approx(1, abs=0.01)


def test_an_interval_can_span_zero_and_a_probabilitys_stays_under_one(key):
    values = np.random.default_rng(0).normal(size=(30, 1))
    values += 0.1 - values.mean()
    found = uq.fit_population(jnp.asarray, uq.Box(-10, 10), as_means(values, noise=0), key=key)
    _, lower, upper = uq.predict(found, lambda x: jnp.append(x, x > -1.4)).interval()
    expected = stats.t.interval(0.9, 29, 0.1, stats.sem(values[:, 0]))
    np.testing.assert_allclose([lower[0], upper[0]], expected, atol=0.015)
    assert 0.8 < lower[1] < 0.95 < upper[1] < 1


@pytest.mark.slow
def test_a_refusal_names_the_input_whose_range_is_too_narrow():
    prior = uq.Product(CL=uq.LogBox(0.05, 1), V=uq.LogBox(1, 500))
    with pytest.raises(uq.InfeasibleError, match="edge of the prior for: CL"):
        fit(as_means(readings(100, 0.25), relative_noise=0.1), prior=prior)


@pytest.fixture
def ensemble_with_failures(key, float32):
    prior = uq.Product(CL=uq.LogBox(0.05, 50), V=uq.LogBox(1, 500))
    return uq.push_forward(
        lambda x: jnp.where(x[1] < 2, jnp.nan, bolus(x)), prior, 8192, key=key, max_dropped=0.3
    )


@pytest.mark.slow
def test_a_learnt_reference_has_a_gradient_where_nodes_have_no_weight(ensemble_with_failures):
    data = as_means(readings(100, 0.25))

    def volume(factor):
        scaled = uq.Summary(factor * data.mean, factor * data.sd, 100, relative_noise=0.1)
        return uq.fit_moments(ensemble_with_failures, scaled).mean()[1]

    # Levels are inversely proportional to the volume.
    value, slope = jax.value_and_grad(volume)(1.0)
    np.testing.assert_allclose(slope, -value, rtol=0.03)


@pytest.mark.slow
def test_a_learnt_reference_is_reweighted_to_meet_a_constraint(ensemble_with_failures):
    data = as_means(readings(100, 0.25), relative_noise=0.1)
    highest = float(data.mean[0] - 2 * data.sigma[0])
    constraint = uq.Bounds(upper=np.where(TIMES == 0, highest, np.inf))
    found = uq.fit_moments(ensemble_with_failures, data, constraint=constraint)
    assert found.predicted[0] == pytest.approx(highest, rel=1e-3)


@pytest.mark.parametrize(
    "kind",
    [
        "geometric mean (CV%)",
        "median (IQR)",
        pytest.param("mean (95% CI)", marks=pytest.mark.slow),
        pytest.param("readings, in duplicate", marks=pytest.mark.slow),
        pytest.param("times scatter by 3%", marks=pytest.mark.slow),
    ],
)
def test_each_kind_of_table_recovers_the_population_and_is_saved(kind, key, tmp_path):
    data = table_kinds.study(kind, 2000, 0, relative_noise=table_kinds.NOISE)
    found = uq.fit_population(table_kinds.MODEL, table_kinds.PRIOR, data, key=key)
    np.testing.assert_allclose(found.table().typical, table_kinds.TYPICAL, rtol=0.04)
    np.testing.assert_allclose(found.table().spread, table_kinds.SPREAD, rtol=0.12)
    assert found.p_value > 0.001 and len(found.labels) == len(found.residuals)
    uq.save(tmp_path / "found.npz", found)
    loaded = uq.load(tmp_path / "found.npz").data
    assert (loaded.labels, loaded.rows) == (data.labels, data.rows)
    np.testing.assert_equal(
        *(jax.tree.map(np.asarray, vars(d.assay)) for d in (loaded, found.data))
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["geometric mean (GSD)", "median (IQR)", "times scatter by 3%"])
def test_fit_moments_recovers_it_too(kind, key, float32):
    ensemble = uq.push_forward(table_kinds.MODEL, table_kinds.PRIOR, 16_384, key=key)
    found = uq.fit_moments(ensemble, table_kinds.study(kind, 2000, 0, relative_noise=0.1))
    logs = uq.predict(found, jnp.log)
    np.testing.assert_allclose(np.exp(logs.mean()), table_kinds.TYPICAL, rtol=0.04)
    np.testing.assert_allclose(logs.std(), table_kinds.SPREAD, rtol=0.12)
