"""What holds for every kind of model: present values, checked indices, labels and nesting."""

import functools
import types

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxuq as uq
from jaxuq.data.matching import Row, match
from jaxuq.models.labelled import Selected

DOSE = 1.0
settings = types.ModuleType("settings")


def global_dose():
    return DOSE


class Protocol:
    dose = 1.0

    @property
    def amount(self):
        return self.dose


class Reader(eqx.Module):
    read: object = eqx.field(static=True)

    def __call__(self):
        return self.read()


def ways_to_change_a_value():
    """Pairs of a function that reads a value and one that sets it."""
    cell, array, number, items = 1.0, np.ones(1), np.array(1.0), {"doses": [1.0]}
    table, protocol, other = pd.DataFrame({"dose": [1.0]}), Protocol(), Protocol()

    def set_cell(value):
        nonlocal cell
        cell = jnp.asarray(value)

    def set_global(value):
        globals()["DOSE"] = value

    return {
        "global": (lambda: global_dose(), set_global),
        "static field": (Reader(global_dose), set_global),
        "closure": (lambda: cell, set_cell),
        "array": (lambda: array, array.fill),
        "0-d array": (lambda: number, number.fill),
        "container": (functools.partial(lambda d: d["doses"][0], items), items["doses"].insert),
        "attribute": (lambda: protocol.amount, functools.partial(setattr, protocol, "dose")),
        "class": (lambda: other.amount, functools.partial(setattr, Protocol, "dose")),
        "module": (lambda: settings.dose, functools.partial(setattr, settings, "dose")),
        "table": (lambda: table.dose[0], functools.partial(table.loc.__setitem__, (0, "dose"))),
    }


@pytest.mark.parametrize("way", ways_to_change_a_value())
def test_every_eager_call_sees_present_values(way, float32):
    read, write = ways_to_change_a_value()[way]
    write = functools.partial(write, 0) if way == "container" else write
    ode = uq.ODEModel(lambda t, y, x: read() - x[0] * y, 0, 10)

    def function(x):
        return read() * x

    for dose in (1.0, 2.0, 2.0, 1.0):
        write(dose)
        exact = dose * 10 * (1 - np.exp(-1))
        assert ode(0.1).item() == pytest.approx(exact, rel=1e-4)
        assert uq.push_forward(uq.Arms(a=ode), [0.1]).u.item() == pytest.approx(exact, rel=1e-4)
        assert uq.push_forward(function, [3.0]).u.item() == 3 * dose


def test_a_jitted_model_sees_present_values_too():
    scale = [1.0]
    model = jax.jit(lambda x: scale[0] * x)
    for scale[0] in (1.0, 2.0):
        assert uq.push_forward(model, [3.0]).u.item() == 3 * scale[0]


def test_an_unchanged_model_is_not_run_in_python_again():
    calls = []

    def field(t, y, x):
        calls.append(1)
        return -x * y

    for start in (1, 2, 3):
        assert uq.ODEModel(field, start, 1)(1).item() == pytest.approx(start / np.e, rel=1e-5)
    assert len(calls) == 1


def test_a_changed_custom_derivative_is_seen():
    def slope(factor):
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(lambda primals, tangents: (primals[0], factor * tangents[0]))
        return uq.jacobians(uq.push_forward(identity, [1.0, 2])).mean()

    assert [slope(1.0), slope(2.0)] == [1, 2]


def decay(t, y, x):
    return -x[0] * y


def ode_with(**options):
    return uq.ODEModel(**{"field": decay, "y0": [1.0], "ts": [0.1], **options})


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (
            ode_with(field=lambda t, y, x: -x[3] * y),
            r"`field` uses index 3, .* of x with shape \(3",
        ),
        (ode_with(field=lambda t, y, x: y.at[1].add(x[0])), "`field` uses index 1, .* of y"),
        (ode_with(observe=lambda ys, x: ys[:, 2]), "`observe` uses index 2, .* axis 1"),
        (ode_with(y0=lambda x: x[-4]), "`y0` or a dose uses index -4"),
        (ode_with(events=uq.Bolus(0, lambda x: x[3])), "a dose uses index 3"),
        (ode_with(events=uq.Switch(0, lambda t, y, x: y[1])), "`field` uses index 1"),
        (lambda x: x[np.array([0, 3])], "`model` uses index 3"),
        (lambda x: x[jnp.arange(3) + 1], "index 3"),
        (lambda x: jnp.eye(2)[[0, 1], [0, 5]] * x[0], "index 5"),
        (lambda x: jnp.take(x, 7), "index 7"),
        (jax.jit(lambda x: jax.lax.cond(x[0] > 0, lambda: x[3], lambda: x[0])), "index 3"),
        (uq.Labelled(lambda x: x[3], [1]), "index 3"),
    ],
)
def test_a_constant_index_out_of_range_is_an_error(model, message):
    with pytest.raises(IndexError, match=message):
        uq.push_forward(model, [[1.0, 2, 3]])


def test_an_index_that_is_meant_to_leave_the_range_may():
    def model(x):
        return x[-3], x.at[5].get(mode="clip"), x.at[5].get(mode="fill", fill_value=9), x[1:9]

    assert uq.push_forward(model, [[1.0, 2, 3]]).u.tolist() == [[1, 3, 9, 2, 3]]


@pytest.mark.parametrize("ts", [[1.0, 2], [1.0, 2, 3]])
@pytest.mark.parametrize("pack", [lambda a, b: (a, b), lambda a, b: {"b": b, "a": a}])
def test_a_tuple_or_a_dictionary_of_observables_holds_the_columns(ts, pack):
    a = np.exp(-np.array(ts))
    ode = uq.ODEModel(decay, [1, 10], ts, observe=lambda ys, x: pack(*ys.T), observables=["a", "b"])
    labelled = uq.Labelled(lambda x: pack(a * x, 10 * a * x), ts, ["a", "b"])
    unnamed = uq.ODEModel(decay, [1, 10], ts, observe=ode.observe)
    with pytest.raises(ValueError, match="the model's order is"):
        uq.Labelled(ode, ts, ["b", "a"])(1)
    for model in (ode, labelled, uq.Labelled(unnamed, ts, ["a", "b"])):
        for u in (model(jnp.ones(1)), uq.push_forward(model, [1.0]).u[0]):
            np.testing.assert_allclose(u, np.column_stack([a, 10 * a]).ravel(), rtol=1e-5)


def test_a_table_is_matched_to_times_far_from_zero(float32):
    t0 = 1.7e9
    table = uq.Labelled(None, [t0, t0 + 60, t0 + 61]).readouts()
    rows = [Row(None, t0 + later, None, "line 2") for later in (61, 0, 60)]
    assert match(rows, table, 3).tolist() == [2, 0, 1]
    for labels in (table, uq.Labelled(None, t0).readouts()):
        with pytest.raises(ValueError, match="t = 1700000030.* none of the model's times"):
            match([Row(None, t0 + 30, None, "line 2")], labels, len(labels.names))


def relax(t, y, x):
    return -x[0] * (y - jnp.cos(t)) - jnp.sin(t)


def nested(ode):
    arms = uq.Arms(low=uq.Labelled(ode, [1, 10]), high=uq.Arms(inner=ode))
    return uq.Labelled(Selected(arms, (3, 0)), observables=["late", "early"])


def test_nested_models_keep_the_kernel_the_pilot_and_the_reasons():
    model = nested(uq.ODEModel(relax, 1, [1, 10]))
    ensemble = uq.push_forward(model, np.full(1100, 1e7))
    assert ensemble.backend == "fused" and type(ensemble.model) is uq.Labelled
    arms = ensemble.model.function.model.arms
    assert (
        type(arms["low"].function.solver) is type(arms["high"].arms["inner"].solver) is uq.Rodas5P
    )
    np.testing.assert_allclose(ensemble.u[-1], np.cos([10, 1]), rtol=1e-5)
    hasty = nested(uq.ODEModel(relax, 1, [1, 10], solver=diffrax.Tsit5(), max_steps=200))
    with pytest.raises(ValueError, match="In 1 of 2 runs, the step budget ran out"):
        uq.push_forward(hasty, [1, 1e9])


def test_nested_functions_have_jacobians_and_stay_as_given():
    def curve(x):
        return x[0] * x[1] ** jnp.array([1, 2])

    ensemble = uq.push_forward(nested(curve), [[2.0, 3]])
    assert ensemble.model.function.model.arms["high"].arms["inner"] is curve
    assert uq.jacobians(ensemble).tolist() == [[[9, 12], [3, 2]]]
