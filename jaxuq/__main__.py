"""The demo: find the leak in the flow network of Villalón, Yang and Sing Long (2024)."""

import argparse

import jax
from matplotlib.figure import Figure

import jaxuq as uq
from jaxuq import plot
from jaxuq.problems import flow

PICTURE = "jaxuq_demo.png"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m jaxuq", description=__doc__)
    parser.add_argument("--scenario", choices=flow.SCENARIOS, default="A", help="how it leaks")
    parser.add_argument("--domain", choices=flow.DOMAINS, default=flow.DOMAINS[0], help="the prior")
    parser.add_argument("-n", type=float, default=10_000, help="the number of nodes")
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    y = flow.observations(arguments.scenario, jax.random.key(1))
    prior = flow.domain(arguments.domain)
    try:
        ensemble = uq.push_forward(flow.model(), prior, arguments.n, key=jax.random.key(0))
    except ValueError as error:
        parser.error(str(error))
    fit = uq.fit_moments(ensemble, y, lam=flow.LAM)
    print(
        f"The leaking flow network, scenario {arguments.scenario}, on the domain "
        f"{arguments.domain}.\nThe unknowns are four initial levels and two leak rates. The data "
        "are the mean levels\nat nodes 1 and 3 of 100 networks, at ten times.\n"
    )
    print(fit)
    draw(fit).savefig(PICTURE, dpi=110)
    print(f"\nWrote {PICTURE}")


def draw(fit: uq.MomentFit) -> Figure:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    left, right = figure.add_gridspec(1, 2, width_ratios=(3, 2))
    plot.marginals(fit, ax=left.subgridspec(2, 3).subplots())
    plot.predictions(fit, ax=figure.add_subplot(right))
    return figure


if __name__ == "__main__":
    main()
