"""Optax optimisers, and the solver that a fit remembers."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from moment_cases import decay_case, distance

import jaxuq as uq

CASE = decay_case()


@pytest.mark.parametrize("solver", [uq.nesterov(), uq.sgd(), optax.adam(0.01), optax.lbfgs()])
def test_every_optimiser_reaches_the_same_density(solver):
    for lam in (1e-1, 1e-4):
        fit = uq.fit_moments(*CASE, lam=lam, solver=solver)
        assert distance(fit, uq.fit_moments(*CASE, lam=lam).weights) < 1e-7


@pytest.mark.slow
def test_a_schedule_runs_on_through_refreshes_and_rounds_and_serves_refits(key):
    counts = []

    def schedule(count):
        jax.debug.callback(lambda count: counts.append(int(count)), count)
        # A schedule that restarted would never leave its first phase.
        return jnp.where(count < 60, 1e-9, 1.0)

    solver = optax.sgd(schedule)
    fit = uq.fit_moments(*CASE, sigma=1.0, lam=1e-7, solver=solver)
    jax.effects_barrier()
    assert sorted(counts) == list(range(fit.steps)) and fit.steps > 60
    assert fit.solver is solver
    fit = uq.fit_moments(*CASE, sigma=0.02, lam=1.0, solver=solver)
    counts.clear()
    uq.bootstrap(fit, key=key, n=2)
    jax.effects_barrier()
    assert counts.count(0) == 6


@pytest.mark.slow
def test_refine_and_monte_carlo_error_use_the_fits_solver(key):
    calls = []

    def rate(count):
        jax.debug.callback(calls.append, count)
        return 1.0

    fit = uq.fit_moments(*CASE, lam=1e-2, solver=optax.sgd(rate))
    for use in (uq.monte_carlo_error, lambda fit: uq.refine(fit, key=key).mean()):
        jax.effects_barrier()
        calls.clear()
        assert np.isfinite(use(fit)).all()
        jax.effects_barrier()
        assert calls


def test_a_built_in_solver_is_saved_by_name(tmp_path):
    for solver in (uq.newton(), uq.nesterov(), uq.sgd()):
        fit = uq.fit_moments(*CASE, lam=0.1, solver=solver)
        uq.save(tmp_path / "fit.npz", fit)
        assert uq.load(tmp_path / "fit.npz").solver is solver
        assert pickle.loads(pickle.dumps(fit.settings)).solver is solver
    assert pickle.loads(pickle.dumps(uq.sgd(0.5))) is uq.sgd(0.5)


def test_a_status_prints_as_its_name():
    fit = uq.fit_moments(*CASE, lam=0.1)
    assert (str(fit.status), f"{fit.status}", int(fit.status)) == ("CONVERGED", "CONVERGED", 0)
    assert fit.status == uq.Status.CONVERGED
    assert jax.jit(lambda fit: fit.status == uq.Status.CONVERGED)(fit)
    assert jax.jit(lambda: fit.status)() == uq.Status.CONVERGED
