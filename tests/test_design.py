import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxuq as uq
from jaxuq.problems.skewed_maps import rotation, shear


def by_svd(J):
    """Skewness and scaling of each Jacobian."""
    U, s, _ = np.linalg.svd(J, full_matrices=False)
    inverse_heights = np.linalg.norm(U / s[..., None, :], axis=-1)
    return (np.linalg.norm(J, axis=-1) * inverse_heights).max(-1), 1 / s.prod(-1)


def all_subsets(J, size, weights=None):
    subsets = np.array(list(itertools.combinations(range(J.shape[1]), size)))
    return subsets, *(1 / np.average(1 / v, 0, weights) for v in by_svd(J[:, subsets]))


@pytest.fixture(scope="module")
def J():
    rng = np.random.default_rng(0)
    return rng.normal(size=(20, 4)) + 0.5 * rng.normal(size=(30, 20, 4))


@pytest.mark.parametrize("shape", [(7, 1, 3), (2, 4, 3, 3), (3, 10, 12)])
def test_local_values_match_the_svd(shape):
    J = np.random.default_rng(0).normal(size=shape)
    np.testing.assert_allclose([uq.skewness(J), uq.scaling(J)], by_svd(J), rtol=1e-10)


def test_closed_forms():
    assert uq.skewness(shear(4) @ rotation(0.3)) == pytest.approx(4)
    assert uq.skewness(rotation(0.3) @ shear(2)) == pytest.approx(1.157, abs=1e-3)
    assert uq.skewness(shear(1e10) * [[1e-200], [1e200]]) == pytest.approx(1e10)
    assert uq.skewness([[1, 2], [2, 4]]) == uq.scaling([[1, 2], [0, 0]]) == np.inf
    assert uq.scaling([[3, 1], [0, 5]], unit_rows=True) == pytest.approx(4 / 3)
    J = np.stack([shear(1), shear(4), np.zeros((2, 2))])
    assert uq.skewness(J, average=True) == pytest.approx(3 / 1.25)
    assert uq.skewness(J, average="arithmetic", weights=[1, 2, 0]) == pytest.approx(3)


def test_skewness_under_every_transformation():
    def skewness(t):
        return uq.skewness(jnp.array([[1, 0], [t, 1]]))

    def with_singular(t):
        return uq.skewness(jnp.array([[[1, 0], [t, 1]], [[t, t], [0, 0]]]), average=True)

    ts = jnp.array([0.0, 0.5, 3])
    slopes = ts / jnp.sqrt(1 + ts**2)
    np.testing.assert_allclose(jax.jit(jax.vmap(jax.jacfwd(skewness)))(ts), slopes, atol=1e-12)
    np.testing.assert_allclose(
        jax.jit(jax.vmap(jax.grad(with_singular)))(ts), 2 * slopes, atol=1e-12
    )


@pytest.mark.parametrize("size", [2, 3, 4])
def test_the_search_matches_a_loop_of_svds(J, size):
    weights = np.linspace(0, 1, len(J))
    subsets, skewness, scaling = all_subsets(J, size, weights)
    best = np.argsort(skewness**0.7 * scaling**0.3)[:20]
    found = uq.select_qois(J, size, by=0.3, weights=weights, keep=20)
    np.testing.assert_array_equal(found.indices, subsets[best])
    np.testing.assert_allclose(found[1:3], [skewness[best], scaling[best]], rtol=1e-10)


def test_pareto_front_and_greedy_search(J):
    subsets, skewness, scaling = all_subsets(J, 3)
    beaten = ((skewness[:, None] > skewness) & (scaling[:, None] > scaling)).any(1)
    front = np.flatnonzero(~beaten)[np.argsort(skewness[~beaten])]
    assert len(front) > 1
    np.testing.assert_array_equal(uq.select_qois(J, 3, by="pareto").indices, subsets[front])
    subsets, skewness, _ = all_subsets(J, 4)
    greedy = uq.select_qois(J, 4, search="greedy")
    assert not greedy.exhaustive
    np.testing.assert_array_equal(greedy.indices[:3], subsets[skewness.argsort()[:3]])


def test_nearly_parallel_qois_are_still_ranked(J):
    narrow = J * [1, 1e-9, 1e-9, 1e-9]
    subsets, skewness, _ = all_subsets(narrow, 2)
    np.testing.assert_array_equal(
        uq.select_qois(narrow, 2, keep=3).indices, subsets[skewness.argsort()[:3]]
    )


@pytest.mark.parametrize("average", ["harmonic", "arithmetic"])
def test_constant_and_repeated_qois_rank_last(J, average):
    J = J.copy()
    J[:, 0], J[:, 1] = 0, -3 * J[:, 2]
    found = uq.select_qois(J, 2, average=average)
    useless = (found.indices[:, 0] == 0) | (found.indices == np.array([1, 2])).all(1)
    assert useless.tolist() == np.isinf(found.skewness).tolist() == [False] * 170 + [True] * 20
    assert not np.isnan(found.scaling).any()
    screened = uq.select_qois(J, 2, average=average, keep=100)
    np.testing.assert_allclose(screened.skewness, found.skewness[:100])


def test_a_choice_for_each_region():
    J = np.array([[[1, 0], [0, 1], [1, 1]], [[1, 0], [1, 1], [1, -1]]])
    chosen = uq.select_qois(J, 2, regions=["left", "right"])
    assert {k: v.indices[0].tolist() for k, v in chosen.items()} == {
        "left": [0, 1],
        "right": [1, 2],
    }


def test_jacobians_by_autodiff_and_from_neighbours(key):
    def model(x):
        return jnp.array([x[0] ** 2 * x[1], jnp.log(x[1]), jnp.sin(x[0]) ** 2 + jnp.cos(x[0]) ** 2])

    ensemble = uq.push_forward(
        model, uq.Product(uq.Box(1, 3), uq.LogBox(1e-5, 1e-4)), 4096, key=key
    )
    a, b = np.asarray(ensemble.x).T
    exact = np.moveaxis([[2 * a * b, a**2], [0 * a, 1 / b], [0 * a, 0 * a]], -1, 0)
    np.testing.assert_allclose(uq.jacobians(ensemble), exact, rtol=1e-12)
    stretch = np.c_[2 + 0 * b, b * np.log(10)][:, None]
    np.testing.assert_allclose(
        uq.jacobians(ensemble, unit_inputs=True), exact * stretch, rtol=1e-12
    )
    failing = uq.Ensemble(ensemble.x, ensemble.u.at[5].set(jnp.nan), prior=ensemble.prior)
    fitted, ok = uq.jacobians(failing), np.asarray(failing.ok)
    np.testing.assert_allclose(fitted[ok], exact[ok], rtol=0.15, atol=1e-12)
    assert not fitted[5].any()


def test_bad_arguments_and_limits(J):
    with pytest.raises(ValueError, match="`J` has 20 rows"):
        uq.skewness(J)
    with pytest.raises(ValueError, match="`J` must be finite"):
        uq.scaling([[1, np.nan]])
    with pytest.raises(ValueError, match="`size` is 5"):
        uq.select_qois(J, 5)
    with pytest.raises(ValueError, match="`by`"):
        uq.select_qois(J, 2, by=2)
    with pytest.raises(ValueError, match="41,417,124,750 subsets"):
        uq.select_qois(np.ones((1, 1000, 4)), 4, search="exhaustive")
