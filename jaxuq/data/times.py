"""A table's times, in the unit that the user asks for."""

import numpy as np

from jaxuq.data.headings import unit_in, unit_of
from jaxuq.data.numbers import numbers
from jaxuq.data.table import Table, simplified

_SPELLINGS = {
    1: "s sec second",
    60: "min minute",
    3600: "h hr hour",
    86_400: "d day",
    604_800: "wk week",
}
_SECONDS = {
    word + plural: seconds
    for seconds, words in _SPELLINGS.items()
    for word in words.split()
    for plural in ("", "s")
}


def read_times(table: Table, heading: str, mark: str, asked: str | None) -> np.ndarray:
    """`asked` is the user's name for the column, with any unit to convert to in brackets."""
    times, side = numbers(table, heading, mark)
    for index in np.flatnonzero(np.isnan(times) | (side != 0))[:1]:
        raise table.error(index, heading, "but each value needs its time")
    wanted = unit_in(str(asked or ""))
    of_units = [h for h in table.headings if unit_of(h) in ("time", simplified(heading))]
    if wanted not in _SECONDS or wanted == unit_in(heading):
        return times
    if of_units:
        codes, units = table.labels(of_units[0])
        table.used.append(of_units[0])
    else:
        codes, units = 0 * side, [unit_in(heading) or simplified(heading).rpartition("_")[2]]
    seconds = np.array([_SECONDS.get(unit.casefold().rstrip("."), np.nan) for unit in units])[codes]
    for index in np.flatnonzero(np.isnan(seconds))[:1]:
        if of_units:
            raise table.error(index, of_units[0], "which is not s, min, h, d or wk")
        raise ValueError(f"`time` asks for {wanted!r}, but {heading!r} does not give its own unit.")
    if np.any(seconds != _SECONDS[wanted]):
        table.notes.append(f"Converted the times to {wanted}.")
    return times * seconds / _SECONDS[wanted]
