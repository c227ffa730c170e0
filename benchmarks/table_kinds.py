"""Print simulated studies as each kind of table, fit them, and score them against the truth."""

import argparse
import io
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import stats

import jaxuq as uq
from benchmarks.recovery import PAGE, markdown
from benchmarks.report import between_markers

TIMES = np.array([0.25, 0.5, 1, 2, 4, 8, 12, 24])
TYPICAL, SPREAD, NOISE = np.array([1.5, 0.1, 0.5]), np.array([0.4, 0.25, 0.2]), 0.1
PRIOR = uq.Product(ka=uq.LogBox(0.3, 12), ke=uq.LogBox(0.02, 0.3), volume=uq.LogBox(0.1, 2))


def level(x: Any, times: Any = TIMES, xp: Any = jnp) -> Any:
    ka, ke, volume = (x[..., index, None] for index in range(3))
    times = times.copy()  # JAX remembers the precision in which it first saw an array.
    return ka / volume / (ka - ke) * (xp.exp(-ke * times) - xp.exp(-ka * times))


MODEL = uq.Labelled(level, TIMES)


def _read(x: np.ndarray, rng: np.random.Generator, times: Any = TIMES) -> np.ndarray:
    u = level(x, times, np)
    return u * (1 + NOISE * rng.normal(size=u.shape))


def _printed(heading: str, cell: str, numbers: Callable[[np.ndarray], Any]) -> Callable[..., Any]:
    def table(x: np.ndarray, rng: np.random.Generator) -> io.StringIO:
        cells = map(cell.format, *numbers(_read(x, rng)))
        rows = [f"{time}\t{text}\t{len(x)}" for time, text in zip(TIMES, cells, strict=True)]
        return io.StringIO("\n".join([f"time\t{heading}\tn", *rows]))

    return table


def _records(scatter: float = 0, late: float = 0, assays: int = 1) -> Callable[..., Any]:
    def table(x: np.ndarray, rng: np.random.Generator) -> pd.DataFrame:
        times = TIMES * (1 + late + scatter * rng.normal(size=(len(x), len(TIMES))))
        times = np.repeat(times.round(3), assays, 1)
        columns = {"TIME": times.ravel(), "DV": _read(x, rng, times).ravel(), "EVID": 0}
        return pd.DataFrame({"ID": np.arange(times.size) // times.shape[1], **columns})

    return table


def _geometric_cv(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return stats.gmean(y), 100 * np.sqrt(np.expm1(np.log(y).var(0, ddof=1)))


def _limits(y: np.ndarray) -> np.ndarray:
    return np.array([y.mean(0), *stats.t.interval(0.95, len(y) - 1, y.mean(0), stats.sem(y))])


_TWO, _THREE = "{:.4g} ({:.3g})", "{:.4g} ({:.4g}–{:.4g})"
KINDS = {
    heading: _printed(heading, cell, numbers)
    for heading, cell, numbers in [
        ("mean ± SD", "{:.4g} ± {:.3g}", lambda y: (y.mean(0), y.std(0, ddof=1))),
        ("mean (CV%)", _TWO, lambda y: (y.mean(0), 100 * stats.variation(y, ddof=1))),
        ("mean (95% CI)", _THREE, _limits),
        ("geometric mean (GSD)", "{:.4g} ({:.4g})", lambda y: (stats.gmean(y), stats.gstd(y))),
        ("geometric mean (CV%)", _TWO, _geometric_cv),
        ("median (IQR)", _THREE, lambda y: np.quantile(y, [0.5, 0.25, 0.75], 0)),
    ]
} | {
    "readings, on time": _records(),
    "readings, in duplicate": _records(assays=2),
    "times scatter by 3%": _records(0.03),
    "times scatter by 10%, and are 5% late": _records(0.1, 0.05),
}
# Its intervals are exact, so whatever they miss beyond 10% is the luck of the studies drawn.
CONTROL = "control: the true inputs"


def _subjects(n: int, seed: int) -> tuple[np.ndarray, np.random.Generator]:
    rng = np.random.default_rng([n, seed])
    return TYPICAL * np.exp(SPREAD * rng.normal(size=(n, 3))), rng


def study(kind: str, n: int, seed: int, **options: Any) -> uq.Summary:
    """The same subjects and noise for every kind of table."""
    table = KINDS[kind](*_subjects(n, seed))
    same = True if isinstance(table, io.StringIO) else None
    return uq.read_measurements(table, same_subjects=same, **options)


def _exact(n: int, seed: int) -> np.ndarray:
    """The columns of `Population.table`, from Student's t and χ² on the subjects' own inputs."""
    logs, levels = np.log(_subjects(n, seed)[0]), np.array([[0.05], [0.95]])
    mean, sd = logs.mean(0), logs.std(0, ddof=1)
    typical = np.exp([mean, *(mean + stats.t.ppf(levels, n - 1) * sd / n**0.5)])
    return np.array([*typical, sd, *(sd * np.sqrt((n - 1) / stats.chi2.isf(levels, n - 1)))]).T


def _estimate(kind: str, n: int, seed: int) -> tuple[np.ndarray, bool]:
    """A study's table, and whether it is a misfit. Every other study states its noise."""
    if kind == CONTROL:
        return _exact(n, seed), False
    data = study(kind, n, seed, relative_noise=NOISE if seed % 2 else None)
    fit = uq.fit_population(MODEL, PRIOR, data, key=jax.random.key(seed), throw=False)
    failed = not fit.converged or fit.reweighting is not None or fit.components > 1
    return fit.table().to_numpy(), failed


def score(kind: str, n: int, repeats: int) -> dict[str, Any]:
    tables, failed = zip(*(_estimate(kind, n, seed) for seed in range(repeats)), strict=True)
    columns, row = np.array(tables).transpose(2, 0, 1), {"table": kind, "n": n}
    for name, truth, (estimate, low, high) in (
        ("typical", TYPICAL, columns[:3]),
        ("spread", SPREAD, columns[3:]),
    ):
        ratios = np.median(estimate / truth, 0)
        row[f"{name} / truth"] = f"{ratios.min():.2f}–{ratios.max():.2f}"
        row[f"{name} covered"] = f"{np.mean((low <= truth) & (truth <= high)):.0%}"
    return row | {"misfits": sum(failed)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.table_kinds", description=__doc__)
    parser.add_argument("--repeats", type=int, default=40, help="studies of each kind and size")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS, metavar="KIND")
    parser.add_argument("--sizes", nargs="+", type=int, default=[12, 500], metavar="N")
    parser.add_argument("--docs", action="store_true", help=f"rewrite the table in {PAGE.name}")
    arguments = parser.parse_args()
    kinds = [CONTROL, *arguments.kinds]
    rows = [score(kind, n, arguments.repeats) for n in arguments.sizes for kind in kinds]
    print(table := markdown(pd.DataFrame(rows)))
    if arguments.docs:
        PAGE.write_text(between_markers(PAGE.read_text(), "table kinds", table))


if __name__ == "__main__":
    main()
