"""A CSV file or a DataFrame as named columns whose rows remember where they came from."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxuq.models.readouts import arm_name

if TYPE_CHECKING:
    import pandas as pd

MISSING = {
    "",
    "na",
    "n/a",
    "n.a.",
    "nan",
    "<na>",
    "nat",
    "#n/a",
    "null",
    "none",
    ".",
    "-",
    "–",
    "—",
}
NUMERAL = re.compile(r"[<>≤≥=+\-− ]*[\d.,' ]*\d([eE][+-]?\d+)?")
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_SEPARATORS = (",", ";", "\t", "|", " ")
_LINES_ABOVE_HEADER = 100


def plain(text: Any) -> str:
    """Text in one Unicode form, with single spaces."""
    return " ".join(unicodedata.normalize("NFC", str(text)).translate(_FULL_WIDTH).split())


def without_unit(heading: str) -> str:
    return re.sub(r"\s*(\(.*\)|\[.*\])$", "", heading) or heading


def simplified(heading: Any) -> str:
    """A heading in lower case, with no unit, and with underscores between its words."""
    text = unicodedata.normalize("NFKC", without_unit(plain(heading))).casefold()
    return re.sub(r"[\W_]+", "_", text).strip("_") or text


@dataclass
class Table:
    """Cells, with the number of each row's line or its label in a DataFrame."""

    frame: "pd.DataFrame"
    row_word: str
    separator: str | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def headings(self) -> list[str]:
        return list(self.frame.columns)

    def origin(self, row: Any) -> str:
        return f"{self.row_word} {self.frame.index[row]}"

    def error(self, row: int, heading: str, cause: str) -> ValueError:
        cell = self.frame[heading].iloc[row]
        return ValueError(
            f"The table's {self.origin(row)} has '{cell}' under {heading!r}, {cause}."
        )

    def find(self, name: Any, argument: str) -> str:
        """The heading that the user means by `name`."""
        for form in (plain, lambda text: plain(text).casefold(), simplified):
            found = [heading for heading in self.headings if form(heading) == form(name)]
            if len(found) == 1:
                return found[0]
        raise ValueError(f"`{argument}` names {name!r}, but the columns are {self.headings}.")

    def labels(self, heading: str, *, symbols: bool = False) -> tuple[np.ndarray, list[str]]:
        """For each row an index into the column's sorted labels, among them "" for an empty cell.

        Spellings of one label, such as 1 and 1.0 or Low and low, take the commonest. Among
        `symbols`, the case of a short one counts: CO is not Co.
        """
        codes, cells = self.frame[heading].factorize()
        texts = [*(arm_name(plain(cell)) for cell in cells), ""]
        keys = [text.rstrip(".") for text in texts]
        keys = [key if symbols and len(key) < 4 else key.casefold() for key in keys]
        commonest: dict[str, str] = {"": ""}
        for index in np.argsort(-np.bincount(codes % len(texts), minlength=len(texts))):
            commonest.setdefault(keys[index], texts[index])
        distinct, merged = np.unique(keys, return_inverse=True)
        return merged[codes], [commonest[key] for key in distinct]

    def has_numbers(self, heading: str) -> bool:
        """Whether any cell of the column is written as a number."""
        return any(map(NUMERAL.fullmatch, map(plain, self.frame[heading])))

    def keep(self, rows: Any) -> None:
        self.frame = self.frame.loc[rows]

    def select(self, where: Mapping[str, Any] | None) -> None:
        """Keep the rows that have one of the wanted values in each column of `where`."""
        if not isinstance(where, Mapping | None):
            raise TypeError(f"`where` must be a dictionary of columns and values, not {where!r}.")
        before = len(self.frame)
        for name, wanted in (where or {}).items():
            heading = self.find(name, "where")
            codes, labels = self.labels(heading)
            folded = np.array([label.casefold() for label in labels])
            present = set(folded[np.unique(codes)])
            wanted = [arm_name(v).casefold() for v in (wanted if np.ndim(wanted) else [wanted])]
            for value in set(wanted) - present:
                raise ValueError(
                    f"`where` asks for {value!r} under {heading!r}, but the rows left have only "
                    f"{sorted(map(str, present))[:20]}."
                )
            self.keep(np.isin(folded, wanted)[codes])
        if len(self.frame) < before:
            self.notes.append(f"`where` kept {len(self.frame):,} of {before:,} rows.")


def load(source: Any, is_heading: Callable[[str], bool], encoding: str) -> Table:
    """Read a path, an open text file, a DataFrame or a dictionary of columns."""
    import pandas as pd

    if isinstance(source, str | os.PathLike | io.TextIOBase):
        table = _from_text(_text_of(source, encoding), is_heading)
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
        return Path(source).read_text(encoding=encoding)
    except UnicodeError as error:
        raise ValueError(
            f"{source} is not {encoding} text. Save it as CSV in UTF-8, pass `encoding`, such as "
            f'"cp1252" or "utf-16", or pass a DataFrame from `pandas.read_excel`: {error}.'
        ) from None


def _from_text(text: str, is_heading: Callable[[str], bool]) -> Table:
    import pandas as pd

    lines = text.split("\n", _LINES_ABOVE_HEADER)[:_LINES_ABOVE_HEADER]
    header, separator = _find_header(lines, is_heading)
    # Blank lines take the title's place, so that line numbers stay those of the file.
    body = "\n" * header + text.split("\n", header)[-1]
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
    frame = frame.loc[(frame != first).any(axis=1) & (frame != "").any(axis=1)]
    named = np.array([bool(plain(heading)) for heading in first])
    # A first column with no heading holds the row numbers that R and pandas write.
    stray = (frame.iloc[:, 1:].loc[:, ~named[1:]] != "").any(axis=1).to_numpy()
    if stray.any():
        raise ValueError(
            f"The table's line {frame.index[stray][0]} has a cell with no heading above it. Is "
            f"there a {separator!r} inside a number or a name?"
        )
    frame = frame.loc[:, named].set_axis([plain(heading) for heading in first[named]], axis=1)
    skipped = any(line.strip(separator + " \r") for line in lines[:header])
    notes = [f"Skipped the text above the header on line {header + 1}."] if skipped else []
    return Table(frame, "line", separator, notes)


def _find_header(lines: list[str], is_heading: Callable[[str], bool]) -> tuple[int, str]:
    """The line and the separator that give the most known headings."""
    best, found = (False, 0, 0), None
    for separator in _SEPARATORS:
        for index, line in enumerate(lines):
            cells = next(csv.reader([line[:100_000].strip()], delimiter=separator), [])
            cells = [cell for cell in cells if cell.strip()]
            known = sum(map(is_heading, cells))
            # A title's words may look like headings, so spaces are the last resort.
            score = (separator != " " and len(cells) > 1, known, len(cells))
            if known and score > best:
                best, found = score, (index, separator if len(cells) > 1 else ",")
    if found is None:
        raise ValueError(
            "`table` has no header with a known column, such as time, value or mean. Name its "
            f"columns with `time` and `value`. It begins {next(filter(None, lines), '')[:80]!r}."
        )
    return found
