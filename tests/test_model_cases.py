"""Ways of writing a model that once gave a wrong number, a wrong label or a crash."""

import enum
import functools
import types
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxuq as uq

pytestmark = pytest.mark.usefixtures("float32")


def output(model, x=1.0):
    return uq.push_forward(model, [x]).u.item()


def in_a_loop(function):
    def body(_, x):
        return function(x)

    return lambda x: jax.lax.fori_loop(0, 1, body, x)


def in_a_branch(function):
    return lambda x: jax.lax.cond(x[0] > 0, function, jnp.sin, x)


@pytest.mark.parametrize("wrap", [jax.jit, eqx.filter_jit, jax.checkpoint, in_a_loop, in_a_branch])
def test_a_helper_whose_trace_jax_keeps_sees_present_values(wrap):
    number, array = [2.0], np.ones(1)
    helper = wrap(lambda x: number[0] * array * x)

    def model(x):
        return helper(x)

    assert output(model) == 2
    number[0] = 3.0
    assert output(model) == 3
    array[0] = 2
    assert output(model) == 6


@pytest.mark.parametrize("array", [np.array([2.0]), np.array(2.0), np.array([2])], ids=repr)
def test_an_array_is_read_afresh_although_the_user_has_compiled_it_in(array):
    def model(x):
        return array * x

    compiled = jax.jit(model)
    assert compiled(jnp.ones(1)) == output(model) == 2
    array.fill(3)
    assert output(model) == 3


def test_a_jax_array_is_not_taken_for_an_earlier_one_at_its_address():
    held = []
    helper = jax.jit(lambda x: float(held[0]) * x)
    for value in (2.0, 3.0, 2.0):
        held.clear()
        held.append(jnp.asarray(value))
        assert output(lambda x: helper(x)) == value


def test_values_that_lie_out_of_plain_sight_are_seen(tmp_path):
    settings, path, name = types.ModuleType("settings"), tmp_path / "dose.csv", "dose"
    drug = enum.Enum("Drug", "A").A

    def dose_in(module):
        return module.dose

    @functools.cache
    def remembered():
        return settings.dose

    readers = [
        lambda: dose_in(settings),
        lambda: getattr(settings, name),
        lambda: drug.dose,
        lambda: pd.read_csv(path).dose[0],
        remembered,
    ]
    for dose in (2.0, 3.0):
        settings.dose = drug.dose = dose
        path.write_text(f"dose\n{dose}")
        remembered.cache_clear()
        assert [output(lambda x, read=read: read() * x) for read in readers] == [dose] * 5


def test_a_retry_in_float64_does_not_draw_other_random_numbers():
    def softplus(x):
        return jnp.log(jnp.exp(x) + 1)

    def shifted(x):
        return softplus(x) + jax.random.normal(jax.random.key(0))

    assert output(softplus, 100.0) == 100
    assert uq.push_forward(shifted, [0.0, 100.0], max_dropped=0.5).ok.tolist() == [True, False]


class Body(NamedTuple):
    gut: float
    blood: float


def at_rest(t, y, x):
    return jax.tree.map(jnp.zeros_like, y)


@pytest.mark.parametrize("y0", [{"gut": 1, "blood": 2}, Body(1, 2)], ids=type)
@pytest.mark.parametrize("names", [["gut", "blood"], ["blood", "gut"]], ids=str)
def test_named_states_are_read_by_name_in_any_order(y0, names):
    models = [
        uq.ODEModel(at_rest, y0, 1, observables=names),
        uq.ODEModel(at_rest, y0, 1, observe=lambda ys, x: ys, observables=names),
        uq.Labelled(uq.ODEModel(at_rest, lambda x: y0, 1), 1, names),
    ]
    for model in models:
        assert dict(zip(names, model(0).tolist(), strict=True)) == {"gut": 1, "blood": 2}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"events": uq.Bolus(0, 100)}, r"`state` must be one of \['blood', 'gut'\], but is 0"),
        ({"atol": [1e-3, 1e-9]}, "`atol` must have the structure of `y0`"),
    ],
)
def test_a_dictionary_of_states_has_no_positions(options, message):
    with pytest.raises(ValueError, match=message):
        uq.ODEModel(at_rest, {"gut": 0, "blood": 0}, 1, **options)(0)


def test_a_selection_takes_no_labels_from_a_table_that_is_too_short():
    arms = uq.Arms(bare=lambda x: [x, x], named=uq.Labelled(lambda x: [x, x], [1, 2]))
    assert uq.push_forward(arms, [1.0]).select([1]).model.readouts() is None
    both = uq.Arms(first=arms.arms["named"], second=arms.arms["named"])
    assert uq.push_forward(both, [1.0]).select([2]).model.readouts().rows() == [("second", 1, None)]


def test_a_model_can_be_given_to_jit():
    labelled = uq.Labelled(lambda x: 2 * x, ts=[1, 2])
    assert jax.jit(labelled)(jnp.ones(2)).tolist() == [2, 2]


@pytest.mark.slow
def test_an_ode_can_be_given_to_jit():
    ode = uq.ODEModel(lambda t, y, x: -x * y, [1.0], [1.0])
    assert jax.jit(ode)(jnp.ones(1)).item() == pytest.approx(1 / np.e, rel=1e-4)
