"""The interface of every model, and a plain function as one."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxuq.models.readouts import Readouts

ModelLike = Callable[[Float[Array, " d"]], Any]
"""What users may give as a model: a `Model`, or any JAX function of one input vector."""


class Model(eqx.Module):
    """The map from one vector of inputs, x, to a flat vector of readouts."""

    @abc.abstractmethod
    def __call__(self, x: Any) -> Float[Array, " q"]: ...

    def readouts(self, x: jax.ShapeDtypeStruct | None = None) -> Readouts | None:
        """Which arm, time and name each output is, or None if the model does not say.

        Given the shape of `x`, it also counts and numbers the observables that have no name.
        """
        return None

    def relative_error(self, dtype: Any) -> float:
        """The error of the outputs beyond rounding, such as an ODE solver's tolerance."""
        return 0.0

    @property
    def runnable(self) -> bool:
        """False for the bare labels of an outside simulator's outputs."""
        return True


class Function(Model):
    """A JAX function of x. The arrays that it returns are flattened and joined."""

    function: ModelLike

    def __call__(self, x: Any) -> Float[Array, " q"]:
        leaves = [jnp.ravel(jnp.asarray(leaf)) for leaf in jax.tree.leaves(self.function(x))]
        if not sum(leaf.size for leaf in leaves) or any(map(jnp.iscomplexobj, leaves)):
            raise ValueError("`model` must return at least one number, and only real ones.")
        return jnp.concatenate(leaves)

    def relative_error(self, dtype: Any) -> float:
        """The largest among the models that the function holds, if it is a PyTree."""
        parts = jax.tree.leaves(self.function, is_leaf=lambda part: isinstance(part, Model))
        return max((p.relative_error(dtype) for p in parts if isinstance(p, Model)), default=0.0)


def as_model(model: Any, name: str = "model") -> Model:
    if not callable(model):
        raise TypeError(f"`{name}` must be a function of x, but is {model!r}.")
    return model if isinstance(model, Model) else Function(model)
