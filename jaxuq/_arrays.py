"""NumPy and JAX under one set of names, for maths that is written once and runs on either.

Small eager work is far quicker in NumPy, which compiles nothing and is always in float64.
"""

from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType
from typing import Any, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special
from jaxtyping import Array

from jaxuq._checks import is_traced
from jaxuq._compiled import jit

F = TypeVar("F", bound=Callable[..., Any])


class Quick(eqx.Module):
    """A module whose bound methods are not PyTrees. Making one costs more than most NumPy calls."""

    __getattribute__ = object.__getattribute__


class _Library:
    """An array module, with the special functions of its SciPy."""

    def __init__(self, arrays: ModuleType, special: ModuleType, **overrides: Any) -> None:
        for name in ("erfc", "erfinv", "gammaincc", "logsumexp", "ndtri", "softmax"):
            overrides[name] = getattr(special, name)
        vars(self).update(vars(arrays), **overrides)

    def ndtr(self: Any, z: Any) -> Any:
        """The standard normal distribution function, Φ."""
        return self.erfc(z * -(0.5**0.5)) / 2


def _invert_lower(factor: Any) -> Any:
    identity = jnp.eye(factor.shape[-1], dtype=factor.dtype)
    return jax.scipy.linalg.solve_triangular(factor, identity, lower=True)


_NUMPY = _Library(np, scipy.special, invert_lower=np.linalg.inv, stop_gradient=lambda tree: tree)
_JAX = _Library(
    jnp,
    jax.scipy.special,
    invert_lower=_invert_lower,
    stop_gradient=jax.lax.stop_gradient,
    # NVIDIA cards otherwise multiply float32 matrices to about three digits.
    matmul=partial(jnp.matmul, precision="highest"),
)


def on_one_cpu() -> bool:
    return jax.default_backend() == "cpu" and jax.device_count() == 1


def in_numpy_if_eager(function: F, *, static_argnames: str | tuple[str, ...] = ()) -> F:
    """`jit`, for a function of either library that would take longer to compile than to run.

    An eager call on one CPU runs it on NumPy's views of the arrays, and returns JAX arrays.
    """
    compiled = jit(function, static_argnames=static_argnames)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not on_one_cpu() or is_traced(args, kwargs):
            return compiled(*args, **kwargs)
        given = {}

        def view(leaf: Any) -> Any:
            if not isinstance(leaf, jax.Array):
                return leaf
            array = np.asarray(leaf)
            given[id(array)] = array, leaf
            return array

        def to_jax(leaf: Any) -> Array:
            return given[id(leaf)][1] if id(leaf) in given else jax.device_put(np.asarray(leaf))

        with np.errstate(all="ignore"):
            args, kwargs = jax.tree.map(view, (args, kwargs))
            return jax.tree.map(to_jax, function(*args, **kwargs))

    return cast(F, call)


def central_slopes(function: Callable[[Any], Any], phi: np.ndarray) -> Any:
    """The derivatives by φ, on a leading axis, of a cheap function that takes a batch."""
    step = 1e-6 * np.eye(phi.size)
    ahead, behind = function(phi + step), function(phi - step)
    return [(a - b) / 2e-6 for a, b in zip(ahead, behind, strict=True)]


def where_ok(ok: Any, rows: Any, otherwise: float) -> Any:
    """`rows`, with `otherwise` in those that are not `ok`. NumPy need not copy if all are."""
    xp = library(ok, rows)
    return rows if xp is _NUMPY and ok.all() else xp.where(ok[..., None], rows, otherwise)


def finite_rows(rows: Any) -> Any:
    finite = library(rows).isfinite(rows)
    # NumPy is slow to reduce along short rows.
    return np.ones(len(rows), bool) if library(rows) is _NUMPY and finite.all() else finite.all(1)


def library(*trees: Any) -> Any:
    """JAX if any array in `trees` is JAX's, and otherwise NumPy."""
    if all(type(tree) is np.ndarray for tree in trees):
        return _NUMPY
    return _JAX if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else _NUMPY
