import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxuq as uq

TSIT5 = diffrax.Tsit5()


@pytest.fixture(autouse=True)
def on_diffrax(monkeypatch):
    """The fused kernel's derivatives have their own tests."""
    monkeypatch.setattr("jaxuq.engines.ode.job_for", lambda *_: None)


def decay(t, y, x):
    return -x[0] * y


def test_both_modes_and_their_nestings_match_a_closed_form():
    events = uq.Bolus(1, lambda x: x[1] ** 2)
    model = uq.ODEModel(decay, lambda x: x[1], 2, events=events, solver=TSIT5, rtol=1e-9)

    def derivatives(f):
        def scalar(x):
            return f(x).sum()

        both = jax.jacfwd(f), jax.jacrev(jax.jacfwd(scalar))
        return jax.jit(jax.vmap(lambda x: [d(x).squeeze() for d in both]))(
            jnp.array([[0.5, 2], [1, 3]])
        )

    exact = derivatives(lambda x: x[1] * jnp.exp(-2 * x[0]) + x[1] ** 2 * jnp.exp(-x[0]))
    for ours, theirs in zip(derivatives(model), exact, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)


@pytest.mark.slow
def test_derivatives_are_right_at_a_steady_state_stiff_or_not():
    """There the solution alone would allow steps of any length."""

    def field(t, y, x):
        return jnp.array([y[1], x[0] - y[0], x[1] * (y[0] - y[2])])

    slopes = jax.vmap(jax.jacfwd(uq.ODEModel(field, [1, 0, 1], 30)))(jnp.array([[1, 0], [1, 1e8]]))
    rise = 1 - np.cos(30)
    np.testing.assert_allclose(
        slopes[..., 0], [[rise, np.sin(30), 0], [rise, np.sin(30), rise]], atol=2e-4
    )


@pytest.mark.slow
def test_a_closed_over_value_has_its_gradient_despite_stiff_and_failed_rows():
    def mean(forcing):
        def field(t, y, x):
            return x[0] * (forcing - y) + x[1] * y**2

        x = [[1, 0], [1e7, 0], [np.nan, 0], [0, 9]]
        ensemble = uq.push_forward(uq.ODEModel(field, 1, 1), x, max_dropped=0.5)
        return ensemble.mean()[0]

    assert jax.grad(mean)(2.0) == pytest.approx((2 - np.exp(-1)) / 2, rel=1e-5)


def test_a_plain_function_has_finite_gradients_where_rows_fail():
    def total(scale, x):
        return uq.push_forward(lambda x: jnp.sqrt(scale * x), x, max_dropped=0.9).filled.sum()

    x = np.linspace(-1, 1, 600)
    by_scale, by_x = jax.jit(jax.grad(total, (0, 1)))(1.0, x)
    assert by_scale == pytest.approx(np.sqrt(x[x > 0]).sum() / 2)
    np.testing.assert_allclose(by_x, np.where(x > 0, 0.5 / np.sqrt(np.abs(x)), 0))


@pytest.mark.slow
def test_prior_parameters_under_vmap_of_grad(key):
    model, upper = uq.ODEModel(decay, 1, 1, solver=TSIT5), np.linspace(0.5, 3, 4)
    slope = jax.grad(lambda b: uq.push_forward(model, uq.Box(0, b), 512, key=key).mean()[0])
    exact = (np.exp(-upper) * (1 + upper) - 1) / upper**2
    np.testing.assert_allclose(jax.jit(jax.vmap(slope))(upper), exact, atol=1e-4)


@pytest.mark.parametrize(
    "solver", [TSIT5, pytest.param(diffrax.Kvaerno3(), marks=pytest.mark.slow)], ids=repr
)
@pytest.mark.slow
def test_the_times_of_readings_and_doses_have_derivatives(solver):
    def level(times):
        return uq.ODEModel(decay, 1, times[0], events=uq.Bolus(times[1], 2), solver=solver)(0.5)

    dosed = 2 * np.exp(-0.5 * 2)
    exact = [-0.5 * (np.exp(-0.5 * 3) + dosed), 0.5 * dosed]
    np.testing.assert_allclose(jax.jacfwd(level)(jnp.array([3.0, 1]))[0], exact, rtol=1e-4)


class NeuralField(eqx.Module):
    network: eqx.nn.MLP

    def __call__(self, t, y, x):
        # A long trial step makes y negative and this NaN, so some steps are rejected with NaN.
        return self.network(y) / 10 - x * jnp.sqrt(y) ** 2 + x / 1000


@pytest.mark.parametrize("reverse", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_neural_field_has_the_gradient_of_finite_differences(reverse, key):
    field = NeuralField(eqx.nn.MLP(1, 1, 12, 1, jnp.tanh, jnp.exp, key=key))
    weights, rest = eqx.partition(field, eqx.is_array)
    flat, unravel = jax.flatten_util.ravel_pytree(weights)
    direction = np.random.default_rng(0).normal(size=flat.size)

    def total(flat):
        model = uq.ODEModel(eqx.combine(unravel(flat), rest), 1, [1, 3], solver=TSIT5, rtol=1e-8)
        return uq.push_forward(model, [0.5, 80, np.nan], max_dropped=0.5).filled.sum()

    central = float(total(flat + 1e-4 * direction) - total(flat - 1e-4 * direction)) / 2e-4
    if reverse:
        slope = jax.jit(jax.grad(total))(flat) @ direction
    else:
        slope = jax.jit(lambda flat: jax.jvp(total, (flat,), (direction,))[1])(flat)
    assert slope == pytest.approx(central, rel=1e-5)


@pytest.mark.slow
def test_many_rates_of_a_stiff_network_in_reverse_mode():
    from jaxuq.problems import propane

    model, rates = propane.model(rtol=1e-8), propane.network().rates
    direction = np.random.default_rng(0).normal(size=rates.size)

    def methane(logs):
        return model(rates * jnp.exp(logs))[-4]

    central = float(methane(1e-4 * direction) - methane(-1e-4 * direction)) / 2e-4
    assert jax.grad(methane)(0 * rates) @ direction == pytest.approx(central, rel=1e-5)
