"""Check the arguments that the fitting functions share."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxuq._checks import as_count
from jaxuq._compiled import jit
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.moments.constraints import Constraint
from jaxuq.moments.losses import Loss, Quadratic
from jaxuq.moments.optimisers import Settings, newton
from jaxuq.moments.problem import Terms
from jaxuq.moments.regularisers import as_regulariser
from jaxuq.moments.target import as_target

_QUADRATIC = Quadratic()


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
    return Terms(
        target, _QUADRATIC if loss is None else loss, constraint, as_regulariser(regulariser)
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


def as_settings(solver: Any, max_steps: Any) -> Settings:
    solver = newton() if solver is None else solver
    if not isinstance(solver, optax.GradientTransformation):
        raise TypeError(f"`solver` must be an Optax optimiser, such as `newton()`: got {solver!r}.")
    if max_steps is None:
        max_steps = 1_000 if solver is newton() else 20_000
    return Settings(solver, min(as_count(max_steps, "max_steps"), 2**24))
