"""Turn users' arguments into arrays, with errors that name the argument."""

import math
from collections.abc import Iterable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

T = TypeVar("T")

MAX_ELEMENTS = 2**32


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is a tracer, so that its value cannot be read."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(trees))


def readable(array: Any) -> Any:
    """As a NumPy array unless it is traced. Each eager JAX operation would compile a program."""
    return array if is_traced(array) else np.asarray(array)


def is_transformed(*trees: Any) -> bool:
    """Whether any leaf is a tracer, or this is inside `jit`, where even constants give tracers."""
    return is_traced(trees, jax.lax.neg(np.int32(0)))


def require_eager(function: str, *trees: Any) -> None:
    """Refuse tracers, and any call from inside `jit`, in a function that reads values."""
    if is_transformed(trees):
        raise TypeError(f"`{function}` is eager only: call it outside `jit`, `vmap` and `grad`.")


def require(condition: ArrayLike, message: str, value: T) -> T:
    """Return `value`, or raise unless `condition` holds everywhere.

    Under a transformation the check runs when the returned value is used.
    """
    if is_traced(condition):
        return eqx.error_if(value, ~jnp.all(condition), message)
    if not np.all(np.asarray(condition)):
        raise ValueError(message)
    return value


def as_floats(value: Any, name: str, *, finite: bool = True) -> Float[Array, "..."]:
    """Convert numbers, lists, NumPy or pandas objects to a float array that is not empty.

    Floats keep their precision, as far as JAX's x64 flag allows. `finite` rejects NaN and
    infinity, wherever the values can be read.
    """
    if isinstance(value, jax.Array) or is_traced(value):
        array = jnp.asarray(value)
    else:
        array = _as_numpy(value, name)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"`{name}` must be real, but it is complex.")
    if array.size == 0:
        raise ValueError(f"`{name}` is empty: its shape is {array.shape}.")
    if array.dtype not in (np.float32, np.float64):
        array = array.astype(jnp.result_type(float))
    if isinstance(array, np.ndarray):
        with np.errstate(over="ignore"):
            array = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if finite and not is_traced(array) and not np.isfinite(values := np.asarray(array)).all():
        index = np.argwhere(~np.isfinite(values))[0].tolist()
        where = f"{name}{index}" if index else "it"
        raise ValueError(
            f"`{name}` must be finite in {values.dtype}, but {where} is {values[tuple(index)]}."
        )
    return array if isinstance(array, jax.Array) else jax.device_put(array)


def _as_numpy(value: Any, name: str) -> np.ndarray:
    try:
        if value is None:
            raise TypeError("it is None")
        array = np.asarray(value)
        if array.dtype.kind in "mM":
            raise TypeError("it holds dates or durations. Give them in the model's unit of time")
        array = array if array.dtype.kind in "biufc" else array.astype(float)
        # The number under a mask is a placeholder, such as -999.
        return np.where(value.mask, np.nan, array) if np.ma.is_masked(value) else array
    except (TypeError, ValueError) as error:
        raise TypeError(f"`{name}` must be a number or an array of numbers: {error}.") from None


def as_vector(value: Any, name: str, *, finite: bool = True) -> Float[Array, " n"]:
    """Like `as_floats`, for a vector. A scalar is a vector of one."""
    array = as_floats(value, name, finite=finite)
    if array.ndim > 1:
        raise ValueError(f"`{name}` must be a scalar or a vector, but has shape {array.shape}.")
    return array if array.ndim else broadcast(array, 1)


def broadcast(array: Array, size: int) -> Float[Array, " size"]:
    """A vector of this size, from one that has it already or from a single value."""
    if array.shape == (size,):
        return array
    if is_traced(array):
        return jnp.broadcast_to(array, size)
    return jax.device_put(np.full(size, np.asarray(array)))


def as_scalar(value: Any, name: str, *, finite: bool = True) -> Float[Array, ""]:
    """Like `as_floats`, for one number."""
    array = as_floats(value, name, finite=finite)
    if array.ndim:
        raise ValueError(f"`{name}` must be one number, but has shape {array.shape}.")
    return array


def as_probabilities(value: Any, name: str) -> Float[Array, "..."]:
    """Like `as_floats`, for values from 0 to 1."""
    values = readable(array := as_floats(value, name))
    return require((values >= 0) & (values <= 1), f"`{name}` must lie between 0 and 1.", array)


def as_rows(value: Any, name: str, *, finite: bool = True) -> Float[Array, "n d"]:
    """Like `as_floats`, for one row a sample. A vector is one column."""
    array = as_floats(value, name, finite=finite)
    if array.ndim not in (1, 2):
        raise ValueError(
            f"`{name}` must have one row for each sample, but has shape {array.shape}."
        )
    return array if array.ndim == 2 else array[:, None]


def as_points(value: Any, name: str, dim: int) -> tuple[Float[Array, "n d"], tuple[int, ...]]:
    """Flatten one point or a batch of them to rows, and give the batch's shape."""
    array = as_floats(value, name)
    if dim == 1 and array.shape[-1:] != (1,):
        array = array[..., None]
    if array.shape[-1:] != (dim,):
        raise ValueError(
            f"`{name}` must have {dim} values on its last axis, but has shape {array.shape}."
        )
    return array.reshape(-1, dim), array.shape[:-1]


def as_count(value: Any, name: str, *, minimum: int = 1) -> int:
    """Convert a whole number, which may be written as `1e5`, to an int."""
    if is_traced(value):
        raise TypeError(f"`{name}` sets a shape, so it must be static under `jit` and `vmap`.")
    try:
        whole = not isinstance(value, bool) and np.ndim(value) == 0 and int(value) == value
    except (TypeError, ValueError, OverflowError):
        whole = False
    if not whole or value < minimum:
        raise ValueError(f"`{name}` must be a whole number, at least {minimum}, but is {value!r}.")
    return int(value)


def as_strings(value: Any, name: str) -> tuple[Any, ...]:
    """One name or several, as a tuple."""
    if not isinstance(value, Iterable):
        raise TypeError(f"`{name}` must be a string or a list of strings, but is {value!r}.")
    return (value,) if isinstance(value, str) else tuple(value)


def as_key(key: Any, name: str = "key") -> PRNGKeyArray:
    """Accept one key from `jax.random.key` or `jax.random.PRNGKey`."""
    if isinstance(key, jax.Array | np.ndarray):
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.shape == ():
            return key  # pyright: ignore[reportReturnType]
        if key.dtype == np.uint32 and key.shape == (2,):
            return jax.random.wrap_key_data(jnp.asarray(key))
    raise TypeError(f"`{name}` must be one JAX key, such as `jax.random.key(0)`, but is {key!r}.")


def require_fits(shape: tuple[int, ...], name: str) -> None:
    """Refuse at once an array that argument `name` would make too large to hold."""
    size = math.prod(shape)
    if size > MAX_ELEMENTS:
        raise ValueError(
            f"`{name}` asks for {' × '.join(f'{side:,}' for side in shape)} numbers, "
            f"{8 * size // 10**9:,} GB in float64. The limit is {MAX_ELEMENTS:,} numbers."
        )
