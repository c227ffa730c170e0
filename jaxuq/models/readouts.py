"""The table that says which arm, time and observable each output of a model is."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxuq._checks import as_floats, as_strings, is_traced


class Readout(NamedTuple):
    """One output. None stands for a label that the model does not give."""

    arm: str | None = None
    time: float | None = None
    name: str | None = None

    @property
    def label(self) -> str:
        time = "" if self.time is None else f" at t = {self.time:.12g}"
        return f"{self.name or 'value'}{time}" + ("" if self.arm is None else f" in {self.arm}")


class Readouts(NamedTuple):
    """The table by columns. `times` is an array, as it may be traced, and NaN means no time."""

    arms: tuple[str | None, ...]
    times: Any
    names: tuple[str | None, ...]

    @staticmethod
    def grid(ts: Any, names: Sequence[str | None] | None) -> "Readouts":
        """Every name within each of the times `ts`. Either may be None."""
        names, xp = tuple(names or [None]), jnp if is_traced(ts) else np
        times = xp.repeat(xp.asarray([np.nan] if ts is None else ts), len(names))
        return Readouts((None,) * len(times), times, names * (len(times) // len(names)))

    @staticmethod
    def joined(tables: Mapping[str, "Readouts"]) -> "Readouts":
        """The tables of a study's arms, one after the other."""
        times = [table.times for table in tables.values()]
        return Readouts(
            tuple(arm for arm, table in tables.items() for _ in table.names),
            (jnp if is_traced(times) else np).concatenate(times),
            tuple(name for table in tables.values() for name in table.names),
        )

    def rows(self) -> list[Readout]:
        """One `Readout` for each output. Eager only."""
        times = [None if np.isnan(time) else time for time in np.asarray(self.times).tolist()]
        return list(map(Readout, self.arms, times, self.names))


def arm_name(key: Any) -> str:
    """One spelling of an arm, so that 10, 10.0 and "10" agree. A tuple spans several columns."""
    if isinstance(key, tuple):
        return ", ".join(map(arm_name, key))
    if isinstance(key, bool | np.bool_):
        return str(int(key))
    text = str(key).strip()
    try:
        return f"{float(text):.12g}"
    except ValueError:
        return text


def as_times(value: Any, name: str) -> Any:
    """A vector of times. Unless it is traced it stays in NumPy, where float64 is always allowed."""
    if is_traced(value):
        times = as_floats(value, name)
    else:
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            times = np.array(as_floats(value, name))
    if times.ndim > 1:
        raise ValueError(f"`{name}` must be a scalar or a vector, but has shape {times.shape}.")
    return times.reshape(-1)


def as_observables(names: Any) -> tuple[str, ...] | None:
    if names is None:
        return None
    names = as_strings(names, "observables")
    if not all(isinstance(name, str) for name in names) or not 0 < len(set(names)) == len(names):
        raise ValueError(f"`observables` must be distinct strings, but is {names!r}.")
    return tuple(map(str, names))


def as_table(
    value: Any, times: int, observables: Sequence[str] | None, source: str
) -> Float[Array, "times observables"]:
    """What the function `source` returned, with a row for each time and a column for each name.

    A tuple or a list holds the columns, and so do a dictionary and a named tuple, by name.
    """
    shape = times, len(observables or [None])
    if observables and set(observables) <= set(getattr(value, "_fields", ())):
        value = value._asdict()
    if isinstance(value, Mapping):
        if not observables or not set(observables) <= set(value):
            raise ValueError(
                f"{source} gives a dictionary of {list(value)}, so `observables` must be among "
                f"those, but is {observables}."
            )
        value = [value[name] for name in observables]
    if isinstance(value, tuple | list):
        columns = list(map(jnp.asarray, value))
        by_time = all(column.shape[:1] == (times,) for column in columns)
        if by_time and sum(column.size for column in columns) == shape[0] * shape[1]:
            return jnp.hstack([column.reshape(times, -1) for column in columns])
    table = jnp.asarray(value)
    if table.squeeze().ndim > 1 and len(table) != times:
        raise ValueError(
            f"{source} gives shape {table.shape}, but needs a row for each of the {times} times."
        )
    require_size(table.size, shape, source)
    return table.reshape(shape)


def require_size(size: int, shape: tuple[int, int], source: str) -> None:
    if size != shape[0] * shape[1]:
        raise ValueError(
            f"{source} gives {size} values, but `ts` has {shape[0]} and `observables` has "
            f"{shape[1]}, which make {shape[0] * shape[1]}."
        )
