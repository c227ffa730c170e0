import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.spatial.distance import cdist

import jaxuq as uq

PRIOR = uq.Box([0, 0], [1, 2])
BOX = uq.Box([0.2, 0.2], [0.6, 1.0])
N = 10_000


def identity(x):
    return x


def random_ensemble(n, prior=PRIOR):
    x = np.asarray(prior.from_unit(np.random.default_rng(n).random((n, 2))))
    return uq.Ensemble(x, x, prior=prior)


@pytest.fixture(scope="module")
def ensemble():
    return random_ensemble(N)


@pytest.fixture(scope="module")
def coarse():
    return random_ensemble(200)


def by_loops(probabilities, bins, volumes):
    masses = np.zeros(len(bins))
    for index, probability in enumerate(probabilities):
        members = bins == index
        masses[members] = probability * volumes[members] / volumes[members].sum()
    return masses


def test_grid_and_voronoi_bins_are_algorithm_1(coarse):
    rng = np.random.default_rng(0)
    u, volumes = np.asarray(coarse.u), rng.random(200)
    samples = rng.beta(2, 3, (500, 2)) * [1, 2]
    weighted = uq.Ensemble(u, u, volumes)
    lower, width = samples.min(0), np.ptp(samples, 0)
    unit, unit_samples = (u - lower) / width, (samples - lower) / width
    inside = ((unit >= 0) & (unit <= 1)).all(1)
    rules = {
        "bins": ([12, 7], lambda z: np.minimum(z * [12, 7], [11, 6]).astype(int) @ [7, 1]),
        "centres": (samples[:60], lambda z: cdist(z, unit_samples[:60]).argmin(1)),
    }
    for name, (value, bin_of) in rules.items():
        probabilities = np.bincount(bin_of(unit_samples)) / 500
        masses = by_loops(probabilities, np.where(inside, bin_of(unit), -1), volumes)
        result = uq.invert(weighted, pd.DataFrame(samples), **{name: value})
        np.testing.assert_allclose(result.weights, masses / masses.sum(), atol=1e-15)
        assert result.lost_mass == pytest.approx(1 - masses.sum()) and result.lost_mass > 0.02


def test_the_default_recovers_the_observed_measure(ensemble):
    cases = [(BOX, [0.4, 0.6], np.array([0.4, 0.8]) / 12**0.5)]
    cases += [(uq.Normal([0.5, 1], [0.1, 0.2]), [0.5, 1], np.array([0.1, 0.2]))]
    for observed, mean, std in cases:
        result = uq.invert(ensemble, observed)
        assert result.lost_mass < 1e-3 and result.weights.sum() == pytest.approx(1)
        np.testing.assert_allclose(result.mean(), mean, atol=0.003)
        np.testing.assert_allclose(result.std(), std, rtol=0.03)
    assert uq.invert(ensemble, BOX).probability(BOX) == pytest.approx(1)


def test_the_default_loses_nothing_that_is_reachable(ensemble):
    # Outputs crowd one corner, so a regular grid has empty bins that the model can reach.
    crowded = uq.Ensemble(ensemble.x, (ensemble.x / PRIOR.upper) ** 8, prior=PRIOR)
    observed = uq.Box([0.01, 0.01], 0.8)
    assert uq.invert(crowded, observed, bins=20).lost_mass > 0.25
    result = uq.invert(crowded, observed)
    assert result.lost_mass < 0.01
    np.testing.assert_allclose(result.weights @ crowded.u, 0.405, atol=0.02)


def test_one_output_with_two_narrow_modes(ensemble):
    rng = np.random.default_rng(0)
    samples = np.r_[rng.normal(0.8, 0.02, 1500), rng.normal(2, 0.05, 500)]
    total = ensemble.x.sum(1)
    result = uq.invert(uq.Ensemble(ensemble.x, total), samples.tolist())
    assert result.weights @ (np.abs(total - 0.8) < 0.08) == pytest.approx(0.75, abs=0.01)
    assert result.weights @ (np.abs(total - 2) < 0.2) == pytest.approx(0.25, abs=0.01)


def nodes(n, dim, seed=0):
    return stats.qmc.Sobol(dim, seed=seed).random(n)


def spreads(result):
    x, weights = np.asarray(result.ensemble.x), np.asarray(result.weights)
    return np.sqrt(np.cov(x.T, aweights=weights, ddof=0).diagonal())


def oscillation(x):
    amplitude, damping, frequency, drift = (x * [2, 0.7, 1.5, 1] + [1, 0.1, 1, 0]).T[..., None]
    ts = np.linspace(0.1, 6, 60)
    curves = amplitude * np.exp(-damping * ts) * np.cos(frequency * ts)
    return curves + drift * (1 - np.exp(-ts / 2))


def principal_components(x):
    curves = oscillation(nodes(1024, 4))
    return oscillation(x) @ np.linalg.svd(curves - curves.mean(0), False)[2][:4].T


@pytest.mark.parametrize("method", [uq.invert, uq.density_ratio])
@pytest.mark.parametrize(
    ("model", "dim", "tolerance"),
    [
        (identity, 4, 0.05),
        (principal_components, 4, 0.15),
        (lambda x: oscillation(x)[:, [0, 17, 27, 40]], 4, 0.15),
        (lambda x: np.c_[x[:, 0], x[:, 1] + 40 * (x[:, 0] - 0.5) ** 2], 2, 0.05),
        (lambda x: np.exp(20 * x), 2, 0.05),
    ],
)
def test_samples_give_their_own_spreads(method, model, dim, tolerance):
    x = nodes(2**15, dim)
    truth = np.random.default_rng(0).beta([8, 4, 10, 6], [8, 10, 6, 4], (200, 4))[:, :dim]
    result = method(uq.Ensemble(x, model(x)), model(truth))
    np.testing.assert_allclose(spreads(result), truth.std(0), rtol=tolerance)
    assert result.doubts == ()


@pytest.mark.parametrize("method", [uq.invert, uq.density_ratio])
@pytest.mark.parametrize("prior", [(uq.LogBox, 1e-3, 1e3), (uq.Box, 0, 100)])
def test_skewed_samples_keep_their_tails(method, prior, float32, key):
    prior = prior[0](*prior[1:])
    x = prior.nodes(key, 20_000)
    for seed in range(3):
        samples = np.random.default_rng(seed).lognormal(0, 1.2, 100)
        result = method(uq.Ensemble(x, x, prior=prior), samples)
        expected = np.quantile(samples, [0.05, 0.5, 0.95], method="hazen")
        np.testing.assert_allclose(result.quantile([0.05, 0.5, 0.95])[:, 0], expected, rtol=0.2)
        assert result.weights.dtype == jnp.float32
        assert np.asarray(result.weights) @ (np.asarray(x)[:, 0] < samples.min()) < 0.01


@pytest.mark.parametrize("observed", ["samples", uq.Normal(0.5, 0.1)])
@pytest.mark.parametrize("layout", ["weighted", "failed", "grid"])
def test_contours_keep_the_prior(observed, layout):
    x, weights = nodes(2**14, 2), None
    if layout == "weighted":
        x[:, 1], weights = x[:, 1] ** 2, x[:, 1].copy()
    elif layout == "grid":
        x = (np.indices((128, 128)).reshape(2, -1).T + 0.5) / 128
    failed = (np.random.default_rng(0).random(len(x)) < 0.04) & (layout == "failed")
    if observed == "samples":
        observed = stats.norm(0.5, 0.1).ppf((np.arange(200) + 0.5) / 200)
    result = uq.invert(uq.Ensemble(x, np.where(failed, np.nan, x[:, 0]), weights), observed)
    assert not np.asarray(result.weights)[failed].any()
    np.testing.assert_allclose(result.mean(), 0.5, atol=0.01)
    np.testing.assert_allclose(spreads(result), [0.1, 12**-0.5], rtol=0.03)


def test_a_measure_nearly_as_wide_as_the_prior_keeps_its_spread():
    x = stats.norm.ppf(nodes(4096, 4))
    result = uq.invert(uq.Ensemble(x, x), uq.Normal([0] * 4, 0.9))
    np.testing.assert_allclose(spreads(result), 0.9, rtol=0.03)


@pytest.mark.parametrize("method", [uq.invert, uq.density_ratio])
def test_matched_samples_agree_with_pdf_sample_jit_and_files(method, key, tmp_path):
    ensemble = uq.push_forward(identity, PRIOR, N, key=key)
    samples = np.random.default_rng(0).normal([0.5, 1], [0.1, 0.2], (200, 2))
    result = method(ensemble, samples)
    np.testing.assert_allclose(result.sample(key, 4000).std(0), result.std(), rtol=0.04)
    ratios = result.pdf(ensemble.x) / PRIOR.pdf(ensemble.x)
    np.testing.assert_allclose(ratios / N, result.weights, rtol=0.02)
    np.testing.assert_allclose(jax.jit(method)(ensemble, samples).weights, result.weights)
    uq.save(tmp_path / "result.npz", result)
    loaded = uq.load(tmp_path / "result.npz", model=identity)
    np.testing.assert_allclose(loaded.pdf(ensemble.x), result.pdf(ensemble.x))


def test_sparse_nodes_are_a_doubt():
    x = nodes(2048, 4)
    result = uq.invert(uq.Ensemble(x, x), np.random.default_rng(0).normal(0.5, 0.1, (200, 4)))
    assert any("widens the spreads" in doubt for doubt in result.doubts)


@pytest.mark.parametrize("dim", [1, 2, 3])
@pytest.mark.parametrize("n", [300, 10_000])
def test_lost_mass_is_right_or_refused(n, dim):
    x = np.random.default_rng(n).random((n, dim))
    ensemble = uq.Ensemble(x, x)
    for lower, upper, lost in ((0.8, 1.2, 0.5), (0.8, 1.05, 0.2), (0.7, 1, 0), (0, 1, 0)):
        box = uq.Box([lower, 0.3, 0.3][:dim], [upper, 0.6, 0.6][:dim])
        try:
            result = uq.invert(ensemble, box, max_lost=0.9)
        except ValueError as error:
            assert "too few" in str(error) and n == 300 and lost == 0.2
        else:
            assert result.lost_mass == pytest.approx(lost, rel=0.25)
            assert any("No output reaches" in doubt for doubt in result.doubts) == (lost > 0)


@pytest.mark.slow
def test_float32_sums_do_not_drift(float32, key):
    x = uq.Box(0, 1).nodes(key, 10**7)
    result = uq.invert(uq.Ensemble(x, x), uq.Box(0.05, 0.95), bins=1)
    assert result.lost_mass == 0
    np.testing.assert_allclose(result.marginal(0, [0, 0.5, 1]).density, 1, rtol=1e-4)
    assert result.probability(lambda x: x[0] < 0.5) == pytest.approx(0.5, abs=1e-4)
    counts = np.histogram(result.resample(key, 10**6), 9, (0.05, 0.95))[0]
    assert stats.chisquare(counts).pvalue > 0.01


def test_many_collinear_outputs(key):
    def curve(x):
        ts = jnp.linspace(0.5, 8, 20)
        return x[2] * (jnp.exp(-x[1] * ts) - jnp.exp(-x[0] * ts))

    curves = uq.push_forward(curve, uq.LogBox([0.5, 0.02, 0.5], [5, 0.3, 5]), 50_000, key=key)
    truth = np.random.default_rng(0).lognormal(np.log([1.5, 0.1, 2]), 0.2, (3000, 3))
    samples = jax.vmap(curve)(truth)
    result = uq.invert(curves, samples)
    np.testing.assert_allclose(result.mean(), truth.mean(0), rtol=0.02)
    np.testing.assert_allclose(result.std(), truth.std(0), rtol=0.1)
    with pytest.raises(ValueError, match="cannot explain the data"):
        uq.invert(curves, 4 * samples)
    with pytest.raises(ValueError, match="`bins` asks for a grid of 100,000,000,000,000,000,000"):
        uq.invert(curves, samples, bins=10)


def test_losses_are_reported_or_refused(ensemble):
    half_out = uq.Box([0.8, 0.2], [1.2, 1.0])
    with pytest.raises(ValueError, match="cannot explain the data: 4.%"):
        uq.invert(ensemble, half_out)
    assert uq.invert(ensemble, half_out, max_lost=0.6).lost_mass == pytest.approx(0.5, abs=0.05)
    chosen = uq.invert(ensemble, half_out, bins=4)
    assert (chosen.lost_mass, chosen.weights.sum()) == pytest.approx((0.5, 1))
    assert "50.0% of the observed mass lost" in str(chosen)
    with pytest.raises(ValueError, match="No output falls"):
        uq.invert(ensemble, uq.Box([3, 3], 4), bins=4)
    with pytest.raises(ValueError, match="Use more nodes"):
        uq.invert(ensemble, uq.Box([0.5, 0.5], 0.5001))


def test_cell_volumes_in_unit_coordinates():
    prior = uq.Product(uq.LogBox(1e-4, 1), uq.Box(0, 50))
    x = np.array(random_ensemble(200, prior).x)
    x[1], x[2] = x[0], [1, 50]
    ensemble = uq.Ensemble(x, x, prior=prior)
    grid = (np.indices((400, 400)).reshape(2, -1).T + 0.5) / 400
    nearest = cdist(grid, prior.to_unit(x)).argmin(1)
    expected = np.bincount(nearest, minlength=200) / len(grid)
    counted, exact = (
        np.array(uq.invert(ensemble, prior, bins=1, volumes=v).weights) for v in (2**17, "exact")
    )
    assert exact[0] == exact[1]
    for volumes in (counted, exact):
        volumes[:2] = volumes[:2].sum(), 0
        np.testing.assert_allclose(volumes, expected, atol=1.5e-4)


def test_exact_volumes_on_a_line_and_a_grid():
    line = uq.invert(uq.Ensemble([4, 0, 1], [0, 0, 0]), uq.Box(-1, 1), bins=1, volumes="exact")
    np.testing.assert_allclose(line.weights, np.array([1.5, 0.5, 2]) / 4)
    np.testing.assert_allclose(line.pdf([0.2, 3, 5]), [0.25, 0.25, 0])
    x = np.indices((3, 3)).reshape(2, -1).T
    square = uq.invert(uq.Ensemble(x, x), uq.Box([0, 0], 2), bins=1, volumes="exact")
    np.testing.assert_allclose(square.weights, np.outer([1, 2, 1], [1, 2, 1]).ravel() / 16)


def test_pdf_integrates_to_one_and_agrees_with_sample(coarse, key):
    u = np.array(coarse.u)
    u[np.abs(u - [0.4, 0.6]).sum(1).argmin()] = np.nan
    result = uq.invert(uq.Ensemble(coarse.x, u, prior=PRIOR), BOX, bins=2)
    grid = (np.indices((256, 256)).reshape(2, -1).T + 0.5) / [256, 128]
    masses = np.asarray(result.pdf(grid)) * 2 / len(grid)
    assert masses.sum() == pytest.approx(1, abs=0.004)
    assert result.pdf(coarse.x[np.isnan(u[:, 0])]) == 0
    cdf = np.append(0, masses.reshape(256, 256).sum(0).cumsum())
    draws = result.sample(key, 4000)[:, 1]
    assert stats.kstest(draws, lambda b: np.interp(b, np.arange(257) / 128, cdf)).pvalue > 0.01


def test_one_result_is_the_prior_of_the_next(ensemble, key):
    first = uq.invert(
        uq.Ensemble(ensemble.x, ensemble.x[:, 0], prior=PRIOR), uq.Box(0.2, 0.6), bins=1
    )
    second = uq.invert(
        uq.push_forward(lambda x: x[1], first, 4000, key=key), uq.Box(0.2, 1), bins=1
    )
    assert second.probability(BOX) > 0.98
    assert second.pdf([0.4, 0.6]) == pytest.approx(1 / 0.32, rel=0.03)
    assert uq.hellinger(second, BOX, n=4096, key=key, squared=True) < 0.04


def test_under_jit_and_vmap(ensemble):
    def mean(shift):
        return uq.invert(ensemble, uq.Box(BOX.lower + shift, BOX.upper + shift)).mean()

    shifts = jnp.array([0.0, 0.3])
    np.testing.assert_allclose(jax.jit(jax.vmap(mean))(shifts), [mean(s) for s in shifts])


def test_float32_with_a_large_offset(float32, key):
    x = np.random.default_rng(0).random((N, 2))
    result = uq.invert(uq.Ensemble(x, 1e-12 * (x + 100)), uq.Normal([100.5e-12] * 2, 1e-13))
    assert result.weights.dtype == jnp.float32 and result.lost_mass < 1e-3
    np.testing.assert_allclose(result.std(), 0.1, rtol=0.04)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"observed": uq.Box(0, 1)}, "`observed` has 1 dimensions"),
        ({"observed": [0.5, 0.5]}, "`observed` must have one row for each sample"),
        ({"observed": [[0.5, 0.5]]}, "two different samples"),
        ({"observed": [[0.5, np.nan]]}, "`observed` must be finite"),
        ({"observed": []}, "`observed` is empty"),
        ({"bins": 0}, "`bins`"),
        ({"bins": [1, 2, 3]}, "`bins` has 3 values"),
        ({"bins": 2, "centres": 2}, "not both"),
        ({"volumes": "voronoi"}, "`volumes`"),
    ],
)
def test_bad_arguments_are_named(coarse, options, message):
    with pytest.raises(ValueError, match=message):
        uq.invert(coarse, **{"observed": BOX, **options})
