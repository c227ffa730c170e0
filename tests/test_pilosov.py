import jax
import numpy as np
import pytest

import jaxuq as uq
from jaxuq.problems import heat_rod, skewed_maps


def test_the_maps_have_the_stated_skewness_and_keep_volumes():
    matrices = np.array([np.pad(c.matrix, ((0, 0), (0, 3)))[:, :3] for c in skewed_maps.table()])
    np.testing.assert_allclose(uq.skewness(matrices), [1, 1, 1, 1, 2, 4, 1, 2, 4])
    np.testing.assert_allclose(uq.scaling(matrices), 1)


@pytest.mark.slow
def test_one_size_of_every_published_column(key):
    ratios = [
        skewed_maps.study(column.matrix, key, [1600], 30, 2**14).mean() / column.published[3]
        for column in skewed_maps.table()
    ]
    np.testing.assert_allclose(ratios, 1, atol=0.12)
    assert np.mean(ratios) == pytest.approx(1, abs=0.04)


def test_the_reference_is_the_solution_on_the_grid(key):
    matrix, prior = skewed_maps.shear(4), skewed_maps.prior()
    x = (np.indices((200, 200)).reshape(2, -1).T + 0.5) / 200
    solution = uq.invert(
        uq.Ensemble(x, x @ matrix.T, prior=prior), skewed_maps.observed(matrix), bins=1
    )
    points = uq.evaluation_points(prior, n=2**14, key=key)
    assert uq.hellinger(solution, skewed_maps.reference(matrix, points)) < 1e-6


@pytest.mark.slow
def test_every_published_entry():
    columns, keys = skewed_maps.table(), jax.random.split(jax.random.key(0), 9)
    ratios = [
        skewed_maps.study(column.matrix, key).mean(1) / column.published
        for column, key in zip(columns, keys, strict=True)
    ]
    np.testing.assert_allclose(ratios, 1, atol=0.12)
    assert np.mean(ratios) == pytest.approx(1, abs=0.04)


@pytest.mark.slow
def test_the_rod(key):
    ensemble = uq.push_forward(heat_rod.model(), heat_rod.prior(), 1024, key=key)
    J = uq.jacobians(ensemble)
    for name, expected in (("a", (1.09, 1.99)), ("b", (1.52, 2.12))):
        rows = J[:, np.array(heat_rod.MAPS[name])]
        found = uq.skewness(rows, average=True), uq.scaling(rows, average=True, unit_rows=True)
        np.testing.assert_allclose(found, expected, rtol=0.03)

    # With equal halves, each cosine mode of the source heats and decays by itself.
    grid, waves = (np.arange(2000) + 0.5) / 2000, np.pi * np.arange(60)
    source = np.cos(np.outer(waves, grid)) @ (50 * np.exp(-((grid - 0.5) ** 2) / 0.05)) / 1000
    rates = 0.1 * waves[1:] ** 2 / 2.25
    gains = np.r_[0.25, (np.exp(-rates / 2) - np.exp(-rates)) / rates] / 2.25
    series = (source * gains) @ np.cos(np.outer(waves, heat_rod.SENSORS))
    equal = uq.push_forward(ensemble.model, np.full((1024, 2), 0.1))
    np.testing.assert_allclose(equal.u[0], series, rtol=2e-3)
