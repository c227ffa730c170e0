"""One trial step of each family of solvers.

    start(scheme, dynamics, t0, t1, y)                       what the solver remembers between steps
    advance(scheme, dynamics, t0, t1, y, memory, allowance)  the new state, `StepError` and memory

`allowance(size)` is the error allowed in a state of that size.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, get_origin

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array

from jaxuq.engines.controller import StepError
from jaxuq.engines.rodas5p import Rodas5P, combine, rosenbrock_step
from jaxuq.engines.scheme import Scheme
from jaxuq.engines.system import Dynamics, State

# A multistep method starts afresh when its step falls to this share of its longest.
_SHARE_TO_RESTART = 0.25


class SolverFamily(NamedTuple):
    start: Callable[..., Any]
    advance: Callable[..., tuple[State, StepError, Any]]


def family_of(scheme: Scheme) -> SolverFamily:
    if scheme.is_explicit:
        return SolverFamily(lambda scheme, dynamics, t0, t1, y: dynamics.field(t0, y), _explicit)
    if type(scheme.solver) is Rodas5P:
        return SolverFamily(lambda *_: None, _rosenbrock)
    return SolverFamily(_start_any, _any)


def _explicit(
    scheme: Scheme, dynamics: Dynamics, t0: Array, t1: Array, y: State, slope: State, _: Any
) -> tuple[State, StepError, State]:
    """A Runge–Kutta step from the solver's tableau. It remembers the slope at the new state.

    Diffrax's own step loops over the stages. Written out, XLA can fuse them, which makes an
    ensemble of small systems over five times as fast.
    """
    tableau, h = scheme.solver.tableau, t1 - t0
    slopes, points = [slope], [y]
    for weights, node in zip(tableau.a_lower, tableau.c, strict=True):
        points.append(y + h * combine(weights, slopes))
        slopes.append(dynamics.field(t0 + float(node) * h, points[-1]))
    error = h * combine(tableau.b_error, slopes)
    if not tableau.fsal:
        points.append(y + h * combine(tableau.b_sol, slopes))
        slopes.append(dynamics.field(t1, points[-1]))
    secant = slopes[-1] - slopes[-2], points[-1] - points[-2]
    return points[-1], StepError(error, secant), slopes[-1]


def _rosenbrock(
    scheme: Scheme, dynamics: Dynamics, t0: Array, t1: Array, y: State, *_: Any
) -> tuple[State, StepError, None]:
    jacobian = dynamics.jacobian(t0, y)
    trial, error = rosenbrock_step(dynamics.field, jacobian, t0, t1 - t0, y)[:2]
    rates = jnp.abs(jnp.diagonal(jacobian))
    return trial, StepError(error, rate=rates.max(where=jnp.isfinite(rates), initial=0)), None


def _start_any(scheme: Scheme, dynamics: Dynamics, t0: Array, t1: Array, y: State) -> Any:
    """The solver's own state, and its longest step since it started."""
    terms, state = _terms(scheme.solver, dynamics, y)
    memory = _completed(scheme.solver, jnp.ones_like(y)).init(terms, t0, t1, state, None)
    return jax.tree.map(jnp.asarray, memory), jnp.zeros_like(t0)


def _any(
    scheme: Scheme,
    dynamics: Dynamics,
    t0: Array,
    t1: Array,
    y: State,
    memory: Any,
    allowance: Callable[[State], State],
) -> tuple[State, StepError, Any]:
    """A step by the solver's own `step`."""
    h = stop_gradient(t1 - t0)
    reach = jnp.abs(y) + h * jnp.abs(dynamics.field(t0, y))
    solver = _completed(scheme.solver, stop_gradient(allowance(reach)))
    if not scheme.is_adaptive:
        # The error that a multistep method's history holds does not shrink with the next step.
        stale, fresh = h < _SHARE_TO_RESTART * memory[1], _start_any(scheme, dynamics, t0, t1, y)
        memory = jax.tree.map(lambda new, old: jnp.where(stale, new, old), fresh, memory)
        solver = diffrax.HalfSolver(solver)
    terms, state = _terms(solver, dynamics, y)
    trial, error, _, remembered, result = solver.step(terms, t0, t1, state, None, memory[0], False)
    trial, error = (jnp.concatenate(jax.tree.leaves(parts))[: len(y)] for parts in (trial, error))
    error = jnp.where(result == diffrax.RESULTS.successful, error, jnp.inf)
    return (
        trial,
        StepError(error),
        (jax.tree.map(jnp.asarray, remembered), jnp.maximum(memory[1], h)),
    )


def _terms(solver: Any, dynamics: Dynamics, y: State) -> tuple[Any, Any]:
    """The field and the state, split as the solver expects."""
    whole = diffrax.ODETerm(lambda t, y, _: dynamics.field(t, y))
    if get_origin(solver.term_structure) is diffrax.MultiTerm:
        # An implicit-explicit method. Any part of the field may be stiff, so all is implicit.
        return diffrax.MultiTerm(diffrax.ODETerm(lambda t, y, _: jnp.zeros_like(y)), whole), y
    if not isinstance(solver.term_structure, tuple):
        return whole, y
    # A partitioned method moves each half of the state given the other. Where a half's rate also
    # depends on that half itself, it is held at its value at the start of the step.
    # Diffrax wants equal halves, so an odd state gains an entry that stays zero.
    a0, b0 = jnp.split(jnp.pad(y, (0, len(y) % 2)), 2)

    def rates(t: Any, a: State, b: State) -> list[State]:
        slope = dynamics.field(t, jnp.append(a, b)[: len(y)])
        return jnp.split(jnp.pad(slope, (0, len(y) % 2)), 2)

    first = diffrax.ODETerm(lambda t, b, _: rates(t, a0, b)[0])
    second = diffrax.ODETerm(lambda t, a, _: rates(t, a, b0)[1])
    return (first, second), (a0, b0)


def _completed(solver: Any, allowed: State) -> Any:
    """Fill in what `diffeqsolve` fills in for an unwrapped solver: its loop and root tolerances."""
    if hasattr(solver, "solver"):
        return eqx.tree_at(lambda s: s.solver, solver, _completed(solver.solver, allowed))
    if hasattr(solver, "scan_kind"):
        solver = eqx.tree_at(lambda s: s.scan_kind, solver, "bounded", is_leaf=lambda s: s is None)
    if hasattr(solver, "root_finder"):
        settings = {"rtol": 1e-10, "atol": allowed, "norm": lambda v: jnp.abs(v).max()}
        for name, value in settings.items():
            given = getattr(solver.root_finder, name, 0.0)
            if not (eqx.is_array_like(given) or callable(given)):
                solver = eqx.tree_at(lambda s, n=name: getattr(s.root_finder, n), solver, value)
    return solver
