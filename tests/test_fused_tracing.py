"""JAX functions, evaluated on scalars and compiled, give what JAX gives."""

import shutil
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fused_tools import cupy_on_the_host
from jax import lax

from jaxuq.engines.fused import Unsupported, cpu, sparse
from jaxuq.engines.fused import scalars as s
from jaxuq.engines.fused.cuda import CudaKernel
from jaxuq.engines.fused.program import Program
from jaxuq.engines.fused.tracing import evaluate

pytest.importorskip("llvmlite")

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
    "batched indices": lambda x: [
        jax.vmap(lambda row, i: row[i])(x.reshape(2, 3), np.array([2, 0])),
        jax.vmap(lambda row, i: row.at[i].add(1))(x.reshape(2, 3), np.array([2, 7])),
        x.reshape(3, 2).at[PICKS, ::-1].max(x[:2], mode="clip"),
        x.at[(4 * x).astype(int)].get(mode="fill", fill_value=5),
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


def on_scalars(function, size=6):
    program = Program(size)
    like = jax.ShapeDtypeStruct((size,), np.float64)
    return program, evaluate(flat(function), (like,), list(program.inputs))


@pytest.fixture(scope="module")
def everything():
    x = np.random.default_rng(0).uniform(-1.9, 1.9, (37, 6))
    each = jax.jit(jax.vmap(lambda row: [flat(f)(row) for f in FUNCTIONS.values()]))(x)
    program, outputs = on_scalars(lambda row: [f(row) for f in FUNCTIONS.values()])
    program.finish(outputs, 0.0)
    return program, x, dict(zip(FUNCTIONS, each, strict=True))


@pytest.mark.parametrize("build", ["vector math", "plain math", "cuda"])
def test_primitives_match_jax(everything, build, monkeypatch, tmp_path):
    program, x, expected = everything
    monkeypatch.setenv("JAXUQ_CACHE_DIR", str(tmp_path))
    if build == "plain math":
        monkeypatch.setattr(cpu._host(), "vector_math", None)
    if build == "cuda":
        if not shutil.which("g++"):
            pytest.skip("needs g++")
        monkeypatch.setitem(sys.modules, "cupy", cupy_on_the_host(tmp_path))
    kernel = (CudaKernel if build == "cuda" else cpu.CpuKernel)(program, x.dtype)
    outputs = np.full((len(x) + 1, kernel.outputs), 123.0)
    kernel.launch(x, np.zeros(1), outputs[:-1], np.empty(len(x)))
    assert (outputs[-1] == 123).all()
    start = 0
    for name, values in expected.items():
        found, start = outputs[:-1, start : start + values.shape[1]], start + values.shape[1]
        np.testing.assert_allclose(found, values, rtol=1e-12, atol=1e-14, err_msg=name)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (jnp.sort, "primitive `sort`"),
        (lambda x: x.at[0].apply(jnp.sin), "apply"),
        (lambda x: (100 * x).astype(jnp.int8), "convert_element_type"),
        (lambda x: jnp.fft.fft(x).real, "type complex"),
        (lambda x: lax.while_loop(lambda a: a < 1, lambda a: a + 1, x[0]), "while_loop"),
        (lambda x: x.at[x[0].astype(int)].set(0), "indices that are not constant"),
        (lambda x: (jax.debug.print("hello"), x), "primitive `debug"),
        (lambda x: jnp.ones((3000, 3000)) * x[0], "too large"),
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
    ops = [line.op for line in program.instructions]
    assert (ops.count("mul"), ops.count("exp"), ops.count("load")) == (2, 2, 2)


def as_entries(matrix):
    return {(int(i), int(j)): float(matrix[i, j]) for i, j in np.argwhere(matrix)}


@pytest.mark.parametrize("seed", range(20))
def test_sparse_lu_matches_lapack(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(1, 25))
    matrix = rng.normal(size=(size, size)) * (rng.random((size, size)) < rng.random())
    matrix += 2 * size * np.eye(size)
    vector = rng.normal(size=size)
    found = sparse.substitute(*sparse.factor(as_entries(matrix), size), vector.tolist())
    np.testing.assert_allclose(found, np.linalg.solve(matrix, vector), atol=1e-14)


def test_the_order_of_pivots_keeps_an_arrow_matrix_sparse():
    arrow = 9 * np.eye(30)
    arrow[0, 1:] = arrow[1:, 0] = 1
    assert len(sparse.factor(as_entries(arrow), 30)[1]) == np.count_nonzero(arrow)
