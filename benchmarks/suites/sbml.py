"""Published SBML models.

The models of the PEtab benchmark collection in the folder or archive `$PETAB_MODELS`, each under
the condition with the most measured times. Every estimated parameter varies twofold either way, and
up to eight species are read at those times. The error is the largest in any of them over that
species' peak, as a root mean square over solves, against libRoadRunner at a tolerance of 1e-12
(1e-10 past 200 species). jaxuq runs at its defaults. libRoadRunner runs in one process for each
core, and its time is interpolated on logarithmic axes to the same error. Times are for 1,000
solves, scaled from as many as take half a second.
"""

import functools
import importlib.util
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxuq as uq
from benchmarks.harness import Row, skipped
from benchmarks.roadrunner_peer import RoadRunners
from benchmarks.sbml_cases import unpacked
from benchmarks.suites.stiff import Curve

N, TITLE = 1000, "published models"


def run() -> Iterator[Row]:
    if not all(map(importlib.util.find_spec, ("libsbml", "roadrunner"))):
        yield skipped(TITLE, "jaxuq", "libSBML or libRoadRunner is not installed")
        return
    if not (source := os.environ.get("PETAB_MODELS")):
        yield skipped(TITLE, "jaxuq", "PETAB_MODELS is not set")
        return
    ratios, peer = [], RoadRunners()
    with unpacked(Path(source)) as folder, tempfile.TemporaryDirectory() as scratch, peer.pool:
        os.environ["JAXUQ_CACHE_DIR"] = scratch
        for path in sorted(folder.glob("*/*.xml")):
            ours, theirs = compare(path.parent, Path(scratch), peer)
            ratios.append((theirs.warm_s or 0) / (ours.warm_s or 1))
            yield from (ours, theirs)
    note = f"geometric mean {statistics.geometric_mean(ratios):.1f}×, least {min(ratios):.1f}×"
    yield Row(f"all {len(ratios)} models", "libRoadRunner over jaxuq", note=note)


def compare(folder: Path, scratch: Path, peer: RoadRunners) -> tuple[Row, Row]:
    from benchmarks.petab_models import observing_a_few, published

    case = published(folder, scratch)
    x, species = np.asarray(case.prior.nodes(jax.random.key(0), 8192)), len(case.sbml.species)
    case = observing_a_few(case, peer(case.problem, x[:1], 1e-6))
    few, tightest = max(2, min(32, 1000 // species)), 1e-10 if species > 200 else 1e-12
    shape = few, len(case.problem.ts), -1
    reference = peer(case.problem, x[:few], tightest).reshape(shape)

    def error(u: Any) -> float:
        errors = np.abs(np.asarray(u[:few]).reshape(shape) - reference).max(1)
        return float(np.sqrt(np.mean((errors / np.abs(reference).max(1)).max(1) ** 2)))

    started = time.perf_counter()
    model = case.model()
    ensemble = uq.push_forward(model, x[:few], backend="fused", progress=False)
    first = time.perf_counter() - started
    solve = functools.partial(uq.push_forward, ensemble.model, backend="fused", progress=False)
    each, _ = seconds_each(lambda x: solve(x).u, x, 32, warm_up=True)
    title, compiling = f"{folder.name.partition('_')[0]}, {species} species", first - few * each
    note = f"compiles in {compiling:.1f} s"
    ours = Row(title, "jaxuq", N * each, N * each + compiling, error(ensemble.u), note=note)

    errors, times, rtol = [], [], 1e-6
    while len(errors) < 2 or errors[-1] > ours.error and rtol >= 10 * tightest:
        each, u = seconds_each(lambda x, rtol=rtol: peer(case.problem, x, rtol), x, few)
        errors, times, rtol = [*errors, error(u)], [*times, N * each], rtol / 30
    reached = float(np.clip(ours.error or 0, min(errors), max(errors)))
    seconds = Curve(np.array(errors), np.array(times), 0).seconds_at(reached)
    return ours, Row(title, "libRoadRunner", seconds, error=reached)


def seconds_each(
    solve: Callable[[Any], Any], x: Any, rows: int, *, warm_up: bool = False
) -> tuple[float, Any]:
    """The time for one solve, from a run on enough rows to take half a second, and its result.

    JAX compiles a few small programs for each new number of rows, which `warm_up` leaves out.
    """
    while True:
        if warm_up:
            solve(x[:rows])
        started = time.perf_counter()
        u = jax.block_until_ready(solve(x[:rows]))
        if (seconds := time.perf_counter() - started) > 0.5 or rows == len(x):
            return seconds / rows, u
        rows = min(len(x), rows * max(2, int(0.6 / seconds)))
