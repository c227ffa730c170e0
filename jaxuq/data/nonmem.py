"""NONMEM's layout, in which doses and other events have rows among the readings."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxuq.data.headings import Columns, listed, named_columns
from jaxuq.data.numbers import decimal_mark, numbers
from jaxuq.data.table import Table, simplified

# Subjects differ in these by chance, unlike in a treatment, so they are part of the population.
_DEMOGRAPHIC = re.compile(
    "sex|sexf|gender|gend|male|female|race|ethn(ic|icity)?|age|b?wg?t|bw|weight|hg?t|height|bmi|bsa"
)


def keep_observations(
    table: Table, given: Mapping[str, Any], decimal: str | None, renamed: bool
) -> str | None:
    """Drop the rows that are not readings. Give the column that tells observables apart, if any.

    As in NONMEM, a reading has EVID = 0 and MDV = 0. Without those, a row with an AMT is a dose.
    If the observables are `renamed`, that column is wanted even if it has one value.
    """
    items = {simplified(heading): heading for heading in table.headings}
    flags = [items[name] for name in ("evid", "mdv") if name in items]
    if not flags and "amt" not in items:
        if {"id", "time", "dv"} <= items.keys():  # The same layout, with its doses left out.
            table.doses_so_far = np.zeros(len(table.frame), int)
        return None
    columns = Columns(table, given)
    values = [name for role, name in named_columns(given) if role in ("value", "mean")]
    value = items.get(simplified(values[0])) if values else columns.take("value")
    if value is None and flags and not values:
        raise ValueError(f"The table has NONMEM's {flags[0]!r} but no DV. Pass `value`.")
    if not flags and value in (None, items["amt"]):
        return None

    dosed = _is_positive(table, items.get("amt"))
    if flags:
        mark = decimal_mark(table, flags, None, decimal)
        dropped = np.nan_to_num([numbers(table, heading, mark).value for heading in flags]).any(0)
    elif dosed.any() and _is_positive(table, value)[dosed].mean() < 0.5:
        dropped = dosed
    else:
        return None  # Most rows with an AMT have a reading too, so it only labels them.
    table.used += flags
    if (subject := columns.take("subject")) is not None:
        dosing = [items[name] for name in ("amt", "rate", "ii") if items.get(name, value) != value]
        _describe_doses(table, dosing, subject, dosed & dropped)
    if dropped.all():
        raise ValueError(f"No row of the table is a reading, going by its {flags or ['AMT']}.")
    if dropped.any():
        table.notes.append(f"Left out {dropped.sum():,} rows that are doses or have no reading.")
    table.keep(~dropped)
    if pooled := [h for h in columns.free if _DEMOGRAPHIC.fullmatch(simplified(h))]:
        table.used += pooled
        table.notes.append(f"The subjects are one population, whatever their {', '.join(pooled)}.")
    if columns.take("observable") is not None or len(listed(given["value"])) > 1:
        return None
    choices = (items[name] for name in ("dvid", "ytype", "cmt") if items.get(name) in columns.free)
    return next((h for h in choices if renamed or len(np.unique(table.labels(h)[0])) > 1), None)


def _is_positive(table: Table, heading: str | None) -> np.ndarray:
    """Whether each cell is written as a number above zero, with either decimal mark."""
    if heading is None:
        return np.zeros(len(table.frame), bool)
    cells = table.frame[heading].astype(str)
    return cells.str.match(r"[\s<>≤≥=+0.,]*[1-9]", na=False).to_numpy(bool)


def _describe_doses(table: Table, dosing: list[str], subject: str, doses: np.ndarray) -> None:
    """Give every row its subject's first dose, so that `arm` and `where` can go by the dose."""
    import pandas as pd

    codes, subjects = table.labels(subject)
    table.doses_so_far = pd.Series(doses).groupby(codes).cumsum().to_numpy()
    first = np.flatnonzero(doses & (table.doses_so_far == 1))
    for heading in dosing if len(first) else ():
        of_subject = np.full(len(subjects), "0", object)
        of_subject[codes[first]] = table.frame[heading].to_numpy(object)[first]
        table.frame = table.frame.assign(**{heading: of_subject[codes]})
        if (count := len(np.unique(table.labels(heading)[0]))) > 1:
            table.notes.append(
                f"The subjects' first doses have {count} values of {heading!r}. Within one arm, "
                "the model takes them to be equal."
            )
