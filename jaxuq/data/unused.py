"""Refuse to pool readings across two units, or across a factor of the study's design."""

import re

import numpy as np

from jaxuq.data.entries import Groups, combined, first_of_each
from jaxuq.data.headings import unit_of
from jaxuq.data.layout import Layout
from jaxuq.data.table import MISSING, NONE, Table, simplified

_FEW_LEVELS = 12
_CONCENTRATION = re.compile(r"[pnum]?(g|mol|i?u)/[umd]?l|[pnum]m")


def account_for_unused(table: Table, layout: Layout, groups: Groups, name: np.ndarray) -> None:
    """Refuse to pool across units or a factor of the design, and note the other columns."""
    cell, row = combined(groups.group, groups.replicate), groups.entries.row
    unused = [heading for heading in layout.unused if heading not in table.used]
    for heading in unused:
        varied = len(table.frame[heading].unique()) > max(len(table.frame) / 2, 2)
        if varied and unit_of(heading) is None:
            continue
        codes, labels = table.labels(heading)
        if _holds_units(table, layout, heading, labels):
            of_time = unit_of(heading) in ("time", simplified(layout.time))
            advice = f'. To have it converted, pass a unit, as in `time="{layout.time} (h)"`'
            _refuse_two_units(table, heading, row, name * (not of_time), advice * of_time)
        elif _splits(cell, codes[row], [label.casefold() for label in labels], name.max() + 1):
            raise ValueError(
                f"The column {heading!r} splits readings of one time and observable into groups. "
                "Pass it as `arm`, choose rows with `where`, or pool across it with `ignore`."
            )
    if unused:
        table.notes.append(f"Did not use the columns {unused}.")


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


def _refuse_two_units(
    table: Table, heading: str, row: np.ndarray, name: np.ndarray, advice: str
) -> None:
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
                "to one unit, or pass this column to `ignore` if the two are the same" + advice,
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
