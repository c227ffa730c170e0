"""SBML models against closed forms, SciPy, the SBML Test Suite and libRoadRunner."""

import math
import pickle
from pathlib import Path

import diffrax
import jax
import numpy as np
import pandas as pd
import pytest
from sbml_tools import (
    compartment,
    event,
    function,
    initial,
    parameter,
    reaction,
    read,
    rule,
    species,
)

import jaxuq as uq
from benchmarks import sbml_cases
from jaxuq.problems import oral_drug

OUTSIDE = Path(__file__).parents[2] / "shared/data/outside"
needs_outside = pytest.mark.skipif(not OUTSIDE.exists(), reason="other people's files are absent")
TS = np.array([0, 0.5, 1, 2, 3])
DECAY = (
    compartment("cell", 2),
    species("A", 3),
    parameter("k", 0.5),
    reaction("loss", "A", None, "cell * k * A"),
)
close = np.testing.assert_allclose


def test_the_example_matches_scipy_at_its_own_values_and_at_others():
    sbml = uq.read_sbml(oral_drug.MODEL)
    assert sbml.species == ("gut", "[drug]", "[metabolite]") and sbml.time_unit == "h"
    assert sbml.parameters == {"dose": 100, "ka": 1, "Vmax": 20, "Km": 3, "excretion.clearance": 8}
    names = ["[drug]", "[metabolite]"]
    table = sbml.simulate(oral_drug.HOURS, [*names, "drug"])
    assert table.index.tolist() == list(oral_drug.HOURS)
    close(table[names], oral_drug.levels(100, 1, 20, 30), 1e-6)
    close(table["drug"], 30 * table["[drug]"])
    model = sbml.model(oral_drug.HOURS, names, vary=["ka", "Vmax", "plasma"], values={"dose": 400})
    assert isinstance(model, uq.ODEModel) and model.observables == tuple(names)
    close(
        pickle.loads(pickle.dumps(model))([2, 9, 55]), oral_drug.levels(400, 2, 9, 55).ravel(), 1e-5
    )


def test_what_is_assigned_follows_what_varies_in_float32(tmp_path, float32):
    sbml = read(
        tmp_path,
        *(compartment("cell", None), species("A", 0), species("B", 1)),
        *(parameter("weight", 70), parameter("half_life", 1), parameter("k"), parameter("dose")),
        *(
            initial("cell", "weight / 10"),
            initial("A", "dose / cell"),
            rule("k", "ln(2) / half_life"),
        ),
        reaction("loss", "A", "B", "cell * k * A"),
    )
    assert list(sbml.parameters) == ["weight", "half_life", "dose"]
    observe = {"A": "[A]", "total": lambda v: v["A"] + v["B"], "flux": "loss", "volume": "cell"}
    vary, values = ["weight", "half_life", "B"], {"dose": lambda x: 2 * x[0]}
    x = np.array([[50, 1, 4], [80, 3, 0]], np.float32)
    ensemble = uq.push_forward(sbml.model(TS, observe, vary=vary, values=values), x)
    assert ensemble.backend == "fused" and ensemble.u.dtype == np.float32
    for (weight, half_life, b), u in zip(x, ensemble.u, strict=True):
        a, ones = 20 * 0.5 ** (TS / half_life), np.ones_like(TS)
        flux = a * weight / 10 * np.log(2) / half_life
        close(u.reshape(-1, 4).T, [a, (2 * weight + b) * ones, flux, weight / 10 * ones], 1e-4)


def test_a_growing_compartment_dilutes_its_species(tmp_path):
    more = species("B", 5, boundary="true"), rule("cell", "1", "rate"), parameter("r")
    sbml = read(tmp_path, *DECAY, *more, rule("r", "rateOf(A)"))
    table, size, amount = (
        sbml.simulate(TS, ["A", "[A]", "B", "[B]", "r"]),
        2 + TS,
        6 * np.exp(-TS / 2),
    )
    slope = -amount / size * (0.5 + 1 / size)
    close(table.T, [amount, amount / size, 10 + 0 * TS, 10 / size, slope], 1e-6)
    with pytest.raises(ValueError, match=r"changes size. Name 'A'"):
        sbml.model(TS, events=uq.Bolus(1, 1, "[A]"))


def test_doses_name_an_amount_a_concentration_or_a_parameter(tmp_path):
    sbml = read(tmp_path, *DECAY, parameter("count", 0))
    doses = [uq.Bolus(1, 8, "A"), uq.Bolus(2, 1, "[A]"), uq.Infusion(0, 3, 2, "A")]
    doses.append(uq.Bolus([1, 2], 1, "count"))
    u = sbml.model(TS, ["[A]", "count"], vary="cell", events=doses)([4]).reshape(-1, 2)
    since = lambda t: (t <= TS) * np.exp(-(TS - t) / 2)  # noqa: E731
    close(u.T, [1 + 2 * since(0) + 2 * since(1) + since(2), [0, 0, 1, 2, 2]], 1e-5)


def test_a_users_when_sees_the_states_by_name(tmp_path):
    refill = uq.When(lambda t, y, x: y["[A]"] < 1.5, lambda t, y, x: {"[A]": 3.0})
    table = read(tmp_path, *DECAY).simulate(TS, events=refill)
    close(table["[A]"], 3 * np.exp(-(TS % (2 * np.log(2))) / 2), 1e-6)
    with pytest.raises(ValueError, match=r"uses 'A', but the states are \('\[A\]',\)"):
        read(tmp_path, *DECAY).simulate(TS, events=uq.When(lambda t, y, x: y["A"] < 1, refill.then))


def test_events_that_coincide_follow_sbmls_rules(tmp_path):
    sbml = read(
        tmp_path,
        *(parameter(name, value) for name, value in zip("abcdefg", range(1, 8), strict=True)),
        event("one", "time >= 1", a="b"),
        event("two", "time >= 1", b="a"),
        event("late", "time >= 1", early=False, c="a"),
        event("cancelled", "time >= 1 && a < 2", persistent=False, d="0"),
        event("cascade", "a > 1.5", e="10 * a"),
        event("at_start", "time >= 0", initially=False, f="0"),
        event("never", "time >= 0", f="100"),
        event("instant", "time == 1.5", g="time"),
    )
    table = sbml.simulate([0, 1, 2], list("abcdefg"))
    close(table, [[1, 2, 3, 4, 5, 0, 7], [2, 1, 2, 4, 20, 0, 7], [2, 1, 2, 4, 20, 0, 1.5]], 1e-7)


FORMULAS = {
    "twice(p) + piecewise(1, p < 0, 2, 0 < p < 1, 3)": lambda p: 2 * p + 2,
    "log(2, p) + log10(p) + ln(p)": lambda p: math.log2(p) + math.log10(p) + math.log(p),
    "root(3, -p) + sqrt(p) + p^3 + p^-1.5": lambda p: -(p ** (1 / 3)) + p**0.5 + p**3 + p**-1.5,
    "sec(p) + coth(p) + arcsech(p)": lambda p: (
        1 / math.cos(p) + 1 / math.tanh(p) + math.acosh(1 / p)
    ),
    "quotient(-9, p) + rem(-9, p)": lambda p: int(-9 / p) + math.fmod(-9, p),
    "factorial(ceil(10 * p)) + floor(-p)": lambda p: math.factorial(math.ceil(10 * p)) - 1,
    "max(p, 0.1, 0.2) - min(p, 2) + abs(-p)": lambda p: p,
    "xor(p > 0, p > 1, true) + 2 * implies(p > 1, false) + 4 * (p != 0 && !(p >= 1))": lambda p: 6,
}


def test_formulas_have_their_values_when_constant_and_when_compiled(tmp_path):
    names = [f"f{i}" for i in range(len(FORMULAS))]
    rules = [*map(parameter, names), *map(rule, names, FORMULAS)]
    sbml = read(tmp_path, function("twice", "lambda(a, 2 * a)"), parameter("p", 0.35), *rules)
    close([sbml.initial[name] for name in names], [f(0.35) for f in FORMULAS.values()], 1e-13)
    close(sbml.model(1, names)([0.62]), [f(0.62) for f in FORMULAS.values()], 1e-13)


def test_numbers_beyond_float32_are_not_lost(tmp_path, float32):
    sbml = read(
        tmp_path,
        *(compartment("cell", 1), species("A", 1e25), parameter("k", 1e-50), parameter("f", 1)),
        reaction("loss", "A", None, "k * A * A * A * f"),
    )
    close(sbml.model(TS, vary="f")([1]), 1e25 / np.sqrt(1 + 2 * TS), 1e-5)


def test_arms_share_one_kernel_and_t0_is_when_initial_values_hold(tmp_path):
    from jaxuq.engines.fused.solver import _kernel_or_reason

    sbml, built = pickle.loads(pickle.dumps(read(tmp_path, *DECAY, initial("A", "time")))), []
    for k, t0 in ((1, 2.0), (3, 4.0)):
        model = sbml.model(t0 + TS, "A", vary="cell", values={"k": k}, t0=t0)
        close(model([5]), 5 * t0 * np.exp(-k * TS), 1e-5)
        built.append(_kernel_or_reason.cache_info().misses)
    assert built[0] == built[1]


@pytest.mark.slow
def test_derivatives_pass_through_values_and_the_time_of_an_event(tmp_path):
    sbml = read(tmp_path, *DECAY, parameter("lag", 1), event("dose", "time >= lag", A="A + 1"))

    def level(x, k):
        model = sbml.model(3, "[A]", vary=["lag", "[A]"], values={"k": k}, solver=diffrax.Tsit5())
        return model(x)[0]

    def exact(x, k):
        return x[1] * jax.numpy.exp(-3 * k) + jax.numpy.exp(-k * (3 - x[0]))

    arguments = np.array([1.2, 2.0]), 0.4
    ours, theirs = (jax.jit(jax.grad(f, (0, 1)))(*arguments) for f in (level, exact))
    close(np.append(*ours), np.append(*theirs), 1e-5)


def test_the_examples_table_is_the_simulated_one():
    pd.testing.assert_frame_equal(
        pd.read_csv(oral_drug.TABLE), oral_drug.simulated_table(), rtol=5e-3
    )


@pytest.mark.slow
def test_the_examples_population_is_recovered(key, float32):
    sbml = uq.read_sbml(oral_drug.MODEL)
    data = uq.read_measurements(
        oral_drug.TABLE, arm="dose", relative_noise=0.05, same_subjects=True
    )
    prior = uq.Product(ka=uq.LogBox(0.1, 10), Vmax=uq.LogBox(2, 200), plasma=uq.LogBox(3, 300))
    options = {"observe": {"drug": "[drug]", "metabolite": "[metabolite]"}, "vary": prior.names}
    arms = {mg: sbml.model(oral_drug.HOURS, values={"dose": mg}, **options) for mg in (100, 400)}
    table = uq.fit_population(uq.Arms(arms), prior, data, key=key).table(0.99)
    for name, (typical, spread) in oral_drug.TRUTH.items():
        row = table.loc[name]
        assert 0.7 * typical < row.typical_low < typical < row.typical_high < 1.4 * typical
        assert row.spread_low < spread < row.spread_high < 1.6 * spread


@pytest.fixture(scope="module")
def suite():
    with sbml_cases.unpacked(OUTSIDE / "sbml_test_cases.tar.xz") as folder:
        yield folder


@needs_outside
@pytest.mark.parametrize("step", [100, pytest.param(7, marks=pytest.mark.slow)])
def test_a_sample_of_the_sbml_test_suite(suite, step):
    for group, cases in (groups := sbml_cases.groups(suite)).groupby(groups):
        for number, case in enumerate(cases.index[::-step]):
            outcome, why = sbml_cases.judge(suite / case, vary=number % 2)
            may_refuse = group not in ("plain", "event_simple")
            assert outcome == "passed" or may_refuse and outcome == "refused", (case, why)


@needs_outside
@pytest.mark.slow
def test_the_published_models_agree_with_libroadrunner(tmp_path, key):
    pytest.importorskip("roadrunner")
    from benchmarks.petab_models import observing_a_few, published
    from benchmarks.roadrunner_peer import solve

    with sbml_cases.unpacked(OUTSIDE / "published_models.tar.xz") as folder:
        cases = [published(path.parent, tmp_path) for path in folder.glob("*/*.xml")]
    assert len(cases) == 9
    for case in cases:
        x = np.asarray(case.prior.nodes(key, 2))
        case = observing_a_few(case, solve(case.problem, 1e-6, x[:1]))
        shape = len(x), len(case.problem.ts), -1
        theirs = solve(case.problem, 1e-10, x).reshape(shape)
        ours = uq.push_forward(case.model(), x, backend="fused").u.reshape(shape)
        assert (abs(ours - theirs) < 2e-5 * abs(theirs).max(1, keepdims=True)).all(), case.sbml
