"""The fit under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from moment_cases import decay_case, distance

import jaxuq as uq

ENSEMBLE, Y = decay_case()
REPEATED = np.array([0, 1, 2, 3, 4, 4])


def assert_gradient_matches_differences(function, arguments, step=1e-6):
    function = jax.jit(jax.value_and_grad(function))
    random, gradients = np.random.default_rng(0), function(arguments)[1]
    for name, value in arguments.items():
        direction = random.normal(size=np.shape(value)) * value
        above, below = (
            function(arguments | {name: value + s * direction})[0] for s in (step, -step)
        )
        expected = float(above - below) / (2 * step)
        assert np.sum(gradients[name] * direction) == pytest.approx(expected, 2e-5, 1e-8), name


def statistic(arguments, **options):
    ensemble = uq.Ensemble(ENSEMBLE.x, arguments["u"], arguments["weights"])
    options |= {name: arguments[name] for name in ("sigma", "lam") if name in arguments}
    fit = uq.fit_moments(ensemble, arguments["y"], **options)
    return fit.mean()[1] + fit.cov()[0, 1] + jnp.log(fit.ess) + fit.predicted[0]


ARGUMENTS = {"u": ENSEMBLE.u[:, REPEATED], "weights": ENSEMBLE.weights, "y": Y}
SIGMA = {"sigma": np.linspace(0.02, 0.04, 6)}


@pytest.mark.parametrize(
    "options",
    [{}, {"regulariser": "entropy"}, {"loss": uq.Huber(0.5), "constraint": uq.Bounds(upper=0.85)}],
    ids=["quadratic", "entropy", "prox"],
)
def test_gradients_match_finite_differences(options):
    arguments = ARGUMENTS | SIGMA | {"lam": np.array(0.7)}
    assert_gradient_matches_differences(lambda a: statistic(a, **options), arguments)


@pytest.mark.slow
def test_gradients_follow_the_chosen_lam():
    assert_gradient_matches_differences(statistic, ARGUMENTS | {"sigma": 2 * SIGMA["sigma"]}, 1e-5)


def test_gradients_of_an_exact_match():
    arguments = {"u": ENSEMBLE.u[:, ::3], "weights": ENSEMBLE.weights, "y": Y[::3]}
    assert_gradient_matches_differences(lambda a: statistic(a, lam=0), arguments)


def test_second_derivatives_in_mixed_modes():
    def spread(y):
        return uq.fit_moments(ENSEMBLE, y, lam=1e-2, regulariser="entropy").std()[0]

    both = jax.jit(lambda y: jax.jvp(jax.grad(spread), (y,), (Y,)))
    expected = (both(Y * (1 + 1e-6))[0] - both(Y * (1 - 1e-6))[0]) / 2e-6
    np.testing.assert_allclose(both(Y)[1], expected, rtol=1e-5)


@pytest.mark.slow
def test_gradients_are_finite_with_failed_nodes_and_at_the_prior_mean():
    broken = jnp.zeros_like(ENSEMBLE.u).at[:5].set(jnp.nan)
    x = ENSEMBLE.x.at[0].set(jnp.nan)

    @jax.jit
    @jax.grad
    def gradient(arguments):
        ensemble = uq.Ensemble(x, arguments["u"] + broken)
        fit = uq.fit_moments(ensemble, arguments["y"], sigma=arguments["sigma"])
        return fit.std().sum() + fit.objective + fit.quantile(0.3)[0]

    for y in (Y, ENSEMBLE.u[5:].mean(0)):
        gradients = gradient({"u": ENSEMBLE.u, "y": y, "sigma": 0.02})
        assert all(np.isfinite(leaf).all() for leaf in gradients.values())
        assert not gradients["u"][:5].any()


@pytest.mark.slow
def test_under_vmap_each_problem_has_its_own_status():
    ys, lams = np.stack([Y, Y + 5, Y * np.nan, Y]), np.array([1e-2, 0, 1e-2, -1])
    fits = jax.vmap(lambda y, lam: uq.fit_moments(ENSEMBLE, y, lam=lam, throw=False))(ys, lams)
    assert [uq.Status(status).name for status in fits.status.tolist()] == [
        *("CONVERGED", "INFEASIBLE", "INVALID", "INVALID")
    ]
    assert distance(uq.fit_moments(ENSEMBLE, Y, lam=1e-2), fits.weights[0]) < 1e-12

    def total(scale):
        ensemble = uq.Ensemble(ENSEMBLE.x, scale * ENSEMBLE.u)
        fit = lambda y, lam: uq.fit_moments(ensemble, y, lam=lam, throw=False)  # noqa: E731
        return jax.vmap(lambda y, lam: jnp.where((f := fit(y, lam)).converged, f.ess, 0))(ys, lams)

    expected = (total(1 + 1e-6)[0] - total(1 - 1e-6)[0]) / 2e-6
    assert jax.grad(lambda scale: total(scale).sum())(1.0) == pytest.approx(float(expected), 1e-5)


def test_a_failure_under_jit_raises_its_status():
    fit = jax.jit(lambda ensemble, y: uq.fit_moments(ensemble, y, lam=0))
    ensemble, y = decay_case(noise=0)
    np.testing.assert_allclose(fit(ensemble, y).predicted, y, atol=1e-10)
    with pytest.raises(Exception, match="INFEASIBLE"):
        jax.block_until_ready(fit(ensemble, -y))


def test_a_batch_of_targets_shares_one_copy_of_the_nodes():
    batch = jax.jit(jax.vmap(lambda y: uq.fit_moments(ENSEMBLE, y, lam=1e-2, throw=False).ess))
    memory = batch.lower(np.tile(Y, (1000, 1))).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 1000 * ENSEMBLE.u.nbytes
