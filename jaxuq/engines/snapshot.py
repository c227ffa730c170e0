"""Turn a model's Python functions into jaxprs, as those functions behave at this moment.

Engines see only the jaxprs, and compile once for each distinct one. So a changed global gives a new
answer, and a new function that computes the same thing compiles nothing.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax.core import Tracer, eval_jaxpr

from jaxuq.engines.fingerprint import fingerprint
from jaxuq.engines.indices import require_in_range
from jaxuq.engines.jaxprs import calls_back, detached, jaxpr_key, value_key

T = TypeVar("T")

_JITTED = type(jax.jit(abs))


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Traced:
    """A function of `(arrays, *arguments)`, where `arrays` are those of its snapshot.

    There is one such object for each distinct computation, so they compare by identity.
    """

    jaxpr: Any
    # Each is a value, or the position in `arrays` of a tracer that the function closed over.
    constants: list[Any]
    structure: Any
    results: Any
    # How many of `arrays` are the model's own leaves.
    leaves: int
    arrays_used: frozenset[int]
    arguments_used: tuple[bool, ...]

    @functools.cached_property
    def calls_back(self) -> bool:
        """Whether it runs Python code on the host."""
        return calls_back(self.jaxpr)

    def __call__(self, arrays: Sequence[Any], *arguments: Any) -> Any:
        constants = [arrays[c] if type(c) is int else c for c in self.constants]
        results = eval_jaxpr(self.jaxpr, constants, *arrays[: self.leaves], *arguments)
        return jax.tree.unflatten(self.structure, results)


_distinct: "weakref.WeakValueDictionary[Hashable, Traced]" = weakref.WeakValueDictionary()


class Recorder:
    """Traces functions of a model. `arrays` is its array leaves, then any closed-over tracers."""

    def __init__(self, model: Any) -> None:
        leaves, self._structure = jax.tree.flatten(model)
        self._leaves = list(map(_without_jit, leaves))
        self._places = [place for place, leaf in enumerate(self._leaves) if eqx.is_array(leaf)]
        self.arrays: list[Any] = [_own(self._leaves[place]) for place in self._places]

    def with_arrays(self, arrays: Sequence[Any]) -> Any:
        """The model, with something else in place of each array."""
        leaves = list(self._leaves)
        for place, array in zip(self._places, arrays, strict=False):
            leaves[place] = array
        return jax.tree.unflatten(self._structure, leaves)

    def trace(self, name: str, function: Callable[..., Any], **arguments: Any) -> Traced:
        """Trace `function(model, *arguments)` on their shapes. Errors call it `name`."""
        own = self.arrays[: len(self._places)]
        closed, results = jax.make_jaxpr(
            lambda arrays, *rest: function(self.with_arrays(arrays), *rest), return_shape=True
        )([jax.ShapeDtypeStruct(array.shape, array.dtype) for array in own], *arguments.values())
        closed = detached(closed)
        jaxpr, constants = closed.jaxpr, list(map(self._constant, closed.consts))
        require_in_range(closed, own, list(arguments), name)
        structure = jax.tree.structure(results)
        key = len(own), structure, value_key(constants), jaxpr_key(jaxpr)
        read = {id(v) for eqn in jaxpr.eqns for v in eqn.invars} | set(map(id, jaxpr.outvars))
        used = [id(variable) in read for variable in jaxpr.invars]
        arrays_used = {i for i in range(len(own)) if used[i]}
        arrays_used.update(c for c in constants if type(c) is int)
        usage = frozenset(arrays_used), tuple(used[len(own) :])
        return _distinct.setdefault(
            key, Traced(jaxpr, constants, structure, results, len(own), *usage)
        )

    def _constant(self, value: Any) -> Any:
        if not isinstance(value, Tracer):
            return value
        if not any(value is array for array in self.arrays):
            self.arrays.append(value)
        return next(place for place, array in enumerate(self.arrays) if array is value)


def _without_jit(leaf: Any) -> Any:
    """A jitted function would give its first trace for ever. One with added attributes stays."""
    is_jitted = type(leaf) is _JITTED and all(name.startswith("_") for name in vars(leaf))
    return getattr(leaf, "__wrapped__", leaf) if is_jitted else leaf


def _own(array: Any) -> Any:
    """JAX would remember its conversion of a NumPy array, so it gets a copy. See `detached`."""
    is_numpy = isinstance(array, np.ndarray)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype)) if is_numpy else array


def snapshot(
    describe: Callable[[Any, Recorder, Any], T], model: Any, x: jax.ShapeDtypeStruct
) -> tuple[T, list[Any]]:
    """What `describe(model, recorder, x)` traces, and the arrays to call those functions with."""
    recorder = Recorder(model)
    leaves = len(recorder.arrays)
    # A trace does not depend on the values of the leaves.
    outline = recorder.with_arrays([(a.shape, id(a.dtype.type)) for a in recorder.arrays])
    settings = jax.config.jax_enable_x64, jax.config.jax_default_matmul_precision  # pyright: ignore[reportAttributeAccessIssue]
    context = describe, x.shape, x.dtype, settings
    if (before := fingerprint(outline)) and (known := _known(context, before.digest)):
        return known[0], recorder.arrays
    description = describe(model, recorder, x)
    # Running the functions may itself have changed what they can see, such as a count of calls.
    if len(recorder.arrays) == leaves and (after := fingerprint(outline)):
        _known(context, after.digest)[:] = description, after.pinned
    return description, recorder.arrays


@functools.lru_cache(maxsize=128)
def _known(context: Hashable, digest: bytes) -> list[Any]:
    """Where the trace with this fingerprint is kept: an empty list until it has been made."""
    return []
