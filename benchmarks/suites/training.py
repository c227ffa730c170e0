"""Training a neural field.

One gradient of a loss on 1,024 solves with 10 readings each, by the weights of a field with 2
states, 2 inputs and two hidden layers of 14. The error is the gradient's, relative to its largest
entry, against Diffrax at a tolerance of 1e-11. Diffrax's tolerance is lowered until it errs by at
most three times as much as jaxuq. The first call includes compiling, with empty caches.
"""

from collections.abc import Iterator
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

import jaxuq as uq
from benchmarks.harness import Row, empty_kernel_cache, measure
from benchmarks.ode_peers import against_target, gain

TIMES, START = np.linspace(0.5, 5, 10), np.array([1.0, 0.5])


class NeuralField(eqx.Module):
    network: eqx.nn.MLP

    def __call__(self, t: Any, y: Array, x: Array) -> Array:
        return 3 * self.network(jnp.append(y, x)) - x * y


def run() -> Iterator[Row]:
    key = jax.random.key(0)
    field = NeuralField(eqx.nn.MLP(4, 2, 14, 2, jnp.tanh, key=key))
    x = uq.Box([0.2, 0.2], [2.0, 2.0]).nodes(key, 1024)
    title = f"{ravel_pytree(eqx.filter(field, eqx.is_array))[0].size} weights, N = {len(x):,}"

    def by_jaxuq(field: NeuralField, x: Array, backend: Any) -> Array:
        return uq.push_forward(uq.ODEModel(field, START, TIMES), x, backend=backend).u

    def by_diffrax(field: NeuralField, x: Array, rtol: Array) -> Array:
        def solve(x: Array) -> Any:
            return diffrax.diffeqsolve(
                *(diffrax.ODETerm(field), diffrax.Tsit5(), 0.0, TIMES[-1], None, START, x),
                saveat=diffrax.SaveAt(ts=TIMES),
                stepsize_controller=diffrax.PIDController(rtol, rtol / 100),
            ).ys

        return jax.vmap(solve)(x).reshape(len(x), -1)

    @eqx.filter_jit
    def gradient(solve: Any, field: NeuralField, x: Array, option: Any) -> Array:
        slopes = eqx.filter_grad(lambda f: (solve(f, x, option).mean(0) ** 2).sum())(field)
        return ravel_pytree(slopes)[0]

    with empty_kernel_cache():
        ours = measure(title, "jaxuq", lambda: gradient(by_jaxuq, field, x, None))
    compiled = measure(title, "", lambda: gradient(by_diffrax, field, x, jnp.array(1e-3)))
    exact = gradient(by_diffrax, field, x, jnp.array(1e-11))

    def error(found: Array) -> float:
        return float(jnp.abs(found - exact).max() / jnp.abs(exact).max())

    ours.error, rtol = error(gradient(by_jaxuq, field, x, None)), jnp.array(1e-3)
    while error(gradient(by_diffrax, field, x, rtol)) > 3 * ours.error:
        rtol /= 2
    who, note = "vmapped Diffrax, checkpointed adjoint", f"rtol {rtol:.0e}"
    peer = measure(title, who, lambda: gradient(by_diffrax, field, x, rtol), error=error, note=note)
    peer.first_s = compiled.first_s
    ours.note = "target: compiled in 12 s"
    yield from (ours, peer, against_target(title, "against Diffrax", [gain(ours, peer)], 2))
