"""An invented drug with saturable metabolism: an SBML file, and a table from a simulated study.

`python -m jaxuq.problems.oral_drug` prints the table, which SciPy solves from its own equations.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

MODEL, TABLE = (Path(__file__).with_suffix(suffix) for suffix in (".xml", ".csv"))
DOSES, HOURS = (100, 400), (0.5, 1, 2, 4, 8, 12, 24)
TRUTH = {"ka": (1.4, 0.4), "Vmax": (15.0, 0.3), "plasma": (40.0, 0.2)}
"""Each input's median, and the SD of its logarithm."""
SUBJECTS, RELATIVE_NOISE = 40, 0.05


def levels(dose: float, ka: float, vmax: float, volume: float) -> np.ndarray:
    """The concentrations of the drug and its metabolite, with a row for each of `HOURS`."""
    from scipy.integrate import odeint

    def slope(amounts: np.ndarray, t: float) -> list[Any]:
        gut, drug, metabolite = amounts
        metabolism = vmax * drug / (3 * volume + drug)
        return [-ka * gut, ka * gut - metabolism, metabolism - 8 * metabolite / volume]

    return odeint(slope, [dose, 0, 0], [0, *HOURS], rtol=1e-11, atol=1e-11)[1:, 1:] / volume


def simulated_table(seed: int = 0) -> "pd.DataFrame":
    """Means and SDs, with other subjects for each dose."""
    import pandas as pd

    rng, rows = np.random.default_rng(seed), []
    medians, spreads = np.array(list(TRUTH.values())).T
    for dose in DOSES:
        subjects = medians * np.exp(spreads * rng.normal(size=(SUBJECTS, len(TRUTH))))
        readings = np.array([levels(dose, *subject) for subject in subjects])
        readings *= 1 + RELATIVE_NOISE * rng.normal(size=readings.shape)
        for name, table in zip(("drug", "metabolite"), readings.T, strict=True):
            for hour, values in zip(HOURS, table, strict=True):
                rows.append((dose, name, hour, values.mean(), values.std(ddof=1), SUBJECTS))
    return pd.DataFrame(rows, columns=["dose", "observable", "time", "mean", "sd", "n"])


if __name__ == "__main__":
    print(simulated_table().to_csv(index=False, float_format="%.3g"), end="")
