import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm

import jaxuq as uq
from jaxuq.problems import internalisation as problem


@pytest.fixture(scope="module")
def fit():
    ensemble = uq.push_forward(problem.model(), problem.prior(), 2**14, key=jax.random.key(0))
    return uq.fit_moments(ensemble, problem.measurements(), reference="prior")


def assert_within_a_tenth(fit):
    summary, outputs = fit.terms.target.statistics, uq.predict(fit)
    assert summary.mean.size == 14
    np.testing.assert_allclose(outputs.mean()[summary.position], summary.mean, rtol=0.1)
    np.testing.assert_allclose(outputs.std()[summary.position], summary.sd, rtol=0.1)


def test_the_model_is_the_linear_system(fit):
    for x, u in zip(np.asarray(fit.ensemble.x)[:20], np.asarray(fit.ensemble.u), strict=False):
        (alpha, lam, beta), back = x, 0.048 * x[2]
        rates = [[-beta, 0, 0, 0], [beta, -lam, back, 0], [0, lam, -back, 0], [0, 0, back, 0]]
        states = expm(problem.TIMES[:, None, None] * rates) @ [lam, beta, 0, 0] / (lam + beta)
        signals = alpha * states @ [[0, 0], [1, 0.045], [1, 1], [1, 1]] + 7.5
        np.testing.assert_allclose(u, signals.ravel(), rtol=1e-4)


def test_error_bars_come_from_the_repeats():
    summary = problem.measurements()
    assert summary.mean[summary.names.index("unquenched at t = 5")] == pytest.approx(4087.97)
    assert np.all(summary.sigma[:14] > 10 * summary.sd / np.sqrt(summary.n))


def test_all_means_and_sds_are_fitted_within_a_tenth(fit):
    assert_within_a_tenth(fit)
    # Browning et al. find location parameters near 0.116 and 0.045.
    np.testing.assert_allclose(fit.quantile(0.5)[1:], [0.116, 0.045], rtol=0.2)


@pytest.mark.slow
def test_refinement_keeps_the_fit(fit):
    refined = uq.refine(fit, key=jax.random.key(1))
    assert refined.ess >= 1000
    assert_within_a_tenth(refined)


@pytest.mark.slow
def test_the_data_leave_the_mean_rates_open(fit):
    _, lower, upper = uq.expectation_range(fit, jnp.asarray)
    assert upper[0] / lower[0] < 1.5 and np.all(upper[1:] / lower[1:] > 3)
