"""Ensembles about the published parameters of models in the PEtab benchmark collection."""

from pathlib import Path
from typing import NamedTuple

import libsbml
import numpy as np
import pandas as pd

import jaxuq as uq
from benchmarks.roadrunner_peer import Problem

_OBSERVED = 8


class Published(NamedTuple):
    sbml: uq.SBML
    prior: uq.Prior
    problem: Problem

    def model(self, **options: object) -> uq.ODEModel:
        problem = self.problem
        return self.sbml.model(problem.ts, problem.observed, vary=problem.inputs, **options)  # pyright: ignore


def published(folder: Path, scratch: Path) -> Published:
    """The condition with the most measured times. Estimated parameters vary twofold either way."""
    parameters, conditions, measurements = (
        pd.read_csv(next(folder.glob(f"{kind}*.tsv")), sep="\t")
        for kind in ("parameters", "experimentalCondition", "measurementData")
    )
    times = measurements.groupby("simulationConditionId").time.unique()
    condition = times.map(len).idxmax()
    parameters = parameters.set_index("parameterId")
    nominal = parameters.nominalValue.to_dict()
    settings = conditions.set_index("conditionId").loc[condition].dropna()
    settings = settings.drop("conditionName", errors="ignore").map(lambda v: nominal.get(v, v))
    text = _with_values(next(folder.glob("*.xml")), nominal | settings.astype(float).to_dict())
    (path := scratch / f"{folder.name}.xml").write_text(text)

    sbml, ts = uq.read_sbml(path), np.sort(times[condition]).astype(float)
    estimated = set(parameters.index[parameters.estimate == 1]) - set(settings.index)
    centre = pd.Series({k: v for k, v in sbml.parameters.items() if k in estimated and v > 0})
    prior = uq.LogBox(centre / 2, centre * 2, names=list(centre.index))
    problem = Problem(text, tuple(centre.index), tuple(ts.tolist()), sbml.species)
    return Published(sbml, prior, problem)


def observing_a_few(case: Published, nominal: np.ndarray) -> Published:
    """Species from all through the file, among those that change in the `nominal` readings."""
    table = nominal.reshape(len(case.problem.ts), -1)
    peaks = np.abs(table).max(0)
    moving = np.flatnonzero((np.ptp(table, axis=0) > 0.01 * peaks) & (peaks > 1e-12 * peaks.max()))
    chosen = moving[np.unique(np.linspace(0, len(moving) - 1, _OBSERVED).round().astype(int))]
    observed = tuple(case.problem.observed[i] for i in chosen)
    return case._replace(problem=case.problem._replace(observed=observed))


def _with_values(path: Path, values: dict[str, float]) -> str:
    """Both solvers then read the same file."""
    document = libsbml.readSBMLFromFile(str(path))
    model = document.getModel()
    for name, value in values.items():
        if parameter := model.getParameter(name):
            parameter.setValue(value)
        elif (species := model.getSpecies(name)) and species.getHasOnlySubstanceUnits():
            species.setInitialAmount(value)
        elif species:
            species.setInitialConcentration(value)
        model.removeInitialAssignment(name)
    return libsbml.writeSBMLToString(document)
