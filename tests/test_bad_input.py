"""Each argument takes every usual form of its value, and a bad one is refused by name."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxuq as uq

N = 256
POINTS = [[2, 2], [3, 4], [4, 2]]
TABLE = {"time": [1, 1, 1, 2, 2, 2], "value": [1, 2, 3, 4, 6, 7]}
KEY = "a key"


def model(x):
    return jnp.array([x[0] + x[1], x[0] * x[1]])


def field(t, y, x):
    return -x[0] * y


def box():
    return uq.Box([1, 1], [5, 5])


@cache
def ensemble():
    return uq.push_forward(model, box(), N, key=jax.random.key(0))


@cache
def fit():
    return uq.fit_moments(ensemble(), [6, 8], sigma=[1, 1], lam=1)


def on(subject, function, *given, **fixed):
    """`function` of an object that is made on first use."""
    return lambda **varied: function(subject(), *given, **fixed, **varied)


def call(function, **arguments):
    return function, arguments


# A list is an array, an int is a count or another number, and a float is any number.
CALLS = {
    "Box": call(uq.Box, lower=[1, 1], upper=[5, 5]),
    "LogBox": call(uq.LogBox, lower=[1, 1], upper=[5, 5]),
    "Normal": call(uq.Normal, loc=[1, 1], scale=[5, 5]),
    "LogNormal": call(uq.LogNormal, loc=[1, 1], scale=[5, 5]),
    "Ball": call(uq.Ball, dim=2, radius=2, p=2),
    "Truncated": call(on(box, uq.Truncated), lower=[2, 2], upper=[3, 3]),
    "nodes": call(on(box, uq.Box.nodes), key=KEY, n=N),
    "pdf": call(on(box, uq.Box.pdf), x=POINTS),
    "to_unit": call(on(box, uq.Box.to_unit), x=POINTS),
    "from_unit": call(on(box, uq.Box.from_unit), unit=[[0, 1], [1, 0], [1, 1]]),
    "Ensemble": call(partial(uq.Ensemble, POINTS, POINTS), weights=[1, 2, 3]),
    "push_forward": call(lambda **k: uq.push_forward(model, box(), **k), n=N, key=KEY),
    "ODEModel": call(partial(uq.ODEModel, field), y0=[1, 1], ts=[1, 2], atol=[1, 1], max_steps=9),
    "Bolus": call(uq.Bolus, time=[1, 2], amount=[1, 2]),
    "Infusion": call(uq.Infusion, start=[1, 2], stop=[3, 4], rate=[1, 2]),
    "Labelled": call(partial(uq.Labelled, model), ts=[1, 2]),
    "Summary": call(uq.Summary, mean=[6, 8], sd=[1, 3], n=[9, 9], noise=[1, 1], error_floor=0),
    "read_measurements": call(partial(uq.read_measurements, TABLE), noise=1, relative_noise=0),
    "Covariance": call(uq.Covariance, mean=[6, 8], cov=[[2, 1], [1, 2]]),
    "Huber": call(uq.Huber, delta=[1, 1]),
    "Interval": call(uq.Interval, lower=[1, 1], upper=[5, 5]),
    "Bounds": call(uq.Bounds, lower=[1, 1], upper=[5, 5]),
    "Within": call(uq.Within, centre=[1, 1], radius=2),
    "TargetESS": call(uq.TargetESS, ess=50),
    "fit_moments": call(on(ensemble, uq.fit_moments), y=[6, 8], sigma=[1, 1], lam=1),
    "bootstrap": call(on(fit, uq.bootstrap), key=KEY, n=2, level=0.5),
    "refine": call(on(fit, uq.refine), key=KEY, ess=10, max_solves=10_000),
    "quantile": call(on(fit, uq.MomentFit.quantile), q=[0, 1]),
    "resample": call(on(fit, uq.MomentFit.resample), key=KEY, n=N),
    "skewness": call(uq.skewness, J=[[1, 0], [1, 2]]),
    "discrepancy": call(uq.discrepancy, a=POINTS, b=POINTS[:2]),
}

# These would each compile a solver, so only their refusals are tried.
COSTLY_CALLS = {
    "Polytope": call(uq.Polytope, A=[[1, 1]], b=[1], lower=[0, 0]),
    "Star": call(partial(uq.Star, jnp.linalg.norm), dim=2, centre=[0, 0]),
    "ConvexBody": call(partial(uq.ConvexBody, lambda x: x @ x < 1), point=[0, 0]),
    "Mixture": call(lambda **k: uq.Mixture([box(), box()], **k), weights=[1, 2]),
    "cubature": call(lambda **k: uq.cubature(model, box(), **k), order=3),
    "fit_moments, A": call(on(ensemble, uq.fit_moments, 6, lam=1), A=[[1, 0]], max_steps=9),
    "moment_cost": call(on(ensemble, uq.moment_cost), means=[6, 8]),
    "lam_path": call(on(ensemble, uq.lam_path), y=[6, 8], sigma=[1, 1], lams=[1, 2], folds=2),
    "fit_stochastic": call(
        lambda **k: uq.fit_stochastic(model, box(), **k), y=[6, 8], lam=1, key=KEY, n=N, steps=10
    ),
    "haar_average": call(on(ensemble, uq.haar_average), level=1),
    "expectation_range": call(on(fit, uq.expectation_range, jnp.sum), level=0.5),
    "marginal": call(on(fit, uq.MomentFit.marginal), which=0, bins=[1, 3, 5]),
    "highest_density": call(on(fit, uq.MomentFit.highest_density), mass=0.5),
    "virtual_population": call(on(fit, uq.virtual_population), n=N, key=KEY),
    "invert": call(on(ensemble, uq.invert), observed=POINTS, bins=2),
    "density_ratio": call(on(ensemble, uq.density_ratio), observed=POINTS, bandwidth=1),
    "hellinger": call(lambda **k: uq.hellinger(box(), box(), **k), n=N, key=KEY),
    "prokhorov": call(uq.prokhorov, a=POINTS, b=POINTS),
    "select_qois": call(uq.select_qois, J=[POINTS, POINTS], size=2, weights=[1, 2]),
}


def forms(value):
    if value == KEY:
        return [jax.random.PRNGKey(0), np.asarray(jax.random.PRNGKey(0))]
    if not isinstance(value, list):
        return [float(value), np.array(value)[()], np.array(value), jnp.asarray(value)]
    array = np.array(value)
    labelled = (pd.Series if array.ndim == 1 else pd.DataFrame)(array, np.arange(len(array))[::-1])
    return [array.astype(np.uint8), jnp.asarray(array), labelled, labelled.astype("Int64")]


def faults(value):
    if value == KEY:
        return [0, jax.random.split(jax.random.key(0))]
    if not isinstance(value, list):
        return [np.nan, -1, [], "many"]
    array = np.array(value)
    first = np.arange(array.size).reshape(array.shape) == 0
    missing = [np.where(first, np.nan, array), np.ma.masked_array(array, first)]
    return [*missing, [], "many", array + 1j, array.astype("timedelta64[h]")]


def with_keys(arguments):
    return {name: jax.random.key(0) if v == KEY else v for name, v in arguments.items()}


@pytest.mark.parametrize("name", CALLS)
def test_every_form_of_a_value_gives_the_same_result(name):
    function, arguments = CALLS[name]
    expected = jax.tree.leaves(function(**with_keys(arguments)))
    for argument, value in arguments.items():
        for form in forms(value):
            found = jax.tree.leaves(function(**with_keys(arguments) | {argument: form}))
            for ours, theirs in zip(found, expected, strict=True):
                np.testing.assert_array_equal(ours, theirs, f"{argument}={form!r}", strict=True)


@pytest.mark.parametrize("name", CALLS | COSTLY_CALLS)
def test_a_bad_value_is_refused_by_name(name):
    function, arguments = (CALLS | COSTLY_CALLS)[name]
    for argument, value in arguments.items():
        for fault in faults(value):
            with pytest.raises((TypeError, ValueError), match=f"`{argument}`"):
                function(**with_keys(arguments) | {argument: fault})


def test_one_point_or_a_scalar_stands_for_a_batch_or_a_vector():
    np.testing.assert_allclose(uq.LogBox(1, [100, 1e4]).to_unit([10, 10]), [0.5, 0.25])
    np.testing.assert_allclose(uq.Product(a=uq.Box(1, 5)).from_unit([0, 0.5]), [1, 3])
    np.testing.assert_allclose(fit().to_unit(pd.Series([2, 4])), [0.25, 0.75])
    assert uq.Box(1, 5).to_unit(2) == 0.25
    np.testing.assert_array_equal(
        uq.Summary([6, 8], 1, 9).sigma, uq.Summary([6, 8], [1, 1], [9, 9]).sigma
    )


def test_labelled_points_are_read_by_name():
    prior = uq.Box([0, 10], [1, 14], names=["a", "b"])
    frame = pd.DataFrame({"b": [11.0], "weight": [7.0], "a": [0.5]})
    np.testing.assert_allclose(prior.pdf(frame), [0.25])
    np.testing.assert_allclose(prior.to_unit(frame.iloc[0]), [0.5, 0.25])


def test_names_must_be_strings():
    with pytest.raises(TypeError, match="`names`"):
        uq.Box(0, 1, names=3)
    with pytest.raises(TypeError, match="`observables`"):
        uq.Labelled(model, observables=3)


@pytest.mark.parametrize(
    "argument, ask",
    [
        ("n", lambda key: box().nodes(key, 1e13)),
        ("n", lambda key: uq.push_forward(model, box(), 1e13, key=key)),
        ("n", lambda key: fit().resample(key, 1e13)),
        ("n", lambda key: uq.bootstrap(fit(), key=key, n=1e13)),
        ("n", lambda key: uq.hellinger(box(), box(), key=key, n=1e13)),
        ("batch", lambda key: uq.fit_stochastic(model, box(), [6, 8], lam=1, key=key, batch=1e13)),
        ("bins", lambda key: fit().marginal(0, 1e13)),
        ("bins", lambda key: uq.invert(ensemble(), box(), bins=1e6)),
        ("dim", lambda key: uq.Ball(1e13)),
        ("level", lambda key: uq.haar_average(ensemble(), 40)),
        ("order", lambda key: uq.cubature(jnp.sum, uq.Box(np.zeros(20), 1), 10)),
    ],
)
def test_an_impossible_size_is_refused_at_once(argument, ask, key):
    with pytest.raises(ValueError, match=f"`{argument}`"):
        ask(key)
