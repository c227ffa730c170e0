"""What is compiled, and how much of it is kept."""

import gc
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from moment_cases import decay_case

import jaxuq as uq
from jaxuq import _compiled

MAPS = Path("/proc/self/maps")
on_linux = pytest.mark.skipif(not MAPS.exists(), reason="counts Linux's memory mappings")


def test_a_few_sizes_serve_every_number_of_rows():
    numbers = np.arange(1, 300_000, 7)
    sizes = np.array([_compiled.padded_size(int(n)) for n in numbers])
    assert (sizes >= numbers).all() and len(set(sizes)) < 60
    assert (sizes / numbers)[numbers > 8192].max() <= 1.125


def test_static_arguments_by_position_or_by_name():
    power = _compiled.jit(lambda x, times: jnp.prod(jnp.stack(times * [x])), static_argnums=1)
    assert (power(2.0, 3), power(2.0, times=2), jax.grad(power)(2.0, 3)) == (8, 4, 12)
    apply = _compiled.filter_jit(lambda function, x, name: (function(x), name))
    assert apply(jnp.negative, np.array(1.0), "a") == (-1, "a")


@on_linux
@pytest.mark.slow
def test_the_least_recently_used_programs_give_back_their_mappings(monkeypatch, compilations):
    monkeypatch.setattr(_compiled, "_store", type(_compiled._store)())
    monkeypatch.setattr(_compiled, "MAX_EQUATIONS", 300)
    double, counts = _compiled.jit(lambda x: 2 * x), []
    for n in range(2, 32):
        assert double(np.ones(n)).shape == (n,) and double(np.ones(1)).shape == (1,)
        if n in (10, 31):
            gc.collect()
            counts.append(MAPS.read_bytes().count(b"\n"))
    assert len(compilations) == 31
    assert counts[1] - counts[0] < 20


def test_fits_on_nearby_numbers_of_nodes_share_one_solver(compilations):
    ensemble, y = decay_case()
    x, u = np.asarray(ensemble.x), np.asarray(ensemble.u)
    uq.fit_moments(uq.Ensemble(x[:260], u[:260]), y, lam=1e-2)
    compilations.clear()
    for n in (270, 281, 293):
        fit = uq.fit_moments(uq.Ensemble(x[:n], u[:n]), y, lam=1e-2)
        assert f"of {n}" in str(fit) and fit.weights.sum() == pytest.approx(1)
    assert compilations and not any("fit_kernel" in name for name in compilations)


def test_new_data_of_the_same_shapes_compile_nothing(compilations):
    cases = [decay_case(seed, noise=0) for seed in range(5)]
    for index, (ensemble, y) in enumerate(cases):
        fit = uq.fit_moments(ensemble, y, lam=10.0**-index)
        assert "converged" in str(fit) and fit.mean().shape == (2,)
        if index == 0:
            compilations.clear()
    assert not compilations


MANY_FITS = """
import jax, jax.numpy as jnp, numpy as np, jaxuq as uq

for i in range(300):
    ts = np.arange(1.0, 3 + i // 100)
    mean, prior = np.exp(-0.3 * ts), uq.Box([0.05, 0.5], [1, 2])
    model = lambda x: x[1] * jnp.exp(-x[0] * ts) + i / 1e5
    ensemble = uq.push_forward(model, prior, 1000 + 37 * i, key=jax.random.key(0))
    assert "converged" in str(uq.fit_moments(ensemble, uq.Summary(mean, 0.2 * mean, 12)))
    pages = open("/proc/self/statm").read().split()[1]
    print(len(open("/proc/self/maps").readlines()), pages, flush=True)
"""


@on_linux
@pytest.mark.slow
def test_three_hundred_fits_of_different_sizes_and_models():
    run = subprocess.run([sys.executable, "-c", MANY_FITS], capture_output=True, check=True)
    usage = np.array([line.split() for line in run.stdout.splitlines()], int)
    assert len(usage) == 300 and usage[:, 0].max() < 30_000
    assert (usage[200:].max(0) < 1.2 * usage[100:200].max(0)).all()


def test_checks_summaries_and_printing_compile_nothing(compilations, key):
    # These sizes are no other test's, so that nothing has been compiled for them.
    x = np.random.default_rng(0).uniform(0.5, 2, (777, 2))
    u = x[:, :1] * np.exp(-x[:, 1:] * np.linspace(0, 2, 17))
    prior = uq.Product(uq.Box(0.5, 2), uq.LogBox(0.5, 2))
    data = uq.Summary(u[:50].mean(0), 0.7 * u[:50].std(0), 50, relative_noise=0.05)
    ensemble = uq.Ensemble(x, u, np.ones(777), prior=prior)
    assert not compilations
    assert "learnt reference" in str(uq.fit_moments(ensemble, data))
    assert set(compilations) <= {"jit(outcome_at)", "jit(neg)"}
