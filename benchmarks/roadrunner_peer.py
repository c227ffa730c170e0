"""Solve an ensemble with libRoadRunner, in one process for each core."""

import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np


class Problem(NamedTuple):
    """`text` is SBML, and `inputs` are global parameters in it."""

    text: str
    inputs: tuple[str, ...]
    ts: tuple[float, ...]
    observed: tuple[str, ...]


class RoadRunners:
    """The processes stay, and each compiles a model once."""

    def __init__(self) -> None:
        self.cores = os.cpu_count() or 1
        self.pool = ProcessPoolExecutor(self.cores, multiprocessing.get_context("spawn"))

    def __call__(self, problem: Problem, x: Any, rtol: float) -> np.ndarray:
        parts = np.array_split(np.asarray(x, float), min(self.cores, len(x)))
        return np.vstack(list(self.pool.map(functools.partial(solve, problem, rtol), parts)))


@functools.lru_cache(maxsize=1)
def _compiled(problem: Problem) -> Any:
    import roadrunner

    roadrunner.Logger.setLevel(roadrunner.Logger.LOG_FATAL)
    runner = roadrunner.RoadRunner(problem.text)
    runner.timeCourseSelections = list(problem.observed)
    runner.integrator.maximum_num_steps = 100_000
    return runner


def solve(problem: Problem, rtol: float, x: np.ndarray) -> np.ndarray:
    """A row of readings for each row of inputs, or of NaN if its solve fails."""
    from roadrunner import SelectionRecord

    runner, times = _compiled(problem), sorted({0.0, *problem.ts})
    # The ratio of its defaults. It scales `atol` by each initial amount that is not zero.
    runner.integrator.relative_tolerance, runner.integrator.absolute_tolerance = rtol, 1e-6 * rtol
    parameters = runner.model.getGlobalParameterIds()
    places = np.array([parameters.index(name) for name in problem.inputs], np.int32)
    # `runner["init(k)"] = ...` would compile the model again. A reset repeats initial assignments.
    restart = SelectionRecord.TIME | SelectionRecord.RATE | SelectionRecord.FLOATING
    restart |= SelectionRecord.BOUNDARY
    if chained := not set(parameters).isdisjoint(runner.getInitialAssignmentIds()):
        restart |= SelectionRecord.GLOBAL_PARAMETER
    u = np.full((len(x), len(problem.ts) * len(problem.observed)), np.nan)
    for row, values in zip(u, x, strict=True):
        if chained:
            for name, value in zip(problem.inputs, values, strict=True):
                runner.model.setValue(f"init({name})", value)
        else:
            runner.model.setGlobalParameterValues(places, values)
        runner.reset(restart)
        try:
            row[:] = np.asarray(runner.simulate(times=times))[-len(problem.ts) :].ravel()
        except RuntimeError:
            continue
    return u
