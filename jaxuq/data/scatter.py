"""Pool readings whose actual times scatter about the nominal times of a study's schedule.

Each reading is then moved along the mean curve to its pool's time, so that the scatter adds
neither bias nor spread, to first order.
"""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxuq.data.entries import combined, first_of_each

# The most that the log-times of one pool may vary: their SD, and a stray's distance from the rest.
_WIDEST, _FURTHEST_STRAY = 0.15, 0.2
# Two sets of readings are at different nominal times if more than this share of subjects gave both.
_IN_BOTH = 1 / 3
# Or, where no subject gave two readings, if their log-times differ by this and by this many SDs.
_APART, _APART_IN_SDS = 0.12, 4.5
# A cluster is tight if its width is at most this share of its distance from any other time.
_TIGHT = 0.3
# It must also span under this share of its own time, or a tenth of that share of the study.
_BRIEF = 0.08
_FEWEST = 3


class Pools(NamedTuple):
    """For each reading, its pool's time, and how far from that the nominal time may be."""

    time: np.ndarray
    leeway: np.ndarray


def pool(times: np.ndarray, source: np.ndarray | None) -> Pools | None:
    """Pool one arm's readings, or give None if their times are as planned.

    The rows of `source` number each reading's subject, and its subject and observable together.
    It is None if the subjects are not known.
    """
    distinct, counts = np.unique(times, return_counts=True)
    if source is not None:
        samples = combined(np.searchsorted(distinct, times), source[0])
        counts = np.unique(times[first_of_each(samples)], return_counts=True)[1]
    if len(times) < _FEWEST or counts.min() > 1 and not _has_close_times(distinct):
        return None
    order = np.argsort(times, kind="stable")
    readings = _Sorted(times[order], None if source is None else source[1][order])
    spans = list(readings.spans(cautious=False))
    rare = np.mean(counts <= max(1, counts.max() / 4))
    many = len(distinct) >= (1.5 if readings.repeated else 2.5) * len(spans)
    if not (counts.min() == 1 and rare >= 0.3 and many and readings.are_pools(spans)):
        spans = list(readings.spans(cautious=True))
    pooled = [readings.times[span] for span in spans]
    scattered = np.array([each[0] != each[-1] for each in pooled])
    throughout = scattered.mean() >= 0.5
    # A few close times that several subjects share were planned so.
    if not (throughout or counts.min() == 1 and scattered.any()) or not readings.are_pools(spans):
        return None
    nominal = np.array([_nominal(each) for each in pooled])
    gaps = np.diff(nominal, prepend=-np.inf, append=np.inf)
    # Samples may all be late, so the model's time may lie some way outside a pool.
    least = np.minimum(_FURTHEST_STRAY * np.abs(nominal), np.minimum(gaps[1:], gaps[:-1]) / 4)
    relative = np.median([each.std() / (abs(each.mean()) or 1) for each in pooled])
    least = np.maximum(least, 4 * relative * np.abs(nominal)) * (scattered | throughout)
    found = np.empty((2, len(times)))
    for span, each, time, leeway in zip(spans, pooled, nominal, least, strict=True):
        furthest = np.abs(each - time).max() + np.ptp(each) / 2
        found[:, order[span]] = [[time], [max(furthest, leeway)]]
    return Pools(*found)


def _has_close_times(distinct: np.ndarray) -> bool:
    """Whether any two are far nearer each other than one is to its other neighbour."""
    gaps = np.diff(distinct)
    return bool(np.any(np.minimum(gaps[1:], gaps[:-1]) < _TIGHT * np.maximum(gaps[1:], gaps[:-1])))


class _Sorted:
    """Readings in order of time, in a tree that joins neighbouring times by Ward's criterion."""

    def __init__(self, times: np.ndarray, source: np.ndarray | None) -> None:
        self.times, self.source = times, source
        self.repeated = source is not None and len(np.unique(source)) < len(source)
        self.first = int(np.searchsorted(times, 0, "right"))
        self.logs = np.log(np.where(times > 0, times, 1))
        starts = self.first + np.unique(times[self.first :], return_index=True)[1]
        self.cuts = _ward(self.logs[starts].tolist(), [*starts.tolist(), len(times)])

    def spans(self, *, cautious: bool) -> Iterator[slice]:
        """Go down the tree to the largest sets of readings that can share a nominal time.

        If `cautious`, a set must be a tight cluster, or one planned time with a few strays.
        """
        yield from self._before_the_start()
        stack = [(self.first, len(self.times))] * (self.first < len(self.times))
        while stack:
            start, stop = stack.pop()
            cut = self.cuts.get((start, stop))
            if cut is not None and self._differ(start, cut, stop, cautious):
                stack += [(cut, stop), (start, cut)]
            else:
                yield slice(start, stop)

    def _before_the_start(self) -> Iterator[slice]:
        """Readings at or before time 0 are one baseline, unless subjects gave several."""
        starts = np.unique(self.times[: self.first], return_index=True)[1].tolist()
        once = self.source is None or len(np.unique(self.source[: self.first])) == self.first
        if once and len(starts) > self.first / 4 and len(starts) > 2:
            starts = [0]
        yield from map(slice, starts, [*starts[1:], self.first])

    def _differ(self, start: int, cut: int, stop: int, cautious: bool) -> bool:
        logs, left, right = self.logs[start:stop], self.logs[start:cut], self.logs[cut:stop]
        if logs.std() > _WIDEST:
            return True
        fewer = min(len(left), len(right))
        if self.source is not None:
            sides = np.unique(self.source[start:cut]), np.unique(self.source[cut:stop])
            if len(np.intersect1d(*sides, True)) > _IN_BOTH * min(map(len, sides)):
                return True
        if cautious:
            before = self.times[start - 1] if start > self.first else 0
            after = self.times[stop] if stop < len(self.times) else np.inf
            first, last = self.times[[start, stop - 1]]
            tight = last - first <= _TIGHT * min(first - before, after - last)
            tight &= np.ptp(logs) < _BRIEF or last - first < _BRIEF * self.times[-1] / 10
            if tight or self.source is None:
                return not tight or np.ptp(logs) > _FURTHEST_STRAY
            values, counts = np.unique(logs, return_counts=True)
            planned = values[counts >= max(2, counts.max() / 4)]
            return len(planned) != 1 or np.abs(logs - planned).max() > _FURTHEST_STRAY
        within = np.sqrt((len(left) * left.var() + len(right) * right.var()) / len(logs))
        far = right.mean() - left.mean() > max(_APART, _APART_IN_SDS * within)
        return not self.repeated and far and fewer >= max(_FEWEST, len(logs) / 4)

    def are_pools(self, spans: list[slice]) -> bool:
        """Whether most readings are in pools. With no subjects, those must stand well apart."""
        sizes = np.array([span.stop - span.start for span in spans])
        sound = sizes >= (2 if self.repeated else _FEWEST)
        if self.source is None:
            centres, sds = np.array([(self.times[s].mean(), self.times[s].std()) for s in spans]).T
            gaps = np.diff(centres, prepend=-np.inf, append=np.inf)
            sound &= (np.minimum(gaps[1:], gaps[:-1]) > 5 * sds) & (len(spans) > 1)
        return sizes @ sound >= 0.7 * sizes.sum()


def _ward(means: list[float], edges: list[int]) -> dict[tuple[int, int], int]:
    """Join neighbouring runs, cheapest first. For each joined run, say where it parts in two."""
    runs = {a: (b, mean) for a, b, mean in zip(edges, edges[1:], means, strict=False)}
    before, cuts = dict(zip(edges[1:], edges, strict=False)), {}

    def offer(start: int) -> tuple[float, int, int, int]:
        cut, left = runs[start]
        stop, right = runs[cut]
        return (cut - start) * (stop - cut) / (stop - start) * (right - left) ** 2, start, cut, stop

    heap = sorted(map(offer, edges[:-2]))
    while heap:
        _, start, cut, stop = heapq.heappop(heap)
        if runs.get(start, (None,))[0] != cut or runs[cut][0] != stop:
            continue
        total = (cut - start) * runs[start][1] + (stop - cut) * runs.pop(cut)[1]
        runs[start], before[stop], cuts[start, stop] = (stop, total / (stop - start)), start, cut
        if start in before:
            heapq.heappush(heap, offer(before[start]))
        if stop in runs:
            heapq.heappush(heap, offer(start))
    return cuts


def _nominal(times: np.ndarray) -> float:
    """The time of most readings, or else the roundest number that could be the middle of these."""
    values, counts = np.unique(times, return_counts=True)
    if counts.max() >= max(len(times) / 2, 2) or len(values) == 1:
        return float(values[counts.argmax()])
    if times[-1] <= 0:
        return 0.0 if times[-1] + np.ptp(times) >= 0 else -_nominal(-times[::-1])
    middle, error = times.mean(), 3 * times.std() / np.sqrt(len(times) - 1)
    decade = 10 ** np.floor(np.log10(middle))
    steps = np.outer(decade * 0.1 ** np.arange(6), [1, 0.5]).ravel()
    # Schedules of more than 10 hours run in multiples of 12, 6 or 2 more often than of 10.
    steps = np.append([12, 6, 2], steps[steps <= 1]) if middle > 11 else steps
    near = np.round(middle / steps) * steps
    return float(f"{next(iter(near[np.abs(near - middle) <= error]), middle):.7g}")


def slopes(times: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Along one curve, the rate of change of the log-mean, or else of the mean, at each time.

    The first row is for the logarithm, which an exponential decay follows exactly. The second is
    used only if some mean is negative.
    """
    from scipy.interpolate import PchipInterpolator

    found, signed = np.zeros((2, len(times))), bool(np.any(means < 0))
    used = np.flatnonzero(signed | (means > 0))
    used = used[np.unique(times[used], return_index=True)[1]]
    if len(used) > 1:
        values = means[used] if signed else np.log(means[used])
        found[int(signed), used] = PchipInterpolator(times[used], values)(times[used], 1)
    return found
