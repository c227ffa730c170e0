"""In JAX's default float32, an eager call gives float64's answer, and long sums do not drift."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from moment_cases import decay_case, distance

import jaxuq as uq
from jaxuq import _weighted
from jaxuq._widen import in_float64

pytestmark = pytest.mark.usefixtures("float32")
DECAY, MEANS = decay_case(noise=0.03)
TIMES = np.array([0, 1, 2, 4, 7, 10])
PRIOR = uq.LogBox(np.float32([0.2, 20, 0.1]), np.float32([3, 2000, 2]))


def growth(x, xp=jnp):
    """Logistic growth with and without a drug, whose variances span many decades."""
    rate, capacity, kill = (x[..., index, None] for index in range(3))
    curves = [
        xp.exp(net * TIMES) / (1 + rate / capacity * xp.expm1(net * TIMES) / net)
        for net in (rate, rate - kill)
    ]
    return xp.concatenate(curves, -1)


def study(seed, n):
    random = np.random.default_rng(seed)
    readings = growth(random.lognormal(np.log([0.8, 200, 0.5]), [0.15, 0.3, 0.2], (n, 3)), np)
    readings *= random.normal(1, 0.08, readings.shape)
    return uq.Summary(readings.mean(0), readings.std(0, ddof=1), n, relative_noise=0.08)


@pytest.fixture
def ensemble(key):
    return uq.push_forward(growth, PRIOR, 8192, key=key)


def in_x64(function, ensemble, *data, **options):
    """The same call on the same numbers, as a program that runs in x64 makes it."""
    with jax.enable_x64(True):
        data = jax.tree.map(lambda a: a.astype(float) if a.dtype == np.float32 else a, data)
        double = uq.Ensemble(*(np.asarray(a, float) for a in (ensemble.x, ensemble.u)))
        return function(double, *data, **options)


@pytest.mark.slow
def test_every_fit_is_the_float64_fit(ensemble):
    for seed in range(10):
        summary = study(seed, (30, 300, 1000)[seed % 3])
        for lam in (1, 0.1, 0.01):
            fit = uq.fit_moments(ensemble, summary, lam=lam)
            expected = in_x64(uq.fit_moments, ensemble, summary, lam=lam)
            assert distance(fit, np.asarray(expected.weights)) < 2e-3
    assert {leaf.dtype.name for leaf in jax.tree.leaves(fit.outcome)} == {"float32", "int32"}
    assert not jax.config.read("jax_enable_x64")


@pytest.mark.slow
def test_rounding_passes_neither_for_a_fit_nor_for_bad_data(ensemble):
    for seed in range(12):
        fit = uq.fit_moments(ensemble, study(seed, (100, 300, 1000)[seed % 3]), reference="prior")
        assert 0.99 * 24 < fit.chi2 < 2 * 24
    unreachable = uq.Summary(ensemble.u[0] + 1e4, 1e3, 10, relative_noise=0.08)
    assert uq.fit_moments(ensemble, unreachable, throw=False).status == uq.Status.INCONSISTENT


def test_a_fit_done_in_float64_has_its_density_in_float32(ensemble, tmp_path):
    fit = uq.fit_moments(ensemble, study(0, 1000), lam=0.01)
    uq.save(tmp_path / "fit.npz", fit)
    for result in (fit, uq.load(tmp_path / "fit.npz", model=growth)):
        ratios = result.pdf(ensemble.x) / PRIOR.pdf(ensemble.x)
        assert ratios.dtype == np.float32
        assert distance(fit, np.asarray(ratios * ensemble.weights)) < 5e-3


@pytest.mark.slow
def test_its_draws_are_those_of_the_float64_fit(ensemble, key):
    summary = study(0, 1000)
    draws = uq.fit_moments(ensemble, summary, lam=0.01).sample(key, 2000)
    assert draws.dtype == np.float32

    def weighted_mean(ensemble, summary):
        fit = uq.fit_moments(ensemble, summary, lam=0.01)
        x = np.asarray(PRIOR.nodes(key, 2**20), float)
        scores = fit.outcome.score(fit.terms, x, growth(x, np))
        return np.average(x, 0, np.maximum(np.asarray(scores), 0))

    np.testing.assert_allclose(draws.mean(0), in_x64(weighted_mean, ensemble, summary), 0.1)


@pytest.mark.parametrize("loss", [uq.L1, pytest.param(uq.Huber, marks=pytest.mark.slow)])
def test_other_losses_at_a_small_lam(loss):
    ensemble = uq.Ensemble(np.asarray(DECAY.x), np.asarray(DECAY.u))
    y, options = np.float32(MEANS), {"sigma": 0.02, "loss": loss()}
    for lam in (1, 1e-2, 1e-4):
        expected = in_x64(uq.fit_moments, ensemble, y, lam=lam, **options)
        fit = uq.fit_moments(ensemble, y, lam=lam, **options)
        assert distance(fit, np.asarray(expected.weights)) < 1e-4


SLOPES = np.linspace(1, 3, 6)


class Tilted(uq.Loss):
    """Closes over a NumPy array, which JAX cannot convert in both precisions, and has a loop."""

    def __call__(self, r):
        half_square = jax.lax.fori_loop(0, 2, lambda _, total: total + r**2 / 4, 0 * r)
        return SLOPES * jax.nn.relu(r) + half_square

    def prox(self, r, step):
        return (r - jnp.clip(r, 0, SLOPES * step)).at[0].add(0) / (1 + step)


def test_a_users_loss_runs_in_float64_and_still_in_float32():
    r = np.linspace(-1, 2, 6) + 1e-10
    before = jax.jit(lambda r: Tilted()(r))
    single = before(r.astype(np.float32))
    with jax.enable_x64(True):
        loss = np.asarray(jax.jit(lambda r: in_float64(Tilted(), r))(r))
        prox = np.asarray(in_float64(Tilted().prox, r, np.full(6, 0.25)))
    slopes = SLOPES.astype(np.float32).astype(float)
    np.testing.assert_allclose(loss, slopes * np.maximum(r, 0) + r**2 / 2, rtol=1e-14)
    np.testing.assert_allclose(prox, (r - np.clip(r, 0, slopes / 4)) / 1.25, rtol=1e-14)
    np.testing.assert_allclose(jax.jit(lambda r: Tilted()(r))(r.astype(np.float32)), single)


@pytest.mark.slow
def test_a_users_loss_and_statistic_may_close_over_numpy_arrays():
    ensemble = uq.Ensemble(np.asarray(DECAY.x), np.asarray(DECAY.u))
    options = {"sigma": 0.02, "lam": 1e-3, "loss": Tilted(), "constraint": uq.Bounds(upper=0.85)}
    fit = uq.fit_moments(ensemble, np.float32(MEANS), **options)
    assert fit.predicted.max() == pytest.approx(0.85) and fit.duality_gap < 1e-5 * fit.objective
    scaled = uq.monte_carlo_error(fit, lambda fit: fit.mean()[0] * SLOPES)
    np.testing.assert_allclose(scaled, uq.monte_carlo_error(fit)[0] * SLOPES, rtol=1e-4)


@pytest.mark.slow
def test_no_other_eager_call_is_short_of_precision(ensemble, key):
    summary = study(0, 1000)
    path, expected = uq.lam_path(ensemble, summary), in_x64(uq.lam_path, ensemble, summary)
    assert path.converged.all() and path.chi2.dtype == np.float32
    np.testing.assert_allclose(path.chi2, expected.chi2, rtol=1e-3)

    fit = uq.fit_moments(ensemble, summary, lam=0.1)
    errors = uq.monte_carlo_error(fit)
    expected = in_x64(
        lambda e, s: uq.monte_carlo_error(uq.fit_moments(e, s, lam=0.1)), ensemble, summary
    )
    assert errors.dtype == np.float32
    np.testing.assert_allclose(errors, expected, rtol=0.01)

    lams = uq.bootstrap(fit, lambda fit: fit.lam, key=key, n=10)
    np.testing.assert_allclose([lams.lower, lams.upper], [1e-3, 0.1], rtol=1e-6)
    assert uq.refine(fit, key=key, ess=300).ess >= 300
    streamed = uq.fit_stochastic(growth, PRIOR, summary, lam=10, key=key, batch=8192, throw=False)
    assert streamed.status != uq.Status.IMPRECISE and streamed.weights.dtype == np.float32

    means = np.asarray(fit.predicted)
    cost = in_x64(uq.moment_cost, ensemble.select([1, 5]), means[[1, 5]])
    assert uq.moment_cost(ensemble.select([1, 5]), means[[1, 5]]) == pytest.approx(
        float(cost), 1e-3
    )


@pytest.mark.parametrize("n", [2_000_003, pytest.param(10**7, marks=pytest.mark.slow)])
def test_sums_over_many_nodes_do_not_drift(n):
    random = np.random.default_rng(0)
    rows, bins = 1 + random.random((n, 2), np.float32), random.integers(-1, 4, n)
    weights, exact = np.full(n, 1 / n, np.float32), rows.astype(float)
    np.testing.assert_allclose(_weighted.total(weights, rows), exact.mean(0), rtol=1e-5)
    np.testing.assert_allclose(_weighted.std(weights, rows), exact.std(0), rtol=1e-5)
    np.testing.assert_allclose(_weighted.cov(weights, rows), np.cov(exact.T), atol=1e-6)
    slopes = jax.grad(lambda factors: _weighted.combine(rows, factors) @ weights)(jnp.ones(2))
    np.testing.assert_allclose(slopes, exact.mean(0), rtol=1e-5)
    shares = np.bincount(bins + 1)[1:4] / n
    np.testing.assert_allclose(_weighted.binned_sum(weights, bins, 3), shares, rtol=1e-4)


@pytest.mark.slow
def test_a_float32_fit_on_ten_million_nodes(key):
    # Mean 3/4 on [0, 1] gives the ramp (x - 1/4)₊ · 32/9. Under `jit` there is no float64.
    ensemble = uq.push_forward(lambda x: jnp.append(x, x), uq.Box(0, 1), 10**7, key=key)
    fit = jax.jit(lambda ensemble: uq.fit_moments(ensemble, [0.75, 0.75], lam=0))(ensemble)
    assert fit.steps < 30
    np.testing.assert_allclose(fit.predicted, 0.75, rtol=1e-5)
    np.testing.assert_allclose(fit.std(), 0.75 / 18**0.5, rtol=1e-4)
    np.testing.assert_allclose(fit.quantile([0.25, 0.81])[:, 0], [0.625, 0.925], rtol=1e-4)
    halves = uq.haar_average(ensemble, 0)
    np.testing.assert_allclose(np.unique(halves.u), [0.25, 0.75], rtol=1e-4)
