"""Sort a table's cells into groups, one for each arm, time and observable."""

import re
import warnings
from typing import NamedTuple

import numpy as np

from jaxuq.data.layout import Layout, Measured, unit_of
from jaxuq.data.matching import Row
from jaxuq.data.numbers import decimal_mark, numbers
from jaxuq.data.table import MISSING, NONE, Table, simplified

_FEW_LEVELS = 12
_CONCENTRATION = re.compile(r"[pnum]?(g|mol|i?u)/[umd]?l|[pnum]m")


class Entries(NamedTuple):
    """Readings, or means with their `sd` and `n`. `row` is each one's position in the table."""

    row: np.ndarray
    slot: np.ndarray
    name: np.ndarray
    value: np.ndarray
    side: np.ndarray
    sd: np.ndarray
    n: np.ndarray


class Groups(NamedTuple):
    """Entries, the index of each one's group, replicate and subject, and what the groups are."""

    entries: Entries
    group: np.ndarray
    replicate: np.ndarray
    subject: np.ndarray
    rows: tuple[Row, ...]
    linked: bool
    """Whether a column named the subjects. Otherwise each row of the table counts as one."""


def combined(*codes: np.ndarray) -> np.ndarray:
    """Number the distinct combinations of some columns of codes, in their sorted order."""
    import pandas as pd

    result = np.zeros(len(codes[0]), np.int64)
    for code in codes:
        result = pd.factorize(result * (int(code.max()) + 1) + code, sort=True)[0]
    return result


def first_of_each(codes: np.ndarray) -> np.ndarray:
    """Where each code first appears."""
    first = np.full(codes.max() + 1, len(codes))
    np.minimum.at(first, codes, np.arange(len(codes)))
    return first


def find_groups(table: Table, layout: Layout, decimal: str | None, limit: float | None) -> Groups:
    """Parse the cells and group them. `limit` is what cells such as BLQ lie under."""
    numeric = [h for each in layout.measured for h in (*each.values, each.sd, each.sem)]
    mark = decimal_mark(table, [h for h in numeric if h is not None], layout.time, decimal)
    entries = _entries(table, layout, mark, limit)
    row = entries.row
    times = _times(table, layout.time, mark)[row] if layout.time else np.zeros(len(row))
    name, names = entries.name, [each.name for each in layout.measured]
    if layout.observable is not None:
        codes, names = _required_labels(table, layout.observable, symbols=True)
        name = codes[row]
    arms = [_required_labels(table, heading) for heading in layout.arms]
    arm = combined(np.zeros(len(table.frame), int), *(codes for codes, _ in arms))[row]
    group = combined(arm, np.unique(times, return_inverse=True)[1], name)
    binding = layout.observable is not None or layout.named_by_user or len(names) > 1
    rows = tuple(
        Row(
            ", ".join(labels[codes[row[index]]] for codes, labels in arms) or None,
            float(times[index]) if layout.time else None,
            names[name[index]],
            table.origin(row[index]),
            binding,
        )
        for index in first_of_each(group)
    )
    replicate = np.zeros(len(row), int)
    if layout.replicate is not None:
        replicate = combined(_required_labels(table, layout.replicate)[0][row])
    subject = combined(row, entries.slot)
    if layout.subject is not None:
        codes = _required_labels(table, layout.subject)[0]
        subject = combined(arm, replicate, codes[row], entries.slot)
    groups = Groups(entries, group, replicate, subject, rows, layout.subject is not None)
    _account_for_unused(table, layout, groups, name)
    if table.doses_so_far is not None and not layout.summarised:
        groups = _average_duplicates(table, groups, table.doses_so_far[row])
    _refuse_repeats(table, layout, groups)
    return groups


def _entries(table: Table, layout: Layout, mark: str, limit: float | None) -> Entries:
    """Every value that is present. Rows with none leave the table."""
    parsed = [
        (index, slot, each, numbers(table, heading, mark, limit))
        for index, each in enumerate(layout.measured)
        for slot, heading in enumerate(each.values)
    ]
    missing = np.array([np.isnan(column.value) for *_, column in parsed])
    if missing.all():
        raise ValueError(f"The table has no values under {layout.measured[0].values[0]!r}.")
    if missing.any():
        where = _origins(table, np.flatnonzero(missing.any(0)))
        table.notes.append(f"Left out {missing.sum():,} missing values: {where}.")
        warnings.warn(table.notes[-1], stacklevel=4)
    kept = ~missing.all(0)
    table.keep(kept)
    parts = []
    for index, slot, each, column in parsed:
        value, side = column.value[kept], column.side[kept]
        row = np.flatnonzero(~np.isnan(value))
        sd, n = _spread(table, each, mark, row) if layout.summarised else np.ones((2, len(row)))
        parts.append((row, 0 * row + slot, 0 * row + index, value[row], side[row], sd, n))
    return Entries(*map(np.concatenate, zip(*parts, strict=True)))


def _spread(table: Table, each: Measured, mark: str, row: np.ndarray) -> tuple[np.ndarray, ...]:
    n = np.full(len(row), each.n)
    if isinstance(each.n, str):
        n, side = (part[row] for part in numbers(table, each.n, mark))
        for index in row[~(n >= 1) | (n != np.round(n)) | (side != 0)][:1]:
            raise table.error(index, each.n, "but a count must be a whole number, at least 1")
    heading = each.sd or each.sem
    assert heading is not None
    spread, side = (part[row] for part in numbers(table, heading, mark))
    for index in row[(spread < 0) | (side != 0)][:1]:
        raise table.error(index, heading, "but a spread must be a number that is not negative")
    return spread if each.sd else spread * np.sqrt(n), n


def _times(table: Table, heading: str, mark: str) -> np.ndarray:
    times, side = numbers(table, heading, mark)
    for index in np.flatnonzero(np.isnan(times) | (side != 0))[:1]:
        raise table.error(index, heading, "but each value needs its time")
    return times


def _required_labels(
    table: Table, heading: str, *, symbols: bool = False
) -> tuple[np.ndarray, list[str]]:
    codes, labels = table.labels(heading, symbols=symbols)
    for index in np.flatnonzero(codes == labels.index(""))[:1]:
        raise table.error(index, heading, "which must be filled in, or passed to `ignore`")
    return codes, labels


def _account_for_unused(table: Table, layout: Layout, groups: Groups, name: np.ndarray) -> None:
    """Refuse to pool across units or a factor of the design, and note the other columns."""
    cell, row = combined(groups.group, groups.replicate), groups.entries.row
    for heading in layout.unused:
        varied = len(table.frame[heading].unique()) > max(len(table.frame) / 2, 2)
        if varied and unit_of(heading) is None:
            continue
        codes, labels = table.labels(heading)
        if _holds_units(table, layout, heading, labels):
            of_time = unit_of(heading) in ("time", simplified(layout.time))
            _refuse_two_units(table, heading, row, 0 * name if of_time else name)
        elif _splits(cell, codes[row], [label.casefold() for label in labels], name.max() + 1):
            raise ValueError(
                f"The column {heading!r} splits readings of one time and observable into groups. "
                "Pass it as `arm`, choose rows with `where`, or pool across it with `ignore`."
            )
    if layout.unused:
        table.notes.append(f"Did not use the columns {layout.unused}.")


def _as_units(labels: list[str]) -> np.ndarray:
    """One spelling of each unit, and "" for none."""
    units = np.array([label.casefold().replace("μ", "u").replace(" ", "") for label in labels])
    return np.where(np.isin(units, list(MISSING)), "", units)


def _holds_units(table: Table, layout: Layout, heading: str, labels: list[str]) -> bool:
    """Whether a column gives the units of the times or the values, and not those of a dose."""
    if (of := unit_of(heading)) is None:
        return all(map(_CONCENTRATION.fullmatch, filter(None, _as_units(labels))))
    ours = [layout.time, *(h for each in layout.measured for h in each.values)]
    return of not in {simplified(other) for other in table.headings if other not in ours}


def _refuse_two_units(table: Table, heading: str, row: np.ndarray, name: np.ndarray) -> None:
    """The rows that have one `name` must have one unit."""
    codes, labels = table.labels(heading)
    units = _as_units(labels)[codes]
    for each in np.unique(name):
        rows = row[(name == each) & (units[row] != "")]
        for other in rows[units[rows] != units[rows[:1]]][:1]:
            raise table.error(
                other,
                heading,
                f"but {table.origin(rows[0])} has '{labels[codes[rows[0]]]}'. Convert the table "
                "to one unit, or pass this column to `ignore` if the two are the same",
            )


def _splits(cell: np.ndarray, code: np.ndarray, labels: list[str], observables: int) -> bool:
    """Whether a column's labels part the readings of some cell as a factor of the design would.

    The rows with no label may be a control group. Scattered remarks or gaps are no group: they
    are few, and no one label reaches more than a row or half of the cells.
    """

    def scattered(rows: np.ndarray) -> bool:
        if not 0 < rows.mean() < 0.5:
            return False
        # One entry for each label in each cell that has it.
        found = code[rows][first_of_each(combined(cell[rows], code[rows]))]
        sparse = len(found) > rows.sum() / 2 or rows.mean() < 0.1
        return sparse and np.bincount(found).max() <= max(observables, (cell.max() + 1) / 2)

    unlabelled = np.isin(labels, list(MISSING))[code]
    if scattered(~unlabelled):
        return False
    gaps = np.isin(labels, list(MISSING - NONE))[code]
    code = np.where(gaps, labels.index(""), code)
    if scattered(gaps):
        cell, code = cell[~gaps], code[~gaps]
    parts = combined(cell, code).max() + 1
    is_factor = parts <= len(cell) / 2 or len(labels) <= _FEW_LEVELS
    return is_factor and parts > combined(cell).max() + 1


def _average_duplicates(table: Table, groups: Groups, doses_so_far: np.ndarray) -> Groups:
    """NONMEM allows a subject several readings at one time. They count as one, their mean."""
    entries = groups.entries
    # A reading beyond a limit has no value to average, so it stays a repeat.
    alone = np.where(entries.side != 0, 1 + np.arange(len(entries.side)), 0)
    key = combined(groups.group, groups.subject, doses_so_far, alone)
    count, first = np.bincount(key), first_of_each(key)
    # Where repeats are the rule, they are more likely two observables or two occasions.
    if not 0 < np.mean(count > 1) < 0.5:
        return groups
    where = _origins(table, np.sort(entries.row[first[count > 1]]))
    table.notes.append(f"Averaged a subject's repeated readings at one time: {where}.")
    entries = entries._replace(value=(np.bincount(key, entries.value) / count)[key])
    kept = np.sort(first)
    codes = (part[kept] for part in (groups.group, groups.replicate, groups.subject))
    return Groups(Entries(*(part[kept] for part in entries)), *codes, *groups[-2:])  # pyright: ignore


def _origins(table: Table, rows: np.ndarray) -> str:
    return ", ".join(map(table.origin, rows[:5])) + (" and more" if len(rows) > 5 else "")


def _refuse_repeats(table: Table, layout: Layout, groups: Groups) -> None:
    key = combined(groups.group, groups.replicate if layout.summarised else groups.subject)
    first = first_of_each(key)[key]
    for index in np.flatnonzero(first != np.arange(len(key)))[:1]:
        here, there = (table.origin(groups.entries.row[i]) for i in (index, first[index]))
        advice = (
            "Tell them apart with `arm` or `replicate`"
            if layout.summarised
            else f"If they are two subjects, pass {layout.subject!r} to `ignore`"
        )
        raise ValueError(
            f"The table's {here} repeats {there}: both give "
            f"{groups.rows[groups.group[index]].label}"
            f"{'' if layout.summarised else ' for one subject'}. {advice}."
        )
