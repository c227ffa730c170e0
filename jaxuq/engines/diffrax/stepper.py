"""The solver that `diffeqsolve` is given: the user's, with what the controller needs added."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array

from jaxuq._compiled import filter_jit
from jaxuq.engines.controller import StepError
from jaxuq.engines.diffrax.methods import family_of
from jaxuq.engines.lockstep import where_needed
from jaxuq.engines.review import review
from jaxuq.engines.scheme import Scheme
from jaxuq.engines.system import Dynamics, Segment, State
from jaxuq.engines.tolerances import Tolerances


class Probe(NamedTuple):
    """The direction in which the probe differentiates. None stands for no change."""

    arrays: list[Array | None]
    x: Array | None
    inflow: State | None

    def like(self, dynamics: Dynamics) -> Dynamics:
        segment = Segment(*[None] * len(Segment._fields))._replace(inflow=self.inflow)  # pyright: ignore[reportArgumentType]
        mode = jax.tree.map(lambda _: None, dynamics.mode)
        return dynamics._replace(arrays=self.arrays, x=self.x, segment=segment, mode=mode)


def derivative_along(direction: Any, function: Callable[[Any], Any], point: Any) -> tuple[Any, Any]:
    """`function(point)` and its derivative, zero where it has none. Neither is differentiated.

    `direction` is a PyTree like `point`, with None for what does not change.
    """
    leaves, structure = jax.tree.flatten(stop_gradient(point), is_leaf=_is_none)
    changes = jax.tree.leaves(stop_gradient(direction), is_leaf=_is_none)
    moving, fixed = eqx.partition(leaves, [c is not None for c in changes], is_leaf=_is_none)

    def floats(moving: Any) -> Any:
        results = function(jax.tree.unflatten(structure, eqx.combine(moving, fixed)))
        return eqx.filter(results, eqx.is_inexact_array), results

    _, change, results = jax.jvp(floats, (moving,), (changes,), has_aux=True)
    return results, jax.tree.map(lambda a: jnp.where(jnp.isfinite(a), a, 0), change)


def _is_none(value: Any) -> bool:
    return value is None


class Stepper(diffrax.AbstractAdaptiveSolver):
    """Steps a state and its probe, and gives the controller a `StepError` as its error.

    The state and the solver's memory are tuples: the model's own, and then the probe's if there is
    one. `args` is the `Dynamics` and the `Probe`. `peak` is the controller's, at the last stop.
    The solver's state is that memory, then the mode and the peak, which a review needs.
    """

    scheme: Scheme
    tolerances: Tolerances
    peak: State
    reversible: bool = eqx.field(static=True)

    term_structure: ClassVar = diffrax.AbstractTerm
    interpolation_cls: ClassVar[Callable[..., Any]] = diffrax.LocalLinearInterpolation

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        return terms.vf(t0, y0, args)

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> Any:
        peak = self.peak if args[0].system.is_reviewed else None
        return self.memory(t0, t1, y0, args), args[0].mode, peak

    def memory(self, t0: Any, t1: Any, y: Any, args: Any) -> Any:
        start, times = family_of(self.scheme).start, (t0, stop_gradient(t1))
        return _with_probe(lambda d, y: start(self.scheme, d, *times, y), args, y)

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        y1, estimate, memory = _reviewed_step(self, t0, t1, y0, solver_state, *args)
        return y1, estimate, {"y0": y0, "y1": y1}, memory, diffrax.RESULTS.successful

    def allowance(self, size: State) -> State:
        return self.tolerances.relative(size, jnp.maximum(self.peak, size)) + self.tolerances.atol


def slopes(t: Any, y: Any, args: Any) -> tuple[State, ...]:
    """The vector field of the state and its probe."""
    return _with_probe(lambda dynamics, y: dynamics.field(t, y), args, y)


def _with_probe(function: Callable[[Dynamics, State], Any], args: Any, y: Any) -> tuple[Any, ...]:
    dynamics, probe = args
    own = function(dynamics, y[0])
    if probe is None:
        return (own,)
    direction = probe.like(dynamics), y[1]
    return own, derivative_along(direction, lambda p: function(*p), (dynamics, y[0]))[1]


# `diffeqsolve` traces its loop three times, and this lets the three share one trace.
@filter_jit
def _reviewed_step(
    stepper: Stepper, t0: Array, t1: Array, y: Any, state: Any, dynamics: Dynamics, probe: Any
) -> tuple[Any, Any, Any]:
    memory, mode, peak = state
    dynamics = dynamics._replace(mode=mode)
    trial, estimate, memory = _step(stepper, t0, t1, y, memory, dynamics, probe)
    if not dynamics.system.is_reviewed:
        return trial, (estimate, None), (memory, None, None)
    own, mode, restarts, advice = review(dynamics, stepper.tolerances, peak, t0, t1, y[0], trial[0])
    # The probe only guides the step size, so it passes through a transition as it is.
    trial, now = (own, *trial[1:]), t1 if advice.shift is None else t1 - advice.shift
    if restarts is not None:
        arguments = now, now + (t1 - t0), trial, (dynamics._replace(mode=mode), probe)
        memory = where_needed(restarts, lambda: stepper.memory(*arguments), memory)
    return trial, (estimate, advice), (memory, mode, advice.peak)


def _step(
    stepper: Stepper, t0: Array, t1: Array, y: Any, memory: Any, dynamics: Dynamics, probe: Any
) -> tuple[Any, StepError, Any]:
    def step(times: Any, dynamics: Dynamics, y: State, memory: Any) -> tuple[State, StepError, Any]:
        advance = family_of(stepper.scheme).advance
        return advance(stepper.scheme, dynamics, *times, y, memory, stepper.allowance)

    own = dynamics, y[0], memory[0]
    if probe is None:
        trial, estimate, remembered = step((t0, t1), *own)
        return (trial,), estimate, (remembered,)
    times, direction = stop_gradient((t0, t1)), (probe.like(dynamics), y[1], memory[1])
    (trial, estimate, _), change = derivative_along(direction, lambda p: step(times, *p), own)
    if stepper.reversible:
        # A rejected step adds 0 × its derivative to a gradient, which is NaN if the step is NaN.
        # So such a step is differentiated at length zero.
        finite = jnp.isfinite(trial).all() & jnp.isfinite(estimate.error).all()
        t1 = jnp.where(finite, t1, t0)
        # Otherwise the loop would store every stage, also for the steps that it skips.
        step = jax.checkpoint(step, prevent_cse=False)
    trial, _, remembered = step((t0, t1), *own)
    estimate = jax.tree.map(jnp.append, estimate, change[1])._replace(rate=estimate.rate)
    return (trial, change[0]), estimate, (remembered, change[2])
