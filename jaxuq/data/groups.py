"""Sort a table's cells into groups, one for each arm, time and observable."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxuq.data import conversions, repeats, scatter
from jaxuq.data.entries import Entries, Groups, combined, first_of_each, read_entries
from jaxuq.data.layout import Layout
from jaxuq.data.matching import Row
from jaxuq.data.numbers import decimal_mark, numbers
from jaxuq.data.table import Table
from jaxuq.data.times import read_times
from jaxuq.data.unused import account_for_unused

# An actual time further than this share from its nominal one is on another clock, or a slip.
_FURTHEST_FROM_NOMINAL = 0.5


def find_groups(
    table: Table, layout: Layout, given: Mapping[str, Any], decimal: str | None, limit: float | None
) -> Groups:
    """Parse the cells and group them. `limit` is what cells such as BLQ lie under."""
    numeric = [
        heading
        for each in layout.measured
        for heading in (conversions.prepare(table, each) if each.centre else each.values)
    ]
    mark = decimal_mark(table, numeric, layout.time, decimal)
    entries = read_entries(table, layout.measured, mark, limit)
    row = entries.row
    name, names = entries.name, [each.name for each in layout.measured]
    if layout.observable is not None:
        codes, names = _required_labels(table, layout.observable, symbols=True)
        name = codes[row]
    arms = [_required_labels(table, heading) for heading in layout.arms]
    arm = combined(np.zeros(len(table.frame), int), *(codes for codes, _ in arms))[row]
    occasion = 0 * row if table.doses_so_far is None else table.doses_so_far[row]

    actual = np.zeros(len(row))
    if layout.time is not None:
        actual = read_times(table, layout.time, mark, given["time"])[row]
    replicate, subject = _who(table, layout, given, entries, arm, _ranks(actual), name, occasion)
    times, leeway = actual, 0 * actual
    if layout.actual_time is not None and not layout.summarised:
        actual = _actual_times(table, layout.actual_time, mark, row, times)
    elif layout.time is not None and not layout.summarised:
        times, leeway = _pooled(table, actual, arm, subject if layout.subject else None, name)

    group = combined(arm, _ranks(times), name)
    first = first_of_each(group)
    binding = layout.observable is not None or layout.named_by_user or len(names) > 1
    rows = tuple(
        Row(
            ", ".join(labels[codes[row[index]]] for codes, labels in arms) or None,
            float(times[index]) if layout.time else None,
            names[name[index]],
            table.origin(row[index]),
            binding,
            float(leeway[index]),
        )
        for index in first
    )
    centres = np.array([each.centre for each in layout.measured])[entries.name[first]]
    linked = layout.subject is not None
    groups = Groups(
        entries, group, replicate, subject, rows, linked, centres if layout.summarised else None
    )
    account_for_unused(table, layout, groups, name)
    if np.any(actual != times):
        groups = _moved(groups, actual, times, combined(arm, name), occasion)
    if not layout.summarised and (table.doses_so_far is not None or leeway.any()):
        # Pooling may put two of a subject's times together, which are then no duplicates.
        groups = repeats.averaged(table, groups, occasion * (leeway == 0))
    repeats.refuse_repeats(table, groups, layout.subject)
    return groups


def _ranks(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]


def _required_labels(
    table: Table, heading: str, *, symbols: bool = False
) -> tuple[np.ndarray, list[str]]:
    codes, labels = table.labels(heading, symbols=symbols)
    for index in np.flatnonzero(codes == labels.index(""))[:1]:
        raise table.error(index, heading, "which must be filled in, or passed to `ignore`")
    return codes, labels


def _who(
    table: Table,
    layout: Layout,
    given: Mapping[str, Any],
    entries: Entries,
    arm: np.ndarray,
    *sampled: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Each entry's replicate and subject. `sampled` holds its time, observable and occasion."""
    row = entries.row
    replicate = np.zeros(len(row), int)
    if layout.replicate is not None:
        replicate = combined(_required_labels(table, layout.replicate)[0][row])
    if layout.subject is None:
        return replicate, combined(row, entries.slot)
    subject = combined(arm, _required_labels(table, layout.subject)[0][row], entries.slot)
    # In NONMEM's layout an ID is one individual, so a column such as REP numbers its assays.
    in_nonmem = table.doses_so_far is not None and given["replicate"] is None
    if in_nonmem and replicate.any() and repeats.agree(entries.value, combined(subject, *sampled)):
        replicate = 0 * replicate
    return replicate, combined(arm, replicate, subject)


def _actual_times(
    table: Table, heading: str, mark: str, row: np.ndarray, nominal: np.ndarray
) -> np.ndarray:
    actual = numbers(table, heading, mark).value[row]
    near = np.abs(actual - nominal) <= _FURTHEST_FROM_NOMINAL * np.abs(nominal)
    if near[nominal != 0].sum() < 0.8 * np.count_nonzero(nominal):
        table.notes.append(f"Took the nominal times as they are, since {heading!r} is far off.")
        return nominal
    table.notes.append(
        f"Moved each reading along the mean curve from {heading!r} to its nominal time."
    )
    return np.where(near, actual, nominal)


def _pooled(
    table: Table, actual: np.ndarray, arm: np.ndarray, subject: np.ndarray | None, name: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    times, leeway = actual.copy(), 0 * actual
    source = None if subject is None else np.stack([subject, combined(subject, name)])
    for members in _members(arm):
        if pools := scatter.pool(actual[members], None if source is None else source[:, members]):
            times[members], leeway[members] = pools
    if leeway.any():
        nominal = np.unique(times)
        shown = ", ".join(f"{time:g}" for time in nominal[:20]) + " and more" * (len(nominal) > 20)
        table.notes.append(
            f"Pooled {len(np.unique(actual)):,} sampling times at {shown}, and moved each reading "
            "there along the mean curve."
        )
    return times, leeway


def _members(codes: np.ndarray) -> list[np.ndarray]:
    return np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])


def _moved(
    groups: Groups, actual: np.ndarray, times: np.ndarray, curve: np.ndarray, occasion: np.ndarray
) -> Groups:
    """Move the readings from their `actual` times to their groups'."""
    entries, group = groups.entries, groups.group
    size, first = np.bincount(group), first_of_each(group)
    doses = np.round(np.bincount(group, occasion) / size).astype(int)
    curves = _members(combined(curve[first], doses))  # A dose breaks a curve.
    value, when, drift = entries.value, np.bincount(group, actual) / size, np.zeros((2, len(size)))
    # Scatter itself raises the means of a convex curve, so the slopes are then found again.
    for at in (when, times[first]):
        mean = np.bincount(group, value) / size
        for members in curves:
            drift[:, members] = scatter.slopes(at[members], mean[members])
        drift *= times[first] != 0  # The curve's slope does not hold before the start.
        relative, absolute = drift[:, group] * (times - actual) * (entries.side == 0)
        value = entries.value * np.exp(relative) + absolute
    return groups._replace(entries=entries._replace(value=value), drift=drift)
