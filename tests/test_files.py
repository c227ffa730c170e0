import errno
import json
import os
import stat

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import saved_cases as cases
from saved_cases import V1, plane

import jaxuq as uq
from jaxuq.files.schema import FORMAT_VERSION

Y = [1.2, -0.3]


def square():
    prior = uq.Box([0.0, 0.0], [1.0, 1.0], names=["a", "β"])
    return uq.push_forward(plane, prior, cases.NODES, key=jax.random.key(0))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "result.npz"


@pytest.fixture(scope="module")
def fit():
    return uq.fit_moments(square(), Y, lam=0.01)


def assert_same(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for left, right in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        np.testing.assert_array_equal(left, right, strict=True)


def rewritten(source, path, text=("", ""), **changes):
    members = dict(np.load(source))
    description = members["jaxuq_description"].item().decode().replace(*text)
    members |= {"jaxuq_description": np.bytes_(description.encode()), **changes}
    np.savez(path, **{name: value for name, value in members.items() if value is not None})
    return path


def test_a_fit_comes_back_bit_for_bit(fit, path):
    uq.save(str(path), fit)
    assert eqx.tree_equal(uq.load(path, plane), fit, typematch=False)
    np.testing.assert_array_equal(np.load(path)["outcome.weights"], fit.weights)


def test_without_the_model_the_statistics_work_and_the_density_asks_for_it(fit, path):
    uq.save(path, fit)
    bare = uq.load(path)
    assert str(bare) == str(fit)
    with pytest.raises(ValueError, match="model="):
        bare.pdf([0.5, 0.5])


def test_a_loaded_ensemble_is_fitted_as_the_original(fit, path):
    uq.save(path, fit.ensemble)
    np.testing.assert_array_equal(uq.fit_moments(uq.load(path), Y, lam=0.01).weights, fit.weights)


@pytest.mark.parametrize("source", sorted(cases.SAVED.glob("*/*.npz")), ids=lambda path: path.stem)
def test_saving_again_loses_nothing(source, path):
    code = cases.code_of(source.stem) | {"check": False}
    uq.save(path, uq.load(source, code.get("model"), check=False))
    assert_same(uq.load(path, **code), uq.load(source, **code))


def test_a_batch_comes_back_bit_for_bit(path):
    fit = uq.load(V1 / "table.npz")
    for result in (fit, uq.load(V1 / "priors.npz")):
        batch = jax.vmap(lambda scale, result=result: scaled(result, scale))(jnp.arange(1.0, 4.0))
        uq.save(path, batch)
        assert_same(uq.load(path), batch)


def scaled(result, scale):
    return jax.tree.map(lambda leaf: scale * leaf if leaf.dtype == float else leaf, result)


def test_selected_outputs_open_with_the_whole_model(fit, path):
    chosen = fit.ensemble.select([1, 0]).select(0)
    uq.save(path, chosen)
    assert uq.load(path).model is None
    for model in (plane, chosen.model):
        np.testing.assert_array_equal(uq.load(path, model).model(jnp.array([1.0, 3.0])), [-5])
    labels = uq.Labelled(None, [0.1, 0.7])
    uq.save(path, uq.Ensemble(chosen.x, fit.ensemble.u, model=labels).select(1))
    assert uq.load(path).model.readouts().rows() == [(None, 0.7, None)]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: 1.05 * plane(x), "not the one saved"),
        (lambda x: jnp.nan * plane(x), "not the one saved"),
        (lambda x: x[0], "has 1 outputs, but 2"),
        (lambda x: jnp.eye(3) @ x, "cannot run on the 2 saved inputs"),
    ],
)
def test_another_model_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        uq.load(V1 / "huber.npz", model)
    assert uq.load(V1 / "huber.npz", model, check=False).model is model


def test_code_that_was_left_out_is_asked_for_by_name():
    source = V1 / "own_code.npz"
    fit = uq.load(source, plane)
    assert "converged" in str(fit)
    np.testing.assert_array_equal(fit.bounds, [[0, 0], [1, 1]])
    for argument, use in (
        ("prior", lambda: fit.pdf([0.5, 0.5])),
        ("prior", lambda: fit.sample(jax.random.key(0), 4)),
        ("loss", lambda: fit.terms.loss(jnp.ones(2))),
        ("constraint", lambda: fit.terms.constraint.project(jnp.ones(2))),
    ):
        with pytest.raises(ValueError, match=f"pass `{argument}=` to `load`"):
            use()
    with pytest.raises(ValueError, match="is a Huber, but a Doubled was saved"):
        uq.load(source, loss=uq.Huber())
    with pytest.raises(ValueError, match="had none"):
        uq.load(source, observed=uq.Box(0, 1))
    with pytest.raises(ValueError, match="bounds"):
        uq.load(V1 / "huber.npz", prior=uq.Box([0, 0], [1, 2], names=["a", "β"]))


def test_a_subclass_is_not_saved_as_its_parent(path):
    class Bent(uq.Box):
        def _log_prob(self, x):
            return jnp.log(2 * x[:, 0])

    prior = uq.Product(mine=Bent(0, 1), other=uq.LogBox(1, 2))
    uq.save(path, uq.Ensemble([[0.25, 1.5]], [[1.0]], prior=prior))
    loaded = uq.load(path).prior
    assert (loaded.names, loaded.log_scaled) == (("mine", "other"), (False, True))
    with pytest.raises(ValueError, match="prior="):
        loaded.pdf([0.25, 1.5])
    assert uq.load(path, prior=prior).prior is prior


def test_an_earlier_result_with_another_model_does_not_get_this_one(fit, path):
    x = np.asarray(fit.ensemble.x)
    uq.save(path, uq.Ensemble(x, 2 * x, prior=fit, model=lambda x: 2 * x))
    loaded = uq.load(path, lambda x: 2 * x)
    np.testing.assert_array_equal(loaded.prior.weights, fit.weights)
    with pytest.raises(ValueError, match="pass `prior=`"):
        loaded.prior.pdf([0.5, 0.5])


def test_float64_opens_in_a_float32_session(float32, path):
    fit = uq.load(V1 / "huber.npz", plane)
    facts = json.loads((V1 / "facts.json").read_text())["huber"]
    assert not jax.config.jax_enable_x64 and fit.weights.dtype == np.float32
    np.testing.assert_allclose(fit.mean(), facts["mean"], rtol=1e-5)
    np.testing.assert_allclose(fit.pdf(fit.ensemble.x[:4]), facts["pdf"], rtol=1e-5)
    u = np.load(V1 / "huber.npz")["ensemble.u"]
    for scale in (1e50, 1e-50):
        with pytest.raises(ValueError, match="outside the range of float32.*ensemble.u"):
            uq.load(rewritten(V1 / "huber.npz", path, **{"ensemble.u": scale * u}))


def test_float32_stays_float32(float32, path):
    ensemble = square()
    uq.save(path, ensemble)
    assert eqx.tree_equal(uq.load(path, plane), ensemble)
    jax.config.update("jax_enable_x64", True)
    loaded = uq.load(path, plane)
    assert loaded.u.dtype == np.float32
    np.testing.assert_array_equal(loaded.u, ensemble.u)


def test_no_damaged_byte_goes_unnoticed(path):
    ensemble = uq.Ensemble([[0.25, 1.5]], [[1.0]], prior=uq.Box([0, 1], [1, 2]))
    uq.save(path, ensemble)
    whole, refused = path.read_bytes(), 0
    expected = [leaf.tolist() for leaf in jax.tree.leaves(ensemble)]
    for place in range(0, len(whole), 7):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        try:
            loaded = uq.load(path)
        except ValueError as error:
            refused += 1
            assert "damaged" in str(error), place
        else:  # Some bytes, such as those of a date, carry nothing.
            assert [leaf.tolist() for leaf in jax.tree.leaves(loaded)] == expected
    assert refused > len(whole) / 10
    for length in range(0, len(whole), 97):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="damaged or incomplete"):
            uq.load(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"jaxuq_format": FORMAT_VERSION + 1, "jaxuq_description": None}, "newer jaxuq"),
        ({"jaxuq_format": "one"}, "damaged"),
        ({"jaxuq_format": None, "jaxuq_description": None}, "`save` did not write"),
        ({"ensemble.u": None}, "damaged.*ensemble.u"),
        ({"outcome.weights": np.ones(3)}, "damaged.*outcome.weights"),
        ({"outcome.weights": np.array([{}], object)}, "damaged.*pickle"),
        ({"text": ('"Huber"', '"collections.Counter"')}, "damaged.*no kind of the format"),
        ({"text": ('"delta"', '"prox"')}, "damaged.*Huber has the unknown entry 'prox'"),
        ({"text": ('"Quadratic"', '"Huber"'), "source": "table"}, "damaged.*lacks.*'delta'"),
        ({"text": ('"Huber"', '["Huber"]')}, "damaged.*its description has"),
        ({"jaxuq_description": np.bytes_(json.dumps([1]))}, "damaged.*no ensemble"),
    ],
)
@pytest.mark.parametrize("version", [1, FORMAT_VERSION])
def test_a_bad_file_is_named_for_what_it_is(changes, message, version, path):
    changes = dict(changes)
    source = V1 / f"{changes.pop('source', 'huber')}.npz"
    if version > 1:
        uq.save(path, uq.load(source))
    with pytest.raises(ValueError, match=message):
        uq.load(rewritten(path if version > 1 else source, path, **changes))


def test_a_failed_save_names_the_path(fit, path, monkeypatch):
    def full(file, **_):
        raise OSError(errno.ENOSPC, "No space left on device", file.name)

    monkeypatch.setattr(np, "savez", full)
    with pytest.raises(OSError, match="No space left") as caught:
        uq.save(path, fit)
    assert (caught.value.filename, caught.value.errno) == (str(path), errno.ENOSPC)
    assert not os.listdir(path.parent)


def test_a_failed_save_leaves_the_old_file(fit, path, monkeypatch):
    def interrupted(file, **_):
        file.write(b"PK half")
        raise KeyboardInterrupt

    path.write_text("old")
    monkeypatch.setattr(np, "savez", interrupted)
    with pytest.raises(KeyboardInterrupt):
        uq.save(path, fit)
    assert path.read_text() == "old" and os.listdir(path.parent) == [path.name]
    with pytest.raises(ValueError, match="not an .npz file"):
        uq.load(path)


def test_the_path_is_taken_as_given(fit, tmp_path):
    real, link = tmp_path / "run.1", tmp_path / "latest"
    real.touch(0o600)
    link.symlink_to(real)
    uq.save(link, fit)
    assert link.is_symlink() and stat.S_IMODE(real.stat().st_mode) == 0o600
    assert uq.load(real).lam == fit.lam
    with pytest.raises(FileNotFoundError, match="folder of `path`"):
        uq.save(tmp_path / "absent" / "fit.npz", fit)
    with pytest.raises(FileNotFoundError):
        uq.load(tmp_path / "absent.npz")
    with pytest.raises(ValueError, match="folder"):
        uq.save(tmp_path, fit)
    with pytest.raises(TypeError, match="`path`"):
        uq.save(fit, real)
    with pytest.raises(TypeError, match="eager only"):
        jax.jit(lambda fit: uq.save(real, fit))(fit)


def test_a_virtual_population_has_the_fit_s_statistics(fit, key):
    nodes = uq.virtual_population(fit)
    assert list(nodes) == ["a", "β", "u0", "u1", "probability"] and nodes.probability.min() > 0
    np.testing.assert_allclose(nodes.probability @ nodes[["u0", "u1"]], fit.predicted)
    drawn = uq.virtual_population(fit, 1e4, key=key)
    np.testing.assert_allclose(drawn.mean()[:2], fit.mean(), atol=4 * fit.std().max() / 100)
    np.testing.assert_allclose(drawn.u1, drawn.a - 2 * drawn["β"], atol=1e-15)
    with pytest.raises(TypeError, match="`key`"):
        uq.virtual_population(fit, 10)


@pytest.mark.slow
def test_fresh_individuals_do_not_repeat(fit, key):
    drawn = uq.virtual_population(fit, 1000, key=key, fresh=True)
    assert drawn.a.is_unique
    np.testing.assert_allclose(drawn.u0, drawn.a + drawn["β"])


def test_a_virtual_population_names_its_outputs():
    full = uq.virtual_population(uq.load(V1 / "table.npz", cases.ARMS))
    heading = "drug at t = 2 in high"
    np.testing.assert_allclose(full[heading], 3 * full["size"] * np.exp(-2 * full.rate))
    bare = uq.virtual_population(uq.load(V1 / "table.npz"))
    assert bare[heading].equals(full[heading]) and bare.columns.is_unique


def test_no_heading_is_a_formula():
    fit = uq.load(V1 / "huber.npz", uq.Labelled(plane, observables=["=1+1", " @sum"]))
    prior = uq.Box([0, 0], [1, 1], names=["-log k", "+a-b"])
    fit = eqx.tree_at(lambda fit: fit.ensemble.prior, fit, prior)
    headings = ["'-log k", "'+a-b", "'=1+1", "' @sum", "probability"]
    assert list(uq.virtual_population(fit)) == headings
