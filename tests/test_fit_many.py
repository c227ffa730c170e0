"""Many averages: the low-rank preconditioner, and Newton's method behind it."""

import re

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from moment_cases import distance, primal

import jaxuq as uq

SIGMA = 0.02


def curves(m, n=256, seed=0):
    """Decays read at `m` times, and a population's means with noise."""
    rng, times = np.random.default_rng(seed), np.linspace(0, 4, m)
    x = rng.uniform([0.5, 0.1], [2, 2], (n, 2))
    u = x[:, :1] * np.exp(-x[:, 1:] * times)
    return uq.Ensemble(x, u), u[x[:, 1] < 1].mean(0) + SIGMA * rng.normal(size=m)


def test_twenty_thousand_averages_meet_the_conditions_of_optimality(tmp_path):
    ensemble, y = curves(20_000, n=64)
    fit = uq.fit_moments(ensemble, y, sigma=SIGMA, lam=100.0)
    u, density = np.asarray(ensemble.u), 64 * np.asarray(fit.weights)
    # Where ρ > 0 it is a constant less the loss's slope towards the node. Elsewhere that is ≤ 0.
    scores = -u @ (density @ u / 64 - y) / SIGMA**2 / 100
    scores += (density - scores)[density > 0].mean()
    np.testing.assert_allclose(density, np.maximum(scores, 0), atol=1e-6)
    assert 0 < np.count_nonzero(density) < 64 and fit.solver is uq.nesterov()
    eta, xi, _ = map(np.asarray, fit.dual)
    np.testing.assert_allclose(np.maximum(eta + u @ xi, 0), density, atol=1e-6)
    uq.save(tmp_path / "fit.npz", fit)
    assert uq.load(tmp_path / "fit.npz").settings == fit.settings


def test_what_holds_a_square_matrix_keeps_a_limit():
    ensemble, y = curves(4001, n=8)
    with pytest.raises(ValueError, match="limit of this `solver` is 4,000"):
        uq.fit_moments(ensemble, y, lam=1, solver=uq.newton())
    with pytest.raises(ValueError, match="limit of a learnt reference"):
        uq.fit_moments(ensemble, uq.Summary(y, 0.1, 10))
    with pytest.raises(ValueError, match="`rank`"):
        uq.nesterov(0)


@pytest.mark.slow
def test_no_square_matrix_is_formed_even_for_a_gradient():
    ensemble, y = curves(4999, n=64)
    slope = jax.jit(jax.grad(lambda y: uq.fit_moments(ensemble, y, sigma=SIGMA).mean()[0]))
    assert not re.search(r"(4999|500[01])x(4999|500[01])", slope.lower(y).as_text())


TERMS = {
    "quadratic": ({}, lambda r: cp.sum_squares(r) / 2),
    "entropy": ({"regulariser": "entropy"}, lambda r: cp.sum_squares(r) / 2),
    "huber": ({"loss": uq.Huber(0.5)}, lambda r: cp.sum(cp.huber(r, 0.5)) / 2),
    "l1": ({"loss": uq.L1()}, cp.norm1),
    "bounds": ({"constraint": uq.Bounds(upper=1.1)}, lambda r: cp.sum_squares(r) / 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TERMS)
def test_a_low_rank_gives_cvxpys_density_and_newtons_derivatives(name):
    (ensemble, y), (options, loss) = curves(40), TERMS[name]

    def fit(y, solver):
        return uq.fit_moments(ensemble, y, sigma=SIGMA, lam=10.0, solver=solver, **options)

    expected, _ = primal(
        ensemble,
        lambda means: loss((means - y) / SIGMA) / 10,
        lambda means: [means <= 1.1] * (name == "bounds"),
        entropy=name == "entropy",
    )
    assert distance(fit(y, uq.nesterov(6)), expected) < 1e-4
    slope = jax.grad(lambda y, solver: fit(y, solver).std()[1])
    wanted = slope(y, uq.newton())
    np.testing.assert_allclose(slope(y, uq.nesterov(6)), wanted, atol=1e-6 * np.abs(wanted).max())


@pytest.mark.slow
def test_the_default_is_newtons_answer_under_every_transformation(tmp_path):
    ensemble, y = curves(300)

    def spread(y, solver=None):
        return uq.fit_moments(ensemble, y, sigma=1.1 * SIGMA, solver=solver).std()[1]

    fit = uq.fit_moments(ensemble, y, sigma=1.1 * SIGMA)
    assert fit.solver is uq.nesterov() and fit.lam < np.inf
    uq.save(tmp_path / "fit.npz", fit)
    assert uq.load(tmp_path / "fit.npz").settings == fit.settings
    value, slope = jax.value_and_grad(spread)(y, uq.newton())
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(spread)))(jnp.stack([y, y]))
    np.testing.assert_allclose([fit.std()[1], *values], value, rtol=1e-6)
    np.testing.assert_allclose(slopes[1], slope, atol=1e-5 * np.abs(slope).max())
    np.testing.assert_allclose(jax.jvp(spread, (y,), (y,))[1], slope @ y, rtol=1e-4)


@pytest.mark.slow
def test_newton_takes_over_where_a_low_rank_is_not_enough():
    rng = np.random.default_rng(0)
    # Hundreds of directions matter, and their sizes span six decades.
    u = rng.normal(size=(1024, 300)) * np.logspace(0, -6, 300) @ rng.normal(size=(300, 300))
    ensemble, y = uq.Ensemble(u[:, :1], u), rng.dirichlet(np.ones(1024)) @ u

    def fit(lam, **options):
        return uq.fit_moments(ensemble, y, lam=lam, **options)

    assert not fit(1e-10, solver=uq.nesterov(), max_steps=150, throw=False).converged
    lams = jnp.array([1e-10, 0, 1])
    for lam, traced in zip(lams, jax.vmap(lambda lam: fit(lam).weights)(lams), strict=True):
        expected = fit(lam, solver=uq.newton())
        assert distance(fit(lam), expected.weights) < 1e-6 and distance(expected, traced) < 1e-6


@pytest.mark.slow
def test_float32_nodes_are_fitted_in_float64(float32):
    ensemble, y = curves(300)
    fit = uq.fit_moments(ensemble, y, sigma=SIGMA, lam=1.0)
    expected, _ = primal(ensemble, lambda means: cp.sum_squares((means - y) / SIGMA) / 2)
    assert fit.weights.dtype == np.float32 and distance(fit, expected) < 1e-3
    ratios = fit.terms.regulariser.density(fit.outcome.score(fit.terms, ensemble.x, ensemble.u))
    np.testing.assert_allclose(ratios / 256, fit.weights, atol=2e-3 * fit.weights.max())
