"""Solve a problem by each method in turn until one succeeds, with derivatives in both modes."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int

from jaxuq.engines.closures import frozen
from jaxuq.engines.integrate import Method, integrate
from jaxuq.engines.loops import run_while, select
from jaxuq.engines.problem import Problem
from jaxuq.engines.status import Status
from jaxuq.engines.tolerances import Tolerances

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
        method = Method(method.solver, method.max_steps)
        again, status = integrate(problem, method, tolerances, wanted, reversible=True)
        ys = jnp.where(wanted, jnp.where(status == Status.OK, again, jnp.nan), ys)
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
        changes = jax.tree.structure(problem).flatten_up_to(tangents[0])
        varied = [change is not None for change in changes]
        problem = problem if problem.varied else problem.probed(varied)
        direction, no_change = ravel_pytree(changes)[0], Report(None, None, None)

        if direction.size > MOST_SENSITIVITIES:
            _, report = function(*frozen((problem, *settings)))
            flat, rebuild = _ravel(problem, varied)
            values, change = jax.jvp(
                lambda flat: replay(report, rebuild(flat), *settings), (flat,), (direction,)
            )
            return (values, report), (change, no_change)

        def with_jacobian(problem: Problem, *settings: Any) -> tuple[Any, Report]:
            return _with_jacobian(lambda problem: function(problem, *settings), problem, varied)

        def replay_with_jacobian(report: Report, problem: Problem, *settings: Any) -> Any:
            return _with_jacobian(lambda p: (replay(report, p, *settings), None), problem, varied)[
                0
            ]

        differentiable = _both_modes(with_jacobian, replay_with_jacobian)
        (values, jacobian), report = differentiable(problem, *settings)
        change = jax.tree.map(lambda part: (part * direction.astype(part.dtype)).sum(-1), jacobian)
        return (values, report), (change, no_change)

    return wrapped


def _ravel(problem: Problem, varied: list[bool]) -> tuple[Array, Callable[[Array], Problem]]:
    """The varied leaves as one vector, and the function that puts such a vector back."""
    leaves, structure = jax.tree.flatten(problem)
    chosen, fixed = eqx.partition(leaves, varied)
    flat, unravel = ravel_pytree(chosen)
    return flat, lambda flat: jax.tree.unflatten(structure, eqx.combine(unravel(flat), fixed))


def _with_jacobian(function: Callable[[Problem], Any], problem: Problem, varied: list[bool]) -> Any:
    """Turn `(values, extra)` into `((values, their Jacobian in the varied leaves), extra)`."""
    flat, rebuild = _ravel(problem, varied)

    def twice(flat: Array) -> tuple[Any, Any]:
        results = function(rebuild(flat))
        return results[0], results

    jacobian, (values, extra) = jax.jacfwd(twice, has_aux=True)(flat)
    return (values, jacobian), extra


def solve(
    problem: Problem, methods: tuple[Method, ...], tolerances: Tolerances
) -> tuple[Float[Array, "segments states"], Int[Array, ""]]:
    """The state after each segment, zero if every attempt failed, and a `Status`."""
    ys, report = _both_modes(_attempt_all, _replay)(problem, methods, frozen(tolerances))
    return ys, report.status
