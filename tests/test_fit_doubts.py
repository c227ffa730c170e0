"""Sampling error, Monte Carlo error, what the data leave open, and more nodes."""

import cvxpy as cp
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from moment_cases import PRIOR, N, decay, decay_case

import jaxuq as uq
from jaxuq.moments import uncertainty
from jaxuq.moments.fit import Fitter
from jaxuq.moments.nodes import as_nodes
from jaxuq.problems import pharmacokinetics
from jaxuq.results.prediction import Prediction


@pytest.mark.slow
def test_the_bootstrap_of_a_direct_measurement_is_the_normal_interval(key):
    ensemble = uq.push_forward(lambda x: x, uq.Box(0, 1), 4096, key=key)
    interval = uq.bootstrap(uq.fit_moments(ensemble, 0.6, sigma=0.01, lam=0), key=key, n=1000)
    np.testing.assert_allclose(np.ravel(interval), 0.6 + 0.01645 * np.array([0, -1, 1]), atol=2e-3)


@pytest.mark.slow
def test_monte_carlo_error_is_the_scatter_between_ensembles(key):
    _, y = decay_case()
    nodes = PRIOR.sample(key, 200 * 1000).reshape(200, 1000, 2)
    fits = [uq.fit_moments(uq.Ensemble(x, jax.vmap(decay)(x)), y, lam=1e-2) for x in nodes]
    errors = np.mean([uq.monte_carlo_error(fit) for fit in fits[:20]], 0)
    np.testing.assert_allclose(errors, np.std([fit.mean() for fit in fits], 0), rtol=0.15)


@pytest.mark.slow
def test_monte_carlo_error_of_a_density_is_the_norm_of_its_influence(monkeypatch):
    monkeypatch.setattr(uncertainty, "_MOST_GRADIENT_ENTRIES", 1024)
    (ensemble, y), points = decay_case(), np.array([[1.2, 0.7], [1.0, 0.5], [1.5, 1.0]])

    def density(log_factors):
        weights = ensemble.weights * jnp.exp(log_factors)
        moved = uq.Ensemble(ensemble.x, ensemble.u, weights, prior=PRIOR, model=decay)
        return uq.fit_moments(moved, y, lam=1e-2).pdf(points)

    expected = np.linalg.norm(jax.jit(jax.jacrev(density))(np.zeros(N)), axis=1)
    found = uq.monte_carlo_error(uq.fit_moments(ensemble, y, lam=1e-2), lambda f: f.pdf(points))
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.slow
def test_the_range_of_an_expectation_equals_cvxpys():
    ensemble, y = decay_case()
    found = uq.expectation_range(uq.fit_moments(ensemble, y, sigma=0.02), lambda x: x**2)
    weights = cp.Variable(N, nonneg=True)
    fits = [
        cp.sum(weights) == 1,
        cp.norm(np.asarray(ensemble.u).T @ weights - y) <= 0.02 * 12.5916**0.5,
    ]
    for index, values in enumerate(np.asarray(ensemble.x).T ** 2):
        for limit, aim in [(found.lower, cp.Minimize), (found.upper, cp.Maximize)]:
            assert limit[index] == pytest.approx(
                cp.Problem(aim(values @ weights), fits).solve(), 1e-5
            )


def test_an_exact_mean_leaves_markovs_bound(key):
    ensemble = uq.push_forward(lambda x: x, uq.Box(0, 1), 4096, key=key)
    found = uq.expectation_range(uq.fit_moments(ensemble, 0.2, lam=0), lambda x: x[0] > 0.5)
    np.testing.assert_allclose([found.lower, found.upper], [0, 0.4], atol=1e-3)


def test_prediction_under_a_new_model():
    fit = uq.fit_moments(*decay_case(), lam=1e-2)
    doubled = uq.predict(fit, lambda x: 2 * x)
    np.testing.assert_allclose(doubled.mean(), 2 * fit.mean())
    np.testing.assert_allclose(doubled.cov(), 4 * fit.cov())
    np.testing.assert_allclose(doubled.quantile([0.1, 0.9]), 2 * fit.quantile([0.1, 0.9]))
    np.testing.assert_allclose(uq.predict(fit).mean(), fit.predicted)
    with pytest.raises(ValueError, match="max_dropped"):
        uq.predict(fit, lambda x: jnp.log(x[1] - 0.7))


def mixed(x):
    return jnp.tanh(x + 0.3 * jnp.roll(x, 1))


@pytest.mark.slow
def test_refining_a_narrow_population_in_six_dimensions(key):
    prior = uq.Box(-np.ones(6), 1)
    centre = np.linspace(-0.6, 0.5, 6)
    readings = uq.push_forward(mixed, uq.Box(centre - 0.1, centre + 0.1), 4096, key=key).u
    summary = uq.Summary(readings.mean(0), readings.std(0), 200)
    rough = uq.fit_moments(uq.push_forward(mixed, prior, 20_000, key=key), summary, throw=False)
    assert rough.status == uq.Status.INCONSISTENT
    fit = uq.refine(rough, key=key, ess=1000, max_solves=480_000)
    assert fit.ess >= 1000
    np.testing.assert_allclose(fit.mean(), centre, atol=0.015)
    np.testing.assert_allclose(uq.predict(fit).std(), readings.std(0), rtol=0.15)


@pytest.mark.slow
def test_refining_keeps_the_problem_and_meets_a_tolerance(key):
    # Mean 0.99 on [0, 1] gives a ramp of width 0.03, whatever the nodes.
    rough = uq.fit_moments(uq.push_forward(lambda x: x, uq.Box(0, 1), 4096, key=key), 0.99, lam=0)
    fit = uq.refine(rough, key=key, ess=5000)
    np.testing.assert_allclose(fit.pdf([0.96, 0.985, 1.0]), [0, 100 / 3, 200 / 3], rtol=0.05)
    rough = uq.fit_moments(*decay_case(), lam=1e-2)
    fit = uq.refine(rough, key=key, ess=1, tolerance=0.005)
    assert (uq.monte_carlo_error(fit) <= 0.005 * fit.std()).all()
    assert (uq.monte_carlo_error(rough) > 0.005 * rough.std()).any()


@pytest.mark.slow
def test_refining_keeps_the_lam_of_a_target_ess(key):
    rough = uq.fit_moments(*decay_case(), lam=uq.TargetESS(150))
    fit = uq.refine(rough, key=key, ess=1000, max_solves=4096)
    assert fit.lam == rough.lam and fit.ess >= 1000


def test_doubts_are_the_printed_warnings():
    ensemble, y = decay_case()
    loose = uq.fit_moments(ensemble, y, sigma=0.001, lam=1e6)
    assert any("outside the error bars" in doubt for doubt in loose.doubts)
    assert any("did not move" in doubt for doubt in loose.doubts)
    pressed = uq.fit_moments(ensemble, decay(jnp.array([2.0, 0.1])), lam=1e-2)
    assert any("edge" in doubt for doubt in pressed.doubts)
    for fit in (loose, pressed):
        assert fit.doubts == tuple(line[2:] for line in str(fit).split("\n") if line[:1] == "*")


@pytest.mark.slow
def test_a_replicate_that_runs_out_of_digits_takes_a_larger_lam(key, monkeypatch):
    solve = Fitter.__call__

    def short_of_digits(fitter, terms, lam, *rest):
        fit = solve(fitter, terms, lam, *rest)
        status = fit.outcome.status if lam > 0.05 else jnp.int32(uq.Status.IMPRECISE)
        return eqx.tree_at(lambda fit: fit.outcome.status, fit, status)

    fit = uq.fit_moments(*decay_case(), sigma=0.01, lam=1.0)
    monkeypatch.setattr(Fitter, "__call__", short_of_digits)
    lams = uq.bootstrap(fit, lambda fit: fit.lam, key=key, n=3)
    np.testing.assert_allclose([lams.lower, lams.upper], [0.09, 1])


def test_a_solvers_tolerance_is_seen_through_arms():
    ensemble, _ = decay_case()
    solved = uq.ODEModel(lambda t, y, x: -y, 1, [1, 2, 3], rtol=1e-3)
    model = uq.Arms(a=uq.Labelled(solved, [1, 2, 3]), b=uq.ODEModel(solved.field, 1, [1, 2, 3]))
    assert as_nodes(uq.Ensemble(ensemble.x, ensemble.u, model=model)).model_error == 1e-3
    assert as_nodes(ensemble).model_error == 0


@pytest.mark.slow
def test_refining_gives_up_with_the_reason(key):
    ensemble, y = decay_case()
    with pytest.raises(uq.InfeasibleError, match="error bars"):
        uq.refine(uq.fit_moments(ensemble, y[::-1], sigma=0.01, throw=False), key=key)
    with pytest.raises(uq.FitError, match="max_solves"):
        uq.refine(uq.fit_moments(ensemble, y, sigma=0.01), key=key, ess=1e5, max_solves=5000)


@pytest.mark.slow
def test_fifty_simulated_studies(key):
    model = pharmacokinetics.model()
    ensemble = uq.push_forward(model, pharmacokinetics.prior(), 8192, key=key)
    truth = uq.push_forward(model, pharmacokinetics.population(), 2**16, key=key).u
    ratios, covered = [], []
    for study_key in jax.random.split(key, 50):
        fit = uq.fit_moments(ensemble, pharmacokinetics.study(study_key))
        interval = uq.bootstrap(fit, lambda fit: fit.predicted, key=study_key)
        ratios.append(uq.predict(fit).std() / truth.std(0))
        covered.append((interval.lower <= truth.mean(0)) & (truth.mean(0) <= interval.upper))
    print(f"SD over truth {np.median(ratios, 0)}, overall {np.median(ratios):.3f}")
    print(f"coverage {np.mean(covered):.3f}")
    assert np.median(ratios) == pytest.approx(1, abs=0.25)
    assert 0.8 <= np.mean(covered) <= 0.97


@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_a_spread_in_extreme_units_survives_float32(float32, unit):
    u = np.float32(unit) * np.array([[1], [3]], np.float32)
    assert Prediction(u, jnp.full(2, 0.5), 0.0).std() == pytest.approx(unit, 1e-6, 0)
