import re
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import jaxuq as uq
from jaxuq.problems import propane

DATA = Path(__file__).parent / "data"
MECHANISM = Path(__file__).parents[2] / "shared/data/outside/propane_goldman2019.yaml"
network_of = uq.ReactionNetwork.from_equations


def test_the_field_is_mass_action_with_sources_sinks_and_any_order():
    equations = ["2B -> B + C", "A + B <=> 3 C", "0 -> A", "C ->", "0.5 A + 6 B -> C", "A+A->B"]
    network = network_of(equations, [1, (2, 3), 4, 5, 6, 7])
    assert network.species == ("B", "C", "A")
    b, c, a = y = np.array([0.9, 0.3, 0.7])
    r = np.arange(1, 8) * [b * b, a * b, c**3, 1, c, a**0.5 * b**6, a * a]
    exact = [
        -r[0] - r[1] + r[2] - 6 * r[5] + r[6],
        r[0] + 3 * r[1] - 3 * r[2] - r[4] + r[5],
        -r[1] + r[2] + r[3] - 0.5 * r[5] - 2 * r[6],
    ]
    np.testing.assert_allclose(jax.jit(network.field)(0, y, network.rates), exact, rtol=1e-13)
    for state in (y, np.zeros(3), -y):
        ours = jax.jit(network.field.jacobian)(0, state, network.rates)
        autodiff = jax.jit(jax.jacfwd(network.field, 1))(0, state, network.rates)
        np.testing.assert_allclose(ours, autodiff, rtol=1e-13, equal_nan=False)


def test_pairs_of_rates_may_be_traced():
    rates = jax.jit(lambda k: network_of(["A <=> B", "B -> C"], [(k, 2 * k), 5]).rates)(1.0)
    assert rates.tolist() == [1, 2, 5]


def test_names_may_hold_charges_and_brackets():
    network = network_of(["H+ + OH- <-> H2O", "Ca++ + CH2(S) → E:S", "H+ + OH- -> H2O"], [1] * 4)
    assert network.species == ("H+", "OH-", "H2O", "Ca++", "CH2(S)", "E:S")
    assert network.equations[-1] == "H+ + OH- -> H2O (2)"


@pytest.mark.parametrize(
    "equation", ["A + B", "A -> B -> C", "A B -> C", "A + -> B", "-1 A -> B", "->", "A -> B; 3"]
)
def test_an_unreadable_equation_is_quoted(equation):
    with pytest.raises(ValueError, match=re.escape(repr(equation))):
        network_of(["X -> Y", equation], [1, 1])


def test_bad_arguments_are_named():
    for rates in ([1], [1, 2, 3, 4], [1, 2, -1], [1, 2, np.nan], [1, (2, 3)]):
        with pytest.raises(ValueError, match="`rates`"):
            network_of(["A <=> B", "B -> C"], rates)
    network = network_of("A -> B", 1)
    with pytest.raises(ValueError, match="`initial` names 'a'.* are A"):
        network.model({"a": 1}, 1)
    with pytest.raises(ValueError, match="`observe` names 'C'"):
        network.model({"A": 1}, 1, "C")
    with pytest.raises(ValueError, match="`x` must be the 1 rate constants"):
        network.model({"A": 1}, 1)([1, 2])


def test_nanomolar_dimerisation_with_a_dose_by_name():
    network = network_of("2 A -> B", 1e9)
    model = network.model({}, [1, 2, 4], ["B", "A"], events=uq.Bolus(1, 1e-9, "A"))
    a = 1e-9 / (1 + 2 * np.array([0, 1, 3]))
    assert model.observables == ("B", "A")
    np.testing.assert_allclose(model(network.rates), np.c_[(1e-9 - a) / 2, a].ravel(), rtol=1e-5)


def assert_matches_cantera(network):
    exact = pd.read_csv(DATA / "propane_382_cantera.csv", index_col="t")
    model = network.model({"C3H8": propane.INITIAL_PROPANE}, exact.index, exact.columns)
    error = np.abs(model(network.rates).reshape(exact.shape) - exact.to_numpy()).max()
    assert error < 1e-6 * propane.INITIAL_PROPANE


def test_382_reactions_match_cantera():
    table = pd.read_csv(DATA / "propane_382.csv")
    assert_matches_cantera(network_of(table.equation, table.k))


@pytest.mark.skipif(not MECHANISM.exists(), reason="needs Goldman's mechanism")
def test_the_frozen_mechanism_matches_cantera():
    pytest.importorskip("cantera")
    assert_matches_cantera(uq.ReactionNetwork.from_cantera(MECHANISM, 925, 101325))


def test_from_cantera_matches_its_rates_and_refuses_the_rest_by_name():
    cantera = pytest.importorskip("cantera")
    with pytest.raises(ValueError, match=r"'2 OH \(\+M\) <=> H2O2 \(\+M\)' \(falloff"):
        uq.ReactionNetwork.from_cantera("h2o2.yaml", 1000, 1e5)
    full = cantera.Solution("h2o2.yaml")
    kept = [
        reaction
        for reaction in full.reactions()
        if " M" not in reaction.equation.replace("+M", " M")
    ]
    gas = cantera.Solution(
        thermo="ideal-gas", kinetics="gas", species=full.species(), reactions=kept
    )
    gas.TPX = 300, 1e5, np.random.default_rng(0).random(gas.n_species)
    network = uq.ReactionNetwork.from_cantera(gas, 1200, 2e5)
    assert pytest.approx(300) == gas.T
    gas.TP = 1200, 2e5
    ours = jax.jit(network.field)(0, gas.concentrations, network.rates)
    np.testing.assert_allclose(ours, gas.net_production_rates, rtol=1e-10, atol=1e-8)


@pytest.mark.parametrize(
    "text",
    [
        "equation: H + O2 + O2 => HO2 + O2, type: three-body, orders: {O2: 0.5}",
        "equation: H + O2 + AR => HO2 + AR, orders: {AR: 0.5}, nonreactant-orders: true",
        "equation: H2 + O => H2O, orders: {OH: 0.5, H2: 0}, nonreactant-orders: true",
        "equation: H2 + 0.5 O2 <=> H2O",
    ],
)
def test_custom_orders_and_colliders_give_canteras_rates(text):
    cantera = pytest.importorskip("cantera")
    full = cantera.Solution("h2o2.yaml")
    reaction = cantera.Reaction.from_yaml(f"{{{text}, rate-constant: [1e5, 0, 0]}}", full)
    gas = cantera.Solution(
        thermo="ideal-gas", kinetics="gas", species=full.species(), reactions=[reaction]
    )
    gas.TPX = 1200, 2e5, np.random.default_rng(0).random(gas.n_species)
    network = uq.ReactionNetwork.from_cantera(gas)
    ours = jax.jit(network.field)(0, gas.concentrations, network.rates)
    np.testing.assert_allclose(ours, gas.net_production_rates, rtol=1e-10)


def test_some_rates_and_initial_amounts_vary_by_name(key):
    network, ts = network_of(["A -> B", "B -> C"], [2.0, 9.0]), np.array([0.5, 2.0])
    model = network.model({"B": 1.0}, ts, "B", vary=["A", "B -> C"], solver=uq.Rodas5P())
    ensemble = uq.push_forward(model, uq.Box([1, 0.1], [3, 1]), 16, key=key, backend="fused")
    a, k = np.asarray(ensemble.x).T[..., None]
    exact = np.exp(-k * ts) + a * 2 / (k - 2) * (np.exp(-2 * ts) - np.exp(-k * ts))
    np.testing.assert_allclose(ensemble.u, exact, rtol=1e-5)
    jacobian = model.field.jacobian(0, np.ones(3), np.array([1.0, 0.5]))
    np.testing.assert_array_equal(jacobian, [[-2, 0, 0], [2, -0.5, 0], [0, 0.5, 0]])
    with pytest.raises(ValueError, match="the 2 values in `vary`"):
        model(np.ones(3))
    with pytest.raises(ValueError, match=r"`vary` names 'B->C'.*nearest names are B -> C"):
        network.model({}, ts, vary="B->C")
    with pytest.raises(ValueError, match=r"`vary` must be .*distinct"):
        network.model({}, ts, vary=["A", "A"])


def test_propane_draws_conserve_carbon_and_none_fails(key):
    network = propane.network()
    model = network.model({"C3H8": 1e-2}, [1, 10], solver=uq.Rodas5P())
    ensemble = uq.push_forward(model, propane.prior(), 128, key=key, max_dropped=0)
    carbons = [int(m[1] or 1) if (m := re.search(r"C(\d?)", s)) else 0 for s in network.species]
    np.testing.assert_allclose(ensemble.u.reshape(-1, 22) @ np.array(carbons), 3e-2, rtol=1e-7)
    assert set(propane.SHOWN) <= set(ensemble.names)


@pytest.mark.slow
def test_section_6_3_at_full_size(key):
    fit, y = propane.solve(key)
    assert fit.ensemble.ok.all() and fit.converged
    assert np.abs(fit.predicted - y).max() < 0.02 * propane.INITIAL_PROPANE
    assert len(propane.draw_marginals(fit).axes) == 6
    assert len(propane.draw_trajectories(fit, y, key).axes) == 6
