"""Emulators: their accuracy, the error that they report, and what fits make of it."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.polynomial.chebyshev import chebvander
from simulators import LOWER, UPPER, ringing

import jaxuq as uq
from jaxuq.emulator import smoothness
from jaxuq.emulator.likelihood import Transformed

TS = np.array([0.5, 1, 2, 4, 8])
TYPICAL, SPREAD = np.array([0.3, 2.0]), 0.25


def decay(x):
    x = np.asarray(x, float)
    return x[..., 1:] * np.exp(-x[..., :1] * TS) + 0.1


def rates():
    return uq.Product(rate=uq.LogBox(0.05, 2), amount=uq.LogBox(0.5, 8))


def emulator_of(function, prior, n, model=None):
    x = np.asarray(prior.nodes(jax.random.key(1), n), float)
    return uq.emulate(uq.Ensemble(x, function(x), prior=prior, model=model, max_dropped=0.5))


@pytest.fixture(scope="module")
def good():
    return emulator_of(decay, rates(), 100, uq.Labelled(None, TS, "drug"))


def with_error(emulator, size):
    """The same function, which claims this error near the data."""
    error = (
        size * jnp.hypot(emulator.knees, emulator.outputs) / jnp.hypot(emulator.knees, data().mean)
    )
    return eqx.tree_at(lambda e: e.residuals, emulator, error)


def data(n=100):
    x = TYPICAL * np.exp(SPREAD * np.random.default_rng(0).normal(size=(n, 2)))
    return uq.Summary(decay(x).mean(0), decay(x).std(0, ddof=1), n, noise=0, same_subjects=True)


def rough(x):
    noise = 0.05 * np.random.default_rng(len(x)).normal(size=len(x))
    return np.stack([abs(x[:, 0] - x[:, 1] ** 2), np.sin(3 * x[:, 2]) + noise, 0 * noise + 7], 1)


@pytest.mark.parametrize(
    ("function", "prior", "n", "bound"),
    [
        pytest.param(ringing, lambda: uq.Box(LOWER, UPPER), 256, 2e-3, marks=pytest.mark.slow),
        pytest.param(rough, lambda: uq.Box([0, 0, 0], 1), 3000, 0.2, marks=pytest.mark.slow),
        pytest.param(decay, lambda: uq.LogNormal([-1, 1], 0.5), 200, 0.05, marks=pytest.mark.slow),
        (rough, lambda: uq.Box([0, 0, 0], 1), 150, 0.2),
    ],
)
def test_the_reported_error_is_that_on_new_runs(function, prior, n, bound, float32, key):
    emulator = emulator_of(function, prior(), n)
    new = uq.push_forward(emulator, prior(), 2048, key=key)
    truth = function(np.asarray(new.x, float))
    error, rounding = np.sqrt(np.mean((new.u - truth) ** 2, 0)), 2e-6 * abs(truth).max(0)
    assert np.all(error <= bound * truth.std(0) + rounding)
    # Cross-validation cannot see a normal prior's tails beyond the outermost runs.
    x = prior().nodes(jax.random.key(1), n)
    among = np.all((new.x >= x.min(0)) & (new.x <= x.max(0)), 1)
    assert np.all(np.sqrt(np.mean((new.u - truth)[among] ** 2, 0)) <= 2 * emulator.error + rounding)
    assert np.max(emulator.error) <= 4 * error.max() + rounding.max()


def test_the_likelihoods_gradient_agrees_with_differences():
    rng = np.random.default_rng(0)
    z, variances = rng.uniform(-1, 1, (30, 3)), rng.uniform(0.01, 0.1, (3, 4))
    arguments = chebvander(z.T, 4)[..., 1:], Transformed.of(rough(z)[:, :2])

    def cost(variances):
        return smoothness._cost(arguments[0], variances, arguments[1])

    step = 1e-5 * rng.normal(size=variances.shape)
    change = cost(variances * np.exp(step))[0] - cost(variances / np.exp(step))[0]
    assert change / 2 == pytest.approx(np.vdot(cost(variances)[1], step), rel=0.1)


@pytest.mark.slow
def test_it_is_a_jax_model_with_the_simulators_derivatives(good):
    slopes = np.stack([-TS * TYPICAL[1], 1 + 0 * TS], 1) * np.exp(-TYPICAL[0] * TS)[:, None]
    np.testing.assert_allclose(jax.jit(jax.jacrev(good))(TYPICAL), slopes, atol=2e-3)
    np.testing.assert_allclose(good(TYPICAL), decay(TYPICAL), rtol=2e-4)
    assert "drug at t = 8" in str(good) and "rate from 0.05 to 2" in str(good)


@pytest.mark.slow
def test_it_has_no_outputs_where_it_knows_nothing(key):
    def crashes(x):
        lone = np.isin(np.arange(len(x)), np.argmin(abs(x[:, :2] - 0.3).sum(1)))
        return np.where((x[:, 0] > 0.75) | lone, np.nan, x[:, 0] + x[:, 1] * x[:, 2])[:, None]

    emulator = emulator_of(crashes, uq.Product(uq.Box([0, 0], 1), gain=2.0), 128)
    x = np.array([[0.3, 0.3, 2], [0, 1, 2], [0.9, 0.5, 2], [0.3, 1.01, 2], [0.3, 0.3, 2.1]])
    u = uq.push_forward(emulator, x, max_dropped=1).u[:, 0]
    np.testing.assert_allclose(u, [0.9, 2, np.nan, np.nan, np.nan], atol=1e-5)
    with pytest.raises(ValueError, match="only where its simulator was run.*gain from 2 to 2"):
        uq.push_forward(emulator, x)


@pytest.mark.slow
def test_it_saves_alone_and_inside_an_ensemble(good, tmp_path, key):
    uq.save(tmp_path / "emulator.npz", good)
    assert eqx.tree_equal(uq.load(tmp_path / "emulator.npz"), good)
    uq.save(tmp_path / "nodes.npz", uq.push_forward(good, rates(), 8, key=key).select([1]))
    np.testing.assert_array_equal(uq.load(tmp_path / "nodes.npz").model(TYPICAL), good(TYPICAL)[1])
    with pytest.raises(ValueError, match="pass only `path`"):
        uq.load(tmp_path / "emulator.npz", decay)


@pytest.mark.parametrize(
    "fit",
    [
        lambda model, nodes: uq.fit_population(model, rates(), data(), key=jax.random.key(0)),
        lambda model, nodes: uq.fit_moments(nodes, data()),
        lambda model, nodes: uq.fit_moments(nodes.select([3]), data().mean[3], sigma=0.01),
        lambda model, nodes: uq.invert(nodes, uq.Normal(data().mean, data().sd)),
        lambda model, nodes: uq.density_ratio(nodes.select([0]), data().mean[0] + np.arange(3) / 9),
    ],
)
@pytest.mark.slow
def test_fits_refuse_a_poor_emulator(fit, good, key):
    poor = with_error(good, 0.2)
    with pytest.raises(ValueError, match="emulator is too poor"):
        fit(poor, uq.push_forward(poor, rates(), 1024, key=key))


@pytest.mark.slow
def test_too_few_runs_are_refused_and_enough_recover_the_population(good, key, tmp_path):
    with pytest.raises(ValueError, match="emulator is too poor"):
        uq.fit_population(emulator_of(decay, rates(), 14), rates(), data(5000), key=key)
    population = uq.fit_population(good, rates(), data(), key=key)
    table = population.table(0.99)
    assert np.all((table.typical_low < TYPICAL) & (table.typical_high > TYPICAL))
    np.testing.assert_allclose(table.spread, SPREAD, rtol=0.2)
    uq.save(tmp_path / "fit.npz", population)
    assert uq.load(tmp_path / "fit.npz").sample(key, 4).shape == (4, 2)

    rough = with_error(good, 0.9 * data().sigma[:5])
    wider = uq.fit_population(rough, rates(), data(), key=key).table(0.99)
    growth = (wider.typical_high - wider.typical_low) / (table.typical_high - table.typical_low)
    assert np.all((growth > 1.05) & (growth < 2))


@pytest.mark.slow
def test_a_moment_fit_adds_the_error_to_its_error_bars(good, key):
    rough, summary = with_error(good, 0.01), data()
    study = uq.Arms(exact=lambda x: x, emulated=uq.Labelled(rough, TS))
    nodes = uq.push_forward(study, rates(), 4096, key=key)
    y = np.r_[TYPICAL, summary.mean]

    def error_bars(*arguments, **options):
        return uq.fit_moments(*arguments, lam=1, **options).terms.target.standard_errors

    expected = np.hypot(0.02, [0, 0, *[0.01] * 5])
    np.testing.assert_allclose(error_bars(nodes, y, sigma=0.02), expected)
    np.testing.assert_allclose(error_bars(nodes, y, sigma=0.02**2 * np.eye(7)), expected)
    np.testing.assert_allclose(jax.jit(lambda e: error_bars(e, y, sigma=0.02))(nodes), expected)
    emulated = nodes.select(slice(2, None))
    np.testing.assert_allclose(error_bars(emulated, summary)[:5], np.hypot(summary.sigma[:5], 0.01))
    moments = uq.Covariance(summary.mean, np.diag(summary.sd**2))
    assert np.all(error_bars(emulated, moments, sigma=0.02) > 0.02)
    assert error_bars(emulated, y[2:].sum(), A=np.ones(5), sigma=0.2) > 0.2
    fit = uq.fit_moments(emulated, summary)
    again = error_bars(emulated, fit.terms.target.statistics)
    np.testing.assert_array_equal(again, fit.terms.target.standard_errors)
    np.testing.assert_allclose(fit.quantile(0.5), TYPICAL, rtol=0.1)


def test_bad_input(good):
    x = np.random.default_rng(0).random((60, 51))
    for argument, message in (
        (decay, "must come from `push_forward`"),
        (uq.Ensemble(x[:9, :2], x[:9]), "needs at least 14"),
        (uq.Ensemble(x, x), "limits are 50 inputs"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            uq.emulate(argument)
    with pytest.raises(ValueError, match="inputs are"):
        good([1.0])
