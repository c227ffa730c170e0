"""A summary on screen."""

from typing import Any

import numpy as np


def as_text(summary: Any) -> str:
    """A block for each kind of centre, and then the notes."""
    n, mean, sd = (np.asarray(part, float) for part in (summary.n, summary.mean, summary.sd))
    error = np.asarray(summary.of_means(summary.sigma, np.nan), float)
    logged = np.broadcast_to(summary.assay.if_log(True, False), n.shape)
    quantiles: dict[int, list[str]] = {}
    for column, value in zip(summary.columns, np.asarray(summary.threshold), strict=True):
        if column.kind == "quantile":
            quantiles.setdefault(column.group, []).append(f"{100 * column.level:g}%: {value:.4g}")
    blocks: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
    for i, name in enumerate(summary.names):
        show = np.exp if logged[i] else float
        spread = f"{show(sd[i]):.4g}" if n[i] > 1 or sd[i] > 0 else "-"
        header = ("geo. mean", "×/÷ error", "geo. sd") if logged[i] else ("mean", "± error", "sd")
        cells = f"{show(mean[i]):.4g}", f"{show(error[i]):.3g}", spread
        if np.isnan(error[i]):
            header, cells = ("quantiles",), (", ".join(quantiles[i]),)
        blocks.setdefault(header, []).append((name, f"{n[i]:.0f}", *cells))
    width = max(map(len, summary.names))
    lines = [
        " ".join([f"{name:{width}}", f"{count:>7}", *(f"{cell:>10}" for cell in cells)])
        for header, rows in blocks.items()
        for name, count, *cells in [("", "n", *header), *rows]
    ]
    return "\n".join([*lines, *summary.notes])
