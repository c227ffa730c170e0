"""Open one sheet of an Excel workbook."""

import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxuq.data.table import Percent

SUFFIXES = (".xlsx", ".xlsm")
MOST_BYTES, MOST_CELLS = 200 * 10**6, 5 * 10**6

Grid = list[list[Any]]


def read_sheet(path: Path, sheet: Any, has_header: Callable[[Grid], bool]) -> tuple[Grid, str]:
    """The cells, as numbers and text, and the sheet's name. By default it is the one with data."""
    book = _open(path)
    sheets = {each.title: each for each in book.worksheets}
    if sheet is None:
        shown = {n: _cells(s) for n, s in sheets.items() if s.sheet_state == "visible"}
        filled = [name for name, grid in shown.items() if grid]
        found = [name for name in filled if has_header(shown[name])] or filled
        if len(found) != 1:
            raise ValueError(f"{path} has data in the sheets {found}. Pass one as `sheet`.")
        return shown[found[0]], found[0]
    names = list(sheets)
    found = [name for name in names if name.strip().casefold() == str(sheet).strip().casefold()]
    if isinstance(sheet, int) and not isinstance(sheet, bool) and 0 <= sheet < len(names):
        found = [names[sheet]]
    if not found:
        raise ValueError(f"`sheet` is {sheet!r}, but the sheets, counted from 0, are {names}.")
    return _cells(sheets[found[0]]), found[0]


def _open(path: Path) -> Any:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size <= MOST_BYTES:
            with warnings.catch_warnings(action="ignore"):  # They are about styles and charts.
                return openpyxl.load_workbook(path, data_only=True, keep_links=False)
    except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise ValueError(
            f"{path} is not an Excel workbook, or is damaged or locked by a password: {error}."
        ) from None
    raise ValueError(
        f"{path} unpacks to {size / 1e6:,.0f} MB, and the limit is {MOST_BYTES / 1e6:.0f} MB. "
        "Save the sheet as CSV."
    )


def _cells(sheet: Any) -> Grid:
    """From the first row, so that rows keep their numbers, and from the first column in use."""
    if sheet.max_row * sheet.max_column > MOST_CELLS:
        raise ValueError(
            f"The sheet {sheet.title!r} spans {sheet.dimensions}, and the limit is {MOST_CELLS:,} "
            "cells. Clear what lies beyond the table, or save it as CSV."
        )
    grid = [[_value(cell) for cell in row] for row in sheet.iter_rows(min_row=1, min_col=1)]
    # A label that is merged down a column holds for each of its rows.
    for merged in sheet.merged_cells.ranges:
        column, (first, *others) = merged.min_col - 1, grid[merged.min_row - 1 : merged.max_row]
        for row in others if merged.min_col == merged.max_col else ():
            row[column] = first[column]
    used = [any(cell != "" for cell in column) for column in zip(*grid, strict=True)]
    return [row[used.index(True) :] for row in grid] if any(used) else []


def _value(cell: Any) -> Any:
    value = cell.value
    if type(value) not in (int, float):
        return "" if value is None else " ".join(str(value).split())
    # Excel stores 25% as 0.25, but a per cent sign in quotes or after a backslash is only shown.
    shown = cell.number_format
    scaled = "%" in shown and '%"' not in shown and "\\%" not in shown
    return Percent(100 * value) if scaled else value
