"""An initial value problem in the form that both engines solve."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Float

from jaxuq.engines.snapshot import Traced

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


class Setup(NamedTuple):
    """What a solve starts from. Each field of `segments` has a row for each segment."""

    y0: State
    atol: State | None
    segments: Segment


@jax.tree_util.register_static
@dataclass(frozen=True)
class System:
    """The traced functions of an ODE model. Each takes the model's arrays first.

    setup(x)                    a `Setup`
    field(x, regime, t, y)      y′, with the state as one flat vector
    jacobian(x, regime, t, y)   ∂y′/∂y, if the model gives it
    observe(x, ys)              the flat outputs, from the state at the end of each segment
    """

    setup: Traced
    field: Traced
    jacobian: Traced | None
    observe: Traced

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

    def field(self, elapsed: Any, y: State) -> State:
        return self.field_at(self.segment.time_at(elapsed), y)

    def field_at(self, t: Array, y: State) -> State:
        """The field at the model's own time."""
        slope = self.system.field(self.arrays, self.x, self.segment.regime, t, y)
        return slope if self.segment.inflow is None else slope + self.segment.inflow

    def jacobian(self, elapsed: Array, y: State) -> Float[Array, "states states"]:
        if self.system.jacobian is None:
            return jax.jacfwd(self.field, 1)(elapsed, y)
        t = self.segment.time_at(elapsed)
        return self.system.jacobian(self.arrays, self.x, self.segment.regime, t, y)
