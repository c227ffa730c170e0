"""Solve a problem by each method in turn until one succeeds, with derivatives in both modes."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int

from jaxuq.models.closures import frozen
from jaxuq.models.integrate import Method, Problem, integrate
from jaxuq.models.loops import run_while, select
from jaxuq.models.status import Status
from jaxuq.models.tolerances import Tolerances

# Up to this many numbers are differentiated by carrying all their sensitivities forward.
MOST_SENSITIVITIES = 24


class Report(NamedTuple):
    """A `Status`, and which attempt had the last word."""

    status: Any
    method: Any
    retries: Any


def _attempt_all(
    problem: Problem, methods: tuple[Method, ...], tolerances: Tolerances
) -> tuple[Array, Report]:
    """Under `vmap`, an attempt that no sample needs takes no step."""
    dtype, states = problem.x.dtype, jax.eval_shape(problem.setup, problem.x)[0].size

    def needed(most: int, state: Any) -> Array:
        (_, report), tries = state
        return (tries < most) & (report.status != Status.OK) & (report.status != Status.BAD_INPUT)

    def attempt(number: int, most: int, state: Any) -> Any:
        (previous, tries), wanted = state, needed(most, state)
        current = tolerances if most == 1 else tolerances.retrying(tries > 0, dtype)
        ys, status = integrate(problem, methods[number], current, wanted)
        latest = jnp.where(status == Status.OK, ys, 0), Report(status, jnp.int32(number), tries)
        return select(wanted, latest, previous), tries + 1

    zero = jnp.int32(0)
    best = (
        jnp.zeros((problem.stops.size, states), dtype),
        Report(jnp.int32(Status.STIFF), zero, zero),
    )
    for number, method in enumerate(methods):
        if method.hands_over:
            best, _ = attempt(number, 1, (best, zero))
        else:
            best, _ = run_while(partial(needed, 2), partial(attempt, number, 2), (best, zero))
    return best


def _replay(
    report: Report, problem: Problem, methods: tuple[Method, ...], tolerances: Tolerances
) -> Array:
    """Repeat the attempt that succeeded, in loops that reverse mode can pass through."""
    ok, x = report.status == Status.OK, problem.x
    x = jnp.where(ok, x, jax.lax.stop_gradient(jnp.nan_to_num(x, nan=1, posinf=1, neginf=1)))
    problem = eqx.tree_at(lambda p: p.x, problem, x)
    tolerances = tolerances.retrying(report.retries > 0, x.dtype)
    ys = jnp.zeros((), x.dtype)
    for number, method in enumerate(methods):
        wanted = ok & (report.method == number)
        again, _ = integrate(problem, method, tolerances, wanted, reversible=True)
        ys = jnp.where(wanted, again, ys)
    return ys


def _both_modes(function: Callable[..., Any], replay: Callable[..., Any]) -> Callable[..., Any]:
    """Give derivatives in both modes, of any order, to a function made of while loops.

    `function(problem, *settings)` returns floats and a `Report`, and `replay(report, problem,
    *settings)` recomputes the floats. A call that is not differentiated pays for none of this.
    """

    @eqx.filter_custom_jvp
    def wrapped(problem: Problem, *settings: Any) -> tuple[Any, Report]:
        return function(problem, *settings)

    @wrapped.def_jvp
    def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        problem, *settings = primals
        is_varied = jax.tree.map(lambda t: t is not None, tangents[0], is_leaf=lambda t: t is None)

        def as_function_of_varied(function: Any, problem: Problem, *settings: Any) -> Any:
            varied, fixed = _split(problem, is_varied)
            flat, unravel = ravel_pytree(varied)
            return lambda flat: function(eqx.combine(unravel(flat), fixed), *settings), flat

        direction = ravel_pytree(tangents[0])[0]
        if direction.size > MOST_SENSITIVITIES:
            _, report = function(*frozen((problem, *settings)))
            again, flat = as_function_of_varied(
                lambda *arguments: replay(report, *arguments), problem, *settings
            )
            values, change = jax.jvp(again, (flat,), (direction,))
            return (values, report), (change, Report(None, None, None))

        def with_jacobian(*arguments: Any) -> tuple[Any, Report]:
            def both(*arguments: Any) -> Any:
                values, report = function(*arguments)
                return values, (values, report)

            varying, flat = as_function_of_varied(both, *arguments)
            jacobian, (values, report) = jax.jacfwd(varying, has_aux=True)(flat)
            return (values, jacobian), report

        def replay_with_jacobian(report: Report, *arguments: Any) -> Any:
            varying, flat = as_function_of_varied(lambda *a: (replay(report, *a),) * 2, *arguments)
            return jax.jacfwd(varying, has_aux=True)(flat)[::-1]

        (values, jacobian), report = _both_modes(with_jacobian, replay_with_jacobian)(*primals)
        change = jax.tree.map(lambda part: (part * direction.astype(part.dtype)).sum(-1), jacobian)
        return (values, report), (change, Report(None, None, None))

    return wrapped


def _split(tree: Any, chosen: Any) -> tuple[Any, Any]:
    return eqx.partition(tree, chosen, is_leaf=lambda leaf: leaf is None)


def solve(
    problem: Problem, methods: tuple[Method, ...], tolerances: Tolerances
) -> tuple[Float[Array, "segments states"], Int[Array, ""]]:
    """The state after each segment, zero if every attempt failed, and a `Status`."""
    ys, report = _both_modes(_attempt_all, _replay)(problem, methods, frozen(tolerances))
    return ys, report.status
