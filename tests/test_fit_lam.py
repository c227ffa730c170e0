"""Choosing λ."""

import cvxpy as cp
import jax
import numpy as np
import pytest
from moment_cases import N, decay_case, distance, primal

import jaxuq as uq


def least_chi2(ensemble, y, sigma):
    weights = cp.Variable(N, nonneg=True)
    misfit = cp.sum_squares((np.asarray(ensemble.u).T @ weights - y) / sigma)
    return cp.Problem(cp.Minimize(misfit), [cp.sum(weights) == 1]).solve()


def test_the_default_is_the_flattest_density_within_the_error_bars():
    ensemble, y = decay_case(noise=0.003)
    fit = uq.fit_moments(ensemble, y, sigma=0.01)
    assert fit.chi2 == pytest.approx(6)
    within = lambda v: [cp.sum_squares((v - y) / 0.01) <= 6]  # noqa: E731
    assert distance(fit, primal(ensemble, constraints=within)[0]) < 1e-5
    assert distance(fit, uq.fit_moments(ensemble, y, sigma=0.01, lam=fit.lam).weights) < 1e-9
    assert jax.jit(lambda y: uq.fit_moments(ensemble, y, sigma=0.01).lam)(y) == pytest.approx(
        float(fit.lam)
    )


def test_a_prior_that_fits_is_returned():
    ensemble, y = decay_case()
    fit = uq.fit_moments(ensemble, y, sigma=1.0)
    assert fit.lam == np.inf
    assert distance(fit, ensemble.weights) < 1e-12
    assert "prior already fits" in str(fit)


def test_near_the_limit_it_aims_a_little_above_the_least_misfit():
    ensemble, y = decay_case(noise=0.02)
    sigma = np.sqrt(least_chi2(ensemble, y, 1.0) / 9)
    assert 9 < uq.fit_moments(ensemble, y, sigma=sigma).chi2 < 12


def test_inconsistent_data_are_an_error_that_names_the_readout():
    ensemble, y = decay_case(noise=0)
    y[3] += 0.2
    with pytest.raises(uq.InfeasibleError, match=r"with y\[3\] off by -") as caught:
        uq.fit_moments(ensemble, y, sigma=0.01)
    fit = caught.value.fit
    assert fit.status == uq.Status.INCONSISTENT
    assert fit.outcome.least_chi2 == pytest.approx(least_chi2(ensemble, y, 0.01), rel=2e-3)


def test_a_collapsed_fit_is_an_error():
    ensemble, _ = decay_case()
    with pytest.raises(uq.FitError, match="effective nodes"):
        uq.fit_moments(ensemble, ensemble.u[ensemble.u[:, 0].argmax()], sigma=0.003)


def test_a_target_effective_sample_size():
    ensemble, y = decay_case()
    assert uq.fit_moments(ensemble, y, lam=uq.TargetESS(150)).ess == pytest.approx(150)
    assert uq.fit_moments(ensemble, y, lam=uq.TargetESS(1e4)).lam == np.inf


@pytest.mark.slow
def test_the_path_and_cross_validation_match_separate_fits():
    ensemble, y = decay_case(noise=0.02)
    path = uq.lam_path(ensemble, y, sigma=0.02)
    assert path.converged.all()
    lam, missed = path.lam[9], 0
    fit = uq.fit_moments(ensemble, y, sigma=0.02, lam=lam)
    assert (path.chi2[9], path.ess[9]) == pytest.approx((float(fit.chi2), float(fit.ess)))
    for fold in range(5):
        left_out = np.arange(6) % 5 == fold
        fit = uq.fit_moments(ensemble, y, sigma=np.where(left_out, 1e9, 0.02), lam=lam)
        missed += np.sum(((fit.predicted - y)[left_out] / 0.02) ** 2)
    assert path.cv[9] == pytest.approx(float(missed))
    chosen = uq.fit_moments(ensemble, y, sigma=0.02, lam="cv").lam
    assert path.cv[path.lam == chosen] <= 1.01 * path.cv.min()
