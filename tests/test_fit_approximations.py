"""Stochastic approximation and the finite-dimensional problems."""

import cvxpy as cp
import jax
import numpy as np
import optax
import pytest
from moment_cases import PRIOR, decay, decay_case
from scipy import stats

import jaxuq as uq
from jaxuq.problems import legendre, oscillator


@pytest.mark.slow
def test_sgd_on_fresh_batches_improves_on_its_pilot(key):
    _, y = decay_case()
    points = PRIOR.nodes(key, 512)
    exact = uq.fit_moments(uq.push_forward(decay, PRIOR, 2**17, key=key), y, lam=1e-3).pdf(points)
    pilot = uq.fit_moments(uq.push_forward(decay, PRIOR, 256, key=key), y, lam=1e-3)
    fit = uq.fit_stochastic(decay, PRIOR, y, lam=1e-3, key=key, n=256, batch=256)
    error, pilot_error = (np.abs(f.pdf(points) - exact).sum() / exact.sum() for f in (fit, pilot))
    assert error < min(0.01, pilot_error / 4)


@pytest.mark.slow
def test_sgd_that_cannot_settle_is_an_error(key):
    with pytest.raises(uq.FitError, match="did not converge"):
        uq.fit_stochastic(
            decay, PRIOR, decay_case()[1], lam=1e-3, key=key, n=64, solver=optax.sgd(1e-6)
        )


def test_haar_levels_solve_their_primal_and_converge(key):
    model = oscillator.model()
    ensemble = uq.push_forward(model, uq.Ball(2, p=np.inf), 4096, key=key)
    y = np.asarray(model(oscillator.TRUTH))
    exact = uq.fit_moments(ensemble, y, lam=0.1)
    fits = [uq.fit_moments(uq.haar_average(ensemble, level), y, lam=0.1) for level in (1, 2, 3)]
    errors = [64 * np.linalg.norm(fit.weights - exact.weights) for fit in fits]
    np.testing.assert_allclose(np.divide(errors[:-1], errors[1:]), 2, rtol=0.15)

    cells = np.eye(16)[np.floor(2 * np.asarray(ensemble.x) + 2).astype(int) @ [4, 1]]
    heights = cp.Variable(16, nonneg=True)
    misfit = cp.sum_squares((np.asarray(ensemble.u).T @ cells / 4096) @ heights - y)
    cp.Problem(
        cp.Minimize(cp.sum_squares(heights) / 32 + misfit / 0.2), [cp.sum(heights) == 16]
    ).solve()
    np.testing.assert_allclose(fits[0].pdf(ensemble.x), cells @ heights.value / 4, atol=1e-6)
    with pytest.raises(ValueError, match=r"`level` asks for 2\^42"):
        uq.haar_average(ensemble, 20)


def test_legendre_densities_follow_the_truncated_normal_prior(key):
    # A line is non-negative on [-1, 1] when its orthonormal coefficient is within 1/√6.
    slopes = [d.coef[1] / 1.5**0.5 for d in legendre.random_densities(key, 500, degree=1, lam=9)]
    limit = 3 / 6**0.5
    assert stats.kstest(slopes, stats.truncnorm(-limit, limit, scale=1 / 3).cdf).pvalue > 0.01
    for density in legendre.random_densities(jax.random.key(1), 10, degree=6):
        assert density.integ(lbnd=-1)(1) == pytest.approx(1)
        assert density(np.linspace(-1, 1, 999)).min() > -1e-3
