"""An initial value problem in the form that both engines solve."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Float

from jaxuq.engines.snapshot import Traced
from jaxuq.engines.switching.mode import slide
from jaxuq.engines.switching.survey import Evaluation, FieldSurvey, reads_small_values

State = Float[Array, " states"]


class Segment(NamedTuple):
    """The stretch of time between two stops, where a stop is a reading or an event.

    The state follows field number `regime` plus `inflow`, and at the end it gains `jump`. `length`
    and `time_left`, from the start to the last stop, were subtracted in float64, so they are
    accurate even where `start` and `stop` are not.
    """

    start: Array
    stop: Array
    length: Array
    time_left: Array
    regime: Array
    inflow: State | None
    jump: State | None

    def time_at(self, elapsed: Array) -> Array:
        """The time, kept just off the ends, so that a field is read on this side of a jump."""
        t, info = self.start + elapsed, jnp.finfo(self.start.dtype)
        first = self.start + info.eps * abs(self.start) + info.tiny
        last = self.stop - info.eps * abs(self.stop) - info.tiny
        return stop_gradient(jnp.maximum(jnp.minimum(t, last), first)) + (t - stop_gradient(t))

    def exact_time(self, elapsed: Array) -> Array:
        """The time, which at the end is `stop` itself, so that `t >= stop` holds there."""
        t = self.start + elapsed
        value = jnp.where(elapsed >= self.length, self.stop, jnp.minimum(t, self.stop))
        return stop_gradient(value) + (t - stop_gradient(t))


class Setup(NamedTuple):
    """What a solve starts from. Each field of `segments` has a row for each segment.

    `signals` are their values before t0, with infinity for one that cannot rise at t0.
    """

    y0: State
    atol: State | None
    segments: Segment
    signals: Array | None


@jax.tree_util.register_static
@dataclass(frozen=True)
class System:
    """The traced functions of an ODE model. Each takes the model's arrays first.

    setup(x)                    a `Setup`
    field(x, regime, t, y)      y′, with the state as one flat vector
    jacobian(x, regime, t, y)   ∂y′/∂y, if the model gives it
    observe(x, ys)              the flat outputs, from the state at the end of each segment
    react(x, t, y, old, new)    the state after the signals have gone from `old` to `new`

    With `react`, the field also gives its *signals*: the counts of doses so far, and the triggers.
    """

    setup: Traced
    field: Traced
    jacobian: Traced | None
    observe: Traced
    react: Traced | None = None

    @functools.cached_property
    def survey(self) -> FieldSurvey:
        return FieldSurvey(self.field)

    @functools.cached_property
    def magnifies(self) -> bool:
        """Whether a readout may magnify an error that the default tolerances allow."""
        return self.setup.results.atol is None and reads_small_values(self.observe)

    @property
    def watches_floor(self) -> bool:
        return self.magnifies or self.setup.results.atol is None and not self.survey.is_linear

    @property
    def is_reviewed(self) -> bool:
        """Whether its steps need `review`, besides error control."""
        return self.survey.switches or self.survey.saturates or self.survey.has_narrow_forcing

    @property
    def has_regimes(self) -> bool:
        return self.field.arguments_used[1]

    @property
    def states(self) -> int:
        return self.setup.results.y0.size

    @property
    def segments(self) -> int:
        return self.setup.results.segments.length.size


class Dynamics(NamedTuple):
    """One sample's field on one segment. Time counts from its start, which keeps its precision."""

    system: System
    arrays: Sequence[Any]
    x: Float[Array, " d"]
    segment: Segment
    # A `Mode`, if the field has switches.
    mode: Any = None

    def field(self, elapsed: Any, y: State) -> State:
        return self.field_at(self.segment.time_at(elapsed), y)

    def field_at(self, t: Array, y: State) -> State:
        """The field at the model's own time."""
        return self.motion(t, y)[0]

    def motion(self, t: Array, y: State) -> tuple[State, Any]:
        """The slope, and if the solution may slide, the weights of its thresholds."""

        def side(t: Array, y: State, held: Any = None) -> tuple[State, Any]:
            if self.system.survey.is_plain:
                slope, margins = self.system.field(self.arrays, self.x, regime, t, y), None
            else:
                results, margins, *_ = self.evaluate(t, y, held)
                slope = jax.tree.leaves(results)[0]
            return slope if inflow is None else slope + inflow, margins

        regime, inflow = self.segment.regime, self.segment.inflow
        if self.mode is None or self.mode.slides is None:
            return side(t, y)[0], None
        return slide(side, self.mode.held, self.mode.slides, t, y)

    def evaluate(self, t: Array, y: State, held: Any = None, free: Any = None) -> Evaluation:
        """The model's field with the outcomes `held`, by default those of the mode."""
        held = self.mode.held if held is None and self.mode is not None else held
        arguments = self.arrays, self.x, self.segment.regime, t, y
        return self.system.survey.evaluate(*arguments, held=held, free=free)

    def jacobian(self, elapsed: Array, y: State) -> Float[Array, "states states"]:
        if self.system.jacobian is None or self.system.survey.thresholds:
            return jax.jacfwd(self.field, 1)(elapsed, y)
        t = self.segment.time_at(elapsed)
        return self.system.jacobian(self.arrays, self.x, self.segment.regime, t, y)
