"""What the usual headings of a table mean."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from jaxuq.data.table import Table, simplified, without_unit

_ID = "(_?(id|no|number))?"
_NOMINAL = "(nom|nominal|planned|scheduled|protocol)"
# What n_* must count to be the sample size, which n_blq and n_missing are not.
_COUNTED = (
    "subject|animal|mice|rat|patient|individual|volunteer|participant|donor|cell|event|well|"
    "spheroid|sample|ob|observation|reading|measurement|value|replicate|rep|total|per_group"
)
COUNT = "n|count|sample_size"
# Within a role, an earlier pattern wins.
_ROLES = {
    "nominal": (f"({_NOMINAL}|n)_?time(_?point)?(_[a-z]{{1,3}})?|time_{_NOMINAL}|nominal",),
    "time": (
        r"times?(_?points?)?(_.+)?|actual_time",
        "t(_(s|min|h|d))?",
        "(day|hour|hr|min|minute|week)s?",
    ),
    "observable": ("observable|analyte|readout|variable", "species|compound|marker|output|name"),
    "arm": ("(study_)?arm", "treatment|condition", "group|cohort", "dose(_.+)?"),
    "subject": (f"(subject|animal|mouse|rat|patient|individual|cell){_ID}", "id"),
    "replicate": (f"(replicate|repeat|rep){_ID}", f"(batch|experiment){_ID}"),
    "value": ("values?|dv", "(conc|concentration|reading|measurement|result|response)(_.+)?|y"),
    "n": (COUNT, f"n_(of_)?({_COUNTED})s?"),
}
_KNOWN = re.compile("|".join(pattern for role in _ROLES.values() for pattern in role))
_UNIT = re.compile("((?P<of>.+)_)?(units?|uom)|units?_(of_)?(?P<after>.+)")


def listed(names: Any) -> list[Any]:
    """None, one name, or several, as a list."""
    if names is None:
        return []
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]


def named_columns(given: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Each column that the user named, with the argument that names it."""
    pairs = []
    for role, names in given.items():
        groups = names.values() if isinstance(names, Mapping) else [names]
        pairs += [(role, name) for group in groups for name in listed(group)]
    return [(role, name) for role, name in pairs if role != "n" or isinstance(name, str)]


def has_role(heading: str) -> bool:
    return bool(_KNOWN.fullmatch(simplified(heading)))


def unit_of(heading: str) -> str | None:
    """For a column of units such as time_unit, what it is of, or "" if it does not say."""
    found = _UNIT.fullmatch(simplified(heading))
    return found and (found["of"] or found["after"] or "")


def unit_in(heading: str) -> str:
    """What stands in brackets at the end of a heading."""
    return heading.removeprefix(without_unit(heading)).strip(" ()[]").casefold()


def _suits(heading: str, role: str, pattern: str) -> bool:
    if role == "n":  # The brackets of "n (BLQ)" hold no unit.
        heading = re.sub(r"[()\[\]]", " ", heading).replace("%", "percent")
    return unit_of(heading) is None and re.fullmatch(pattern, simplified(heading)) is not None


class Columns:
    """The columns that have no role yet."""

    def __init__(self, table: Table, given: Mapping[str, Any]) -> None:
        self.table, self.given = table, given
        # `value` may instead name the stem of cy5_mean and cy5_sd.
        taken = {table.find(name, role) for role, name in named_columns(given) if role != "value"}
        values = {simplified(name) for role, name in named_columns(given) if role == "value"}
        taken |= set(table.used)
        self.free = [h for h in table.headings if h not in taken and simplified(h) not in values]

    def suited(self, role: str) -> list[str]:
        """The free columns whose headings best suit a role."""
        found = ([h for h in self.free if _suits(h, role, pattern)] for pattern in _ROLES[role])
        return next(filter(None, found), [])

    def take(self, role: str) -> str | None:
        if self.given.get(role) is not None:
            return self.table.find(self.given[role], role)
        found = self.suited(role)
        if len(found) > 1 and role != "value":
            argument = "time" if role == "nominal" else role
            raise ValueError(f"Any of the columns {found} could be `{argument}`. Pass the one.")
        if len(found) != 1:
            return None
        self.free.remove(found[0])
        return found[0]

    def remove(self, headings: Iterable[Any]) -> None:
        taken = set(headings)
        self.free = [heading for heading in self.free if heading not in taken]
