"""Skewness and scaling of a map, from its Jacobians."""

from functools import partial
from typing import Any, Literal

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxuq._checks import as_floats, as_vector, require
from jaxuq._compiled import jit
from jaxuq._jax import divide
from jaxuq.design.basis import directions, sine_and_volume

Average = Literal["harmonic", "arithmetic"]


def skewness(
    J: Any, *, average: bool | Average = False, weights: Any = None
) -> Float[Array, "*batch"]:
    """How far the rows of `J[..., q, d]` are from perpendicular: max ‖row‖ / ‖row⊥‖.

    It is 1 for perpendicular rows, and infinite if one is zero or depends on the others.

    Args:
        J: One Jacobian or a batch, with a row for each QoI and a column for each input.
        average: Return the mean over the batch. `True` is `"harmonic"`, which stays finite where
            the map folds. `"arithmetic"` is Definition 2 of Pilosov's report.
        weights: Of the Jacobians in that mean, such as a result's `weights`.
    """
    return _measure(0, J, average, weights, False)


def scaling(
    J: Any, *, average: bool | Average = False, weights: Any = None, unit_rows: bool = False
) -> Float[Array, "*batch"]:
    """The volume of the inverse image of a unit box of outputs: 1 / √det(JJᵀ).

    The arguments are those of `skewness`. `unit_rows` first scales each row to unit 1-norm, which
    removes the QoIs' units.
    """
    return _measure(1, J, average, weights, bool(unit_rows))


def _measure(which: int, J: Any, average: Any, weights: Any, unit_rows: bool) -> Array:
    J = jnp.atleast_2d(as_floats(J, "J"))
    if J.shape[-2] > J.shape[-1]:
        raise ValueError(
            f"`J` has {J.shape[-2]} rows, one for each QoI, but only {J.shape[-1]} columns, one "
            "for each input, so its rows are dependent. Choose among them with `select_qois`."
        )
    if average is False or average is None:
        if weights is not None:
            raise ValueError("`weights` are for an average: pass `average=True` too.")
        return _local(J, which, unit_rows)
    harmonic = is_harmonic(average)
    J = J.reshape(-1, *J.shape[-2:])
    return averages(J, as_weights(weights, len(J), J.dtype), unit_rows, harmonic)[which]


def is_harmonic(average: Any) -> bool:
    if average is not True and average not in ("harmonic", "arithmetic"):
        raise ValueError(f'`average` must be "harmonic" or "arithmetic", but is {average!r}.')
    return average != "arithmetic"


def as_weights(weights: Any, n: int, dtype: Any) -> Float[Array, " n"]:
    if weights is None:
        return jnp.full(n, 1 / n, dtype)
    weights = as_vector(weights, "weights").astype(dtype)
    if weights.size != n:
        raise ValueError(f"`weights` has {weights.size} values, but `J` has {n} Jacobians.")
    valid = jnp.all(weights >= 0) & (weights.max() > 0)
    return require(valid, "`weights` must not be negative, nor all zero.", weights / weights.sum())


def _reciprocal(values: Array) -> Array:
    """1 / values, infinite at zero, with a derivative of zero there."""
    return jnp.where(values > 0, divide(1, values), jnp.inf)


def _reciprocals(J: Float[Array, "*batch q d"], unit_rows: bool) -> Float[Array, "2 *batch"]:
    flat = J.reshape(-1, *J.shape[-2:])
    rows, lengths = directions(jnp.moveaxis(flat, 0, -1), unit_rows)
    sine, volume = sine_and_volume(rows)
    return jnp.stack([sine, volume * lengths.prod(0)]).reshape(2, *J.shape[:-2])


@partial(jit, static_argnums=(1, 2))
def _local(J: Array, which: int, unit_rows: bool) -> Array:
    return _reciprocal(_reciprocals(J, unit_rows)[which])


@partial(jit, static_argnums=(2, 3))
def averages(
    J: Float[Array, "*batch n q d"], weights: Float[Array, " n"], unit_rows: bool, harmonic: bool
) -> Float[Array, "2 *batch"]:
    """The mean skewness and the mean scaling."""
    reciprocals = _reciprocals(J, unit_rows)
    if harmonic:
        return _reciprocal(jnp.sum(weights * reciprocals, -1))
    singular = jnp.any((weights > 0) & (reciprocals == 0), -1)
    return jnp.where(singular, jnp.inf, jnp.sum(divide(weights, reciprocals), -1))
