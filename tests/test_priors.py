import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.stats import qmc

import jaxuq as uq
from jaxuq.priors import sobol, special


def test_unscrambled_sobol_points_are_scipys(monkeypatch, key):
    monkeypatch.setattr(sobol, "_scramble", lambda constants, bits: bits)
    indices = jnp.arange(2**17, dtype=jnp.uint32)
    ours = sobol.sobol(key, 2**17, 9)[indices ^ (indices >> 1)]
    np.testing.assert_allclose(ours, qmc.Sobol(9, scramble=False).random(2**17), atol=2e-10)


@pytest.mark.parametrize("dim", [1, 2, 40])
def test_late_direction_numbers_are_scipys(dim):
    point = qmc.Sobol(dim, scramble=False).fast_forward(2**23 - 1).random(1)[0]
    np.testing.assert_array_equal(sobol._direction_numbers(dim)[22], point * 2**32)


def test_a_new_number_of_draws_compiles_nothing(key, caplog):
    priors = uq.Normal([0, 1]), uq.Truncated(uq.Box(0, 1), where=lambda x: x < 0.5)
    draws = [draw for prior in priors for draw in (prior.nodes, prior.sample)]
    whole = [np.asarray(draw(key, 2000)) for draw in draws]
    with jax.log_compiles():
        for n in (1100, 1501):
            for draw, rows in zip(draws, whole, strict=True):
                np.testing.assert_array_equal(draw(key, n), rows[:n])
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    ("parent", "law", "lower", "upper"),
    [
        (lambda: uq.Normal(), stats.norm(), 4.5, np.inf),
        (lambda: uq.Normal(), stats.norm(), -6.5, -6),
        (lambda: uq.Normal(1e6, 1e6), stats.norm(1e6, 1e6), 0, 1),
        (lambda: uq.Truncated(uq.Normal(), 1), stats.truncnorm(1, np.inf), 5, 7),
        (lambda: uq.Box(-1e6, 1e6), stats.uniform(-1e6, 2e6), 0, 1),
        (lambda: uq.LogNormal(), stats.lognorm(1), 100, np.inf),
    ],
)
def test_a_sliver_of_a_prior_keeps_its_digits_in_float32(parent, law, lower, upper, float32, key):
    prior = uq.Truncated(parent(), lower, upper)
    mass = law.sf(lower) - law.sf(upper)
    assert prior.mass == pytest.approx(mass, rel=1e-4)
    unit = np.linspace(0.01, 0.99, 50)
    exact = law.isf(law.sf(lower) - unit * mass)
    np.testing.assert_allclose(prior.from_unit(unit), exact, rtol=1e-5, atol=1e-4)
    np.testing.assert_allclose(prior.to_unit(exact), unit, atol=1e-4)


def test_numpyros_laws_have_their_true_supports():
    laws = pytest.importorskip("numpyro.distributions")
    part = laws.Uniform(0.0, 1.0, validate_args=False)
    law = laws.TransformedDistribution(part, laws.transforms.ExpTransform(), validate_args=False)
    for prior in (uq.External(law), uq.External(law.expand([1]).to_event(1))):
        np.testing.assert_allclose(np.ravel(prior.bounds), [1, math.e])
        np.testing.assert_allclose(prior.pdf([0.5, 2, 10]), [0, 0.5, 0])
    shear = laws.transforms.LowerCholeskyAffine(jnp.zeros(2), jnp.array([[1.0, 0], [1, 1]]))
    sheared = uq.External(laws.TransformedDistribution(part.expand([2]).to_event(1), shear))
    np.testing.assert_allclose(sheared.pdf([[0.5, 1], [0.5, 0.2]]), [1, 0])
    halves = laws.Categorical(jnp.array([0.5, 0.5]))
    mixed = uq.External(laws.MixtureGeneral(halves, [laws.Uniform(-1.0, 3.0), part]))
    np.testing.assert_allclose(mixed.pdf([0.5, 2]), [0.625, 0.125])


def test_scrambling_keeps_the_net_and_is_unbiased(key):
    box = uq.Box([0, 0], 1)
    nodes = jax.vmap(lambda k: box.nodes(k, 256))(jax.random.split(key, 500))
    for columns in (1, 4, 16, 256):
        counts, *_ = np.histogram2d(*nodes[0].T, [columns, 256 // columns], [[0, 1], [0, 1]])
        assert (counts == 1).all()
    assert stats.kstest(nodes[:, 3, 1], "uniform").pvalue > 0.01
    errors = np.exp(nodes.sum(2)).mean(1) - (math.e - 1) ** 2
    assert errors.std() < 2e-3  # Monte Carlo gives 8e-2.
    assert abs(errors.mean()) < 4 * errors.std() / math.sqrt(500)


@pytest.mark.parametrize(
    ("prior", "law"),
    [
        (uq.Box(-1, 3), stats.uniform(-1, 4)),
        (uq.LogBox(1e-9, 1e3), stats.loguniform(1e-9, 1e3)),
        (uq.Normal(2, 3), stats.norm(2, 3)),
        (uq.LogNormal(1, 0.5), stats.lognorm(0.5, scale=math.e)),
    ],
)
def test_scalar_priors_match_scipy(prior, law, key):
    x = prior.sample(key, 2000)
    assert stats.kstest(x[:, 0], law.cdf).pvalue > 0.01
    points = np.append(x[:20], [-5.0, 0.0, 1e4])
    np.testing.assert_allclose(prior.pdf(points), law.pdf(points), rtol=1e-10)
    np.testing.assert_allclose(prior.to_unit(x), law.cdf(x), atol=1e-12)


@pytest.mark.parametrize(
    ("dim", "p", "positive"),
    [(2, 1, False), (100, 2, False), (100, 1, True), (3, 0.5, True), (5, 300, False)],
)
def test_ball_is_uniform(dim, p, positive, key):
    ball = uq.Ball(dim, 2.0, p, positive)
    x = ball.sample(key, 3000)
    assert np.isfinite(ball.log_prob(x)).all()
    assert (x.min() >= 0) == positive
    radii = np.linalg.norm(x / 2, p, axis=1)
    assert stats.kstest(radii**dim, "uniform").pvalue > 0.001
    if p < 10:
        marginal = stats.beta(1 / p, (dim - 1) / p + 1)
        assert stats.kstest(np.abs(x[:, 0] / 2) ** p, marginal.cdf).pvalue > 0.001
    np.testing.assert_allclose(jax.jit(lambda x: ball.from_unit(ball.to_unit(x)))(x), x, atol=1e-6)


def test_ball_densities():
    assert uq.Ball(3, 2).pdf([0, 0, 0]) == pytest.approx(3 / (32 * math.pi))
    assert uq.Ball(3, 1, 1, True).pdf([[0.1, 0.1, 0.1], [-0.1, 0, 0]]).tolist() == pytest.approx(
        [6, 0]
    )
    assert uq.Ball(2, 2, math.inf).pdf([[2, -2], [0, 2.1]]).tolist() == pytest.approx([1 / 16, 0])


def test_product_names_and_density(key):
    prior = uq.Product(uq.Box(0, 2), uq.Normal([0, 0]), k=uq.LogBox(1, math.e), v=uq.Ball(2))
    assert prior.names == ("x0", "x1", "x2", "k", "v[0]", "v[1]")
    assert prior.nodes(jax.random.PRNGKey(0), 1e2).shape == (100, 6)
    assert prior.pdf([1, 0, 0, 2, 0, 0]) == pytest.approx(1 / (8 * math.pi**2))


@pytest.mark.parametrize(
    ("make", "density"),
    [
        (lambda p: p, 0.5),
        (lambda p: uq.Truncated(p, upper=[1, np.inf]), 1),
        (lambda p: uq.Mixture([p, uq.Product(a=uq.Box(0, 1), b=0.1)]), 0.75),
        (lambda p: uq.Product(a=uq.Truncated(p.parts[0], where=lambda x: x < 1), b=0.1), 1),
    ],
)
def test_a_number_fixes_an_input(make, density, key):
    prior = make(uq.Product(a=uq.Box(0, 2), b=0.1))
    assert (prior.names, prior.fixed) == (("a", "b"), (False, True))
    x = np.asarray(prior.nodes(key, 256))
    assert (x[:, 1] == 0.1).all()
    np.testing.assert_allclose(prior.pdf([[0.5, 0.1], [0.5, 0.2]]), [density, 0], rtol=1e-3)
    unit = np.asarray(prior.to_unit(x))
    assert (unit[:, 1] == 0.5).all()
    np.testing.assert_allclose(prior.from_unit(unit), x, atol=1e-12)
    assert np.isfinite(prior.unit_log_prob(unit)).all()


@pytest.mark.slow
def test_a_fit_with_a_fixed_input_is_the_fit_without_it(key, tmp_path):
    """The tilt of a uniform law to mean 0.6, with least ∫p², is p(a) = 0.4 + 1.2 a."""
    prior = uq.Product(a=uq.Box(0, 1), b=4.0)
    ensemble = uq.cubature(lambda x: x[:1] * x[1], prior, 64)
    assert len(ensemble.x) == 64
    fit = uq.fit_moments(ensemble, [2.4], lam=1e-8)
    np.testing.assert_allclose(fit.pdf([[0.25, 4], [0.25, 3]]), [0.7, 0], rtol=1e-4)
    draws = np.asarray(fit.sample(key, 2000))
    assert (draws[:, 1] == 4).all()
    assert stats.kstest(draws[:, 0], lambda a: 0.4 * a + 0.6 * a**2).pvalue > 0.01
    overlap = (1.6**1.5 - 0.4**1.5) / 1.8
    assert uq.hellinger(fit, prior, key=key, n=4096) == pytest.approx(
        (1 - overlap) ** 0.5, rel=0.02
    )
    uq.save(tmp_path / "fit.npz", fit)
    assert uq.load(tmp_path / "fit.npz").prior.fixed == (False, True)


def test_float32_nodes_are_finite_and_on_the_support(float32, key):
    prior = uq.Product(uq.Normal(), uq.LogBox(1e-9, 1e9), uq.Ball(30, p=1.5))
    x = prior.nodes(key, 20_000)
    assert x.dtype == np.float32
    assert np.isfinite(prior.log_prob(x)).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: uq.Box(1, 1), "empty: `lower`"),
        (lambda: uq.Box([0, 0], [1, 1, 1]), "`lower` has 2 and `upper` has 3"),
        (lambda: uq.Box(0, np.inf), "`upper` must be finite"),
        (lambda: uq.Box([], []), "`lower` is empty"),
        (lambda: uq.LogBox(0, 1), "`lower` must be positive"),
        (lambda: uq.Normal(0, -1), "`scale`"),
        (lambda: uq.Ball(0), "`dim`"),
        (lambda: uq.Ball(2, p=0), "`p`"),
        (lambda: uq.Ball(2, -1), "`radius`"),
        (lambda: uq.Box([0, 0], 1, names=["a", "a"]), "`names`"),
        (lambda: uq.Product(a=3), "'a'"),
        (lambda: uq.Product(uq.Box(0, 1), b=[1, 2]), "'b'.*one number"),
        (lambda: uq.Product(uq.Box(0, 1), b=np.nan), "`b` must be finite"),
        (lambda: uq.Truncated(uq.Product(uq.Box(0, 1), 4), upper=3), "Nothing of `prior`"),
        (lambda: uq.Mixture([uq.Product(uq.Normal(), b) for b in (1, 2)]), "same values"),
        (lambda: uq.Box(0, 1).sample(0, 5), "`key`"),
        (lambda: uq.Box(0, 1).sample(jax.random.key(0), 2.5), "`n`"),
        (lambda: uq.Box(0, 1).sample(jax.random.key(0), 1e12), "`n` asks for"),
        (lambda: uq.Ball(2).pdf([1, 2, 3]), "`x`"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_sobol_blocks_and_lengths_share_one_sequence(key):
    draw = jax.jit(sobol.sobol, static_argnums=(1, 2))
    whole = draw(key, 3000, 3)
    np.testing.assert_array_equal(draw(key, 1024, 3, 1), whole[1024:2048])
    np.testing.assert_array_equal(draw(key, 5, 3), whole[:5])


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 2e-6)])
def test_special_functions_match_scipy(dtype, tolerance):
    tail = np.geomspace(np.finfo(dtype).epsneg, 0.5, 2000)
    unit = np.concatenate([tail, 1 - tail, np.linspace(0.01, 0.99, 2000)]).astype(dtype)
    expected = stats.norm.ppf(unit.astype(float))
    np.testing.assert_allclose(jax.jit(special.probit)(unit), expected, rtol=tolerance)
    values = np.geomspace(1e-30, 1e30, 5000).astype(dtype)
    np.testing.assert_allclose(
        jax.jit(special.log)(values), np.log(values), rtol=4 * np.finfo(dtype).eps
    )
    assert float(jax.grad(special.probit)(0.8)) == pytest.approx(1 / stats.norm.pdf(0.841621233573))


@pytest.mark.parametrize("dim", [1, 37, 38])
def test_numpys_sobol_points_are_jaxs(dim, key):
    np.testing.assert_array_equal(
        sobol.sobol_in_numpy(key, 300, dim), uq.Box(np.zeros(dim), 1).nodes(key, 300)
    )
    point = qmc.Sobol(dim, scramble=False).fast_forward(2**10 - 1).random(1)[0]
    np.testing.assert_array_equal(sobol._direction_numbers(dim)[9], point * 2**32)
