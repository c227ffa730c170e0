"""How the fields of a class map to the named entries of a file."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

REQUIRED: Any = object()


@dataclass(frozen=True)
class Entry:
    """One named value: a number, a string, None, an array, another kind, or a tuple of those.

    Args:
        default: Makes the entry optional. A file that lacks it opens with this value, which is
            therefore not written.
        save, load: Convert the field's value to the file's, and back.
        stand_in: For a value that may hold code, gives what to store instead. It is called with
            the value and the name of the argument of `load` that takes it back.
        numpy: Whether an array opens as a NumPy array, with all its digits, and not as JAX's.
    """

    name: str
    _: KW_ONLY
    default: Any = REQUIRED
    save: Callable[[Any], Any] = lambda value: value
    load: Callable[[Any], Any] = lambda value: value
    stand_in: Callable[[Any, str], Any] | None = None
    numpy: bool = False

    def split(self, value: Any) -> dict[str, Any]:
        return {self.name: self.save(value)}

    def join(self, values: dict[str, Any]) -> Any:
        return self.load(values[self.name])


class Fields:
    """Every field of `cls`, as `field="entry"` or `field=Entry(...)`.

    A field that holds an internal class is `field=Fields(...)`. Its entries join its owner's, so
    that the file does not show how the classes nest.
    """

    def __init__(self, cls: type, /, **parts: "str | Entry | Fields") -> None:
        self.cls = cls
        self.parts = {field: Entry(p) if isinstance(p, str) else p for field, p in parts.items()}
        self.entries: dict[str, Entry] = {}
        for part in self.parts.values():
            self.entries |= part.entries if isinstance(part, Fields) else {part.name: part}

    def split(self, instance: Any) -> dict[str, Any]:
        """The value of each entry."""
        values = {}
        for field, part in self.parts.items():
            values |= part.split(getattr(instance, field))
        return values

    def join(self, values: dict[str, Any]) -> Any:
        """The inverse of `split`.

        No constructor runs: it would refuse a batch from `vmap`, and might estimate again what
        the file holds exactly, or need a model that was not given.
        """
        fields = {field: part.join(values) for field, part in self.parts.items()}
        if issubclass(self.cls, tuple):
            return self.cls(**fields)  # A NamedTuple, which only stores its arguments.
        instance = object.__new__(self.cls)
        for field, value in fields.items():
            object.__setattr__(instance, field, value)
        return instance
