"""One attempt on one sample: a call of `diffeqsolve` for each segment."""

import inspect
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float, Int

from jaxuq._compiled import filter_jit
from jaxuq.engines.controller import Controller, Progress
from jaxuq.engines.diffrax.stepper import Probe, Stepper, derivative_along, slopes
from jaxuq.engines.scheme import Scheme
from jaxuq.engines.status import SolveStatus, status_of_inputs
from jaxuq.engines.system import Dynamics, Segment, System
from jaxuq.engines.tolerances import Tolerances

Inputs = list[Array]
"""The model's arrays, and then x."""
Varied = tuple[bool, ...]
"""Which of the inputs are being differentiated. It is empty outside differentiation."""

# Diffrax's own `jit` would keep some megabytes of traces for each model that it has met.
_diffeqsolve = filter_jit(inspect.unwrap(diffrax.diffeqsolve))
_TERM = diffrax.ODETerm(slopes)
_FINAL_STATES = diffrax.SaveAt(t1=True, controller_state=True)
# An empty segment, or a sample that has failed or is not wanted, takes no step.
_IDLE = diffrax.Event(lambda t, y, args, stepsize_controller, **_: stepsize_controller.is_idle())


def integrate(
    system: System,
    scheme: Scheme,
    inputs: Inputs,
    varied: Varied,
    tighter: Bool[Array, ""],
    wanted: Bool[Array, ""],
    *,
    reversible: bool = False,
) -> tuple[Float[Array, "segments states"], Int[Array, ""]]:
    """The state after each segment, and a `SolveStatus`."""

    def set_up(inputs: Inputs) -> Any:
        return system.setup(inputs[:-1], inputs[-1])

    (y0, atol, segments), (*arrays, x) = set_up(inputs), inputs
    tolerances = Tolerances.of(scheme.rtol, atol, y0, tighter)
    # Here a state is a tuple: the model's own, and then the probe's if there is one.
    state, direction, changes = (y0,), None, None
    if varied:
        direction = [_nudge(a) if v else None for a, v in zip(inputs, varied, strict=True)]
        _, (probe, _, changes) = derivative_along(direction, set_up, inputs)
        state = y0, probe

    def cross(carry: Any, row: tuple[Segment, Any]) -> tuple[Any, Array]:
        (state, progress), (segment, change) = carry, row
        extent = segment.length, segment.time_left
        controller = Controller(scheme, tolerances, *extent, progress, bool(varied))
        probe = direction and Probe(direction[:-1], direction[-1], change.inflow)
        solution = _diffeqsolve(
            _TERM,
            Stepper(scheme, tolerances, progress.peak[: len(y0)], reversible),
            # The controller ends the solve. At a finite `t1`, Diffrax would stretch the last step.
            *(x.dtype.type(0), x.dtype.type(jnp.inf), None, state),
            (Dynamics(system, arrays, x, segment), probe),
            saveat=_FINAL_STATES,
            stepsize_controller=controller,
            adjoint=diffrax.DirectAdjoint() if reversible else diffrax.ForwardMode(),
            event=_IDLE,
            max_steps=scheme.max_steps if reversible else None,
            throw=False,
        )
        state = tuple(ys[0] for ys in solution.ys)  # pyright: ignore[reportOptionalIterable]
        if segment.jump is not None:
            jumps = (segment.jump, change.jump) if varied else (segment.jump,)
            state = jax.tree.map(jnp.add, state, jumps)
        return (state, solution.controller_state), state[0]

    status = jnp.where(wanted, status_of_inputs(y0, x), jnp.int32(SolveStatus.BAD_INPUT))
    start = state, Progress.at_start(jnp.concatenate(state), status)
    (_, progress), ys = jax.lax.scan(cross, start, (segments, changes))
    return ys, progress.status


def _nudge(array: Array) -> Array:
    """The probe's direction in one input: in proportion to each entry, with irregular signs."""
    signs = jnp.cos(1 + 2.4 * jnp.arange(array.size)).reshape(array.shape)
    return stop_gradient(signs * jnp.where(array == 0, 1, array)).astype(array.dtype)
