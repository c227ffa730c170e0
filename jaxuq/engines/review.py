"""What both engines do around a step, for the fields that need more than error control.

start     the initial state, tolerances and mode
review    after each trial step: the traps of smooth fields, then crossings and transitions
arrive    at each stop
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array

from jaxuq.engines.controller import Advice, Progress
from jaxuq.engines.lockstep import where_needed
from jaxuq.engines.scheme import Scheme
from jaxuq.engines.status import status_of_inputs
from jaxuq.engines.switching.crossings import locate
from jaxuq.engines.switching.mode import Mode
from jaxuq.engines.switching.transition import Transition, first_mode, transition
from jaxuq.engines.system import Dynamics, Segment, State, System
from jaxuq.engines.tolerances import Tolerances
from jaxuq.engines.traps import forcing_error, keep_sign, noise_of_time, run_dry

# If the forcing may be narrow, a solve takes at least this many steps.
FEWEST_FORCED_STEPS = 64
# Forcing such as t exp(−t / τ) may start at t0 or at a switch, so steps start again from this
# share of the whole duration there.
_FIRST_FORCED_STEP = 1e-6


class Outset(NamedTuple):
    y0: State
    segments: Segment
    tolerances: Tolerances
    progress: Progress
    mode: Mode | None


def start(system: System, scheme: Scheme, arrays: Any, x: Array, tighter: Array) -> Outset:
    (y0, atol, segments, signals), survey = system.setup(arrays, x), system.survey
    tolerances = Tolerances.of(scheme.rtol, atol, y0, tighter)
    progress, mode = Progress.at_start(y0, status_of_inputs(y0, x)), None
    duration = stop_gradient(segments.time_left[0])
    if survey.has_narrow_forcing:
        tolerances = tolerances._replace(longest=duration / FEWEST_FORCED_STEPS)
    if survey.has_transients:
        tolerances = tolerances._replace(first=_FIRST_FORCED_STEP * duration)
        progress = progress._replace(h=tolerances.first)
    if system.watches_floor:
        progress = progress._replace(floors=jnp.ones_like(y0), strayed=jnp.zeros_like(duration))
    if system.magnifies:
        tolerances = tolerances._replace(magnified=_states_read(system, arrays, x))
    if survey.switches:
        dynamics = Dynamics(system, arrays, x, jax.tree.map(lambda column: column[0], segments))
        mode = first_mode(dynamics, y0, signals, scheme.slides)
    if survey.switches or survey.saturates:
        progress = progress._replace(limit=jnp.full_like(duration, jnp.inf if mode is None else 0))
    return Outset(y0, segments, tolerances, progress, mode)


def _states_read(system: System, arrays: Any, x: Array) -> State:
    arrays, x = stop_gradient((arrays, x))
    levels = jnp.linspace(0.5, 0.7, system.states, dtype=x.dtype)
    ys = jnp.broadcast_to(levels, (system.segments, system.states))
    u, pull_back = jax.vjp(lambda ys: system.observe(arrays, x, ys), ys)
    return (pull_back(jnp.ones_like(u))[0] != 0).any(0).astype(x.dtype)


class Reviewed(NamedTuple):
    """The state and mode if the step is accepted. If it `restarts`, the old slope does not hold."""

    y: State
    mode: Mode | None
    restarts: Array | None
    advice: Advice


def review(
    dynamics: Dynamics,
    tolerances: Tolerances,
    peak: State,
    t0: Array,
    t1: Array,
    y: State,
    trial: State,
) -> Reviewed:
    """Check the step from `y` to `trial`. `peak` is each state's largest size before it."""
    system, mode, stepped = dynamics.system, dynamics.mode, trial
    zero = jnp.zeros((), y.dtype)
    retry = limit = restarts = excused = None
    if mode is not None:
        trial = jnp.where(mode.pending > 0, y, trial)
    if system.survey.has_roots:
        dry = where_needed(
            jnp.isnan(trial).any(),
            lambda: run_dry(dynamics, tolerances, peak, t0, t1 - t0, y),
            jnp.zeros(y.shape, bool),
        )
        trial, excused = (
            jnp.where(dry.any(), jnp.where(dry, 0, y), trial),
            dry.any().astype(y.dtype),
        )
    if system.survey.saturates:
        trial, retry = keep_sign(dynamics, tolerances, peak, t1, t1 - t0, y, trial)
        limit, restarts = zero + jnp.inf, (trial != stepped).any()
    peak = stop_gradient(jnp.maximum(peak, jnp.maximum(jnp.abs(y), jnp.abs(trial))))
    advice = Advice(stop_gradient(trial), peak, zero, retry, limit, excused=excused)
    if system.survey.has_narrow_forcing:
        advice = advice._replace(error=forcing_error(dynamics, t0, t1, y))
    if system.survey.is_forced and y.dtype == jnp.float32:
        advice = advice._replace(noise=noise_of_time(dynamics, t0, t1, y))
    if mode is None:
        return Reviewed(trial, None, restarts, advice)

    shorter, crossed, limit = locate(dynamics, tolerances.rtol, t0, t1, y, trial)
    retry = shorter if retry is None else jnp.minimum(retry, shorter)
    due = crossed & (retry == jnp.inf) | (mode.pending > 0)
    after = where_needed(
        due,
        lambda: transition(dynamics, tolerances.rtol, t1, trial),
        Transition(trial, mode, zero, limit, zero),
    )
    advice = advice._replace(
        # A state that an event has emptied is exactly zero, and has not sunk.
        peak=jnp.where((after.y == 0) & (trial != 0), 0, peak),
        status=after.status,
        retry=retry,
        limit=after.limit,
        shift=after.shift,
    )
    if tolerances.first is not None:
        flipped = (system.survey.jumps | system.survey.kinks) & (after.mode.held != mode.held)
        advice = advice._replace(restart=jnp.where(flipped.any(), tolerances.first, jnp.inf))
    return Reviewed(after.y, after.mode, due if restarts is None else due | restarts, advice)


def arrive(
    dynamics: Dynamics, tolerances: Tolerances, progress: Progress, y: State
) -> tuple[State, Any, Progress]:
    """The state, mode and progress after the end of a segment and its dose."""
    segment, mode = dynamics.segment, dynamics.mode
    if tolerances.magnified is not None:
        # Its logarithm is then not finite, where it would be finite and wrong.
        y = jnp.where((tolerances.tighter > 0) & tolerances.is_lost(y), 0, y)
    if mode is None:
        return y if segment.jump is None else y + segment.jump, None, progress
    # If a crossing fell on the stop, no step has made up for its shift in time.
    left = segment.length - progress.elapsed
    slope = stop_gradient(dynamics.field(segment.length, y))
    y += (left - stop_gradient(left)) * jnp.where(jnp.isfinite(slope), slope, 0)
    pending = jumped = jnp.zeros((), bool)
    if segment.jump is not None:
        y, jumped = y + segment.jump, (segment.jump != 0).any()
    if mode.slides is not None:
        # The next segment's field may not hold the solution on its thresholds.
        pending = mode.slides.active.any()
        mode = mode._replace(slides=jax.tree.map(lambda a: a * ~jumped, mode.slides))
    pending |= jumped | (dynamics.system.has_regimes)
    mode, limit = mode._replace(pending=pending.astype(y.dtype)), progress.limit
    assert limit is not None
    return y, mode, progress._replace(limit=jnp.where(pending, 0, limit))
