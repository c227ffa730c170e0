"""Models that say which output is which, so that a table can be matched to them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxuq._checks import as_strings, as_vector, is_traced
from jaxuq.summary.matching import arm_name, labelled_size

Model = Callable[[Float[Array, " d"]], Any]


class Labelled(eqx.Module):
    """A function of x whose output runs over the `observables` within each of the times `ts`.

    `function` may be None, to describe the columns of an outside simulator's outputs.
    """

    function: Model | None
    ts: Float[Array, " times"] | None
    observables: tuple[str, ...] | None = eqx.field(static=True)

    def __init__(
        self, function: Model | None, ts: Any = None, observables: str | Sequence[str] | None = None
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
        if u.size != labelled_size(self) or (np.squeeze(u).ndim > 1 and u.shape != shape):
            raise ValueError(
                f"`function` returns shape {u.shape}, but `ts` and `observables` describe {shape}."
            )
        return u.ravel()


class Arms(eqx.Module):
    """One model for each arm of a study, all of the same x. Their outputs are joined in order.

    Each is keyed by its value in the table's arm column, or by a tuple for several columns.
    """

    models: tuple[Model, ...]
    keys: tuple[str, ...] = eqx.field(static=True)

    def __init__(self, models: Mapping[Any, Model] | None = None, /, **named: Model) -> None:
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
    def arms(self) -> dict[str, Model]:
        """The model of each arm."""
        return dict(zip(self.keys, self.models, strict=True))

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, " q"]:
        return jnp.concatenate([jnp.ravel(jnp.asarray(model(x))) for model in self.models])
