"""Skewness and volume by Gram-Schmidt on a Jacobian's rows, which is as accurate as QR.

The batch lies on the last axes, so that it vectorises.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxuq._jax import divide, safe_sqrt

Rows = Float[Array, "q d n"]

_UNROLLED = 8


def _fold(operation: Callable, reduce: Callable, stack: Float[Array, "a b n"]) -> Array:
    """Reduce the middle axis. A short one is unrolled, so that XLA fuses it with its neighbours."""
    if stack.shape[1] > _UNROLLED:
        return reduce(stack, 1)
    return functools.reduce(operation, jnp.unstack(stack, axis=1))


total = functools.partial(_fold, jnp.add, jnp.sum)
_largest = functools.partial(_fold, jnp.maximum, jnp.max)


def directions(rows: Rows, unit_rows: bool) -> tuple[Rows, Float[Array, "q n"]]:
    """The rows at unit length, and their lengths: after scaling to unit 1-norm, if `unit_rows`."""
    size = jax.lax.stop_gradient(_largest(jnp.abs(rows)))
    rows = divide(rows, size[:, None])
    length = safe_sqrt(total(rows**2))
    reported = divide(length, total(jnp.abs(rows))) if unit_rows else size * length
    return divide(rows, length[:, None]), reported


def sine_and_volume(rows: Rows) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
    """For unit rows, 1 / skewness and √det(JJᵀ). Both are zero if the rows are dependent.

    With J = LQ, the same row operations turn the identity into L⁻¹, and the squared lengths of its
    columns are the diagonal of (JJᵀ)⁻¹.
    """
    q, d, n = rows.shape
    noise = (8 * jnp.finfo(rows.dtype).eps) ** 2 * d

    def eliminate(state: tuple[Array, ...], index: Array) -> tuple[tuple[Array, ...], None]:
        rows, inverse, diagonal, volume = state
        square = total(rows[index][None] ** 2)[0]
        height = safe_sqrt(jnp.where((square > noise) & (volume > 0), square, 0))
        axis, finished = (part[index] * divide(1, height) for part in (rows, inverse))
        along = total(rows * axis)[:, None]
        rest = rows - along * axis, inverse - along * finished
        return (*rest, diagonal + finished**2, volume * height), None

    identity = jnp.broadcast_to(jnp.eye(q, dtype=rows.dtype)[..., None], (q, q, n))
    start = rows, identity, jnp.zeros((q, n), rows.dtype), jnp.ones(n, rows.dtype)
    (*_, diagonal, volume), _ = jax.lax.scan(eliminate, start, jnp.arange(q))
    worst = _largest(diagonal[None])[0]
    return jnp.where(volume > 0, jax.lax.rsqrt(jnp.where(worst > 1, worst, 1)), 0), volume
