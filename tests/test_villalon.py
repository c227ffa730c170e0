"""The results of Villalón, Yang and Sing Long (2024)."""

import cvxpy as cp
import jax
import numpy as np
import pytest
from moment_cases import distance, primal

import jaxuq as uq
from jaxuq.problems import flow, oscillator


@pytest.mark.slow
def test_all_of_table_1(key):
    model, worst = oscillator.model(), 0.0
    y, ensembles = model(oscillator.TRUTH), {}
    for entry in oscillator.table():
        if entry[:3] not in ensembles:
            ensembles[entry[:3]] = uq.push_forward(model, entry.prior, 2**14, key=key)
        fit = uq.fit_moments(ensembles[entry[:3]], y, lam=entry.lam)
        bias, misfit = np.linalg.norm(fit.mean() - oscillator.TRUTH), np.sqrt(fit.chi2)
        worst = max(worst, abs(bias - entry.bias_converged), abs(misfit - entry.misfit_converged))
    print(f"largest difference {worst:.5f}")
    assert len(oscillator.table()) == 72
    assert worst < 0.005


def test_an_exact_match_does_not_chase_the_solvers_error(key):
    # The readouts are linear in two inputs. For a mean inside the disc the density is 1 + 4 m · x.
    mean, model = np.array([0.2, -0.1]), oscillator.model()
    ensemble = uq.push_forward(model, uq.Ball(2), 2**14, key=key)
    fit = uq.fit_moments(ensemble, oscillator.model(rtol=1e-12)(mean), lam=0)
    np.testing.assert_allclose(fit.weights * 2**14, 1 + 4 * ensemble.x @ mean, atol=5e-3)


@pytest.mark.parametrize("domain", flow.DOMAINS)
def test_each_scenario_of_the_flow_network(domain, key):
    ensemble = uq.push_forward(flow.model(), flow.domain(domain), 2000, key=key)
    for scenario in flow.SCENARIOS:
        y = np.asarray(flow.observations(scenario, jax.random.key(1)))
        fit = uq.fit_moments(ensemble, y, lam=flow.LAM)
        weights, _ = primal(ensemble, lambda v, y=y: cp.sum_squares(v - y) / (2 * flow.LAM))
        assert distance(fit, weights) < 1e-6


@pytest.mark.slow
def test_cubature_sobol_monte_carlo_and_sgd_agree(key):
    model, prior = oscillator.model(), uq.Ball(2)
    y, entry = model(oscillator.TRUTH), oscillator.table()[18]
    assert entry[:4] == (2, False, 1, 0.01)
    sobol = uq.push_forward(model, prior, 2**14, key=key)
    random = uq.push_forward(model, prior, 2**14, key=key, method="monte_carlo")
    for fit, tolerance in [
        (uq.fit_moments(uq.cubature(model, prior, 128), y, lam=0.01), 1e-3),
        (uq.fit_moments(sobol, y, lam=0.01), 1e-3),
        (uq.fit_stochastic(model, prior, y, lam=0.01, key=key, steps=20), 1e-3),
        (uq.fit_moments(random, y, lam=0.01), 2e-2),
    ]:
        bias = np.linalg.norm(fit.mean() - oscillator.TRUTH)
        assert bias == pytest.approx(entry.bias_converged, abs=tolerance)
