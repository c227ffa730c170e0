"""The table that says which arm, time and observable each output of a model is."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxuq._checks import is_traced


class Readout(NamedTuple):
    """One output. None stands for a label that the model does not give."""

    arm: str | None = None
    time: float | None = None
    name: str | None = None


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
