"""An ensemble as the compiled kernels take it: plain arrays, padded to one of a few sizes."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxuq import _weighted
from jaxuq._arrays import in_numpy_if_eager, library, where_ok
from jaxuq._checks import is_traced
from jaxuq._compiled import padded_size
from jaxuq.ensemble.ensemble import Ensemble


class Nodes(NamedTuple):
    """A row that failed, or is padding, has `ok` false, and zeros for `x`, `u` and its weight."""

    x: Float[Array, "n d"]
    u: Float[Array, "n q"]
    weights: Float[Array, " n"]
    ok: Bool[Array, " n"]
    model_error: Any
    """The relative error of `u` beyond rounding, such as an ODE solver's tolerance."""
    eps: Any
    """The machine epsilon of the type in which `u` was computed."""


def as_nodes(ensemble: Ensemble) -> Nodes:
    rows, n = (ensemble.x, ensemble.u, ensemble.weights, ensemble.ok), len(ensemble.u)
    # Padding would move sharded rows between devices.
    sharded, traced = jax.device_count() > 1, is_traced(rows)
    # It saves no compilation inside a caller's `jit`, and little for a round number such as 5,000,
    # which is itself one of a few sizes. A long sum is still padded, to split into whole blocks.
    is_round = len(str(n).rstrip("0")) == 1
    size = n if sharded or (n <= _weighted.LONG_SUM and (traced or is_round)) else padded_size(n)
    if size > n or sharded or traced or not np.asarray(ensemble.ok).all():
        rows = _padded(*rows, size)
    return Nodes(*rows, ensemble.model_error, float(jnp.finfo(ensemble.u.dtype).eps))


@partial(in_numpy_if_eager, static_argnames="size")
def _padded(
    x: Array, u: Array, weights: Array, ok: Array, size: int
) -> tuple[Array, Array, Array, Array]:
    xp, extra = library(u), size - len(u)
    x, u = (where_ok(ok, rows, 0) for rows in (x, u))
    x, u, weights, ok = (
        xp.concatenate([rows, xp.zeros((extra, *rows.shape[1:]), rows.dtype)])
        for rows in (x, u, weights, ok)
    )
    return x, u, weights, ok


def without_padding(weights: Float[Array, " padded"], n: int) -> Float[Array, " n"]:
    return weights if len(weights) == n else _first(weights, n)


@partial(in_numpy_if_eager, static_argnames="n")
def _first(weights: Array, n: int) -> Array:
    return weights[:n]
