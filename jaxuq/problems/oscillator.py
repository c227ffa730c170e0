"""The damped oscillator of Villalón, Yang and Sing Long (2024), section 6.1.

The unknowns are the initial position and velocity. The readouts are the position at t = 2 and 6,
and the velocity at t = 4 and 8, in order of time.
"""

import csv
from importlib.resources import files
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxuq.models.ode import ODEModel
from jaxuq.priors import Ball

DAMPING, FREQUENCY = 0.25, 1.0
TIMES = np.array([2.0, 4.0, 6.0, 8.0])
TRUTH = np.array([1.0, 0.0])
NAMES = ("position", "velocity")


def field(t: Any, y: Float[Array, " 2"], x: Float[Array, " 2"]) -> Float[Array, " 2"]:
    return jnp.stack([y[1], -(FREQUENCY**2) * y[0] - DAMPING * y[1]])


def _initial(x: Float[Array, " 2"]) -> Float[Array, " 2"]:
    return x


def _observe(ys: Float[Array, "4 2"], x: Float[Array, " 2"]) -> Float[Array, " 4"]:
    return jnp.stack([ys[0, 0], ys[1, 1], ys[2, 0], ys[3, 1]])


def model(**options: Any) -> ODEModel:
    """The map from the initial state to the four readouts."""
    return ODEModel(field, _initial, TIMES, observe=_observe, **options)


class Distances(NamedTuple):
    """For one domain and λ: the distance of the fit's mean from `TRUTH`, and of its readouts."""

    p: float
    positive: bool
    radius: float
    lam: float
    bias_published: float
    misfit_published: float
    bias_converged: float
    misfit_converged: float

    @property
    def prior(self) -> Ball:
        return Ball(2, self.radius, self.p, self.positive, names=NAMES)


def table() -> list[Distances]:
    """Table 1 of Villalón, Yang and Sing Long (2024), beside values converged on 2²⁰ Sobol points.

    The published values come from 10⁴ random points, and carry their noise.
    """
    lines = files("jaxuq.problems").joinpath("oscillator_table.csv").read_text().splitlines()
    rows = [[float(cell) for cell in row] for row in csv.reader(lines[1:])]
    return [Distances(p, bool(positive), *rest) for p, positive, *rest in rows]
