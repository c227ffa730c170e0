"""What a file holds in place of a user's code. Running one says what to pass to `load`."""

from typing import Any, NoReturn

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxuq.models.base import Function
from jaxuq.models.labelled import Selected
from jaxuq.moments.constraints import Constraint
from jaxuq.moments.losses import Loss
from jaxuq.priors.base import Prior


class Unsaved(eqx.Module):
    """`kind` names the class that was left out, and `argument` is how `load` takes it back."""

    kind: str = eqx.field(static=True)
    argument: str = eqx.field(static=True)

    @classmethod
    def of(cls, value: Any, argument: str) -> "Unsaved":
        return cls(type(value).__name__, argument)


def _refuse(self: Any, *_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        f"This needs the {self.kind} that the result was made with. That holds code, which files "
        f"do not store: pass `{self.argument}=` to `load`."
    )


class UnsavedPrior(Unsaved, Prior):
    """It keeps what tables and plots need of a prior."""

    names: tuple[str, ...] = eqx.field(static=True)
    lower: Float[Array, " d"]
    upper: Float[Array, " d"]
    log: tuple[bool, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, value: Prior, argument: str) -> "UnsavedPrior":
        lower, upper = map(jnp.asarray, value.bounds)
        kind, names, log = type(value).__name__, tuple(value.names), tuple(value.log_scaled)
        return cls(kind=kind, argument=argument, names=names, lower=lower, upper=upper, log=log)

    @property
    def bounds(self) -> tuple[Float[Array, " d"], Float[Array, " d"]]:
        return self.lower, self.upper

    @property
    def log_scaled(self) -> tuple[bool, ...]:
        return self.log

    @property
    def fixed(self) -> tuple[bool, ...]:
        return tuple((self.lower == self.upper).tolist())

    @property
    def drawable(self) -> bool:
        return False

    to_unit = from_unit = unit_log_prob = _log_prob = _refuse


class UnsavedLoss(Unsaved, Loss):
    __call__ = prox = _refuse


class UnsavedConstraint(Unsaved, Constraint):
    project = _refuse


class UnsavedModel(Unsaved):
    """The model of an earlier result that serves as a prior."""

    @classmethod
    def of(cls, value: Any, argument: str) -> "UnsavedModel":
        return cls("earlier result's model", argument)

    __call__ = _refuse


NOT_GIVEN = UnsavedModel("model", "model")
"""Where an earlier result shares the model, and `load` was given none."""


def unwrapped(model: Any) -> Any:
    """The model as the user gave it, before `Ensemble.select` chose among its outputs."""
    while isinstance(model, Selected):
        model = model.model
    return model.function if isinstance(model, Function) else model
