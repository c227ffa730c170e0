"""Fields with jumps, saturation and pulses: every good node is right, and so is its derivative."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from switching_cases import FAMILIES

import jaxuq as uq
from jaxuq.models.ode import _task

slow = pytest.mark.slow


def tolerances_off(u, exact):
    """Each row's largest error. A readout is judged down to a hundredth of its row's largest."""
    scale = np.maximum(np.abs(exact), 0.01 * np.abs(exact).max(1, keepdims=True))
    return (np.abs(np.asarray(u) - exact) / scale).max(1) / (1e-6 if u.dtype == float else 1e-5)


def check(name, seed, n, precisions=(True, False), **options):
    case = FAMILIES[name](rng := np.random.default_rng(seed))
    x = case.inputs(rng, n)
    exact = np.array([case.exact(row) for row in x])
    for x64 in precisions:
        jax.config.update("jax_enable_x64", x64)
        model = FAMILIES[name](np.random.default_rng(seed)).model
        ensemble = uq.push_forward(model, x, **options)
        errors = tolerances_off(ensemble.u, exact)
        print(f"{name}, {ensemble.u.dtype}: at most {errors.max():.1f} tolerances")
        assert ensemble.ok.all() and errors.max() < 100


@pytest.mark.parametrize("name", FAMILIES)
def test_generated_fields_in_both_precisions(name, float32):
    check(name, 0, 8 if name == "thermostat" else 100)


@slow
@pytest.mark.parametrize("name", FAMILIES)
def test_ten_thousand_nodes_of_each_family(name, float32):
    for seed in range(1, 5):
        check(name, seed, 100 if name == "thermostat" else 2500)


@slow
@pytest.mark.parametrize("name", FAMILIES)
def test_generated_fields_on_diffrax(name, float32):
    check(name, 5, 30, backend="diffrax")


def test_diffrax_locates_events_too():
    check("firing", 5, 8, precisions=[True], backend="diffrax")


def test_the_state_and_the_time_agree_on_whether_a_step_was_taken(float32):
    """Some of these rows have an error within rounding of the tolerance."""
    x = np.linspace(-2, 0.5, 50_000, dtype=np.float32)
    model = uq.ODEModel(lambda t, y, x: x * y**2, 1, [0.5, 1])
    ensemble = uq.push_forward(model, x, backend="diffrax")
    np.testing.assert_allclose(ensemble.u, 1 / (1 - np.outer(x, [0.5, 1])), rtol=1e-4)


def differences(function, x):
    steps = 1e-6 * np.diag(x)
    return np.array([(function(x + h) - function(x - h)) / (2 * h.sum()) for h in steps]).T


QUICK = {("window", "fused"), ("firing", "fused")}


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        pytest.param(name, backend, marks=() if (name, backend) in QUICK else slow)
        for backend in ("fused", "diffrax")
        for name in FAMILIES
    ],
)
def test_derivatives_agree_with_differences_of_the_exact_solution(name, backend):
    case = FAMILIES[name](rng := np.random.default_rng(7))
    x = case.inputs(rng, 24)

    def readouts(scales):
        return uq.push_forward(case.model, x * scales, backend=backend).u

    found = jax.jit(jax.jacfwd(readouts))(jnp.ones(x.shape[1]))
    exact = np.array([differences(case.exact, row) * row for row in x])
    scale = np.abs(exact).max((1, 2)) + np.abs([case.exact(row) for row in x]).max(1)
    errors = np.abs(found - exact).max((1, 2)) / scale / 1e-6
    print(f"{name} on {backend}: at most {errors.max():.1f} tolerances")
    assert errors.max() < 100


@slow
@pytest.mark.parametrize("backend", ["fused", "diffrax"])
def test_a_reverse_sweep_moves_the_times_of_events(backend):
    """With this many inputs, `grad` does not go by way of the whole Jacobian."""
    case, x = FAMILIES["firing"](np.random.default_rng(0)), np.array([2.0, 0.3, 0.9])

    def total(z):
        return uq.push_forward(case.model, z[None], backend=backend).u.sum()

    gradient = jax.jit(jax.grad(total))(np.append(x, np.ones(30)))
    np.testing.assert_allclose(gradient[:3], differences(case.exact, x).sum(0), rtol=1e-4)


def solve(field, y0, ts, x=(1.0,), **options):
    return np.asarray(uq.ODEModel(field, y0, ts, **options)(jnp.array(x)))


def test_a_smooth_field_has_nothing_to_hold():
    def field(t, y, x):
        return jnp.where(x[0] > 0, jnp.sin(t), 0) - jax.nn.softplus(x[0]) * y

    system = _task(uq.ODEModel(field, [1.0], [1.0]), jax.ShapeDtypeStruct((1,), float)).system
    assert not system.is_reviewed and not system.watches_floor


@pytest.mark.parametrize(
    ("forcing", "area"),
    [
        (lambda t: jax.lax.cond(jnp.abs(t - 14) < 0.01, lambda: 1.0, lambda: 0.0), 0.02),
        (lambda t: jax.nn.relu(1 - 100 * jnp.abs(t - 14)), 0.01),
        (lambda t: jnp.eye(2400)[1400][(100 * t).astype(int) % 2400], 0.01),
        (lambda t: jax.lax.fori_loop(1, 4, lambda i, a: a + ((t - 5 * i) ** 2 < 1e-4), 0.0), 0.06),
        (lambda t: jnp.tanh(1e3 * (t - 14)) - jnp.tanh(1e3 * (t - 14.05)), 0.1),
        (lambda t: jnp.exp(-((jnp.log(t / 14) / 1e-4) ** 2)), 14e-4 * np.sqrt(np.pi)),
        (lambda t: jnp.sin(np.pi * t / 24) ** 20_000, 24 * np.sqrt(2 / np.pi / 20_000.5)),
        (lambda t: jnp.argmin(jnp.abs(t - jnp.array([13.9, 14, 14.1]))) == 1, 0.1),
        (lambda t: t * jnp.exp(-1e3 * t), 1e-6),
        (lambda t: (t - 7) * (t - 7.2) * (t - 17) > 0, 7.2),
    ],
)
def test_a_short_input_is_found_however_it_is_written(forcing, area):
    np.testing.assert_allclose(solve(lambda t, y, x: forcing(t), [area], 24), 2 * area, rtol=2e-5)


@pytest.mark.parametrize(
    "is_on",
    [
        lambda since: jnp.maximum(since, 0) > 0,
        pytest.param(lambda since: jnp.maximum(-since, 0) == 0, marks=slow),
        pytest.param(lambda since: jnp.copysign(0.5, since) + 0.5, marks=slow),
    ],
)
def test_a_lag_has_its_derivative_however_the_jump_is_written(is_on):
    model = uq.ODEModel(lambda t, y, x: 1.0 * is_on(t - x[0]), [0.0], [5.0])
    np.testing.assert_allclose(jax.jacfwd(model)(jnp.array([1.3])), -1, rtol=1e-5)


def test_a_lagged_transit_input_fills_an_empty_state_in_traced_float32(float32):
    def field(t, y, x):
        return t * jax.scipy.stats.gamma.pdf(t, x[1], loc=x[0], scale=0.5)

    model = uq.ODEModel(field, [0.0], [100.0])
    mean, slopes = jax.value_and_grad(
        lambda x: uq.push_forward(model, x[None], backend="fused").u.sum()
    )(jnp.array([31.3, 3.0]))
    np.testing.assert_allclose([mean, *slopes], [32.8, 1, 0.5], rtol=5e-4)


@slow
def test_weibull_absorption_after_a_lag(float32):
    def field(t, y, x):
        return -jnp.where(t > x[2], x[1] / x[0] * ((t - x[2]) / x[0]) ** (x[1] - 1), 0) * y

    def exact(x):
        return np.exp(-(((ts - x[2]) / x[0]) ** x[1])).sum()

    ts, x = np.array([1.0, 4, 13, 36]), np.array([8.0, 1.5, 0.4])
    found = jax.grad(lambda x: uq.ODEModel(field, [1.0], ts)(x).sum())(jnp.array(x))
    np.testing.assert_allclose(found, differences(exact, x), rtol=2e-4)


def test_a_pulse_is_found_where_a_state_keeps_the_time():
    found = solve(lambda t, y, x: jnp.array([1, jnp.exp(-(((y[0] - 14) / 0.05) ** 2))]), [0, 1], 24)
    np.testing.assert_allclose(found[1], 1 + 0.05 * np.sqrt(np.pi), rtol=2e-5)


def test_the_narrowest_pulse_that_is_found_with_no_help_from_its_formula():
    """The manual promises a Gaussian whose standard deviation is 1/1,000 of the duration."""

    @jax.custom_jvp
    def bell(a):
        return jnp.exp(-(a**2) / 2)

    bell.defjvps(lambda change, value, a: -a * value * change)
    model = uq.ODEModel(lambda t, y, x: 1e3 * bell(1e3 * (t - x[0])), [1.0], [1.0])
    ensemble = uq.push_forward(model, np.linspace(0.1, 0.9, 1000))
    np.testing.assert_allclose(ensemble.u, 1 + np.sqrt(2 * np.pi), rtol=1e-4)


@pytest.mark.parametrize(
    "hill", [lambda y, n: y**n / (0.6 + y**n), lambda y, n: 1 / (1 + 0.6 * (1 / y) ** n)]
)
@pytest.mark.parametrize("backend", ["fused", pytest.param("diffrax", marks=slow)])
def test_a_hill_term_has_a_derivative_from_zero(hill, backend):
    model = uq.ODEModel(lambda t, y, x: jnp.array([x[1], hill(y[0], x[0])]), [0.0, 0.0], [1.0])
    t = (np.arange(10**5) + 0.5) / 10**5
    exact = differences(lambda x: hill(x[1] * t, x[0]).mean(), x := np.array([0.7, 1.0]))
    found = jax.grad(lambda x: uq.push_forward(model, x[None], backend=backend).u[0, 1])(x)
    np.testing.assert_allclose(found, exact, rtol=1e-4)


@pytest.mark.parametrize("level", [lambda y: y, lambda y: jnp.maximum(y, 0)])
def test_a_tank_runs_dry_although_its_field_is_undefined_below_zero(level):
    found = solve(lambda t, y, x: -jnp.sqrt(level(y)), [1.0], [1, 5])
    np.testing.assert_allclose(found, [0.25, 0], atol=1e-6)


@pytest.mark.parametrize("solver", [None, pytest.param(uq.Rodas5P(), marks=slow)])
def test_two_bodies_stick_and_slip_on_their_own(solver):
    """A force c·t moves a body once it passes the friction, 1, at the speed c (t − 1/c)² / 2."""
    found = solve(
        lambda t, v, x: x * t - jnp.sign(v), [0.0, 0.0], [0.9, 1.5, 4], (1, 0.5), solver=solver
    )
    np.testing.assert_allclose(found, [0, 0, 0.125, 0, 4.5, 1], atol=1e-6)


@slow
def test_sliding_along_too_many_thresholds_is_flagged():
    with pytest.raises(RuntimeError, match="more than four thresholds"):
        solve(lambda t, y, x: -jnp.sign(y), np.arange(1.0, 6), [9.0])


def test_a_fast_decay_is_right_on_a_log_scale():
    found = solve(lambda t, y, x: -y, [1.0], [10, 100, 300], observe=lambda ys, x: jnp.log(ys))
    np.testing.assert_allclose(found, [-10, -100, -300], rtol=1e-6)


def test_regrowth_from_below_the_smallest_float_is_flagged():
    with pytest.raises(RuntimeError, match="solve for its logarithm"):
        solve(lambda t, y, x: jnp.where(t < 1, -900, 900) * y, [1.0], [2.0])


@pytest.mark.parametrize("precision", ["float64", pytest.param("float32", marks=slow)])
def test_the_pilot_tightens_a_tolerance_that_adds_up_to_too_much(precision, request):
    if precision == "float32":
        request.getfixturevalue("float32")
    model = uq.ODEModel(lambda t, y, x: x * jnp.array([y[1], -y[0]]), [0.0, 1.0], [4000.0])
    x = np.linspace(1, 2, 9)
    ensemble = uq.push_forward(model, x)
    exact = np.stack([np.sin(4000 * x), np.cos(4000 * x)], 1)
    assert np.abs(ensemble.u - exact).max() < (3e-5 if precision == "float64" else 3e-4)
    assert ensemble.model.rtol < 1e-6 and model.rtol is None
