"""Other ways to solve an ensemble, each timed at the tolerance that gives it jaxuq's error."""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from scipy.integrate import odeint

import jaxuq as uq
from benchmarks.harness import Row, measure, skipped
from benchmarks.ode_models import Case

# Maps rows of inputs and a relative tolerance to readings.
Peer = Callable[[Any, float], Any]


@functools.cache
def _compiled(loops: Callable[..., None]) -> Callable[..., None]:
    import numba

    return numba.njit(loops)


class Reference:
    """SciPy's LSODA in float64 at a tolerance of 1e-12, on the first few rows."""

    def __init__(self, case: Case, x: Any) -> None:
        loops = _compiled(case.loops)

        def field(y: np.ndarray, t: float, row: np.ndarray) -> np.ndarray:
            slope = np.empty_like(y)
            loops(t, y, slope, row)
            return slope

        self.x = x[: 12 if case.stiff else 64]
        rows, starts = np.asarray(self.x, float), np.asarray(case.initial_states(self.x), float)
        ts, options = np.append(0, case.ts), {"rtol": 1e-12, "atol": 1e-13 * case.floor}
        solves = [
            odeint(field, y0, ts, (row,), mxstep=10**6, **options)
            for y0, row in zip(starts, rows, strict=True)
        ]
        self.u = np.array(solves)[:, 1:, case.observed].reshape(len(rows), -1)

    def error(self, u: Any) -> float:
        """Each row's largest error over its largest reading, as a root mean square.

        Failed solves are left out, which is kind to the solver that failed.
        """
        errors = np.abs(np.asarray(u[: len(self.u)]) - self.u).max(1) / np.abs(self.u).max(1)
        errors = errors[np.isfinite(errors)]
        return float(np.sqrt(np.mean(errors**2))) if errors.size else math.nan


def gain(ours: Row, peer: Row) -> float:
    assert ours.warm_s and peer.warm_s
    return peer.warm_s / ours.warm_s


def against_target(case: str, what: str, gains: list[float], target: float) -> Row:
    """The geometric mean of the `gains`, and whether it reaches the target."""
    mean = statistics.geometric_mean(gains)
    verdict = "met" if mean >= target else "missed"
    return Row(case, what, note=f"{mean:.1f}×; target {target:g}× {verdict}")


def pushed_forward(
    title: str, who: str, case: Case, x: Any, reference: Reference, rows: int, **options: Any
) -> tuple[Row, uq.Ensemble]:
    """Time `push_forward` on `rows` of `x`."""
    model, part, ensembles = case.model(), x[:rows], []

    def call() -> Any:
        ensembles[:] = [uq.push_forward(model, part, progress=False, **options)]
        return ensembles[0].u

    row = measure(title, who, call, error=reference.error)
    assert row.first_s is not None and row.warm_s is not None
    row.note = f"{ensembles[0].backend} backend"
    return _scaled(row, rows, len(x), row.first_s - row.warm_s, ensembles[0].u), ensembles[0]


def _scaled(row: Row, rows: int, total: int, compiling: float, u: Any) -> Row:
    notes, warm = [row.note], (row.warm_s or 0) * total / rows
    if failed := int(jnp.isnan(u).any(1).sum()):
        notes.append(f"{failed:,} failed")
    if rows < total:
        notes.append(f"scaled from {rows:,} solves")
    first = max(compiling, 0) + warm
    return dataclasses.replace(row, warm_s=warm, first_s=first, note=", ".join(notes))


def at_equal_error(
    title: str, who: str, peer: Peer, x: Any, reference: Reference, target: float, *, rows: int
) -> Row:
    """Time a peer on `rows` of `x`, at a tolerance where it errs by one to three times `target`."""
    rtol, tightest = 1e-5, max(1e-13, 2 * float(np.finfo(x.dtype).eps))
    started = time.perf_counter()
    error = reference.error(peer(reference.x, rtol))
    first_small = time.perf_counter() - started
    if math.isnan(error):
        rtol = 1e-3
        if math.isnan(error := reference.error(peer(reference.x, rtol))):
            return skipped(title, who, "every solve fails at rtol 1e-5 and at 1e-3")
    for _ in range(5):
        if target <= error <= 3 * target or (error > target and rtol == tightest):
            break
        tried = float(np.clip(rtol * 1.7 * target / error, tightest, 1e-2))
        if math.isnan(error := reference.error(peer(reference.x, tried))):
            break
        rtol = tried
    part, results = x[:rows], []

    def call() -> Any:
        results[:] = [peer(part, rtol)]
        return results[0]

    row = measure(title, who, call, error=reference.error, note=f"rtol {rtol:.0e}")
    compiling = first_small - (row.warm_s or 0) * len(reference.x) / rows
    return _scaled(row, rows, len(x), compiling, results[0])


def vmapped_diffrax(case: Case, max_steps: int = 3000, **options: Any) -> tuple[str, Peer]:
    """What a user of Diffrax would write. A failed solve gives NaN."""
    solver, model = diffrax.Kvaerno5() if case.stiff else diffrax.Tsit5(), case.model()
    ts = jnp.asarray(case.ts)

    def solve(x: Any, rtol: Any) -> Any:
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, x: case.field(t, y, x)),
            solver,
            *(0.0, ts[-1], None, model.initial_state(x), x),
            saveat=diffrax.SaveAt(ts=ts),
            stepsize_controller=diffrax.PIDController(rtol, rtol * case.floor),
            max_steps=max_steps,
            throw=False,
            **options,
        )
        ok = solution.result == diffrax.RESULTS.successful
        return jnp.where(ok, solution.ys[:, case.observed].ravel(), jnp.nan)

    return f"vmapped Diffrax, {type(solver).__name__}", jax.jit(jax.vmap(solve, (0, None)))


def numbalsoda_peer(case: Case, method: str) -> Peer:
    """numbalsoda's `lsoda` or `dop853` on every core. It works in float64 only."""
    ts, observed, initial = (
        np.append(0, case.ts),
        np.array(case.observed),
        jax.jit(case.initial_states),
    )
    prepared: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def solve(x: Any, rtol: float) -> np.ndarray:
        if len(x) not in prepared:
            prepared[len(x)] = np.array(initial(x), float), np.array(x, float)
        address, atol = _as_callback(case.loops).address, rtol * case.floor
        return _on_every_core(method)(address, *prepared[len(x)], ts, observed, rtol, atol)

    return solve


@functools.cache
def _as_callback(loops: Callable[..., None]) -> Any:
    import numba
    import numbalsoda

    return numba.cfunc(numbalsoda.lsoda_sig, fastmath={"contract"})(loops)


@functools.cache
def _on_every_core(method: str) -> Callable[..., np.ndarray]:
    import numba
    import numbalsoda

    solver = getattr(numbalsoda, method)

    @numba.njit(parallel=True)
    def solve(field: Any, y0: Any, x: Any, ts: Any, observed: Any, rtol: Any, atol: Any) -> Any:
        u = np.empty((len(x), (len(ts) - 1) * len(observed)))
        for row in numba.prange(len(x)):
            ys, ok = solver(field, y0[row], ts, x[row], rtol, atol, 100_000)
            for i in range(len(ts) - 1):
                for j in range(len(observed)):
                    u[row, i * len(observed) + j] = ys[i + 1, observed[j]] if ok else np.nan
        return u

    return solve
