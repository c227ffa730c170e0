"""Read a table of measurements."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxuq._checks import as_count, as_scalar
from jaxuq.data.columns import as_level
from jaxuq.data.groups import find_groups
from jaxuq.data.headings import Columns, listed, named_columns
from jaxuq.data.layout import find_layout, is_known
from jaxuq.data.nonmem import keep_observations
from jaxuq.data.pkdb import assign_roles, is_pkdb
from jaxuq.data.published import as_caption
from jaxuq.data.statistics import summarise
from jaxuq.data.summary import Summary
from jaxuq.data.table import Table, simplified
from jaxuq.data.text import load
from jaxuq.models.readouts import arm_name

Names = str | Sequence[str]
PerObservable = float | Mapping[str, float]


def read_measurements(
    table: Any,
    *,
    sheet: str | int | None = None,
    caption: str | None = None,
    time: str | None = None,
    value: Names | Mapping[str, Names] | None = None,
    observable: str | Mapping[str, Any] | None = None,
    arm: Names | Mapping[Any, Names] | None = None,
    subject: str | None = None,
    replicate: str | None = None,
    mean: str | None = None,
    sd: Names | None = None,
    n: str | int | None = None,
    where: Mapping[str, Any] | None = None,
    ignore: Names | None = None,
    noise: PerObservable | None = None,
    relative_noise: PerObservable | None = None,
    same_subjects: bool | None = None,
    error_floor: float | tuple[float, float] = 0.0,
    variances: bool = True,
    quantiles: float | Sequence[float] | None = None,
    above: float | Sequence[float] | None = None,
    correlations: bool = False,
    lower_limit: float | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> Summary:
    """Summarise a CSV file, an Excel sheet or a DataFrame of readings, or of published summaries.

    Columns with the usual headings are found unaided, and the arguments from `time` to `n` name
    the others. Whatever is left out is listed in the summary's `notes`. NONMEM's and PK-DB's
    layouts are recognised. Eager only.

    Args:
        sheet: its name or position, if several sheets of a workbook hold tables.
        caption: what the numbers are, if the table does not say: "mean ± SD", "mean ± SEM",
            "mean (95% CI)", "geometric mean (CV%)", "median (IQR)" and the like.
        time: the column of times. With a unit, as in "time (min)", they are converted to it.
        value: the column of readings, or one for each observable. A dictionary gives each
            observable's name with its column, or with several that hold one subject each.
        observable: the column that says what each row measured. Or a dictionary of the observables
            to keep, with each one's label in that column: `{"parent": 1, "effect": 2}`.
        arm: the columns that tell study arms apart. `Arms` gives each arm its model. If each arm
            has its own column of values, a dictionary of them: `{10: "10 mg", 50: "50 mg"}`.
        subject: the column that ties one individual's readings together.
        replicate: the column of repeated experiments, whose scatter then sets the error bars.
        sd: the column of spreads beside `mean`, or two for confidence limits or quartiles.
        n: the column of counts beside `mean` and `sd`, or the one count.
        where: the value, or the values, that the rows to keep have in each of some columns.
        ignore: columns to pool across.
        noise, relative_noise: as in `Summary`; a dictionary gives each observable its own.
        same_subjects: as in `Summary`, for a table with no `subject` column.
        error_floor, variances: as in `Summary`.
        quantiles: probabilities whose quantiles are fitted too.
        above: thresholds; the fraction of readings above each is fitted too.
        correlations: whether to fit those between observables at each time.
        lower_limit: the limit meant by cells such as BLQ. A cell such as <0.05 gives its own.
        decimal: "." or ",", where the cells leave it open.
    """
    given = {
        "time": time,
        "value": value,
        "observable": None if isinstance(observable, Mapping) else observable,
        "arm": arm,
        "subject": subject,
        "replicate": replicate,
        "mean": mean,
        "sd": sd,
        "n": n if n is None or isinstance(n, str) else as_count(n, "n"),
        "ignore": ignore,
    }
    if isinstance(arm, Mapping):
        if value is not None or mean is not None:
            raise ValueError(
                "As a dictionary, `arm` names the values: leave out `value` and `mean`."
            )
        given |= {"arm": [], "value": {arm_name(key): columns for key, columns in arm.items()}}
    named = {simplified(name) for _, name in named_columns(given)}
    cells = load(table, lambda cell: simplified(cell) in named or is_known(cell), encoding, sheet)
    renamed = observable if isinstance(observable, Mapping) else None
    given["observable"] = (
        keep_observations(cells, given, decimal, renamed is not None) or given["observable"]
    )
    cells.select(where)
    lone = assign_roles(cells, given, renamed is not None) if is_pkdb(cells) else None
    if renamed is not None:
        given["observable"] = _rename_observables(cells, given, renamed)
    filtered = [cells.find(name, "where") for name in where or ()]
    layout = find_layout(cells, given, filtered, as_caption(caption))
    if lone is not None and not layout.named_by_user:
        layout.measured[0].name = lone
    levels = (
        sorted({as_level(level, "quantiles") for level in listed(quantiles)}),
        sorted({as_level(level, "above") for level in listed(above)}),
        bool(correlations),
    )
    if layout.summarised and any(levels):
        raise ValueError(
            "`quantiles`, `above` and `correlations` need single readings, but the table has "
            "means. Give published ones to `Summary`."
        )
    if not layout.summarised and (sd is not None or n is not None):
        raise ValueError("`sd` and `n` go with a column of means. Pass `mean` too.")
    if not layout.summarised and caption is not None:
        raise ValueError("`caption` describes summaries, but the table has none. Pass `mean` too.")
    limit = None if lower_limit is None else as_level(lower_limit, "lower_limit")
    groups = find_groups(cells, layout, given, decimal, limit)
    if groups.linked and same_subjects is not None and not layout.summarised:
        raise ValueError(
            f"The column {layout.subject!r} says who gave each reading, so leave out "
            "`same_subjects`. If it does not, pass the column to `ignore`."
        )
    if isinstance(arm, Mapping):
        rows = (row._replace(arm=row.name, name=None, binding=False) for row in groups.rows)
        groups = groups._replace(rows=tuple(rows))
    names = [row.name for row in groups.rows]
    return summarise(
        groups,
        levels,
        cells.notes,
        noise=_for_each(noise, "noise", names),
        relative_noise=_for_each(relative_noise, "relative_noise", names),
        same_subjects=same_subjects,
        error_floor=error_floor,
        variances=variances,
    )


def _rename_observables(table: Table, given: dict[str, Any], labels: Mapping[str, Any]) -> str:
    """Keep the rows of the observables that have these labels, and give them their new names."""
    heading = Columns(table, given).take("observable")
    if heading is None or not labels:
        raise ValueError(
            "As a dictionary, `observable` gives labels in a column such as DVID or analyte, but "
            f"it is {labels} and the columns are {table.headings}."
        )
    names = np.full(len(table.frame), "", object)
    for name, label in labels.items():
        names[table.rows_with(heading, label, "observable")] = str(name)
    if left := np.count_nonzero(names == ""):
        table.notes.append(f"Left out {left:,} rows of other observables.")
    table.put(heading, names)
    table.keep(names != "")
    return heading


def _for_each(setting: PerObservable | None, argument: str, names: list[str | None]) -> Any:
    if not isinstance(setting, Mapping):
        return None if setting is None else as_scalar(setting, argument)
    if set(setting) != set(names):
        raise ValueError(
            f"`{argument}` is given for {list(setting)}, but the table's observables are "
            f"{list(dict.fromkeys(names))}."
        )
    return [setting[str(name)] for name in names]
