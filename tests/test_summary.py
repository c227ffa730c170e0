import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxuq as uq

LEVELS = np.array([2.0, 6.0, 9.0, 8.0, 6.0, 4.0, 2.0, 0.8])


def test_large_samples_get_the_textbook_errors():
    summary = uq.Summary([1, 5, 9], pd.Series([2.0, 0.1, 3.0]), 1e7)
    sd = np.array([2.0, 0.1, 3.0])
    np.testing.assert_allclose(summary.target, [1, 5, 9, *sd**2])
    expected = np.concatenate([sd, sd**2 * np.sqrt(2)]) / np.sqrt(1e7)
    np.testing.assert_allclose(summary.sigma, expected, rtol=1e-4)
    assert summary.labels[4] == "variance of readout 1"
    assert summary.readout.tolist() == [0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize("n", [2, 3, 5, 10, 30])
def test_one_readout_gets_students_interval(n):
    half_width = stats.norm.ppf(0.975) * uq.Summary(3.0, 2.0, n).sigma[0]
    assert half_width == pytest.approx(stats.t.ppf(0.975, n - 1) * 2 / np.sqrt(n), rel=0.12)


@pytest.mark.parametrize("n", [4, 10])
@pytest.mark.parametrize("scatter", [0.0, 0.3, 1.0])
def test_small_groups_give_a_chi_square_near_one_a_column(n, scatter):
    rng = np.random.default_rng(n)
    sd = 0.3 * LEVELS * np.exp(scatter * rng.normal(size=(2000, 8)))
    readings = rng.normal(LEVELS, sd, (n, 2000, 8))
    summaries = jax.vmap(lambda m, s: uq.Summary(m, s, n))(
        readings.mean(0), readings.std(0, ddof=1)
    )
    errors = summaries.target - np.hstack([0 * sd + LEVELS, sd**2])
    z = errors / summaries.sigma
    assert 0.9 < (z[:, :8] ** 2).mean() < 1.1
    assert 0.5 < np.median((z**2).mean(1)) < 1.1
    textbook = np.hstack([summaries.sd / np.sqrt(n), summaries.sd**2 * np.sqrt(2 / (n - 1))])
    alarms = [np.mean((v**2).sum(1) > stats.chi2.ppf(0.999, 16)) for v in (z, errors / textbook)]
    print(f"n = {n}, factor {np.exp(scatter):.3g}: {alarms[0]:.0%} against {alarms[1]:.0%}")
    assert alarms[0] < alarms[1] / 3


def test_columns_average_to_the_statistics_of_noisy_readings():
    rng = np.random.default_rng(0)
    u = np.exp(rng.multivariate_normal([1, 1.2], [[0.09, 0.07], [0.07, 0.16]], 200_000))
    y = u + np.hypot(0.5, 0.2 * u) * rng.normal(size=u.shape)
    summary = uq.Summary(
        y.mean(0),
        y.std(0, ddof=1),
        len(y),
        0.5,
        relative_noise=0.2,
        quantiles={0.1: np.quantile(y, 0.1, axis=0)},
        fractions={4: (y > 4).mean(0)},
        correlations={(0, 1): np.corrcoef(y.T)[0, 1]},
    ).aligned(None, 2)
    z = (summary.features(u).mean(0) - summary.target) / summary.sigma
    assert len(z) == 9
    assert np.abs(z).max() < 3.5
    assert summary.labels[-1] == "correlation of readout 0 and readout 1"


def test_groups_of_one_and_zero_spreads_borrow_from_the_others():
    sd = 0.2 * LEVELS
    sd[[1, 5]] = np.nan, 0
    summary = uq.Summary(LEVELS, sd, [50, 1, 50, 50, 50, 50, 50, 50])
    assert "variance of readout 1" not in summary.labels
    assert summary.sigma[1] == pytest.approx(0.2 * LEVELS[1], rel=0.15)
    assert summary.sigma[5] == pytest.approx(0.2 * LEVELS[5] / np.sqrt(50), rel=0.15)
    assert "-" in str(summary).splitlines()[2]


def test_the_floor_holds_when_n_is_huge():
    summary = uq.Summary([10, 20], [2, 3], 1e8, error_floor=(0.04, 0.1))
    np.testing.assert_allclose(summary.sigma, [0.4, 0.8, 0.4, 0.9])
    np.testing.assert_allclose(uq.Summary([10, 20], 0, 5, error_floor=0.1).sigma[:2], [1, 2])


def test_replicates_scatter_by_the_standard_errors(key):
    summary = uq.Summary(LEVELS, 0.3 * LEVELS, 10)
    replicates = jax.vmap(summary.resampled)(jax.random.split(key, 20_000))
    np.testing.assert_allclose(replicates.target.mean(0), summary.target, rtol=0.02)
    np.testing.assert_allclose(replicates.target.std(0), summary.sigma, rtol=0.05)
    np.testing.assert_allclose(replicates.sd**2, replicates.target[:, 8:])


@pytest.mark.slow
def test_a_summary_differentiates_with_traced_sizes():
    def misfit(mean, sd, n):
        summary = uq.Summary(mean, sd, n, fractions={2: 0.5})
        z = (summary.features(jnp.ones((2, 3))).mean(0) - summary.target) / summary.sigma
        return (z**2).sum()

    mean, sd, n = np.array([[1.5, 2, 4], [0.4, 0, 1], [5, 1, 9]])
    gradient = jax.jit(jax.grad(misfit, (0, 1)))(mean, sd, n)
    assert np.isfinite(gradient).all()
    step = np.array([1e-6, 0, 0])
    slope = (misfit(mean, sd + step, n) - misfit(mean, sd - step, n)) / 2e-6
    assert gradient[1][0] == pytest.approx(float(slope), rel=1e-5)


def test_float32_at_small_scales(float32):
    small = uq.Summary(1e-9 * LEVELS, 3e-10 * LEVELS, 10)
    plain = uq.Summary(LEVELS, 0.3 * LEVELS, 10)
    assert small.sigma.dtype == np.float32
    np.testing.assert_allclose(small.sigma / small.target, plain.sigma / plain.target, rtol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: uq.Summary([], [], 3), "`mean` is empty"),
        (lambda: uq.Summary([1, np.nan, 2], 1, 3), "`mean`"),
        (lambda: uq.Summary([1, 2, 3], [1, np.nan, 1], 3), "`sd`"),
        (lambda: uq.Summary([1, 2, 3], -1, 3), "`sd`"),
        (lambda: uq.Summary([1, 2, 3], [1, 1], 3), "`sd` has 2 values"),
        (lambda: uq.Summary([1, 2, 3], 1, 0), "`n`"),
        (lambda: uq.Summary([1, 2, 3], 1, 3, -1), "`noise`"),
        (lambda: uq.Summary([1, 2, 3], 0, 3), "no spread"),
        (lambda: uq.Summary([1, 2, 3], 1, 3, quantiles=[0.5]), "`quantiles`"),
        (lambda: uq.Summary([1, 2, 3], 1, 3, quantiles={50: 1}), "`quantiles`"),
        (lambda: uq.Summary([1, 2, 3], 1, 3, correlations={(0, 3): 0.1}), "`correlations`"),
        (lambda: uq.Summary([1, 2, 3], 1, 3).aligned(None, 4), "3 readouts, but the model has 4"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
