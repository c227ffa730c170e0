"""The demo: find the leak in the flow network of Villalón, Yang and Sing Long (2024)."""

import argparse
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxuq as uq
from jaxuq import plot
from jaxuq.problems import flow
from jaxuq.results.report import TextTable

PICTURE = "jaxuq_demo.png"
NETWORKS, NOISE = 100, 0.005
_STORY = f"""\
Fluid passes from node 1 through node 2 to node 3. In each of {NETWORKS} networks it leaks from
node 2 to node 4 at a rate c24, and returns at a rate c42. The levels v1 and v3 are read ten times.
"""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m jaxuq", description=__doc__)
    parser.add_argument("--scenario", choices=flow.SCENARIOS, help="how it leaks, in the paper")
    parser.add_argument("--domain", choices=flow.DOMAINS, help="the paper's prior")
    parser.add_argument("-n", type=float, help="the number of nodes in that prior")
    parser.epilog = "With any option, it solves the paper's own problem, from the means alone."
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    scenario = arguments.scenario or "A"
    truth = np.asarray(flow.population(scenario, jax.random.key(1), NETWORKS))
    if all(option is None for option in vars(arguments).values()):
        print(
            _STORY + "The fit sees only their means and SDs, and must also find v1 at the start.\n"
        )
        result, inputs = from_means_and_sds(truth), ["v1", "c24", "c42"]
        print(beside_the_truth(result, truth, inputs))
    else:
        n = 10_000 if arguments.n is None else arguments.n
        try:
            result, inputs = from_means(scenario, arguments.domain, n), list(flow.NAMES)
        except ValueError as error:
            parser.error(str(error))
        print(
            f"{_STORY}The fit is the flattest density near their means, in scenario {scenario}.\n"
        )
        means = (f"{name} = {mean:.3g}" for name, mean in zip(inputs, truth.mean(0), strict=True))
        print(result, f"\nThe true means are {', '.join(means)}.", sep="\n")
    draw(result, truth, inputs).savefig(PICTURE, dpi=110)
    print(f"\nWrote {PICTURE}")


def from_means_and_sds(truth: np.ndarray) -> uq.Population:
    """Only node 1 holds fluid at the start, and every network has the same amount."""
    model = flow.model()
    levels = np.asarray(uq.push_forward(model, truth).u)
    levels = levels + NOISE * np.random.default_rng(0).normal(size=levels.shape)
    data = uq.Summary(levels.mean(0), levels.std(0, ddof=1), NETWORKS, NOISE, same_subjects=True)
    rate = uq.Box(0.0, 2.0)
    prior = uq.Product(v1=uq.Box(0.0, 5.0), v2=0.0, v3=0.0, v4=0.0, c24=rate, c42=rate)
    return uq.fit_population(model, prior, data, key=jax.random.key(0), shared="v1")


def from_means(scenario: str, domain: str | None, n: float) -> uq.MomentFit:
    """Section 6.2 of the paper, where all four initial levels are unknown too."""
    prior = flow.domain(domain or flow.DOMAINS[0])
    ensemble = uq.push_forward(flow.model(), prior, n, key=jax.random.key(0))
    means = flow.observations(scenario, jax.random.key(1), NETWORKS)
    return uq.fit_moments(ensemble, means, lam=flow.LAM)


def beside_the_truth(population: uq.Population, truth: np.ndarray, inputs: list[str]) -> str:
    table, rows = population.table(), []
    for name in inputs:
        values, cells = truth[:, flow.NAMES.index(name)], [name]
        for column, true in (("typical", np.median(values)), ("spread", values.std(ddof=1))):
            value, low, high = (table.at[name, column + end] for end in ("", "_low", "_high"))
            cells += [f"{value:.3f}", f"{low:.3f} to {high:.3f}" if high else "-", f"{true:.3f}"]
        rows.append(cells)
    header = ("input", "median", "90% interval", "true", "SD", "90% interval", "true")
    verdict = (
        f"The population fits the {len(population.labels)} statistics with "
        f"χ² = {float(population.chi2):.3g}, p = {float(population.p_value):.2g}."
    )
    doubts = (f"* {doubt}" for doubt in population.doubts)
    return "\n".join([TextTable(header, rows).text(), "", verdict, *doubts])


def draw(result: Any, truth: np.ndarray, inputs: Sequence[str]) -> Figure:
    varying = [name for name in inputs if not result.fixed[flow.NAMES.index(name)]]
    rows = -(-len(varying) // 3)
    figure = Figure(figsize=(10, 4 + 2.4 * rows), layout="constrained")
    grid = figure.add_gridspec(2, height_ratios=(6, 1 + 4 * rows))
    above, below = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    above.suptitle("The data, and what the fitted population would read")
    plot.predictions(result, log=False, ax=above.subplots(1, 2))
    below.suptitle("The fitted population, and the true one")
    axes = below.subplots(rows, min(len(varying), 3))
    plot.marginals(result, varying, truth=truth, ax=axes)
    return figure


if __name__ == "__main__":
    main()
