import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxuq as uq

N = 4096


def flower(v):
    return jnp.linalg.norm(v) / (1 + 0.5 * jnp.cos(5 * jnp.arctan2(v[1], v[0])))


def in_ring(x):
    return (x @ x > 0.25) & (x @ x < 1)


class Gamma(eqx.Module):
    """NumPyro's interface, and like it no guard outside the support."""

    shape: jax.Array

    def sample(self, key, sample_shape=()):
        return -jnp.log(jax.random.uniform(key, (*sample_shape, 2, 3))).sum(-1)

    def log_prob(self, x):
        return (self.shape - 1) * jnp.log(jnp.abs(x)) - x - math.lgamma(3)


SHEAR = np.array([[1e-3, 0], [5e3, 1.0]])
# Each prior's maker, a point, the density there, and the mean.
CASES = {
    "star": (lambda: uq.Star(flower, 2, [1, 2]), [2.4, 2], 1 / (1.125 * math.pi), [1, 2]),
    "thin triangle": (
        lambda: uq.Polytope([[-1, 0], [0, -1], [1, 1]] @ np.linalg.inv(SHEAR), [0, 0, 1]),
        SHEAR @ [0.2, 0.2],
        2e3,
        SHEAR @ [1 / 3, 1 / 3],
    ),
    "half disc": (
        lambda: uq.ConvexBody(lambda x: (x @ x < 1) & (x[1] > 0), [0.9, 0.01]),
        [0, 0.5],
        2 / math.pi,
        [0, 4 / (3 * math.pi)],
    ),
    "quarter ring": (
        lambda: uq.Truncated(uq.Box([-1, -1], 1), 0, where=in_ring),
        [0.5, 0.5],
        16 / (3 * math.pi),
        [14 / (9 * math.pi)] * 2,
    ),
    "mixture": (
        lambda: uq.Mixture([uq.LogNormal([0, 0], 0.5), uq.LogBox([1, 1], math.e)], [3, 1]),
        [1, 1],
        1.5 / math.pi + 0.25,
        [0.75 * math.exp(0.125) + 0.25 * (math.e - 1)] * 2,
    ),
    "external": (lambda: uq.External(Gamma(jnp.array(3.0)), 0), [1, 2], math.exp(-3), [3, 3]),
}


@pytest.mark.parametrize("name", CASES)
def test_density_draws_and_unit_coordinates_agree(name, key):
    make, point, density, mean = CASES[name]
    prior = uq.Product(uq.Box(0, 2), make())
    grid = stats.qmc.Sobol(3, seed=0).random(2**15)

    @jax.jit
    def inspect(prior, x):
        unit, on_grid = prior.to_unit(x), prior.from_unit(grid)
        weights = jnp.exp(prior.unit_log_prob(grid)) / len(grid)
        densities = prior.pdf(jnp.vstack([jnp.array([[1, *point], [1, -9, -9]]), x]))
        return unit, prior.from_unit(unit), weights, on_grid, densities

    x = np.asarray(prior.nodes(key, N))
    unit, back, weights, on_grid, densities = map(np.asarray, inspect(prior, x))
    assert densities[:2] == pytest.approx([density / 2, 0], rel=1e-3)
    assert densities[2:].min() > 0
    assert np.all(np.abs(x.mean(0) - [1, *mean]) < 4 * x.std(0) / math.sqrt(N))
    assert np.all((x >= prior.bounds[0]) & (x <= prior.bounds[1]))
    assert unit.min() >= 0 and unit.max() <= 1
    np.testing.assert_allclose(back / x.std(0), x / x.std(0), atol=1e-6)
    assert weights.sum() == pytest.approx(1, abs=3e-3)
    assert np.all(np.abs(weights @ on_grid - [1, *mean]) < 0.02 * x.std(0))
    squares = (x - x.mean(0)) ** 2
    error = weights @ (on_grid - x.mean(0)) ** 2 - squares.mean(0)
    assert np.all(np.abs(error) < 4 * squares.std(0) / math.sqrt(N))


@pytest.mark.slow
def test_rejection_is_the_same_traced_and_keeps_sobols_accuracy(key):
    ring = CASES["quarter ring"][0]()
    keys = jax.random.split(key, 20)
    x = jax.jit(jax.vmap(lambda prior, k: prior.nodes(k, N), (None, 0)))(ring, keys)
    np.testing.assert_array_equal(x[3], ring.nodes(keys[3], N))
    assert np.std(x.mean(1), 0).max() < 0.25 * x.std() / math.sqrt(N)
    assert float(ring.mass) == pytest.approx(3 * math.pi / 64, rel=1e-3)


def test_bounds_on_independent_inputs_are_exact(key):
    prior = uq.Truncated(uq.Product(uq.Normal(1, 2), k=uq.LogBox(1, 100)), [5, 0], [np.inf, 10])
    laws = stats.truncnorm(2, np.inf, 1, 2), stats.loguniform(1, 10)
    x = np.asarray(prior.nodes(key, 256))
    assert prior.uniform_on_cube and prior.names == ("x0", "k")
    np.testing.assert_allclose(prior.pdf(x), laws[0].pdf(x[:, 0]) * laws[1].pdf(x[:, 1]))
    expected = np.column_stack([law.cdf(column) for law, column in zip(laws, x.T, strict=True)])
    np.testing.assert_allclose(prior.to_unit(x), expected, atol=1e-9)
    assert (np.histogram(expected[:, 0], 256, (0, 1))[0] == 1).all()


def check_simplex(prior, dim, key):
    x = np.asarray(prior.sample(key, 3 * N))
    assert x.min() >= 0 and x.sum(1).max() <= 1
    for share in (x[:, 0], x[:, -1], 1 - x.sum(1)):
        assert stats.kstest(share, stats.beta(1, dim).cdf).pvalue > 0.001
        # Each chain gives one draw in every N.
        assert abs(np.corrcoef(share[N:], share[:-N])[0, 1]) < 0.06
    assert float(prior.log_volume) == pytest.approx(-math.lgamma(dim + 1), abs=0.05)


def test_hit_and_run_in_a_simplex(key):
    prior = uq.Polytope(np.ones(12), 1, lower=0)
    assert prior.chains is not None
    check_simplex(prior, 12, key)


@pytest.mark.slow
def test_hit_and_run_from_a_membership_test(key):
    prior = uq.ConvexBody(lambda x: jnp.append(x > 0, x.sum() < 1), np.full(6, 0.01))
    assert prior.chains is not None
    check_simplex(prior, 6, key)


@pytest.mark.slow
def test_hit_and_run_in_many_dimensions(key):
    prior = uq.Polytope(np.ones(40), 1, lower=0)
    check_simplex(prior, 40, key)
    traced = jax.jit(lambda prior: prior.sample(key, 2 * N))(prior)
    np.testing.assert_allclose(traced, prior.sample(key, 2 * N), atol=1e-6)


@pytest.mark.slow
def test_a_box_with_few_cuts_is_drawn_by_rejection_in_any_dimension(key):
    ordered = uq.Polytope(np.eye(2, 20) - np.eye(2, 20, 1), 0, 0, 1)
    assert ordered.chains is None
    assert float(ordered.log_volume) == pytest.approx(-math.log(6), abs=3e-3)
    np.testing.assert_allclose(ordered.nodes(key, N).mean(0)[:4], [0.25, 0.5, 0.75, 0.5], atol=0.01)


@pytest.mark.slow
def test_float32(float32, key):
    prior = uq.Product(uq.Star(flower, 2, 100), uq.Polytope([1e9, 1e-3], 1, lower=0))
    x = prior.nodes(key, N)
    assert x.dtype == np.float32
    np.testing.assert_allclose(jax.jit(uq.Prior.pdf)(prior, x), 2e6 / (1.125 * math.pi), rtol=1e-3)


def moment(prior, order, powers):
    rule = uq.cubature(lambda x: jnp.prod(jnp.abs(x) ** np.array(powers)), prior, order)
    assert rule.prior is prior and rule.weights.min() > 0
    return float(rule.weights @ rule.u[:, 0])


@pytest.mark.parametrize(
    ("dim", "p", "positive", "order", "tolerance"),
    [
        (4, 2, False, 4, 1e-12),
        (3, 1, True, 4, 1e-12),
        pytest.param(3, 3, False, 20, 1e-6, marks=pytest.mark.slow),
    ],
)
def test_cubature_on_balls_gives_dirichlets_integrals(dim, p, positive, order, tolerance):
    def log_integral(powers):
        return special.gammaln((powers + 1) / p).sum() - math.lgamma(1 + (powers + 1).sum() / p)

    powers = np.array([2, 0, 4, 0][:dim])
    expected = 2**6 * math.exp(log_integral(powers) - log_integral(0 * powers))
    found = moment(uq.Ball(dim, 2, p, positive), order, powers)
    assert found == pytest.approx(expected, rel=tolerance)


def test_cubature_on_products_and_stars():
    prior = uq.Product(
        uq.Box(0, 2), uq.Mixture([uq.Normal(0, 1), uq.Normal(1, 2)]), uq.Truncated(uq.Normal(), 0)
    )
    assert moment(prior, 3, [5, 4, 3]) == pytest.approx(32 / 6 * 38 * 2 * math.sqrt(2 / math.pi))
    # The integral of r⁴ cos²θ / 4 around the flower, over its area.
    assert moment(uq.Star(flower, 2), 32, [2, 0]) == pytest.approx((1.75 + 3 / 128) / 4.5, rel=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: uq.cubature(jnp.sin, uq.Box(np.zeros(10), 1), 10), "10,000,000,000 nodes"),
        (lambda: uq.cubature(jnp.sin, uq.Ball(500), 10), r"about 10\^500"),
        (lambda: uq.cubature(jnp.sin, CASES["external"][0](), 3), "no Gauss rule"),
        (lambda: uq.Star(lambda v: v @ v, 2), "`gauge` must be positive"),
        (lambda: uq.Star(jnp.abs, 2), "`gauge` must return one number"),
        (lambda: uq.Star(flower, 1e3), "limit"),
        (lambda: uq.Polytope([1, 1], 1), "unbounded"),
        (lambda: uq.Polytope([1, 1], -1, lower=0), "empty"),
        (lambda: uq.Polytope([[1, 1], [-1, -1]], [1, -1], lower=0), "no volume"),
        (lambda: uq.Polytope([[1, 1]], [1, 2]), "`b`"),
        (lambda: jax.jit(lambda b: uq.Polytope([1, 1], b, 0))(1.0), "outside `jit`"),
        (lambda: uq.ConvexBody(in_ring, [0, 0]), "`point` must lie inside"),
        pytest.param(
            lambda: uq.ConvexBody(in_ring, [0.7, 0]), "not convex", marks=pytest.mark.slow
        ),
        (lambda: uq.ConvexBody(jnp.sum, [0, 0]), "`contains` must return true or false"),
        (lambda: uq.Truncated(uq.Box(0, 1), 2), "Nothing of `prior`"),
        (lambda: uq.Truncated(uq.Normal(), 9), "too little"),
        (lambda: uq.Truncated(uq.Box([2, 2], 3), where=in_ring), "too little for rejection"),
        (lambda: uq.Mixture([uq.Box(0, 1), uq.Ball(2)]), "equally many"),
        (lambda: uq.Mixture([uq.Box(0, 1)], [-1]), "`weights`"),
        (lambda: uq.External(stats.norm()), "`sample` and `log_prob`"),
        (lambda: uq.External(Gamma(jnp.array(3.0)), 3), "use `Truncated`"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
