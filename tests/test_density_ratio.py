import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxuq as uq
from jaxuq.inversion import kernel_sum

PRIOR, OBSERVED = uq.Normal([0, 0], [1, 2]), uq.Normal(1, 0.5)
# For a linear map of a normal prior, the update is normal.
GAIN = np.array([1, 4]) / 5
EXACT = stats.multivariate_normal(GAIN, np.diag([1, 4]) - np.outer(GAIN, GAIN) * (5 - 0.25))


@pytest.fixture(scope="module")
def ensemble():
    return uq.push_forward(jnp.sum, PRIOR, 8192, key=jax.random.key(0))


@pytest.mark.parametrize("outputs", [2, 4])
def test_weights_are_those_of_scipys_kde(outputs):
    rng = np.random.default_rng(outputs)
    mixing = rng.normal(size=(outputs, outputs))
    u, weights = rng.normal(size=(2000, outputs)) @ mixing, rng.random(2000)
    samples = rng.normal(0.1, 0.7, (2000, outputs)) @ mixing
    ratios = stats.gaussian_kde(samples.T, 0.4)(u.T) / stats.gaussian_kde(u.T, 0.4, weights)(u.T)
    result = uq.density_ratio(uq.Ensemble(u, u, weights), samples, bandwidth=0.4)
    assert result.expected_ratio == pytest.approx(np.average(ratios, weights=weights), rel=1e-9)
    np.testing.assert_allclose(result.weights, weights * ratios / (weights @ ratios), rtol=1e-9)


def test_the_grid_keeps_relative_accuracy_far_into_the_tails(monkeypatch):
    monkeypatch.setattr(kernel_sum, "_FLOPS_PER_KERNEL", 1e9)
    monkeypatch.setattr(kernel_sum, "_directly", None)
    rng = np.random.default_rng(0)
    centres, queries = rng.normal(size=(700, 3)), rng.normal(0, 4, (700, 3))
    weights = rng.random(700) * (rng.random(700) < 0.4)
    expected = np.exp(-((queries[:, None] - centres) ** 2).sum(2) / 2) @ weights
    found = kernel_sum.kernel_sum(*map(jnp.asarray, (centres, weights, queries)))
    np.testing.assert_allclose(found, expected, rtol=1e-10)
    assert expected.min() < 1e-30


def test_a_linear_gaussian_problem(ensemble, key):
    result = uq.density_ratio(ensemble, OBSERVED)
    assert result.expected_ratio == pytest.approx(1, abs=0.02)
    np.testing.assert_allclose(result.mean(), EXACT.mean, atol=0.01)
    np.testing.assert_allclose(result.cov(), EXACT.cov, atol=0.01)
    np.testing.assert_allclose(result.mode(), EXACT.mean, atol=0.06)
    x = EXACT.rvs(5, random_state=0)
    np.testing.assert_allclose(result.pdf(x), EXACT.pdf(x), rtol=0.02)
    assert stats.kstest(result.sample(key, 30_000).sum(1), stats.norm(1, 0.5).cdf).pvalue > 0.01


def test_without_a_model_the_density_is_that_of_the_nearest_node(ensemble):
    result = uq.density_ratio(uq.Ensemble(ensemble.x, ensemble.u, prior=PRIOR), OBSERVED)
    np.testing.assert_allclose(result.pdf(EXACT.mean), EXACT.pdf(EXACT.mean), rtol=0.03)


def test_the_gradient_under_jit(ensemble):
    few = uq.Ensemble(ensemble.x[:1024], ensemble.u[:1024])
    slope = jax.jit(jax.grad(lambda loc: uq.density_ratio(few, uq.Normal(loc, 0.5)).mean()[1]))
    assert slope(1.0) == pytest.approx(GAIN[1], rel=0.05)


def test_the_gradient_with_respect_to_samples(ensemble):
    few = uq.Ensemble(ensemble.x[:1024], ensemble.u[:1024])
    samples = stats.norm(0, 0.5).ppf((np.arange(100) + 0.5) / 100)
    slope = jax.grad(lambda loc: uq.density_ratio(few, samples + loc).mean()[1])
    assert jax.jit(slope)(1.0) == pytest.approx(GAIN[1], rel=0.05)


def test_unreachable_data_and_degenerate_outputs_are_errors(ensemble):
    with pytest.raises(ValueError, match=r"E\[r\] is 0\.[0-6]"):
        uq.density_ratio(ensemble, uq.Normal(0, 15))
    accepted = uq.density_ratio(ensemble, uq.Normal(0, 15), tolerance=1)
    assert accepted.expected_ratio < 0.7 and "E[r] is 0." in accepted.doubts[0]
    assert uq.density_ratio(ensemble, OBSERVED).doubts == ()
    with pytest.raises(ValueError, match=r"E\[r\] is 0\.5,"):
        uq.density_ratio(ensemble, np.r_[np.linspace(0, 1, 50), np.linspace(50, 51, 50)])
    with pytest.raises(ValueError, match="no density"):
        uq.density_ratio(uq.Ensemble(ensemble.x, ensemble.u * np.array([1, 3])), PRIOR)
    with pytest.raises(ValueError, match="`bandwidth`"):
        uq.density_ratio(ensemble, OBSERVED, bandwidth=0)
