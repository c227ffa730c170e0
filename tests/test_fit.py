import cvxpy as cp
import numpy as np
import pytest
from moment_cases import PRIOR, TIMES, N, decay, decay_case, distance, primal
from scipy import stats

import jaxuq as uq


@pytest.fixture(scope="module")
def case():
    return decay_case()


@pytest.mark.parametrize("seed", range(6))
def test_weights_equal_cvxpys(seed):
    ensemble, y = decay_case(seed, noise=0.05)
    lam = 10.0**-seed
    fit = uq.fit_moments(ensemble, y, lam=lam)
    weights, objective = primal(ensemble, lambda v: cp.sum_squares(v - y) / (2 * lam))
    assert distance(fit, weights) < 1e-6
    assert fit.objective == pytest.approx(objective, rel=1e-8)
    assert fit.duality_gap < 1e-10 * objective
    eta, xi, _ = fit.dual
    np.testing.assert_allclose(fit.predicted, y - lam * xi, atol=1e-10)
    closed_form = np.maximum(eta + ensemble.u @ xi, 0) * ensemble.weights
    np.testing.assert_allclose(fit.weights, closed_form, atol=1e-10)


def test_error_bars_as_scalar_vector_and_covariance(case):
    ensemble, y = case
    errors = np.linspace(0.01, 0.05, 6)
    cov = np.outer(errors, errors) * 0.7 ** np.abs(np.subtract.outer(TIMES, TIMES))
    for sigma, matrix in [(0.02, 4e-4 * np.eye(6)), (errors, np.diag(errors**2)), (cov, cov)]:
        fit = uq.fit_moments(ensemble, y, sigma=sigma, lam=2)
        root = np.linalg.inv(np.linalg.cholesky(matrix))
        weights, _ = primal(ensemble, lambda v, root=root: cp.sum_squares(root @ (v - y)) / 4)
        assert distance(fit, weights) < 1e-6
        expected = (fit.predicted - y) / np.sqrt(np.diag(matrix))
        np.testing.assert_allclose(fit.residuals, expected, atol=1e-10)


def test_exact_match_equals_cvxpys():
    ensemble, y = decay_case(noise=0)
    fit = uq.fit_moments(ensemble, y, lam=0)
    np.testing.assert_allclose(fit.predicted, y, atol=1e-12)
    # cvxpy needs the collinear constraints orthogonalised.
    inverse = np.linalg.inv(np.linalg.qr(np.asarray(ensemble.u) - y)[1]).T * N**0.5
    assert distance(fit, primal(ensemble, constraints=lambda v: [inverse @ (v - y) == 0])[0]) < 1e-6


def test_a_warm_start_from_other_nodes_saves_steps(case):
    ensemble, y = case
    cold = uq.fit_moments(ensemble, y, lam=1e-4)
    warm = uq.fit_moments(decay_case(1)[0], y, lam=1e-4, start=cold)
    assert distance(warm, uq.fit_moments(decay_case(1)[0], y, lam=1e-4).weights) < 1e-9
    assert uq.fit_moments(ensemble, y, lam=1e-4, start=cold).steps == 1 < cold.steps


def test_closed_form_density_and_fresh_draws(key):
    # Mean 3/4 on [0, 1] gives the ramp (x - 1/4)₊ · 32/9.
    ensemble = uq.push_forward(lambda x: x, uq.Box(0, 1), 4096, key=key)
    fit = uq.fit_moments(ensemble, 0.75, lam=0)
    np.testing.assert_allclose(fit.pdf([0.1, 0.5, 1.0, 1.1]), [0, 8 / 9, 8 / 3, 0], atol=1e-4)
    draws = np.asarray(fit.sample(key, 2000))[:, 0]
    assert len(np.union1d(draws, ensemble.x)) == 2000 + 4096
    assert stats.kstest(draws, stats.triang(1, 0.25, 0.75).cdf).pvalue > 0.01
    assert fit.mode() == pytest.approx(1, abs=1e-3)
    assert fit.ess == pytest.approx(4096 * 9 / 16, rel=1e-4)


@pytest.mark.parametrize("lam", [0, 1e-3])
@pytest.mark.parametrize(
    ("units", "offset"), [(1e9, 0), (1e-9, 0), (1, 1e6), (np.logspace(-9, 9, 6), 0)]
)
def test_units_and_offsets_leave_the_answer(lam, units, offset):
    ensemble, y = decay_case(noise=0)
    moved = uq.Ensemble(ensemble.x, ensemble.u * units + offset, ensemble.weights)
    sigma = None if lam == 0 else units * np.ones(6)
    fit = uq.fit_moments(moved, y * units + offset, sigma=sigma, lam=lam)
    # The offset rounds the data, so the reference gets the same rounded data.
    back = uq.Ensemble(ensemble.x, (moved.u - offset) / units, ensemble.weights)
    expected = uq.fit_moments(back, (y * units + offset - offset) / units, lam=lam)
    assert distance(fit, expected.weights) < 1e-7


def degenerate(ensemble, y):
    """Two independent columns, then a repeat, a combination, a constant and zero."""
    mix = np.array([[1, 0, 1, 2, 0, 0], [0, 0, 0, 0, 0, 0], [0, 1, 0, -3, 0, 0]])
    constant = np.array([0, 0, 0, 0, 7.1, 0])
    u = ensemble.u[:, :3] @ mix + constant
    return uq.Ensemble(ensemble.x, u, ensemble.weights), y[:3] @ mix + constant


def test_repeated_collinear_and_constant_columns(case):
    ensemble, y = degenerate(*case)
    exact, _ = primal(ensemble, constraints=lambda v: [v[:2] == y[:2]])
    assert distance(uq.fit_moments(ensemble, y, lam=0), exact) < 1e-6
    at_odds = y + np.array([0, 0, 0.1, 0, 1, -1])
    weights, objective = primal(ensemble, lambda v: cp.sum_squares(v - at_odds) / 2e-2)
    fit = uq.fit_moments(ensemble, at_odds, lam=1e-2)
    assert distance(fit, weights) < 1e-6
    assert fit.objective == pytest.approx(objective)
    # In huge units λ is negligible, and the answer matches the least-squares compromise.
    huge = uq.Ensemble(ensemble.x, ensemble.u * 1e9, ensemble.weights)
    limit = uq.fit_moments(ensemble, at_odds, lam=1e-10).weights
    assert distance(uq.fit_moments(huge, at_odds * 1e9, lam=1e-2), limit) < 1e-6
    with pytest.raises(uq.InfeasibleError, match=r"is 1, with y\[4\] off by -1\."):
        uq.fit_moments(ensemble, y + np.eye(6)[4], lam=0)


def test_fewer_nodes_than_readouts(case):
    ensemble = uq.Ensemble(case[0].x[:3], case[0].u[:3])
    weights = np.array([0.2, 0.3, 0.5])
    assert distance(uq.fit_moments(ensemble, weights @ ensemble.u, lam=0), weights) < 1e-10


@pytest.mark.parametrize("lam", [0, 1, np.inf])
def test_the_prior_mean_gives_the_prior(case, lam):
    ensemble, _ = case
    fit = uq.fit_moments(ensemble, ensemble.weights @ ensemble.u, lam=lam)
    assert distance(fit, ensemble.weights) < 1e-9


def test_an_unreachable_target_gives_the_least_misfit(case):
    ensemble, y = case
    y = y + np.array([0, 0, 0, 0, 0, 3.0])
    weights = cp.Variable(N, nonneg=True)
    misfit = cp.norm(np.asarray(ensemble.u).T @ weights - y)
    least = cp.Problem(cp.Minimize(misfit), [cp.sum(weights) == 1]).solve()
    with pytest.raises(
        uq.InfeasibleError, match=rf"possible is {least:.4g}, with y\[5\]"
    ) as caught:
        uq.fit_moments(ensemble, y, lam=0)
    assert caught.value.fit.status == uq.Status.INFEASIBLE
    assert np.sqrt(uq.fit_moments(ensemble, y, lam=1e-30).chi2) == pytest.approx(least, rel=1e-6)


def test_not_converging_is_an_error_or_a_status(case):
    with pytest.raises(uq.FitError, match="did not converge in 1 steps") as caught:
        uq.fit_moments(*case, lam=1e-4, max_steps=1)
    assert not isinstance(caught.value, uq.InfeasibleError)
    fit = uq.fit_moments(*case, lam=1e-4, max_steps=1, throw=False)
    assert fit.status == uq.Status.MAX_STEPS
    assert not fit.converged


@pytest.mark.parametrize("units", [1, 1e9, 1e-9])
def test_float32_is_right_to_its_accuracy(case, units, request):
    ensemble, y = case
    x, u, mass = (np.asarray(array) for array in (ensemble.x, ensemble.u, ensemble.weights))
    expected = np.asarray(uq.fit_moments(ensemble, y, lam=1e-3).weights)
    request.getfixturevalue("float32")
    single = uq.Ensemble(x, u * units, mass)
    fit = uq.fit_moments(single, y * units, lam=1e-3 * units**2)
    assert fit.weights.dtype == np.float32
    assert distance(fit, expected) < 1e-4
    reachable = (expected + mass) @ u / 2 * units
    np.testing.assert_allclose(uq.fit_moments(single, reachable, lam=0).predicted, reachable, 1e-4)
    with pytest.raises(uq.InfeasibleError):
        uq.fit_moments(single, -y * units, lam=0)


def test_new_points_need_the_prior_and_the_model(case, key):
    ensemble, y = case
    for missing, given in [("prior=", {"model": decay}), ("model=", {"prior": PRIOR})]:
        fit = uq.fit_moments(uq.Ensemble(ensemble.x, ensemble.u, **given), y, lam=1)
        assert fit.resample(key, 5).shape == (5, 2)
        with pytest.raises(ValueError, match=missing):
            fit.pdf([1.0, 1.0])


def test_the_report_names_inputs_and_keeps_them_as_text(key):
    prior = uq.Box([0, 0], 1, names=["<b>seen", "unseen"])
    ensemble = uq.push_forward(lambda x: x[0], prior, 4096, key=key)
    fit = uq.fit_moments(ensemble, 0.95, lam=0)
    assert "edge of the prior for: <b>seen." in str(fit)
    assert "from their prior: unseen." in str(fit)
    assert "<b>seen" not in fit._repr_html_()
    assert "&lt;b&gt;seen" in fit._repr_html_()


def test_the_report_shows_a_fixed_input_as_fixed(key):
    ensemble = uq.push_forward(lambda x: x[0], uq.Product(a=uq.Box(0, 1), b=4.0), 4096, key=key)
    fit = uq.fit_moments(ensemble, 0.7, lam=0)
    assert ["b", "4", "fixed"] in [line.split() for line in str(fit).splitlines()]
    assert not fit.doubts


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.ones(5)}, "`y` has 5 values, but the ensemble has 6"),
        ({"y": np.ones((6, 2))}, "`y` must be a scalar or a vector"),
        ({"y": [1, 2, np.nan, 4, 5, 6]}, r"y\[2\] is nan"),
        ({"y": []}, "`y` is empty"),
        ({"lam": -1}, "`lam` must not be negative"),
        ({"lam": np.array(np.nan)}, "`lam`"),
        ({"lam": [1, 2]}, "`lam` must be one number"),
        ({"lam": "auto"}, "`lam`"),
        ({"lam": None}, "`sigma`.*`lam`"),
        ({"sigma": 0}, "`sigma` must be positive"),
        ({"sigma": np.ones(4)}, "`sigma` must be a scalar"),
        ({"sigma": np.ones((6, 6))}, "`sigma`.*positive definite"),
        ({"sigma": np.tri(6)}, "`sigma`.*symmetric"),
        ({"A": np.ones((6, 5))}, "`A` has shape"),
        ({"solver": "adam"}, "`solver`"),
        ({"loss": uq.Huber}, "`loss`"),
        ({"constraint": uq.Bounds([0, 0])}, "`constraint`"),
        ({"regulariser": "l1"}, "`regulariser`"),
        ({"max_steps": 0}, "`max_steps`"),
        ({"start": 3}, "`start`"),
        ({"ensemble": np.ones((3, 6))}, "`ensemble`"),
    ],
)
def test_bad_arguments_are_named(case, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        uq.fit_moments(**{"ensemble": case[0], "y": case[1], "lam": 1} | change)
