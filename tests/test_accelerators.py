"""What a card would do differently, checked by lowering for CUDA and by emulation on the CPU."""

import re
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxuq as uq
from jaxuq.engines.batches import Kernel
from jaxuq.ensemble.chunks import run_chunks

MATRIX = np.array([[-1.0, 0.5], [0.3, -2.0]], np.float32)
NODES = np.linspace(0.5, 1.5, 8, dtype=np.float32).reshape(4, 2)


def precisions(function):
    text = jax.jit(function).trace(NODES).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    return {"".join(re.findall(r"precision = \[(\w+)", line)) for line in products}


def outputs(x):
    helper = jax.jit(lambda x: MATRIX @ x)
    return uq.push_forward(lambda x: jnp.tanh(helper(x)) @ MATRIX, x).u


def solutions(x):
    model = uq.ODEModel(lambda t, y, x: x * (MATRIX @ y), [1.0, 0.0], [1.0], solver=uq.Rodas5P())
    return uq.push_forward(model, x, backend="diffrax").u


@pytest.mark.parametrize("function", [outputs, jax.grad(lambda x: outputs(x).sum()), solutions])
def test_a_models_matrix_products_are_not_left_to_tf32(function, float32):
    assert precisions(function) == {"HIGHEST"}
    assert jax.config.jax_default_matmul_precision is None


def test_a_precision_that_the_user_chose_stands(float32):
    with jax.default_matmul_precision("tensorfloat32"):
        assert precisions(outputs) == {"HIGH"}


def test_every_devices_thread_has_the_callers_contexts(float32):
    seen = {}

    def call(x):
        seen[threading.get_ident()] = jax.config.jax_default_matmul_precision
        return x + 1e-12, jnp.zeros(len(x), jnp.int32)

    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        # Rows that are JAX's, and not NumPy's, take an accelerator's path.
        parts = [jnp.ones((3, 1))] * 2
        results = run_chunks(Kernel(call, 2, 2, 1, None), parts, False)
    assert list(seen.values()) == ["highest"] * 2
    for u, _ in results:
        np.testing.assert_array_equal(np.asarray(u), np.full((3, 1), 1 + 1e-12))
