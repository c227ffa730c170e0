"""What happens where a step has ended at a crossing: new outcomes, sliding, doses and resets.

The time τ of a crossing moves with the inputs: if its margin is g, then dτ = −dg / ġ. The solution
is moved to that time by a `shift` whose value is zero and whose derivative is −dτ. Later steps
start from there, so the ordinary chain rule gives the jump in the sensitivities.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array

from jaxuq.engines.status import SolveStatus
from jaxuq.engines.switching.crossings import Watch, slack_at, until_timed, watch
from jaxuq.engines.switching.mode import MOST_SLIDES, Mode, Slides
from jaxuq.engines.switching.survey import Evaluation
from jaxuq.engines.system import Dynamics, State

# Times within this many slacks of each other are one instant. An event that fires twice in one, or
# this many more transitions than twice the switches, would go on without end.
_SLACKS_IN_AN_INSTANT, _MOST_IN_AN_INSTANT = 64, 50


class Transition(NamedTuple):
    """`limit` is the longest step that may follow, and is zero if another transition is due."""

    y: State
    mode: Mode
    shift: Array
    limit: Array
    status: Array


def first_mode(dynamics: Dynamics, y0: State, signals: Array | None, may_slide: bool) -> Mode:
    """The outcomes just before t0. A first transition then deals with whatever happens at t0."""
    dynamics, y0, survey = *stop_gradient((dynamics, y0)), dynamics.system.survey
    zero = jnp.zeros((), y0.dtype)
    before = dynamics.segment.start - slack_at(dynamics.segment, 0.0, zero)
    held = dynamics.evaluate(before, y0).held
    held, slides = jnp.where(jnp.isfinite(held), held, 0), None
    if may_slide and survey.thresholds:
        empty = jnp.zeros((min(survey.thresholds, MOST_SLIDES), len(held)), y0.dtype)
        slides = Slides(empty, empty, jnp.zeros_like(held))
    never = None if signals is None else jnp.full_like(signals, -jnp.inf)
    return Mode(held, zero + 1, zero - jnp.inf, zero, stop_gradient(signals), never, slides)


def transition(dynamics: Dynamics, rtol: Any, elapsed: Array, y: State) -> Transition:
    survey, mode, t = dynamics.system.survey, dynamics.mode, dynamics.segment.exact_time(elapsed)
    slack = slack_at(dynamics.segment, rtol, elapsed)
    slope, weights = stop_gradient(dynamics.motion(t, y))
    old = watch(dynamics, t, y, slope)
    # The solution has `met` these, the `lead` first. A dose or a reset jumped over any others.
    met = old.stale & survey.jumps & (old.rates < 0) & (-old.margins <= 2 * old.blur(slack))
    lateness = jnp.where(met, old.margins / old.rates, -jnp.inf)
    lead = _first_true(met & (lateness == lateness.max()))
    margins = jnp.where(lead, dynamics.evaluate(t, y).margins, 0)
    shift = ((margins - stop_gradient(margins)) / jnp.where(lead, old.rates, 1)).sum()
    t, y = t - shift, y - shift * jnp.where(lead.any(), slope, 0)

    # Times that merely coincide move apart with the inputs, so each gets a transition of its own.
    kept = survey.both_sides(met & ~survey.on_state & ~survey.in_triggers) & ~survey.both_sides(
        lead
    )
    held, slides = mode.held, mode.slides
    if slides is not None:
        held += jnp.where((slides.active & (weights > 1))[:, None], slides.flips, 0).sum(0)
        excused = survey.both_sides(slides.leeway > 0) & ~survey.both_sides(old.stale)
        kept |= (slides.flips != 0).any(0) | excused
    settled = stop_gradient(dynamics.evaluate(t, y, held, free=~kept))
    y, new, fired, endless = _react(dynamics, settled, t, y, _SLACKS_IN_AN_INSTANT * slack)
    if slides is not None:
        new = new._replace(slides=_released(slides, weights, old, settled, fired, new.held != held))

    after, now, state = stop_gradient((dynamics._replace(mode=new), t, y))
    fresh = watch(after, now, state, after.motion(now, state)[0])
    pending = fresh.stale.any()
    # The solution is stuck on a threshold if the switch that would undo the lead is on its way
    # back.
    back, arrival = lead[survey.twin] & survey.may_slide, jnp.where(lead, old.rates, 0).sum()
    stuck = ~fired & (back & (fresh.rates < jnp.finfo(t.dtype).eps ** 0.5 * arrival)).any()
    if slides is not None and new.slides is not None:
        flip = jnp.where(survey.both_sides(met & ~_parallel(old, lead)), 0, held - new.held)
        slot = stuck & _first_true(~new.slides.active)
        changed = (new.held != mode.held).any() | (new.slides.active != slides.active).any()
        new = new._replace(slides=(opened := _opened(new.slides, slot, flip, back)))
        # The weights of the other thresholds may have left their range.
        pending, stuck = pending | changed & opened.active.any(), stuck & ~slot.any()

    limit = jnp.where(pending, 0, until_timed(after, rtol, stop_gradient(elapsed), fresh))
    status = jnp.where(endless, SolveStatus.ENDLESS.value, stuck * SolveStatus.SLIDING.value)
    new = new._replace(pending=pending.astype(t.dtype))
    return Transition(y, new, shift, limit, status.astype(t.dtype))


def _react(
    dynamics: Dynamics, settled: Evaluation, t: Array, y: State, instant: Array
) -> tuple[State, Mode, Array, Array]:
    """The new state and mode, whether a signal rose, and whether that goes on without end."""
    mode, now = dynamics.mode, stop_gradient(t)
    same_instant = now - mode.since <= instant
    burst, since = (
        jnp.where(same_instant, mode.burst + 1, 0),
        jnp.where(same_instant, mode.since, now),
    )
    new = mode._replace(held=settled.held, burst=burst, since=since)
    endless = burst > _MOST_IN_AN_INSTANT + 2 * len(mode.held)
    if dynamics.system.react is None:
        return y, new, jnp.zeros((), bool), endless
    signals = jnp.concatenate(settled.results[1:])
    rose, ago = signals > mode.signals, now - mode.fired
    y = dynamics.system.react(dynamics.arrays, dynamics.x, t, y, mode.signals, signals)
    new = new._replace(signals=signals, fired=jnp.where(rose, now, mode.fired))
    return y, new, rose.any(), endless | (rose & (ago > 0) & (ago <= instant)).any()


def _first_true(mask: Array) -> Array:
    return mask & (jnp.cumsum(mask.astype(jnp.float32)) == 1)


def _parallel(now: Watch, lead: Array) -> Array:
    """Whether each switch has the lead's threshold, as `y > c` and `y / c <= 1` have."""
    tilt, rate = (jnp.where(lead, values, 0).sum() for values in (now.tilt, now.rates))
    return jnp.abs(now.tilt * rate - tilt * now.rates) <= 1e-3 * jnp.abs(tilt * now.rates)


def _released(
    slides: Slides, weights: Any, old: Watch, settled: Evaluation, fired: Array, flipped: Array
) -> Slides:
    """Stop sliding where a weight has left [0, 1], or the state or the threshold has jumped."""
    leaves = slides.active & ~((weights >= 0) & (weights <= 1))
    moved = jnp.abs(slides.pick(settled.margins + slides.leeway) - slides.pick(old.margins))
    stays = ~leaves & ~fired & (moved <= slides.pick(old.blur(jnp.zeros_like(moved[0]))))
    drifted = ((slides.flips != 0) & leaves[:, None]).any(0) & settled.stale & ~fired
    leeway = jnp.where(flipped | fired, 0, slides.leeway)
    tiny = jnp.finfo(leeway.dtype).tiny
    leeway = jnp.where(drifted, 2 * jnp.abs(settled.margins) + 1e3 * tiny, leeway)
    return Slides(slides.flips * stays[:, None], slides.leads * stays[:, None], leeway)


def _opened(slides: Slides, slot: Array, flip: Array, lead: Array) -> Slides:
    flips = jnp.where(slot[:, None], flip, slides.flips)
    return slides._replace(flips=flips, leads=jnp.where(slot[:, None], lead, slides.leads))
