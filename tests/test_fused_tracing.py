"""JAX functions, evaluated on scalars and compiled, give what JAX gives."""

import gc
import itertools
import operator
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fused_tools import cupy_on_the_host
from jax import lax

from jaxuq.engines.fused import Unsupported, calculus, cpu, elementwise, sparse
from jaxuq.engines.fused import scalars as s
from jaxuq.engines.fused.cuda import CudaKernel
from jaxuq.engines.fused.listing import Listing
from jaxuq.engines.fused.print_cuda import print_cuda
from jaxuq.engines.fused.program import Program
from jaxuq.engines.fused.tracing import evaluate

MATRIX = np.array([[1.0, 0, -2, 0, 0, 3], [0, 0, 0, 0, 0, 0], [0.5, 1, 0, 0, -1, 0]])
PICKS = np.array([4, 0, 0, -1])
KNOTS, HEIGHTS = np.array([-2.0, -0.5, 0, 0.7, 2]), np.array([1.0, 3, -1, 0, 2])

FUNCTIONS = {
    "arithmetic": lambda x: (x[0] - x) * x[1] / (2 + x[2]) - 1 / x,
    "powers": lambda x: [x**3, x**-2, x**2.0, x**1.5, x**0.3, 2**x, abs(x) ** x[0], lax.rsqrt(x)],
    "exponentials": lambda x: [f(x) for f in (jnp.exp, jnp.expm1, jnp.log, jnp.log1p, jnp.exp2)],
    "circular": lambda x: [f(x) for f in (jnp.sin, jnp.cos, jnp.tan, jnp.asin, jnp.acos, jnp.atan)],
    "hyperbolic": lambda x: [f(x) for f in (jnp.sinh, jnp.cosh, jnp.tanh, jnp.asinh, jnp.atanh)],
    "special": lambda x: [lax.erf(x), lax.erfc(x), jnp.cbrt(x), jnp.atan2(x, x[0]), jnp.log2(x)],
    "gamma": lambda x: lax.lgamma(x),
    "signed zero": lambda x: jnp.exp(-1 / (0 - jnp.minimum(x, 0))),
    "activations": lambda x: [f(x) for f in (jax.nn.relu, jax.nn.softplus, jax.nn.sigmoid)],
    "rounding": lambda x: [f(3 * x) for f in (jnp.floor, jnp.ceil, jnp.round, lax.round, jnp.sign)],
    "remainders": lambda x: [x % 0.7, x // 0.3, jnp.fmod(x, x[0])],
    "integers": lambda x: [(9 * x).astype(int) // 3, (9 * x).astype(int) % 4, (x > 0).sum()],
    "nan passes on": lambda x: [jnp.maximum(jnp.log(x), 0), jnp.minimum(x[0], jnp.sqrt(x))],
    "logic": lambda x: [(x > 0) & ~(x[0] >= 1), (x < 0) ^ (x[1] < 0), (x > 1).any(), x == x[2]],
    "choices": lambda x: [jnp.where(x > 0, jnp.log(x), x), jnp.clip(x, -1, x[0])],
    "moves": lambda x: [x[::-2], x.reshape(2, 3).T, jnp.roll(x, 2), jnp.tile(x, 2), *x[:2]],
    "pads": lambda x: [jnp.pad(x, (1, 2)), lax.pad(x, x[0], [(-2, 1, 1)]), jnp.diag(x[:3], 1)],
    "gathers": lambda x: [x[PICKS], x.reshape(2, 3)[[1, 0], [2, 2]], jnp.take(x, PICKS + 2)],
    "scatters": lambda x: [
        x.at[PICKS].add(x[:4]),
        x.at[1:3].set(7.0),
        x.at[PICKS + 2].mul(x[0]),
        lax.dynamic_update_slice(x, x[:2], [5]),
    ],
    "products": lambda x: [MATRIX @ x, jnp.einsum("bi,bj->bji", *[x.reshape(2, 3)] * 2), x @ x],
    "reductions": lambda x: [
        x.reshape(2, 3).prod(1),
        x.max(),
        jnp.cumsum(x),
        lax.cummin(x, 0, True),
    ],
    "tables": lambda x: [jnp.interp(x[:2], KNOTS, HEIGHTS), x[(2 * x[0]).astype(int)]],
    "branches": lambda x: lax.switch((2 * x[0]).astype(int), [jnp.sin, jnp.negative, abs], x),
    "loops": lambda x: [
        lax.scan(lambda c, a: (c * a + x[0], c), 1.0, x, reverse=True),
        lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] * x), (0, x)),
    ],
    "batched loops": lambda x: jax.vmap(lambda n, v: lax.fori_loop(0, n, lambda _, p: p * v, v))(
        np.array([2, 0, 3]), x.reshape(3, 2)
    ),
    "batched indices": lambda x: [
        jax.vmap(lambda row, i: row[i])(x.reshape(2, 3), np.array([2, 0])),
        jax.vmap(lambda row, i: row.at[i].add(1))(x.reshape(2, 3), np.array([2, 7])),
        x.reshape(3, 2).at[PICKS, ::-1].max(x[:2], mode="clip"),
        x.at[(4 * x).astype(int)].get(mode="fill", fill_value=5),
    ],
    "computed places": lambda x: [
        x.at[(4 * x[0]).astype(int)].set(x[1]),
        x.reshape(3, 2).at[(2 * x[:4]).astype(int), 1].add(x[2:]),
        x.reshape(3, 2).at[(2 * x[:2]).astype(int)].add(x[2:].reshape(2, 2)),
    ],
    "positions": lambda x: [x.reshape(2, 3).argmax(0), jnp.argmin(jnp.log(x)), jnp.argmax(x > 1)],
    "linear systems": lambda x: [
        jax.jacfwd(lambda x: jnp.linalg.solve(jnp.diag(3 + x[:3])[::-1] + x[3:] / 9, x[:3]))(x),
        jnp.linalg.inv(x[:4].reshape(2, 2) + 4 * jnp.eye(2)[::-1]),
        lax.linalg.triangular_solve(3 + x[:4].reshape(2, 2), x.reshape(3, 2), lower=True),
    ],
    "constants": lambda x: x[:3] * jnp.linalg.solve(jnp.eye(3) + 1, jnp.arange(3.0)),
    "derivatives": lambda x: jax.jacfwd(lambda x: jnp.tanh(x[PICKS]).prod() * jax.nn.relu(x))(x),
}


def flat(function):
    return lambda x: jnp.concatenate(
        [jnp.ravel(leaf).astype(x.dtype) for leaf in jax.tree.leaves(function(x))]
    )


def on_scalars(function, size=6, dtype=np.float64, **options):
    program = Program(size)
    like = jax.ShapeDtypeStruct((size,), dtype)
    return program, evaluate(flat(function), (like,), list(program.inputs), **options)


@pytest.fixture(autouse=True)
def own_disk_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXUQ_CACHE_DIR", str(tmp_path))


def run(kernel, x):
    outputs = np.full((len(x) + 1, kernel.outputs), 123.0, x.dtype)
    kernel.launch(x, np.zeros(1, x.dtype), outputs[:-1], np.empty(len(x), x.dtype))
    assert (outputs[-1] == 123).all()
    return outputs[:-1]


@pytest.fixture(params=["vector math", "plain math", "cuda"])
def make_kernel(request, monkeypatch, tmp_path):
    if request.param == "plain math":
        monkeypatch.setattr(cpu._host(), "vector_math", None)
    if request.param != "cuda":
        return cpu.CpuKernel
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    monkeypatch.setitem(sys.modules, "cupy", cupy_on_the_host(tmp_path))

    def on_the_host(program, dtype):
        kernel = CudaKernel(program, dtype)
        # Its own check would put the CPU's results in place of any that are wrong.
        kernel._is_checked = True
        return kernel

    return on_the_host


@pytest.fixture(scope="module")
def everything():
    x = np.random.default_rng(0).uniform(-1.9, 1.9, (37, 6))
    each = jax.jit(jax.vmap(lambda row: [flat(f)(row) for f in FUNCTIONS.values()]))(x)
    program, outputs = on_scalars(lambda row: [f(row) for f in FUNCTIONS.values()], exact=True)
    program.finish(outputs, 0.0)
    return program, x, dict(zip(FUNCTIONS, each, strict=True))


def test_primitives_match_jax(everything, make_kernel):
    program, x, expected = everything
    outputs, start = run(make_kernel(program, x.dtype), x), 0
    for name, values in expected.items():
        found, start = outputs[:, start : start + values.shape[1]], start + values.shape[1]
        np.testing.assert_allclose(found, values, rtol=1e-12, atol=1e-14, err_msg=name)


def whole(a, dtype=jnp.int32):
    return jnp.clip(a, -1000, 1000).astype(dtype)


AT_BOUNDARIES = {
    "quotient": lambda a, b: a / b,
    "root of a gap": lambda a, b: jnp.sqrt(1 - a / b),
    "root of a difference of products": lambda a, b: jnp.sqrt(a * a - b * b),
    "maximum": jnp.maximum,
    "minimum": jnp.minimum,
    "maximum with zero": lambda a, b: jnp.maximum(a, 0),
    "minimum with zero": lambda a, b: jnp.minimum(a, 0),
    "maximum with a size": lambda a, b: jnp.maximum(a, abs(b)),
    "choice of zeros": lambda a, b: jnp.where(a > b, 0.0, -0.0),
    "zero times a logarithm": lambda a, b: 0 * jnp.log(a),
    "zero over": lambda a, b: 0 / a,
    "rsqrt": lambda a, b: lax.rsqrt(a),
    "pow": lambda a, b: a**b,
    **{f"power {p}": lambda a, b, p=p: a**p for p in (0, 3, -3, 3.0, 0.5, -0.5, 1.5, -1.5, 0.7)},
    **{
        f.__name__: lambda a, b, f=f: f(a)
        for f in (jnp.log, jnp.log1p, jnp.exp, jnp.expm1, jnp.tanh, jnp.acos, jnp.cbrt, jnp.sign)
    },
    "round": lambda a, b: lax.round(a),
    "atan2": jnp.atan2,
    "fmod": jnp.fmod,
    "to an integer": lambda a, b: a.astype(jnp.int32),
    "whole quotient": lambda a, b: lax.div(whole(a), whole(b)),
    "whole remainder": lambda a, b: lax.rem(whole(a), whole(b)),
    "short overflow": lambda a, b: whole(a, jnp.int8) * 100 + whole(b, jnp.int8),
    "unsigned overflow": lambda a, b: whole(a, jnp.uint16) - whole(b, jnp.uint16),
    "overflow": lambda a, b: (2.0**28 * whole(a).clip(-7, 7)).astype(jnp.int32) * 3,
    "in float32": lambda a, b: a.astype(jnp.float32) + 1e-9 > b.astype(jnp.float32),
    "searchsorted": lambda a, b: jnp.searchsorted(KNOTS.astype(a.dtype), a, side="right"),
}
EXACT_OPERATIONS = [
    *(operator.add, operator.sub, operator.mul, operator.mul, operator.truediv),
    *(jnp.maximum, jnp.minimum, lambda a, b: jnp.where(a >= b, a, -b)),
    *(lambda a, b: jnp.sqrt(a), lambda a, b: jnp.floor(a), lambda a, b: a**6),
]


def generated(rng, depth):
    """A formula that IEEE 754 defines to the last bit."""
    if depth == 0:
        side = rng.integers(2)
        return lambda *pair: pair[side]
    operation = EXACT_OPERATIONS[rng.integers(len(EXACT_OPERATIONS))]
    left, right = generated(rng, depth - 1), generated(rng, rng.integers(depth))
    return lambda a, b: operation(left(a, b), right(a, b))


@pytest.fixture(scope="module", params=[np.float64, np.float32])
def boundaries(request):
    """JAX runs one primitive at a time here, since under `jit` XLA makes rewrites of its own."""
    rng = np.random.default_rng(0)
    sizes = np.array([0, 0.1, 0.5, 1, 2, 3, 49, 1e12, np.inf])
    pairs = list(itertools.product([*sizes, *-sizes, np.nan], repeat=2))
    x = np.array(pairs + [(a, a) for a in rng.uniform(0, 9, 100)], request.param)
    formulas = {f"generated {seed}": generated(rng, 3) for seed in range(60)}
    # Only what reaches a comparison, a root or a division is promised to the last bit.
    cases = {name: lambda a, b, f=f: 1 / f(a, b) for name, f in formulas.items()} | AT_BOUNDARIES
    expected = {name: np.asarray(f(*jnp.asarray(x.T)), x.dtype) for name, f in cases.items()}
    program, outputs = on_scalars(
        lambda row: [f(*row) for f in cases.values()], 2, x.dtype, exact=True
    )
    program.finish(outputs, 0.0)
    return program, x, expected


def test_boundary_values_match_jax(boundaries, make_kernel):
    program, x, expected = boundaries
    outputs, info = run(make_kernel(program, x.dtype), x), np.finfo(x.dtype)
    for found, (name, values) in zip(outputs.T, expected.items(), strict=True):
        rtol = 0 if name.startswith("generated") else 8 * info.eps
        # The host's build of the CUDA source keeps the subnormal numbers that XLA flushes.
        rows = (abs(x) != x.dtype.type(1e12)).all(1) | (make_kernel is cpu.CpuKernel)
        found, values = found[rows], values[rows]
        np.testing.assert_allclose(found, values, rtol, info.tiny, err_msg=name)
        zero = values == 0
        np.testing.assert_array_equal(np.signbit(found[zero]), np.signbit(values[zero]), name)


def test_a_divisor_that_never_changes_is_still_divided_by():
    program = Program(1)
    divisor = program.inputs[0]
    state, fixed = program.variable(divisor), program.variable(49.0)
    program.finish([state / divisor, fixed / 49.0], 0.0)
    x = np.arange(1.0, 200)[:, None]
    np.testing.assert_array_equal(run(cpu.CpuKernel(program, x.dtype), x), 1)


def test_cuda_fuses_no_product_that_reaches_a_root():
    program = Program(2)
    a, b = program.variables(list(program.inputs))
    program.finish([s.call("sqrt", 1 - s.multiply(a, b)), 1 - s.multiply(a, a)], 0.0)
    source = print_cuda(Listing(program), np.dtype(np.float32))
    assert (source.count("__fmul_rn("), source.count(" * v")) == (1, 1)


ON_A_SMALL_STACK = """
import threading
import numpy as np
from jaxuq.engines.fused import cpu, program

large = program.Program(1)
cells, total = large.cells(40_000), large.variable(0.0)
for i in large.count(0, cells.size, unroll=False):
    large.assign((cells[i], large.inputs[0]))
for i in large.count(0, cells.size, unroll=False):
    large.assign((total, total + cells[i]))
large.finish([total], 0.0)
x, u = np.ones((99, 1)), np.zeros((99, 1))
kernel = cpu.CpuKernel(large, x.dtype)
threading.stack_size(2**18)
thread = threading.Thread(target=kernel.launch, args=(x, np.zeros(1), u, np.zeros(99)))
thread.start()
thread.join()
assert (u == cells.size).all()
"""


def test_a_large_kernel_runs_in_a_thread_with_a_small_stack():
    subprocess.run([sys.executable, "-c", ON_A_SMALL_STACK], check=True)


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="reads Linux's list of mappings")
def test_a_dropped_kernel_gives_back_its_mappings():
    def executable_mappings_after(numbers):
        for number in numbers:
            program = Program(1)
            program.finish([program.inputs[0] + number], 0.0)
            assert run(cpu.CpuKernel(program, np.dtype(float)), np.ones((1, 1))) == 1 + number
        return Path("/proc/self/maps").read_text().count("r-xp")

    gc.collect()
    assert executable_mappings_after([1.0]) >= executable_mappings_after(map(float, range(2, 22)))


def test_a_compiler_that_does_not_work_is_a_reason(monkeypatch):
    monkeypatch.delattr("llvmlite.binding.create_lljit_compiler")
    with pytest.raises(Unsupported, match="working llvmlite"):
        cpu._Host()


def test_a_failure_that_is_no_known_limit_is_told_apart(monkeypatch):
    monkeypatch.setitem(elementwise.RULES, "sin", lambda a: a.missing)
    with pytest.raises(s.Unforeseen, match=r"`sin`.*missing"):
        on_scalars(jnp.sin)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (jnp.sort, "primitive `sort`"),
        (lambda x: x.at[0].apply(jnp.sin), "apply"),
        (lambda x: x.astype(jnp.int32) * 1103515245, "multiplies integers"),
        (lambda x: jnp.fft.fft(x).real, "type complex"),
        (lambda x: lax.while_loop(lambda a: a < 1, lambda a: a + 1, x[0]), "while_loop"),
        (lambda x: x.at[x[0].astype(int)].set(0, mode="clip"), "indices that are not constant"),
        (lambda x: (jax.debug.print("hello"), x), "primitive `debug"),
        (lambda x: jnp.ones((4000, 4000)) * x[0], "too large"),
    ],
)
def test_refusals_give_the_reason(function, reason):
    with pytest.raises(Unsupported, match=reason):
        on_scalars(function)


def test_the_zeros_of_a_jacobian_are_found():
    _, entries = on_scalars(jax.jacfwd(lambda y: jnp.roll(y, 1) * jnp.sin(y)), size=8)
    pattern = ~np.array(list(map(s.is_zero, entries))).reshape(8, 8)
    np.testing.assert_array_equal(pattern, np.eye(8) + np.roll(np.eye(8), -1, 1))


def test_equal_formulas_are_computed_once_and_unused_ones_never():
    program, outputs = on_scalars(lambda x: [jnp.exp(x[0] * x[1]), jnp.exp(x[1] * x[0] * x)[0]])
    program.finish(outputs, 0.0)
    ops = [line.op for line in Listing(program).instructions]
    assert (ops.count("mul"), ops.count("exp"), ops.count("load")) == (2, 2, 2)


def as_entries(matrix):
    return {(int(i), int(j)): float(matrix[i, j]) for i, j in np.argwhere(matrix)}


@pytest.mark.parametrize("most_to_write_out", [0, 10**6])
@pytest.mark.parametrize("seed", range(6))
def test_sparse_lu_matches_lapack(seed, most_to_write_out, monkeypatch):
    monkeypatch.setattr(sparse, "MOST_PRODUCTS_TO_WRITE_OUT", most_to_write_out)
    rng = np.random.default_rng(seed)
    size = int(rng.integers(1, 25)) if seed else 1
    matrix = rng.normal(size=(size, size)) * (rng.random((size, size)) < rng.random() / 2)
    matrix += 2 * size * np.eye(size)
    program, sides = Program(size), rng.normal(size=(3, size))
    system = sparse.factorise(program, as_entries(matrix), size)
    solutions = list(program.cells(2 * size))
    system.solve(solutions[:size], list(program.inputs))
    system.solve(solutions[size:], list(program.inputs), transposed=True)
    program.finish(solutions, 0.0)
    expected = np.vstack([np.linalg.solve(a, sides.T) for a in (matrix, matrix.T)]).T
    np.testing.assert_allclose(
        run(cpu.CpuKernel(program, sides.dtype), sides), expected, atol=1e-14
    )


def test_the_order_of_pivots_keeps_an_arrow_matrix_sparse():
    arrow = 9 * np.eye(30)
    arrow[0, 1:] = arrow[1:, 0] = 1
    pivots = sparse.pivots_of(as_entries(arrow), 30)
    assert sum(1 + len(p.right) + len(p.below) for p in pivots) == np.count_nonzero(arrow)


@jax.custom_jvp
def with_a_made_up_slope(a, b):
    return jnp.floor(a)


with_a_made_up_slope.defjvp(lambda p, t: (jnp.floor(p[0]), p[1] * t[0] + jnp.roll(t[1], 1)))

# JAX lacks the first, and miscounts a maximum that is scattered twice.
WITHOUT_A_REFERENCE = "scatters", "batched indices"
DIFFERENTIABLE = {
    **{name: f for name, f in FUNCTIONS.items() if name not in WITHOUT_A_REFERENCE},
    "rules": lambda x: [with_a_made_up_slope(x, x**2), x * lax.stop_gradient(x), jnp.acosh(3 + x)],
}


@pytest.mark.slow
def test_derivatives_of_formulas_match_jax_in_both_modes():
    function = flat(lambda row: [f(row) for f in DIFFERENTIABLE.values()])
    x, program = np.random.default_rng(1).uniform(0.1, 0.9, (5, 6)), Program(6)
    variables, like = program.variables(list(program.inputs)), jax.ShapeDtypeStruct((6,), float)
    expected = jax.jit(jax.vmap(jax.jacfwd(function)))(x)
    defined = np.isfinite(expected).all((0, 2))
    assert defined.mean() > 0.95
    outputs = np.array(evaluate(function, (like,), variables, exact=True))[defined].tolist()
    forward = [row.get(j, 0.0) for row in calculus.jacobian(outputs, variables) for j in range(6)]
    pulls = np.cos(np.arange(len(outputs)))
    by_loads = calculus.Calculus(lambda node: node.op == "load")
    backward = by_loads.backward(outputs, pulls.tolist(), lambda leaf: True)
    program.finish([*forward, *map(backward.get, variables)], 0.0)
    found = run(cpu.CpuKernel(program, x.dtype), x)
    expected = expected[:, defined]
    np.testing.assert_allclose(found[:, :-6].reshape(expected.shape), expected, 1e-10, 1e-12)
    np.testing.assert_allclose(found[:, -6:], pulls @ expected, 1e-10)
