"""By default `fit_moments` learns the reference of a summary, on the nodes that it was given."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxuq as uq
from benchmarks import studies

TIMES = (0.0, 0.5, 1.0, 2.0, 4.0)
TYPICAL, SPREAD = np.array([2.0, 0.4]), np.array([0.2, 0.3])


def decay(x, baseline=0.0):
    return x[..., :1] * jnp.exp(-x[..., 1:2] * jnp.array(TIMES)) + baseline


def prior():
    return uq.LogBox([0.3, 0.03], [10, 3], names=["amount", "rate"])


def readings(n, spread=SPREAD, seed=0):
    rng = np.random.default_rng(seed)
    x = TYPICAL * np.exp(spread * rng.normal(size=(n, 2)))
    return x[:, :1] * np.exp(-x[:, 1:] * TIMES) * (1 + 0.05 * rng.normal(size=(n, len(TIMES))))


def summary(n, **options):
    return studies.as_means(readings(n, **options), relative_noise=0.05)


def log_sd(fit):
    weights, logs = np.asarray(fit.weights, float), np.log(np.asarray(fit.ensemble.x, float))
    return np.sqrt(weights @ (logs - weights @ logs) ** 2)[:2]


@pytest.fixture(scope="module")
def ensemble():
    return uq.push_forward(decay, prior(), 8192, key=jax.random.key(0))


def test_the_default_has_the_true_spread_where_the_prior_as_reference_is_too_wide(ensemble):
    for n in (12, 2000):
        fits = [uq.fit_moments(ensemble, summary(n, seed=seed)) for seed in range(15)]
        np.testing.assert_allclose(np.median([*map(log_sd, fits)], 0), SPREAD, rtol=0.15)
    flattest = uq.fit_moments(ensemble, summary(12), reference="prior")
    assert flattest.reference is None and np.all(log_sd(flattest) > 1.15 * SPREAD)


def test_it_is_the_estimator_of_fit_population(ensemble, key):
    fit, data = uq.fit_moments(ensemble, summary(100)), summary(100)
    table = uq.fit_population(decay, prior(), data, key=key).table()
    np.testing.assert_allclose(fit.quantile(0.5), table.typical, rtol=0.02)
    np.testing.assert_allclose(log_sd(fit), table.spread, rtol=0.04)
    assert fit.lam == np.inf and fit.doubts == () and "learnt reference" in str(fit)


def test_the_density_agrees_with_the_weights_and_survives_saving(ensemble, key, tmp_path):
    uq.save(tmp_path / "fit.npz", uq.fit_moments(ensemble, summary(100)))
    fit = uq.load(tmp_path / "fit.npz", decay)
    ratios = fit.pdf(ensemble.x) / prior().pdf(ensemble.x)
    np.testing.assert_allclose(ratios * ensemble.weights, fit.weights, rtol=1e-8, atol=1e-15)
    np.testing.assert_allclose(np.log(fit.sample(key, 4000)).std(0), log_sd(fit), rtol=0.05)


@pytest.mark.slow
def test_bare_arrays_and_a_prior_without_bounds_serve_too(ensemble, key):
    bare = uq.Ensemble(ensemble.x, ensemble.u)
    lognormal = uq.push_forward(decay, uq.LogNormal([0.3, -0.5], 0.6), 8192, key=key)
    for nodes in (bare, lognormal):
        np.testing.assert_allclose(log_sd(uq.fit_moments(nodes, summary(2000))), SPREAD, rtol=0.08)


def test_inputs_that_the_data_ignore_keep_their_prior_and_cost_few_nodes(key, float32):
    wide = uq.Product(prior(), idle=uq.Box(np.zeros(14), 1), known=3.0)
    fit = uq.fit_moments(uq.push_forward(decay, wide, 8192, key=key), summary(100))
    np.testing.assert_allclose(fit.std()[2:-1], 12**-0.5, rtol=0.15)
    np.testing.assert_allclose(log_sd(fit), SPREAD, rtol=0.2)
    assert fit.ess > 300 and fit.weights.dtype == np.float32


@pytest.mark.slow
def test_a_reference_that_fails_its_test_is_reweighted(ensemble):
    rng = np.random.default_rng(0)
    x = TYPICAL * np.exp(0.1 * rng.normal(size=(5000, 2)))
    x[:, 1] *= np.where(rng.random(5000) < 0.5, 0.25, 4)
    data = studies.as_means(x[:, :1] * np.exp(-x[:, 1:] * TIMES), same_subjects=False)
    fit = uq.fit_moments(ensemble, data)
    assert fit.lam < np.inf and fit.chi2 < 15 and "was reweighted" in fit.doubts[0]
    assert fit.probability(lambda x: (x[1] > 0.25) & (x[1] < 0.65)) < 0.1
    ratios = fit.pdf(ensemble.x) / prior().pdf(ensemble.x)
    np.testing.assert_allclose(ratios * ensemble.weights, fit.weights, rtol=1e-6, atol=1e-12)


def test_bootstrap_intervals_cover_the_true_spread(ensemble, key):
    covered = []
    for seed in range(10):
        fit = uq.fit_moments(ensemble, summary(24, seed=seed))
        _, lower, upper = uq.bootstrap(fit, log_sd, key=jax.random.fold_in(key, seed), n=40)
        covered.append((lower < SPREAD) & (upper > SPREAD) & (upper < 4 * lower))
    assert np.mean(covered) >= 0.8


def test_an_input_that_does_not_vary_is_doubted(ensemble):
    fit = uq.fit_moments(ensemble, summary(12, spread=np.array([0.3, 0])))
    assert log_sd(fit)[1] < 0.2 and "do not fix the spread of: rate" in " ".join(fit.doubts)


def test_the_monte_carlo_error_is_the_scatter_between_sets_of_nodes():
    def fit(seed):
        key = jax.random.key(seed)
        nodes = uq.push_forward(decay, prior(), 8192, key=key, method="monte_carlo")
        return uq.fit_moments(nodes, summary(100))

    scatter = np.std([fit(seed).mean() for seed in range(30)], 0)
    assert np.all(np.abs(np.log(uq.monte_carlo_error(fit(0)) / scatter)) < np.log(2))


@pytest.mark.slow
def test_refining_learns_the_reference_again(ensemble, key):
    narrow = np.array([0.03, 0.03])
    data = studies.as_means(readings(20_000, narrow), relative_noise=0.05)
    fit = uq.refine(uq.fit_moments(ensemble, data, throw=False), key=key, ess=500)
    np.testing.assert_allclose(log_sd(fit), narrow, rtol=0.15)


def shifted(baseline, data):
    nodes = prior().nodes(jax.random.key(0), 1024)
    return uq.fit_moments(uq.push_forward(lambda x: decay(x, baseline), nodes), data, throw=False)


def batch():
    values = np.stack([readings(200, seed=seed) for seed in range(3)]) + 0.1
    return uq.Summary(values.mean(1), values.std(1, ddof=1), 200, relative_noise=0.05)


def test_a_batch_of_summaries_is_its_members():
    data, values = batch(), readings(200, seed=2) + 0.1
    np.testing.assert_allclose(data[2].sigma, studies.as_means(values, relative_noise=0.05).sigma)
    assert len(data) == 3 and len(data[[0, 2]]) == 2 and len(list(data)) == 3
    with pytest.raises(ValueError, match="`sd` has 2 rows, but `mean` has 3"):
        uq.Summary(data.mean, data.sd[:2], 200)


@pytest.mark.slow
def test_the_training_loss_of_a_batch_is_least_at_the_true_model():
    loss = jax.jit(jax.value_and_grad(lambda b: shifted(b, batch()).training_loss.mean()))
    falling, level, rising = (loss(baseline)[1] for baseline in (0.05, 0.1, 0.15))
    assert falling < 0 < rising and abs(level) < 0.3 * rising
    np.testing.assert_allclose(falling, (loss(0.051)[0] - loss(0.049)[0]) / 0.002, rtol=0.01)


@pytest.mark.slow
def test_derivatives_of_a_learnt_fit_match_differences():
    def spread(baseline):
        return jax.vmap(lambda data: shifted(baseline, data).std()[1])(batch()).mean()

    expected = np.diff([*map(jax.jit(spread), (0.09, 0.11))]).item() / 0.02
    for derivative in (jax.grad, jax.jacfwd):
        assert jax.jit(derivative(spread))(0.1) == pytest.approx(expected, rel=0.03)


@pytest.mark.slow
def test_single_readings_give_one_answer_with_and_without_jit(ensemble):
    values = readings(12)

    def fit(n, **options):
        data = uq.Summary(values.mean(0), values.std(0, ddof=1), n, relative_noise=0.05)
        return uq.fit_moments(ensemble, data, **options).std()

    n = jnp.array([12.0, 1, 12, 1, 12])
    np.testing.assert_allclose(jax.jit(fit)(n), fit(n), rtol=0.01)
    flattest = jax.jit(lambda n: fit(n, reference="prior"))(n)
    np.testing.assert_allclose(flattest, fit(n, reference="prior"), rtol=1e-6)


def test_a_reference_that_cannot_be_learnt_is_refused(ensemble):
    with pytest.raises(ValueError, match="needs a Summary with SDs"):
        uq.fit_moments(ensemble, summary(12), lam=1, reference="learnt")
    with pytest.raises(ValueError, match="`reference` must be"):
        uq.fit_moments(ensemble, summary(12), reference="flat")


@pytest.mark.slow
@pytest.mark.parametrize("n", [1024, 20_000])
def test_numpy_and_the_traced_kernel_learn_one_reference(n, key):
    nodes, data = uq.push_forward(decay, prior(), n, key=key), summary(50)
    traced = jax.jit(lambda nodes: uq.fit_moments(nodes, data).std())(nodes)
    np.testing.assert_allclose(uq.fit_moments(nodes, data).std(), traced, rtol=2e-3)


def test_a_replicates_density_agrees_with_its_weights(ensemble, key):
    def mismatch(fit):
        ratios = fit.ratio(ensemble.x)
        return np.abs(ratios * ensemble.weights - fit.weights).sum()

    assert uq.bootstrap(uq.fit_moments(ensemble, summary(24)), mismatch, key=key, n=5).upper < 1e-8
