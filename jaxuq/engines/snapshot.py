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
from jax.extend.core import Literal

from jaxuq._compiled import in_full_precision
from jaxuq.engines.fingerprint import JITTED, fingerprint
from jaxuq.engines.indices import require_in_range
from jaxuq.engines.jaxprs import detached, jaxpr_key, primitives, value_key

T = TypeVar("T")

# JAX keeps the first trace of a jitted helper, or of a loop's body, for each value of this context.
# Setting it to the model's fingerprint makes JAX trace them again when a value has changed.
trace_context = jax.make_user_context()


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
        return any("callback" in name for name in primitives(self.jaxpr))

    @functools.cached_property
    def always_calls_back(self) -> bool:
        """Whether every call runs Python code on the host, unlike a check that may raise there."""
        return not {"pure_callback", "io_callback"}.isdisjoint(primitives(self.jaxpr, skip="cond"))

    @functools.cached_property
    def draws(self) -> bool:
        """Whether it draws from a key. In float64 the key gives other numbers, so another model."""
        return "random_bits" in primitives(self.jaxpr)

    def __call__(self, arrays: Sequence[Any], *arguments: Any) -> Any:
        inputs, count = self.inputs(arrays, *arguments), len(self.constants)
        results = eval_jaxpr(self.jaxpr, inputs[:count], *inputs[count:])
        return jax.tree.unflatten(self.structure, results)

    def inputs(self, arrays: Sequence[Any], *arguments: Any) -> list[Any]:
        """The values of the jaxpr's constants, and then of its arguments."""
        constants = [arrays[c] if type(c) is int else c for c in self.constants]
        return [*constants, *arrays[: self.leaves], *arguments]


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
    """A jitted function would hide which arguments it reads. One with added attributes stays."""
    is_jitted = type(leaf) is JITTED and all(name.startswith("_") for name in vars(leaf))
    return getattr(leaf, "__wrapped__", leaf) if is_jitted else leaf


@np.errstate(all="ignore")
def _refresh_conversions(arrays: list[np.ndarray]) -> None:
    """Bring JAX's 32-bit copies of NumPy arrays up to date.

    JAX goes on using its copy, whatever is written to the array, while any jaxpr holds that copy.
    """
    arrays = [array for array in arrays if array.dtype in (np.float64, np.int64)]
    closed = jax.make_jaxpr(lambda: arrays)()
    constants = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
    for array, result in zip(arrays, closed.jaxpr.outvars, strict=True):
        copy = np.asarray(result.val if isinstance(result, Literal) else constants[result])
        if copy.dtype != array.dtype and copy.flags.writeable:
            np.copyto(copy, array, casting="unsafe")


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
    before = fingerprint(outline)
    if before.complete and (known := _known(context, before.digest)):
        return known[0], recorder.arrays
    _refresh_conversions(before.arrays)
    with trace_context(before.digest):
        description = in_full_precision(describe)(model, recorder, x)
    # Running the functions may itself have changed what they can see, such as a count of calls.
    reusable = before.complete and len(recorder.arrays) == leaves
    if reusable and (after := fingerprint(outline)).complete:
        _known(context, after.digest)[:] = [description]
    return description, recorder.arrays


@functools.lru_cache(maxsize=128)
def _known(context: Hashable, digest: bytes) -> list[Any]:
    """Where the trace with this fingerprint is kept: an empty list until it has been made."""
    return []
