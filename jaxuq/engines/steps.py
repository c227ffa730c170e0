"""One trial step of any Diffrax solver, in the form that the adaptive loop needs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxuq.engines.rodas5p import Rodas5P, combine, rosenbrock_step

State = Float[Array, " states"]
Field = Callable[[Array, State], State]


class Trial(NamedTuple):
    """The state after a step, and its estimated error.

    Explicit methods add `slope`, the field at the new state, which starts the next step, and
    `secant`, the differences in the field and in the state between their last two stages.
    """

    y: State
    error: State
    slope: State | None = None
    secant: tuple[State, State] | None = None


def is_explicit(solver: Any) -> bool:
    """Whether `solver` is an explicit Runge–Kutta method, whose tableau says all about it."""
    return isinstance(solver, diffrax.AbstractERK) and type(solver).step is diffrax.AbstractERK.step


def error_order(solver: Any) -> float:
    """The power of the step's length that the error estimate follows."""
    order = solver.order(diffrax.ODETerm(lambda t, y, args: y)) or 1
    return order if isinstance(solver, diffrax.AbstractAdaptiveSolver) else order + 1


def explicit_step(tableau: Any, field: Field, t: Array, h: Array, y: State, slope: Any) -> Trial:
    """A Runge–Kutta step, unrolled so that XLA can fuse its stages."""

    slopes, points = [slope], [y]
    for weights, node in zip(tableau.a_lower, tableau.c, strict=True):
        points.append(y + h * combine(weights, slopes))
        slopes.append(field(t + float(node) * h, points[-1]))
    error = h * combine(tableau.b_error, slopes)
    if not tableau.fsal:
        points.append(y + h * combine(tableau.b_sol, slopes))
        slopes.append(field(t + h, points[-1]))
    return Trial(points[-1], error, slopes[-1], (slopes[-1] - slopes[-2], points[-1] - points[-2]))


def implicit_step(
    solver: Any, field: Field, jacobian: Field, t: Array, h: Array, y: Array, scale: Array
) -> Trial:
    """A step of Rodas5P, or of any solver through its own `step`.

    `scale` is the error allowed in each state.
    """
    if isinstance(solver, Rodas5P):
        return Trial(*rosenbrock_step(field, jacobian(t, y), t, h, y)[:2])
    solver = _standalone(solver, scale)
    term = diffrax.ODETerm(lambda elapsed, y, args: field(t + elapsed, y))

    def step(start: Array, stop: Array, y: Array) -> tuple[Array, Any]:
        memory = solver.init(term, start, stop, y, None)
        y, error, _, _, result = solver.step(term, start, stop, y, None, memory, False)
        return jnp.where(result == diffrax.RESULTS.successful, y, jnp.nan), error

    whole, error = step(0 * h, h, y)
    if isinstance(solver, diffrax.AbstractAdaptiveSolver):
        return Trial(whole, error)
    halves, _ = step(h / 2, h, step(0 * h, h / 2, y)[0])
    return Trial(halves, halves - whole)


def _standalone(solver: Any, scale: Array) -> Any:
    """Fill in the settings that `diffeqsolve` would: root-finding tolerances and the loop kind."""
    if hasattr(solver, "solver"):
        return eqx.tree_at(lambda s: s.solver, solver, _standalone(solver.solver, scale))
    if hasattr(solver, "scan_kind"):
        solver = eqx.tree_at(lambda s: s.scan_kind, solver, "bounded", is_leaf=lambda s: s is None)
    if hasattr(solver, "root_finder"):
        settings = {"rtol": 1e-10, "atol": scale, "norm": lambda v: jnp.abs(v).max()}
        for name, value in settings.items():
            given = getattr(solver.root_finder, name, 0.0)
            if not (eqx.is_array_like(given) or callable(given)):
                solver = eqx.tree_at(lambda s, n=name: getattr(s.root_finder, n), solver, value)
    return solver
