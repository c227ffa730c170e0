"""Events whose times depend on x, series of doses, and `When`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxuq as uq


def decay(t, y, x):
    return -x[0] * y


def after_doses(ts, times, rate=0.2):
    since = np.subtract.outer(ts, times)
    return np.where(since >= -1e-12, np.exp(-rate * since), 0).sum(1)


@pytest.mark.parametrize("start", [0.1, lambda x: x[1]])
@pytest.mark.parametrize("read", ["after", "before"])
def test_a_series_of_doses_meets_readings_at_the_same_times(start, read):
    ts, times = np.arange(1, 22) / 3 - 1 / 3 + 0.1, 0.1 + np.arange(12) / 3
    doses = uq.Bolus(start, 1.0, every=1 / 3, count=12)
    found = uq.ODEModel(decay, [0.0], ts, events=doses, read=read)([0.2, 0.1])
    troughs = (read == "before") * (np.arange(21) < 12)
    np.testing.assert_allclose(found, after_doses(ts, times) - troughs, rtol=1e-6, atol=1e-12)


def test_a_series_too_long_to_list_runs_all_the_same():
    found = uq.ODEModel(decay, [0.0], [5000.5], events=uq.Bolus(0, 1.0, every=1))([0.2])
    np.testing.assert_allclose(found, np.exp(-0.1) / -np.expm1(-0.2), rtol=1e-5)


def test_times_that_coincide_keep_their_own_derivatives():
    """Both lags fall on a reading, and the infusion stops as the next one starts."""
    events = [
        uq.Bolus(lambda x: x[1], 1.0),
        uq.Bolus(lambda x: x[2], 3.0),
        uq.Infusion(0, lambda x: x[3], 1.0, every=2, count=2),
    ]
    model = uq.ODEModel(decay, [0.0], [1.0, 6.0], events=events)
    slopes = jax.jacfwd(model)(jnp.array([0.2, 1.0, 1.0, 2.0]))[1, 1:]
    exact = [0.2 * np.exp(-1), 0.6 * np.exp(-1), np.exp(-0.8) + np.exp(-0.4)]
    np.testing.assert_allclose(slopes, exact, rtol=1e-5)


def test_a_switch_at_a_time_in_x_keeps_its_place_among_the_others():
    events = [uq.Switch(lambda x: x[0], lambda t, y, x: 1.0), uq.Switch(2, lambda t, y, x: 10.0)]
    ensemble = uq.push_forward(uq.ODEModel(lambda t, y, x: 0.0, [0.0], [4], events=events), [1, 3])
    np.testing.assert_allclose(ensemble.u[:, 0], [21, 11], rtol=1e-6)


def test_a_switch_with_no_field_ends_a_step_at_a_time_in_x():
    @jax.custom_jvp
    def hidden(since):
        return 100.0 * ((since > 0) & (since < 0.01))

    hidden.defjvps(lambda change, value, since: 0 * change)
    marks = uq.Switch(lambda x: x[0] + jnp.array([0, 0.01]))
    model = uq.ODEModel(lambda t, y, x: hidden(t - x[0]), [1.0], [36.0], events=marks)
    np.testing.assert_allclose(model([5.3]), 2, rtol=1e-3)


def test_a_trigger_that_holds_only_for_an_instant_is_refused():
    daily = uq.When(lambda t, y, x: (t % 24 == 0) & (y[0] < 1), lambda t, y, x: y + 1)
    with pytest.raises(ValueError, match="tests t with `==`"):
        uq.ODEModel(decay, [1.0], [48.0], events=daily)([0.2])


def test_a_node_whose_times_are_impossible_is_flagged():
    model = uq.ODEModel(decay, [0.0], [4], events=uq.Infusion(lambda x: x[1], 2, 1.0))
    x = np.array([[0.2, 1], [0.2, -1], [0.2, 3]])
    assert uq.push_forward(model, x, max_dropped=1).ok.tolist() == [True, False, False]
    with pytest.raises(ValueError, match="before `t0`"):
        uq.push_forward(model, x)


def test_a_ball_bounces_until_its_bounces_have_no_end():
    bounce = uq.When(lambda t, y, x: y[0] < 0, lambda t, y, x: y * jnp.array([1, -x[0]]))
    model = uq.ODEModel(lambda t, y, x: jnp.array([y[1], -2]), [1.0, 0], [2.25, 3.5], events=bounce)
    # It lands at 1, 1 + 2e, 1 + 2e + 2e², ..., so with e = 0.5 for the last time at 3.
    np.testing.assert_allclose(model([0.8]), [0.4375, -0.9, 0.342, -0.52], rtol=1e-6)
    with pytest.raises(RuntimeError, match="fires without end"):
        model([0.5])


def test_events_at_one_instant_act_in_order_and_set_each_other_off():
    events = [
        uq.When(lambda t, y, x: y["a"] > 5, lambda t, y, x: y | {"b": y["a"]}),
        uq.When(lambda t, y, x: t >= 1, lambda t, y, x: y | {"a": y["a"] + 1}),
        uq.When(lambda t, y, x: t >= 1, lambda t, y, x: y | {"a": 3 * y["a"]}),
        uq.When(lambda t, y, x: t < 2, lambda t, y, x: y | {"a": 100.0}),
        uq.When(lambda t, y, x: t < 2, lambda t, y, x: y | {"a": 1.0}, at_start=True),
    ]
    model = uq.ODEModel(lambda t, y, x: {"a": 0, "b": 0}, {"a": 0, "b": 0}, [0, 1], events=events)
    assert model([1.0]).tolist() == [1, 0, 6, 6]


def test_events_that_set_each_other_off_for_ever_are_flagged():
    events = [
        uq.When(lambda t, y, x: y[0] > 1, lambda t, y, x: -1.0),
        uq.When(lambda t, y, x: y[0] < 0, lambda t, y, x: 2.0),
    ]
    status = uq.ODEModel(lambda t, y, x: 1.0, [0.0], [3], events=events).solve([1.0])[1]
    assert status == uq.SolveStatus.ENDLESS


def test_a_dose_sets_off_an_event_and_an_emptied_state_stays_empty():
    events = [uq.Bolus(1, 5.0), uq.When(lambda t, y, x: y[0] > 4, lambda t, y, x: 0 * y)]
    model = uq.ODEModel(lambda t, y, x: y * (1 - y), [1.0], [0.5, 1, 9], events=events)
    assert model([1.0]).tolist() == [1, 0, 0]


def with_events(*events):
    return uq.ODEModel(decay, [1.0, 2.0], [1.0], events=events)([1.0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: uq.Bolus(0, 1.0, count=3), "`count` needs `every`"),
        (lambda: uq.Bolus(0, 1.0, every=-1), "`every`"),
        (lambda: uq.Bolus(0, 1.0, every=lambda x: x[0]), "`every`"),
        (lambda: uq.When(True, decay), "`trigger`"),
        (lambda: with_events(uq.When(lambda t, y, x: y[0] - 1, decay)), "one comparison"),
        (lambda: with_events(uq.When(lambda t, y, x: t > 0, lambda t, y, x: y[0])), "`then`"),
        (lambda: with_events(uq.Bolus(lambda x: x[0], [1.0, 2.0])), "`amount` has 2 values"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
