"""A result on screen, as text or as HTML. Eager only.

Its statistics are NumPy's, in float64, so that printing compiles nothing for a new number of nodes.
"""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from jaxuq.ensemble.ensemble import Ensemble

FEW_NODES = 100
# An input is at an edge if the outer `_EDGE` of its prior holds over `_CROWDED_EDGE` of the mass.
_EDGE = 0.05
_CROWDED_EDGE = 0.25
# It has not moved if its distribution function stays within this of the prior's.
_LEAST_SHIFT = 0.1
_MOST_OUTPUTS = 50


class TextTable(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def text(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join(
            "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
            for first, *rest in lines
        )

    def html(self) -> str:
        def line(cells: Sequence[str], tag: str) -> str:
            return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

        body = "".join(line(row, "td") for row in self.rows)
        return f"<table>{line(self.header, 'th')}{body}</table>"


class Report(NamedTuple):
    headline: str
    tables: Sequence[TextTable]
    notes: Sequence[str]

    def text(self) -> str:
        notes = "\n".join(f"* {note}" for note in self.notes)
        return "\n\n".join([self.headline, *(table.text() for table in self.tables), notes]).strip()

    def html(self) -> str:
        tables = "".join(table.html() for table in self.tables)
        notes = "".join(f"<li>{escape(note)}</li>" for note in self.notes)
        # The classes stop notebooks from reading dollar signs in names as mathematics.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p><b>{escape(self.headline)}</b></p>{tables}<ul>{notes}</ul></div>"
        )


def effective_nodes(weights: Float[Array, " n"]) -> float:
    return 1 / float(np.sum(np.asarray(weights, float) ** 2))


def few_nodes(ensemble: Ensemble, weights: Float[Array, " n"]) -> list[str]:
    """Doubts about the nodes that any result rests on."""
    found, ess, dropped = [], effective_nodes(weights), float(ensemble.dropped_mass)
    if ess < FEW_NODES:
        found.append(
            f"Only {ess:.0f} effective nodes carry the result, so its statistics are rough."
        )
    if dropped > 0:
        found.append(f"The model failed on {100 * dropped:.2g}% of the prior, which was dropped.")
    return found


def describe_inputs(ensemble: Ensemble, weights: Float[Array, " n"]) -> tuple[TextTable, list[str]]:
    """Each input beside its prior, and notes on those at an edge or not informed."""
    ok = np.asarray(ensemble.ok)
    x, fitted, prior = (np.asarray(a, float)[ok] for a in (ensemble.x, weights, ensemble.weights))
    mean = np.average(x, 0, fitted)
    sd = np.sqrt(np.average((x - mean) ** 2, 0, fitted))
    bounded = np.ones((2, x.shape[1]), bool)
    if ensemble.prior is not None:
        bounded = np.isfinite(np.array(ensemble.prior.bounds))
    # Kolmogorov and Smirnov's 1% point: a smaller shift may be only the scatter of the nodes.
    least_shift = max(_LEAST_SHIFT, 1.63 * np.linalg.norm(fitted - prior))
    rows, crowded, uninformed = [], [], []
    for index, name in enumerate(ensemble.names):
        if ensemble.prior is not None and ensemble.prior.fixed[index]:
            rows.append((name, f"{x[0, index]:.4g}", "fixed", "", "", "", "", ""))
            continue
        order = np.argsort(x[:, index])
        cdf, prior_cdf = np.cumsum(fitted[order]), np.cumsum(prior[order])
        low, high = np.interp([_EDGE, 1 - _EDGE], prior_cdf, cdf)
        at_edges = np.array([low, 1 - high]) * bounded[:, index]
        if at_edges.max() > _CROWDED_EDGE:
            crowded.append(name)
        if np.abs(cdf - prior_cdf).max() < least_shift:
            uninformed.append(name)
        quantiles = _quantiles(x[order, index], fitted[order], [0.05, 0.5, 0.95])
        numbers = (f"{value:.4g}" for value in (mean[index], sd[index], *quantiles))
        span = "{:.3g} to {:.3g}".format(*_quantiles(x[order, index], prior[order], [0.05, 0.95]))
        rows.append((name, *numbers, span, f"{at_edges.max():.0%}"))
    notes = []
    if crowded:
        notes.append(f"Much of the mass is at an edge of the prior for: {', '.join(crowded)}.")
    if uninformed:
        notes.append(f"The data did not move these from their prior: {', '.join(uninformed)}.")
    header = ("input", "mean", "sd", "5%", "median", "95%", "prior 5% to 95%", "at edge")
    return TextTable(header, rows), notes


def describe_outputs(labels: Sequence[str], u: Array, weights: Array) -> TextTable:
    """How each of the first few columns of `u` varies over the weighted rows."""
    carrying = np.asarray(weights) > 0
    mass, rows = np.asarray(weights, float)[carrying], []
    for label, values in zip(labels[:_MOST_OUTPUTS], np.asarray(u).T, strict=False):
        values = values[carrying].astype(float)
        mean, order = mass @ values, np.argsort(values)
        quantiles = _quantiles(values[order], mass[order], [0.05, 0.5, 0.95])
        numbers = mean, np.sqrt(mass @ (values - mean) ** 2), *quantiles
        rows.append((label, *(f"{number:.4g}" for number in numbers)))
    first = "output" + f" (first {len(rows)} of {len(labels):,})" * (len(rows) < len(labels))
    return TextTable((first, "mean", "sd", "5%", "median", "95%"), rows)


def _quantiles(ascending: np.ndarray, mass: np.ndarray, levels: Sequence[float]) -> np.ndarray:
    """As `Distribution.quantile` gives them, for values that are already sorted."""
    ascending, mass = ascending[mass > 0], mass[mass > 0]
    return np.interp(levels, np.cumsum(mass) - mass / 2, ascending)
