"""Open a table. In a text file, find its separator, its header and its rows."""

import csv
import io
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxuq.data import workbook
from jaxuq.data.table import MISSING, NUMERAL, Percent, Table, plain

if TYPE_CHECKING:
    import pandas as pd

IsHeading = Callable[[str], bool]

_SEPARATORS = (",", ";", "\t", "|", " ")
_LINES_ABOVE_HEADER = 100


def load(source: Any, is_heading: IsHeading, encoding: str, sheet: Any) -> Table:
    """Read a path, an open text file, a DataFrame or a dictionary of columns."""
    import pandas as pd

    suffix = Path(source).suffix.casefold() if isinstance(source, str | os.PathLike) else None
    if suffix in workbook.SUFFIXES:
        table = _table_on_sheet(Path(source).expanduser(), sheet, is_heading)
    elif suffix in (".xls", ".xlsb", ".ods"):
        raise ValueError(f"{source} cannot be read. Save it as .xlsx, or as CSV.")
    elif sheet is not None:
        raise ValueError("`sheet` is for the path of an .xlsx file, which `table` is not.")
    elif isinstance(source, str | os.PathLike | io.TextIOBase):
        table = table_in(_text_of(source, encoding), is_heading)
    elif isinstance(source, pd.DataFrame | Mapping):
        frame = pd.DataFrame(source)
        frame = frame.reset_index(
            [name for name in frame.index.names if name not in {None, *frame}]
        )
        joined = (" ".join(map(str, c)) if isinstance(c, tuple) else c for c in frame.columns)
        table = Table(frame.set_axis([plain(heading) for heading in joined], axis=1), "row")
    else:
        raise TypeError(f"`table` must be a path or a DataFrame, but is a {type(source).__name__}.")
    for heading in table.headings:
        if table.headings.count(heading) > 1:
            raise ValueError(f"The table has two columns named {heading!r}.")
    if table.frame.empty:
        raise ValueError("`table` is empty: it has no rows of data.")
    return table


def _text_of(source: Any, encoding: str) -> str:
    if isinstance(source, io.TextIOBase):
        return source.read()
    try:
        return Path(source).expanduser().read_text(encoding=encoding)
    except UnicodeError as error:
        raise ValueError(
            f"{source} is not {encoding} text. Save it as .xlsx or as CSV in UTF-8, or pass "
            f'`encoding`, such as "cp1252" or "utf-16": {error}.'
        ) from None


def _table_on_sheet(path: Path, sheet: Any, is_heading: IsHeading) -> Table:
    """A sheet is laid out as a text file is, but its numbers have no decimal mark to doubt."""

    def has_header(grid: workbook.Grid) -> bool:
        rows = grid[:_LINES_ABOVE_HEADER]
        known = ([is_heading(str(cell)) for cell in row if cell != ""] for row in rows)
        return any(sum(row) > 1 or any(row) and len(row) > 2 for row in known)

    grid, name = workbook.read_sheet(path, sheet, has_header)
    csv.writer(text := io.StringIO(), delimiter="\t", lineterminator="\n").writerows(grid)
    table = table_in(text.getvalue(), is_heading, grid)
    table.notes.insert(0, f"Read the sheet {name!r}.")
    if shown := [h for h, cells in table.frame.items() if Percent in map(type, cells)]:
        table.notes.append(f"Read 25% as 25, as the sheet shows it, under {shown}.")
    return table


def table_in(text: str, is_heading: IsHeading, grid: workbook.Grid | None = None) -> Table:
    """With a `grid`, the text is its cells between tabs, and the table gets those cells."""
    import pandas as pd

    lines = text.split("\n", _LINES_ABOVE_HEADER)[:_LINES_ABOVE_HEADER]
    header, separator = _find_header(lines, is_heading, _SEPARATORS if grid is None else ("\t",))
    separator = separator if grid is None else "\t"
    _refuse_table_above(lines[:header], separator, is_heading)
    # Blank lines take the title's place, so that line numbers stay those of the file.
    body = "\n" * header + text.split("\n", header)[-1]
    _refuse_other_header(body, header, _cells(lines[header], separator), separator, is_heading)
    # Rows may be longer than the header, if only by empty cells.
    width = 2 + max(line.count(separator) for line in lines[header:])
    try:
        frame = pd.read_csv(
            io.StringIO(body),
            sep=separator,
            names=range(width),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        raise ValueError(f"`table` cannot be read: {error}") from None
    frame.index = pd.RangeIndex(1, 1 + len(frame))
    first, frame = frame.iloc[header], frame.iloc[header + 1 :]
    cells = frame.to_numpy()
    filled, is_header = cells != "", cells[:, 0] == first.iloc[0]
    is_header[is_header] = (cells[is_header] == first.to_numpy()).all(1)
    rows = filled.any(1)
    frame, filled, is_header = frame.loc[rows], filled[rows], is_header[rows]
    titles = {cell for line in lines[:header] for cell in _cells(line, separator)}
    _refuse_sections(frame, filled, is_header, titles)
    named = np.array([bool(plain(heading)) for heading in first])
    # A first column with no heading holds the row numbers that R and pandas write.
    for line in frame.index[filled[:, 1:][:, ~named[1:]].any(1)][:1]:
        raise ValueError(
            f"The table's line {line} has a cell with no heading above it. Is there a "
            f"{separator!r} inside a number or a name?"
        )
    notes = [f"Skipped the text above the header on line {header + 1}."] if titles else []
    if is_header.any():
        notes.append(f"Read on past the repeated header on line {frame.index[is_header][0]}.")
    footnotes = _footnotes(frame, filled) & (named.sum() > 1)
    if footnotes.any():
        notes.append(f"Skipped the text below the table, from line {frame.index[footnotes][0]}.")
    captions = [*lines[:header], *frame.iloc[footnotes, 0]]
    frame = frame.loc[~is_header & ~footnotes, named]
    if grid is not None:
        cells = np.array(grid, object)[np.ix_(frame.index - 1, frame.columns)]
        frame = pd.DataFrame(cells, frame.index, dtype=object)
    frame = frame.set_axis([plain(heading) for heading in first[named]], axis=1)
    return Table(frame, "line" if grid is None else "row", separator, notes, captions)


def _footnotes(frame: "pd.DataFrame", filled: np.ndarray) -> np.ndarray:
    """The last rows, if they hold only a sentence such as "Values are mean ± SD"."""
    found = np.zeros(len(frame), bool)
    for row in range(len(frame) - 1, 0, -1):
        if filled[row, 1:].any() or len(frame.iloc[row, 0].split()) < 3:
            break
        found[row] = True
    return found


def _cells(line: str, separator: str) -> list[str]:
    """The cells of a line that are not empty."""
    cells = next(csv.reader([line[:100_000].strip()], delimiter=separator), [])
    return [cell.strip() for cell in cells if cell.strip()]


def _count_numbers(cells: list[str]) -> int:
    return sum(NUMERAL.fullmatch(cell) is not None for cell in cells)


def _find_header(
    lines: list[str], is_heading: IsHeading, separators: tuple[str, ...]
) -> tuple[int, str]:
    """The line and the separator that give the most known headings."""
    best, found = (False, 0, 0), None
    for separator in separators:
        for index, line in enumerate(lines):
            cells = _cells(line, separator)
            known = sum(map(is_heading, cells))
            # A title's words may look like headings, so spaces are the last resort. A cell
            # may hold a comma, but hardly a tab.
            score = (
                separator != " " and len(cells) > 1 and "\t" not in "".join(cells),
                known,
                len(cells),
            )
            if known and score > best:
                best, found = score, (index, separator if len(cells) > 1 else ",")
    if found is None:
        raise ValueError(
            "`table` has no header with a known column, such as time, value or mean. Name its "
            f"columns with `time` and `value`. It begins {next(filter(None, lines), '')[:80]!r}."
        )
    return found


def _two_tables(evidence: str) -> ValueError:
    return ValueError(
        f"The file holds more than one table: {evidence}. Give each its own file, or join them "
        "under one header, with a column that tells them apart."
    )


def _refuse_table_above(lines: list[str], separator: str, is_heading: IsHeading) -> None:
    """A title, or settings such as "Dose,10", may stand above the header. Rows of data may not."""
    for mark in {separator, ",", ";", "\t"}:
        previous: list[str] = []
        for number, line in enumerate(lines, 1):
            cells = _cells(line, mark)
            numbers = _count_numbers(cells)
            under_header = sum(map(is_heading, previous)) > 1 and not _count_numbers(previous)
            if (numbers and under_header) or 1 < numbers == len(cells):
                raise _two_tables(
                    f"line {number} has data, above the header on line {len(lines) + 1}"
                )
            previous = cells or previous


def _refuse_other_header(
    body: str, header: int, headings: list[str], separator: str, is_heading: IsHeading
) -> None:
    for found in re.finditer(r"\n([^\d\n]+)(?=\n\s*[^\d\n]*\d)", body):
        cells = _cells(found[1], separator)
        known = sum(map(is_heading, cells))
        if cells != headings and known > max(1, len(cells) / 2):
            line = body.count("\n", 0, found.end()) + 1
            if line != header + 1:
                raise _two_tables(f"line {line} has other headings than line {header + 1}")


def _refuse_sections(
    frame: "pd.DataFrame", filled: np.ndarray, is_header: np.ndarray, titles: set[str]
) -> None:
    """A title between rows, such as "Treated", says that the rows below it are another group."""
    alone = filled[:, 0] & (filled.sum(1) == 1)
    data = np.flatnonzero(~alone & ~is_header)
    for row in np.flatnonzero(alone[: data.max(initial=0)]):
        text, below = frame.iloc[row, 0].strip(), data[np.searchsorted(data, row)]
        if text in titles or text.casefold() in MISSING or NUMERAL.fullmatch(text):
            continue
        # Above the first row a title parts nothing. In a column of labels it may be one of them.
        among_numbers = NUMERAL.fullmatch(frame.iloc[below, 0].strip())
        if row > data[0] and (among_numbers or is_header[row:below].any()):
            raise _two_tables(f"line {frame.index[row]} has the title {text[:60]!r}")
