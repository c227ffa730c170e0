"""Turn a `Summary` into the statistics that a population is fitted to."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from jaxuq._arrays import library
from jaxuq.data.columns import Column, select
from jaxuq.data.summary import Summary
from jaxuq.reference.statistics import LEAST_VARIANCE, MOST_CORRELATION, Statistics

# A published quantile or fraction is smoothed over this many SDs, so that it has a derivative.
_PUBLISHED_WIDTH = 0.1


class FromReadings(NamedTuple):
    """Statistics that single readings add to the summary's, and who was behind each readout."""

    pairs: Any
    correlation: Any
    edge_of: Any
    edge: Any
    width: Any
    share: Any
    members: Any
    """For each set of subjects with the same readouts, which readouts those are."""
    subjects: Any
    """How many subjects each set has."""


def labels_of(summary: Summary, statistics: Statistics) -> list[str]:
    """What each statistic is, but for the means that were not measured. Eager only."""
    pairs, edges = np.asarray(statistics.pairs).T.tolist(), np.asarray(statistics.edge).tolist()
    columns = [
        *(column for column in summary.columns if column.kind in ("mean", "variance")),
        *(Column("correlation", a, b) for a, b in pairs),
        *map(lambda g, e: Column("fraction", g, g, e), statistics.edge_of.tolist(), edges),
    ]
    names = summary.fitted_names
    return [column.label(names).replace("fraction above", "share below") for column in columns]


def labelled(summary: Summary, values: np.ndarray) -> np.ndarray:
    """Of one value for each statistic, those that `labels_of` names."""
    return np.append(values[select(summary.columns, "mean")[1]], values[summary.mean.size :])


def statistics_of(
    summary: Summary,
    arms: Any,
    observables: Any,
    model_error: Any,
    extra: FromReadings | None = None,
) -> Statistics:
    """For a `summary` that is aligned with a model, whose relative error is `model_error`.

    `arms` and `observables` number those of each readout.
    """
    xp = library(summary.mean)
    size, dtype = summary.mean.size, summary.mean.dtype
    of_variance, varied, _ = select(summary.columns, "variance")
    of_pair, *pairs = select(summary.columns, "correlation")
    of_edge, edge_of, _ = select(summary.columns, "quantile", "fraction")
    spread = summary.sd > 0
    scale = xp.where(spread, summary.sd, summary.of_means(summary.sigma, 1) * xp.sqrt(summary.n))
    above = np.array([summary.columns[i].kind == "fraction" for i in of_edge], bool)
    published = (
        xp.asarray(np.stack(pairs)),
        summary.target[of_pair],
        xp.asarray(edge_of),
        summary.threshold[of_edge],
        _PUBLISHED_WIDTH
        * _sd_near(summary.threshold[of_edge], summary.mean[edge_of], scale[edge_of]),
        xp.where(above, 1 - summary.target[of_edge], summary.target[of_edge]),
    )
    if extra is not None:
        published = tuple(xp.concatenate(two, -1) for two in zip(published, extra, strict=False))
    pairs, correlation, edge_of, edge, width, share = published

    first = xp.concatenate([xp.arange(size), varied, pairs[0], edge_of])
    second = xp.concatenate([xp.arange(size), varied, pairs[1], edge_of])
    count = xp.minimum(summary.n[first], summary.n[second])
    known = None
    if extra is not None:
        members = (extra.members[:, first] & extra.members[:, second]).astype(dtype)
        known = (members.T * extra.subjects) @ members
        count = xp.diag(known)
    overlaps = _overlaps(summary, xp.asarray(arms)[first], first, count, known)

    def on_our_scale(errors: Array) -> Float[Array, " m"]:
        of_means = summary.of_means(errors, 0) / summary.assay.if_log(
            1, xp.hypot(scale, summary.mean)
        )
        both = xp.concatenate([of_means, errors[of_variance] / scale[varied] ** 2])
        return xp.pad(both, (0, len(count) - len(both)))

    # Readings that are all equal, such as zeros at t = 0, fix a mean loosely and nothing else.
    silent = ~spread[varied] | (summary.n[varied] == 1)
    # Where there are only quantiles, the mean is a placeholder with an error too wide to count.
    unmeasured = summary.of_means(0 * summary.sigma, 1e6)
    guard = [
        xp.where(spread, 0.03, 1) * on_our_scale(summary.sigma)[:size] + model_error + unmeasured,
        xp.where(silent, 1e6, 0),
        0 * correlation,
        xp.where(spread[edge_of], 0.5 / summary.n[edge_of], 1e6),
    ]
    guard = xp.concatenate(guard).astype(dtype)
    if summary.model_error is not None:
        # As in `Summary.total_sigma`, on the statistics' scales.
        factors = [
            scale / summary.assay.if_log(1, xp.hypot(scale, summary.mean)),
            xp.ones(varied.size),
        ]
        factors = xp.concatenate([*factors, xp.full(len(first) - size - varied.size, 0.5)])
        guard = xp.hypot(guard, factors * (summary.model_error / scale)[first]).astype(dtype)
    # Fisher's z has about this error, and a share at most half of it.
    of_extras = xp.where(xp.arange(len(count)) >= size + varied.size, count**-0.5, 0)
    observed = [
        summary.assay.if_log(summary.mean, xp.arcsinh(summary.mean / scale)),
        xp.full(varied.size, LEAST_VARIANCE, dtype),
        xp.arctanh(MOST_CORRELATION * correlation),
        share,
    ]
    position = xp.arange(size) if summary.position is None else summary.position
    return Statistics(
        position=position,
        mean=summary.mean,
        scale=scale,
        assay=summary.assay,
        observable=observables,
        varied=xp.asarray(varied),
        pairs=pairs,
        edge_of=edge_of,
        edge=edge,
        width=width,
        counted=xp.arange(len(edge)) < len(of_edge),
        errors=on_our_scale(summary.sigma) + guard + of_extras,
        observed=xp.concatenate(observed),
        count=count,
        floor=on_our_scale(
            0 * summary.sigma if summary.least_sigma is None else summary.least_sigma
        ),
        guard=guard,
        overlaps=overlaps,
    )


def _sd_near(edge: Any, mean: Any, sd: Any) -> Any:
    """The scale on which readings vary near `edge`: for a lognormal law, edge times the log-SD."""
    xp = library(edge)
    log_sd = xp.sqrt(xp.log1p((sd / xp.maximum(abs(mean), sd / 10)) ** 2))
    return xp.where(edge * xp.sign(mean) > 0, xp.clip(abs(edge) * log_sd, sd / 50, sd), sd)


def _overlaps(
    summary: Summary, arm: Any, readout: Any, count: Any, known: Any
) -> Float[Array, "designs m m"]:
    """From each statistic's arm, readout and count, and the overlaps `known` from readings."""
    xp = library(count)
    # With the same individuals, a smaller group is part of a larger one in its arm.
    same = xp.minimum(count, count[:, None]) * (arm == arm[:, None])
    if known is None:
        # Readouts that have a published correlation come from the same individuals.
        group = np.arange(summary.mean.size)
        for a, b in zip(*select(summary.columns, "correlation")[1:], strict=True):
            group[group == group[b]] = group[a]
        group = xp.asarray(group)[readout]
        designs = xp.minimum(count, count[:, None]) * (group == group[:, None]), same
    else:
        designs = known, same
    certain = False if known is not None and summary.linked else summary.same_subjects
    designs = designs if certain is None else [designs[certain]]
    return xp.stack(designs) / xp.sqrt(count * count[:, None])


def groupings(summary: Summary, table: Any) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Each readout's arm and observable as numbers, and the observables' names.

    They come from the data's rows, or else from the model's `table` of readouts.
    """
    size = summary.mean.shape[-1]
    arms = names = (None,) * size
    if summary.rows is not None:
        arms, names = zip(*((row.arm, row.name) for row in summary.rows), strict=True)
    elif table is not None and len(table.names) == size:
        arms, names = table.arms, table.names
    return _numbered(arms), _numbered(names), [name or "value" for name in dict.fromkeys(names)]


def _numbered(labels: Any) -> np.ndarray:
    numbers = {label: number for number, label in enumerate(dict.fromkeys(labels))}
    return np.array([numbers[label] for label in labels])
