"""Propane pyrolysis, after Villalón, Yang and Sing Long (2024), section 6.3.

The paper's mechanism is not public. This one stands in for it, with as many reactions (98) but 22
species for its 38: the reactions of largest flux in Mark Goldman's mechanism (2019, MIT licence,
github.com/goldmanm/RMG_isotopes_paper_data), with rate constants evaluated by Cantera at 925 K. It
is a benchmark and not validated chemistry. Units are mol/L and seconds.

`python -m jaxuq.problems.propane [folder]` fits it and draws the paper's Figures 10 and 11.
"""

import csv
import math
import sys
from importlib.resources import files
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxuq._checks import as_count, as_key
from jaxuq.ensemble import push_forward
from jaxuq.models.ode import ODEModel
from jaxuq.models.reactions import ReactionNetwork
from jaxuq.moments import fit_moments
from jaxuq.priors import LogBox

LAM = 1e-2
TIMES = np.arange(1.0, 11.0)
INITIAL_PROPANE = 0.013174698783464018
OBSERVED = ("C3H8", "H2", "CH4", "C3H6", "C2H6", "C2H4")
# The reactions of the paper's Figure 10.
SHOWN = (
    "C3H8 -> C2H5 + CH3",
    "CH3 + H2 -> CH4 + H",
    "C3H5 + H2 -> C3H6 + H",
    "C3H6 + H -> C3H5 + H2",
    "C2H5 + H2 -> C2H6 + H",
    "C2H6 + CH3 -> C2H5 + CH4",
)
_SPREAD = math.log(10) / 2
_CAVEAT = "on a stand-in mechanism of 22 species and 98 reactions"


def network() -> ReactionNetwork:
    """The 98 reactions, at their nominal rates."""
    lines = files("jaxuq.problems").joinpath("propane_98.csv").read_text().splitlines()
    equations, rates = zip(*csv.reader(lines[1:]), strict=True)
    return ReactionNetwork.from_equations(equations, np.array(rates, float))


def model(ts: Any = TIMES, **options: Any) -> ODEModel:
    """The map from the 98 rate constants to the `OBSERVED` species at each time, in mol/L."""
    return network().model({"C3H8": INITIAL_PROPANE}, ts, OBSERVED, **options)


def prior() -> LogBox:
    """Each rate constant log-uniform within a factor of 100 of its nominal value."""
    nominal = network()
    return LogBox(nominal.rates / 100, nominal.rates * 100, names=nominal.equations)  # pyright: ignore[reportCallIssue]


def population(key: PRNGKeyArray, n: int = 100) -> Float[Array, "n 98"]:
    """The true rate constants of `n` systems: lognormal, with the nominal values as means."""
    rates = network().rates
    noise = jax.random.normal(as_key(key), (as_count(n, "n"), rates.size), rates.dtype)
    return rates * jnp.exp(_SPREAD * noise - _SPREAD**2 / 2)


def observations(key: PRNGKeyArray, n: int = 100) -> Float[Array, " 60"]:
    """The mean readings of a `population`, in mol/L."""
    ensemble = push_forward(model(), population(key, n), max_dropped=0)
    return ensemble.mean()


def solve(key: PRNGKeyArray, n: int = 10_000) -> tuple[Any, Float[Array, " 60"]]:
    """The fit on `n` nodes, and the data. `LAM` applies to fractions of the initial propane."""
    data_key, node_key = jax.random.split(as_key(key))
    y, ensemble = observations(data_key), push_forward(model(), prior(), n, key=node_key)
    return fit_moments(ensemble, y, sigma=INITIAL_PROPANE, lam=LAM), y


def draw_marginals(fit: Any) -> Any:
    """The paper's Figure 10: six fitted marginals, beside the prior and the truth."""
    figure, panels = _panels(f"Marginals of six rate constants, {_CAVEAT}")
    nominal, decades = network(), np.linspace(-2, 2, 21)
    smooth, width = np.linspace(-2, 2, 200), _SPREAD / math.log(10)
    standard = (smooth + _SPREAD * width / 2) / width
    for panel, equation in zip(panels, SHOWN, strict=True):
        edges, density = fit.marginal(
            equation, nominal.rates[fit.names.index(equation)] * 10**decades
        )
        panel.stairs(density * np.diff(edges) / np.diff(decades), decades, fill=True, label="fit")
        panel.axhline(1 / 4, color="0.3", linestyle=":", label="prior")
        truth = np.exp(-(standard**2) / 2) / (width * math.sqrt(2 * math.pi))
        panel.plot(smooth, truth, color="C3", label="truth")
        panel.set(title=equation.replace("->", "→"), xlabel="log₁₀(k / nominal)", ylabel="density")
    panels[0].legend()
    return figure


def draw_trajectories(fit: Any, y: Float[Array, " 60"], key: PRNGKeyArray, n: int = 100) -> Any:
    """The paper's Figure 11: `n` trajectories from the fit, and its means beside the data."""
    figure, panels = _panels(f"Trajectories drawn from the fit, {_CAVEAT}")
    ts = np.linspace(0, TIMES[-1], 101)
    paths = push_forward(model(ts), fit.resample(key, n)).u.reshape(n, ts.size, -1)
    observed, fitted = (np.reshape(means, (TIMES.size, -1)) for means in (y, fit.predicted))
    for index, (panel, name) in enumerate(zip(panels, OBSERVED, strict=True)):
        panel.plot(ts, 1e3 * paths[..., index].T, color="C0", alpha=0.2, linewidth=0.7)
        panel.plot(TIMES, 1e3 * fitted[:, index], color="black", label="mean of the fit")
        panel.plot(TIMES, 1e3 * observed[:, index], "o", color="C3", label="observed mean")
        panel.set(title=name, xlabel="time (s)", ylabel="mmol/L")
    panels[0].legend()
    return figure


def _panels(title: str) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 6), layout="constrained")
    figure.suptitle(title)
    return figure, np.ravel(figure.subplots(2, 3))


def main(folder: str = ".") -> None:
    jax.config.update("jax_enable_x64", True)
    fit, y = solve(jax.random.key(0))
    misfit = float(jnp.abs(fit.predicted - y).max()) / INITIAL_PROPANE
    print(f"Propane pyrolysis, {_CAVEAT}.")
    print(f"Failed solves: {int((~fit.ensemble.ok).sum())} of {fit.weights.size:,}.")
    print(f"Effective sample size {float(fit.ess):,.0f}. Largest misfit: {misfit:.2%} of the feed.")
    figures = {
        "propane_marginals.png": draw_marginals(fit),
        "propane_trajectories.png": draw_trajectories(fit, y, jax.random.key(1)),
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        figure.savefig(Path(folder) / name, dpi=130)
        print(f"Wrote {Path(folder) / name}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
