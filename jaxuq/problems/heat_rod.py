"""The heated rod of section 7 of Pilosov's report, by the method of lines.

The unknowns are the conductivities of its two halves. Its ends are insulated, its middle is heated
until t = 0.5, and its temperature is read at t = 1.
"""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxuq._checks import as_count, as_vector, require
from jaxuq.ensemble import Ensemble
from jaxuq.models.events import Switch
from jaxuq.models.ode import ODEModel
from jaxuq.priors import Box

HEAT_CAPACITY = 1.5 * 1.5
AMPLITUDE, WIDTH, HEATED_UNTIL = 50.0, 0.05, 0.5
SENSORS = (0.25, 0.51, 0.67, 0.98)
# The report's two maps, as positions in SENSORS.
MAPS = {"a": [0, 1], "b": [2, 3]}
REFERENCES = np.array([(a, b) for b in (0.0575, 0.105, 0.1525) for a in (0.0575, 0.105, 0.1525)])


def prior() -> Box:
    return Box([0.01, 0.01], 0.2, names=("left", "right"))


class _Conduction(eqx.Module):
    """Linear elements of equal length, with their heat capacity lumped at the nodes."""

    source: Float[Array, " nodes"]

    def __call__(self, t: Any, y: Float[Array, " nodes"], x: Float[Array, " 2"]) -> Array:
        elements = y.size - 1
        flux = jnp.where(np.arange(elements) < elements // 2, x[0], x[1]) * jnp.diff(y)
        # An insulated end is a mirror.
        net = jnp.diff(jnp.concatenate([-flux[:1], flux, -flux[-1:]]))
        return (elements**2 * net + self.source.astype(y.dtype)) / HEAT_CAPACITY


class _Sensors(eqx.Module):
    positions: Float[Array, " sensors"]

    def __call__(self, ys: Float[Array, "1 nodes"], x: Any) -> Float[Array, " sensors"]:
        return jnp.interp(self.positions, np.linspace(0, 1, ys.shape[1]), ys[0])


def model(sensors: Any = SENSORS, elements: int = 50, **options: Any) -> ODEModel:
    """The map from the two conductivities to the temperature at each of `sensors`."""
    sensors, elements = as_vector(sensors, "sensors"), as_count(elements, "elements", minimum=2)
    sensors = require((sensors >= 0) & (sensors <= 1), "`sensors` must lie from 0 to 1.", sensors)
    if elements % 2:
        raise ValueError(f"`elements` must be even, as the rod has halves, but is {elements}.")
    source = AMPLITUDE * jnp.exp(-((jnp.linspace(0, 1, elements + 1) - 0.5) ** 2) / WIDTH)
    cooling = Switch(HEATED_UNTIL, _Conduction(jnp.zeros_like(source)))
    return ODEModel(
        _Conduction(source),
        jnp.zeros_like(source),
        1.0,
        observe=_Sensors(sensors),
        events=cooling,
        **options,
    )


def observed(ensemble: Ensemble, centre: Any) -> Box:
    """The box around the outputs `centre` whose sides are a tenth of each output's range."""
    half = jnp.ptp(ensemble.u[ensemble.ok], 0) / 20
    return Box(as_vector(centre, "centre") - half, as_vector(centre, "centre") + half)
