"""Decide what each column of a table is for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxuq.data.captions import CENTRES, Caption, statistic_in
from jaxuq.data.headings import Columns, has_role, listed
from jaxuq.data.published import Measured, find_summaries
from jaxuq.data.table import Table, without_unit


@dataclass
class Layout:
    time: str | None
    actual_time: str | None
    """If `time` holds nominal times, the column of those at which samples were really taken."""
    observable: str | None
    arms: list[str]
    subject: str | None
    replicate: str | None
    measured: list[Measured]
    named_by_user: bool
    unused: list[str]

    @property
    def summarised(self) -> bool:
        return self.measured[0].centre is not None


def is_known(heading: str) -> bool:
    statistic = statistic_in(heading)
    return has_role(heading) or bool(
        statistic and (statistic.kind in CENTRES or not statistic.stem)
    )


def find_layout(
    table: Table, given: Mapping[str, Any], filtered: list[str], caption: Caption
) -> Layout:
    """Give each column the role that the user did, or else the one that its heading suggests."""
    columns = Columns(table, given)
    time, actual = _times(columns)
    observable, subject, replicate = map(columns.take, ("observable", "subject", "replicate"))
    arms = [table.find(name, "arm") for name in listed(given["arm"])]
    if given["arm"] is None:
        arms = listed(columns.take("arm"))
    # A column that `where` chose rows by is a factor, and never an observable.
    factors = [h for h in columns.free if h in filtered]
    columns.remove(factors)
    value = given["value"]
    wanted = value if isinstance(value, Mapping) else {name: name for name in listed(value)}
    measured = find_summaries(columns, wanted, caption)
    measured = measured or _readings(columns, wanted, time is not None or observable is not None)
    if observable is not None and len(measured) > 1:
        raise ValueError(
            f"The column {observable!r} names the observables, so one column must hold the values, "
            f"but {[each.values[0] for each in measured]} could. Pass `value`."
        )
    by_user, unused = isinstance(value, Mapping), factors + columns.free
    return Layout(time, actual, observable, arms, subject, replicate, measured, by_user, unused)


def _times(columns: Columns) -> tuple[str | None, str | None]:
    """The column of times to group by, and that of actual times if the first holds nominal ones."""
    if columns.given["time"] is not None:
        columns.table.used += (others := columns.suited("nominal"))
        columns.remove(others)
        return columns.take("time"), None
    nominal, time = columns.take("nominal"), columns.take("time")
    return (nominal, time) if nominal else (time, None)


def _readings(columns: Columns, wanted: Mapping[Any, Any], has_key: bool) -> list[Measured]:
    table = columns.table
    if wanted:
        found = {key: [table.find(n, "value") for n in listed(ns)] for key, ns in wanted.items()}
        return [Measured(without_unit(str(key)), headings) for key, headings in found.items()]
    value = columns.take("value")
    stems = {"", *(without_unit(heading).casefold() for heading in table.headings)}
    for heading in columns.free:
        held = statistic_in(heading)
        if held and held.kind in ("SD", "SEM") and held.stem.casefold() in stems:
            raise ValueError(f"The table has {heading!r} but no column of means. Pass `mean`.")
    if value is not None:
        return [Measured(without_unit(value), [value])]
    headings = [heading for heading in columns.free if table.has_numbers(heading)]
    if not headings or not has_key:
        raise ValueError(
            f"The columns are {table.headings}. Say which hold the `time` and the `value`."
        )
    columns.remove(headings)
    return [Measured(without_unit(heading), [heading]) for heading in headings]
