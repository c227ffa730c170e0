"""Tell whether anything that a Python function can read has changed, without running it.

Tracing a model takes milliseconds, which is as long as solving it 10,000 times. So a trace is
reused for as long as the model's *fingerprint* stays the same: a hash of its code, attributes,
closures and defaults, of the globals that the code names, and of all that those lead to in turn.
`pickle` does the walking, since it knows how to look inside almost any object.
"""

import copyreg
import dis
import functools
import hashlib
import itertools
import pickle
import re
import sys
import weakref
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
_UNPREDICTABLE = re.compile(
    r"globals|eval|exec|environ|getenv|open|read(_\w+|lines?)?|load(txt|mat)?|genfromtxt|fromfile"
)
# Code that uses one of these may read any attribute of a module.
_INDIRECT = {"getattr", "vars", "__dict__"}
_BOOKKEEPING = {"__repr__", "__eq__", "__hash__", "__setattr__", "__delattr__"}
# Past this many objects, tracing again is as quick.
_MOST_OBJECTS = 2000
JITTED = type(jax.jit(abs))


_serials: dict[int, int] = {}
_unused_serials = itertools.count()


class Fingerprint(NamedTuple):
    """It is not `complete` if some state could not be read. `arrays` are NumPy's that it met."""

    digest: bytes
    complete: bool
    arrays: list[np.ndarray]


def fingerprint(value: Any) -> Fingerprint:
    walker = _Walker()
    try:
        walker.dump(value)
        while attributes := walker.new_attributes():
            walker.dump(attributes)
    except Exception:
        # An object may refuse to be pickled with any error.
        walker.complete = False
    complete = walker.complete and (not walker.modules or _INDIRECT.isdisjoint(walker.words))
    return Fingerprint(walker.hash.digest(), complete, walker.arrays)


class _Walker(pickle.Pickler):
    def __init__(self) -> None:
        self.hash, self.complete, self.count = hashlib.sha256(), True, 0
        self.arrays: list[np.ndarray] = []
        # Every word of the user's code so far, and the attributes of their modules not yet walked.
        self.words, self.modules = set[str](), list[dict[str, Any]]()
        file: Any = SimpleNamespace(write=self.hash.update)
        super().__init__(file, protocol=5)

    def reducer_override(self, obj: Any) -> Any:
        if obj is list or type(obj) in copyreg.dispatch_table:
            return NotImplemented
        self.count += 1
        if self.count > _MOST_OBJECTS:
            raise pickle.PicklingError
        try:
            contents = self._contents(obj)
        except Exception:
            self.complete, contents = False, []
        # As an object's state, the contents may refer back to the object.
        return NotImplemented if contents is None else (list, (), contents)

    def new_attributes(self) -> list[Any]:
        """Of a user's module, only the attributes that some code mentions matter."""
        return [(k, left.pop(k)) for left in self.modules for k in sorted(left.keys() & self.words)]

    def _contents(self, obj: Any) -> Any:
        """What stands for an object, or None if `pickle` is to record it by name."""
        kind = type(obj)
        if kind is FunctionType:
            cells = [cell.cell_contents for cell in obj.__closure__ or ()]
            defaults = obj.__defaults__, obj.__kwdefaults__
            return _serial(obj.__code__), defaults, vars(obj), cells, self._globals(obj)
        if isinstance(obj, type):
            if _in_library(obj.__module__):
                return _serial(obj)
            return _serial(obj), obj.__bases__, _class_attributes(obj)
        if eqx.Module in kind.__mro__:
            return kind, vars(obj)
        if kind is np.ndarray and obj.dtype.kind in "biufc":
            self.arrays.append(obj)
            self.hash.update(np.ascontiguousarray(obj).data)
            return obj.shape, obj.dtype.str
        if kind is ModuleType:
            if not _in_library(obj.__name__):
                self.modules.append(dict(vars(obj)))
            return obj.__name__
        if isinstance(obj, Tracer) or hasattr(kind, "cache_clear"):
            raise pickle.PicklingError
        if kind is JITTED:
            return obj.__wrapped__, [item for item in vars(obj).items() if item[0][0] != "_"]
        # JAX's arrays are immutable.
        if isinstance(obj, jax.Array):
            return _serial(obj)
        if kind in (staticmethod, classmethod):
            return [obj.__func__]
        if kind is property:
            return [obj.fget]
        if kind is MappingProxyType:
            return list(obj.items())
        if isinstance(recipe := obj.__reduce_ex__(5), str):
            return None
        # A user's class may keep attributes from `pickle`, as an enum does.
        attributes = None if _in_library(kind.__module__) else getattr(obj, "__dict__", None)
        return recipe[:3], [list(items or ()) for items in recipe[3:5]], attributes

    def _globals(self, function: FunctionType) -> list[Any]:
        """The globals that a function reads, and the modules that it imports."""
        scope = function.__globals__
        if _in_library(scope.get("__name__")):
            return []
        variables, imports, words, predictable = _names_in(function.__code__)
        self.words.update(words)
        self.complete &= predictable
        return [*map(scope.get, variables), *map(sys.modules.get, imports)]


def _serial(obj: Any) -> int:
    """A number for this very object. Unlike its address, no later object will have it."""
    if id(obj) not in _serials:
        weakref.finalize(obj, _serials.pop, id(obj), None)
    return _serials.setdefault(id(obj), next(_unused_serials))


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


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[list[str], list[str], list[str], bool]:
    """The globals that code reads, its imports, all its words, and whether it is predictable."""
    blocks = [code]
    for block in blocks:
        blocks += [inner for inner in block.co_consts if isinstance(inner, CodeType)]
    steps = [step for block in blocks for step in dis.get_instructions(block)]
    variables = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    imports = [step.argval for step in steps if step.opname == "IMPORT_NAME"]
    names = [name for block in blocks for name in block.co_names]
    texts = [text for block in blocks for text in block.co_consts if isinstance(text, str)]
    return variables, imports, names + texts, not any(map(_UNPREDICTABLE.fullmatch, names))
