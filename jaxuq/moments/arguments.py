"""Check the arguments that the fitting functions share."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxuq._checks import as_count, require_fits
from jaxuq._compiled import jit
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.moments.constraints import Constraint
from jaxuq.moments.losses import Loss, Quadratic
from jaxuq.moments.optimisers import Settings, nesterov, newton
from jaxuq.moments.problem import Terms
from jaxuq.moments.regularisers import as_regulariser
from jaxuq.moments.target import as_target

_QUADRATIC = Quadratic()
# From this many columns on, `nesterov()` is tried first.
MANY_COLUMNS = 256
# The limit on columns for whatever holds square matrices of them.
MOST_DENSE = 4_000


def as_terms(
    ensemble: Any, y: Any, sigma: Any, A: Any, loss: Any, constraint: Any, regulariser: str
) -> Terms:
    if not isinstance(ensemble, Ensemble):
        raise TypeError(
            "`ensemble` must come from `push_forward` or `Ensemble(x, u)`, but is a "
            f"{type(ensemble).__name__}."
        )
    target = as_target(ensemble, y, sigma, A)
    if loss is not None:
        _check_part(loss, Loss, "loss", "__call__", target.y.size)
    if constraint is not None:
        _check_part(constraint, Constraint, "constraint", "project", ensemble.u.shape[1])
    loss = _QUADRATIC if loss is None else loss
    terms = Terms(target, loss, constraint, as_regulariser(regulariser))
    require_fits((len(ensemble.u), terms.count_columns(ensemble.u)), "y")
    return terms


def require_dense(columns: int, what: str, instead: str) -> None:
    if columns > MOST_DENSE:
        raise ValueError(
            f"There are {columns:,} averages in `y` and any constraint, and the limit of {what} "
            f"is {MOST_DENSE:,}. {instead}"
        )


def _check_part(part: Any, kind: type, name: str, method: str, size: int) -> None:
    if not isinstance(part, kind):
        raise TypeError(f"`{name}` must be an instance of a {kind.__name__}, but is {part!r}.")
    message = f"`{name}` must map a vector of {size} values to one of the same length"
    try:
        shape = _shape_of(part, method, size).shape[1:]
    except (TypeError, ValueError) as error:
        raise ValueError(f"{message}: {error}") from error
    if shape != (size,):
        raise ValueError(f"{message}, but gives shape {shape}.")


@partial(jit, static_argnames=("method", "size"))
def _shape_of(part: Any, method: str, size: int) -> jax.Array:
    """An empty batch of what the method returns. It is traced once, and computes nothing."""
    return jnp.empty((0, *getattr(part, method)(jnp.zeros(size)).shape))


def as_settings(solver: Any, max_steps: Any, columns: int = 0) -> Settings:
    if solver is None and MANY_COLUMNS <= columns <= MOST_DENSE:
        return Settings(nesterov(), as_settings(None, max_steps).max_steps, then_newton=True)
    if solver is None:
        solver = newton() if columns < MANY_COLUMNS else nesterov()
    if not isinstance(solver, optax.GradientTransformation):
        raise TypeError(f"`solver` must be an Optax optimiser, such as `newton()`: got {solver!r}.")
    if max_steps is None:
        max_steps = 1_000 if solver is newton() else 20_000
    settings = Settings(solver, min(as_count(max_steps, "max_steps"), 2**24))
    if settings.rank(columns) is None:
        require_dense(columns, "this `solver`", "The default, `nesterov()`, has none.")
    return settings
