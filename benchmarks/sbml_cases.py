"""Run the semantic cases of the SBML Test Suite, and count how each group fares.

The cases are a folder or a tar archive, with one subfolder for each. A `cases.csv` beside them may
sort them into groups. The exit status is 1 if any case gives a wrong answer.
"""

import argparse
import contextlib
import multiprocessing
import os
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jaxuq as uq

OUTCOMES = ["passed", "refused", "failed", "wrong"]


@contextlib.contextmanager
def unpacked(source: Path) -> Iterator[Path]:
    """The folder itself, or a temporary one with an archive's files."""
    if source.is_dir():
        yield source
        return
    with tempfile.TemporaryDirectory() as folder, tarfile.open(source) as archive:
        archive.extractall(folder, filter="data")
        yield Path(folder)


def groups(folder: Path) -> pd.Series:
    """The group of each case."""
    if (index := folder / "cases.csv").exists():
        return pd.read_csv(index, dtype=str, index_col="case")["group"]
    return pd.Series("all", sorted(path.parent.name for path in folder.glob("*/*-settings.txt")))


def judge(case: Path, *, vary: bool = False) -> tuple[str, str]:
    """One of `OUTCOMES` and why. A case has "failed" if its solve gave up, with an error."""
    lines = (case / f"{case.name}-settings.txt").read_text().splitlines()
    settings = {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}
    names, by_volume = (
        settings[k].replace(",", " ").split() for k in ("variables", "concentration")
    )
    try:
        sbml = uq.read_sbml(max(case.glob("*-sbml-l*.xml")))
        # The suite asks for the concentration even of a species that has no compartment size.
        names = [f"[{n}]" if n in by_volume and f"[{n}]" in sbml.initial else n for n in names]
        start, duration, steps = (float(settings[k]) for k in ("start", "duration", "steps"))
        ts = start + duration * np.arange(steps + 1) / steps
        tolerance = float(settings["relative"])
        found = (_as_model if vary else _simulated)(sbml, ts, names, min(1e-8, tolerance / 100))
    except (ValueError, FileNotFoundError) as error:
        return "refused", str(error)
    except RuntimeError as error:
        return "failed", str(error)
    expected = pd.read_csv(case / f"{case.name}-results.csv").to_numpy(float)[:, 1:]
    close = np.isclose(found, expected, tolerance, float(settings["absolute"]), equal_nan=True)
    if close.all():
        return "passed", ""
    at = tuple(np.argwhere(~close)[0])
    return "wrong", f"{names[at[1]]} at t = {ts[at[0]]:g} is {found[at]:g}, not {expected[at]:g}"


def _simulated(sbml: uq.SBML, ts: np.ndarray, names: list[str], rtol: float) -> np.ndarray:
    return sbml.simulate(ts, names, rtol=rtol).to_numpy()


def _as_model(sbml: uq.SBML, ts: np.ndarray, names: list[str], rtol: float) -> np.ndarray:
    """With every parameter an input, so that none is folded into a constant."""
    inputs = {name: value for name, value in sbml.parameters.items() if np.isfinite(value)}
    if not inputs:
        return _simulated(sbml, ts, names, rtol)
    with jax.enable_x64(True):
        model = sbml.model(ts, names, vary=list(inputs), rtol=rtol)
        return np.asarray(model(list(inputs.values()))).reshape(len(ts), -1)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sbml_cases", description=__doc__)
    parser.add_argument("source", type=Path, help="the folder or the archive")
    parser.add_argument("only", nargs="*", help="cases or groups; default all")
    parser.add_argument("--vary", action="store_true", help="make every parameter an input")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="default one a core")
    arguments = parser.parse_intermixed_args()
    with unpacked(arguments.source) as folder, tempfile.TemporaryDirectory() as kernels:
        # Hundreds of kernels that are used once would push the user's own out of the cache.
        os.environ["JAXUQ_CACHE_DIR"] = kernels
        cases = groups(folder)
        if arguments.only:
            cases = cases[cases.isin(arguments.only) | cases.index.isin(arguments.only)]
        if cases.empty:
            parser.error(f"there is no such case in {arguments.source}")
        outcomes, paths = [], [folder / case for case in cases.index]
        with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
            results = pool.map(partial(judge, vary=arguments.vary), paths)
            for (case, group), (outcome, why) in zip(cases.items(), results, strict=True):
                outcomes.append(outcome)
                if outcome != "passed":
                    print(f"{case} ({group}) {outcome}: {why}", file=sys.stderr)
    table = pd.crosstab(cases.to_numpy(), np.array(outcomes), rownames=["group"], colnames=[""])
    print(table.reindex(columns=OUTCOMES, fill_value=0))
    return "wrong" in outcomes


if __name__ == "__main__":
    sys.exit(main())
