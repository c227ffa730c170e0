"""Cells that hold several numbers, such as 1.2 ± 0.3, 1.2 (25%) and 1.2 [0.9, 1.5]."""

import re

from jaxuq.data.table import MISSING, Percent, Table, plain

_NUMBER = r"[<>≤≥]? ?[+\-−]?[.,]?\d[\d.,'’ ]{0,30}?(?:[eE][+-]?\d+)?"
_COMPOUND = re.compile(
    rf"(?P<first>{_NUMBER})(?P<unit> ?%)? ?"
    r"(?:[(\[] ?(?:±|\+/?-)? ?(?P<inside>[^()\[\]]+?) ?[)\]]|(?:±|\+/?[-−]) ?(?P<after>[^()\[\]]+))"
)
_SIZE = re.compile(r",? ?[(\[] ?[nN] ?= ?(\d+) ?[)\]]$")
_FOOTNOTE_MARKS = " *†‡§#ᵃᵇᶜᵈ"
# The first of these that parts a pair in two is its separator.
_BETWEEN = (" ?; ?", " to ", ", ", r"(?<=\d) ?[–—~] ?", r"(?<=\d) ?[-−] ?", ",")
_NOT_CALCULATED = {"nc", "n.c.", "n/c", "ne", "nr", *MISSING}
_LONGEST, _SAMPLED = 120, 200


def is_compound(table: Table, heading: str) -> bool:
    """Whether many cells of a column are. Others may be a lone zero, or a mark such as BLQ."""
    column = table.frame[heading]
    texts = [] if column.dtype.kind in "biufmM" else map(_text, column.iloc[:_SAMPLED])
    found = [_COMPOUND.fullmatch(_SIZE.sub("", text)) for text in texts if text]
    numeric = [each for each in found if each and re.search(r"\d", each["inside"] or each["after"])]
    return len(numeric) > len(found) / 4


def split(table: Table, heading: str) -> tuple[str, str | None]:
    """Leave the first numbers under `heading`, and add columns for the rest and for any n."""
    firsts, seconds, sizes = [], [], []
    for cell in table.frame[heading]:
        size = _SIZE.search(text := _text(cell))
        found = _COMPOUND.fullmatch(text := text[: size.start()] if size else text)
        second = _text(found["inside"] or found["after"]) if found else ""
        firsts.append(found["first"] if found else text if isinstance(cell, str) else cell)
        # In 45% ± 3% the per cent is the unit of both.
        seconds.append(second.replace("%", "") if found and found["unit"] else second)
        sizes.append(size[1] if size else "")
    table.put(heading, firsts)
    counts = table.put(f"{heading}: n", sizes) if any(sizes) else None
    return table.put(f"{heading}: spread", seconds), counts


def split_pair(table: Table, heading: str) -> tuple[str, str] | None:
    """Add columns for the two ends of ranges such as 0.9–1.5. None if no cell has two."""
    texts = [_text(cell).strip("()[] ") for cell in table.frame[heading]]
    pairs = [_ends(text) for text in texts]
    if not any(pairs):
        return None
    for row, (text, pair) in enumerate(zip(texts, pairs, strict=True)):
        if text and not pair:
            raise table.error(row, heading, "but other cells there have two numbers")
    lower, upper = zip(*(pair or ("", "") for pair in pairs), strict=True)
    return table.put(f"{heading}: lower", lower), table.put(f"{heading}: upper", upper)


def tidy(table: Table, heading: str) -> bool:
    """Take footnote marks and per cent signs out of a column. Say whether it had the latter."""
    column = table.frame[heading]
    if column.dtype.kind in "biufmM":
        return False
    cells = [_text(cell) if isinstance(cell, str) else cell for cell in column]
    table.put(heading, [c.removesuffix("%").strip() if isinstance(c, str) else c for c in cells])
    return any(isinstance(cell, Percent) or str(cell).endswith("%") for cell in cells)


def _text(cell: object) -> str:
    text = plain(cell)[:_LONGEST]
    return "" if text.casefold() in _NOT_CALCULATED else text.rstrip(_FOOTNOTE_MARKS)


def _ends(text: str) -> list[str] | None:
    parts = (re.split(between, text) for between in _BETWEEN)
    return next((two for two in parts if len(two) == 2), None)
