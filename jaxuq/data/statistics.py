"""From grouped readings, or groups' means, to a summary."""

from collections import Counter
from collections.abc import Iterator
from itertools import combinations
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxuq.data.assay import stand_in
from jaxuq.data.columns import Column, Extras, expected_share
from jaxuq.data.entries import Groups, combined, first_of_each
from jaxuq.data.parts import Details, Influence, Readings
from jaxuq.data.summary import Summary

# The weight of all groups' kurtosis in each one's, in readings.
_KURTOSIS_PRIOR = 50
# The weight of all groups' scatter between replicates in each one's, in degrees of freedom.
_SCATTER_PRIOR = 4
_QUARTILE_IN_SDS = 0.6745


class _Cells(NamedTuple):
    """Each replicate of each group. The variance is NaN where it is not known."""

    group: np.ndarray
    n: np.ndarray
    mean: np.ndarray
    variance: np.ndarray


class _Extra(NamedTuple):
    """A further column, the entries behind it, and how far each pulls it from its target."""

    column: Column
    threshold: float
    target: float
    entries: np.ndarray
    pulls: np.ndarray


def _ratio(numerator: Any, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, np.zeros(len(denominator)), where=denominator > 0)


def _censored(groups: Groups, notes: list[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The values once each group's strictest limits apply to all of it, and those limits."""
    value, side, group = groups.entries.value, groups.entries.side, groups.group
    lower, upper = np.full((2, len(groups.rows)), [[-np.inf], [np.inf]])
    np.maximum.at(lower, group[side < 0], value[side < 0])
    np.minimum.at(upper, group[side > 0], value[side > 0])
    for index in np.flatnonzero(lower > upper)[:1]:
        row = groups.rows[index]
        raise ValueError(f"The group from {row.origin} ({row.label}) has limits that cross.")
    under, over = (side < 0) | (value < lower[group]), (side > 0) | (value > upper[group])
    if count := np.count_nonzero(under | over):
        notes.append(f"{count:,} values lie beyond a limit, which the model's readings get too.")
    return np.where(under, stand_in(lower)[group], np.minimum(value, upper[group])), lower, upper


def summarise(
    groups: Groups,
    levels: tuple[list[float], list[float], bool],
    notes: list[str],
    **options: Any,
) -> Summary:
    """`levels` holds the quantiles, the thresholds, and whether to fit correlations."""
    value, lower, upper = _censored(groups, notes)
    group, entries, summarised = groups.group, groups.entries, groups.centres is not None
    medians, logged = (groups.centres == kind for kind in ("median", "geometric mean"))
    if entries.side.any() and np.any(logged):
        raise ValueError("Means beyond a limit cannot be read with geometric means. Pass `value`.")
    cell = combined(group, groups.replicate)
    if summarised:
        single = (entries.n == 1) & (entries.sd == 0) | (entries.side != 0)
        cells = _Cells(group, entries.n, value, np.where(single, np.nan, entries.sd**2))
    else:
        # Replicates of one reading each are only the readings' own numbers.
        lone = np.bincount(group[first_of_each(cell)]) == np.bincount(group)
        cell = combined(group, np.where(lone[group], 0, groups.replicate))
        cells = _cells_of(value, group, cell)
    n = np.bincount(cells.group, cells.n)
    mean = np.bincount(cells.group, cells.n * cells.mean) / n
    dof = np.where(np.isnan(cells.variance), 0, np.maximum(cells.n - 1, 1e-9))
    known = np.bincount(cells.group, dof)
    variance = _ratio(np.bincount(cells.group, dof * np.nan_to_num(cells.variance)), known)
    extras, kurtosis, deviation = [], np.zeros(len(n)), value
    if not summarised:
        deviation = value - cells.mean[cell]
        kurtosis = _kurtosis(deviation, group, n)
        extras = list(_extras(groups, value, deviation, lower, upper, *levels))
    columns = [(e.column, e.threshold, e.target, len(e.entries)) for e in extras]
    if np.any(medians):
        columns, rough = _quartiles(groups)
        variance = np.where(medians, rough**2, variance)
    kinds, *arrays = zip(*columns, strict=True) if columns else ((),)
    details = Details(
        rows=groups.rows,
        notes=tuple(notes),
        kurtosis=kurtosis,
        limits=(lower, upper) if entries.side.any() else None,
        extras=Extras(kinds, *np.array(arrays, float)) if columns else None,
        spread_known=known > 0,
        mean_known=np.logical_not(medians),
        logged=logged,
        noise_share=groups.noise_share,
        drift=groups.drift,
    )
    summary = Summary(mean, np.sqrt(variance), n, **options, _details=details)
    of_variance = np.full(len(n), -1)
    for index, column in enumerate(summary.columns):
        if column.kind == "variance":
            of_variance[column.group] = index
    start = len(summary.columns) - len(extras)
    if len(cells.n) > len(n):
        parts = [(cells.group, cells.mean, cells.n)]
        usable = (of_variance[cells.group] >= 0) & (dof > 0)
        parts.append((of_variance[cells.group][usable], cells.variance[usable], cells.n[usable]))
        for index, extra in enumerate(extras, start):
            part = _cells_of(extra.pulls, 0 * extra.entries + index, combined(cell[extra.entries]))
            parts.append((part.group, part.mean, part.n))
        summary = _with_replicate_errors(summary, *map(np.concatenate, zip(*parts, strict=True)))
    if summarised:
        return summary
    varied = np.flatnonzero(of_variance[group] >= 0)
    squares = deviation**2 - (np.bincount(group, deviation**2) / n)[group]
    # Two readings lie equally far from their mean, and what is left of that is rounding.
    squares[np.abs(squares) < 1e-9 * variance[group]] = 0
    pulls = [
        (group, groups.subject, deviation),
        (of_variance[group[varied]], groups.subject[varied], squares[varied]),
        *(
            (0 * extra.entries + index, groups.subject[extra.entries], extra.pulls)
            for index, extra in enumerate(extras, start)
        ),
    ]
    influence = _influence(*map(np.concatenate, zip(*pulls, strict=True)))
    # Replicates are moved onto one mean, since the variances are those within them.
    beyond = (value < lower[group]) | (value >= upper[group])
    value = np.where(beyond, value, mean[group] + deviation)
    readings = jax.device_put(Readings(value, *np.array([group, groups.subject], np.int32)))  # pyright: ignore[reportArgumentType]
    summary = summary._replace(influence=influence, readings=readings, linked=groups.linked)
    return summary._replace(same_subjects=_same_subjects(groups)) if groups.linked else summary


def _quartiles(groups: Groups) -> tuple[list[tuple[Column, float, float, float]], np.ndarray]:
    """The columns of the groups that have medians, and for each group an SD to set the scale."""
    entries, first = groups.entries, first_of_each(groups.group)
    if len(first) < len(groups.group):
        raise ValueError("Medians of replicates cannot be pooled. Pass the replicates as `arm`.")
    values = np.stack([entries.lower, entries.value, entries.upper], 1)[first]
    # A quartile that equals its median is a tie, and a zero under positive readings is a limit.
    positive = not np.any(values < 0)
    values[:, ::2][(values[:, ::2] == values[:, 1:2]) | (values[:, ::2] == 0) & positive] = np.nan
    gaps, size = np.abs(values[:, ::2] - values[:, 1:2]), np.abs(values[:, 1])
    known = np.isfinite(gaps).any(1)
    if not known.any():
        raise ValueError("No median in the table has a quartile that differs from it.")
    sd = _ratio(np.nansum(gaps, 1), np.isfinite(gaps).sum(1)) / _QUARTILE_IN_SDS
    like_others = size * np.median(_ratio(sd, size)[known]) if positive else np.median(sd[known])
    n = entries.n[first]
    columns = [
        (Column("quantile", group, group, level), value, expected_share(level, n[group]), n[group])
        for group in np.flatnonzero(groups.centres == "median").tolist()
        for level, value in zip((0.25, 0.5, 0.75), values[group], strict=True)
        if np.isfinite(value)
    ]
    return columns, np.where(known, sd, like_others)


def _same_subjects(groups: Groups) -> bool | None:
    """Whether every subject gave all the readouts of its arm, or just one. None if it is mixed."""
    arms = Counter(row.arm for row in groups.rows)
    of_arm = np.array([arms[row.arm] for row in groups.rows])[groups.group]
    given = np.bincount(groups.subject)[groups.subject]
    return False if given.max() == 1 else True if np.all(given == of_arm) else None


def _cells_of(value: np.ndarray, group: np.ndarray, cell: np.ndarray) -> _Cells:
    n, first = np.bincount(cell), first_of_each(cell)
    # Equal readings must give a variance of exactly zero.
    mean = value[first] + np.bincount(cell, value - value[first][cell]) / n
    variance = _ratio(np.bincount(cell, (value - mean[cell]) ** 2), n - 1)
    return _Cells(group[first], n.astype(float), mean, np.where(n > 1, variance, np.nan))


def _kurtosis(deviation: np.ndarray, group: np.ndarray, n: np.ndarray) -> np.ndarray:
    """The excess over what a normal sample of that size gives, drawn towards that of all groups."""
    squares = deviation**2
    second = np.bincount(group, squares) / n
    own = np.bincount(group, _ratio(squares, second[group]) ** 2) / n - 3 * (n - 1) / (n + 1)
    weight = np.where(second > 0, np.maximum(n - 3, 0), 0)
    pooled = weight @ own / (weight.sum() + _KURTOSIS_PRIOR)
    return np.maximum((weight * own + _KURTOSIS_PRIOR * pooled) / (weight + _KURTOSIS_PRIOR), -1.5)


def _extras(
    groups: Groups,
    value: np.ndarray,
    deviation: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    quantiles: list[float],
    thresholds: list[float],
    correlations: bool,
) -> Iterator[_Extra]:
    if not (quantiles or thresholds or correlations):
        return
    order = np.argsort(groups.group, kind="stable")
    members = np.split(order, np.cumsum(np.bincount(groups.group))[:-1])
    for level in quantiles:
        for index, entries in enumerate(members):
            threshold, share, below = _quantile(value[entries], level, lower[index], upper[index])
            column = Column("quantile", index, index, level)
            yield _Extra(column, threshold, share, entries, below - below.mean())
    for level in thresholds:
        for index, entries in enumerate(members):
            if not lower[index] <= level <= upper[index]:
                label = groups.rows[index].label
                raise ValueError(f"`above` has {level:g}, beyond the assay's limit for {label}.")
            above = (value[entries] > level) | (value[entries] == upper[index])
            column = Column("fraction", index, index, level)
            yield _Extra(column, level, above.mean(), entries, above - above.mean())
    if correlations:
        yield from _correlations(groups, deviation, members)


def _quantile(
    values: np.ndarray, level: float, lower: float, upper: float
) -> tuple[float, float, np.ndarray]:
    """A threshold near the quantile, the population's share below it, and which readings are."""
    threshold, n = float(np.quantile(values, level, method="weibull")), len(values)
    if threshold < lower or threshold >= upper:
        below = values <= stand_in(lower) if threshold < lower else values < upper
        return float(np.clip(threshold, lower, upper)), float(below.mean()), below
    # On average the k-th of n readings has k / (n + 1) of the population below it.
    ties = np.count_nonzero(values == threshold)
    rank = np.count_nonzero(values < threshold) + (ties + 1) / 2 if ties else level * (n + 1)
    return threshold, float(rank) / (n + 1), values <= threshold


def _correlations(groups: Groups, deviation: np.ndarray, members: list[Any]) -> list[_Extra]:
    """Between observables read from the same subjects at one time."""
    together: dict[Any, list[int]] = {}
    for index, row in enumerate(groups.rows):
        together.setdefault((row.arm, row.time), []).append(index)
    found = []
    for a, b in (pair for indices in together.values() for pair in combinations(indices, 2)):
        subjects = groups.subject[members[a]], groups.subject[members[b]]
        _, left, right = np.intersect1d(*subjects, assume_unique=True, return_indices=True)
        pairs = deviation[[members[a][left], members[b][right]]]
        if len(left) < 4 or not np.ptp(pairs, axis=1).all():
            continue
        scores = (pairs - pairs.mean(1, keepdims=True)) / pairs.std(1, keepdims=True)
        r = float(np.clip(scores.prod(0).mean(), -1, 1))
        pulls = scores.prod(0) - r * (scores**2).mean(0)
        found.append(_Extra(Column("correlation", a, b), 0.0, r, members[a][left], pulls))
    if not found:
        raise ValueError(
            "`correlations` needs two observables from at least 4 subjects at one time: either "
            "side by side in each row, or with a `subject` column."
        )
    return found


def _with_replicate_errors(
    summary: Summary, column: np.ndarray, estimate: np.ndarray, n: np.ndarray
) -> Summary:
    """Raise each standard error to what the scatter of the replicates' `estimate`s implies."""
    target, size = np.asarray(summary.target, float), len(summary.columns)
    assert summary.rows is not None and summary.least_sigma is not None
    kinds = [(c.kind, summary.rows[c.group].name) for c in summary.columns]
    family = np.array(list(map({kind: i for i, kind in enumerate(set(kinds))}.get, kinds)))
    scale = np.where([c.kind in ("mean", "variance") for c in summary.columns], target, 1)
    scale[: summary.mean.size] = summary.assay.if_log(1, scale[: summary.mean.size])
    # Means that change sign have no relative error.
    scale = np.where((np.bincount(family, scale < 0) > 0)[family], 1, scale)
    count = np.bincount(column, minlength=size)
    centre = _ratio(np.bincount(column, estimate, size), count)
    squares = _ratio(np.bincount(column, (estimate - centre[column]) ** 2, size), scale**2)
    dof = np.where(scale > 0, np.maximum(count - 1, 0), 0)
    total = np.bincount(family, dof)
    pooled = _ratio(np.bincount(family, squares) * (1 + _ratio(2, total)), total)[family]
    scatter = (squares + _SCATTER_PRIOR * pooled) / (dof + _SCATTER_PRIOR)
    share = _ratio(np.bincount(column, n**2, size), np.bincount(column, n, size) ** 2)
    least = np.maximum(summary.least_sigma, scale * np.sqrt(scatter * share))
    sigma, least = jax.device_put([np.maximum(summary.sigma, least), least])
    return summary._replace(sigma=sigma, least_sigma=least)


def _influence(column: np.ndarray, subject: np.ndarray, pull: np.ndarray) -> Influence | None:
    norms = np.sqrt(np.bincount(column, pull**2))[column]
    kept = norms > 0
    if not kept.any():
        return None
    arrays = column[kept].astype(np.int32), subject[kept].astype(np.int32), pull[kept] / norms[kept]
    columns, subjects, values = jax.device_put(arrays)
    return Influence(columns, subjects, values, int(subject.max()) + 1)
