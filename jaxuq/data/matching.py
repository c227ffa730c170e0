"""Match the rows of a table to a model's readouts, by arm, time and name."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxuq._checks import is_traced, require
from jaxuq.models.readouts import Readout, Readouts

# Tables round their times: 0.333 h is 20 minutes. They round to whole units at the coarsest.
_TIME_TOLERANCE, _MOST_ROUNDING = 1.5e-3, 0.5


class Row(NamedTuple):
    """One group of a table, and where it is first found there, such as "line 5".

    A name that is only the heading of the table's one column of values is not `binding`. Where
    scattered times were pooled, the model's time may be up to `leeway` from this one.
    """

    arm: str | None
    time: float | None
    name: str | None
    origin: str
    binding: bool = True
    leeway: float = 0.0

    @property
    def label(self) -> str:
        return Readout(self.arm, self.time, self.name).label


def match(rows: Sequence[Row], table: Readouts, q: int) -> Int[Array, " r"]:
    """The index of each row among the `q` outputs that a model's `table` describes."""
    if len(table.names) != q:
        raise ValueError(
            f"The model has {q} outputs, but its times and names account for {len(table.names)}. "
            "Name what it observes at each time, as in `Labelled(model, ts, observables)`."
        )
    outputs: dict[str | None, dict[str | None, list[int]]] = {}
    for index, (arm, name) in enumerate(zip(table.arms, table.names, strict=True)):
        outputs.setdefault(arm, {}).setdefault(name, []).append(index)
    members: dict[tuple[str | None, str | None], list[int]] = {}
    first_of_arm: dict[str | None, Row] = {}
    for index, row in enumerate(rows):
        arm = _arm_of(row, rows[0], list(outputs))
        name = _name_of(row, first_of_arm.setdefault(arm, row), list(outputs[arm]))
        members.setdefault((arm, name), []).append(index)
    found = [
        _at_times([rows[index] for index in indices], np.array(outputs[arm][name]), table.times)
        for (arm, name), indices in members.items()
    ]
    order = np.argsort(np.concatenate(list(members.values())))
    if is_traced(found):
        return jnp.concatenate(found)[order]
    position = np.concatenate(found)[order]
    first: dict[int, Row] = {}
    for index, row in zip(position.tolist(), rows, strict=True):
        if first.setdefault(index, row) is not row and not row.leeway + first[index].leeway:
            raise _mismatch(row, f"is the same readout of the model as {first[index].origin}")
    return jax.device_put(position)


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


def _name_of(row: Row, first: Row, names: list[Any]) -> str | None:
    if names == [None]:
        if row.name != first.name:
            raise _mismatch(
                row,
                "is a second observable, but the model names none. Name them, as in "
                "`Labelled(model, ts, observables)`",
            )
        return None
    index = 0 if len(names) == 1 and not row.binding else _find(row.name, names)
    if index is None:
        raise _mismatch(row, f"names none of the model's observables, which are {names}")
    return names[index]


def _at_times(rows: list[Row], outputs: np.ndarray, all_times: Any) -> Any:
    """Among the `outputs` of one arm and observable, the one at each row's time."""
    ts, xp = all_times[outputs], jnp if is_traced(all_times) else np
    if rows[0].time is None or xp is np and np.isnan(ts[0]):
        if len(ts) > 1:
            raise _mismatch(rows[0], f"has no time, but the model has {len(ts)}")
        for row in rows:
            if row.time != rows[0].time:
                raise _mismatch(row, "is at a second time, but the model has no `ts`")
        return outputs.repeat(len(rows))
    times = np.array([row.time for row in rows], float)
    order = xp.argsort(ts)
    nearest = order[xp.searchsorted((ts[order][1:] + ts[order][:-1]) / 2, times)]
    # Rounding cannot explain a gap that is a fair part of the model's own spacing.
    spacing = xp.diff(ts[order], prepend=-np.inf, append=np.inf)
    spacing = xp.minimum(spacing[1:], spacing[:-1])[xp.argsort(order)][nearest]
    rounding = np.minimum(_TIME_TOLERANCE * np.abs(times), _MOST_ROUNDING)
    allowed = xp.minimum(rounding, spacing / 100) + 2 * np.finfo(ts.dtype).eps * np.abs(times)
    allowed += np.array([row.leeway for row in rows])
    close = xp.abs(ts[nearest] - times) <= allowed + 1e-12 * xp.abs(ts).max()
    if not is_traced(close) and not close.all():
        index = int(np.argmin(close))
        advice = "Add it to `ts`, or leave the row out with `where`"
        if abs(ts[nearest[index]] - times[index]) < abs(times[index]) / 4:
            advice += ". If the sample was only off schedule, add a column headed nominal_time"
        raise _mismatch(
            rows[index],
            f"is at none of the model's times; the nearest is {ts[nearest[index]]:.12g}. "
            + (_other_unit(times, ts) or advice),
        )
    message = "A time in the table is not among the model's. Outside `jit` the error names its row."
    return require(close, message, xp.asarray(outputs)[nearest])


def _other_unit(times: np.ndarray, ts: np.ndarray) -> str | None:
    """Advice, if the table's times would all be among the model's in another unit."""
    for factor in (60, 1 / 60, 24, 1 / 24, 3600, 1 / 3600, 1440, 1 / 1440):
        if np.isclose(factor * times[:100, None], ts, rtol=_TIME_TOLERANCE).any(1).all():
            return (
                f"The model's times are {factor:.4g} times the table's. To convert the table, give "
                'the unit of the model, as in `time="time (min)"`'
            )
    return None
