"""The functions that an `ODEModel` is given, as modules whose only arrays are the user's values."""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxuq._checks import as_scalar
from jaxuq.models.sbml.plans import Plan


class GivenValues(eqx.Module):
    """From x to the values that plans read: x, then `fixed`, each a number or a function of x."""

    fixed: tuple[Any, ...]
    dim: int = eqx.field(static=True)

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, " given"]:
        # A model needs an input, even if nothing varies.
        if self.dim and x.shape != (self.dim,):
            raise ValueError(f"`x` must be the {self.dim} values in `vary`, not shape {x.shape}.")
        values = [as_scalar(v(x), "values")[None] if callable(v) else v for v in self.fixed]
        return jnp.concatenate([x[: self.dim], *(value.astype(x.dtype) for value in values)])


class OfInputs(eqx.Module):
    """Values that depend on x alone, such as the initial state."""

    given: GivenValues
    plan: Plan = eqx.field(static=True)

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, " n"]:
        return self.plan(None, None, self.given(x))


class SBMLField(eqx.Module):
    """`states` names the entries of y, apart from any at its end that serve events."""

    given: GivenValues
    plan: Plan = eqx.field(static=True)
    states: tuple[str, ...] = eqx.field(static=True)

    def __call__(self, t: Any, y: Float[Array, " n"], x: Array) -> Float[Array, " n"]:
        return self.plan(t, y, self.given(x))


class Condition(eqx.Module):
    given: GivenValues
    plan: Plan = eqx.field(static=True)

    def __call__(self, t: Any, y: Float[Array, " n"], x: Array) -> Array:
        return self.plan(t, y, self.given(x))[0].astype(bool)


class Assignments(eqx.Module):
    given: GivenValues
    plan: Plan = eqx.field(static=True)
    places: tuple[int, ...] = eqx.field(static=True)

    def __call__(self, t: Any, y: Float[Array, " n"], x: Array) -> Float[Array, " n"]:
        return _put(y, self.places, self.plan(t, y, self.given(x)))


class Observer(eqx.Module):
    """`plan` gives the values of `names`. Each column is one of them, or a function of them."""

    given: GivenValues
    ts: Float[Array, " times"]
    columns: tuple[str | Callable[[Mapping[str, Array]], Any], ...]
    names: tuple[str, ...] = eqx.field(static=True)
    plan: Plan = eqx.field(static=True)

    def __call__(self, ys: Float[Array, "times n"], x: Array) -> Float[Array, "times columns"]:
        table = jax.vmap(self.plan, (0, 0, None))(self.ts, ys, self.given(x))
        if self.columns == self.names:
            return table
        values = dict(zip(self.names, table.T, strict=True))
        columns = [values[c] if isinstance(c, str) else c(values) for c in self.columns]
        return jnp.stack([jnp.broadcast_to(column, self.ts.shape) for column in columns], 1)


class ConvertedDose(eqx.Module):
    """A dose's size in the units of its state, which differ by the size of a compartment."""

    size: Any
    factor: OfInputs

    def __call__(self, x: Float[Array, " d"]) -> Array:
        return jnp.asarray(self.size(x) if callable(self.size) else self.size) * self.factor(x)[0]


class ByName(eqx.Module):
    """A user's function of (t, y, x), which sees y as a dictionary and may return a part of one."""

    function: Callable[..., Any]
    states: tuple[str, ...] = eqx.field(static=True)

    def __call__(self, t: Any, y: Float[Array, " n"], x: Array) -> Array:
        try:
            result = self.function(t, dict(zip(self.states, y, strict=False)), x)
            if not isinstance(result, Mapping):
                return result
            positions = {name: position for position, name in enumerate(self.states)}
            places = tuple(positions[name] for name in result)
        except KeyError as error:
            raise ValueError(f"A `When` uses {error}, but the states are {self.states}.") from None
        return _put(y, places, jnp.array(list(result.values()), y.dtype))


def _put(vector: Array, places: tuple[int, ...], values: Array) -> Array:
    return vector.at[np.array(places, np.int32)].set(
        values, unique_indices=True, mode="promise_in_bounds"
    )
