"""A table as named columns whose rows remember where they came from."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxuq.models.readouts import arm_name

if TYPE_CHECKING:
    import pandas as pd

# These stand for no number, but among labels they may name a control group.
NONE = {"none", "-", "–", "—", "−"}
MISSING = {"", "na", "n/a", "n.a.", "nan", "<na>", "nat", "#n/a", "null", ".", *NONE}
NUMERAL = re.compile(r"[<>≤≥=+\-− ]*[\d.,' ]*\d([eE][+-]?\d+)?")
_MEANT_AS_NUMBER = re.compile(rf"\(?{NUMERAL.pattern}(\)|-| ?±.*)?")
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
# Pairs of alleles, such as Aa, AaBb or Rh/rh.
_GENOTYPE = re.compile(r"(?<![^\W_])(?:([a-z]{1,3}\d?)/?\1)+(?![^\W_])", re.IGNORECASE)


def plain(text: Any) -> str:
    """Text in one Unicode form, with single spaces."""
    return " ".join(unicodedata.normalize("NFC", str(text)).translate(_FULL_WIDTH).split())


def without_unit(heading: str) -> str:
    return re.sub(r"\s*(\(.*\)|\[.*\])$", "", heading) or heading


def simplified(heading: Any) -> str:
    """A heading in lower case, with no unit, and with underscores between its words."""
    text = unicodedata.normalize("NFKC", without_unit(plain(heading))).casefold()
    return re.sub(r"[\W_]+", "_", text).strip("_") or text


def _folded(label: str) -> str:
    """What the spellings of one label share. Letter case counts only within a genotype."""
    return label.rstrip(".").casefold() + "".join(found[0] for found in _GENOTYPE.finditer(label))


class Percent(float):
    """A number that its sheet shows with a per cent sign, as it is shown."""


@dataclass
class Table:
    """Cells, with the number of each row's line or its label in a DataFrame.

    `captions` holds the text above and below the rows. `used` lists the columns that a known
    layout accounts for. In NONMEM's, `doses_so_far` counts the doses of each row's subject.
    """

    frame: "pd.DataFrame"
    row_word: str
    separator: str | None = None
    notes: list[str] = field(default_factory=list)
    captions: list[str] = field(default_factory=list)
    used: list[str] = field(default_factory=list)
    doses_so_far: np.ndarray | None = None

    @property
    def headings(self) -> list[str]:
        return list(self.frame.columns)

    def origin(self, row: Any) -> str:
        return f"{self.row_word} {self.frame.index[row]}"

    def origins(self, rows: np.ndarray) -> str:
        return ", ".join(map(self.origin, rows[:5])) + (" and more" if len(rows) > 5 else "")

    def put(self, heading: str, cells: Any) -> str:
        """Add or replace a column."""
        self.frame = self.frame.copy(deep=False)
        self.frame[heading] = np.array(cells, object)
        return heading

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
        keys = [t.rstrip(".") if symbols and len(t.rstrip(".")) < 4 else _folded(t) for t in texts]
        # Alleles and haplotypes: a column of only A and a, or of only AB, Ab, aB and ab.
        if len(set(keys)) == 2 and len(max(keys)) < min(len(set(texts)) - 1, 3):
            keys = texts
        commonest: dict[str, str] = {"": ""}
        for index in np.argsort(-np.bincount(codes % len(texts), minlength=len(texts))):
            commonest.setdefault(keys[index], texts[index])
        distinct, merged = np.unique(keys, return_inverse=True)
        return merged[codes], [commonest[key] for key in distinct]

    def has_numbers(self, heading: str) -> bool:
        """Whether any cell of the column is meant as a number, even one that cannot be read."""
        return any(map(_MEANT_AS_NUMBER.fullmatch, map(plain, self.frame[heading])))

    def keep(self, rows: Any) -> None:
        self.frame = self.frame.loc[rows]
        if self.doses_so_far is not None:
            self.doses_so_far = self.doses_so_far[rows]

    def rows_with(self, heading: str, wanted: Any, argument: str) -> np.ndarray:
        """Which rows have the wanted value, or one of several, under `heading`."""
        codes, labels = self.labels(heading)
        present, chosen = {labels[code]: code for code in np.unique(codes)}, []
        for value in map(arm_name, wanted if np.ndim(wanted) else [wanted]):
            alike = [label for label in present if _folded(label) == _folded(value)]
            if value not in present and len(alike) != 1:
                raise ValueError(
                    f"`{argument}` asks for {value!r} under {heading!r}, but the rows left have "
                    f"only {sorted(present)[:20]}."
                )
            chosen.append(present[value if value in present else alike[0]])
        return np.isin(codes, chosen)

    def select(self, where: Mapping[str, Any] | None) -> None:
        """Keep the rows that have one of the wanted values in each column of `where`."""
        if not isinstance(where, Mapping | None):
            raise TypeError(f"`where` must be a dictionary of columns and values, not {where!r}.")
        before = len(self.frame)
        for name, wanted in (where or {}).items():
            self.keep(self.rows_with(self.find(name, "where"), wanted, "where"))
        if len(self.frame) < before:
            self.notes.append(f"`where` kept {len(self.frame):,} of {before:,} rows.")
