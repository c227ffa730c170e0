import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import jaxuq as uq
from jaxuq.problems import flow, oscillator


def decay(t, y, x):
    return -x[0] * y


def test_oscillator_matches_its_matrix_exponential():
    matrix = np.array([[0, 1], [-1, -0.25]])
    exact = [(expm(matrix * t) @ oscillator.TRUTH)[i % 2] for i, t in enumerate(oscillator.TIMES)]
    np.testing.assert_allclose(oscillator.model()([1, 0]), exact, atol=1e-6)
    assert len(oscillator.table()) == 72


@pytest.mark.parametrize("scenario", ["A", "C"])
def test_flow_observations_match_matrix_exponentials(scenario, key):
    def matrix(a, b):
        return np.array([[-1, 0, 0, 0], [1, -1 - a, 0, b], [0, 1, 0, 0], [0, a, 0, -b]])

    def readings(x):
        sound = np.minimum(flow.TIMES, 2 if scenario == "C" else 0)
        return [
            (expm(matrix(*x[4:]) * (t - s)) @ expm(matrix(0, 0) * s) @ x[:4])[::2]
            for t, s in zip(flow.TIMES, sound, strict=True)
        ]

    exact = np.mean([readings(x) for x in np.asarray(flow.population(scenario, key, 10))], 0)
    np.testing.assert_allclose(flow.observations(scenario, key, 10), exact.ravel(), atol=1e-6)


def test_flow_populations_have_the_papers_means(key):
    np.testing.assert_allclose(flow.population("A", key, 1e4).mean(0)[4:], [0.75, 0.15], atol=5e-3)
    np.testing.assert_allclose(flow.population("B", key, 1e4).mean(0)[4], 0.375, atol=0.015)
    assert all(flow.domain(name).names == flow.NAMES for name in flow.DOMAINS)


@pytest.mark.parametrize(
    ("solver", "tolerance"),
    [
        (diffrax.Dopri8(), 1e-6),
        (diffrax.Heun(), 1e-5),
        (diffrax.Euler(), 5e-3),
        (diffrax.KenCarp3(), 1e-5),
        # Restarted at each step it would be Euler's method, and err as much as that does.
        (diffrax.LeapfrogMidpoint(), 2e-5),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (diffrax.Kvaerno5(), 1e-5),
                (diffrax.KenCarp5(), 1e-5),
                (diffrax.Sil3(), 1e-4),
                (diffrax.ImplicitEuler(), 5e-3),
                (diffrax.ReversibleHeun(), 1e-4),
                (diffrax.SemiImplicitEuler(), 5e-3),
                (diffrax.HalfSolver(diffrax.Heun()), 1e-4),
            ]
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_diffrax_solver_follows_a_time_dependent_field(solver, tolerance):
    model = uq.ODEModel(lambda t, y, x: x * y * jnp.cos(t), 1, [2, 4], t0=1, solver=solver)
    exact = np.exp(0.7 * (np.sin([2, 4]) - np.sin(1)))
    np.testing.assert_allclose(model(0.7), exact, rtol=tolerance)


def test_a_symplectic_solver_keeps_an_oscillators_energy():
    def spring(t, y, x):
        return y[1], -x * y[0]

    y0 = np.ones(1), np.zeros(1)
    u = uq.ODEModel(spring, y0, 100, solver=diffrax.SemiImplicitEuler(), rtol=1e-3)(1)
    # Euler's method gains a factor of over 3 at these steps.
    assert (u**2).sum() == pytest.approx(1, abs=0.1)


@pytest.mark.slow
def test_leapfrog_survives_its_parasitic_mode():
    model = uq.ODEModel(decay, 1, 12, solver=diffrax.LeapfrogMidpoint())
    assert model(1)[0] == pytest.approx(np.exp(-12), rel=1e-3)


def test_a_state_may_be_any_pytree():
    def field(t, y, x):
        return {"gut": -x[0] * y["gut"], "body": x[0] * y["gut"] * jnp.array([0.25, 0.75])}

    y0, dose, left = {"gut": 0.0, "body": [0, 0]}, uq.Bolus(0, 4, "gut"), np.exp(-np.array([1, 2]))
    model = uq.ODEModel(field, y0, [1, 2], events=dose, atol={"gut": 1e-9, "body": [1e-9, 1e-9]})
    assert model.observables == ("body[0]", "body[1]", "gut")
    exact = np.column_stack([1 - left, 3 - 3 * left, 4 * left])
    np.testing.assert_allclose(model(1), exact.ravel(), rtol=1e-5)
    by_name = uq.ODEModel(field, lambda x: y0, [1, 2], events=dose, observables=["gut", "body[1]"])
    np.testing.assert_allclose(by_name(1), exact[:, [2, 1]].ravel(), rtol=1e-5)
    matrix = uq.ODEModel(
        lambda t, y, x: -x * y.T, np.eye(2), [1, 2], observe=lambda m, x: m[:, 1, 1]
    )
    np.testing.assert_allclose(matrix(1), left, rtol=1e-5)
    with pytest.raises(ValueError, match="`field` must have the structure of `y0`"):
        uq.ODEModel(lambda t, y, x: -y["gut"], y0, 1)(1)


@pytest.mark.parametrize("precision", ["float32", "key"], ids=["float32", "float64"])
def test_times_keep_their_digits_far_from_zero(precision, request):
    request.getfixturevalue(precision)
    t0 = 1.7e9
    model = uq.ODEModel(decay, 1, [t0 + 60], t0=t0, events=uq.Bolus(t0 + 20, 1))
    np.testing.assert_allclose(model(0.005), np.exp(-0.3) + np.exp(-0.2), rtol=2e-5)
    assert model.readouts().rows()[0].time == t0 + 60
    forced = uq.ODEModel(lambda t, y, x: x * (t - t0), 0, [t0 + 60], t0=t0)
    np.testing.assert_allclose(forced(1), 1800, rtol=2e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_reading_within_rounding_of_a_dose_is_at_that_dose(dtype):
    count = np.arange(1, 22)
    doses = uq.Bolus(count.astype(dtype) * dtype(1 / 3), 1.0)
    for ts in (count * 8 / 24, np.cumsum(np.full(21, 1 / 3))):
        for read, given in (("after", count), ("before", count - 1)):
            model = uq.ODEModel(lambda t, y, x: 0 * y, 0, ts, events=doses, read=read)
            np.testing.assert_array_equal(model(1), given)
    assert uq.ODEModel(decay, 2, 0.3, t0=0.1 * 3)(1) == 2
    assert uq.ODEModel(decay, 0, 1 - 1e-9, events=uq.Bolus(1, 1))(1) == 0


def test_times_may_be_unsorted_repeated_or_at_the_start():
    ts = pd.Series([3, 0, 1, 3])
    np.testing.assert_allclose(uq.ODEModel(decay, [2], ts)(0.5), 2 * np.exp(-0.5 * ts), rtol=1e-6)


def beside_a_constant(t, y, x):
    """A slow constant of size x[1], and an oscillation of size x[0] that grows from zero."""
    return jnp.array([0, x[0] * jnp.cos(20 * t)])


def test_default_tolerances_suit_states_of_any_scale():
    x = np.array([[1e-9, 0], [1e-9, 1], [1e-9, 300], [1e12, 1e-3], [1e-100, 1e-100]])
    model = uq.ODEModel(beside_a_constant, lambda x: [x[1], 0], [1, 10])
    u = uq.push_forward(model, x).u[:, 1::2]
    np.testing.assert_allclose(u / x[:, :1], np.tile(np.sin([20, 200]) / 20, (5, 1)), rtol=2e-5)


def test_a_decayed_state_keeps_its_relative_accuracy():
    np.testing.assert_allclose(
        uq.ODEModel(decay, 1e-9, [1, 2, 3, 15])(1)[-1], 1e-9 / np.e**15, 1e-4
    )


@pytest.mark.parametrize("solver", [diffrax.Tsit5(), uq.Rodas5P()], ids=["Tsit5", "Rodas5P"])
def test_an_undeclared_jump_from_rest_is_found(solver):
    def field(t, y, x):
        return [jnp.where(t > 0.77, x[0], 0) - y[0], y[0]]

    level = 1 - np.exp(-1.23)
    model = uq.ODEModel(field, [0, 0], 2, solver=solver)
    np.testing.assert_allclose(model(1e-9), [1e-9 * level, 1e-9 * (1.23 - level)], rtol=1e-4)


def test_boluses_and_infusions_match_superposition():
    ts, k, fraction = np.array([0, 1, 2, 2.5, 3, 4, 6]), 0.4, 0.8
    events = [
        uq.Bolus([0, 2, 9], lambda x: x[1] * jnp.array([1, 3, 5])),
        uq.Infusion([0.5, 2], [2.5, 4], [2, 1]),
    ]

    def since(time):
        return np.maximum(ts - time, 0)

    def infused(start, stop):
        return (np.exp(-k * since(stop)) - np.exp(-k * since(start))) / k

    for read, given in (("after", np.greater_equal), ("before", np.greater)):
        boluses = sum(a * given(ts, t) * np.exp(-k * since(t)) for t, a in ((0, 1), (2, 3)))
        exact = fraction * boluses + 2 * infused(0.5, 2.5) + infused(2, 4)
        model = uq.ODEModel(decay, 0, ts, events=events, read=read)
        np.testing.assert_allclose(model([k, fraction]), exact, rtol=1e-6)


def test_switches_are_exact_at_the_jump():
    def pulse(t, y, x):
        return jnp.where((t >= 1) & (t <= 1 + 2**-20), 2.0**20, 0)

    events = [
        uq.Switch([3, 5], lambda t, y, x: x),
        uq.Switch([1, 1 + 2**-20]),
        uq.Switch(4, lambda t, y, x: -2 * x),
    ]
    model = uq.ODEModel(pulse, 0, [1, 2, 3.5, 4.5, 7], events=events, solver=diffrax.Tsit5())
    np.testing.assert_allclose(model(1), [0, 1, 1.5, 1, 2], atol=1e-13)


def test_random_nonlinear_systems_match_scipy():
    def field(t, y, x, xp=jnp):
        return xp.tanh(x[:9].reshape(3, 3) @ y) - 0.2 * y + xp.sin(x[9] * t)

    x, ts = np.random.default_rng(0).normal(size=(8, 10)), [0.1, 1, 5]
    u = uq.push_forward(uq.ODEModel(field, [1, 0, -1], ts), x).u
    for row, ours in zip(x, u, strict=True):
        exact = solve_ivp(
            field, (0, 5), [1, 0, -1], "DOP853", ts, args=(row, np), rtol=1e-11, atol=1e-13
        )
        np.testing.assert_allclose(ours, exact.y.T.ravel(), atol=2e-5)


def test_a_failed_call_says_why_and_is_nan_under_jit():
    model = uq.ODEModel(lambda t, y, x: x * y**2, 1, 2, solver=diffrax.Tsit5())
    with pytest.raises(RuntimeError, match="blows up"):
        model(1)
    assert str(model.solve(1)[1]) == "STALLED"
    assert jnp.isnan(jax.jit(lambda x: model(x))(jnp.array([jnp.nan]))).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"field": 3}, "`field` must be a function"),
        ({"field": lambda t, y, x: y[:1]}, r"`field` gives shape \(1,\)"),
        ({"field": lambda t, y, x: y if t > 1 else -y}, "`field` must be a JAX function"),
        ({"y0": [1, np.nan]}, "`y0` must be finite"),
        ({"ts": []}, "`ts` is empty"),
        ({"t0": 2}, "`ts` must not be earlier"),
        ({"observe": [0]}, "`observe` must be a function"),
        ({"solver": diffrax.Tsit5}, "`solver` must be a Diffrax solver"),
        ({"solver": diffrax.ShARK()}, "only SDEs"),
        ({"rtol": -1}, "`rtol` must lie"),
        ({"rtol": 1e-17}, "beyond float64"),
        ({"atol": [1, 2, 3]}, "`atol` has 3"),
        ({"max_steps": 0}, "`max_steps`"),
        ({"events": [3]}, "`events` must be"),
        ({"events": uq.Bolus(-1, 1)}, "`events` must not be earlier"),
        ({"events": uq.Bolus(0, 1, 2)}, "`state` must be a position below 2"),
        ({"observables": ["a"]}, "`observables` has 1"),
        ({"read": "during"}, "`read`"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        uq.ODEModel(**{"field": decay, "y0": [1, 2], "ts": [1], **options})(1)


def test_a_transposed_table_of_observables_is_refused():
    model = uq.ODEModel(
        lambda t, y, x: -y, [1, 2], [1, 2, 4], observe=lambda ys, x: ys.T, observables=["a", "b"]
    )
    with pytest.raises(ValueError, match="a row for each of the 3 times"):
        model(1.0)
