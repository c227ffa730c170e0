"""ODE ensembles.

`push_forward` at its default tolerances, on seven models of 2 to 50 states. The kernel was never
tuned on the two marked as held out. A row's error is against SciPy's LSODA at a tolerance of 1e-12,
on the first 64 nodes (12 if stiff). Each peer's tolerance is adjusted until it errs by one to three
times as much as jaxuq, where it can. numbalsoda runs a hand-written field on every core, always in
float64. First calls start with an empty disk cache.
"""

import importlib.util
from collections.abc import Iterator

import jax

from benchmarks import ode_models
from benchmarks.harness import Row, empty_kernel_cache, skipped
from benchmarks.ode_peers import (
    Reference,
    at_equal_error,
    numbalsoda_peer,
    pushed_forward,
    vmapped_diffrax,
)

DTYPES = ("float64", "float32")


def run() -> Iterator[Row]:
    if not importlib.util.find_spec("numba"):
        yield skipped("all", "jaxuq", "Numba, which the reference needs, is not installed")
        return
    with empty_kernel_cache():
        for make in ode_models.CASES:
            yield from compare(make())


def compare(case: ode_models.Case) -> Iterator[Row]:
    x = case.prior.nodes(jax.random.key(0), case.n)
    reference, title = Reference(case, x), case.title(case.n)
    default, _ = pushed_forward(title, "jaxuq", case, x, reference, case.n)
    yield default
    rows, target = 256 if case.name == "propane" else case.n, default.error or 0.0
    who = 'jaxuq, `backend="diffrax"`'
    yield pushed_forward(title, who, case, x, reference, rows, backend="diffrax")[0]
    # Kvaerno5 gains from a larger batch only on a tiny system.
    rows = 512 if case.name == "Robertson" else len(reference.x) if case.stiff else case.n
    yield at_equal_error(title, *vmapped_diffrax(case), x, reference, target, rows=rows)
    for method in ["lsoda"] if case.stiff else ["lsoda", "dop853"]:
        who = f"numbalsoda, {method}"
        if importlib.util.find_spec("numbalsoda"):
            peer = numbalsoda_peer(case, method)
            yield at_equal_error(title, who, peer, x, reference, target, rows=case.n)
        else:
            yield skipped(title, who, "not installed")
