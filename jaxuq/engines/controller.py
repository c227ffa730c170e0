"""The step-size rules, as a Diffrax controller.

`diffeqsolve` calls `init` and `adapt_step_size`. Those only combine `begin`, `plan` and `judge`,
which the fused kernel traces, so both engines take the same steps and fail for the same reasons.
"""

from functools import partial
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array

from jaxuq._compiled import filter_jit
from jaxuq.engines.lockstep import where_needed
from jaxuq.engines.rodas5p import Rodas5P
from jaxuq.engines.scheme import Scheme
from jaxuq.engines.status import SolveStatus
from jaxuq.engines.system import Dynamics, State
from jaxuq.engines.tolerances import Tolerances
from jaxuq.engines.traps import watch_floor

# The next step is h · clip(SAFETY · error^(−1/order), SHRINK, GROW), with the error in units of the
# tolerance (Hairer, Nørsett and Wanner, Solving Ordinary Differential Equations I, II.4).
SAFETY, SHRINK, GROW = 0.9, 0.1, 10.0
# A sample is stiff once h|λ| has exceeded STIFF_STEP on STIFF_COUNT more steps than not, and over
# STIFF_STEPS_LEFT such steps remain. λ is the field's fastest rate.
STIFF_STEP, STIFF_COUNT, STIFF_STEPS_LEFT = 1.5, 12, 400
# Between two stops. More means that rounding error sets the steps, and each adds to a drift.
MOST_STIFF_STEPS_IN_FLOAT32 = 1000
# An implicit step solves with I − hγJ. As h|λ| nears 1/ε, rounding hides the I, and with it the
# slow part of the solution. This is the most that Σ ε h|λ| may reach where float64 can take over.
# On Robertson's problem, propane and fast binding, it holds the error below 10⁻³.
MOST_ROUNDING = 500.0


class StepError(NamedTuple):
    """What a trial step reports, besides the new state.

    Explicit methods add `secant`: the differences in the field and in the state between their last
    two stages, whose ratio estimates |λ|. Rodas5P adds `rate`, the largest |Jᵢᵢ|.
    """

    error: State
    secant: tuple[State, State] | None = None
    rate: Array | None = None


class Advice(NamedTuple):
    """What `review` says of a trial step. Every entry is a float, or None if the model needs none.

    `trial` is the state before any transition, and `error` a second estimate of the step's error.
    A finite `retry` rejects the step for one that long. The rest holds if the step is accepted: the
    new `peak` and `status`, the `limit` of the next step, the `shift` to subtract from the time,
    and the step size to `restart` from. A step that is `excused` needs no error estimate, and an
    error may exceed the tolerance by the `noise` that no step could avoid.
    """

    trial: State
    peak: State
    status: Array
    retry: Array | None = None
    limit: Array | None = None
    shift: Array | None = None
    restart: Array | None = None
    error: State | None = None
    excused: Array | None = None
    noise: State | None = None


class Progress(NamedTuple):
    """The controller's state. `peak` is each state's largest size so far, and `h` the next step.

    `rounding` is Σ ε h|λ| over the steps so far, if the scheme watches that. A `limit` shortens the
    next step without changing `h`. It is zero when a transition is due.

    `floors` multiplies each state's floor. A solve has `strayed` if the floor has allowed some
    state an error well above `rtol` of its size, which `traps.watch_floor` then looks into.
    """

    peak: State
    elapsed: Array
    h: Array
    rounding: Array
    steps: Array
    stiff_steps: Array
    status: Array
    limit: Array | None = None
    floors: State | None = None
    strayed: Array | None = None

    @staticmethod
    def at_start(y0: State, status: Array) -> "Progress":
        zero, none = jnp.zeros((), y0.dtype), jnp.zeros_like(status)
        return Progress(jnp.abs(stop_gradient(y0)), zero, zero, zero, none, none, status)


class Controller(diffrax.AbstractStepSizeController):
    """Crosses one segment of this `length`, in time since its start, and then ends the solve.

    Under differentiation the state is followed by a probe of the same size (see
    `diffrax/derivatives.py`), whose error also limits the steps.
    """

    scheme: Scheme
    tolerances: Tolerances
    length: Array
    time_left: Array
    # The progress at the end of the segment before.
    earlier: Progress
    probed: bool = eqx.field(static=True, default=False)

    def wrap(self, direction: Any) -> "Controller":
        return self

    def init(
        self,
        terms: Any,
        t0: Any,
        t1: Any,
        y0: Any,
        dt0: Any,
        args: Any,
        func: Any,
        error_order: Any,
    ) -> tuple[Array, Progress]:
        progress = self.begin(*map(jnp.concatenate, (y0, func(terms, t0, y0, args))))
        return self._end_of_next_step(progress), progress

    def adapt_step_size(
        self,
        t0: Any,
        t1: Any,
        y0: Any,
        y1_candidate: Any,
        args: Any,
        y_error: Any,
        error_order: Any,
        controller_state: Progress,
    ) -> Any:
        return _adapt(self, t0, t1, y0, y1_candidate, y_error, controller_state, args[0])

    def is_idle(self) -> Array:
        return ~self.unfinished(self.earlier._replace(elapsed=jnp.zeros_like(self.length)))

    def _end_of_next_step(self, progress: Progress) -> Array:
        h, last = self.plan(progress)
        return jnp.where(last & self.unfinished(progress), self.length, progress.elapsed + h)

    def begin(self, y: State, slope: State) -> Progress:
        """Keep the step size of the segment before. At first, aim to change y by 5%."""
        progress = self.earlier
        size, speed, length = stop_gradient((_largest(y), _largest(slope), self.length))
        guess = jnp.where(size > 0, jnp.minimum(0.05 * size / speed, 0.1 * length), 1e-3 * length)
        # An initial state far below the speed would make the guess vanish.
        guess = jnp.maximum(guess, jnp.finfo(guess.dtype).eps * length)
        undefined = (progress.status == SolveStatus.OK) & (length > 0) & ~jnp.isfinite(slope).all()
        return progress._replace(
            elapsed=jnp.zeros_like(progress.elapsed),
            h=jnp.where(progress.h > 0, progress.h, jnp.where(length > 0, guess, 0)),
            status=jnp.where(undefined, jnp.int32(SolveStatus.BAD_INPUT), progress.status),
        )

    def unfinished(self, progress: Progress) -> Array:
        return (progress.status == SolveStatus.OK) & (
            (progress.elapsed < self.length) | _is_pending(progress)
        )

    def plan(self, progress: Progress) -> tuple[Array, Array]:
        """The next step, cut so that equal ones reach the stop, and whether it is the last."""
        left, longest = self.length - progress.elapsed, self.tolerances.longest
        stepping = (progress.status == SolveStatus.OK) & (left > 0)
        wanted = progress.h if longest is None else jnp.minimum(progress.h, longest)
        count = jnp.where(stepping, jnp.maximum(jnp.ceil(stop_gradient(left) / wanted), 1), 1)
        h = jnp.where(stepping, left / count, 0)
        if progress.limit is None:
            return h, count == 1
        is_cut = (progress.limit < h) | _is_pending(progress)
        return jnp.where(is_cut, progress.limit, h), (count == 1) & ~is_cut

    def judge(
        self,
        progress: Progress,
        y: State,
        trial: State,
        estimate: StepError,
        h: Array,
        last: Array,
        advice: Advice | None = None,
    ) -> tuple[Array, Progress]:
        """Whether to accept a step of size `h` from `y` to `trial`, and the progress after that."""
        running, size = self.unfinished(progress), jnp.maximum(jnp.abs(y), jnp.abs(trial))
        peak = jnp.maximum(progress.peak, size)
        is_new = self.tolerances.is_brief(h, progress.elapsed, self.length) & (progress.peak == 0)
        allowed = self._allowance(size, peak, progress.floors)
        if advice is not None and advice.noise is not None:
            allowed += jnp.tile(advice.noise, 1 + self.probed)
        weights = jnp.where(is_new, 0, 1 / allowed)
        # Adding 0 y turns an infinite state, whose weight is zero, into a rejection.
        squared = _squared_norm(estimate.error + 0 * trial, weights) / (len(y) // (1 + self.probed))
        if advice is not None and advice.error is not None:
            squared += _squared_norm(advice.error, weights[: len(advice.error)]) / len(advice.error)
        if advice is not None and advice.excused is not None:
            squared = jnp.where(advice.excused > 0, 0, squared)
        stepping = running & jnp.logical_not(_is_pending(progress))
        squared = jnp.where(_is_pending(progress), 0, squared)

        def decide() -> tuple[Array, Array]:
            # XLA vectorises the logarithm in float32 only, and a step size needs no more.
            power = jnp.log(squared.astype(jnp.float32)) * (-0.5 / self.scheme.error_order)
            factor = jnp.clip(SAFETY * jnp.exp(power), SHRINK, GROW).astype(h.dtype)
            return squared <= 1, jnp.where(jnp.isnan(squared), SHRINK, factor)

        # XLA may compute a value again for each use, with other rounding. The state could then take
        # a step that the time does not. What comes out of a branch is computed only once.
        accepted, factor = where_needed(running, decide, (jnp.zeros((), bool), jnp.ones_like(h)))
        next_h, shortened = h * factor, last
        if progress.limit is not None:
            shortened |= progress.limit < progress.h
        # A step that was cut short says little about the next one.
        next_h = jnp.where(shortened & (factor >= 1), jnp.maximum(next_h, progress.h), next_h)

        progress = progress._replace(
            h=jnp.where(running, next_h, progress.h), steps=progress.steps + running
        )
        if advice is not None:
            accepted, progress = _advised(progress, advice, accepted)
            peak = jnp.append(advice.peak, peak[len(advice.peak) :])
        progress = progress._replace(peak=jnp.where(accepted, peak, progress.peak))
        if progress.strayed is not None:
            # The norm lets one of n states err by √n times its allowance.
            n = len(y) // (1 + self.probed)
            excess = jnp.abs(estimate.error[:n]) - (3 + n**0.5) * self.tolerances.rtol * size[:n]
            strays = stepping & accepted & (excess > 0).any()
            progress = progress._replace(strayed=jnp.where(strays, 1, progress.strayed))
        going_on = stepping & ~(accepted & last) & (progress.status == SolveStatus.OK)
        progress = self._give_up_if_hopeless(progress, estimate, weights, h, accepted, going_on)
        after = jnp.where(last, self.length, progress.elapsed + h)
        if advice is not None and advice.shift is not None:
            after -= advice.shift
        return accepted, progress._replace(elapsed=jnp.where(accepted, after, progress.elapsed))

    def _give_up_if_hopeless(
        self,
        progress: Progress,
        estimate: StepError,
        weights: State,
        h: Array,
        accepted: Array,
        going_on: Array,
    ) -> Progress:
        eps, stiff_steps, status = jnp.finfo(h.dtype).eps, progress.stiff_steps, progress.status
        failures = {
            SolveStatus.OUT_OF_STEPS: progress.steps >= self.scheme.max_steps,
            SolveStatus.STALLED: progress.h <= 2 * eps * progress.elapsed + eps**2 * self.length,
        }
        if self.scheme.watches_stiffness and estimate.secant is not None:
            rise, run = (_squared_norm(difference, weights) for difference in estimate.secant)
            change = jnp.where(h * h * rise > STIFF_STEP**2 * run, jnp.int32(1), jnp.int32(-1))
            stiff_steps = jnp.where(accepted, jnp.maximum(stiff_steps + change, 0), stiff_steps)
            far = self.time_left - progress.elapsed > STIFF_STEPS_LEFT * h
            failures[SolveStatus.STIFF] = (stiff_steps >= STIFF_COUNT) & far
        elif isinstance(self.scheme.solver, Rodas5P) and h.dtype == jnp.float32:
            stiff_steps = jnp.where(going_on, stiff_steps + 1, 0)
            failures[SolveStatus.STALLED] |= stiff_steps > MOST_STIFF_STEPS_IN_FLOAT32
        for failure, happened in failures.items():
            status = jnp.where(going_on & happened, jnp.int32(failure), status)
        if self.scheme.watches_rounding and estimate.rate is not None:
            rounding = progress.rounding + jnp.where(accepted, eps * h * estimate.rate, 0)
            progress = progress._replace(rounding=rounding)
            status = jnp.where(rounding > MOST_ROUNDING, jnp.int32(SolveStatus.IMPRECISE), status)
        return progress._replace(stiff_steps=stiff_steps, status=status)

    def _allowance(self, size: State, peak: State, floors: State | None) -> State:
        floor, atol = self.tolerances.floor(peak), self.tolerances.atol
        if floors is not None:
            floor = jnp.tile(floors, 1 + self.probed) * floor + self.tolerances.underflow(
                size.dtype
            )
        allowed = self.tolerances.rtol * size + floor
        if not self.probed:
            return allowed + atol
        own, probe = jnp.split(allowed, 2)
        # The probe only has to catch steps that are far too long.
        return jnp.append(own + atol, 10 * (own + atol + probe))


def _is_pending(progress: Progress) -> Any:
    return False if progress.limit is None else progress.limit == 0


def _advised(progress: Progress, advice: Advice, accurate: Array) -> tuple[Array, Progress]:
    """Whether a step is still accepted after its review, and the progress after that."""
    accepted = accurate
    if advice.retry is not None and advice.limit is not None:
        accepted &= advice.retry == jnp.inf
        # A step that error control rejects may be too wrong to tell where anything lies.
        retry = jnp.where(accurate, advice.retry, jnp.inf)
        progress = progress._replace(limit=jnp.where(accepted, advice.limit, retry))
    if advice.restart is not None:
        restart = jnp.where(accepted, advice.restart, jnp.inf)
        least = 64 * jnp.finfo(restart.dtype).eps * progress.elapsed
        progress = progress._replace(h=jnp.minimum(progress.h, jnp.maximum(restart, least)))
    status = jnp.where(accepted, advice.status.astype(jnp.int32), progress.status)
    return accepted, progress._replace(status=status)


# `diffeqsolve` traces its loop three times, and this lets the three share one trace.
@filter_jit
def _adapt(
    controller: Controller,
    t0: Array,
    t1: Array,
    y0: Any,
    y1: Any,
    report: tuple[StepError, Advice | None],
    old: Progress,
    dynamics: Dynamics,
) -> Any:
    (estimate, advice), y, last = report, jnp.concatenate(y0), t1 >= controller.length
    trial = jnp.concatenate(y1 if advice is None else (advice.trial, *y1[1:]))
    # Rounding may lengthen a step of a few ulps, and a rejection must still shorten the next.
    h = jnp.minimum(t1 - t0, old.h)
    arguments = stop_gradient((old, y, trial, estimate, h, last, advice))
    accepted, progress = stop_gradient(controller).judge(*arguments)
    if progress.strayed is not None:
        now, tolerances = jnp.where(accepted, y1[0], y0[0]), stop_gradient(controller.tolerances)
        examined = partial(watch_floor, dynamics, tolerances, progress, now)
        progress = where_needed(progress.strayed > 0, examined, progress)
    # Only the time is differentiated, since it follows the times of the stops and the crossings.
    shift = 0 if advice is None or advice.shift is None else advice.shift
    progress = progress._replace(elapsed=jnp.where(accepted, t1 - shift, t0))
    going_on, results = controller.unfinished(progress), diffrax.RESULTS
    result = results.where(going_on, results.successful, results.event_occurred)
    end = controller._end_of_next_step(progress)
    return accepted, progress.elapsed, end, False, progress, result


def _largest(state: State) -> Array:
    return jnp.abs(state).max()


def _squared_norm(state: State, weights: State) -> Array:
    return ((state * weights) ** 2).sum()
