"""Inverting noisy readings, judged by the known inputs of the specimens."""

import jax
import numpy as np
import pytest
from simulators import LOWER, TIMES, UPPER, ringing, specimens

import jaxuq as uq

slow = pytest.mark.slow


def runs(function, prior, n):
    x = np.asarray(prior.nodes(jax.random.key(0), n), float)
    return uq.Ensemble(x, function(x), prior=prior, max_dropped=0.5)


def read(u, noise, seed=0):
    return u + noise * np.random.default_rng(seed).normal(size=u.shape)


def assert_recovers(result, x, tolerance=0.15):
    np.testing.assert_allclose(result.std(), x.std(0), rtol=tolerance, atol=1e-6)
    assert np.all(abs(result.mean() - x.mean(0)) <= tolerance * x.std(0) + 1e-6)


@slow
def test_noisy_time_series_give_the_specimens_spreads(float32, tmp_path):
    x, ensemble = (
        specimens(np.random.default_rng(0), 200),
        runs(ringing, uq.Box(LOWER, UPPER), 1024),
    )
    result = uq.invert(ensemble, read(ringing(x), 0.25), noise=0.25)
    assert_recovers(result, x)
    assert not result.doubts and result.noise_ratio == pytest.approx(1, abs=0.03)
    uq.save(tmp_path / "result.npz", result)
    assert str(uq.load(tmp_path / "result.npz")) == str(result)


@slow
@pytest.mark.parametrize(("seed", "noise"), [*enumerate([0, 0.01, 0.05, 0.1, 0.25])])
def test_at_any_noise(seed, noise, float32, key):
    x = specimens(np.random.default_rng(seed + 1), 200)
    y = read(ringing(x), noise, seed + 100)
    result = uq.invert(runs(ringing, uq.Box(LOWER, UPPER), 1024), y, noise=noise)
    assert_recovers(result, x, 0.15 if noise > 0.1 else 0.05)
    np.testing.assert_allclose(result.sample(key, 2000).std(0), x.std(0), rtol=0.15)
    quantiles = np.quantile(
        np.asarray(result.ensemble.x),
        0.25,
        0,
        weights=np.asarray(result.ensemble.weights),
        method="inverted_cdf",
    )
    np.testing.assert_allclose((quantiles - LOWER) / (UPPER - LOWER), 0.25, atol=0.02)


@slow
def test_noise_as_wide_as_the_population_is_taken_out():
    x = np.random.default_rng(1).normal(0.5, 0.08, (2000, 2))
    result = uq.invert(runs(lambda x: x, uq.Box([0, 0], 1), 64), read(x, 0.08), noise=0.08)
    assert_recovers(result, x, 0.07)


@slow
@pytest.mark.parametrize("noise", [1e-4, 0.05])
def test_the_prior_is_kept_along_contours(noise):
    def product(x):
        return x[:, :1] * x[:, 1:] * np.exp(-TIMES[::6] / 3)

    # Under a uniform prior on [a, b]², log x₀ is uniform along a contour x₀x₁ = c.
    rng = np.random.default_rng(1)
    c = rng.normal(1, 0.1, 2000)
    first = np.exp(rng.uniform(np.log(c / 2), np.log(2)))
    x = np.stack([first, c / first], 1)
    result = uq.invert(
        runs(product, uq.Box([0.2, 0.2], 2), 256), read(product(x[:300]), noise), noise=noise
    )
    assert_recovers(result, x)
    assert uq.predict(result).std()[0] == pytest.approx(product(x[:300])[:, 0].std(), rel=0.05)


@slow
def test_two_subpopulations_stay_apart():
    x = specimens(np.random.default_rng(1), 200)
    x = x.mean(0) + (x - x.mean(0)) / 3
    x[:70, 2] -= 0.6
    result = uq.invert(runs(ringing, uq.Box(LOWER, UPPER), 256), read(ringing(x), 0.1), noise=0.1)
    assert result.probability(lambda x: x[2] < 1.65) == pytest.approx(0.35, abs=0.02)
    assert result.probability(lambda x: abs(x[2] - 1.65) < 0.08) < 0.02


@slow
def test_relative_noise_gaps_a_normal_prior_and_a_fixed_input():
    def decay(x):
        return x[:, 2:] * x[:, 1:2] * np.exp(-x[:, :1] * TIMES[::6])

    rng, prior = np.random.default_rng(1), uq.Product(uq.LogNormal([-1, 0], 0.7), dose=2.0)
    x = np.c_[np.exp(rng.normal([-0.7, 0.3], 0.25, (300, 2))), np.full(300, 2)]
    y = read(decay(x), 0.2 * decay(x))
    y[rng.random(y.shape) < 0.3] = np.nan
    assert_recovers(uq.invert(runs(decay, prior, 256), y, relative_noise=0.2), x, 0.1)


@slow
def test_many_runs_some_failed_and_specimens_out_of_reach():
    def fails(x):
        return np.where(x[:, 2:3] < 1.15, np.nan, ringing(x))

    x, ensemble = specimens(np.random.default_rng(1), 200), runs(fails, uq.Box(LOWER, UPPER), 8000)
    x[:40, 0] = 3.6
    y = read(ringing(x), 0.05)
    with pytest.raises(ValueError, match="no input fits 20% of the specimens"):
        uq.invert(ensemble, y, noise=0.05)
    result = uq.invert(ensemble, y, noise=0.05, max_lost=0.5)
    assert result.lost_mass == pytest.approx(0.2)
    assert result.dropped_mass == pytest.approx(0.1, abs=0.01)
    assert_recovers(result, x[40:], 0.05)


@slow
def test_misstated_noise_and_too_few_runs_are_reported():
    prior, y = uq.Box(LOWER, UPPER), read(ringing(specimens(np.random.default_rng(1), 100)), 0.05)
    ensemble = runs(ringing, prior, 128)
    with pytest.raises(ValueError, match="miss by 2.5 times the noise"):
        uq.invert(ensemble, y, noise=0.02)
    assert "times the stated noise" in uq.invert(ensemble, y, noise=0.1).doubts[0]
    with pytest.raises(ValueError, match="runs are too few"):
        uq.invert(runs(ringing, prior, 20), y, noise=0.05)


@pytest.mark.parametrize(
    ("observed", "options", "message"),
    [
        (np.eye(2), {"noise": -1}, "`noise` must not be negative"),
        (np.eye(2), {"relative_noise": [1, 2, 3]}, "`relative_noise` has 3 values"),
        (np.eye(2), {"noise": 1, "bins": 3}, "do not go with noise"),
        (np.eye(3), {"noise": 1}, "2 columns"),
        ([[1, 2], [np.nan, np.nan]], {"noise": 1}, "two or more specimens"),
        ([[1, 2], [np.inf, 1]], {"noise": 1}, "none infinite"),
        (None, {"noise": 1}, "a row for each specimen"),
    ],
)
def test_bad_input(observed, options, message):
    square = uq.Box([0, 0], 1)
    with pytest.raises((TypeError, ValueError), match=message):
        uq.invert(
            runs(lambda x: x, square, 32), square if observed is None else observed, **options
        )
