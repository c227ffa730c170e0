"""The adaptive loop for one sample, written so that `vmap` makes it fast."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float, Int

from jaxuq.engines.loops import fold_positive, run_reversibly, run_while, select
from jaxuq.engines.problem import Dynamics, Problem
from jaxuq.engines.rodas5p import Rodas5P
from jaxuq.engines.status import Status
from jaxuq.engines.steps import State, Trial, error_order, explicit_step, implicit_step, is_explicit
from jaxuq.engines.tolerances import Tolerances

SAFETY, SHRINK, GROW = 0.9, 0.1, 10.0
# A sample is stiff once h|λ| has passed the first for that many steps, with that many to go.
STIFF_STEP, STIFF_COUNT, STIFF_STEPS_LEFT = 1.5, 12, 400
_STEPS_PER_BLOCK = 32
# Between two stops. More means that rounding error sets the steps, and each adds to a drift.
_MOST_STIFF_STEPS_IN_FLOAT32 = 1000


class Method(eqx.Module):
    """A solver. One that `hands_over` stops at stiffness, and leaves its failures to the next."""

    solver: Any
    max_steps: int = eqx.field(static=True)
    hands_over: bool = eqx.field(static=True, default=False)


class Progress(NamedTuple):
    y: State
    slope: State | None
    peak: State
    elapsed: Array
    h: Array
    steps: Array
    stiff_steps: Array
    status: Array


def integrate(
    problem: Problem,
    method: Method,
    tolerances: Tolerances,
    wanted: Bool[Array, ""],
    *,
    reversible: bool = False,
) -> tuple[Float[Array, "segments states"], Int[Array, ""]]:
    """The state after each segment, and a `Status`. A sample that is not `wanted` takes no step."""
    y0, jumps, inflows = problem.tables()
    sizes = jnp.abs(stop_gradient(y0))
    seed, end = sizes.min(where=sizes > 0, initial=jnp.inf), problem.stops[-1]

    def cross(progress: Progress, row: tuple[Any, ...]) -> tuple[Progress, Array]:
        start, stop, regime, jump, inflow = row
        dynamics = Dynamics(problem, partial(time_inside, start, stop), regime, inflow)
        field, extent = partial(dynamics.apply, Dynamics.field), (stop - start, end - start)
        segment = Segment(method, tolerances, field, dynamics, seed, *extent, bool(problem.varied))
        progress = segment.cross(progress, reversible)
        progress = progress if jump is None else progress._replace(y=progress.y + jump)
        return progress, segment._own(progress.y)

    usable = wanted & jnp.isfinite(y0).all() & jnp.isfinite(problem.x).all()
    status = jnp.where(usable, Status.OK, Status.BAD_INPUT).astype(jnp.int32)
    zero, none = jnp.zeros_like(seed), jnp.zeros_like(status)
    progress = Progress(y0, None, sizes, zero, zero, none, none, status)
    rows = problem.starts, problem.stops, problem.regimes, jumps, inflows
    progress, ys = jax.lax.scan(cross, progress, rows)
    return ys, progress.status


def time_inside(start: Array, stop: Array, elapsed: Array) -> Array:
    """The time, kept just off the segment's ends, to read a field on this side of a jump."""
    t, info = start + elapsed, jnp.finfo(start.dtype)
    first, last = start + info.eps * abs(start) + info.tiny, stop - info.eps * abs(stop) - info.tiny
    return stop_gradient(jnp.maximum(jnp.minimum(t, last), first)) + (t - stop_gradient(t))


def _largest(state: State) -> Array:
    return jnp.abs(state).max()


def _squared_norm(state: State, weights: State) -> Array:
    return ((state * weights) ** 2).sum()


class Segment(NamedTuple):
    """The steps between two stops. The fused kernel traces these rules too."""

    method: Method
    tolerances: Tolerances
    field: Callable[[Array, State], State]
    dynamics: Dynamics
    seed: Array
    length: Array
    time_left: Array
    probed: bool = False

    def cross(self, progress: Progress, reversible: bool) -> Progress:
        progress = self.begin(progress)
        if reversible:
            progress = self._cross_reversibly(progress)
        else:
            progress = run_while(self.unfinished, lambda p: self._step(p)[0], progress)
        return progress._replace(slope=None)

    def _cross_reversibly(self, progress: Progress) -> Progress:
        """Most segments need one block. The rest pay for the checkpoints that bound the memory."""
        blocks = -(-self.method.max_steps // _STEPS_PER_BLOCK)
        return run_reversibly(self.unfinished, self._block, self._block(progress), blocks)

    def _block(self, progress: Progress) -> Progress:
        """Choose some steps outside differentiation, and then retake just the accepted ones.

        So the reverse pass meets neither the controller nor a rejected step, which may hold NaN.
        """

        def choose(state: Any) -> Any:
            progress, count, shares = state
            progress, share = self._step(progress)
            return stop_gradient((progress, count + 1, shares.at[count].set(share)))

        def choosing(state: Any) -> Array:
            return self.unfinished(state[0]) & (state[1] < _STEPS_PER_BLOCK)

        empty = jnp.zeros(_STEPS_PER_BLOCK, progress.h.dtype)
        chosen, _, shares = run_while(choosing, choose, (stop_gradient(progress), 0, empty))
        peak, dynamics = self._own(chosen.peak), self.dynamics.unprobed()

        def retake(state: Any, share: Array) -> Any:
            elapsed, states = state
            h = share * (self.length - elapsed)
            taken = self._take(peak, dynamics, (elapsed, h), states)
            return elapsed + h, select(share > 0, (taken.y, taken.slope), states)

        start = progress.elapsed, jax.tree.map(self._own, (progress.y, progress.slope))
        elapsed, states = fold_positive(retake, start, shares)
        y, slope = jax.tree.map(
            lambda own, both: jnp.append(own, both[len(own) :]), states, (chosen.y, chosen.slope)
        )
        elapsed = chosen.elapsed + (elapsed - stop_gradient(elapsed))
        return chosen._replace(y=y, slope=slope, elapsed=elapsed)

    def begin(self, progress: Progress) -> Progress:
        elapsed = jnp.zeros_like(progress.elapsed)
        slope = self.field(elapsed, progress.y)
        size, speed, length = stop_gradient((_largest(progress.y), _largest(slope), self.length))
        guess = jnp.where(size > 0, jnp.minimum(0.05 * size / speed, 0.1 * length), 1e-3 * length)
        finite = jnp.isfinite(slope).all()
        undefined = (progress.status == Status.OK) & (length > 0) & ~finite
        # Seeds far below the speed would make the guess vanish.
        guess = jnp.maximum(guess, jnp.finfo(guess.dtype).eps * length)
        return progress._replace(
            slope=slope if is_explicit(self.method.solver) else None,
            elapsed=elapsed,
            h=jnp.where(progress.h > 0, progress.h, jnp.where(length > 0, guess, 0)),
            status=jnp.where(undefined, jnp.int32(Status.BAD_INPUT), progress.status),
        )

    def unfinished(self, progress: Progress) -> Array:
        return (progress.status == Status.OK) & (progress.elapsed < self.length)

    def plan(self, progress: Progress) -> tuple[Array, Array]:
        """The next step, cut so that equal ones reach the stop, and whether it is the last."""
        left = self.length - progress.elapsed
        count = jnp.maximum(jnp.ceil(stop_gradient(left) / progress.h), 1)
        count = jnp.where(self.unfinished(progress), count, 1)
        return jnp.where(self.unfinished(progress), left / count, 0), count == 1

    def _try(self, progress: Progress, h: Array) -> Trial:
        take = partial(self._take, self._own(progress.peak))
        return self.dynamics.apply(take, (progress.elapsed, h), (progress.y, progress.slope))

    def _take(self, peak: State, dynamics: Dynamics, times: Any, states: Any) -> Trial:
        solver, (t, h), (y, slope) = self.method.solver, times, states
        if is_explicit(solver):
            return explicit_step(solver.tableau, dynamics.field, t, h, y, slope)
        reach = stop_gradient(jnp.abs(y) + h * jnp.abs(dynamics.field(t, y)))
        scale = self._replace(probed=False)._allowance(reach, jnp.maximum(peak, reach))
        return implicit_step(solver, dynamics.field, dynamics.jacobian, t, h, y, scale)

    def _allowance(self, size: State, peak: State) -> State:
        tol = self.tolerances
        allowed = tol.rtol * size + tol.of_peak * peak + tol.floor(self.seed, _largest(peak))
        own = self._own(allowed) + tol.atol
        # The probe only has to catch steps that are far too long.
        return jnp.append(own, 10 * (own + allowed[len(own) :])) if self.probed else own

    def _own(self, state: State) -> State:
        """A state without the probe's half."""
        return state[: len(state) // 2] if self.probed else state

    def _step(self, progress: Progress) -> tuple[Progress, Array]:
        """Also gives the share of the way to the stop that it went: zero for a rejected step."""
        h, last = self.plan(progress)
        trial = self._try(progress, h)
        accepted, judged = self.judge(*stop_gradient((progress, trial, h)), last)
        share = jnp.where(accepted, h / (self.length - progress.elapsed), 0)
        return self.advance(progress, judged, accepted, trial, h, last), share

    def advance(
        self, old: Progress, new: Progress, accepted: Array, trial: Trial, h: Array, last: Array
    ) -> Progress:
        moved = trial.y, trial.slope, jnp.where(last, self.length, old.elapsed + h)
        y, slope, elapsed = select(accepted, moved, (old.y, old.slope, old.elapsed))
        return new._replace(y=y, slope=slope, elapsed=elapsed)

    def judge(
        self, progress: Progress, trial: Trial, h: Array, last: Array
    ) -> tuple[Array, Progress]:
        """Whether to accept a trial, and the next step size, the counters and the status."""
        length, eps = stop_gradient(self.length), jnp.finfo(h.dtype).eps
        running, brief = self.unfinished(progress), self.tolerances.brief
        size = jnp.maximum(jnp.abs(progress.y), jnp.abs(trial.y))
        peak = jnp.maximum(progress.peak, size)
        is_brief = h <= brief * (progress.elapsed + brief * length)
        weights = jnp.where(is_brief & (progress.peak == 0), 0, 1 / self._allowance(size, peak))
        # Adding 0 y turns an infinite state, whose weight is zero, into a rejection.
        squared = _squared_norm(trial.error + 0 * trial.y, weights) / len(self._own(size))
        accepted = running & (squared <= 1)

        # XLA vectorises the logarithm in float32 only, and a step size needs no more.
        power = jnp.log(squared.astype(jnp.float32)) * (-0.5 / error_order(self.method.solver))
        factor = jnp.clip(SAFETY * jnp.exp(power), SHRINK, GROW).astype(h.dtype)
        next_h = h * jnp.where(jnp.isnan(squared), SHRINK, factor)
        next_h = jnp.where(accepted & last & (factor >= 1), jnp.maximum(next_h, progress.h), next_h)

        steps, stiff_steps = progress.steps + running, progress.stiff_steps
        going_on = running & ~(accepted & last)
        failures = {
            Status.OUT_OF_STEPS: steps >= self.method.max_steps,
            Status.STALLED: next_h <= 2 * eps * progress.elapsed + eps**2 * length,
        }
        if self.method.hands_over and trial.secant is not None:
            rise, run = map(partial(_squared_norm, weights=weights), trial.secant)
            change = jnp.where(h * h * rise > STIFF_STEP**2 * run, jnp.int32(1), jnp.int32(-1))
            stiff_steps = jnp.where(accepted, jnp.maximum(stiff_steps + change, 0), stiff_steps)
            far = stop_gradient(self.time_left) - progress.elapsed > STIFF_STEPS_LEFT * h
            failures[Status.STIFF] = (stiff_steps >= STIFF_COUNT) & far
        elif isinstance(self.method.solver, Rodas5P) and h.dtype == jnp.float32:
            stiff_steps = jnp.where(going_on, stiff_steps + 1, 0)
            failures[Status.STALLED] |= stiff_steps > _MOST_STIFF_STEPS_IN_FLOAT32
        status = progress.status
        for failure, happened in failures.items():
            status = jnp.where(going_on & happened, jnp.int32(failure), status)
        return accepted, progress._replace(
            peak=select(accepted, peak, progress.peak),
            h=jnp.where(running, next_h, progress.h),
            steps=steps,
            stiff_steps=stiff_steps,
            status=status,
        )
