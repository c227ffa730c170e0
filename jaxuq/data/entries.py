"""A table's values as numbers, and the groups that they fall in."""

import warnings
from typing import NamedTuple

import numpy as np

from jaxuq.data import conversions
from jaxuq.data.matching import Row
from jaxuq.data.numbers import Numbers, numbers
from jaxuq.data.published import Measured
from jaxuq.data.table import Table


class Entries(NamedTuple):
    """Readings, or summaries of `n` readings. `row` is each one's position in the table.

    For a geometric mean, `value` and `sd` are those of logarithms. A median has quartiles, `lower`
    and `upper`, in place of `sd`.
    """

    row: np.ndarray
    slot: np.ndarray
    name: np.ndarray
    value: np.ndarray
    side: np.ndarray
    n: np.ndarray
    sd: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


class Groups(NamedTuple):
    """Entries, the index of each one's group, replicate and subject, and what the groups are."""

    entries: Entries
    group: np.ndarray
    replicate: np.ndarray
    subject: np.ndarray
    rows: tuple[Row, ...]
    linked: bool
    """Whether a column named the subjects. Otherwise each row of the table counts as one."""
    centres: np.ndarray | None
    """For summaries, whether each group has a mean, a geometric mean or a median."""
    drift: np.ndarray | None = None
    noise_share: np.ndarray | None = None
    """These two are as in `Assay`."""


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


def read_entries(table: Table, measured: list[Measured], mark: str, limit: float | None) -> Entries:
    """Every value that is present. Rows with none leave the table."""
    parsed = [
        (index, slot, each, _values(table, each, heading, mark, limit))
        for index, each in enumerate(measured)
        for slot, heading in enumerate(each.values)
    ]
    missing = np.array([np.isnan(column.value) for *_, column in parsed])
    if missing.any() and not missing.all():
        where = table.origins(np.flatnonzero(missing.any(0)))
        table.notes.append(f"Left out {missing.sum():,} missing values: {where}.")
        warnings.warn(table.notes[-1], stacklevel=4)
    missing |= [_at_a_limit(table, each, column) for *_, each, column in parsed]
    if missing.all():
        raise ValueError(f"The table has no values under {measured[0].values[0]!r}.")
    kept = ~missing.all(0)
    table.keep(kept)
    parts = []
    for (index, slot, each, column), absent in zip(parsed, missing, strict=True):
        row = np.flatnonzero(~absent[kept])
        value, side = column.value[kept][row], column.side[kept][row]
        n, (sd, lower, upper) = np.ones(len(row)), np.full((3, len(row)), np.nan)
        if each.centre is not None:
            n = conversions.counts(table, each, mark, row)
        if each.centre == "median":
            lower, upper = conversions.ends(table, each.spreads[0], mark, row, value)
        elif each.centre is not None:
            sd = conversions.standard_deviations(table, each, mark, row, value, n)
        value = np.log(value) if each.centre == "geometric mean" else value
        parts.append((row, 0 * row + slot, 0 * row + index, value, side, n, sd, lower, upper))
    return Entries(*map(np.concatenate, zip(*parts, strict=True)))


def _values(table: Table, each: Measured, heading: str, mark: str, limit: float | None) -> Numbers:
    # A geometric mean or a median of BLQ is left out, so its limit need not be known.
    column = numbers(table, heading, mark, limit if each.centre in (None, "mean") else 0.0)
    for index in np.flatnonzero(column.value < 0)[: each.centre == "geometric mean"]:
        raise table.error(index, heading, "but a geometric mean cannot be negative")
    return column


def _at_a_limit(table: Table, each: Measured, column: Numbers) -> np.ndarray:
    """Geometric means and medians that say only that readings were beyond the assay's range."""
    if each.centre in (None, "mean"):
        return np.zeros(len(column.value), bool)
    found = (column.side != 0) | (column.value == 0) & ~np.any(column.value < 0)
    if found.any():
        where = table.origins(np.flatnonzero(found))
        table.notes.append(f"Left out each {each.centre} that is zero or beyond a limit: {where}.")
    return found
