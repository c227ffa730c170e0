"""Cells as numbers: with either decimal mark, missing, or beyond a limit as in <0.05."""

import re
from typing import NamedTuple

import numpy as np

from jaxuq.data.table import MISSING, NUMERAL, Percent, Table, plain

_UNDER_LIMIT = re.compile(r"blq|bql|bloq|blod|<\s*l?lo[qd]", re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_SIDES = {"<": -1, "≤": -1, ">": 1, "≥": 1}


class Numbers(NamedTuple):
    """A column's values, NaN where missing; `side` is -1 under a limit and 1 over one."""

    value: np.ndarray
    side: np.ndarray


def _grouped(mark: str) -> re.Pattern[str]:
    """A number whose thousands are set apart by `mark`."""
    other = "[^" + mark + r"\d]"
    return re.compile(rf"[<>≤≥=+\-− ]*[1-9]\d{{0,2}}([{mark}]\d{{3}})+({other}\d*)?")


def _texts(table: Table, heading: str) -> np.ndarray:
    column = table.frame[heading]
    return np.empty(0, object) if column.dtype.kind in "biuf" else column.to_numpy(object)


def decimal_mark(table: Table, values: list[str], time: str | None, decimal: str | None) -> str:
    """The mark that these columns' cells prove, unless the user gave it."""
    if decimal is not None:
        if decimal not in (".", ","):
            raise ValueError(f'`decimal` must be "." or ",", but is {decimal!r}.')
        return decimal
    doubtful: dict[str, tuple[int, str]] = {}
    for mark in ",.":
        grouped = _grouped(mark)
        for heading in values if time is None else (*values, time):
            cells = enumerate(_texts(table, heading).tolist())
            for row, cell in ((r, c) for r, c in cells if isinstance(c, str) and mark in c):
                if NUMERAL.fullmatch(cell := plain(cell)):
                    if not grouped.fullmatch(cell):
                        return mark if cell.rfind(mark) == max(map(cell.rfind, ".,")) else "."
                    if cell.count(mark) > 1 or set(".,") <= set(cell):
                        return ".,".replace(mark, "")
                    doubtful.setdefault(mark, (row, heading))
    # Semicolons suggest a decimal comma. Otherwise 1.250 is in doubt only beside the likes of 980.
    if "." in doubtful and table.separator != ";":
        beside = [time] if doubtful["."][1] == time else values
        texts = (str(cell).strip() for heading in beside for cell in _texts(table, str(heading)))
        if not any(text.isdecimal() and int(text) >= 10 for text in texts):
            del doubtful["."]
    for row, heading in doubtful.values():
        cause = 'where the mark may be decimal or set off thousands. Pass `decimal="."` or `","`'
        raise table.error(row, heading, cause)
    return "."


def numbers(table: Table, heading: str, decimal: str, lower_limit: float | None = None) -> Numbers:
    """Parse a column, or raise an error that names the first cell that is not a number."""
    column = table.frame[heading]
    side = np.zeros(len(column), np.int8)
    if column.dtype.kind in "mM":
        raise table.error(0, heading, "which is not a number. Give times in the model's unit")
    if column.dtype.kind in "biuf":
        value = column.to_numpy(float, na_value=np.nan, copy=True)
        unusual = np.isinf(value)
    else:
        value = np.full(len(column), np.nan)
        if decimal == ".":
            value[:] = list(map(_simple_float, column.to_numpy(object)))
        unusual = ~np.isfinite(value)
    rows = np.flatnonzero(unusual)
    codes, cells = column.iloc[rows].factorize(use_na_sentinel=False)
    parsed = np.empty((len(cells), 2))
    for code, cell in enumerate(cells):
        try:
            parsed[code] = _parse(cell, decimal, lower_limit)
        except ValueError as error:
            raise table.error(rows[np.argmax(codes == code)], heading, str(error)) from None
    value[rows], side[rows] = parsed[codes].T
    return Numbers(value, side)


def _simple_float(cell: object) -> float:
    """NaN unless Python can read it. `pandas.to_numeric` loses digits after many leading zeros."""
    try:
        simple = "_" not in cell if isinstance(cell, str) else type(cell) in (int, float, Percent)
        return float(cell) if simple else np.nan  # pyright: ignore[reportArgumentType]
    except ValueError:
        return np.nan


def _parse(cell: object, decimal: str, lower_limit: float | None) -> tuple[float, int]:
    text = plain(cell).replace("−", "-")
    if text.casefold() in MISSING:
        return np.nan, 0
    if _UNDER_LIMIT.fullmatch(text):
        if lower_limit is None:
            raise ValueError("which does not say its limit. Write <0.05, or pass `lower_limit`")
        return lower_limit, -1
    side = _SIDES.get(text[0], 0)
    text = text[1:].lstrip("= ") if side else text
    if isinstance(cell, str):
        for mark in (".,".replace(decimal, ""), " ", "'", "’"):
            text = text.replace(mark, "") if _grouped(mark).fullmatch(text) else text
        if decimal == "," and "." in text:
            raise ValueError("but other cells have a decimal comma")
        text = text.replace(decimal, ".")
    if not _NUMBER.fullmatch(text) or not np.isfinite(float(text)):
        raise ValueError(
            "which is not a finite number. Correct it, or leave it out with `where` or `ignore`"
        )
    return float(text), side
