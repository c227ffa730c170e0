"""Models that say which output is which, so that a table can be matched to them."""

from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxuq._checks import as_strings, as_vector, is_traced
from jaxuq.models.base import Model, ModelLike, as_model
from jaxuq.models.readouts import Readouts, arm_name


class Labelled(Model):
    """A function of x whose output runs over the `observables` within each of the times `ts`.

    `function` may be None, to describe the columns of an outside simulator's outputs.
    """

    function: ModelLike | None
    ts: Float[Array, " times"] | None
    observables: tuple[str, ...] | None = eqx.field(static=True)

    def __init__(
        self,
        function: ModelLike | None,
        ts: Any = None,
        observables: str | Sequence[str] | None = None,
    ) -> None:
        if function is not None and not callable(function):
            raise TypeError(f"`function` must be a function of x, but is {function!r}.")
        if ts is None and observables is None:
            raise ValueError("Give `ts`, `observables` or both.")
        self.function = function
        self.ts = None if ts is None else as_vector(ts, "ts")
        if (
            self.ts is not None
            and not is_traced(self.ts)
            and len(np.unique(self.ts)) < len(self.ts)
        ):
            raise ValueError("`ts` must not repeat a time.")
        names = None if observables is None else as_strings(observables, "observables")
        self.observables = None if names is None else tuple(map(str, names))
        if names is not None and not 0 < len(set(names)) == len(names):
            raise ValueError(f"`observables` must be distinct names, but is {observables!r}.")

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, " q"]:
        if self.function is None:
            raise ValueError("These labels have no `function` to run.")
        u = jnp.asarray(self.function(x))
        shape = tuple(1 if axis is None else len(axis) for axis in (self.ts, self.observables))
        if u.size != shape[0] * shape[1] or (np.squeeze(u).ndim > 1 and u.shape != shape):
            raise ValueError(
                f"`function` returns shape {u.shape}, but `ts` and `observables` describe {shape}."
            )
        return u.ravel()

    def readouts(self, x: jax.ShapeDtypeStruct | None = None) -> Readouts:
        return Readouts.grid(self.ts, self.observables)

    def relative_error(self, dtype: Any) -> float:
        return 0.0 if self.function is None else as_model(self.function).relative_error(dtype)

    @property
    def runnable(self) -> bool:
        return self.function is not None


class Arms(Model):
    """One model for each arm of a study, all of the same x. Their outputs are joined in order.

    Each is keyed by its value in the table's arm column, or by a tuple for several columns.
    """

    models: tuple[ModelLike, ...]
    keys: tuple[str, ...] = eqx.field(static=True)

    def __init__(
        self, models: Mapping[Any, ModelLike] | None = None, /, **named: ModelLike
    ) -> None:
        if not isinstance(models, Mapping | None):
            raise TypeError(f"`models` must be a dictionary of arms, but is {models!r}.")
        pairs = [*(models or {}).items(), *named.items()]
        self.keys = tuple(arm_name(key) for key, _ in pairs)
        self.models = tuple(model for _, model in pairs)
        if not 0 < len(set(self.keys)) == len(pairs):
            raise ValueError(f"`models` must have distinct arms, but has {list(self.keys)}.")
        for key, model in pairs:
            if not callable(model):
                raise TypeError(f"Arm {key!r} must be a function of x, but is {model!r}.")

    @property
    def arms(self) -> dict[str, ModelLike]:
        """The model of each arm."""
        return dict(zip(self.keys, self.models, strict=True))

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, " q"]:
        return jnp.concatenate([jnp.ravel(jnp.asarray(model(x))) for model in self.models])

    def readouts(self, x: jax.ShapeDtypeStruct | None = None) -> Readouts:
        tables = {arm: as_model(model).readouts(x) for arm, model in self.arms.items()}
        return Readouts.joined({arm: t or Readouts.grid(None, None) for arm, t in tables.items()})

    def relative_error(self, dtype: Any) -> float:
        return max(as_model(model).relative_error(dtype) for model in self.models)

    @property
    def runnable(self) -> bool:
        return all(as_model(model).runnable for model in self.models)


class Selected(Model):
    """Some of another model's outputs, with their labels."""

    model: Model
    columns: tuple[int, ...] = eqx.field(static=True)

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, " q"]:
        return self.model(x)[np.array(self.columns)]

    def readouts(self, x: jax.ShapeDtypeStruct | None = None) -> Readouts | None:
        table = self.model.readouts(x)
        if table is None or max(self.columns) >= len(table.names):
            return None
        arms, names = (tuple(part[i] for i in self.columns) for part in (table.arms, table.names))
        return Readouts(arms, table.times[np.array(self.columns)], names)

    def relative_error(self, dtype: Any) -> float:
        return self.model.relative_error(dtype)

    @property
    def runnable(self) -> bool:
        return self.model.runnable
