"""Check the arguments that the fitting functions share."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxuq._checks import as_count
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.moments.constraints import Constraint
from jaxuq.moments.kernel import Nodes
from jaxuq.moments.losses import Loss, Quadratic
from jaxuq.moments.optimisers import as_optimiser, newton
from jaxuq.moments.problem import Terms
from jaxuq.moments.regularisers import as_regulariser
from jaxuq.moments.solve import Settings
from jaxuq.moments.target import as_target


def as_nodes(ensemble: Ensemble) -> Nodes:
    return Nodes(ensemble.x, ensemble.filled, ensemble.weights, ensemble.ok, ensemble.model_error)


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
        target, Quadratic() if loss is None else loss, constraint, as_regulariser(regulariser)
    )


def _check_part(part: Any, kind: type, name: str, method: str, size: int) -> None:
    if not isinstance(part, kind):
        raise TypeError(f"`{name}` must be an instance of a {kind.__name__}, but is {part!r}.")
    message = f"`{name}` must map a vector of {size} values to one of the same length"
    try:
        vector = jax.ShapeDtypeStruct((size,), jnp.result_type(float))
        shape = _apply.eval_shape(part, method, vector).shape
    except (TypeError, ValueError) as error:
        raise ValueError(f"{message}: {error}") from error
    if shape != (size,):
        raise ValueError(f"{message}, but gives shape {shape}.")


@jax.jit(static_argnums=1)
def _apply(part: Any, method: str, vector: Any) -> Any:
    return getattr(part, method)(vector)


def as_settings(solver: Any, max_steps: Any) -> Settings:
    optimiser = as_optimiser(solver)
    if max_steps is None:
        max_steps = 1_000 if optimiser is newton() else 20_000
    return Settings(optimiser, min(as_count(max_steps, "max_steps"), 2**24))
