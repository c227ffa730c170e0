"""One bounded store for all the package's compiled programs.

`jax.jit` keeps a program for every shape and static argument that it has met. Each program holds
memory mappings, and a Linux process dies at 65,530 of them. The `jit` and `filter_jit` here give
each signature a function of its own, and JAX frees a program when its function is dropped.
"""

import functools
import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import equinox as eqx
import jax
from jaxtyping import Array

F = TypeVar("F", bound=Callable[..., Any])

# The store's capacity, in jaxpr equations. On a CPU each costs about a quarter of a mapping.
MAX_EQUATIONS = 50_000
# What a program costs however short it is, in the same unit.
OVERHEAD_EQUATIONS = 60

# From a signature to its jitted function and that function's size, least recently used first.
_store: OrderedDict[Hashable, tuple[Callable[..., Any], int]] = OrderedDict()
_lock = threading.RLock()


def padded_size(n: int) -> int:
    """Round a number of rows up to one of a few sizes, so that similar numbers share a program.

    The sizes are powers of two up to 1,024, then multiples of 1,024, and then eight to an octave.
    """
    if n <= 1024:
        return 1 << max(n - 1, 0).bit_length()
    step = max(1024, 1 << (n.bit_length() - 4))
    return -(-n // step) * step


def in_full_precision(function: F) -> F:
    """`function`, with all its matrix products in full precision unless the user chose another.

    NVIDIA cards otherwise multiply float32 matrices to about three digits, in users' code too.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        chosen = jax.config.jax_default_matmul_precision  # pyright: ignore[reportAttributeAccessIssue]
        with jax.default_matmul_precision(chosen or "highest"):
            return function(*args, **kwargs)

    return cast(F, call)


def jit(
    function: F,
    *,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    donate_argnums: int | Sequence[int] = (),
) -> F:
    """`jax.jit`, with its programs in the bounded store."""
    numbers = {static_argnums} if isinstance(static_argnums, int) else set(static_argnums)
    names = {static_argnames} if isinstance(static_argnames, str) else set(static_argnames)
    if numbers or names:
        # A static argument may be passed by position or by name.
        for number, (name, about) in enumerate(inspect.signature(function).parameters.items()):
            if about.kind is about.POSITIONAL_OR_KEYWORD and (number in numbers or name in names):
                numbers.add(number)
                names.add(name)
    options: dict[str, Any] = {
        "static_argnums": tuple(numbers),
        "static_argnames": tuple(names),
        "donate_argnums": donate_argnums,
    }

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        static, dynamic = [], []
        for place, value in (*enumerate(args), *kwargs.items()):
            (static if place in numbers or place in names else dynamic).append(value)
        leaves, structure = jax.tree.flatten(dynamic)
        signature = (call, *kwargs, *static, structure, *map(_shape_and_type, leaves))
        with _lock:
            if entry := _store.get(signature):
                _store.move_to_end(signature)
        if entry is None:
            # JAX's caches hold their function weakly, so this wrapper is all that keeps them alive.
            jitted = jax.jit(in_full_precision(function), **options)
            entry = jitted, OVERHEAD_EQUATIONS + _equations(jitted.trace(*args, **kwargs).jaxpr)
            _keep(signature, entry)
        return entry[0](*args, **kwargs)

    return cast(F, call)


def filter_jit(function: F) -> F:
    """`equinox.filter_jit`, in the bounded store: whatever is not an array is static."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return _join(*_call_split(*_split((function, args, kwargs))))

    return cast(F, call)


def _shape_and_type(leaf: Array | float) -> Hashable:
    return getattr(leaf, "shape", None), getattr(leaf, "dtype", None)


def _equations(value: Any) -> int:
    """Count the equations of a jaxpr, with those of its loops, branches and calls."""
    if isinstance(value, tuple):
        return sum(map(_equations, value))
    return sum(1 + _equations(tuple(each.params.values())) for each in getattr(value, "eqns", ()))


def _keep(signature: Hashable, entry: tuple[Callable[..., Any], int]) -> None:
    with _lock:
        total = entry[1] + sum(size for _, size in _store.values())
        while _store and total > MAX_EQUATIONS:
            total -= _store.popitem(last=False)[1][1]
        _store[signature] = entry


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    """A PyTree without its arrays."""

    leaves: tuple[Any, ...]
    structure: Any


def _split(tree: Any) -> tuple[list[Array | None], _Static]:
    leaves, structure = jax.tree.flatten(tree)
    arrays = [leaf if eqx.is_array(leaf) else None for leaf in leaves]
    others = (leaf if array is None else None for leaf, array in zip(leaves, arrays, strict=True))
    return arrays, _Static(tuple(others), structure)


def _join(arrays: list[Array | None], static: _Static) -> Any:
    pairs = zip(arrays, static.leaves, strict=True)
    return static.structure.unflatten(other if array is None else array for array, other in pairs)


@functools.partial(jit, static_argnums=1)
def _call_split(arrays: list[Array | None], static: _Static) -> tuple[list[Array | None], _Static]:
    function, args, kwargs = _join(arrays, static)
    return _split(function(*args, **kwargs))
