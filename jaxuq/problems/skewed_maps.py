"""Examples 1 to 3 of Pilosov's report: linear maps of the unit square and the unit cube.

Each keeps volumes, so the maps differ in skewness alone. The observed measure is uniform on a box
of area 0.1 around the image of the centre.
"""

import csv
import math
from collections.abc import Sequence
from importlib.resources import files
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxuq._jax import matmul
from jaxuq.ensemble import Ensemble
from jaxuq.inversion import invert
from jaxuq.metrics import evaluation_points, hellinger
from jaxuq.metrics.points import EvaluationPoints, Weighed
from jaxuq.priors import Box
from jaxuq.priors.base import Rows

SIDE = math.sqrt(0.1)
SIZES = (200, 400, 800, 1600, 3200, 6400)
REFERENCE_SIDE = 200
# The report drew two angles at random and does not give them.
ANGLES = {"a": 0.0, "b": 0.5, "c": 1.1}

Matrix = Float[np.ndarray, "2 d"]


def rotation(angle: float) -> Matrix:
    """A map of Example 1. Its skewness is 1."""
    return np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])


def shear(skewness: float, dim: int = 2) -> Matrix:
    """The map of Example 2 with this skewness, or with `dim=3` that of Example 3."""
    return np.pad([[1, 0], [math.sqrt(skewness**2 - 1), 1]], ((0, 0), (0, dim - 2)))


def prior(dim: int = 2) -> Box:
    return Box(np.zeros(dim), 1)


def observed(matrix: Matrix) -> Box:
    centre = matrix.sum(1) / 2
    return Box(centre - SIDE / 2, centre + SIDE / 2)


class Example(NamedTuple):
    """One map of one example, and its published mean squared Hellinger distance at `SIZES`."""

    example: int
    name: str
    matrix: Matrix
    published: Float[np.ndarray, " 6"]


def table() -> list[Example]:
    """The tables of Figures 3, 5 and 6 of Pilosov's report."""
    lines = files("jaxuq.problems").joinpath("skewed_maps.csv").read_text().splitlines()
    return [
        Example(
            int(example),
            name,
            rotation(ANGLES[name]) if example == "1" else shear(float(name), int(example)),
            np.array(values, float),
        )
        for example, name, *values in csv.reader(lines[1:])
    ]


def reference(matrix: Matrix, points: EvaluationPoints) -> Weighed:
    """The solution on the cell-centred grid of 200 nodes a side, whose cells need no search."""

    def density(x: Rows) -> Float[Array, " n"]:
        cells = jnp.minimum(jnp.floor(x * REFERENCE_SIDE), REFERENCE_SIDE - 1)
        return observed(matrix).pdf(matmul((cells + 0.5) / REFERENCE_SIDE, matrix.T))

    return points.weigh(density)


def study(
    matrix: Matrix,
    key: PRNGKeyArray,
    sizes: Sequence[int] = SIZES,
    trials: int = 50,
    points: int = 100_000,
) -> Float[np.ndarray, "sizes trials"]:
    """The squared Hellinger distance to the reference, for independent sets of random nodes."""
    cube, box = prior(matrix.shape[1]), observed(matrix)
    points_key, key = jax.random.split(key)
    target = reference(matrix, evaluation_points(cube, n=points, key=points_key))

    def trial(n: int, key: PRNGKeyArray) -> Float[Array, ""]:
        x = cube.sample(key, n)
        result = invert(Ensemble(x, matmul(x, matrix.T), prior=cube), box, bins=1)
        return hellinger(result, target, squared=True)

    keys = jax.random.split(key, (len(sizes), trials))
    return np.array([[trial(n, k) for k in row] for n, row in zip(sizes, keys, strict=True)])
