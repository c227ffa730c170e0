"""Several readings of one subject at one time, such as duplicate assays of a sample."""

import numpy as np

from jaxuq.data.assay import stand_in
from jaxuq.data.entries import Groups, combined, first_of_each
from jaxuq.data.table import Table

# Duplicates agree if half differ by under this share of their mean, and if the first is not
# higher or lower throughout: by over the second share and the third number of standard errors.
_USUAL_GAP, _LEAN, _LEAN_IN_ERRORS = 0.5, 0.05, 5.0
# Fewer repeats than this, if they are also a minority, are too few to judge.
_MANY = 8


def agree(value: np.ndarray, sample: np.ndarray) -> bool:
    """Whether repeated readings look like assays of one sample, and not like two observables."""
    first = first_of_each(sample)[sample]
    later = first != np.arange(len(sample))
    a, b = value[first[later]], value[later]
    gaps = (2 * (a - b) / np.maximum(abs(a) + abs(b), 1e-300))[(a != 0) | (b != 0)]
    if not gaps.size:
        return False
    leans = abs(gaps.mean()) > max(_LEAN, _LEAN_IN_ERRORS * gaps.std() / np.sqrt(gaps.size))
    return bool(np.median(abs(gaps)) < _USUAL_GAP and not leans)


def averaged(table: Table, groups: Groups, occasion: np.ndarray) -> Groups:
    """Count a subject's readings in one group, on one `occasion`, as one reading: their mean."""
    entries = groups.entries
    sample = combined(groups.group, groups.subject, occasion)
    count, first = np.bincount(sample), first_of_each(sample)
    under, over = entries.side < 0, entries.side > 0
    value = np.where(under, stand_in(entries.value), entries.value)
    many = np.count_nonzero(count > 1) >= min(_MANY, len(count) / 2)
    if count.max() == 1 or many and not agree(value, sample):
        return groups
    where = table.origins(np.sort(entries.row[first[count > 1]]))
    table.notes.append(f"Averaged a subject's repeated readings at one time: {where}.")
    mean = np.bincount(sample, value) / count
    lower, upper = np.full((2, len(count)), [[-np.inf], [np.inf]])
    np.maximum.at(lower, sample[under], entries.value[under])
    np.minimum.at(upper, sample[over], entries.value[over])
    side = (mean >= upper).astype(np.int8) - (mean < lower)
    entries = entries._replace(value=np.clip(mean, lower, upper)[sample], side=side[sample])
    kept, group = np.sort(first), groups.group[first]
    return groups._replace(
        entries=entries._make(part[kept] for part in entries),
        group=groups.group[kept],
        replicate=groups.replicate[kept],
        subject=groups.subject[kept],
        noise_share=np.bincount(group, 1 / count) / np.bincount(group),
    )


def refuse_repeats(table: Table, groups: Groups, subject: str | None) -> None:
    summarised = groups.centres is not None
    key = combined(groups.group, groups.replicate if summarised else groups.subject)
    first = first_of_each(key)[key]
    for index in np.flatnonzero(first != np.arange(len(key)))[:1]:
        here, there = (table.origin(groups.entries.row[i]) for i in (index, first[index]))
        advice = (
            "Tell them apart with `arm` or `replicate`"
            if summarised
            else f"If they are two subjects, pass {subject!r} to `ignore`"
        )
        if table.doses_so_far is not None:
            advice += ". If they are two observables or two periods, pass `observable` or `arm`"
        elif not summarised:
            advice += ". If they are duplicate assays, head the columns ID, TIME and DV"
        raise ValueError(
            f"The table's {here} repeats {there}: both give "
            f"{groups.rows[groups.group[index]].label}"
            f"{'' if summarised else ' for one subject'}. {advice}."
        )
