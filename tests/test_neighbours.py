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
