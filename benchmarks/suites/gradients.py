"""Gradients through non-stiff ODE ensembles.

The loss is the sum of the squared readings, and it is differentiated by the logarithms of the first
ten inputs, or of all if there are fewer. The error is that of each row's own gradient, against
central differences of SciPy's LSODA at a tolerance of 1e-12. Diffrax is timed in both modes, at a
tolerance where it errs by one to three times as much as jaxuq, and the faster counts. It gets 2,048
rows on a CPU, where that is as quick for each row as any larger batch.
"""

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import jaxuq as uq
from benchmarks import ode_models
from benchmarks.harness import Row, empty_kernel_cache, measure, skipped
from benchmarks.ode_peers import (
    Peer,
    Reference,
    against_target,
    at_equal_error,
    gain,
    vmapped_diffrax,
)

NUMBERS = 10
_STEP = 1e-4


class Differences(Reference):
    """Each row's gradient in place of its readings."""

    def __init__(self, case: ode_models.Case, x: Any) -> None:
        def losses(logs: np.ndarray) -> np.ndarray:
            return (Reference(case, moved(x[:12], logs)).u ** 2).sum(1)

        steps = _STEP * np.eye(min(NUMBERS, x.shape[1]))
        self.x, self.u = x[:12], np.stack([losses(h) - losses(-h) for h in steps], 1) / (2 * _STEP)


def moved(x: Array, logs: Any) -> Array:
    return jnp.hstack([x[:, : logs.shape[-1]] * jnp.exp(logs), x[:, logs.shape[-1] :]])


def gradients_of(solve: Callable[..., Array], *, forward: bool) -> Peer:
    """The gradient of each row's loss. Their sum is the ensemble's, and costs no less."""

    def gradients(x: Array, *rest: Any) -> Array:
        def losses(logs: Array) -> Array:
            return (solve(moved(x, logs), *rest) ** 2).sum(1)

        logs = jnp.zeros((len(x), min(NUMBERS, x.shape[1])))
        return jax.jacfwd(losses)(logs[0]) if forward else jax.grad(lambda a: losses(a).sum())(logs)

    return jax.jit(gradients)


def run() -> Iterator[Row]:
    if not importlib.util.find_spec("numba"):
        yield skipped("all", "jaxuq", "Numba, which the reference needs, is not installed")
        return
    with empty_kernel_cache():
        yield from compare(ode_models.NON_STIFF, 25)


def compare(
    cases: Sequence[Callable[[], ode_models.Case]], target: float, n: int | None = None
) -> Iterator[Row]:
    gains = []
    for case in (make() for make in cases):
        x = case.prior.nodes(jax.random.key(0), n or case.n)
        ours, *peers = one(case, x, Differences(case, x), n or 2048)
        gains.append(min(gain(ours, peer) for peer in peers if peer.warm_s))
        yield from (ours, *peers)
    yield against_target("against Diffrax's faster mode", "geometric mean", gains, target)


def one(case: ode_models.Case, x: Array, reference: Reference, rows: int) -> Iterator[Row]:
    model, title = case.model(), f"{case.title(len(x))}, {reference.u.shape[1]} numbers"
    gradients: Any = gradients_of(lambda x: uq.push_forward(model, x).u, forward=False)
    yield (ours := measure(title, "jaxuq, `grad`", lambda: gradients(x), error=reference.error))
    for mode, adjoint in (
        ("jacfwd", diffrax.ForwardMode()),
        ("grad", diffrax.RecursiveCheckpointAdjoint()),
    ):
        who, solve = vmapped_diffrax(case, adjoint=adjoint)
        peer, target = gradients_of(solve, forward=mode == "jacfwd"), ours.error or 0
        try:
            yield at_equal_error(title, f"{who}, `{mode}`", peer, x, reference, target, rows=rows)
        except jax.errors.JaxRuntimeError:
            yield skipped(title, f"{who}, `{mode}`", "it raises an error at a step that is NaN")
