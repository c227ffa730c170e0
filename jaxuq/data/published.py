"""Find the columns of a table of summaries: each observable's centre, its spread and its count."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxuq.data import compound
from jaxuq.data.captions import (
    CENTRES,
    PAIRS,
    Caption,
    Statistic,
    observable_in,
    read_caption,
    statistic_in,
)
from jaxuq.data.headings import Columns, listed, unit_in
from jaxuq.data.table import simplified, without_unit

# The spreads that go with each centre, best first. A later one fills the gaps in an earlier one.
_SPREADS = {
    "mean": ("SD", "SEM", "CV", "CI"),
    "geometric mean": ("geometric SD", "geometric CV", "CI", "CV"),
    "median": ("IQR",),
}
_ENDS = {"CI": ("lower limit", "upper limit"), "IQR": ("Q1", "Q3")}
_EXAMPLES = '"mean ± SD", "mean ± SEM", "mean (95% CI)", "geometric mean (CV%)" or "median (IQR)"'


class Spread(NamedTuple):
    """One column, or two for the ends of an interval."""

    kind: str
    headings: tuple[str, ...]
    level: float | None = None
    percent: bool = False


@dataclass
class Measured:
    """The columns of one observable: readings, or a `centre` with its `spreads` and `n`."""

    name: str | None
    values: list[str]
    centre: str | None = None
    spreads: list[Spread] = field(default_factory=list)
    n: str | float | None = None


def as_caption(text: Any) -> Caption:
    if text is None:
        return Caption()
    if not isinstance(text, str) or not (caption := read_caption(text)).spread:
        raise ValueError(f"`caption` must name one spread, as in {_EXAMPLES}, but is {text!r}.")
    return caption


def find_summaries(columns: Columns, wanted: Mapping[Any, Any], stated: Caption) -> list[Measured]:
    """The observables that are given as summaries, if any are. `stated` is the user's caption."""
    given, table = columns.given, columns.table
    around = read_caption(" ; ".join(table.captions))
    held = {h: found for h in columns.free if (found := statistic_in(h)) is not None}
    picked = [] if given["mean"] is None else [table.find(given["mean"], "mean")]
    names = {simplified(name) for name in wanted.values() if isinstance(name, str)}
    exact = [h for h in table.headings if simplified(h) in names]
    split = _split_cells(columns, held, picked or exact, stated, around)
    if picked and picked[0] not in split:
        own = statistic_in(picked[0])
        held[picked[0]] = own if own and own.kind in CENTRES else Statistic("mean")
    if not picked and any(heading not in split for heading in exact):
        return []

    centres = [h for h in picked or held if held[h].kind in CENTRES]
    stems = list(dict.fromkeys(held[heading].stem for heading in centres))
    chosen: dict[Any, Any] = {stem: stem for stem in stems}
    if wanted and not picked:
        known = {simplified(stem): stem for stem in stems}
        known |= {simplified(heading): held[heading].stem for heading in split}
        chosen = {key: known.get(simplified(name)) for key, name in wanted.items()}
        if None in chosen.values():
            return []
    measured = []
    for name, stem in chosen.items():
        own = [heading for heading in centres if held[heading].stem == stem]
        if each := _summary_of(columns, held, own, len(stems) == 1, stated, around):
            each.name = without_unit(str(name)) or None
            measured.append(each)
    shared = measured and (columns.take("n") if given["n"] is None else given["n"])
    shared = table.find(shared, "n") if isinstance(shared, str) else shared
    for each in measured:
        if each.n is None or given["n"] is not None:
            each.n = shared or read_caption(each.values[0]).before(stated).before(around).n
        if each.n is None:
            raise _needs(each.values[0], "sample size", "`n`", columns)
        columns.remove([*each.values, each.n, *(h for s in each.spreads for h in s.headings)])
    return measured


def _split_cells(
    columns: Columns, held: dict[str, Statistic], named: list[str], stated: Caption, around: Caption
) -> list[str]:
    """Split the columns of cells such as 1.2 ± 0.3, and add their parts to `held`."""
    table = columns.table
    found = [h for h in named or columns.free if compound.is_compound(table, h)]
    plain = [h for h in held if held[h].kind in CENTRES] + columns.suited("value")
    if not named and set(plain) - set(found):
        # Beside a plain column of values, one such as "weight" only describes the subjects.
        found = [heading for heading in found if read_caption(heading).centre]
    for heading in found:
        own = read_caption(heading)
        caption = stated.before(own).before(around)
        if own.centre == "mean" and not stated.centre and around.centre == "geometric mean":
            caption = caption._replace(centre=around.centre)
        if caption.spread is None:
            raise ValueError(
                f"The cells under {heading!r} have a second number, and the table does not say "
                f"what it is. Pass `caption`, such as {_EXAMPLES}."
            )
        implied = [centre for centre in CENTRES if caption.spread in _SPREADS[centre]]
        centre = caption.centre or next(iter(implied), "mean")
        stem = observable_in(heading, own)
        second, counts = compound.split(table, heading)
        held[heading] = Statistic(centre, stem)
        held[second] = Statistic(caption.spread, stem, caption.level)
        held |= {counts: Statistic("n", stem)} if counts else {}
    return found


def _summary_of(
    columns: Columns,
    held: dict[str, Statistic],
    centres: list[str],
    alone: bool,
    stated: Caption,
    around: Caption,
) -> Measured | None:
    """The first of one observable's `centres` that has a spread to go with it."""
    kinds, stem = {heading: held[heading].kind for heading in centres}, held[centres[0]].stem
    if list(kinds.values()) == ["mean"] and (said := stated.centre or around.centre):
        # A column headed Mean may be a geometric one, and `mean` may name a column of any centre.
        named = not read_caption(centres[0]).centre
        kinds[centres[0]] = said if named or said == "geometric mean" else "mean"
    own = {h: s for h, s in held.items() if s.stem.casefold() == stem.casefold()}
    if alone:
        own |= {h: s for h, s in held.items() if not s.stem and s.kind != "n" and h not in own}
    counts = [h for h, s in own.items() if s.kind == "n" and (stem or h not in columns.free)]
    spreads = _spreads(columns, own, stated, around)
    for heading in sorted(centres, key=lambda h: (stated.centre, *CENTRES).index(kinds[h])):
        order = _SPREADS[kinds[heading]]
        usable = [spread for spread in spreads if spread.kind in order]
        usable.sort(key=lambda spread: (stated.spread, *order).index(spread.kind))
        if usable:
            if columns.given["mean"] is None and usable[0].kind in ("SD", "SEM"):
                _require_one_unit(heading, usable[0].headings[0])
            return Measured(None, [heading], kinds[heading], usable, next(iter(counts), None))
    kind = kinds[centres[0]]
    paired = any(held[h].stem for s in spreads for h in s.headings if h in held)
    if stem and "mean" not in kinds.values() and columns.given["mean"] is None and not paired:
        return None  # A column such as median_intensity holds single readings.
    if spreads:
        raise ValueError(
            f"A {kind} is fitted with its {' or '.join(_SPREADS[kind])}, but {centres[0]!r} comes "
            f"with its {spreads[0].kind}. If the table means one of those, say so with `caption`, "
            f"such as {_EXAMPLES}."
        )
    what = {"mean": "standard deviation", "median": "pair of quartiles"}.get(kind, "geometric SD")
    raise _needs(centres[0], what, "`sd`", columns)


def _spreads(
    columns: Columns, held: dict[str, Statistic], stated: Caption, around: Caption
) -> list[Spread]:
    table, caption = columns.table, stated.before(around)
    named = tuple(table.find(name, "sd") for name in listed(columns.given["sd"]))
    by_kind = {statistic.kind: heading for heading, statistic in reversed(held.items())}
    found = [
        Spread(statistic.kind, (heading,), statistic.level)
        for heading, statistic in held.items()
        if statistic.kind in (*_SPREADS["mean"], *_SPREADS["geometric mean"], *PAIRS)
    ]
    for kind, ends in _ENDS.items():
        if all(end in by_kind for end in ends):
            lower, upper = (by_kind[end] for end in ends)
            found = [spread for spread in found if spread.kind != kind]
            found.append(Spread(kind, (lower, upper), held[lower].level or held[upper].level))
    if named:
        own = statistic_in(named[0]) or Statistic("")
        kind = next((k for k, ends in _ENDS.items() if own.kind in ends), own.kind)
        kind = stated.spread or (kind if kind not in (*CENTRES, "n") else "") or around.spread
        if len(named) > (2 if kind in _ENDS else 1):
            raise ValueError(
                "`sd` may name two columns only if they are confidence limits or quartiles. Say "
                'which with `caption`, such as "mean (95% CI)" or "median (IQR)".'
            )
        found = [Spread(kind or "SD", named, own.level)]
    elif (
        stated.spread
        and len(found) == 1
        and (len(found[0].headings) == 1 or stated.spread in _ENDS)
    ):
        found = [found[0]._replace(kind=stated.spread)]
    return [
        spread._replace(
            level=stated.level or spread.level or around.level,
            percent=caption.percent or "%" in spread.headings[0],
        )
        for spread in found
    ]


def _needs(heading: str, what: str, argument: str, columns: Columns) -> ValueError:
    return ValueError(
        f"The values under {heading!r} need a {what}, and none of {columns.table.headings} is "
        f"known to be one. Pass {argument}, or pass `value` if they are single readings."
    )


def _require_one_unit(mean: str, spread: str) -> None:
    if spread.startswith(f"{mean}: "):
        return
    advice = "or pass `mean` to take the columns as they are."
    if "%" in spread and "%" not in mean:
        raise ValueError(
            f"{spread!r} is a percentage, and {mean!r} is not. If it is a share of the mean, pass "
            f'`caption="mean (CV%)"`; {advice}'
        )
    units = {unit_in(h) for h in (mean, spread) if not statistic_in(unit_in(h))}
    if len({unit for unit in units if unit and not read_caption(unit).n}) > 1:
        raise ValueError(f"{mean!r} and {spread!r} have different units. Convert one, {advice}")
