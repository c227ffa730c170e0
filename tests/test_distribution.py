import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxuq as uq
from jaxuq import _weighted
from jaxuq.inversion.cells import CellDensity

PRIOR = uq.Product(a=uq.Box(0, 2), b=uq.LogBox(1, 100))
BETA = stats.beta(3, 1, scale=2)


class Tilted(uq.Distribution):
    """`a` is 2 × Beta(3, 1), and `b` keeps its prior."""

    ensemble: uq.Ensemble
    weights: jax.Array

    def __init__(self, x):
        self.ensemble = uq.Ensemble(x, x, prior=PRIOR)
        masses = jnp.where(self.ensemble.ok, self.ratio(x), 0)
        self.weights = masses / masses.sum()

    def ratio(self, x):
        return 0.75 * x[:, 0] ** 2


@pytest.fixture(scope="module")
def tilted():
    # More nodes than a proposal is fitted to, and one that has failed.
    return Tilted(PRIOR.nodes(jax.random.key(1), 2**16).at[7].set(jnp.nan))


def test_statistics_match_closed_forms(tilted):
    b, q = stats.loguniform(1, 100), np.array([0.05, 0.5, 0.99])
    np.testing.assert_allclose(tilted.mean(), [BETA.mean(), b.mean()], rtol=1e-3)
    np.testing.assert_allclose(tilted.std(), [BETA.std(), b.std()], rtol=1e-3)
    np.testing.assert_allclose(tilted.cov(), np.diag([BETA.var(), b.var()]), rtol=1e-3, atol=1e-2)
    np.testing.assert_allclose(tilted.quantile(q), np.c_[BETA.ppf(q), b.ppf(q)], rtol=2e-3)
    assert tilted.ess == pytest.approx(2**16 / 1.8, rel=1e-3)
    moments = tilted.expect(lambda x: {"log": jnp.log(x[1]), "big": x[0] > 1})
    assert moments == pytest.approx({"log": np.log(10), "big": 7 / 8}, rel=1e-3)
    np.testing.assert_allclose(tilted.mode(), [2, 1], atol=0.03)
    assert "effective nodes of 65,536" in str(tilted)


def test_marginals_are_densities(tilted):
    for which, law in (("a", BETA), (1, stats.loguniform(1, 100))):
        edges, density = tilted.marginal(which, 8)
        np.testing.assert_allclose(density, np.diff(law.cdf(edges)) / np.diff(edges), rtol=3e-3)
    np.testing.assert_allclose(edges, np.geomspace(1, 100, 9))


def test_pdf_and_draws_follow_the_density(tilted, key):
    x = np.array([[1.5, 10], [2.5, 10], [0.5, 0.5]])
    np.testing.assert_allclose(tilted.pdf(x), [BETA.pdf(1.5) / (10 * np.log(100)), 0, 0])
    fresh, nodes = tilted.sample(key, 30_000), tilted.resample(key, 30_000)
    assert len(np.unique(fresh, axis=0)) == 30_000
    for draws in (fresh, nodes):
        assert stats.kstest(draws[:, 0], BETA.cdf).pvalue > 0.01
        assert stats.kstest(draws[:, 1], stats.loguniform(1, 100).cdf).pvalue > 0.01


def test_the_proposal_reports_its_own_density(tilted, key):
    proposal, _ = tilted.proposal()
    x, importance = proposal.spread(key, 4096)
    assert importance.mean() == pytest.approx(1, abs=0.02)
    assert jnp.mean(importance * x[:, 0]) == pytest.approx(1, abs=0.02)
    np.testing.assert_allclose(
        PRIOR.log_prob(x) - proposal.log_prob(x), np.log(importance), 0, 1e-6
    )


def test_probability_of_an_event(tilted):
    assert tilted.probability(lambda x: x[0] < 1) == pytest.approx(1 / 8, rel=1e-3)
    assert tilted.probability(uq.Box([1, 1], [3, 10])) == pytest.approx(7 / 16, rel=1e-3)
    with pytest.raises(TypeError, match="`event` must return one true or false"):
        tilted.probability(lambda x: x < 1)


def test_highest_density_region(tilted):
    # The density is ∝ a² / b, so a level set is b < 100 (a / c)², with c found by quadrature.
    a = np.linspace(0, 2, 20_001)[1:]
    shares = np.clip(np.log(100 * (a / 3) ** 2) / np.log(100), 0, 1)
    region = tilted.highest_density(np.trapezoid(BETA.pdf(a) * shares, a))
    assert region.prior_mass == pytest.approx(shares.mean(), rel=2e-3)
    assert region.contains([[1.5, 24.5], [1.5, 25.5], [2.1, 2]]).tolist() == [True, False, False]
    assert tilted.probability(region.contains) == pytest.approx(region.mass)
    assert tilted.highest_density(1).members.sum() > 0.999 * 2**16


def test_weighted_statistics_ignore_rows_without_weight():
    weights, rows = jnp.array([0.5, 0, 0.5]), jnp.array([[1.0], [jnp.nan], [3.0]])
    assert (_weighted.mean(weights, rows), _weighted.std(weights, rows)) == (2, 1)
    assert _weighted.quantile(weights, rows, jnp.array([0, 0.5, 1])).ravel().tolist() == [1, 2, 3]
    gradient = jax.grad(lambda rows: _weighted.cov(weights, rows).sum())(rows)
    assert gradient.ravel().tolist() == [-1, 0, 1]


def test_a_large_offset_costs_no_digits_in_float32(float32):
    rows = (1e4 + np.random.default_rng(0).random((100_000, 1))).astype("f4")
    weights = jnp.full(len(rows), 1e-5)
    assert _weighted.std(weights, rows)[0] == pytest.approx(rows.astype(float).std(), rel=1e-3)


def test_float32_draws_and_histograms_follow_the_weights(float32, key):
    x = np.arange(5000.0)
    weights = np.where(x % 2, 0, 1 + x // 1000) / 7500
    result = CellDensity(uq.Ensemble(x, x), jnp.asarray(weights, "f4"))
    edges, expected = np.arange(6) * 1000, np.arange(1, 6) / 15
    np.testing.assert_allclose(result.marginal(0, edges).density * 1000, expected, rtol=1e-5)
    draws = np.asarray(result.resample(key, 30_000))
    assert not (draws % 2).any()
    assert stats.chisquare(np.histogram(draws, edges)[0], 30_000 * expected).pvalue > 0.01


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda d: d.quantile(1.5), "q"),
        (lambda d: d.marginal("c"), "which"),
        (lambda d: d.marginal(0, [1, 0]), "bins"),
        (lambda d: d.highest_density(0), "mass"),
        (lambda d: d.probability(uq.Box(0, 1)), "event"),
        (lambda d: d.pdf([1, 2, 3]), "x"),
    ],
)
def test_bad_arguments_are_named(tilted, call, name):
    with pytest.raises(ValueError, match=f"`{name}`"):
        call(tilted)
