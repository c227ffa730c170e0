"""What single readings say beyond means and SDs: distributions, and ties between times."""

import numpy as np
from scipy.special import ndtr

from jaxuq.data.columns import select
from jaxuq.data.summary import Summary
from jaxuq.reference.measured import FromReadings

MOST_BINS, READINGS_PER_BIN = 12, 12
_MOST_EDGES, _MOST_PAIRS, _FEWEST_FOR_A_PAIR = 400, 200, 8
# A bin's edge is smoothed over this many of the readout's SDs.
_WIDTH = 0.2


def from_readings(summary: Summary) -> FromReadings | None:
    """None for a summary that has only means and SDs."""
    if summary.readings is None:
        return None
    value, readout, subject = (np.asarray(part) for part in summary.readings)
    order = np.argsort(readout, kind="stable")
    ends = np.cumsum(np.bincount(readout))[:-1]
    values, subjects = np.split(value[order].astype(float), ends), np.split(subject[order], ends)
    members, counts = _who(readout, subject, len(values))
    overlap = (members.T * counts) @ members
    pairs = _correlations(summary, values, subjects, overlap)
    return FromReadings._make([*pairs, *_shares(summary, values), members, counts])


def _who(readout: np.ndarray, subject: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct sets of readouts that subjects gave, and how many subjects gave each."""
    # A sum of random numbers names a set without a table of subjects by readouts.
    codes = np.zeros(subject.max() + 1, np.uint64)
    np.add.at(codes, subject, np.random.default_rng(0).integers(1, 2**63, size, np.uint64)[readout])
    kinds, kind, counts = np.unique(codes, return_inverse=True, return_counts=True)
    members = np.zeros((len(kinds), size), bool)
    members[kind[subject], readout] = True
    return members, counts.astype(float)


def _correlations(
    summary: Summary, values: list[np.ndarray], subjects: list[np.ndarray], overlap: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Between readouts that enough subjects both gave; if too many, those nearest in the table."""
    first, second = np.nonzero(np.triu(overlap >= _FEWEST_FOR_A_PAIR, 1))
    known = set(zip(*select(summary.columns, "correlation")[1:], strict=True))
    pairs, found = [], []
    for index in np.argsort(second - first, kind="stable")[:_MOST_PAIRS]:
        a, b = first[index], second[index]
        _, left, right = np.intersect1d(subjects[a], subjects[b], True, return_indices=True)
        both = np.stack([values[a][left], values[b][right]])
        if (a, b) not in known and np.ptp(both, axis=1).all():
            pairs.append((a, b))
            found.append(np.corrcoef(both)[0, 1])
    return np.array(pairs, int).reshape(-1, 2).T, np.array(found)


def _shares(summary: Summary, values: list[np.ndarray]) -> tuple[np.ndarray, ...]:
    """Smoothed distribution functions at quantiles, as columns: readout, edge, width, share."""
    most, assay, found = min(MOST_BINS, 1 + _MOST_EDGES // len(values)), summary.assay, []
    limits = np.full((2, len(values)), [[-np.inf], [np.inf]])
    limits = limits if assay.lower is None else np.array([assay.lower, assay.upper])
    for index, readings in enumerate(values):
        bins = min(most, len(readings) // READINGS_PER_BIN)
        if bins < 3:
            continue
        edges = np.unique(np.quantile(readings, np.arange(1, bins) / bins))
        low, high = np.quantile(readings, [0.16, 0.84])
        width = _WIDTH * (high - low) / 2
        # Near a limit the share would depend on the value that stands in for readings beyond it.
        clear = (edges > limits[0, index] + 3 * width) & (edges < limits[1, index] - 3 * width)
        for edge in edges[clear & (width > 0)]:
            found.append((index, edge, width, ndtr((edge - readings) / width).mean()))
    readout, *numbers = np.array(found).reshape(-1, 4).T
    return readout.astype(int), *numbers
