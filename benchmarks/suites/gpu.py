"""On a GPU.

The CUDA build of the fused kernel, beside `push_forward`'s Diffrax path and plain vmapped Diffrax
at equal error, on the models and by the method of the `ensembles` suite. It is also the check of
that build: it fails unless the results are on the device, every failure flag equals the Diffrax
path's, and every row is within 100 times the measured error of that path's. The comparisons of
the `traced`, `gradients` and `training` suites follow, and then the whole flow problem, a large fit
and a Hellinger distance, each with its target.
"""

import dataclasses
import importlib.util
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxuq as uq
from benchmarks import ode_models
from benchmarks.harness import Row, empty_kernel_cache, measure, skipped
from benchmarks.ode_peers import (
    Reference,
    against_target,
    at_equal_error,
    gain,
    pushed_forward,
    vmapped_diffrax,
)
from benchmarks.suites import gradients, traced, training
from benchmarks.suites.distances import in_a_cube
from jaxuq.problems import flow

NON_STIFF = (ode_models.flow, ode_models.pendulum, ode_models.lorenz96, ode_models.epidemic)


def run() -> Iterator[Row]:
    if jax.default_backend() != "gpu":
        yield skipped("all", "jaxuq", "JAX has no GPU")
    elif missing := [name for name in ("cupy", "numba") if not importlib.util.find_spec(name)]:
        yield skipped("all", "jaxuq", f"{' and '.join(missing)} must be installed")
    else:
        with empty_kernel_cache():
            yield from check_and_time(10**6, 10**4)
            yield from traced.compare(ode_models.NON_STIFF, 20, 10**6)
            yield from gradients.compare(ode_models.NON_STIFF, 15, 10**5)
            yield from training.run()
    if jax.default_backend() == "gpu":
        yield from fits_and_distances(10**6)


def fits_and_distances(n: int) -> Iterator[Row]:
    key, model, prior = jax.random.key(0), flow.model(), flow.domain()
    y = flow.observations("A", jax.random.key(1))

    def fit(ensemble: uq.Ensemble) -> uq.MomentFit:
        return uq.fit_moments(ensemble, y, lam=flow.LAM)

    def job() -> uq.MomentFit:
        return fit(uq.push_forward(model, prior, n, key=key, progress=False))

    def error(fit: uq.MomentFit) -> Any:
        return fit.duality_gap

    yield measure(f"the whole job, N = {n:,}", "jaxuq", job, error=error, note="target 0.2 s")
    large = uq.push_forward(model, prior, 10 * n, key=key, progress=False)
    case = f"the fit, N = {10 * n:,}"
    yield measure(case, "jaxuq", lambda: fit(large), error=error, note="target 25 ms")
    *ours, peer = in_a_cube(n)
    yield from (*ours, dataclasses.replace(peer, note="target 10×"))


def check_and_time(n: int, n_stiff: int) -> Iterator[Row]:
    gains = []
    for make in NON_STIFF:
        fused, general, peer = compare(make(), n)
        gains.append(gain(fused, peer))
        yield from (fused, general, peer)
    fused, general, peer = compare(ode_models.propane(), n_stiff)
    yield from (fused, general, peer)
    for what, found, target in (
        ("non-stiff, geometric mean", gains, 20),
        ("propane", [gain(fused, peer)], 500),
        ("propane on the Diffrax engine", [gain(general, peer)], 25),
    ):
        yield against_target("against vmapped Diffrax", what, found, target)


def compare(case: ode_models.Case, n: int) -> tuple[Row, Row, Row]:
    # The last row must fail on both paths.
    x = case.prior.nodes(jax.random.key(0), n).at[-1].set(jnp.nan)
    reference, title = Reference(case, x), case.title(n)
    fused, found = pushed_forward(title, "jaxuq", case, x, reference, n, backend="fused")
    who = 'jaxuq, `backend="diffrax"`'
    general, expected = pushed_forward(title, who, case, x, reference, n, backend="diffrax")
    _check(title, found, expected, 100 * (general.error or 0))
    peer = at_equal_error(
        title, *vmapped_diffrax(case), x[:-1], reference, fused.error or 0, rows=n - 1
    )
    return fused, general, peer


def _check(title: str, found: Any, expected: Any, allowed: float) -> None:
    if found.u.devices() != expected.u.devices():
        raise RuntimeError(f"{title}: the fused results are on {found.u.devices()}.")
    if differing := int((found.ok != expected.ok).sum()):
        raise RuntimeError(f"{title}: {differing:,} failure flags differ from the Diffrax path's.")
    gaps = jnp.abs(found.u - expected.u).max(1) / jnp.abs(expected.u).max(1)
    if not (gap := float(jnp.where(expected.ok, gaps, 0).max())) < allowed:
        raise RuntimeError(f"{title}: the readings differ from the Diffrax path's by {gap:.1e}.")
