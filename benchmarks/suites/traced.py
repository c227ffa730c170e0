"""ODE ensembles under `jit`, under `vmap` and inside another function.

The models and the method are those of the ensembles suite, with two more that the kernel was never
tuned on. The wrapper is `lambda x: model(2 * x)`, pushed forward eagerly.
"""

import importlib.util
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import jax

import jaxuq as uq
from benchmarks import ode_models
from benchmarks.harness import Row, empty_kernel_cache, measure, skipped
from benchmarks.ode_peers import Reference, against_target, at_equal_error, gain, vmapped_diffrax


def run() -> Iterator[Row]:
    if not importlib.util.find_spec("numba"):
        yield skipped("all", "jaxuq", "Numba, which the reference needs, is not installed")
        return
    with empty_kernel_cache():
        yield from compare(ode_models.NON_STIFF + ode_models.STIFF, 25)


def compare(
    cases: Sequence[Callable[[], ode_models.Case]], target: float, n: int | None = None
) -> Iterator[Row]:
    gains = defaultdict(list)
    for case in (make() for make in cases):
        *ours, peer = one(case, n or case.n)
        for row in ours:
            gains[row.who].append(gain(row, peer))
            gains[f"{row.who}, non-stiff only"] += [] if case.stiff else [gain(row, peer)]
        yield from (*ours, peer)
    for who, found in gains.items():
        yield against_target("against vmapped Diffrax, geometric mean", who, found, target)


def one(case: ode_models.Case, n: int) -> Iterator[Row]:
    model, x = case.model(), case.prior.nodes(jax.random.key(0), n)
    reference, title, halves = Reference(case, x), case.title(n), x / 2
    jitted, mapped = jax.jit(lambda x: uq.push_forward(model, x).u), jax.jit(jax.vmap(model))

    def wrapper(x: jax.Array) -> jax.Array:
        return model(2 * x)

    yield (first := measure(title, "jaxuq, jitted", lambda: jitted(x), error=reference.error))
    for who, call in {
        "jaxuq, `vmap`": lambda: mapped(x),
        "jaxuq, in a wrapper": lambda: uq.push_forward(wrapper, halves, progress=False).u,
    }.items():
        yield measure(title, who, call, error=reference.error)
    rows = diffrax_rows(case, n)
    yield at_equal_error(title, *vmapped_diffrax(case), x, reference, first.error or 0, rows=rows)


def diffrax_rows(case: ode_models.Case, n: int) -> int:
    """Kvaerno5 gains from a larger batch only on a tiny system."""
    return n if not case.stiff else 12 if case.name == "propane" else 256
