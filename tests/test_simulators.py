"""Models that are ordinary Python functions, run on executors."""

import math
import multiprocessing
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from simulators import logged

import jaxuq as uq

SPAWN = multiprocessing.get_context("spawn")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXUQ_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def square():
    return uq.Box([0, 0], 1)


@pytest.fixture
def threads():
    with ThreadPoolExecutor(2) as pool:
        yield pool


def runs_in(log):
    return log.read_text().splitlines() if log.exists() else []


def assert_right(ensemble):
    a, b = np.asarray(ensemble.x)[np.asarray(ensemble.ok)].T
    np.testing.assert_allclose(ensemble.u[ensemble.ok], np.stack([a + b, a * b], 1), rtol=1e-6)


def kept_in(error):
    return re.search("checkpoint='(.*)'", " ".join(error.__notes__))[1]


def assert_each_node_runs_once(executor, square, key, log):
    model = partial(logged, log=log, fails_above=0.97)
    with pytest.warns(RuntimeWarning, match="raised ArithmeticError: the mesh folded"):
        ensemble = uq.push_forward(model, square, 130, key=key, executor=executor)
    assert len(runs_in(log)) == len(set(runs_in(log))) == 130
    np.testing.assert_array_equal(ensemble.x, square.nodes(key, 130))
    np.testing.assert_array_equal(ensemble.ok, ensemble.x[:, 0] <= 0.97)
    assert 0 < ensemble.dropped_mass < 0.05 and ensemble.model is None
    assert_right(ensemble)


def test_a_process_pool_runs_each_node_once(square, key, tmp_path):
    with ProcessPoolExecutor(2, SPAWN) as pool:
        assert_each_node_runs_once(pool, square, key, tmp_path / "log")
        with pytest.raises(ValueError, match="top level of a module"):
            uq.push_forward(lambda x: x, square, 8, key=key, executor=pool)
    assert not list((tmp_path / "cache" / "runs").iterdir())


@pytest.mark.slow
def test_a_dask_cluster_runs_each_node_once_and_outlives_a_crash(square, key, tmp_path):
    dask, distributed = map(pytest.importorskip, ("dask", "distributed"))
    local = "127.0.0.1"
    addresses = {"dashboard_address": f"{local}:0", "worker_dashboard_address": f"{local}:0"}
    options = {"scheduler_kwargs": {"dashboard": False}, "local_directory": str(tmp_path)}
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 1}),
        distributed.LocalCluster(None, 2, 1, host=local, **addresses, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        assert_each_node_runs_once(client.get_executor(), square, key, tmp_path / "log")
        crashes = partial(logged, log=tmp_path / "crashes", dies_above=0.5)
        x = np.array([[0.9, 0.1], [0.1, 0.2], [0.2, 0.3]])
        with pytest.warns(RuntimeWarning, match="KilledWorker"):
            ensemble = uq.push_forward(crashes, x, executor=client, max_dropped=1)
    assert not ensemble.ok[0]
    assert_right(ensemble)


def test_a_dead_worker_loses_no_finished_run(key, tmp_path, threads):
    x, log = np.linspace([0, 0], [1, 1], 20), tmp_path / "log"
    with ProcessPoolExecutor(1, SPAWN) as pool, pytest.raises(BrokenExecutor) as caught:
        uq.push_forward(partial(logged, log=log, dies_above=0.5, seconds=0.01), x, executor=pool)
    assert len(runs_in(log)) == 10
    mended = partial(logged, log=log)
    assert_right(uq.push_forward(mended, x, executor=threads, checkpoint=kept_in(caught.value)))
    assert len(runs_in(log)) == 20 + 1  # The function has changed, so one run is checked.


def test_ctrl_c_loses_no_finished_run(square, key, tmp_path):
    log = tmp_path / "log"

    def model(x):
        if len(runs_in(log)) == 12 and (tmp_path / "armed").exists():
            signal.raise_signal(signal.SIGINT)
        return logged(x, log, seconds=0.05 * (len(runs_in(log)) in range(12, 30)))

    (tmp_path / "armed").touch()
    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt) as caught:
        uq.push_forward(model, square, 100, key=key, executor=pool)
    assert 12 < len(runs_in(log)) < 100
    (tmp_path / "armed").unlink()
    ensemble = uq.push_forward(model, square, 100, key=key, checkpoint=kept_in(caught.value))
    assert len(runs_in(log)) == len(set(runs_in(log))) == 100
    assert_right(ensemble)


@pytest.mark.slow
def test_a_killed_program_loses_no_finished_run(tmp_path):
    log, script = tmp_path / "log", tmp_path / "script.py"
    script.write_text(f"""
import sys; sys.path.append({str(Path(__file__).parent)!r})
from concurrent.futures import ThreadPoolExecutor
import jax, jaxuq as uq, simulators
def model(x): return simulators.logged(x, {str(log)!r}, seconds=0.05)
uq.push_forward(model, uq.Box([0, 0], 1), 100, key=jax.random.key(0),
    executor=ThreadPoolExecutor(1), checkpoint=(sys.argv + [None])[1])
""")
    with subprocess.Popen([sys.executable, script]) as child:
        while len(runs_in(log)) < 10 and child.poll() is None:
            time.sleep(0.01)
        child.kill()
    (kept,) = (tmp_path / "cache" / "runs").iterdir()
    subprocess.run([sys.executable, script, kept], check=True)
    # The kill may come between a run's own last line and its return.
    assert len(set(runs_in(log))) == 100 and len(runs_in(log)) <= 101


def test_a_checkpoint_serves_more_nodes_and_survives_a_torn_line(square, key, tmp_path):
    log, path = tmp_path / "log", tmp_path / "runs.jsonl"
    run = partial(uq.push_forward, partial(logged, log=log), square, key=key, checkpoint=path)
    run(16)
    path.write_bytes(path.read_bytes()[:-9])
    assert_right(run(32))
    assert_right(run(32))
    assert len(runs_in(log)) == 32 + 1


def test_a_checkpoint_of_another_model_or_program_is_refused(square, key, tmp_path):
    path = tmp_path / "runs.jsonl"

    def run(gain):
        return uq.push_forward(lambda x: gain * x, square, 8, key=key, checkpoint=path)

    run(1.0)
    with pytest.raises(ValueError, match="runs of another model"):
        run(2.0)
    path.write_text("time,conc\n")
    with pytest.raises(ValueError, match="holds something else"):
        run(1.0)
    assert path.read_text() == "time,conc\n"


def test_many_failures_stop_the_runs_early_and_keep_the_rest(square, key, tmp_path):
    model = partial(logged, log=tmp_path / "log", fails_above=0.5)
    with pytest.raises(ValueError, match="mesh folded.*raise `max_dropped`") as caught:
        uq.push_forward(model, square, 200, key=key, checkpoint=tmp_path / "runs")
    assert len(runs_in(tmp_path / "log")) < 30
    assert isinstance(caught.value.__cause__, ArithmeticError)
    assert kept_in(caught.value) == str(tmp_path / "runs")


def test_a_later_call_points_to_runs_that_were_left(square, key, threads):
    def half(x):
        return x[: 1 + (x[0] > 0.5)]

    with pytest.raises(ValueError, match="as many outputs") as caught:
        uq.push_forward(half, square, 8, key=key, executor=threads)
    with (
        pytest.warns(RuntimeWarning, match=re.escape(kept_in(caught.value))),
        pytest.raises(ValueError, match="as many outputs"),
    ):
        uq.push_forward(half, square, 8, key=key, executor=threads)


def test_it_runs_without_a_cache_folder(square, key, threads, tmp_path, monkeypatch):
    (tmp_path / "cache").write_text("a file in the way")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert_right(uq.push_forward(fills, square, 8, key=key, executor=threads))


def fills(x):
    out = np.zeros(2)
    out[0], out[1] = x[0] + x[1], x[0] * x[1]
    return out


@pytest.mark.parametrize(
    "model",
    [
        lambda x: np.array([np.sum(np.array(x)), np.prod(x)]),
        lambda x: (math.fsum(x), x[0] * x[1]),
        lambda x: {"a": x[0] + x[1] if x[0] > -1 else 0, "b": x[0] * x[1]},
        fills,
    ],
)
def test_a_numpy_model_runs_without_an_executor(model, square, key):
    with pytest.warns(RuntimeWarning, match="one node at a time"):
        assert_right(uq.push_forward(model, square, 8, key=key))
    with pytest.raises(TypeError, match="emulate"):
        jax.jit(lambda key: uq.push_forward(model, square, 8, key=key).u)(key)
    with pytest.raises(TypeError, match="emulate"):
        uq.fit_population(model, square, uq.Summary([1, 0.2], [0.1, 0.1], 20), key=key)


@pytest.mark.slow
def test_labels_and_arms_give_what_they_give_in_jax(float32, square, key, threads, tmp_path):
    ts = np.array([1.0, 2.0, 4.0])

    def study(xp):
        def arm(x, dose):
            return {"rest": dose - x[1] * ts, "drug": dose * xp.exp(-x[0] * ts)}

        arms = {d: uq.Labelled(partial(arm, dose=d), ts, ["drug", "rest"]) for d in (1, 5)}
        return uq.Arms(arms | {"total": lambda x: x.sum()})

    expected = uq.push_forward(study(jnp), square, 64, key=key)
    found = uq.push_forward(study(np), square, 64, key=key, executor=threads)
    np.testing.assert_allclose(found.u, expected.u, atol=1e-5)
    uq.save(tmp_path / "runs.npz", found)
    assert uq.load(tmp_path / "runs.npz").model.readouts().rows() == study(np).readouts().rows()
    assert not found.runnable and uq.jacobians(found).shape == (64, 13, 2)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (np.sqrt, {"executor": ThreadPoolExecutor}, "`executor` must be an instance"),
        (np.sqrt, {"executor": 4}, "`executor` must be an instance"),
        (np.sqrt, {"checkpoint": 3}, "`checkpoint` must be a path"),
        (np.sqrt, {"checkpoint": "."}, "`checkpoint` must name a file"),
        (np.sqrt, {"checkpoint": "runs", "backend": "fused"}, "do not go with"),
        (lambda x: None, {"checkpoint": "runs"}, "must return real numbers"),
        (lambda x: "0.5", {"checkpoint": "runs"}, "must return real numbers"),
        (lambda x: x * np.inf, {"checkpoint": "runs"}, "an output was not finite"),
        (lambda x: sys.exit(2), {"checkpoint": "runs"}, "raised SystemExit: 2"),
    ],
)
def test_bad_input(model, options, message, square, key, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((TypeError, ValueError), match=message):
        uq.push_forward(model, square, 8, key=key, **options)


@pytest.mark.parametrize(
    "method", ["sequential", pytest.param("expand_dims", marks=pytest.mark.slow)]
)
def test_code_behind_a_callback_runs_once_a_node(method, square, key):
    rows = []

    def simulator(x):
        rows.extend(np.reshape(x, (-1, 2)))
        return np.asarray(x)

    def model(x):
        return jax.pure_callback(simulator, x, x, vmap_method=method)

    def nodes(n):
        return uq.push_forward(model, square, n, key=key)

    for run, n in ((nodes, 130), (nodes, 601), (jax.jit(nodes, static_argnums=0), 601)):
        rows.clear()
        ensemble = run(n)
        np.testing.assert_array_equal(ensemble.u, ensemble.x)
        assert len(rows) == n


def test_other_first_attempts_work_or_say_what_to_do():
    with pytest.raises(TypeError, match="function of x alone.*`When"):
        uq.Switch(lambda t, y, x: y[0] > 2)
    columns = [1, 1, 2, 3], [3] * 4, [1, 1.1, 2, 3]
    with pytest.raises(ValueError, match="duplicate assays, head the columns ID, TIME and DV"):
        uq.read_measurements(dict(zip(("id", "time", "conc"), columns, strict=True)))
    summary = uq.read_measurements(dict(zip(("ID", "TIME", "DV"), columns, strict=True)))
    np.testing.assert_allclose([summary.n[0], summary.mean[0]], [3, (1.05 + 2 + 3) / 3])
