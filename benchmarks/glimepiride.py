"""Fit a published whole-body model of glimepiride to a published table of means and SDs.

The folder holds `glimepiride_body.xml` and `glimepiride_helmy2013.tsv`, both from the repository
matthiaskoenig/glimepiride-model. The table is Helmy et al.'s, for five doses in 24 volunteers.
"""

import argparse
from pathlib import Path

import jax
import numpy as np

import jaxuq as uq

MINUTES = 60 * np.array([0, 0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 4, 6, 8, 10, 12, 24])
# Absorption, dissolution, the liver's capacity, and uptake into tissue with its partition.
INPUTS = ["GU__GLIABS_k", "GU__Ka_dis_gli", "LI__GLI2M1_Vmax", "ftissue_gli", "Kp_gli"]


def fit(folder: Path, doses: list[int], error_floor: float) -> uq.Population:
    body = uq.read_sbml(folder / "glimepiride_body.xml")
    ng_per_ml = {"glimepiride": lambda v: 1000 * v["Mr_gli"] * v["[Cve_gli]"]}
    arms = {
        f"GLI{mg}": body.model(MINUTES, ng_per_ml, vary=INPUTS, values={"PODOSE_gli": mg})
        for mg in doses
    }
    data = uq.read_measurements(
        folder / "glimepiride_helmy2013.tsv",
        time="time (min)",
        where={"intervention": list(arms)},
        error_floor=error_floor,
    )
    centre = np.array([body.parameters[name] for name in INPUTS])
    prior = uq.LogBox(centre / 30, centre * 30, names=INPUTS)
    return uq.fit_population(uq.Arms(arms), prior, data, key=jax.random.key(0), throw=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.glimepiride", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--doses", type=int, nargs="+", default=[1, 2, 3, 4, 6], help="in mg")
    parser.add_argument("--error-floor", type=float, default=0.0)
    print(fit(**vars(parser.parse_args())))
