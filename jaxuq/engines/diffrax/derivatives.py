"""Derivatives of a solve, in both modes and of any order, without the user choosing an adjoint.

Diffrax's `ForwardMode` is quick but refuses `grad`. Its `DirectAdjoint` takes both modes, but is
slow to compile and to run. So a custom rule chooses once it knows which inputs vary:

    none    `ForwardMode`, as a plain loop
    a few   `ForwardMode` gives their whole Jacobian, and either mode multiplies by that
    many    the attempt that succeeded is replayed under `DirectAdjoint`

Steps that suit a solution need not suit its derivatives: at rest, it allows any step. So under
differentiation the solver also carries a *probe*, the state's derivative along one fixed direction
of the inputs that vary, and the controller limits the probe's error too.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.lax import stop_gradient
from jaxtyping import Array, Float, Int

from jaxuq.engines.diffrax.integrate import Inputs, Varied, integrate
from jaxuq.engines.retry import Attempted, by_scheme, retry_masked
from jaxuq.engines.scheme import Scheme
from jaxuq.engines.status import SolveStatus
from jaxuq.engines.system import System

# Up to this many numbers are differentiated by carrying all their sensitivities forward.
MOST_SENSITIVITIES = 24


def solve(
    system: System, schemes: Sequence[Scheme], tighter: Array, arrays: list[Any], x: Array
) -> tuple[Float[Array, "segments states"], Int[Array, ""]]:
    """The state after each segment, zero if every attempt failed, and a `SolveStatus`."""
    # Arrays that only `observe` reads must not count as inputs that vary.
    used = system.setup.arrays_used | system.field.arrays_used
    arrays = [array if i in used else stop_gradient(array) for i, array in enumerate(arrays)]
    settings = system, schemes
    differentiable = _both_modes(partial(_attempt_all, *settings), partial(_replay, *settings))
    ys, verdict = differentiable([*arrays, x], tighter)
    return ys, verdict.status


def _attempt_all(
    system: System, schemes: Sequence[Scheme], probe: Varied, tighter: Array, inputs: Inputs
) -> tuple[Array, Attempted]:
    def run(scheme: Scheme, number: Array, wanted: Array) -> tuple[Array, Array]:
        return integrate(system, scheme, inputs, probe, tighter[number], wanted)

    zeros = jnp.zeros((system.segments, system.states), inputs[-1].dtype)
    return retry_masked(schemes, run, zeros)


def _replay(
    system: System,
    schemes: Sequence[Scheme],
    probe: Varied,
    tighter: Array,
    verdict: Attempted,
    inputs: Inputs,
) -> Array:
    """Repeat the attempt that succeeded, in a loop that reverse mode can pass through."""
    ok, number, (*arrays, x) = verdict.status == SolveStatus.OK, verdict.tries - 1, inputs
    x = jnp.where(ok, x, stop_gradient(jnp.nan_to_num(x, nan=1, posinf=1, neginf=1)))
    ys = jnp.zeros((), x.dtype)
    for scheme, start, end in by_scheme(schemes):
        wanted = ok & (start <= number) & (number < end)
        scheme = Scheme(scheme.solver, scheme.rtol, scheme.max_steps)
        again, status = integrate(
            system, scheme, [*arrays, x], probe, tighter[number], wanted, reversible=True
        )
        ys = jnp.where(wanted, jnp.where(status == SolveStatus.OK, again, jnp.nan), ys)
    return ys


def _both_modes(
    function: Callable[..., Any], replay: Callable[..., Any], outer_probe: Varied = ()
) -> Callable[[Inputs, Array], tuple[Any, Attempted]]:
    """Give derivatives in both modes to a function that has only the forward one.

    `function(probe, tighter, inputs)` returns floats and a `Attempted`. `replay(probe, tighter,
    verdict, inputs)` recomputes the floats reversibly. The first derivative sets the probe.
    """

    @eqx.filter_custom_jvp
    def wrapped(inputs: Inputs, tighter: Array) -> tuple[Any, Attempted]:
        return function(outer_probe, tighter, inputs)

    @wrapped.def_jvp
    def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        (inputs, tighter), (changes, _) = primals, tangents
        varied = tuple(change is not None for change in changes)
        probe, direction = outer_probe or varied, ravel_pytree(changes)[0]
        no_change = Attempted(None, None)

        if direction.size > MOST_SENSITIVITIES:
            _, verdict = function(probe, tighter, stop_gradient(inputs))
            flat, rebuild = _ravel(inputs, varied)
            values, change = jax.jvp(
                lambda flat: replay(probe, tighter, verdict, rebuild(flat)), (flat,), (direction,)
            )
            return (values, verdict), (change, no_change)

        def with_jacobian(probe: Varied, tighter: Array, inputs: Inputs) -> tuple[Any, Attempted]:
            return _with_jacobian(partial(function, probe, tighter), inputs, varied)

        def replay_with_jacobian(*arguments: Any) -> Any:
            *settings, inputs = arguments
            return _with_jacobian(lambda i: (replay(*settings, i), None), inputs, varied)[0]

        differentiable = _both_modes(with_jacobian, replay_with_jacobian, probe)
        (values, jacobian), verdict = differentiable(inputs, tighter)
        change = jax.tree.map(
            lambda value, part: (part * direction).sum(-1).astype(value.dtype), values, jacobian
        )
        return (values, verdict), (change, no_change)

    return wrapped


def _ravel(inputs: Inputs, varied: Varied) -> tuple[Array, Callable[[Array], Inputs]]:
    """The inputs that vary as one vector, and the function that puts such a vector back."""
    chosen, fixed = eqx.partition(inputs, list(varied))
    flat, unravel = ravel_pytree(chosen)
    return flat, lambda flat: eqx.combine(unravel(flat), fixed)


def _with_jacobian(function: Callable[[Inputs], Any], inputs: Inputs, varied: Varied) -> Any:
    """Turn `(values, extra)` into `((values, their Jacobian in the varied inputs), extra)`."""
    flat, rebuild = _ravel(inputs, varied)

    def twice(flat: Array) -> tuple[Any, Any]:
        results = function(rebuild(flat))
        return results[0], results

    jacobian, (values, extra) = jax.jacfwd(twice, has_aux=True)(flat)
    return (values, jacobian), extra
