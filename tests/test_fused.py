"""The fused kernel against closed forms, SciPy and the Diffrax path."""

import contextlib
import functools
import gc
import os
import platform
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fused_tools import cupy_on_the_host
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import jaxuq as uq
from jaxuq.engines import eager
from jaxuq.engines.fused import cache, cpu, cuda, launch, rolling, tracing
from jaxuq.engines.fused import solver as solver_module
from jaxuq.engines.fused.cuda import CudaKernel
from jaxuq.engines.fused.listing import Listing
from jaxuq.engines.fused.parameters import signature_of
from jaxuq.engines.fused.print_cuda import print_cuda
from jaxuq.engines.fused.program import Program
from jaxuq.engines.fused.steps import Formulas, rosenbrock_step
from jaxuq.engines.jobs import RowJob
from jaxuq.engines.status import SolveStatus
from jaxuq.engines.tableaus import RODAS5P
from jaxuq.engines.task import Demand, JacobianTask, Runs
from jaxuq.ensemble.evaluate import run
from jaxuq.problems import propane

TIMES = np.array([0.5, 1.0, 2.0])


@pytest.fixture(autouse=True)
def empty_caches(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXUQ_CACHE_DIR", str(tmp_path / "kernels"))
    solver_module._kernel_or_reason.cache_clear()


def fused(model, x):
    return run(model, x, backend="fused")[0][:2]


def by_diffrax(model, x):
    return jax.jit(lambda x: run(model, x, backend="diffrax")[0][:2])(x)


def task_of(model, x):
    row = jax.ShapeDtypeStruct(x.shape[1:], x.dtype)
    return model.run(row, lambda task: Runs(task, None))[0].u


def first_kernel(model, x):
    task = task_of(model, x)
    return task.kernel(task.attempts(eager=True)[0], x, Demand("fused", len(x)))


def compile_seconds(model, x):
    task = task_of(model, x)
    attempt = task.attempts(eager=True)[0]
    demand = Demand("fused", len(x))
    return solver_module._for_rows(task.system, task.arrays, attempt, x, demand)[
        1
    ].compile_seconds()


def decay(t, y, x):
    return -x * y


def decay_model(**options):
    return uq.ODEModel(decay, 1.0, TIMES, **{"solver": diffrax.Tsit5(), **options})


def rates(n=11, dtype=float):
    return np.linspace(0.1, 2, n, dtype=dtype)[:, None]


def robertson(t, y, x):
    a, b, c = x[0] * y[0], x[1] * y[1] ** 2, x[2] * y[1] * y[2]
    return jnp.array([c - a, a - b - c, b])


def generated(seed, solver):
    """A random sparse field with doses, and inputs of which the first three must fail."""
    rng = np.random.default_rng(seed)
    size = int(rng.integers(2, 4) if seed % 4 < 2 else rng.integers(8, 14))
    coupling = rng.normal(size=(size, size)) * (rng.random((size, size)) < 3 / size)
    damping = 10 ** rng.uniform(-1, 4 if isinstance(solver, uq.Rodas5P) else 0.5, size)
    partners = rng.integers(size, size=size)
    shapes = [
        jnp.tanh,
        jnp.sin,
        lambda y: y / (1 + y * y),
        lambda y: jnp.exp(-y * y),
        jax.nn.softplus,
    ]
    first, second = (shapes[i] for i in rng.integers(len(shapes), size=2))

    orders = rng.integers(1, 4, size)

    def power(order, base):
        return jax.lax.fori_loop(0, order, lambda _, product: product * base, 1.0)

    def field(t, y, x):
        y, level = y[:-1], jax.lax.stop_gradient(y[-1])
        slope = x[0] * coupling @ first(y) - damping * y + second(y[partners]) * jnp.cos(x[1] * t)
        # `level` stays at x[1], where a quotient that is off by an ulp changes these terms.
        slope += jnp.sqrt(1 - level / x[1]) + (level / x[1] >= 1) + jnp.floor(level / x[1])
        slope += jax.vmap(power)(orders, jnp.tanh(y)) / 10
        return jnp.append(slope.at[0].add(x[2] * y[0] ** 3 + jnp.sqrt(x[3])), 0)

    events = [
        uq.Bolus(rng.uniform(0, 2, 2), lambda x: x[0], size - 1),
        uq.Infusion(0.2, rng.uniform(0.3, 3), 0.7, 1),
        uq.Switch(1.0, lambda t, y, x: 0.5 * field(t, y, x)),
    ]
    model = uq.ODEModel(
        field,
        lambda x: x[1] * np.append(np.linspace(1, 0, size), 1),
        rng.permutation([0.0, 0.4, 1.0, 1.0, 2.5]),
        observe=lambda ys, x: x[1] * ys[:, ::2] ** 2,
        solver=solver,
        events=[event for event in events if rng.random() < 0.6],
    )
    x = rng.uniform([0.1, 0.5, -1, 0], [2, 3, 0, 1], (21, 4))
    x[0, 0], x[1, 3], x[2, 2] = np.nan, -1, 1e6
    return model, x


def assert_same(found, expected, rtol=1e-9):
    np.testing.assert_array_equal(found[1], expected[1])
    np.testing.assert_allclose(found[0], expected[0], rtol=rtol, atol=rtol * np.nanmax(expected[0]))


@pytest.mark.parametrize(
    "seed", [3, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (0, 1, 2, *range(4, 40)))]
)
def test_generated_fields_agree_with_the_diffrax_path(seed):
    model, x = generated(seed, uq.Rodas5P() if seed % 2 else diffrax.Tsit5())
    u, status = fused(model, x)
    assert (
        status.tolist()
        == [SolveStatus.BAD_INPUT] * 2 + [SolveStatus.STALLED] + [SolveStatus.OK] * 18
    )
    assert_same((u, status), by_diffrax(model, x), rtol=1e-6)


@pytest.mark.parametrize(
    "solver", [diffrax.Dopri8(), diffrax.Bosh3(), diffrax.Heun(), uq.Rodas5P()], ids=repr
)
def test_a_forced_equation_matches_its_closed_form(solver):
    model = uq.ODEModel(lambda t, y, x: jnp.cos(t) - x * y, 0.0, TIMES, solver=solver, rtol=1e-8)
    k = rates()
    exact = (k * np.cos(TIMES) + np.sin(TIMES) - k * np.exp(-k * TIMES)) / (1 + k**2)
    np.testing.assert_allclose(fused(model, k)[0], exact, atol=1e-7)


def test_stiff_rows_are_handed_over_and_match_scipy():
    times = np.array([1.0, 1e3, 1e11])
    x = np.array([[0.04, 3e7, 1e4], [1e-12, 1e-12, 1e-12], [0.4, 3e6, 1e4]])
    model = uq.ODEModel(robertson, [1.0, 0, 0], times)
    assert first_kernel(model, x).call(x)[1].tolist() == [
        SolveStatus.STIFF,
        SolveStatus.OK,
        SolveStatus.STIFF,
    ]
    u, status = fused(model, x)
    assert not status.any()
    for row, (k1, k2, k3) in zip(u, x, strict=True):
        changes = np.array([[-k1, 0, k3], [k1, -k2, -k3], [0, k2, 0]])
        exact = solve_ivp(
            lambda t, y, changes=changes: changes @ [y[0], y[1] ** 2, y[1] * y[2]],
            *((0, times[-1]), [1, 0, 0], "LSODA", times),
            rtol=1e-10,
            atol=1e-22,
        )
        np.testing.assert_allclose(row, exact.y.T.ravel(), rtol=1e-4, atol=1e-22)


def test_every_way_to_fail_has_the_flag_of_the_diffrax_path():
    model = uq.ODEModel(
        lambda t, y, x: x[0] * y**2 + jnp.cos(x[1] * t),
        1.0,
        TIMES,
        observe=lambda ys, x: ys * jnp.sqrt(x[2]),
        solver=diffrax.Tsit5(),
        max_steps=2000,
    )
    x = np.array([[-1, 1, 1], [np.inf, 1, 1], [9, 1, 1], [-1, 1e5, 1], [-1, 1, -1]])
    found = fused(model, x)
    names = [str(SolveStatus(status)) for status in found[1].tolist()]
    assert names == ["OK", "BAD_INPUT", "STALLED", "OUT_OF_STEPS", "BAD_OUTPUT"]
    assert_same(found, by_diffrax(model, x))


def test_a_small_pivot_rejects_the_step():
    # The first pivot is 1 − hγ, although the matrix is far from singular there.
    program = Program(1)
    time, a, b = program.cells(3)
    rows = [{0: 1.0, 1: 1.0}, {0: -4.0, 1: -4.0}]
    formulas = Formulas(time, [a, b], [a + b, -4.0 * (a + b)], rows, [0.0, 0.0])
    _, estimate = rosenbrock_step(program, formulas, 0.0, program.inputs[0], [1.0, 0.0])
    program.finish(estimate.error, 0.0)
    pivots = np.array([0.5, 2e-3, 5e-4, 0, -5e-4, -2e-3])
    h, errors = (1 - pivots[:, None]) / RODAS5P.gamma, np.empty((6, 2))
    cpu.CpuKernel(program, h.dtype).launch(h, np.zeros(1), errors, np.empty(6))
    np.testing.assert_array_equal(np.isfinite(errors).all(1), np.abs(pivots) > 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [2, 3, 4, 7])
def test_a_program_turned_back_into_loops_gives_the_same(seed, monkeypatch):
    model, x = generated(seed, uq.Rodas5P() if seed % 2 else diffrax.Tsit5())
    expected = fused(model, x)
    monkeypatch.setattr(solver_module, "MOST_IN_REGISTERS", 0)
    monkeypatch.setattr(rolling, "FEWEST_IN_A_LOOP", 2 + seed % 3)
    monkeypatch.setattr(cpu, "_MOST_TO_OPTIMISE", 10**6 * (seed % 4))
    solver_module._kernel_or_reason.cache_clear()
    assert_same(fused(model, x), expected, rtol=1e-6)


@pytest.mark.slow
def test_a_thousand_stiff_states_match_the_heat_equation():
    size = 1000
    mode = np.sin(np.pi * np.arange(1, size + 1) / (size + 1))
    model = uq.ODEModel(lambda t, y, x: x * size**2 * jnp.diff(jnp.pad(y, 1), 2), mode, TIMES / 10)
    rate = rates(3) * (2 * size * np.sin(np.pi / (2 * size + 2))) ** 2
    ensemble = uq.push_forward(model, rates(3))
    assert ensemble.backend == "fused"
    np.testing.assert_allclose(ensemble.u, np.kron(np.exp(-rate * TIMES / 10), mode), rtol=1e-5)


def test_code_does_not_grow_with_the_readings():
    def observe(ys, x):
        return [jnp.log(ys[:, 1]) * np.arange(len(ys)), ys[:, 0] / x]

    models = [uq.ODEModel(decay, [1, 2], np.linspace(1, 2, n), observe=observe) for n in (10, 500)]
    few, many = (len(Listing(program_of(model, 1)).instructions) for model in models)
    assert many <= few + 10
    times, x = np.linspace(1, 2, 500), rates(3)
    exact = np.hstack([(np.log(2) - x * times) * np.arange(500), np.exp(-x * times) / x])
    np.testing.assert_allclose(fused(models[1], x)[0], exact, rtol=1e-5, atol=1e-6)


def test_many_readings():
    times, x = np.linspace(0.01, 2, 400), rates()
    u, _ = fused(uq.ODEModel(decay, [1.0, 2.0], times), x)
    np.testing.assert_allclose(u, np.kron(np.exp(-x * times), [1, 2]), rtol=1e-8)


def test_a_call_with_no_rows_compiles():
    assert first_kernel(decay_model(), rates()).call(rates()[:0])[0].shape == (0, 3)
    assert compile_seconds(decay_model(), rates()) == 0


def test_a_row_does_not_depend_on_its_neighbours_or_its_thread():
    x = rates(70)
    solver = first_kernel(decay_model(), x).call
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(solver, np.split(x, [1, 1, 18, 50])))
    np.testing.assert_array_equal(np.vstack([u for u, _ in parts]), solver(x)[0])
    np.testing.assert_array_equal(solver(x[::-3])[0], solver(x)[0][::-3])


@pytest.mark.parametrize("solver", [diffrax.Tsit5(), uq.Rodas5P()], ids=repr)
def test_float32(float32, solver):
    x = rates(dtype=np.float32)
    u, _ = fused(decay_model(solver=solver), x)
    assert u.dtype == np.float32
    np.testing.assert_allclose(u, np.exp(-x * TIMES), rtol=3e-5)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize(("name", "needs"), [("haswell", "avx2"), ("x86-64", "sse2")])
@pytest.mark.slow
def test_processors_with_narrower_registers(name, needs, monkeypatch):
    import llvmlite.binding as llvm

    if not llvm.get_host_cpu_features().get(needs):
        pytest.skip(f"needs {needs}")
    model, x = generated(1, uq.Rodas5P())
    expected = fused(model, x)
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: name)
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: llvm.FeatureMap({needs: True}))
    monkeypatch.setattr(cpu, "_host", functools.cache(cpu._Host))
    solver_module._kernel_or_reason.cache_clear()
    assert compile_seconds(model, x) > 0
    assert_same(fused(model, x), expected, rtol=1e-6)


def test_under_jit_and_vmap():
    model, x = decay_model(), rates(1200).reshape(2, 600, 1)
    u, _ = eqx.filter_jit(lambda m, x: jax.vmap(lambda rows: fused(m, rows))(x))(model, x)
    np.testing.assert_allclose(u, np.exp(-x * TIMES), rtol=1e-5)


class Linear(eqx.Module):
    matrix: jax.Array
    speed: jax.Array

    def __call__(self, t, y, x):
        return self.speed * x * (self.matrix @ y)


def test_new_array_values_give_new_answers_from_the_same_kernel():
    def check(matrix, speed, y0, times):
        field = Linear(jnp.array(matrix), jnp.array(speed))
        model, x = uq.ODEModel(field, y0, times, solver=uq.Rodas5P(), rtol=1e-9), rates(1)
        seconds = compile_seconds(model, x)
        exact = [expm(speed * x[0] * t * np.array(matrix)) @ y0 for t in times]
        np.testing.assert_allclose(fused(model, x)[0][0], np.ravel(exact), rtol=1e-7)
        return seconds

    assert check([[-1.5, 0], [1, -2]], 1.0, [1.0, 0], [1.0, 2]) > 0
    assert check([[-0.3, 0], [7, -1]], 0.5, [2.0, 3], [0.1, 9]) == 0
    assert check([[-0.3, 2], [7, -1]], 0.5, [2.0, 3], [0.1, 9]) > 0
    check([[-3.0, 2], [1, -1]], 0.5, [2.0, 3], [0.1, 9])
    check([[-4.0, 2], [1, -1]], 0.5, [2.0, 3], [9.0, 0.1])


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda: jnp.sin, "be an ODEModel"),
        (lambda: decay_model(solver=diffrax.Kvaerno5()), "solver is Kvaerno5"),
        (lambda: decay_model(observe=lambda ys, x: jnp.median(ys)), "`sort`"),
        (lambda: uq.ODEModel(decay, np.ones(5000), TIMES), "5,000 states"),
    ],
)
def test_what_it_cannot_run_is_refused_with_the_reason(model, reason):
    with pytest.raises(ValueError, match=reason):
        fused(model(), rates())


def test_a_missing_compiler_is_a_reason(monkeypatch):
    monkeypatch.setitem(sys.modules, "llvmlite", None)
    monkeypatch.setattr(cpu, "_host", cpu._Host)
    with pytest.raises(ValueError, match="working llvmlite"):
        fused(decay_model(), rates())


def test_an_unforeseen_failure_of_tracing_is_reported_once(monkeypatch):
    monkeypatch.setitem(tracing._RULES, "rev", lambda *_: {}["new parameter"])
    model = uq.ODEModel(lambda t, y, x: -x * y[::-1], [1, 1], 1, solver=diffrax.Heun(), rtol=1e-4)
    with pytest.warns(RuntimeWarning, match="unforeseen.*new parameter") as caught:
        ensembles = [uq.push_forward(model, [1.0]) for _ in range(2)]
    assert len(caught) == 1 and ensembles[1].backend == "diffrax"
    np.testing.assert_allclose(ensembles[1].u, np.exp(-1), rtol=1e-3)


def test_a_kernel_that_leaves_the_store_is_freed():
    kernel = weakref.ref(first_kernel(decay_model(), rates()).call.args[0])
    fused(decay_model(), rates())
    assert kernel() is not None
    solver_module._kernel_or_reason.cache_clear()
    gc.collect()
    assert kernel() is None


def program_of(model, dim, dtype=np.float64, directions=0):
    task = task_of(model, np.empty((1, dim), dtype))
    signature = signature_of(task.system, task.arrays, dim, dtype)
    if directions:
        varied = [False] * len(task.arrays) + [True]
        signature = signature.marked(varied=varied)._replace(directions=directions)
    scheme = task.attempts(eager=False)[0].scheme
    return solver_module.write(signature, scheme, CudaKernel.most_to_unroll(True))


def test_no_name_of_the_users_reaches_the_source():
    def secret(t, y, x):
        with jax.named_scope("secret"):
            return -x * y

    model = uq.ODEModel(jax.jit(secret), 1.0, TIMES, observables="secret")
    program, dtype = program_of(model, 1), np.dtype(float)
    assert "secret" not in cpu.CpuKernel(program, dtype)._source + print_cuda(
        Listing(program), dtype
    )


@pytest.mark.parametrize("damage", [lambda b: b[:100], lambda b: b[:-1] + b"x", lambda b: b""])
def test_the_disk_cache_is_used_unless_it_is_damaged(damage):
    def start_afresh():
        solver_module._kernel_or_reason.cache_clear()
        seconds = compile_seconds(decay_model(), rates())
        u, _ = fused(decay_model(), rates())
        np.testing.assert_allclose(u, np.exp(-rates() * TIMES), rtol=1e-5)
        return seconds

    assert start_afresh() > 0 == start_afresh()
    (path,) = cache.directory().iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert start_afresh() > 0 == start_afresh()


def test_a_cache_that_cannot_be_written_is_no_obstacle():
    cache.directory().write_text("a file in the way")
    assert not fused(decay_model(), rates())[1].any()


def test_the_cache_is_bounded_and_spares_other_files(monkeypatch):
    monkeypatch.setattr(cache, "MAX_FILES", 3)
    cache.directory().mkdir()
    (cache.directory() / "mine.kernel").write_text("keep")
    for number in range(6):
        cache.write(cache.key_of(str(number)), b"code")
    assert len(list(cache.directory().iterdir())) == 4
    assert (cache.directory() / "mine.kernel").exists()


WRITER = """
import runpy, sys
cache = runpy.run_path(sys.argv[1])
key = cache["key_of"]("one")
for _ in range(150):
    cache["write"](key, sys.argv[2].encode() * 100_000)
    assert cache["read"](key) in (b"a" * 100_000, b"b" * 100_000, b"c" * 100_000)
"""


@pytest.mark.slow
def test_processes_that_write_at_once_never_see_half_a_kernel():
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, cache.__file__, c]) for c in "abc"]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert len(list(cache.directory().iterdir())) == 1


SECOND_PROCESS = """
import sys, jax, numpy as np, jaxuq as uq
from jaxuq.engines.fused import cache
assert not {"numba", "llvmlite", "cupy"} & set(sys.modules)
jax.config.update("jax_enable_x64", True)
cache.write = None
model = uq.ODEModel(lambda t, y, x: -x * y, 1.0, [0.5, 1, 2], solver=uq.Rodas5P())
assert abs(uq.push_forward(model, [1.0], backend="fused").u[0, 1] - np.exp(-1)) < 1e-6
"""


def test_another_process_finds_the_kernel():
    fused(decay_model(solver=uq.Rodas5P()), rates())
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    root = Path(uq.__file__).parents[1]
    subprocess.run([sys.executable, "-c", SECOND_PROCESS], env=environment, cwd=root, check=True)


@pytest.fixture
def card(monkeypatch, tmp_path):
    """The host stands in for a GPU, in eager calls and in traced ones."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    monkeypatch.setitem(sys.modules, "cupy", cupy_on_the_host(tmp_path))
    monkeypatch.setattr(solver_module, "_platform", lambda x: "cuda")
    monkeypatch.setattr(eager, "local", lambda x: x)
    monkeypatch.setattr(launch, "_on_stream", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(RowJob, "run", lambda job, _, *a, run=RowJob.run: run(job, "cuda", *a))


@pytest.mark.filterwarnings("error:The fused kernel")
@pytest.mark.parametrize("seed", [0, 3])
def test_cuda_source_run_on_the_host_agrees(seed, request):
    model, x = generated(seed, uq.Rodas5P() if seed % 2 else None)
    expected = fused(model, x)
    request.getfixturevalue("card")
    assert_same(fused(model, x), expected, rtol=1e-6)
    assert compile_seconds(model, x) == 0
    assert first_kernel(model, x).call.args[0].args[0]._is_checked


@pytest.mark.slow
@pytest.mark.filterwarnings("error:The fused kernel")
def test_a_cuda_kernel_that_agrees_is_the_default_for_values_and_derivatives(card):
    model, x = uq.ODEModel(lambda t, y, x: x * (1 - y), 0, TIMES), np.append(rates(), [[1e7]], 0)
    ensemble = uq.push_forward(model, x)
    assert ensemble.backend == "fused"
    slopes = jax.jit(jax.vmap(jax.jacfwd(model)))(x)
    for u in (ensemble.u, jax.jit(jax.vmap(model))(x)):
        np.testing.assert_allclose(u, 1 - np.exp(-x * TIMES), rtol=1e-5)
    for found in (slopes, uq.jacobians(ensemble)):
        np.testing.assert_allclose(found[..., 0], TIMES * np.exp(-x * TIMES), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("old", "new"), [(" = -v", " = +v"), ("typedef", "mistake")])
@pytest.mark.parametrize("traced", [False, True])
def test_a_faulty_cuda_kernel_warns_and_changes_no_result(traced, old, new, card, monkeypatch):
    monkeypatch.setattr(cuda, "print_cuda", lambda *a: print_cuda(*a).replace(old, new))
    model = decay_model(rtol=1e-7 if old == "typedef" else 2e-7)
    with pytest.warns(RuntimeWarning, match="will not be used on the GPU"):
        u = jax.jit(jax.vmap(model))(rates()) if traced else uq.push_forward(model, rates()).u
        u = np.asarray(u)
    np.testing.assert_allclose(u, np.exp(-rates() * TIMES), rtol=1e-5)
    assert uq.push_forward(model, rates()).backend == "diffrax"


@pytest.mark.parametrize("has_cupy", [True, False])
def test_lowered_for_cuda_it_is_a_callback_only_with_cupy(has_cupy, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "cupy", cupy_on_the_host(tmp_path) if has_cupy else None)
    traced = jax.jit(jax.vmap(decay_model())).trace(rates())
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert ("xla_buffer_python_gpu_callback" in text) == has_cupy != ("stablehlo.while" in text)


@pytest.mark.slow
def test_jacobians_without_the_kernel_fit_a_card(monkeypatch):
    x = jnp.tile(propane.network().rates, (2**16, 1))
    task = JacobianTask.of(task_of(propane.model(solver=uq.Rodas5P()), x))
    attempt = task.attempts(eager=True)[0]
    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        group = task.kernel(attempt, x, Demand(None, len(x))).group
    compiled = jax.jit(lambda row, x: jax.vmap(row)(x)).lower(task.row([attempt]), x[:8]).compile()
    assert 2**28 < group * compiled.memory_analysis().temp_size_in_bytes / 8 < 2**32


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize(
    ("seed", "dtype", "directions"),
    [
        (0, np.float64, 0),
        (3, np.float32, 0),
        pytest.param(1, np.float64, 4, marks=pytest.mark.slow),
    ],
)
def test_cuda_source_compiles(seed, dtype, directions, tmp_path):
    model, _ = generated(seed, uq.Rodas5P() if seed % 2 else None)
    listing = Listing(program_of(model, 4, dtype, directions))
    (tmp_path / "k.cu").write_text(print_cuda(listing, np.dtype(dtype)))
    subprocess.run(["nvcc", "-arch=sm_90", "-ptx", "k.cu"], cwd=tmp_path, check=True)
    assert ".entry solve" in (tmp_path / "k.ptx").read_text()


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
@pytest.mark.parametrize("seed", range(4))
def test_on_a_gpu(seed):
    pytest.importorskip("cupy")
    model, x = generated(seed, uq.Rodas5P() if seed % 2 else None)
    on_device = jnp.asarray(x)
    found = fused(model, on_device)
    assert found[0].devices() == on_device.devices()
    assert_same(found, by_diffrax(model, x), rtol=1e-6)
