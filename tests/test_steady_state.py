"""Steady states as initial states, and dosing regimens as NONMEM writes them."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq

import jaxuq as uq

CASES = Path(__file__).parents[2] / "shared" / "data" / "outside" / "nonmem_dosing_cases.csv"


def turnover(t, y, x):
    return x[0] - x[1] * y


def decay(t, y, x):
    return -x[0] * y


def derivative(function, x):
    steps = 1e-5 * np.diag(x)
    return np.array([(function(x + h) - function(x - h)) / (2 * h.sum()) for h in steps]).T


def test_a_model_starts_at_rest_under_another_condition():
    ts, x = np.array([0.0, 1.0]), np.array([[2.0, 0.5], [3.0, 1e-7], [1.0, 1e4]])
    before = uq.SteadyState([1.0], field=turnover)
    model = uq.ODEModel(lambda t, y, x: -y, before, ts)
    ensemble = uq.push_forward(model, x)
    np.testing.assert_allclose(ensemble.u, x[:, :1] / x[:, 1:] * np.exp(-ts), rtol=1e-5)
    assert ensemble.backend == "fused"
    np.testing.assert_allclose(model.initial_state(jnp.array(x[0])), [4], rtol=1e-6)


@pytest.mark.parametrize("mode", [jax.jacfwd, pytest.param(jax.jacrev, marks=pytest.mark.slow)])
def test_derivatives_hold_with_a_conserved_total_and_a_guess_that_is_already_at_rest(mode):
    def exchange(t, y, x):
        return (x[0] * y[0] - x[1] * y[1]) * jnp.array([-1, 1])

    model = uq.ODEModel(exchange, uq.SteadyState(lambda x: x[2] * jnp.array([0.5, 0.5])), [0.1])
    x = np.array([0.2, 0.2, 3.0])
    exact = derivative(lambda x: x[2] * x[1::-1] / x[:2].sum(), x)
    np.testing.assert_allclose(jax.jit(mode(model))(x), exact, rtol=1e-5)


def test_the_state_is_the_one_that_the_dynamics_reach_and_a_node_with_none_is_flagged():
    def bistable(t, y, x):
        return x[1] * y * (1 - y) * (y - 0.3) + x[2]

    model = uq.ODEModel(bistable, uq.SteadyState(lambda x: x[:1]), [0.0])
    x = np.array([[0.301, 1, 0], [0.299, 1, 0], [1, 0, 1]])
    ensemble = uq.push_forward(model, x, max_dropped=0.5)
    np.testing.assert_allclose(ensemble.u[:, 0], [1, 0, np.nan], atol=1e-8)
    with pytest.raises(ValueError, match="no steady state"):
        uq.push_forward(model, x)


def test_a_process_too_slow_to_show_within_the_readings_comes_to_rest_too():
    def field(t, y, x):
        return x * jnp.array([y[1] - y[0], 2 - y[1]])

    model = uq.ODEModel(field, uq.SteadyState([0.0, 1.0]), [1.0])
    np.testing.assert_allclose(model([50.0, 1e-10]), 2, rtol=1e-5)


@pytest.mark.slow
def test_a_slow_response_to_dosing_is_right_or_flagged_in_traced_float32(float32):
    def field(t, y, x):
        return jnp.array([-2 * y[0], x[0] * (1 + x[1] * y[0] - y[1])])

    def exact(rate, effect):
        gain = rate * effect * (np.exp(-rate) - np.exp(-2)) / (2 - rate) / -np.expm1(-2)
        return 1 + gain / -np.expm1(-rate)

    start = uq.SteadyState([0.0, 1.0], period=1)
    model = uq.ODEModel(field, start, [1.0], events=uq.Bolus(0, 1.0))
    x = np.array([[1e-2, 0.3], [2e-3, 0.3], [5e-4, 0.03]])
    found = jax.jit(jax.vmap(model))(x)[:, 1]
    np.testing.assert_allclose(found[:2], exact(*x[:2].T), rtol=5e-4)
    assert not abs(found[2] - exact(*x[2])) > 2e-3
    slope = jax.jit(jax.jacfwd(model))(x[1])[1, 1]
    np.testing.assert_allclose(slope, (exact(*x[1]) - 1) / 0.3, rtol=1e-3)


def test_a_reaction_network_starts_at_its_equilibrium():
    model = uq.ReactionNetwork.from_equations(["A <=> B"], [1, 3]).model(
        uq.SteadyState({"A": 1}), 1
    )
    np.testing.assert_allclose(model([1.0, 3.0]), [0.75, 0.25], rtol=1e-6)


@pytest.mark.slow
def test_the_path_decides_the_end_of_an_epidemic():
    def field(t, y, x):
        return y[1] * jnp.array([-x[0] * y[0], x[0] * y[0] - 1])

    def exact(x):
        return np.array([brentq(lambda s: np.log(s / 0.99) + x[0] * (1 - s), 1e-9, 1 / x[0])])

    model = uq.ODEModel(field, uq.SteadyState([0.99, 0.01]), [1.0], observe=lambda ys, x: ys[:, 0])
    x = np.array([2.0])
    np.testing.assert_allclose(model(x), exact(x), rtol=1e-5)
    np.testing.assert_allclose(jax.jacfwd(model)(x), derivative(exact, x), rtol=1e-4)


@pytest.mark.slow
def test_an_oscillator_has_no_state_of_rest():
    model = uq.ODEModel(lambda t, y, x: jnp.array([y[1], -y[0]]), uq.SteadyState([1.0, 0]), [1.0])
    assert model.solve([1.0])[1] == uq.SolveStatus.UNSTEADY


def lagged_level(x, ts=(0.0, 5.0, 20.0)):
    return np.exp(-x[0] * ((np.array(ts) - x[1]) % 12)) / -np.expm1(-12 * x[0])


def lagged_model():
    doses = uq.Bolus(lambda x: x[1], 1.0, every=12)
    return uq.ODEModel(decay, uq.SteadyState([0.0], period=12), [0.0, 5.0, 20.0], events=doses)


@pytest.mark.parametrize("precision", ["float64", pytest.param("float32", marks=pytest.mark.slow)])
def test_a_periodic_state_holds_for_any_half_life_and_any_lag(precision, request):
    if precision == "float32":
        request.getfixturevalue("float32")
    x = np.array([[0.1, 1.0], [1e-4, 7.0], [0.05, 27.0], [0.0, 1.0]])
    ensemble = uq.push_forward(lagged_model(), x, max_dropped=0.5)
    np.testing.assert_allclose(ensemble.u[:3], list(map(lagged_level, x[:3])), rtol=2e-5)
    assert not ensemble.ok[3]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["fused", "diffrax"])
def test_a_periodic_state_has_derivatives_on_both_engines(backend):
    def total(x):
        return uq.push_forward(lagged_model(), x[None], backend=backend).u.sum()

    x = np.array([0.02, 3.0])
    exact = derivative(lambda x: lagged_level(x).sum(), x)
    np.testing.assert_allclose(jax.jit(jax.grad(total))(x), exact, rtol=1e-4)


def test_an_infusion_from_an_earlier_period_goes_on_after_t0():
    ts, doses = np.array([0.0, 3.0, 9.0]), uq.Infusion(0, 17, 1.0, every=12)
    model = uq.ODEModel(decay, uq.SteadyState([0.0], period=12), ts, events=doses)
    starts = -12.0 * np.arange(100)[:, None]
    exact = 10 * (np.exp(-0.1 * np.maximum(ts - starts - 17, 0)) - np.exp(-0.1 * (ts - starts)))
    np.testing.assert_allclose(model([0.1]), exact.sum(0), rtol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: uq.SteadyState([1.0], period=0), "`period`"),
        (lambda: uq.SteadyState([1.0], field=3), "`field`"),
        (lambda: uq.SteadyState([np.nan]), "`guess`"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


RATES = np.array([[-1.5, 0], [1.5, -1.1 / 20]])


def body(t, y, x):
    return RATES @ y


def regimen(dose, ts):
    """The amounts at `ts` from one dose record and its repeats."""
    state, y0, events = dose.cmt - 1, [0.0, 0.0], []
    rate = {-1: dose.rat2, -2: None}.get(dose.rate, dose.rate)
    repeats = {"every": dose.ii, "count": dose.addl + 1} if dose.ii else {}

    def start(x):
        return dose.time + x[0]

    def amount(x):
        return dose.amt * x[1]

    def length(x):
        return dose.dur2 if rate is None else amount(x) / rate

    if not dose.amt:
        y0 = uq.SteadyState(y0, field=lambda t, y, x: RATES @ y + rate * np.eye(2)[state])
    elif rate == 0:
        events.append(uq.Bolus(start, amount, state, **repeats))
    else:
        stop, flow = lambda x: start(x) + length(x), lambda x: amount(x) / length(x)
        events.append(uq.Infusion(start, stop, flow, state, **repeats))
    if dose.amt and dose.ss:
        y0 = uq.SteadyState(y0, period=dose.ii)
    x = [dose.lagt, dose.bioav] if state else [0, 1]
    return uq.ODEModel(body, y0, ts, t0=dose.time, events=events)(x).reshape(-1, 2)


@pytest.mark.slow
@pytest.mark.skipif(not CASES.exists(), reason="needs NONMEM's predictions from nlmixr2data")
def test_all_of_nonmems_dosing_cases():
    table, errors = pd.read_csv(CASES), {}
    for case, records in table.groupby("id"):
        readings = records[records.evid == 0]
        resets = records.index[(records.evid >= 3) | (records.ss == 1)]
        amounts = np.zeros((len(readings), 2))
        # The model is linear, so its records add up. A reset ends all the earlier ones.
        for dose in records[records.evid.isin([1, 4])].itertuples():
            until = min(resets[resets > dose.Index], default=np.inf)
            later = (readings.index > dose.Index) & (readings.index < until)
            amounts[later] += regimen(dose, readings.time[later].to_numpy())
        errors[case] = np.abs(50 * amounts[:, 1] - readings.cp).max() / readings.cp.max()
    print({case: f"{error:.1e}" for case, error in errors.items()})
    assert len(errors) == 42 and max(errors.values()) < 2e-4
