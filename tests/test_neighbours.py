import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from jaxuq import _neighbours


@pytest.mark.parametrize("dim", [1, 3])
def test_every_method_is_exact(dim, monkeypatch):
    monkeypatch.setattr(_neighbours, "_BLOCK", 2**14)
    rng = np.random.default_rng(dim)
    # Clustered sites, and queries in the gaps and outside, defeat the grid's first look.
    sites, queries = rng.random((700, dim)) ** 3, rng.normal(0.4, 0.5, (300, dim))
    expected = cdist(queries, sites).argsort(1)
    brute_force = jax.jit(_neighbours.by_brute_force, static_argnums=2)
    np.testing.assert_array_equal(_neighbours.nearest(sites, queries, 4), expected[:, :4])
    np.testing.assert_array_equal(brute_force(sites, queries, 4), expected[:, :4])
    np.testing.assert_array_equal(jax.jit(_neighbours.by_grid)(sites, queries), expected[:, :1])


@pytest.mark.parametrize("dim", [2, 3])
def test_only_alike_sites_stand_in_for_one_another(dim):
    rng = np.random.default_rng(dim)
    sites, queries = rng.random((3000, dim)) ** 1.5, rng.random((3000, dim))
    alike = (sites[:, 0] > 0.2) & (rng.random(3000) > 0.002)
    found = np.asarray(_neighbours.nearest(sites, queries, alike=alike))[:, 0]
    expected = cdist(queries, sites).argmin(1)
    assert (found != expected).any()
    assert ((found == expected) | (alike[found] & alike[expected])).all()


@pytest.mark.parametrize("axes", [(0, 0), (None, 0), (0, None)])
def test_under_vmap(axes):
    rng = np.random.default_rng(0)
    arrays = [rng.random((40, 5) if axis is None else (3, 40, 5)) for axis in axes]
    found = jax.vmap(_neighbours.nearest, axes)(*arrays)
    pairs = zip(*np.broadcast_arrays(*arrays), strict=True)
    np.testing.assert_array_equal(found[..., 0], [cdist(q, s).argmin(1) for s, q in pairs])


def uneven_sites(kind, n=20_000):
    rng = np.random.default_rng(0)
    sites = rng.lognormal(size=(n, 3)) if kind == "lognormal" else rng.random((n, 3))
    if kind == "cluster":
        sites[: n // 2] = 0.5 + 0.01 * rng.normal(size=(n // 2, 3))
    if kind == "repeated":
        sites[: n // 25] = sites[-1]
    return sites, rng.permutation(sites)[:200] + 1e-3 * rng.normal(size=(200, 3))


@pytest.mark.parametrize("kind", ["lognormal", "cluster", "repeated"])
def test_uneven_sites_take_an_accelerator_few_passes(kind):
    sites, queries = uneven_sites(kind)
    found, passes = _search_leaves(sites, queries)
    assert passes <= 16  # Of 128 leaves.
    least = cdist(queries, sites).min(1)
    for each in (found, jax.jit(_neighbours.by_grid)(sites, queries)[:, 0]):
        np.testing.assert_allclose(np.linalg.norm(sites[each] - queries, axis=1), least)


@jax.jit
def _search_leaves(sites, queries):
    return _neighbours._Leaves.of(sites).search(queries)


def test_the_search_for_cuda_stays_on_the_device():
    traced = jax.jit(_neighbours.nearest).trace(*uneven_sites("cluster"))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.sort" in text and "callback" not in text
