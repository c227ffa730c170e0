"""Weighted inputs with their outputs."""

from numbers import Real
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxuq import _weighted
from jaxuq._arrays import finite_rows, in_numpy_if_eager, library, where_ok
from jaxuq._checks import as_rows, as_vector, is_traced, readable, require
from jaxuq._jax import Packed, divide
from jaxuq.models.base import ModelLike, as_model, replaced
from jaxuq.models.labelled import Selected, pick_columns
from jaxuq.priors.base import Prior, default_names


class Ensemble(eqx.Module):
    """Nodes `x` of a prior, the outputs `u` of a model there, and the nodes' `weights`.

    `push_forward` makes one, and any outside simulator's arrays will do too. A node whose input
    or output is not finite has failed: `ok` is false, its weight is zero and its row of `u` is
    NaN. `mean` and `select` average and pick outputs without those rows reaching the result.
    `dropped_mass` is the share of the prior lost that way, and more than `max_dropped` is an error.
    `backend` names what solved an `ODEModel`.
    """

    x: Float[Array, "n d"]
    u: Float[Array, "n q"]
    weights: Float[Array, " n"]
    ok: Bool[Array, " n"]
    dropped_mass: Float[Array, ""]
    prior: Prior | None
    _model: Packed[ModelLike | None]
    backend: str | None = eqx.field(static=True)

    def __init__(
        self,
        x: Any,
        u: Any,
        weights: Any = None,
        *,
        prior: Prior | None = None,
        model: ModelLike | None = None,
        max_dropped: float = 0.05,
        backend: str | None = None,
    ) -> None:
        x, u = as_rows(x, "x", finite=False), as_rows(u, "u", finite=False)
        if len(u) != len(x):
            raise ValueError(
                f"`u` has {len(u)} rows, but `x` has {len(x)}: give one for each node."
            )
        if weights is not None:
            weights = _as_weights(weights, len(x))
        if prior is not None and not isinstance(prior, Prior):
            raise TypeError(f"`prior` must be a prior, such as a Box, but is {prior!r}.")
        if prior is not None and prior.dim != x.shape[1]:
            raise ValueError(f"`prior` has {prior.dim} inputs, but `x` has {x.shape[1]} columns.")
        if model is not None:
            as_model(model)
        self.x, self.prior, self._model = x, prior, Packed(model)
        self.backend, max_dropped = backend, as_share(max_dropped)
        self.u, weights, self.ok, self.dropped_mass = _drop_failures(x, u, weights)
        traced = is_traced(self.dropped_mass)
        dropped = self.dropped_mass if traced else np.asarray(self.dropped_mass)
        why = "There `x` or `u` is not finite."
        if traced and backend is not None and u.dtype == np.float32:
            why += (
                " Under a transformation a solve is not repeated in float64: if float32 is not "
                'enough, turn on x64 with `jax.config.update("jax_enable_x64", True)`.'
            )
        self.weights = require(
            (dropped <= max_dropped) & (dropped < 1),
            too_many_dropped(None if traced else float(dropped), max_dropped, why),
            weights,
        )

    @property
    def model(self) -> ModelLike | None:
        """The function that gave `u`, if known."""
        return self._model.unpack()

    @property
    def runnable(self) -> bool:
        """Whether the model can be run at new points: it is known, and is not bare labels."""
        return self.model is not None and as_model(self.model).runnable

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the inputs."""
        return default_names(self.x.shape[-1]) if self.prior is None else self.prior.names

    @property
    def model_error(self) -> float:
        """The relative error of `u` beyond rounding, such as an ODE solver's tolerance."""
        return 0.0 if self.model is None else as_model(self.model).relative_error(self.u.dtype)

    @property
    def filled(self) -> Float[Array, "n q"]:
        """`u` with zeros in the failed rows, for sums that `weights` multiply."""
        return _fill(self.u, self.ok)

    def mean(self) -> Float[Array, " q"]:
        """The mean of each output over the nodes that did not fail."""
        return _weighted.mean(self.weights, self.u)

    def select(self, outputs: Any) -> "Ensemble":
        """The same nodes and weights, with only the `outputs` at these positions."""
        count = self.u.shape[-1]
        try:
            columns = tuple(np.atleast_1d(np.arange(count)[np.s_[..., outputs]]).tolist())
        except IndexError as error:
            raise ValueError(f"`outputs` must be positions among {count}: {error}.") from None
        if not columns or np.ndim(columns) > 1:
            raise ValueError(f"`outputs` must list at least one position, but is {outputs!r}.")
        model = None if self.model is None else Selected(as_model(self.model), columns, count)
        return replaced(self, u=pick_columns(self.u, columns, -1), _model=Packed(model))


@in_numpy_if_eager
def _fill(u: Array, ok: Array) -> Array:
    return where_ok(ok, u, 0)


def as_share(max_dropped: Any) -> float:
    if not isinstance(max_dropped, Real) or not 0 <= float(max_dropped) <= 1:
        raise ValueError(f"`max_dropped` must be a number from 0 to 1, but is {max_dropped!r}.")
    return float(max_dropped)


def too_many_dropped(share: float | None, max_dropped: float, why: str) -> str:
    if share == 1:
        return f"The model failed on every node. {why}"
    return (
        f"The model failed on {'too much' if share is None else f'{share:.1%}'} of the prior. "
        f"{why} Dropping those nodes changes the prior; raise `max_dropped` from {max_dropped:g} "
        "to accept that."
    )


def _as_weights(weights: Any, n: int) -> Float[Array, " n"]:
    weights = as_vector(weights, "weights")
    if weights.size != n:
        raise ValueError(f"`weights` has {weights.size} values, but `x` has {n} rows.")
    weights = require(readable(weights) >= 0, "`weights` must not be negative.", weights)
    return require(readable(weights).max() > 0, "`weights` are all zero.", weights)


@in_numpy_if_eager
def _drop_failures(x: Array, u: Array, weights: Array | None) -> tuple[Array, Array, Array, Array]:
    xp, ok = library(u), finite_rows(x) & finite_rows(u)
    mass = xp.ones(len(u), u.dtype) if weights is None else weights.astype(u.dtype)
    kept, dropped = xp.where(ok, mass, 0), xp.where(ok, 0, mass).sum() / mass.sum()
    return where_ok(ok, u, np.nan), divide(kept, kept.sum()), ok, dropped
