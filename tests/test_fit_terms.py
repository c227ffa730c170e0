"""Losses, constraints and regularisers against cvxpy."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from moment_cases import decay_case, distance, primal
from scipy import optimize

import jaxuq as uq


class Pinball(uq.Loss):
    """Overshooting costs three times as much as falling short."""

    def __call__(self, r):
        return jnp.maximum(3 * r, -r)

    def prox(self, r, step):
        return r - jnp.clip(r, -step, 3 * step)


LOSSES = [
    (uq.Huber(0.5), lambda r: cp.sum(cp.huber(r, 0.5)) / 2),
    (uq.L1(), cp.norm1),
    (uq.Interval(-1, 0.5), lambda r: cp.sum_squares(cp.pos(r - 0.5) + cp.pos(-1 - r)) / 2),
    (uq.Interval(upper=0), lambda r: cp.sum_squares(cp.pos(r)) / 2),
    (Pinball(), lambda r: cp.sum(cp.maximum(3 * r, -r))),
]


@pytest.mark.parametrize(("loss", "reference"), LOSSES)
def test_losses(loss, reference):
    for seed, lam in enumerate([30, 1, 1e-2]):
        ensemble, y = decay_case(seed, noise=0.03)
        fit = uq.fit_moments(ensemble, y, sigma=0.02, lam=lam, loss=loss)
        weights, objective = primal(
            ensemble, lambda v, y=y, lam=lam: reference((v - y) / 0.02) / lam
        )
        assert distance(fit, weights) < 1e-5
        assert fit.objective == pytest.approx(objective, rel=1e-7)
        assert fit.duality_gap < 1e-7 * objective


def test_a_hard_interval():
    ensemble, y = decay_case()
    fit = uq.fit_moments(ensemble, y, sigma=0.02, lam=0, loss=uq.Interval(-1, 1))
    assert distance(fit, primal(ensemble, constraints=lambda v: [cp.abs(v - y) <= 0.02])[0]) < 1e-5
    with pytest.raises(uq.InfeasibleError):
        uq.fit_moments(ensemble, y - 1, sigma=0.02, lam=0, loss=uq.Interval(-1, 1))


LOWER, UPPER = np.array([-np.inf] * 5 + [0.3]), np.array([0.8] + [np.inf] * 5)
CENTRE = np.linspace(1, 0.3, 6)


@pytest.mark.parametrize(
    ("constraint", "reference"),
    [
        (uq.Bounds(LOWER, UPPER), lambda v: [v[0] <= 0.8, v[5] >= 0.3]),
        (uq.Bounds(lower=0.25), lambda v: [v >= 0.25]),
        (uq.Within(CENTRE, 0.15), lambda v: [cp.norm(v - CENTRE) <= 0.15]),
    ],
)
def test_constraints_with_partial_measurements(constraint, reference):
    ensemble, y = decay_case()
    A = np.array([[1, 0, 0, 0, 0, 0], [0, 0.5, 0.5, 0, 0, 0]])
    for lam in (1e-1, 1e-3):
        fit = uq.fit_moments(ensemble, A @ y, A=A, lam=lam, constraint=constraint)
        weights, _ = primal(
            ensemble, lambda v, lam=lam: cp.sum_squares(A @ (v - y)) / (2 * lam), reference
        )
        assert distance(fit, weights) < 1e-5
        eta, xi, omega = fit.dual
        assert np.abs(omega).max() > 0.1
        density = np.maximum(eta + ensemble.u @ (A.T @ xi + omega), 0)
        assert distance(fit, density * ensemble.weights) < 1e-8
        np.testing.assert_allclose(fit.predicted, A @ (weights @ ensemble.u), atol=1e-6)


def test_an_unreachable_constraint_is_named():
    ensemble, y = decay_case()
    A = np.eye(6)[:2]
    with pytest.raises(uq.InfeasibleError, match="constrained output 5 off by -"):
        uq.fit_moments(ensemble, y[:2], A=A, lam=1e-2, constraint=uq.Bounds(10 * LOWER, 9 * UPPER))


def test_nesterov_takes_a_prox_too():
    options = {"sigma": 0.02, "lam": 1, "loss": uq.L1()}
    for seed in range(3):
        fit = uq.fit_moments(*decay_case(seed), solver=uq.nesterov(), **options)
        assert distance(fit, uq.fit_moments(*decay_case(seed), **options).weights) < 1e-6


def test_entropy():
    ensemble, y = decay_case()
    for lam in (1e-1, 1e-4):
        fit = uq.fit_moments(ensemble, y, lam=lam, regulariser="entropy")
        cost = lambda v, lam=lam: cp.sum_squares(v - y) / (2 * lam)  # noqa: E731
        weights, objective = primal(ensemble, cost, entropy=True)
        assert distance(fit, weights) < 1e-5
        assert fit.objective == pytest.approx(objective, rel=1e-6)


def test_entropy_gives_a_truncated_exponential_with_a_finite_log_density(key):
    ensemble = uq.push_forward(lambda x: x, uq.Box(0, 1), 2**16, key=key)
    fit = uq.fit_moments(ensemble, 1e-3, lam=0, regulariser="entropy")
    np.testing.assert_allclose(fit.log_prob([0.0, 1.0]), np.log(1e3) - np.array([0, 1e3]), 5e-3)


def test_covariance_of_inputs_gives_the_normal_law(key):
    ensemble = uq.push_forward(lambda x: x[0], uq.Box([-6, -6], 6), 2**14, key=key)
    cov = np.array([[1.0, 0.4], [0.4, 0.5]])
    target = uq.Covariance([0.5, -1], cov, of="inputs")
    fit = uq.fit_moments(ensemble, target, lam=0, regulariser="entropy")
    np.testing.assert_allclose(fit.cov(), cov, atol=1e-10)
    assert fit.pdf([0.5, -1]) == pytest.approx(1 / (2 * np.pi * np.linalg.det(cov) ** 0.5), 5e-3)
    assert fit.labels[3] == "cov[0, 1]"


@pytest.mark.slow
def test_moment_cost_and_its_gradient(key):
    # On [0, 1] the cost of a mean v > 2/3 is that of a ramp, 2 / (9 (1 - v)).
    ensemble = uq.push_forward(lambda x: x, uq.Box(0, 1), 4096, key=key)
    value, slope = jax.value_and_grad(lambda v: uq.moment_cost(ensemble, v))(0.8)
    assert (value, slope) == pytest.approx((2 / 1.8, 2 / 0.36), rel=1e-4)
    assert uq.moment_cost(ensemble, 0.6) == pytest.approx(0.5 + 6 * 0.1**2, rel=1e-4)
    assert uq.moment_cost(ensemble, 1.2) == np.inf


@pytest.mark.parametrize("loss", [uq.Quadratic(), *(loss for loss, _ in LOSSES[:4])])
def test_each_prox_minimises_its_objective(loss):
    for r, step in np.random.default_rng(0).uniform([-4, 0.1], [4, 3], (5, 2)):
        best = optimize.minimize_scalar(
            lambda v, r=r, step=step: float(step * loss(np.array([v]))[0] + (v - r) ** 2 / 2)
        )
        assert loss.prox(np.array([r]), np.array([step]))[0] == pytest.approx(best.x, abs=1e-6)
