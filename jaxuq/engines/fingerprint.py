"""Tell whether anything that a Python function can read has changed, without running it.

Tracing a model takes milliseconds, which is as long as solving it 10,000 times. So a trace is
reused for as long as the model's *fingerprint* stays the same: a hash of its code, attributes,
closures and defaults, of the globals that the code names, and of all that those lead to in turn.
`pickle` does the walking, since it knows how to look inside almost any object.
"""

import dis
import functools
import hashlib
import pickle
import sys
from types import CodeType, FunctionType, MappingProxyType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax.core import Tracer

# The globals and classes of these packages are taken to be constant.
_LIBRARIES = sys.stdlib_module_names | {
    *("jax", "jaxlib", "numpy", "scipy", "pandas", "equinox", "jaxtyping"),
    *("diffrax", "optimistix", "lineax", "optax", "jaxuq"),
}
# Code that uses one of these names may read anything.
_UNPREDICTABLE = {"globals", "eval", "exec", "open", "environ", "getenv", "load", "loadtxt"}
_BOOKKEEPING = {"__repr__", "__eq__", "__hash__", "__setattr__", "__delattr__"}
# Past this many objects, tracing again is as quick.
_MOST_OBJECTS = 2000


class Fingerprint(NamedTuple):
    """`digest` includes the addresses of the `pinned` objects, so it is valid while they live."""

    digest: bytes
    pinned: list[Any]


def fingerprint(value: Any) -> Fingerprint | None:
    """None if `value` leads to something whose state cannot be read."""
    walker = _Walker()
    try:
        walker.dump(value)
    except Exception:
        # An object may refuse to be pickled with any error.
        return None
    return Fingerprint(walker.hash.digest(), walker.pinned)


class _Walker(pickle.Pickler):
    def __init__(self) -> None:
        self.hash, self.pinned, self.count = hashlib.sha256(), [], 0
        file: Any = SimpleNamespace(write=self.hash.update)
        super().__init__(file, protocol=5)

    def reducer_override(self, obj: Any) -> Any:
        if obj is list:
            return NotImplemented
        self.count += 1
        if self.count > _MOST_OBJECTS:
            raise pickle.PicklingError
        contents = self._contents(obj)
        # As an object's state, the contents may refer back to the object.
        return NotImplemented if contents is None else (list, (), contents)

    def _contents(self, obj: Any) -> Any:
        """What stands for an object that `pickle` would refuse, or would record only by name."""
        kind = type(obj)
        if kind is FunctionType:
            cells = [cell.cell_contents for cell in obj.__closure__ or ()]
            defaults = obj.__defaults__, obj.__kwdefaults__
            return self._pin(obj.__code__), defaults, vars(obj), _variables(obj, cells)
        if isinstance(obj, type):
            if _in_library(obj.__module__):
                return self._pin(obj)
            return self._pin(obj), obj.__bases__, _class_attributes(obj)
        if eqx.Module in kind.__mro__:
            return kind, vars(obj)
        if kind is np.ndarray and obj.dtype.kind in "biufc":
            self.hash.update(np.ascontiguousarray(obj).data)
            return obj.shape, obj.dtype.str
        if kind is ModuleType and _in_library(obj.__name__):
            return obj.__name__
        if isinstance(obj, Tracer):
            raise pickle.PicklingError
        # JAX's arrays are immutable, and its jitted functions keep their own first trace.
        if kind.__module__.startswith("jaxlib") or isinstance(obj, jax.Array):
            return self._pin(obj)
        if kind in (staticmethod, classmethod):
            return [obj.__func__]
        if kind is property:
            return [obj.fget]
        return list(obj.items()) if kind is MappingProxyType else None

    def _pin(self, obj: Any) -> int:
        self.pinned.append(obj)
        return id(obj)


def _in_library(module: str | None) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _class_attributes(kind: type) -> list[Any]:
    """Without the entries that Python, `abc` and `dataclasses` add for their own use."""
    return [
        (name, value)
        for name, value in vars(kind).items()
        if not name.startswith(("__", "_abc_"))
        or (isinstance(value, FunctionType) and name not in _BOOKKEEPING)
    ]


def _variables(function: FunctionType, cells: list[Any]) -> list[Any]:
    """The values of a function's closure, and of the globals and modules that it names."""
    scope = function.__globals__
    if _in_library(scope.get("__name__")):
        return cells
    variables, imports, words = _names_in(function.__code__)
    if not _UNPREDICTABLE.isdisjoint(words):
        raise pickle.PicklingError
    values = [*cells, *map(scope.get, variables), *map(sys.modules.get, imports)]
    # Of a user's module, only the attributes that the code mentions matter.
    modules = []
    for value in values:
        if _is_users_module(value) and value not in modules:
            modules.append(value)
            values += map(vars(value).get, words)
    return [value for value in values if not _is_users_module(value)]


def _is_users_module(value: Any) -> bool:
    return type(value) is ModuleType and not _in_library(value.__name__)


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[list[str], list[str], list[str]]:
    """The globals that code reads, the modules that it imports, and every word that it holds."""
    steps = list(dis.get_instructions(code))
    variables = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    imports = [step.argval for step in steps if step.opname == "IMPORT_NAME"]
    words = [*code.co_names, *(text for text in code.co_consts if isinstance(text, str))]
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            for names, more in zip((variables, imports, words), _names_in(inner), strict=True):
                names += more
    return variables, imports, words
