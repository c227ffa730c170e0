"""PK-DB's layout: a row for each group or individual, intervention, measurement and time."""

from typing import Any

import numpy as np

from jaxuq.data.headings import named_columns
from jaxuq.data.table import MISSING, Table, simplified

_WHAT = ("substance", "tissue", "measurement_type")
# They repeat what other columns say, or describe how the study was run and digitised.
_DESCRIPTIVE = ("label", "mean_pm", "comments", "comment", "method", "figure", "source", "image")


def is_pkdb(table: Table) -> bool:
    return {"measurement_type", "substance"} <= set(map(simplified, table.headings))


def assign_roles(table: Table, given: dict[str, Any], renamed: bool) -> str | None:
    """Fill in the roles that the user did not give.

    If there is one observable, and it is not to be `renamed`, give its name.
    """
    named = {simplified(name) for _, name in named_columns(given)}
    items = {simplified(h): h for h in table.headings if simplified(h) not in named}
    centres = [items[name] for name in ("mean", "median") if name in items]
    of_groups = sum((_filled(table, h) for h in centres), np.zeros(len(table.frame))) > 0
    if given["value"] is not None and "value" in named:
        table.keep(_filled(table, table.find("value", "value")))
    elif of_groups.any() and "value" in items:
        if count := np.count_nonzero(_filled(table, items["value"]) & ~of_groups):
            table.notes.append(f'Left out {count:,} readings of individuals: see `value="value"`.')
            table.keep(of_groups)
        table.used.append(items.pop("value"))
    if table.frame.empty:
        raise ValueError("The table has no readings of individuals under 'value'.")
    empty = [name for name, heading in items.items() if not _filled(table, heading).any()]
    table.used += [items.pop(name) for name in (*empty, *_DESCRIPTIVE) if name in items]

    # A row of units or a remark has no number, and says nothing about arms or observables.
    values = [h for h in table.headings if simplified(h) in ("mean", "median", "value")]
    is_data = np.zeros(len(table.frame), bool)
    for heading in values:
        is_data |= table.frame[heading].astype(str).str.contains(r"\d", na=False).to_numpy(bool)
    if given["arm"] is None:
        regimen = [items[name] for name in ("intervention", "interventions") if name in items]
        who = [items[name] for name in ("study", "group") if name in items]
        table.used += who
        given["arm"] = [h for h in who if len(np.unique(table.labels(h)[0][is_data])) > 1] + regimen
    if given["observable"] is not None:
        return None
    # A name is the substance, with the tissue and the type of measurement where they are needed.
    what, joined = [], np.full(len(table.frame), "")
    for heading in (items[name] for name in _WHAT if name in items):
        codes, labels = table.labels(heading)
        pairs = zip(joined, codes, strict=True)
        longer = np.array([f"{name}, {labels[code]}".strip(", ") for name, code in pairs])
        if not what or len(set(longer[is_data])) > len(set(joined[is_data])):
            what, joined = [*what, heading], longer
        table.used.append(heading)
    if len(set(joined[is_data])) < 2 and not renamed:
        return next(iter(joined[is_data].tolist()), None)
    given["observable"] = table.put(", ".join(what), joined)
    return None


def _filled(table: Table, heading: str) -> np.ndarray:
    codes, labels = table.labels(heading)
    return np.array([label.casefold() not in MISSING for label in labels])[codes]
