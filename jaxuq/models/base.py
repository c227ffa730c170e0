"""The interface of every model, and a plain function as one."""

import abc
import copy
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxuq._compiled import in_full_precision
from jaxuq.engines.snapshot import Recorder, Traced, snapshot
from jaxuq.engines.task import FunctionTask, Runs, Task
from jaxuq.models.readouts import Readouts

M = TypeVar("M", bound=eqx.Module)

ModelLike = Callable[[Float[Array, " d"]], Any]
"""What users may give as a model: a `Model`, or any JAX function of one input vector."""
Driver = Callable[[Task], Runs]
"""Runs a task on all the rows of an ensemble. `u` may have more axes after that of the outputs."""
Grid = Callable[[float, Any, Any], Any]
"""Gives times to read a model at, from its start, its own times and those of its events."""


class Model(eqx.Module):
    """The map from one vector of inputs, x, to a flat vector of readouts."""

    def __hash__(self) -> int:
        # `jax.jit(model)` hashes its function, and Equinox's own hash refuses arrays.
        return id(self)

    @abc.abstractmethod
    def __call__(self, x: Any) -> Float[Array, " q"]: ...

    @abc.abstractmethod
    def run(self, x: jax.ShapeDtypeStruct, driver: Driver) -> tuple[Runs, ModelLike]:
        """Give `driver` this model's tasks, for inputs like `x`, and put their runs together.

        It also returns the model as the user gave it, with any solver that was chosen filled in.
        """

    def readouts(self, x: jax.ShapeDtypeStruct | None = None) -> Readouts | None:
        """Which arm, time and name each output is, or None if the model does not say.

        Given the shape of `x`, it also counts and numbers the observables that have no name.
        """
        return None

    def named(self, times: int, observables: tuple[str, ...]) -> "Model":
        """This model with its outputs in order of time, for a `Labelled` that gives these names."""
        return self

    def at_more_times(self, grid: Grid) -> "Model":
        """This model, read at the times from `grid` too, if it can be. Eager only."""
        return self

    def relative_error(self, dtype: Any) -> float:
        """The error of the outputs beyond rounding, such as an ODE solver's tolerance."""
        return max((part.relative_error(dtype) for part in self._parts()), default=0.0)

    @property
    def runnable(self) -> bool:
        """False for the bare labels of an outside simulator's outputs."""
        return all(part.runnable for part in self._parts())

    @property
    def approximate(self) -> bool:
        """Whether it is or holds an emulator, whose error a fit must count."""
        return any(part.approximate for part in self._parts())

    def error_near(self, x: jax.ShapeDtypeStruct, u: Float[Array, " q"]) -> Float[Array, " q"]:
        """An emulator's error in each output, where the outputs are near `u`. NaN is any value."""
        return self._parts()[0].error_near(x, u) if self.approximate else jnp.zeros_like(u)

    @property
    def limits(self) -> str:
        """A sentence on where it has no outputs by design, for the message about failed runs."""
        return next(filter(None, (part.limits for part in self._parts())), "")

    def _parts(self) -> list["Model"]:
        """The models that this one holds."""
        leaves = jax.tree.leaves(vars(self), is_leaf=lambda leaf: isinstance(leaf, Model))
        return [leaf for leaf in leaves if isinstance(leaf, Model)]


class Function(Model):
    """A JAX function of x. The arrays that it returns are flattened and joined."""

    function: ModelLike

    def __call__(self, x: Any) -> Float[Array, " q"]:
        return _flat(in_full_precision(self.function)(x))

    def run(self, x: jax.ShapeDtypeStruct, driver: Driver) -> tuple[Runs, ModelLike]:
        return driver(_task(self.function, x)), self.function


def _flat(outputs: Any) -> Float[Array, " q"]:
    leaves = [jnp.ravel(jnp.asarray(leaf)) for leaf in jax.tree.leaves(outputs)]
    if not sum(leaf.size for leaf in leaves) or any(map(jnp.iscomplexobj, leaves)):
        raise ValueError("`model` must return at least one number, and only real ones.")
    return jnp.concatenate(leaves)


def _task(function: ModelLike, x: jax.ShapeDtypeStruct) -> Task:
    try:
        traced, arrays = snapshot(_describe, function, x)
    except Exception as error:
        if needs_value := _request_for_value(error):
            raise NotJaxError(needs_value) from error
        error.add_note("If `model` is not written in JAX, give `push_forward` an `executor`.")
        raise
    return FunctionTask(x, arrays, partial(_task, function), traced)


class NotJaxError(TypeError):
    """A function needed the value of x, as NumPy and Python's `if` do, so JAX cannot trace it."""

    reason = "JAX cannot trace `model`, which uses NumPy or Python on the values of x."

    def __str__(self) -> str:
        return (
            f"{self.reason} Write it with `jax.numpy`. Or run it at a few hundred nodes with "
            "`runs = push_forward(model, prior, n, key=key, executor=...)`, and use "
            f"`emulate(runs)` in its place. JAX says: {super().__str__().splitlines()[0]}"
        )


def _request_for_value(error: BaseException | None) -> BaseException | None:
    """NumPy may raise an error of its own from JAX's."""
    errors = jax.errors
    conversions = errors.TracerArrayConversionError, errors.TracerIntegerConversionError
    while error and not isinstance(error, (errors.ConcretizationTypeError, *conversions)):
        error = error.__cause__ or error.__context__
    return error


def _describe(function: ModelLike, recorder: Recorder, x: jax.ShapeDtypeStruct) -> Traced:
    return recorder.trace("`model`", lambda function, x: _flat(function(x)).astype(x.dtype), x=x)


def as_model(model: Any, name: str = "model") -> Model:
    if not callable(model):
        raise TypeError(f"`{name}` must be a function of x, but is {model!r}.")
    return model if isinstance(model, Model) else Function(model)


def replaced(module: M, **fields: Any) -> M:
    """A copy with other values in some fields. It is many times quicker than `eqx.tree_at`."""
    other = copy.copy(module)
    for name, value in fields.items():
        object.__setattr__(other, name, value)
    return other
