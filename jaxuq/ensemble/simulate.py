"""Run an ordinary Python function once at each node, on an executor or in this thread."""

import queue
import warnings
from collections import defaultdict
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxuq.ensemble.checkpoint import Checkpoint, Run, code_digest
from jaxuq.ensemble.chunks import progress_bar
from jaxuq.ensemble.ensemble import too_many_dropped
from jaxuq.models.base import Model, ModelLike, replaced
from jaxuq.models.labelled import Arms, Labelled
from jaxuq.models.readouts import as_table

_PICKLING = (
    " A process pool can only run a function that is defined at the top level of a module. Give it "
    "further arguments with `functools.partial`."
)


class Simulator(NamedTuple):
    """One arm's function, and what names its outputs."""

    arm: str
    function: Callable[[Any], Any]
    labels: Labelled | None
    code: str

    def flat(self, value: Any) -> np.ndarray:
        """What the function returned, in the order that a JAX function's outputs would have."""
        leaves = [np.asanyarray(leaf) for leaf in jax.tree.leaves(value, _is_numbers)]
        if not sum(leaf.size for leaf in leaves) or any(a.dtype.kind not in "biuf" for a in leaves):
            raise TypeError(f"`model` must return real numbers, but gave {value!r:.200}")
        if self.labels is None:
            return np.concatenate([np.ma.filled(a.astype(float), np.nan).ravel() for a in leaves])
        if hasattr(value, "columns") and set(self.labels.observables or [None]) <= set(value):
            value = {name: np.asarray(value[name]) for name in value}
        if np.ma.isMaskedArray(value):
            value = np.ma.filled(value.astype(float), np.nan)
        times = 1 if self.labels.ts is None else len(self.labels.ts)
        with jax.enable_x64(True):
            table = as_table(value, times, self.labels.observables, "`function`")
            return np.asarray(table, float).ravel()


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(v, float) for v in value)


class Job(NamedTuple):
    simulator: Simulator
    node: int
    x: np.ndarray


Outcome = np.ndarray | BaseException


def as_executor(executor: Any) -> Executor | None:
    if hasattr(executor, "get_executor"):  # A Dask client.
        return executor.get_executor(pure=False)
    if executor is not None and (isinstance(executor, type) or not hasattr(executor, "submit")):
        raise TypeError(
            "`executor` must be an instance of `concurrent.futures.Executor`, such as "
            f"`ProcessPoolExecutor()`, but is {executor!r}."
        )
    return executor


def simulate(
    model: ModelLike,
    x: Any,
    executor: Executor | None,
    path: Any,
    max_dropped: float,
    progress: bool | None,
) -> tuple[np.ndarray, Model | None]:
    """The outputs, NaN where a run failed, and the model's labels without its functions."""
    x, simulators = np.asarray(x, float), _simulators(model, "")
    nodes = np.flatnonzero(np.isfinite(x).all(1)).tolist()
    jobs = [Job(simulator, node, x[node]) for node in nodes for simulator in simulators]
    call = x.tobytes() + "".join(simulator.code for simulator in simulators).encode()
    with Checkpoint(path, call) as checkpoint:
        runs = _Runs(len(x), len(x) - len(nodes), max_dropped)
        jobs = _resume(jobs, checkpoint, executor, runs)
        with (
            progress_bar(len(jobs), progress) as advance,
            closing(_finished(jobs, executor, checkpoint.add)) as finished,
        ):
            for job, outcome in finished:
                runs.add(job, outcome)
                advance(1)
        u = runs.table(simulators)
    if any(isinstance(why, BaseException) for _, why in runs.failures.values()):
        warnings.warn(f"{runs.why()} Those nodes have weight zero.", RuntimeWarning, stacklevel=3)
    return u, _labels(model)


def _simulators(model: Any, arm: str) -> list[Simulator]:
    if isinstance(model, Arms):
        return [s for key, each in model.arms.items() for s in _simulators(each, f"{arm}/{key}")]
    labels, function = (model, model.function) if isinstance(model, Labelled) else (None, model)
    if function is None:
        raise ValueError("These labels have no `function` to run.")
    return [Simulator(arm[1:], function, labels, code_digest(function))]


def _labels(model: Any) -> Model | None:
    """Nothing that is done with the ensemble may run the simulator again."""
    if isinstance(model, Arms):
        unnamed = replaced(Labelled(None, [0.0]), ts=None)
        return replaced(model, models=tuple(_labels(each) or unnamed for each in model.models))
    if isinstance(model, Labelled):
        return replaced(model, function=None)
    return None


class _Runs:
    """The outcomes so far. It raises once more than `max_dropped` of the nodes have failed."""

    def __init__(self, n: int, unusable: int, max_dropped: float) -> None:
        self.n, self.unusable, self.max_dropped = n, unusable, max_dropped
        self.outputs: dict[str, np.ndarray] = {}
        self.failures: dict[int, tuple[Job, BaseException | None]] = {}
        self.seen: set[int] = set()

    def add(self, job: Job, outcome: Outcome) -> None:
        self.seen.add(job.node)
        if isinstance(outcome, np.ndarray):
            with np.errstate(over="ignore"):
                outcome = outcome.astype(jax.dtypes.canonicalize_dtype(float))
            if np.isfinite(outcome).all():
                self._store(job, outcome)
                return
        self.failures[job.node] = job, outcome if isinstance(outcome, BaseException) else None
        failed = len(self.failures) + self.unusable
        if failed / self.n > self.max_dropped or failed == self.n:
            share = 1 if failed == self.n else None
            message = too_many_dropped(share, self.max_dropped, self.why())
            raise ValueError(message) from self._first()[1]

    def _store(self, job: Job, u: np.ndarray) -> None:
        arm = job.simulator.arm
        if arm not in self.outputs:
            self.outputs[arm] = np.full((self.n, u.size), np.nan, u.dtype)
        if (size := self.outputs[arm].shape[1]) != u.size:
            raise ValueError(
                f"`model` must always give as many outputs, but gave {size} in one run and "
                f"{u.size} at x = {job.x.tolist()}. Have it raise an error if a run ends early."
            )
        self.outputs[arm][job.node] = u

    def _first(self) -> tuple[Job, BaseException | None]:
        """The first failure that raised an error, or else the first of any."""
        return min(self.failures.values(), key=lambda failure: failure[1] is None)

    def why(self) -> str:
        job, error = self._first()
        text = f"{type(error).__name__}: {str(error).rstrip('.'):.500}"
        what = "an output was not finite" if error is None else f"it raised {text}"
        return (
            f"The simulator failed at {len(self.failures):,} of the {len(self.seen):,} nodes that "
            f"were run. At x = {job.x.tolist()} {what}." + _PICKLING * ("pickle" in text.lower())
        )

    def table(self, simulators: list[Simulator]) -> np.ndarray:
        if not self.outputs:
            raise ValueError("No row of the inputs is finite.")
        return np.hstack([self.outputs[simulator.arm] for simulator in simulators])


def _resume(
    jobs: list[Job], checkpoint: Checkpoint, executor: Executor | None, runs: _Runs
) -> list[Job]:
    """Give `runs` those that the checkpoint holds, and return the jobs that are left."""
    kept: Mapping[tuple[Any, ...], list[Run]] = defaultdict(list)
    for run in checkpoint.read():
        kept[run.arm, *run.x].append(run)
    left, found = [], []
    for job in jobs:
        if matches := kept.get((job.simulator.arm, *job.x.tolist())):
            found.append((job, matches.pop()))
        else:
            left.append(job)
    # If the function has changed, one repeated run tells whether its results have.
    changed = {
        (run.arm, run.code): (job, run)
        for job, run in found
        if run.code != job.simulator.code and np.isfinite(run.u).all()
    }
    for job, run in changed.values():
        ((_, outcome),) = _finished([job], executor, lambda run: None)
        if not _agrees(outcome, run.u):
            raise ValueError(
                f"`checkpoint` holds the runs of another model: at x = {run.x} it has "
                f"{run.u!r:.200}, but `model` now gives {outcome!r:.200}. Delete "
                f"{checkpoint.path}, or name another file."
            ) from (outcome if isinstance(outcome, BaseException) else None)
    for job, run in found:
        runs.add(job, np.array(run.u, float))
    return left


def _agrees(outcome: Outcome, u: list[float]) -> bool:
    if isinstance(outcome, BaseException) or outcome.size != len(u):
        return False
    return np.allclose(outcome, u, rtol=1e-6, atol=1e-12 * np.abs(u).max())


def _finished(
    jobs: list[Job], executor: Executor | None, record: Callable[[Run], None]
) -> Generator[tuple[Job, Outcome]]:
    """Each job with its outcome, as they finish. Closing this cancels the jobs that still wait."""

    def outcome_of(job: Job, result: Callable[[], Any]) -> Outcome:
        simulator = job.simulator
        try:
            u = simulator.flat(result())
        except (BrokenExecutor, CancelledError):
            raise
        except (Exception, SystemExit) as error:
            # Not recorded: Ctrl-C also reaches a worker's programs, and makes them fail.
            return error
        record(Run(simulator.arm, simulator.code, job.x.tolist(), u.tolist()))
        return u

    if executor is None:
        for job in jobs:
            yield job, outcome_of(job, partial(job.simulator.function, job.x.copy()))
        return
    done, futures = queue.SimpleQueue[Any](), []

    def on_done(job: Job, future: Future[Any]) -> None:
        # The executor's own thread records a run, so one that ends after Ctrl-C is kept too.
        try:
            done.put((job, outcome_of(job, future.result)))
        except BaseException as error:
            done.put(error)

    try:
        for job in jobs:
            futures.append(executor.submit(job.simulator.function, job.x.copy()))
            futures[-1].add_done_callback(partial(on_done, job))
        for _ in jobs:
            if isinstance(item := _next(done), BaseException):
                raise item
            yield item
    except BrokenExecutor as error:
        error.add_note(
            "A worker died. If `model` can crash, have it start its program with `subprocess.run("
            "..., check=True)`, so that a crash only fails its own node."
        )
        raise
    finally:
        for future in reversed(futures):
            future.cancel()


def _next(done: "queue.SimpleQueue[Any]") -> Any:
    """A wait with no limit would not hear Ctrl-C on Windows, nor a notebook's interrupt."""
    while True:
        try:
            return done.get(timeout=0.2)
        except queue.Empty:
            continue
