"""Fit data that others simulated or measured, beside their truth or their own estimates.

`examplomycin.csv` is the data set of the R package admixr2, and `warfarin.csv` that of nlmixr2data
in NONMEM's layout. Both are under the GPL, so they are not in this repository.
"""

from itertools import combinations
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxuq as uq
from jaxuq.problems import internalisation

EXAMPLOMYCIN = pd.DataFrame(
    {"typical": [5, 10, 30, 10, 1], "spread": 0.3}, index=["CL", "V1", "V2", "Q", "ka"]
)
# nlmixr2's estimates from the individual records.
WARFARIN = pd.DataFrame({"typical": [0.132, 7.96], "spread": [0.28, 0.21]}, index=["CL", "V"])
# The locations that Browning et al. report.
INTERNALISATION = pd.DataFrame(
    {"typical": [0.116, 0.045, 0.048], "spread": np.nan}, index=["lam", "beta", "p"]
)


def _observations(path: Path) -> pd.DataFrame:
    """A row for each subject and a column for each time, scaled to a dose of 100."""
    table = pd.read_csv(path)
    doses = table.ID.map(table[table.AMT > 0].groupby("ID").AMT.first())
    table = table.assign(DV=100 * table.DV / doses)[table.EVID == 0]
    table = table[table.DVID == "cp"] if "DVID" in table else table
    return table.pivot_table("DV", "ID", "TIME")


def examplomycin(folder: Path, *, covariances: bool) -> uq.Population:
    """From means and SDs, or with the correlations between times too, as admixr2 takes them."""

    def field(t: Any, y: Any, x: Any) -> Any:
        clearance, central, peripheral, exchange, ka = x
        flow = exchange * (y[1] / central - y[2] / peripheral)
        return jnp.array([-ka * y[0], ka * y[0] - clearance * y[1] / central - flow, flow])

    levels = _observations(folder / "examplomycin.csv")
    model = uq.ODEModel(field, [100, 0, 0], levels.columns, observe=lambda ys, x: ys[:, 1] / x[1])
    prior = uq.LogBox([0.5, 1, 3, 1, 0.1], [50, 100, 300, 100, 10], names=EXAMPLOMYCIN.index)
    r, pairs = levels.corr().to_numpy(), combinations(range(levels.shape[1]), 2)
    correlations = {pair: r[pair] for pair in pairs} if covariances else None
    data = uq.Summary(
        levels.mean(), levels.std(), len(levels), same_subjects=True, correlations=correlations
    )
    return uq.fit_population(model, prior, data, key=jax.random.key(0))


def warfarin(folder: Path) -> uq.Population:
    """One compartment, with a lag before absorption."""
    levels = _observations(folder / "warfarin.csv")
    times = levels.columns.to_numpy()

    def level(x: Any) -> Any:
        clearance, volume, ka, lag = x
        ke, t = clearance / volume, jnp.maximum(times - lag, 0)
        return 100 / volume * ka / (ka - ke) * (jnp.exp(-ke * t) - jnp.exp(-ka * t))

    prior = uq.LogBox([0.01, 1, 0.2, 0.05], [1, 50, 10, 3], names=["CL", "V", "ka", "lag"])
    data = uq.read_measurements(levels.stack().dropna().rename("DV").reset_index())
    return uq.fit_population(uq.Labelled(level, times), prior, data, key=jax.random.key(0))


def cells() -> uq.Population:
    model, prior = internalisation.model(p=None), internalisation.prior(with_p=True)
    data = internalisation.measurements()
    return uq.fit_population(model, prior, data, key=jax.random.key(0), shared="p")


def tables(folder: Path | None) -> dict[str, pd.DataFrame]:
    found = {"internalisation": _beside(cells(), INTERNALISATION)}
    if folder is not None:
        found["examplomycin"] = _beside(examplomycin(folder, covariances=True), EXAMPLOMYCIN)
        found["examplomycin, SDs"] = _beside(examplomycin(folder, covariances=False), EXAMPLOMYCIN)
        found["warfarin"] = _beside(warfarin(folder), WARFARIN)
    return found


def _beside(population: uq.Population, theirs: pd.DataFrame) -> pd.DataFrame:
    ours, columns = population.table().loc[theirs.index], {"input": theirs.index}
    for name in theirs:
        limits = ours[[name, f"{name}_low", f"{name}_high"]].to_numpy()
        columns[name] = ["{:.3g} ({:.3g} to {:.3g})".format(*row) for row in limits]
        if theirs[name].notna().all():
            columns[f"their {name}"] = theirs[name].to_numpy()
            columns[f"{name} differs by"] = (
                (ours[name] / theirs[name] - 1).map("{:+.0%}".format).to_numpy()
            )
    return pd.DataFrame(columns)
