"""Models that say which output is which, so that a table can be matched to them."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxuq._checks import as_strings, is_traced
from jaxuq._compiled import jit
from jaxuq.engines.status import SolveStatus
from jaxuq.engines.task import Runs
from jaxuq.models.base import Driver, Function, Grid, Model, ModelLike, as_model, replaced
from jaxuq.models.readouts import (
    Readouts,
    arm_name,
    as_observables,
    as_table,
    as_times,
    require_size,
)


class Labelled(Model):
    """A function of x whose output runs over the `observables` within each of the times `ts`.

    A tuple, a list or a dictionary that it returns holds the observables, each at every time.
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
        if function is not None:
            as_model(function, "function")
        if ts is None and observables is None:
            raise ValueError("Give `ts`, `observables` or both.")
        self.function = function
        self.ts = None if ts is None else as_times(ts, "ts")
        if (
            self.ts is not None
            and not is_traced(self.ts)
            and len(np.unique(self.ts)) < len(self.ts)
        ):
            raise ValueError("`ts` must not repeat a time.")
        names = None if observables is None else as_strings(observables, "observables")
        self.observables = as_observables(names and tuple(map(str, names)))

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, " q"]:
        if self.function is None:
            raise ValueError("These labels have no `function` to run.")
        times, _ = self._shape
        return as_table(self._inner(x), times, self.observables, "`function`").ravel()

    def run(self, x: jax.ShapeDtypeStruct, driver: Driver) -> tuple[Runs, ModelLike]:
        if not isinstance(inner := self._inner, Model):
            return Function(self).run(x, driver)
        runs, function = inner.run(x, driver)
        require_size(runs.u.shape[1], self._shape, "`function`")
        return runs, self if function is inner else replaced(self, function=function)

    @property
    def _shape(self) -> tuple[int, int]:
        return 1 if self.ts is None else len(self.ts), len(self.observables or [None])

    @property
    def _inner(self) -> Any:
        if isinstance(self.function, Model) and self.observables is not None:
            return self.function.named(self._shape[0], self.observables)
        return self.function

    def readouts(self, x: jax.ShapeDtypeStruct | None = None) -> Readouts:
        return Readouts.grid(self.ts, self.observables)

    def at_more_times(self, grid: Grid) -> Model:
        """These times may be the inner model's in another unit, or from another origin."""
        if not isinstance(inner := self._inner, Model) or self.ts is None:
            return self
        finer = inner.at_more_times(grid)
        own, more = (getattr(model, "ts", None) for model in (inner, finer))
        if own is None or more is None or not len(more) > len(own) == len(self.ts) > 1:
            return self
        ours, theirs = np.sort(self.ts), np.sort(own)
        ts = ours[0] + (more - theirs[0]) * np.ptp(ours) / np.ptp(theirs)
        if not np.allclose(ts[place := np.searchsorted(more, own)], self.ts):
            return self
        ts[place] = self.ts
        return replaced(self, function=finer, ts=ts)

    @property
    def runnable(self) -> bool:
        return self.function is not None and super().runnable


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
        return jnp.concatenate([as_model(model)(x) for model in self.models])

    def run(self, x: jax.ShapeDtypeStruct, driver: Driver) -> tuple[Runs, ModelLike]:
        """The arms run apart, so that each gets its own solver and engine."""
        runs, models = zip(*(as_model(arm).run(x, driver) for arm in self.models), strict=True)
        u, statuses, backends, _ = zip(*runs, strict=True)
        backend = backends[0] if len(set(backends)) == 1 else None
        return Runs(*_join(u, statuses), backend), replaced(self, models=models)

    def at_more_times(self, grid: Grid) -> "Arms":
        return replaced(self, models=tuple(as_model(m).at_more_times(grid) for m in self.models))

    def readouts(self, x: jax.ShapeDtypeStruct | None = None) -> Readouts:
        tables = {arm: as_model(model).readouts(x) for arm, model in self.arms.items()}
        return Readouts.joined({arm: t or Readouts.grid(None, None) for arm, t in tables.items()})

    def error_near(self, x: jax.ShapeDtypeStruct, u: Float[Array, " q"]) -> Float[Array, " q"]:
        models = list(map(as_model, self.models))
        ends = np.cumsum([_outputs(model, x) for model in models[:-1]], dtype=int)
        pairs = zip(models, jnp.split(u, ends), strict=True)
        return jnp.concatenate([model.error_near(x, part) for model, part in pairs])


class Selected(Model):
    """Some of another model's outputs, with their labels. `among` counts all of them, if known."""

    model: Model
    columns: tuple[int, ...] = eqx.field(static=True)
    among: int | None = eqx.field(static=True, default=None)

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, " q"]:
        return self.model(x)[np.array(self.columns)]

    def run(self, x: jax.ShapeDtypeStruct, driver: Driver) -> tuple[Runs, ModelLike]:
        runs, model = self.model.run(x, driver)
        if max(self.columns) >= (outputs := runs.u.shape[1]):
            raise ValueError(f"Output {max(self.columns)} is selected, but there are {outputs}.")
        u = pick_columns(runs.u, self.columns, 1)
        return runs._replace(u=u), replaced(self, model=as_model(model))

    def readouts(self, x: jax.ShapeDtypeStruct | None = None) -> Readouts | None:
        table = self.model.readouts(x)
        # A model that does not name its observables may list too few, and then positions are off.
        if table is None or len(table.names) < (self.among or max(self.columns) + 1):
            return None
        arms, names = (tuple(part[i] for i in self.columns) for part in (table.arms, table.names))
        return Readouts(arms, table.times[np.array(self.columns)], names)

    def error_near(self, x: jax.ShapeDtypeStruct, u: Float[Array, " q"]) -> Float[Array, " q"]:
        columns = np.array(self.columns)
        near = jnp.full(self.among or _outputs(self.model, x), jnp.nan, u.dtype).at[columns].set(u)
        return self.model.error_near(x, near)[columns]


def _outputs(model: Model, x: jax.ShapeDtypeStruct) -> int:
    return jax.eval_shape(lambda x: model(x), x).size


@jit
def _join(outputs: Sequence[Array], statuses: Sequence[Array]) -> tuple[Array, Array]:
    """A row that fails in one arm fails in all."""
    u, status = jnp.concatenate(outputs, 1), jnp.stack(statuses).max(0)
    ok = jnp.expand_dims(status == SolveStatus.OK, range(1, u.ndim))
    return jnp.where(ok, u, jnp.nan), status


@partial(jit, static_argnums=(1, 2))
def pick_columns(u: Array, columns: tuple[int, ...], axis: int) -> Array:
    return jnp.take(u, np.array(columns), axis, mode="clip")
