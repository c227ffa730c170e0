"""The leaking flow network of Villalón, Yang and Sing Long (2024), section 6.2.

Fluid passes from node 1 through node 2 to node 3, and may leak between nodes 2 and 4. The unknowns
are the four initial concentrations and the two leak rates. Nodes 1 and 3 are read at t = 1, …, 10.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxuq._checks import as_count, as_key
from jaxuq.ensemble.evaluate import evaluate
from jaxuq.models.events import Switch
from jaxuq.models.ode import ODEModel
from jaxuq.priors import Ball, Prior, Product

LAM = 1e-3
TIMES = np.arange(1.0, 11.0)
NAMES = ("v1", "v2", "v3", "v4", "c24", "c42")
DOMAINS = ("B1+", "B2 x B1+", "B1+ x B2+")
SCENARIOS = ("A", "B", "C")
_RADIUS = 5.0
_FAILURE_TIME = 2.0


def field(t: Any, v: Float[Array, " 4"], x: Float[Array, " 6"]) -> Float[Array, " 4"]:
    leak = x[4] * v[1] - x[5] * v[3]
    return jnp.stack([-v[0], v[0] - v[1] - leak, v[1], leak])


def _sound_field(t: Any, v: Float[Array, " 4"], x: Float[Array, " 6"]) -> Float[Array, " 4"]:
    return field(t, v, jnp.zeros_like(x))


def _initial(x: Float[Array, " 6"]) -> Float[Array, " 4"]:
    return x[:4]


def _observe(vs: Float[Array, "times 4"], x: Float[Array, " 6"]) -> Float[Array, "times 2"]:
    return vs[:, ::2]


def model(ts: Any = TIMES, **options: Any) -> ODEModel:
    """The map from (v1, v2, v3, v4, c24, c42) to v1 and v3 at each time."""
    return ODEModel(field, _initial, ts, observe=_observe, observables=("v1", "v3"), **options)


def domain(name: str = DOMAINS[0]) -> Prior:
    """The uniform prior on one of the paper's `DOMAINS`, whose balls all have radius 5.

    In a product, the first ball holds the concentrations and the second the leak rates.
    """
    if name not in DOMAINS:
        raise ValueError(f"`name` must be one of {DOMAINS}, but is {name!r}.")
    balls = name.split(" x ")
    groups = (NAMES,) if len(balls) == 1 else (NAMES[:4], NAMES[4:])
    parts = [
        Ball(len(names), _RADIUS, int(ball[1]), ball.endswith("+"), names=names)
        for ball, names in zip(balls, groups, strict=True)
    ]
    return parts[0] if len(parts) == 1 else Product(*parts)


def population(scenario: str, key: PRNGKeyArray, n: int = 100) -> Float[Array, "n 6"]:
    """The true inputs of `n` systems. All leak in scenarios A and C, and about half in B.

    The paper prints Beta(15/0.85, 10) for c42. Beta(1.5/0.85, 10) has the mean that it states.
    """
    if scenario not in SCENARIOS:
        raise ValueError(f"`scenario` must be one of {SCENARIOS}, but is {scenario!r}.")
    n = as_count(n, "n")
    # NumPy draws these at once, where JAX's beta sampler takes a second to compile.
    rng = np.random.default_rng(np.asarray(jax.random.key_data(as_key(key))))
    rates = rng.beta([30, 1.5 / 0.85], 10, (n, 2))
    if scenario == "B":
        rates *= rng.random((n, 1)) < 0.5
    return jnp.asarray(np.hstack([np.tile([1.0, 0, 0, 0], (n, 1)), rates]))


def observations(scenario: str, key: PRNGKeyArray, n: int = 100) -> Float[Array, " 20"]:
    """The mean readings of a `population`. In scenario C the leak starts at t = 2."""
    truth = model()
    if scenario == "C":
        leak = Switch(_FAILURE_TIME, field)
        truth = ODEModel(_sound_field, _initial, TIMES, observe=_observe, events=leak)
    return evaluate(truth, population(scenario, key, n))[0].mean(0)
