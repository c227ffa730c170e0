import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxuq as uq
from jaxuq.inversion.cells import CellDensity

POINTS = 2**14
PRIOR = uq.Box([-1, 0], [1, 5])


def identity(x):
    return x


@pytest.fixture(scope="module")
def ensemble():
    return uq.push_forward(identity, PRIOR, 4096, key=jax.random.key(1))


@pytest.mark.parametrize(
    ("a", "b", "squared", "variation"),
    [
        (PRIOR, uq.Box([0, 1], [4, 9]), 1 - 4 / math.sqrt(320), 1 - 4 / 32),
        (PRIOR, PRIOR, 0, 0),
        (PRIOR, uq.Box([7, 0], [8, 1e-6]), 1, 1),
        (PRIOR, uq.Box([0, 1], [0.01, 1.01]), 1 - math.sqrt(1e-5), 1 - 1e-5),
        (uq.Ball(2, 3), uq.Box([-3, -3], 3), 1 - math.sqrt(math.pi / 4), 1 - math.pi / 4),
        (
            uq.Normal([0, 0], [1e-3, 50]),
            uq.Normal([1e-3, 0], [1e-3, 50]),
            1 - math.exp(-1 / 8),
            2 * stats.norm.cdf(0.5) - 1,
        ),
    ],
)
def test_closed_forms(a, b, squared, variation, key):
    assert uq.hellinger(a, b, n=POINTS, key=key) ** 2 == pytest.approx(squared, abs=3e-3)
    assert uq.total_variation(a, b, n=POINTS, key=key) == pytest.approx(variation, abs=3e-3)


def test_hellinger_bounds_total_variation(ensemble, key):
    rng = np.random.default_rng(0)
    for _ in range(25):
        a = uq.Normal(rng.normal([0, 2], 0.5), rng.lognormal(0, 0.7, 2))
        b = uq.invert(ensemble, uq.Box(rng.uniform(-1, 0, 2), rng.uniform(0.5, 5, 2)), bins=4)
        distance = uq.hellinger(a, b, n=POINTS, key=key)
        variation = uq.total_variation(a, b, n=POINTS, key=key)
        assert 0 <= distance**2 <= variation <= min(1, math.sqrt(2) * distance)


@pytest.mark.slow
def test_the_standard_error_matches_the_scatter(key):
    a, b = uq.Ball(2, 3), uq.Box([-3, -3], 3)
    for distance in (uq.hellinger, uq.total_variation):
        keys = jax.random.split(key, 300)
        values, errors = np.array([distance(a, b, n=POINTS, key=k, error=True) for k in keys]).T
        assert errors.mean() == pytest.approx(values.std(), rel=0.25)


@pytest.mark.parametrize("share", [0.2, 0.002])
def test_jit_gives_the_eager_distance_or_an_error(ensemble, share, key):
    # Weight on scattered nodes leaves few of the points on the result.
    chosen = np.random.default_rng(0).random(4096) < share
    scattered = CellDensity(ensemble, jnp.asarray(chosen / chosen.sum()))
    eager = uq.hellinger(scattered, PRIOR, n=POINTS, key=key)
    assert eager**2 == pytest.approx(1 - chosen.mean() ** 0.5, abs=0.02)
    jitted = jax.jit(lambda result: uq.hellinger(result, PRIOR, n=POINTS, key=key))
    if share > 0.1:
        assert jitted(scattered) == pytest.approx(float(eager), rel=1e-12)
    else:
        with pytest.raises(Exception, match="Too few evaluation points"):
            jitted(scattered).block_until_ready()


def test_points_and_densities_can_be_reused(ensemble, key):
    box = uq.Box([0, 1], [1, 3])
    result = uq.invert(ensemble, box, bins=4)
    points = uq.evaluation_points(result, box, n=POINTS, key=key)
    fresh = uq.hellinger(result, box, n=POINTS, key=key)
    assert uq.hellinger(result, box, points=points) == fresh
    assert uq.hellinger(result, points.weigh(lambda x: 7 * box.pdf(x))) == pytest.approx(fresh)
    others = uq.evaluation_points(result, box, n=POINTS, key=jax.random.key(5))
    with pytest.raises(ValueError, match="same points"):
        uq.hellinger(others.weigh(result), points.weigh(box))
    with pytest.raises(ValueError, match="No evaluation point"):
        uq.hellinger(result, uq.Box([7, 7], 8), points=points)


def test_across_methods(ensemble, key):
    # The least-norm density with this mean is linear: (1 + 0.6 x₀) / 10.
    fit = uq.fit_moments(ensemble, [0.2, 2.5], lam=0)
    expected = 1 - (1.6**1.5 - 0.4**1.5) / 1.8
    bare = uq.fit_moments(uq.Ensemble(ensemble.x, ensemble.u), [0.2, 2.5], lam=0)
    for a, b in itertools.product((fit, bare), (PRIOR, uq.invert(ensemble, PRIOR, bins=4))):
        distance = uq.hellinger(a, b, n=POINTS, key=key, squared=True)
        assert distance == pytest.approx(expected, rel=0.06 if a is bare else 0.01)


@pytest.mark.slow
def test_the_squared_distance_between_fits_under_every_transformation(ensemble, key):
    other = uq.fit_moments(ensemble, [0.0, 2.5], lam=0)

    def distance(mean):
        fit = uq.fit_moments(ensemble, jnp.array([mean, 2.5]), lam=0)
        return uq.hellinger(fit, other, n=POINTS, key=key, squared=True)

    def exact(mean):
        return 1 - ((1 + 3 * mean) ** 1.5 - (1 - 3 * mean) ** 1.5) / (9 * mean)

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(distance)))(jnp.array([0.0, 0.2]))
    np.testing.assert_allclose(values, [0, exact(0.2)], rtol=0.01, atol=1e-12)
    np.testing.assert_allclose(slopes, [0, jax.grad(exact)(0.2)], rtol=0.01, atol=1e-7)


def test_derivatives_on_fixed_points_where_a_density_vanishes(ensemble, key):
    points = uq.evaluation_points(PRIOR, n=2048, key=key)

    def distance(mean):
        fit = uq.fit_moments(ensemble, jnp.array([mean, 2.5]), lam=0)
        return uq.hellinger(fit, uq.Box([-1, 0], [0.5, 4]), points=points, squared=True)

    difference = (distance(0.6 + 1e-6) - distance(0.6 - 1e-6)) / 2e-6
    assert jax.jit(jax.jacfwd(distance))(0.6) == pytest.approx(float(difference), rel=1e-3)


@pytest.mark.slow
def test_between_push_forwards(key):
    ensemble = uq.push_forward(jnp.sum, uq.Normal([0, 0], 2), 2**14, key=key)
    a, b = (uq.invert(ensemble, uq.Normal(loc, 1), bins=60) for loc in (0, 1))
    distance = uq.hellinger(uq.output_density(a), uq.output_density(b), n=POINTS, key=key)
    assert distance**2 == pytest.approx(1 - math.exp(-1 / 8), rel=0.02)
    gap = uq.output_density(b, lambda x: x[0] - x[1])
    assert uq.hellinger(gap, uq.Normal(0, 8**0.5), n=POINTS, key=key) < 0.02


def test_discrepancy_is_kuipers_statistic_on_a_line():
    a, b = np.random.default_rng(0).normal([[0], [0.3]], 1, (2, 300)).round(1)
    sides = (stats.ks_2samp(a, b, alternative=side).statistic for side in ("less", "greater"))
    assert uq.discrepancy(a, b) == pytest.approx(sum(sides))


def test_point_set_metrics_against_their_definitions():
    rng = np.random.default_rng(0)
    subsets = np.array(list(itertools.product([0, 1], repeat=5)))
    for _ in range(20):
        x, y = rng.integers(0, 5, (2, 5, 2)) / 8
        p, q = rng.dirichlet(np.ones(5), 2)
        both = np.vstack([x, y])
        distances = np.linalg.norm(both[:, None] - both, axis=2)
        excesses = [abs((row <= r) @ np.r_[p, -q]) for row in distances for r in row]
        assert uq.discrepancy(x, y, weights=(p, q)) == pytest.approx(max(excesses))
        cross = distances[:5, 5:]
        least = min(
            max(r, (subsets @ p - (subsets @ (cross <= r) > 0) @ q).max())
            for r in np.append(cross, 0)
        )
        assert uq.prokhorov(x, y, weights=(p, q)) == pytest.approx(least, abs=1e-8)
    assert (uq.prokhorov(x, x), uq.prokhorov([0], [7]), uq.prokhorov([0], [0.25])) == (0, 1, 0.25)


def test_limits_and_bad_arguments(ensemble, key):
    with pytest.raises(ValueError, match="4,096 × 4,096"):
        uq.prokhorov(ensemble, ensemble)
    with pytest.raises(ValueError, match="limit is 20,000"):
        uq.discrepancy(np.arange(60_000).reshape(-1, 2), ensemble)
    with pytest.raises(ValueError, match="`b` has 1 inputs"):
        uq.hellinger(PRIOR, uq.Box(0, 1), key=key)
    with pytest.raises(ValueError, match="order their inputs differently"):
        uq.hellinger(PRIOR, uq.Box([0, 0], 1, names=["x1", "x0"]), key=key)
    with pytest.raises(TypeError, match="`a` must be a result or a prior"):
        uq.total_variation([1, 2], PRIOR, key=key)
    with pytest.raises(TypeError, match="`key`"):
        uq.hellinger(PRIOR, PRIOR)


def test_doubling_stops_when_solutions_agree(key):
    def solve(ensemble):
        return uq.invert(ensemble, uq.Box([-0.7, 1], [0.6, 4.2]), bins=1)

    options = {"key": key, "n": 1024, "max_n": 4096}
    run = uq.double_until_stable(solve, identity, PRIOR, tolerance=0.01, throw=False, **options)
    assert run.sizes == (1024, 2048, 4096) and not run.converged
    assert run.distances[1] < run.distances[0]
    assert len(np.unique(run.result.ensemble.x[:, 0])) == 4096
    early = uq.double_until_stable(solve, identity, PRIOR, tolerance=run.distances[0], **options)
    assert early.converged and early.sizes == (1024, 2048)
    with pytest.raises(RuntimeError, match="still moves"):
        uq.double_until_stable(solve, identity, PRIOR, tolerance=0.01, **options)
