"""Decide what each column of a table is for."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from jaxuq.data.table import Table, simplified, without_unit

_ID = "(_?(id|no|number))?"
# What n_* must count to be the sample size, which n_blq and n_missing are not.
_COUNTED = (
    "subject|animal|mice|rat|patient|individual|volunteer|participant|donor|cell|event|well|"
    "spheroid|sample|ob|observation|reading|measurement|value|replicate|rep|total|per_group"
)
# Within a role, an earlier pattern wins.
_ROLES = {
    "time": (r"times?(_?points?)?(_.+)?", "t(_(s|min|h|d))?", "(day|hour|hr|min|minute|week)s?"),
    "observable": ("observable|analyte|readout|variable", "species|compound|marker|output|name"),
    "arm": ("(study_)?arm", "treatment|condition", "group|cohort", "dose(_.+)?"),
    "subject": (f"(subject|animal|mouse|rat|patient|individual|cell){_ID}", "id"),
    "replicate": (f"(replicate|repeat|rep){_ID}", f"(batch|experiment){_ID}"),
    "value": ("values?|dv", "(conc|concentration|reading|measurement|result|response)(_.+)?|y"),
    "mean": ("mean|average|avg",),
    "sd": ("sd|s_d|std|st_?dev|std_dev|standard_deviation",),
    "sem": ("sem?|s_e_m|std_?err|standard_error",),
    "n": ("n|count|sample_size", f"n_(of_)?({_COUNTED})s?"),
}
_KNOWN = re.compile("|".join(pattern for role in _ROLES.values() for pattern in role))
_UNIT = re.compile("((?P<of>.+)_)?(units?|uom)|units?_(of_)?(?P<after>.+)")


@dataclass
class Measured:
    """The columns of one observable: readings, or a mean with its `sd` or `sem`, and `n`."""

    name: str | None
    values: list[str]
    sd: str | None = None
    sem: str | None = None
    n: str | float | None = None


@dataclass
class Layout:
    time: str | None
    observable: str | None
    arms: list[str]
    subject: str | None
    replicate: str | None
    measured: list[Measured]
    summarised: bool
    named_by_user: bool
    unused: list[str]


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


def is_known(heading: str) -> bool:
    return bool(_KNOWN.fullmatch(simplified(heading))) or _stem(heading, "mean") is not None


def unit_of(heading: str) -> str | None:
    """For a column of units such as time_unit, what it is of, or "" if it does not say."""
    found = _UNIT.fullmatch(simplified(heading))
    return found and (found["of"] or found["after"] or "")


def _suits(heading: str, role: str, pattern: str) -> bool:
    if role == "n":  # The brackets of "n (BLQ)" hold no unit.
        heading = re.sub(r"[()\[\]]", " ", heading).replace("%", "percent")
    return unit_of(heading) is None and re.fullmatch(pattern, simplified(heading)) is not None


def _stem(heading: str, role: str) -> str | None:
    """The observable in a heading such as cy5_mean or "SD of cy5"; "" if there is none."""
    text, word = without_unit(heading), _ROLES[role][0]
    if re.fullmatch(word, simplified(heading)):
        return ""
    for pattern in (rf"(?P<stem>.+?)[ _.]+({word})", rf"({word})[ _.]+(of )?(?P<stem>.+)"):
        if found := re.fullmatch(pattern, text, re.IGNORECASE):
            return found["stem"]
    return None


class Columns:
    """The columns that have no role yet."""

    def __init__(self, table: Table, given: Mapping[str, Any]) -> None:
        self.table, self.given = table, given
        # `value` may instead name the stem of cy5_mean and cy5_sd.
        taken = {table.find(name, role) for role, name in named_columns(given) if role != "value"}
        values = {simplified(name) for role, name in named_columns(given) if role == "value"}
        taken |= set(table.used)
        self.free = [h for h in table.headings if h not in taken and simplified(h) not in values]

    def take(self, role: str) -> str | None:
        if self.given.get(role) is not None:
            return self.table.find(self.given[role], role)
        for pattern in _ROLES[role]:
            found = [h for h in self.free if _suits(h, role, pattern)]
            if len(found) > 1 and role == "value":
                return None
            if len(found) > 1:
                raise ValueError(f"Any of the columns {found} could be `{role}`. Pass the one.")
            if found:
                self.free.remove(found[0])
                return found[0]
        return None

    def take_for(self, role: str, stem: str) -> str | None:
        for heading in self.free:
            if (found := _stem(heading, role)) is not None and found.casefold() == stem.casefold():
                self.free.remove(heading)
                return heading
        return None


def find_layout(table: Table, given: Mapping[str, Any], filtered: list[str]) -> Layout:
    """Give each column the role that the user did, or else the one that its heading suggests."""
    columns = Columns(table, given)
    time, observable, subject, replicate = map(
        columns.take, ("time", "observable", "subject", "replicate")
    )
    arms = [table.find(name, "arm") for name in listed(given["arm"])]
    if given["arm"] is None:
        arms = listed(columns.take("arm"))
    # A column that `where` chose rows by is a factor, and never an observable.
    factors = [h for h in columns.free if h in {table.find(name, "where") for name in filtered}]
    columns.free = [heading for heading in columns.free if heading not in factors]
    value = given["value"]
    wanted = value if isinstance(value, Mapping) else {name: name for name in listed(value)}
    measured = _summarised(columns, wanted)
    summarised = bool(measured)
    if not summarised:
        measured = _readings(columns, wanted, time is not None or observable is not None)
    if observable is not None and len(measured) > 1:
        raise ValueError(
            f"The column {observable!r} names the observables, so one column must hold the values, "
            f"but {[each.values[0] for each in measured]} could. Pass `value`."
        )
    by_user, unused = isinstance(value, Mapping), factors + columns.free
    return Layout(time, observable, arms, subject, replicate, measured, summarised, by_user, unused)


def _readings(columns: Columns, wanted: Mapping[Any, Any], has_key: bool) -> list[Measured]:
    table = columns.table
    if wanted:
        found = {key: [table.find(n, "value") for n in listed(ns)] for key, ns in wanted.items()}
        return [Measured(without_unit(str(key)), headings) for key, headings in found.items()]
    value = columns.take("value")
    for role in ("sd", "sem"):
        spreads = (columns.take_for(role, without_unit(heading)) for heading in table.headings)
        if (spread := columns.take(role) or next(filter(None, spreads), None)) is not None:
            raise ValueError(f"The table has {spread!r} but no column of means. Pass `mean`.")
    if value is not None:
        return [Measured(without_unit(value), [value])]
    headings = [heading for heading in columns.free if table.has_numbers(heading)]
    if not headings or not has_key:
        raise ValueError(
            f"The columns are {table.headings}. Say which hold the `time` and the `value`."
        )
    columns.free = [heading for heading in columns.free if heading not in headings]
    return [Measured(without_unit(heading), [heading]) for heading in headings]


def _refuse_lookalikes(mean: str, spread: str | None) -> None:
    """Published tables have columns that are headed like a mean and its SD, and are not."""
    advice = "Convert the table, or pass `mean` to take the columns as they are."
    if re.search(r"(?<![a-z])geo(m|metric)?(?![a-z])", mean.casefold()):
        raise ValueError(f"The fit needs arithmetic means, but the table has {mean!r}. {advice}")
    if spread is not None and "%" in spread and "%" not in mean:
        raise ValueError(
            f"{spread!r} is a percentage, but must be in the unit of {mean!r}. {advice}"
        )
    units = {
        h.removeprefix(without_unit(h)).strip(" ()[]").casefold() for h in (mean, spread or "")
    }
    if len(units - {""}) > 1:
        raise ValueError(f"{mean!r} and {spread!r} have different units. {advice}")


def _summarised(columns: Columns, wanted: Mapping[Any, Any]) -> list[Measured]:
    """The observables given as means, if any are."""
    given, table = columns.given, columns.table
    means = {stem: h for h in columns.free if (stem := _stem(h, "mean")) is not None}
    if given["mean"] is not None:
        heading = table.find(given["mean"], "mean")
        means, wanted = {_stem(heading, "mean") or "": heading}, {}
    stems = {simplified(stem): stem for stem in means}
    chosen = {key: stems.get(simplified(name)) for key, name in wanted.items()}
    exact = {simplified(heading) for heading in table.headings}
    if None in chosen.values() or any(simplified(name) in exact for name in wanted.values()):
        return []
    measured = []
    for name, stem in (chosen or {stem: stem for stem in means}).items():
        assert stem is not None
        sd = columns.take("sd") if given["sd"] is not None else columns.take_for("sd", stem)
        sem = columns.take_for("sem", stem)
        if sd is None and sem is None and len(means) == 1:
            sd, sem = columns.take("sd"), columns.take("sem")
        n = columns.take_for("n", stem) if stem else None
        if given["mean"] is None:
            _refuse_lookalikes(means[stem], sd or sem)
        measured.append(Measured(without_unit(str(name)) or None, [means[stem]], sd, sem, n))
    if not measured:
        return []
    shared = given["n"] if given["n"] is not None else columns.take("n")
    shared = table.find(shared, "n") if isinstance(shared, str) else shared
    for each in measured:
        each.n = shared if each.n is None or given["n"] is not None else each.n
        if each.n is None or (each.sd is None and each.sem is None):
            role, what = ("n", "sample size") if each.n is None else ("sd", "standard deviation")
            raise ValueError(
                f"The means in {each.values[0]!r} need a {what}, and none of {table.headings} is "
                f"known to be one. Pass `{role}`, or pass `value` if they are single readings."
            )
    columns.free = [h for h in columns.free if all(h not in each.values for each in measured)]
    return measured
