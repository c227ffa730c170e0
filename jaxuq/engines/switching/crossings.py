"""Cut a step so that it ends just past the first place where a margin passes through zero."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array

from jaxuq.engines.lockstep import where_needed
from jaxuq.engines.system import Dynamics, Segment, State

# A step may end past a crossing by this share of the tolerance, as a share of the time so far.
_OVERSHOOT = 1e-3
# A retry aims this much past the estimated crossing, so that estimates converge from that side.
_BIAS = 1e-3
# While a solution slides, its weights must be resolved even if its state is constant. A step may
# change them by at most this much, and the trapezoidal rule must give that change to this error.
_MOST_CHANGE_OF_WEIGHT, _ERROR_OF_WEIGHT, _GROWTH_WHILE_SLIDING = 0.5, 1e-3, 4.0


class Watch(NamedTuple):
    """The margins at one point, and their rates along the solution.

    `tilt` is their derivative along a fixed direction of the state, in proportion to its size. It
    tells how much of a margin is rounding, and whether two switches share a threshold.
    """

    margins: Array
    rates: Array
    stale: Array
    tilt: Array

    def blur(self, slack: Array) -> Array:
        """How far below zero a margin may be and still count as at its threshold."""
        info = jnp.finfo(slack.dtype)
        return slack * jnp.abs(self.rates) + 8 * info.eps * jnp.abs(self.tilt) + 1e3 * info.tiny


def slack_at(segment: Segment, rtol: Any, elapsed: Array) -> Array:
    """How long after a crossing a step may end."""
    info = jnp.finfo(elapsed.dtype)
    rounding = 4 * info.eps * (jnp.abs(segment.start) + elapsed + 1e-4 * segment.length)
    return stop_gradient(_OVERSHOOT * rtol * elapsed + rounding + info.tiny)


def watch(dynamics: Dynamics, t: Array, y: State, slope: State) -> Watch:
    """A switch that the solution slides along is never stale."""

    def margins(t: Array, y: State) -> tuple[Array, Array]:
        found = dynamics.evaluate(t, y)
        return found.margins, found.stale

    dynamics, t, y, slope = stop_gradient((dynamics, t, y, slope))
    values, rates, stale = jax.jvp(margins, (t, y), (jnp.ones_like(t), slope), has_aux=True)
    irregular = np.cos(1 + 2.4 * np.arange(len(y))).astype(y.dtype)
    _, tilt, _ = jax.jvp(lambda y: margins(t, y), (y,), (irregular * y,), has_aux=True)
    if (slides := dynamics.mode.slides) is not None:
        excused = (slides.leeway > 0) & (values + slides.leeway >= 0)
        values, stale = values + slides.leeway, stale & ~excused & ~(slides.flips != 0).any(0)
    return Watch(values, rates, stale, tilt)


def until_timed(dynamics: Dynamics, rtol: Any, elapsed: Array, now: Watch) -> Array:
    """The step that ends just past the next switch whose margin is affine in t, or infinity."""
    if not (timed := dynamics.system.survey.timed).any():
        return jnp.full_like(elapsed, jnp.inf)
    nearing = timed & (now.rates < 0)
    wait = jnp.where(nearing, jnp.maximum(now.margins, 0) / -now.rates, jnp.inf).min()
    return wait + slack_at(dynamics.segment, rtol, elapsed + wait) / 2


def locate(
    dynamics: Dynamics, rtol: Any, t0: Array, t1: Array, y: State, trial: State
) -> tuple[Array, Array, Array]:
    """Look for crossings in the step from `y` to `trial`.

    The results are a shorter step to try instead, or infinity; whether this step ends at a
    crossing; and the longest step that may follow if it does not.
    """
    dynamics, t0, t1, y, trial = stop_gradient((dynamics, t0, t1, y, trial))
    h, slack = t1 - t0, slack_at(dynamics.segment, rtol, t1)
    (start, first), (end, last) = _look(dynamics, t0, y), _look(dynamics, t1, trial)
    limit, unresolved = until_timed(dynamics, rtol, t1, end), False
    if dynamics.system.survey.curved.any():
        unresolved = (dynamics.system.survey.curved & _doubles_back(start, end, h, slack)).any()
    if (slides := dynamics.mode.slides) is not None:
        free = ~(slides.flips != 0).any(0)
        start = _with_weights(start._replace(rates=free * start.rates), slides.active, rtol, *first)
        end = _with_weights(end, slides.active, rtol, *last)
        error = jnp.abs(last[0] - first[0] - h * (first[1] + last[1]) / 2)
        change = h * jnp.maximum(jnp.abs(first[1]), jnp.abs(last[1]))
        too_long = (error > _ERROR_OF_WEIGHT) | (change > _MOST_CHANGE_OF_WEIGHT)
        unresolved |= (slides.active & too_long).any()
        limit = jnp.where(slides.active.any(), jnp.minimum(limit, _GROWTH_WHILE_SLIDING * h), limit)

    late = end.stale & ~(-end.margins <= end.blur(slack))
    turned = ~end.stale & (start.rates < 0) & (end.rates > 0)

    def share_to_keep() -> Array:
        share = jnp.where(late, _crossing(start, end, h, slack), 1)
        share = jnp.where(turned, _dip(start, end, h, slack), share).min()
        return jnp.where(unresolved, jnp.minimum(share, 0.3), share)

    suspect = (h > slack) & ((late | turned).any() | unresolved)
    share = where_needed(suspect, share_to_keep, jnp.ones_like(h))
    least = slack_at(dynamics.segment, rtol, t0) / 2
    retry = jnp.where(share < 1, jnp.maximum(share * h, least), jnp.inf)
    return retry, end.stale.any() & (share >= 1), limit


def _look(dynamics: Dynamics, elapsed: Array, y: State) -> tuple[Watch, Any]:
    """The watch, and while sliding the weights with their rates."""
    t = dynamics.segment.exact_time(elapsed)
    slope, weights = dynamics.motion(t, y)
    if weights is not None:
        weights = jax.jvp(lambda t, y: dynamics.motion(t, y)[1], (t, y), (jnp.ones_like(t), slope))
    return watch(dynamics, t, y, slope), weights


def _with_weights(own: Watch, active: Array, rtol: Any, weights: Array, rates: Array) -> Watch:
    """Add α and 1 − α as margins. The slope is continuous at their ends, so they need less care."""
    active = jnp.tile(active, 2)
    margins = jnp.where(active, jnp.append(weights, 1 - weights), 1)
    rates = jnp.where(active, jnp.append(rates, -rates), 0)
    tilt = jnp.full_like(margins, rtol / (8 * jnp.finfo(margins.dtype).eps))
    return jax.tree.map(jnp.append, own, Watch(margins, rates, margins < 0, tilt))


def _crossing(start: Watch, end: Watch, h: Array, slack: Array) -> Array:
    """The share of the step at which each margin is halfway into its blur.

    With s the share of the step back from its end, the cubic through the margins and their rates is
    a + b s + c s² + d s² (1 − s). This takes the quadratic's root, and one Newton step on the
    cubic.
    """
    aim = end.blur(slack) / 2
    scale = 1 / (jnp.abs(start.margins) + jnp.abs(end.margins))
    a, b = (end.margins + aim) * scale, -h * end.rates * scale
    c = (start.margins + aim) * scale - a - b
    d = b + 2 * c + h * start.rates * scale
    s = -2 * a / (b + jnp.sqrt(b * b - 4 * a * c))
    s -= (jnp.clip(d * s / (b + 2 * c * s), -0.2, 0.2) + _BIAS * s) * s * (1 - s)
    # In a stiff solve the rates may be mostly error, and then the chord makes sure of progress.
    s = jnp.maximum(s, -a / (b + c) / 4)
    return jnp.where(s > 0, jnp.minimum(1 - s, 1 - jnp.finfo(h.dtype).eps), 0.5)


def _doubles_back(start: Watch, end: Watch, h: Array, slack: Array) -> Array:
    """Whether the cubic through each margin and its rates turns twice, which neither end shows.

    Error control keeps a step from being that long for a state, but knows nothing of a function of
    t that is only compared.
    """
    a, b = h * jnp.abs(start.rates), h * jnp.abs(end.rates)
    rounding = 8 * jnp.finfo(h.dtype).eps * jnp.abs(start.margins) + end.blur(slack)
    rise = jnp.sign(end.rates) * (end.margins - start.margins) + rounding
    # The cubic is monotonic unless 3 rise < a + b − √(ab).
    turns = 3.03 * rise < a + b - jnp.sqrt(a * b)
    is_near = jnp.minimum(start.margins, end.margins) < a + b
    return (start.rates * end.rates > 0) & turns & is_near


def _dip(start: Watch, end: Watch, h: Array, slack: Array) -> Array:
    """The share of the step at which each margin is least, if it might be negative there, or 1.

    A convex margin lies above the point where its tangents at the two ends meet.
    """
    turn = start.rates - end.rates
    meeting = jnp.clip((end.margins - start.margins - h * end.rates) / turn, 0, h)
    is_deep = start.margins + start.rates * meeting < jnp.minimum(start.margins, end.margins) / 2
    share = start.rates / turn
    return jnp.where(is_deep & (share * h > slack) & (share < 0.99), share, 1)
