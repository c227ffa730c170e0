"""Say in words what the data leave open about a population, and how it misses them."""

from collections.abc import Sequence

import numpy as np

from jaxuq.population.intervals import linearised, standard_errors
from jaxuq.population.learnt import Candidate
from jaxuq.reference.estimator import Inferred
from jaxuq.reference.family import LOOSE_SPREAD

# A standard error of a typical value, in the prior's SDs, and one of a log-noise.
_LOOSE_TYPICAL, _LOOSE_NOISE = 0.5, 0.5
# Noise is confounded with a spread when their errors are correlated by more than this.
_CONFOUNDED = 0.6
# An input is at an edge when its typical value is within this many spreads of a bound.
_EDGE = 1.0
# The 90% point of χ² with one degree of freedom.
_SPANNED = 2.706
_MOST_NAMED = 5
AT_EDGE = "The population is at an edge of the prior for"


def left_open(solutions: Sequence[Candidate], names: Sequence[str]) -> list[str]:
    family = solutions[0].family
    coordinates, varying = family.coordinates, list(family.varying)
    free = np.array(names)[list(coordinates.free)]
    values, moves = linearised(solutions[0])
    of_typical, of_spread = standard_errors(moves.typical_within), standard_errors(moves.spread)

    noise = moves.noise[0].reshape(-1, moves.noise.shape[-1])
    noise = noise[np.linalg.norm(noise, axis=1) > _LOOSE_NOISE]
    unit = [rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (moves.spread[0], noise)]
    confounded = np.linalg.norm(unit[0] @ unit[1].T, axis=1) > _CONFOUNDED
    room = np.full(len(free), 0.02)
    room[varying] = _EDGE * np.exp(values.spread)
    lower, upper = np.asarray(coordinates.lower), np.asarray(coordinates.upper)
    at_edge = np.minimum(values.typical - lower, upper - values.typical) < room

    found = [
        f"{sentence}: {', '.join(inputs)}.{advice}"
        for sentence, inputs, advice in (
            (
                "The data do not fix the typical value of",
                free[of_typical.max(0) > _LOOSE_TYPICAL],
                " It rests on the prior.",
            ),
            (
                "The data do not fix the spread of",
                free[varying][of_spread > LOOSE_SPREAD],
                " It may be zero, as for a `shared` input.",
            ),
            (
                "The data cannot tell assay noise from the spread of",
                free[varying][confounded],
                " If you know the noise, state it.",
            ),
            (AT_EDGE, free[at_edge], " Widen its range, unless that is a true limit."),
        )
        if len(inputs)
    ]
    for rival in solutions[1:]:
        typical = np.asarray(coordinates.to_x(linearised(rival)[0].typical))
        described = ", ".join(f"{n} = {v:.3g}" for n, v in zip(names, typical, strict=True))
        found.append(
            f"Another solution fits about as well, with the typical values {described}. Its "
            f"penalised χ² is higher by {float(rival.excess):.2g}, so the 90% intervals "
            f"{'span it' if rival.excess < _SPANNED else 'leave it out'}. "
            "A narrower prior can rule one out."
        )
    return found


def misfit(estimate: Inferred, labels: Sequence[str]) -> str:
    """The test of fit, and the statistics that miss by most."""
    residuals = np.asarray(estimate.residuals)
    worst = np.argsort(-np.abs(residuals))[:_MOST_NAMED]
    worst = worst[np.abs(residuals[worst]) >= 0.5 * np.abs(residuals).max()]
    named = ", ".join(f"{labels[i]} ({residuals[i]:+.1f})" for i in worst)
    return (
        f"χ² is {float(estimate.chi2):.4g} where about {float(estimate.dof):.0f} is expected. "
        f"The largest misses, in standard errors, are in the {named}"
    )
