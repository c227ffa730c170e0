"""The ways in which a smooth field defeats error control, and the test for each."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array

from jaxuq.engines.lockstep import where_needed
from jaxuq.engines.status import SolveStatus
from jaxuq.engines.system import Dynamics, State
from jaxuq.engines.tolerances import Tolerances

# Each round drops the states that do not grow, and so removes one link of a decaying chain.
_ROUNDS_AT_UNDERFLOW = 2
# Growth by less than this share, over all the time that is left, magnifies no error.
_LEAST_GROWTH = 0.1
_TAIL_ERROR = 2e-4
_MOST_FALL = 2.5


def forcing_error(dynamics: Dynamics, t0: Array, t1: Array, y: State) -> State:
    """An error estimate for a step across which the forcing is far from straight, and else zero.

    In the tail of a pulse, the forcing may grow a hundredfold within a step, and the solver's own
    estimate passes through zero at some such rate. Its true error there is about `_TAIL_ERROR` h
    times the second difference of the forcing.
    """
    dynamics, t0, t1, y = stop_gradient((dynamics, t0, t1, y))
    first, middle, last = (dynamics.field(t, y) for t in (t0, (t0 + t1) / 2, t1))
    bend = jnp.abs(first - 2 * middle + last)
    return jnp.where(bend > 0.5 * jnp.abs(last - first), _TAIL_ERROR * (t1 - t0) * bend, 0)


def noise_of_time(dynamics: Dynamics, t0: Array, t1: Array, y: State) -> State:
    """The error that the rounding of t puts into a step, which a shorter one would not avoid.

    It exceeds the tolerance where an input such as (t − lag)³ starts to fill an empty state.
    """
    dynamics, t0, t1, y = stop_gradient((dynamics, t0, t1, y))
    change = jnp.abs(dynamics.field(t1, y) - dynamics.field(t0, y))
    rounding = jnp.finfo(y.dtype).eps / 4 * jnp.abs(dynamics.segment.start + t1)
    return jnp.where(jnp.isfinite(change), rounding * change, 0)


def keep_sign(
    dynamics: Dynamics,
    tolerances: Tolerances,
    peak: State,
    t: Array,
    h: Array,
    y: State,
    trial: State,
) -> tuple[State, Array]:
    """The trial state, and a shorter step to try instead of it, or infinity.

    A saturating rate such as V y / (K + y) is nearly V on both sides of zero, so a step can cross
    zero with no error to show. But a state cannot go below zero if its slope there is not negative.
    One that has done so by less than its tolerance is set to zero. And since such a rate changes
    only near zero, a state that matters may fall by no more than `_MOST_FALL` in one step.
    """
    crossed = (y >= 0) & (trial < 0)

    def barred() -> Array:
        at_zero = stop_gradient(jnp.where(crossed, 0, trial))
        return crossed & (stop_gradient(dynamics).field(t, at_zero) >= 0)

    wrong = where_needed(crossed.any(), barred, jnp.zeros_like(crossed))
    size, deficit = stop_gradient((jnp.abs(y), -trial))
    is_new = (peak == 0) & tolerances.is_brief(h, t, dynamics.segment.length)
    allowed = tolerances.relative(size, jnp.maximum(peak, jnp.abs(deficit))) + tolerances.atol
    far = wrong & ~is_new & (deficit > allowed)
    far |= (trial > 0) & (_MOST_FALL * trial < y) & (size > 1e3 * allowed)
    share = jnp.where(far, jnp.maximum(0.55 * size / (size + deficit), 0.1), jnp.inf)
    shorter = stop_gradient(jnp.minimum(share.min(), 0.8) * h)
    return jnp.where(wrong, 0, trial), jnp.where(far.any(), shorter, jnp.inf)


def run_dry(
    dynamics: Dynamics, tolerances: Tolerances, peak: State, t: Array, h: Array, y: State
) -> State:
    """Which states to set to zero, in place of a step from `y` that gave NaN however brief it was.

    Under y′ = −√y a state reaches zero in a finite time, and every step past that time is NaN. It
    is done once it lies within its tolerance of zero, if its slope at zero is not negative.
    """
    dynamics, t, y = stop_gradient((dynamics, t, y))
    is_tiny = (y > 0) & (y <= tolerances.floor(peak) + tolerances.atol)
    is_tiny &= tolerances.is_brief(h, t, dynamics.segment.length)
    return is_tiny & (dynamics.field(t, jnp.where(is_tiny, 0, y)) >= 0)


def watch_floor(dynamics: Dynamics, tolerances: Tolerances, progress: Any, y: State) -> Any:
    """The controller's `progress`, for a solve that has `strayed` and is now at `y`.

    A state is *sunk* if it has fallen so far that the floor, and not `rtol`, sets its error. That
    is harmless unless the error is later magnified: by a logarithm in the readouts, or by growth in
    proportion to the state itself. Such a solve is given up, and a tighter attempt follows each
    sunk state with no floor if it is *closed*, meaning fed by none but sunk states. That ends at
    underflow.
    """
    dynamics, t, y = stop_gradient((dynamics._replace(mode=None), progress.elapsed, y))
    size, peak = jnp.abs(y), progress.peak[: len(y)]
    sunk = (10 * size < peak) & (3 * tolerances.rtol * size < tolerances.floor(peak))
    deep, may_grow = tolerances.tighter > 0, not dynamics.system.survey.is_linear
    no, is_lost = jnp.zeros((), bool), tolerances.is_lost(y)

    def examine() -> tuple[State, Array]:
        inflow, linear = jax.linearize(lambda y: dynamics.field(t, y), jnp.where(sunk, 0, y))
        closed = sunk & (inflow == 0)
        floors = jnp.where(deep & closed, 0, jnp.ones_like(y))
        if not may_grow:
            return floors, no

        def growing(among: Any) -> Array:
            sizes = jnp.where(among, size + tolerances.underflow(y.dtype), 0)
            return among & (linear(sizes) * dynamics.segment.time_left > _LEAST_GROWTH * sizes)

        def still_growing() -> Array:
            among = growing(grows)
            for _ in range(_ROUNDS_AT_UNDERFLOW):
                among = growing(among)
            return (among & (is_lost | ~deep)).any()

        # Growth that lasts must be fed by states that grow too.
        grows = closed & growing(sunk)
        return floors, where_needed(grows.any(), still_growing, no)

    matters = (progress.strayed > 0) & (progress.status == SolveStatus.OK) & sunk.any()
    floors, doubtful = where_needed(matters & (deep | may_grow), examine, (progress.floors, no))
    if tolerances.magnified is not None:
        doubtful |= matters & ~deep & (sunk & (tolerances.magnified > 0)).any()
    status = jnp.where(doubtful, jnp.int32(SolveStatus.UNDERFLOW), progress.status)
    return progress._replace(floors=floors, strayed=matters.astype(y.dtype), status=status)
