"""Match the rows of a table to a model's readouts, by arm, time and name."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxuq._checks import is_traced, require

# Tables round their times: 0.333 h is 20 minutes.
_TIME_TOLERANCE = 1.5e-3


class Row(NamedTuple):
    """One group of a table, and where it is first found there, such as "line 5".

    A name that is only the heading of the table's one column of values is not `binding`.
    """

    arm: str | None
    time: float | None
    name: str | None
    origin: str
    binding: bool = True

    @property
    def label(self) -> str:
        time = "" if self.time is None else f" at t = {self.time:g}"
        return f"{self.name or 'value'}{time}" + ("" if self.arm is None else f" in {self.arm}")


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


def is_labelled(model: Any) -> bool:
    return any(getattr(model, name, None) is not None for name in ("arms", "ts", "observables"))


def match(rows: Sequence[Row], model: Any, q: int) -> Int[Array, " r"]:
    """The index of each row among the `q` outputs of a labelled model."""
    arms = getattr(model, "arms", None)
    parts: dict[Any, Any] = dict(arms) if arms is not None else {None: model}
    sizes = [labelled_size(part) for part in parts.values()]
    if sum(sizes) != q:
        raise ValueError(
            f"The model has {q} outputs, but its times and names account for {sum(sizes)}. Name "
            "what it observes at each time, as in `Labelled(model, ts, observables)`."
        )
    starts = dict(zip(parts, np.cumsum([0, *sizes]), strict=False))
    members: dict[str | None, list[int]] = {}
    for index, row in enumerate(rows):
        members.setdefault(_arm_of(row, rows[0], list(parts)), []).append(index)
    found = [
        starts[arm] + _match_within([rows[index] for index in indices], parts[arm])
        for arm, indices in members.items()
    ]
    order = np.argsort(np.concatenate(list(members.values())))
    if is_traced(found):
        return jnp.concatenate(found)[order]
    position = np.concatenate(found)[order]
    first: dict[int, Row] = {}
    for index, row in zip(position.tolist(), rows, strict=True):
        if first.setdefault(index, row) is not row:
            raise _mismatch(row, f"is the same readout of the model as {first[index].origin}")
    return jax.device_put(position)


def labelled_size(model: Any) -> int:
    ts, names = getattr(model, "ts", None), getattr(model, "observables", None)
    return (1 if ts is None else len(ts)) * (1 if names is None else len(names))


def _mismatch(row: Row, cause: str) -> ValueError:
    return ValueError(f"The table's {row.origin} ({row.label}) {cause}.")


def _find(name: str | None, among: Sequence[Any]) -> int | None:
    """Letter case matters only where it tells two names apart."""
    if name in among:
        return list(among).index(name)
    alike = [i for i, other in enumerate(among) if str(other).casefold() == str(name).casefold()]
    return alike[0] if len(alike) == 1 else None


def _arm_of(row: Row, first: Row, arms: list[Any]) -> str | None:
    if arms == [None]:
        if row.arm != first.arm:
            raise _mismatch(
                row, "starts a second arm, but the model has none. Give each a model with `Arms`"
            )
        return None
    index = _find(row.arm, arms)
    if index is None:
        raise _mismatch(row, f"is in none of the model's arms, which are {arms}")
    return arms[index]


def _match_within(rows: list[Row], model: Any) -> Any:
    names = getattr(model, "observables", None)
    columns = np.array([_column_of(row, rows[0], names) for row in rows])
    return _time_indices(rows, getattr(model, "ts", None)) * len(names or [None]) + columns


def _column_of(row: Row, first: Row, names: Sequence[str] | None) -> int:
    if names is None:
        if row.name != first.name:
            raise _mismatch(
                row,
                "is a second observable, but the model names none. Name them, as in "
                "`Labelled(model, ts, observables)`",
            )
        return 0
    index = 0 if len(names) == 1 and not row.binding else _find(row.name, names)
    if index is None:
        raise _mismatch(row, f"names none of the model's observables, which are {list(names)}")
    return index


def _time_indices(rows: list[Row], ts: Any) -> Any:
    if ts is None or rows[0].time is None:
        if ts is not None and len(ts) > 1:
            raise _mismatch(rows[0], f"has no time, but the model has {len(ts)}")
        for row in rows:
            if row.time != rows[0].time:
                raise _mismatch(row, "is at a second time, but the model has no `ts`")
        return np.zeros(len(rows), int)
    xp = jnp if is_traced(ts) else np
    ts, times = xp.asarray(ts), np.array([row.time for row in rows], float)
    order = xp.argsort(ts)
    nearest = order[xp.searchsorted((ts[order][1:] + ts[order][:-1]) / 2, times)]
    # Rounding cannot explain a gap that is a fair part of the model's own spacing.
    spacing = xp.diff(ts[order], prepend=-np.inf, append=np.inf)
    spacing = xp.minimum(spacing[1:], spacing[:-1])[xp.argsort(order)][nearest]
    allowed = xp.minimum(_TIME_TOLERANCE * np.abs(times), spacing / 100) + 2e-7 * np.abs(times)
    close = xp.abs(ts[nearest] - times) <= allowed + 1e-12 * xp.abs(ts).max()
    if not is_traced(close) and not close.all():
        index = int(np.argmin(close))
        raise _mismatch(
            rows[index],
            f"is at none of the model's times; the nearest is {ts[nearest[index]]:g}. Add it to "
            "`ts`, or leave the row out with `where`",
        )
    message = "A time in the table is not among the model's. Outside `jit` the error names its row."
    return require(close, message, nearest)
