import _thread
import dataclasses
import gc
import itertools
import threading
from pathlib import Path

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxuq as uq
from jaxuq import _compiled
from jaxuq.engines import batches, eager
from jaxuq.engines.fused import solver as fused_solver
from jaxuq.ensemble.evaluate import evaluate


@pytest.fixture(params=["diffrax", "fused"])
def backend(request):
    return request.param


def explode(t, y, x):
    return x * y**2


EXPLODING = uq.ODEModel(explode, 1, [0.5, 1])


def exact(x):
    return 1 / (1 - np.asarray(x).reshape(-1, 1) * [0.5, 1])


@pytest.mark.parametrize("n", [1, 257, 40_001])
def test_every_row_of_any_count_is_solved_in_order(n, backend, key):
    ensemble = uq.push_forward(EXPLODING, uq.Box(-2, 0.5), n, key=key, backend=backend)
    assert ensemble.backend == backend and ensemble.u.shape == (n, 2)
    np.testing.assert_allclose(ensemble.u, exact(ensemble.x), rtol=1e-5)


def test_failed_rows_are_dropped_counted_and_change_no_other(backend):
    good = np.linspace(-1, 0.5, 97)
    clean = uq.push_forward(EXPLODING, good, backend=backend)
    mixed = uq.push_forward(EXPLODING, [np.nan, 1.5, np.inf, *good], backend=backend)
    assert mixed.ok.tolist() == [False] * 3 + [True] * 97
    assert mixed.dropped_mass == pytest.approx(0.03) and np.isnan(mixed.u[:3]).all()
    np.testing.assert_array_equal(mixed.u[3:], clean.u)
    np.testing.assert_allclose(mixed.weights, [0] * 3 + [1 / 97] * 97)


def test_too_many_failures_are_an_error_that_says_why(backend):
    x = [np.nan, 1.5, 3, 0]
    with pytest.raises(ValueError, match="75.0%.* In 1 of 4 runs, the input.* In 2 .* blows up"):
        uq.push_forward(EXPLODING, x, backend=backend)
    assert uq.push_forward(EXPLODING, x, backend=backend, max_dropped=0.8).ok.sum() == 1
    with pytest.raises(ValueError, match="every node"):
        uq.push_forward(EXPLODING, [2], backend=backend, max_dropped=1)


def test_the_default_backend_falls_back_when_the_kernel_cannot_run_the_model():
    assert uq.push_forward(EXPLODING, [0.1]).backend == "fused"
    model = uq.ODEModel(lambda t, y, x: jnp.linalg.eigvalsh(jnp.diag(x)) * y, 1, 1)
    ensemble = uq.push_forward(model, [0.3])
    assert ensemble.backend == "diffrax" and ensemble.u[0, 0] == pytest.approx(np.exp(0.3))
    with pytest.raises(ValueError, match='`backend="fused"` cannot run this model'):
        uq.push_forward(model, [0.3], backend="fused")


def test_the_fused_kernel_runs_under_jit_and_jacfwd():
    def outputs(x):
        return uq.push_forward(EXPLODING, x, backend="fused").u

    x = jnp.array([0.1, -0.4])
    np.testing.assert_allclose(jax.jit(outputs)(x), exact(x), rtol=1e-6)
    np.testing.assert_allclose(jax.jacfwd(outputs)(x).sum(-1), exact(x) ** 2 * [0.5, 1], rtol=1e-4)


def test_any_function_and_any_table_of_inputs():
    @dataclasses.dataclass
    class Unhashable:
        power: int

        def __call__(self, x):
            return [x**self.power, x.sum() > 4]

    ensemble = uq.push_forward(Unhashable(2), pd.DataFrame({"a": [1, 2], "b": [3, 4]}))
    np.testing.assert_array_equal(ensemble.u, [[1, 9, 0], [4, 16, 1]])
    u, ok = evaluate(jnp.log, jnp.array([[1.0], [-1.0], [np.e]]))
    assert u.tolist() == [[0], [0], [1]] and ok.tolist() == [True, False, True]


def test_float32_works_to_its_accuracy(float32, backend):
    model = uq.ODEModel(explode, 1, [0.5, 1])
    ensemble = uq.push_forward(
        model, uq.Box(-2, 0.5), 2e3, key=jax.random.PRNGKey(0), backend=backend
    )
    assert ensemble.u.dtype == np.float32
    np.testing.assert_allclose(ensemble.u, exact(ensemble.x), rtol=1e-4)


@pytest.fixture
def compilations(monkeypatch):
    """A list that grows whenever the library traces a program for XLA or builds a fused kernel."""
    made = []
    for module, name in ((batches, "_run_group"), (fused_solver, "build")):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, call=original: made.append(1) or call(*a))
    return made


def test_new_arrays_counts_and_function_objects_compile_nothing(backend, compilations):
    def solve(seed):
        start, end = [seed + 1], [seed + 1.5]
        model = uq.ODEModel(lambda t, y, x: -x * y / 4, start, end, solver=diffrax.Bosh3())
        return uq.push_forward(model, np.full(700 * (seed % 3) + 1, 0.4), backend=backend).u[-1, 0]

    solve(0)
    assert len(compilations) == 1
    for seed in range(20):
        assert solve(seed) == pytest.approx((seed + 1) * np.exp(-0.1 * (seed + 1.5)), rel=1e-4)
    assert len(compilations) == 1


def test_a_model_that_cannot_be_fingerprinted_still_compiles_once(compilations):
    lock, scale = threading.Lock(), [2.0]

    def model(x):
        with lock:
            return scale[0] * jax.nn.relu(x)

    assert [uq.push_forward(model, [1.0]).u.item() for _ in range(3)] == [2, 2, 2]
    assert len(compilations) == 1
    scale[0] = 3.0
    assert uq.push_forward(model, [1.0]).u.item() == 3


def test_an_eager_gradient_by_a_closed_over_value_compiles_once(compilations):
    slope = jax.grad(lambda a: uq.push_forward(lambda x: jnp.sin(a * x), [2.0]).mean()[0])
    slope(0.0)
    first = len(compilations)
    for a in (0.5, 1.0):
        assert slope(a) == pytest.approx(2 * np.cos(2 * a))
    assert len(compilations) == first > 0


def test_failed_rows_are_nan_and_reach_no_mean_or_selection():
    x = np.array([-1.0, 1, 4, 9])

    def push(scale):
        return uq.push_forward(lambda x: [jnp.sqrt(scale * x), x, 2 * x], x, max_dropped=0.3)

    ensemble = push(1.0)
    assert np.isnan(ensemble.u[0]).all()
    np.testing.assert_allclose(ensemble.mean(), [2, 14 / 3, 28 / 3])
    for pair in (ensemble.select([2, 1]), uq.Ensemble(x, ensemble.u[:, [2, 1]], max_dropped=0.3)):
        assert pair.ok.tolist() == [False, True, True, True] and pair.dropped_mass == 0.25
        np.testing.assert_allclose(pair.mean(), [28 / 3, 14 / 3])
    np.testing.assert_allclose(ensemble.select(slice(1, None)).model(jnp.ones(1)), [1, 2])
    for mode in (jax.grad, jax.jacfwd):
        assert mode(lambda scale: push(scale).select(0).mean()[0])(1.0) == pytest.approx(1)
    with pytest.raises(ValueError, match="`outputs` must be positions among 3"):
        ensemble.select(3)


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's list of mappings")
def test_many_models_and_sizes_keep_the_mappings_flat(monkeypatch):
    monkeypatch.setattr(_compiled, "MAX_EQUATIONS", 2000)
    counts = []
    for number in range(180):
        model = uq.ODEModel(lambda t, y, x, k=number / 100: -k * x * y, 1, 1)
        model = model if number % 3 else lambda x, k=number / 100: jnp.exp(-k * x)
        ensemble = uq.push_forward(model, np.ones(50 + number))
        assert np.asarray(ensemble.u)[-1] == pytest.approx(np.exp(-number / 100), rel=1e-5)
        if number in (109, 179):
            gc.collect()
            counts.append(Path("/proc/self/maps").read_text().count("\n"))
    assert counts[1] < counts[0] + 50


def test_ctrl_c_stops_every_thread(monkeypatch, request):
    run_block, calls = batches._run_block, itertools.count(1)

    def interrupted(*arguments):
        if next(calls) == 4:
            _thread.interrupt_main()
        return run_block(*arguments)

    resolved = uq.push_forward(EXPLODING, [0.0]).model
    monkeypatch.setattr(batches, "_run_block", interrupted)
    x, threads = np.zeros(4_000_000), threading.active_count()
    # Python drops an interrupt that lands inside JAX's garbage-collection hook.
    request.addfinalizer(gc.enable)
    gc.disable()
    with pytest.raises(KeyboardInterrupt):
        uq.push_forward(resolved, x, backend="diffrax")
    assert next(calls) < 50 and threading.active_count() <= threads


def test_the_driver_for_accelerators_keeps_rows_as_jax_arrays(monkeypatch):
    monkeypatch.setattr(eager, "local", lambda x: x)
    x = np.append(np.linspace(-2, 0.5, 599), 1.5)
    ensemble = uq.push_forward(EXPLODING, x)
    assert ensemble.backend == "diffrax" and ensemble.ok.tolist() == [True] * 599 + [False]
    np.testing.assert_allclose(ensemble.u[:-1], exact(x[:-1]), rtol=1e-5)


def test_the_bar_shows_on_request_and_not_on_short_runs(capsys):
    uq.push_forward(jnp.sin, np.zeros(1000))
    assert capsys.readouterr().err == ""
    uq.push_forward(jnp.sin, np.zeros(1000), progress=True)
    assert "/1000" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": 3}, "`model`"),
        ({"model": lambda x: None}, "`model` must return"),
        ({"n": None}, "`n`"),
        ({"n": 1e12}, "`n` asks for"),
        ({"key": None}, "`key`"),
        ({"prior": [1, 2]}, "takes no `n`"),
        ({"prior": [], "n": None}, "`prior` is empty"),
        ({"max_dropped": 5}, "`max_dropped`"),
        ({"backend": "numba"}, "`backend`"),
        ({"backend": "fused"}, "ODEModel"),
        ({"devices": 2}, "`devices`"),
    ],
)
def test_bad_arguments_are_named(options, message, key):
    with pytest.raises((TypeError, ValueError), match=message):
        uq.push_forward(**{"model": jnp.sin, "prior": uq.Box(0, 1), "n": 4, "key": key, **options})
