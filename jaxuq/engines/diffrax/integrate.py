"""One attempt on one sample: a call of `diffeqsolve` for each segment."""

import inspect
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float, Int

from jaxuq._compiled import filter_jit
from jaxuq.engines.batches import nudge
from jaxuq.engines.controller import Controller
from jaxuq.engines.diffrax.stepper import Probe, Stepper, derivative_along, slopes
from jaxuq.engines.review import arrive, start
from jaxuq.engines.scheme import Scheme
from jaxuq.engines.status import SolveStatus
from jaxuq.engines.system import Dynamics, Segment, System

Inputs = list[Array]
"""The model's arrays, and then x."""
Varied = tuple[bool, ...]
"""Which of the inputs are being differentiated. It is empty outside differentiation."""

# Diffrax's own `jit` would keep some megabytes of traces for each model that it has met.
_diffeqsolve = filter_jit(inspect.unwrap(diffrax.diffeqsolve))
_TERM = diffrax.ODETerm(slopes)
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

    *arrays, x = inputs
    y0, segments, tolerances, progress, mode = start(system, scheme, arrays, x, tighter)
    # Here a state is a tuple: the model's own, and then the probe's if there is one.
    state, direction, changes = (y0,), None, None
    if varied:
        direction = [
            nudge(a, jnp) if v else None for a, v in zip(stop_gradient(inputs), varied, strict=True)
        ]
        _, (probe, _, changes, _) = derivative_along(direction, set_up, inputs)
        state = y0, probe

    def cross(carry: Any, row: tuple[Segment, Any]) -> tuple[Any, Array]:
        (state, mode, progress), (segment, change) = carry, row
        dynamics = Dynamics(system, arrays, x, segment, mode)
        extent = segment.length, segment.time_left
        controller = Controller(scheme, tolerances, *extent, progress, bool(varied))
        probe = direction and Probe(direction[:-1], direction[-1], change.inflow)
        solution = _diffeqsolve(
            _TERM,
            Stepper(scheme, tolerances, progress.peak[: len(y0)], reversible),
            # The controller ends the solve. At a finite `t1`, Diffrax would stretch the last step.
            *(x.dtype.type(0), x.dtype.type(jnp.inf), None, state),
            (dynamics, probe),
            saveat=diffrax.SaveAt(t1=True, controller_state=True, solver_state=mode is not None),
            stepsize_controller=controller,
            adjoint=diffrax.DirectAdjoint() if reversible else diffrax.ForwardMode(),
            event=_IDLE,
            max_steps=scheme.max_steps if reversible else None,
            throw=False,
        )
        state = tuple(ys[0] for ys in solution.ys)  # pyright: ignore[reportOptionalIterable]
        if mode is not None:
            dynamics = dynamics._replace(mode=solution.solver_state[1])  # pyright: ignore[reportOptionalSubscript]
        y, mode, progress = arrive(dynamics, tolerances, solution.controller_state, state[0])  # pyright: ignore[reportArgumentType]
        probes = [p if segment.jump is None else p + change.jump for p in state[1:]]
        return ((y, *probes), mode, progress), y

    status = jnp.where(wanted, progress.status, jnp.int32(SolveStatus.BAD_INPUT))
    progress = progress._replace(peak=jnp.abs(stop_gradient(jnp.concatenate(state))), status=status)
    (*_, progress), ys = jax.lax.scan(cross, (state, mode, progress), (segments, changes))
    return ys, progress.status
