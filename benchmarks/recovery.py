"""Fit simulated studies, and score the estimates and intervals against the truth."""

import argparse
import os
import zlib
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

import jaxuq as uq
from benchmarks import outside_data, studies
from benchmarks.harness import OUTPUT
from benchmarks.report import between_markers

PAGE = Path(__file__).parents[1] / "docs" / "population-evidence.md"
SIZES, _PROBLEMS_OF_EACH_SIZE = (12, 100, 2000), 20
# The data identify a spread if, in the median study, its interval spans less than this factor.
IDENTIFIED = 4.0


class Case(NamedTuple):
    problem: str
    n: int
    truth: str
    same_subjects: bool


def study(problem: studies.Problem, case: Case, repeat: int) -> uq.Summary:
    """Bimodal truths give single readings, and the others do in one study of three.

    Every other study states its noise, and one summary in three leaves its design unknown.
    """
    seed = zlib.crc32(repr((case, repeat)).encode())
    values = studies.readings(problem, case.truth, case.n, case.same_subjects, seed)
    noise = {"relative_noise": studies.NOISE} if repeat % 2 else {}
    if case.truth == "bimodal" or repeat % 3 == 0:
        return studies.as_table(problem, values, case.same_subjects, **noise)
    known = repeat % 6 != 1 and repeat % 12 != 2
    return studies.as_means(values, same_subjects=case.same_subjects if known else None, **noise)


def score(problem: studies.Problem, case: Case, repeats: Any) -> pd.DataFrame:
    """One row for each study and input."""
    (typical, spread), rows = studies.true_values(problem, case.truth), []
    for repeat in repeats:
        data = study(problem, case, repeat)
        fit = uq.fit_population(
            problem.model, problem.prior, data, key=jax.random.key(repeat), throw=False
        )
        table = fit.table()
        scores = {
            **case._asdict(),
            "repeat": repeat,
            "ratio": table.spread / spread,
            "width": table.spread_high / np.maximum(table.spread_low, 1e-9),
            "typical_covered": (table.typical_low <= typical) & (typical <= table.typical_high),
            "spread_covered": (table.spread_low <= spread) & (spread <= table.spread_high),
            "readings": data.readings is not None,
            "refused": not fit.converged,
            "p_value": float(fit.p_value),
            "components": fit.components,
            "share": fit.subpopulations().share.iloc[-1],
        }
        rows.append(pd.DataFrame(scores).reset_index())
    scores = pd.concat(rows, ignore_index=True)
    return scores.assign(identified=scores.groupby("input").width.transform("median") < IDENTIFIED)


def simulations(name: str, repeats: int) -> pd.DataFrame:
    problem, designs = studies.PROBLEMS[name](), product(SIZES, studies.TRUTHS, (True, False))
    return pd.concat(score(problem, Case(name, *design), range(repeats)) for design in designs)


def refusals(inputs: int, x64: bool, count: int) -> dict[str, Any]:
    """Runs in a process of its own, since it sets the precision."""
    jax.config.update("jax_enable_x64", x64)
    fits = [
        uq.fit_population(
            *studies.exponentials(inputs, seed), key=jax.random.key(seed), throw=False
        )
        for seed in range(count)
    ]
    tables = pd.concat(fit.table() for fit in fits)
    covered = (tables.typical_low < 1) & (tables.typical_high > 1)
    return {
        "inputs": inputs,
        "precision": "float64" if x64 else "float32",
        "problems": count,
        "refused": sum(not fit.converged for fit in fits),
        "typical values covered": f"{covered.mean():.0%}",
    }


def tables(scores: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Coverage is over the inputs that are identified in each case, and over the listed truths."""

    def summarised(rows: pd.DataFrame, by: list[str]) -> pd.DataFrame:
        groups = rows[rows.identified].groupby(by, sort=False)
        covered = (groups.typical_covered.mean() + groups.spread_covered.mean()) / 2
        inputs = list(dict.fromkeys([*by, "problem", "input"]))
        medians = rows[rows.identified].groupby(inputs).ratio.median().groupby(by)
        return pd.DataFrame(
            {
                "identified": rows.groupby(by, sort=False).identified.mean().map("{:.0%}".format),
                "spread / truth": groups.ratio.median().map("{:.2f}".format),
                "by input": medians.min().map("{:.2f}–".format)
                + medians.max().map("{:.2f}".format),
                "typical covered": groups.typical_covered.mean().map("{:.0%}".format),
                "spread covered": groups.spread_covered.mean().map("{:.0%}".format),
                "both": covered.map("{:.0%}".format),
            }
        ).reset_index()

    main = scores[scores.truth != "skewed"]
    large = scores[(scores.n == max(SIZES)) & scores.readings]
    large = large.drop_duplicates([*Case._fields, "repeat"])
    bimodal = large.truth == "bimodal"
    large = large.assign(
        right=large.components == 1 + bimodal,
        miss=(large.share - studies.SHARE).abs().where(bimodal & (large.components == 2)),
    ).groupby("truth")
    kinds = {
        "studies": large.size(),
        "components right": large.right.mean().map("{:.0%}".format),
        "share within 0.03": large.miss.agg(
            lambda m: f"{(m.dropna() <= 0.03).mean():.0%}" if m.notna().any() else ""
        ),
    }
    each = main.drop_duplicates([*Case._fields, "repeat"])
    overall = summarised(main.assign(studies=f"{len(each):,}"), ["studies"])
    return {
        "overall": overall.assign(refused=each.refused.sum()),
        "models": summarised(main, ["problem"]),
        "cases": summarised(scores, ["truth", "n", "same_subjects"]).sort_values(["truth", "n"]),
        "components": pd.DataFrame(kinds).reset_index(),
    }


def markdown(frame: pd.DataFrame) -> str:
    rows = [frame.columns, ["---"] * frame.shape[1], *frame.to_numpy()]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recovery", description=__doc__)
    parser.add_argument("--repeats", type=int, default=6, help="studies of each case")
    parser.add_argument("--data", type=Path, help="a folder with examplomycin.csv and warfarin.csv")
    parser.add_argument("--docs", action="store_true", help=f"rewrite the tables of {PAGE.name}")
    arguments = parser.parse_args()
    # Each worker has a core, and a new process for each task keeps the precisions apart.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(mp_context=get_context("spawn"), max_tasks_per_child=1) as pool:
        scores = [pool.submit(simulations, name, arguments.repeats) for name in studies.PROBLEMS]
        sizes = product((2, 4, 6, 8, 12), (False, True))
        refused = [pool.submit(refusals, *size, _PROBLEMS_OF_EACH_SIZE) for size in sizes]
        scores = pd.concat([each.result() for each in scores], ignore_index=True)
        OUTPUT.mkdir(exist_ok=True)
        scores.to_csv(OUTPUT / "recovery.csv", index=False)
        found = tables(scores) | {"refusals": pd.DataFrame(each.result() for each in refused)}
    found |= outside_data.tables(arguments.data)
    page = PAGE.read_text()
    for name, frame in found.items():
        print(f"{name}\n{markdown(frame)}\n")
        page = between_markers(page, name, markdown(frame))
    if arguments.docs:
        PAGE.write_text(page)


if __name__ == "__main__":
    main()
