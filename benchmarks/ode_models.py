"""The ODE models that ensembles are timed on.

Each has a JAX field, and the same field written as loops over pointers, which is the form that
numbalsoda runs fastest.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import jaxuq as uq
from jaxuq.models.equations import parse
from jaxuq.problems import flow as flow_problem
from jaxuq.problems import propane as propane_problem


@dataclass(frozen=True)
class Case:
    name: str
    field: Callable[[Any, Array, Array], Array]
    loops: Callable[[Any, Any, Any, Any], None]
    y0: Any
    ts: np.ndarray
    observed: list[int]
    prior: Any
    n: int
    stiff: bool = False
    # Absolute tolerances are this times the relative ones.
    floor: float = 1e-2
    # The kernel was never tuned on this model.
    held_out: bool = False

    def title(self, n: int) -> str:
        states = np.size(self.y0(np.zeros(self.prior.dim)) if callable(self.y0) else self.y0)
        facts = [f"{states} states", *["stiff"] * self.stiff, *["held out"] * self.held_out]
        return f"{self.name} ({', '.join(facts)}), N = {n:,}"

    def model(self, **options: Any) -> uq.ODEModel:
        return uq.ODEModel(
            self.field, self.y0, self.ts, observe=lambda ys, x: ys[:, self.observed], **options
        )

    def initial_states(self, x: Any) -> Array:
        return jax.vmap(self.model().initial_state)(x)


def flow() -> Case:
    """The leaking flow network of Villalón, Yang and Sing Long."""

    def loops(t: Any, y: Any, dy: Any, x: Any) -> None:
        leak = x[4] * y[1] - x[5] * y[3]
        dy[0], dy[1], dy[2], dy[3] = -y[0], y[0] - y[1] - leak, y[1], leak

    field, ts, prior = flow_problem.field, flow_problem.TIMES, flow_problem.domain()
    return Case("flow", field, loops, lambda x: x[:4], ts, [0, 2], prior, 10_000)


def pendulum() -> Case:
    """A damped pendulum, driven too weakly for chaos."""

    def field(t: Any, y: Array, x: Array) -> Array:
        return jnp.array([y[1], x[2] * jnp.cos(x[3] * t) - x[0] * y[1] - x[1] * jnp.sin(y[0])])

    def loops(t: Any, y: Any, dy: Any, x: Any) -> None:
        dy[0], dy[1] = y[1], x[2] * math.cos(x[3] * t) - x[0] * y[1] - x[1] * math.sin(y[0])

    prior = uq.Box([0.3, 1.0, 0.0, 0.5], [1.0, 3.0, 0.5, 2.0])
    return Case("pendulum", field, loops, [1.0, 0.0], np.arange(1.0, 21), [0], prior, 10_000)


def lorenz96() -> Case:
    """Lorenz's ring of 40 sites, over a time short enough to stay predictable."""
    size = 40

    def field(t: Any, y: Array, x: Array) -> Array:
        return (jnp.roll(y, -1) - jnp.roll(y, 2)) * jnp.roll(y, 1) - x[0] * y + x[1]

    def loops(t: Any, y: Any, dy: Any, x: Any) -> None:
        dy[0] = (y[1] - y[size - 2]) * y[size - 1] - x[0] * y[0] + x[1]
        dy[1] = (y[2] - y[size - 1]) * y[0] - x[0] * y[1] + x[1]
        for i in range(2, size - 1):
            dy[i] = (y[i + 1] - y[i - 2]) * y[i - 1] - x[0] * y[i] + x[1]
        dy[size - 1] = (y[0] - y[size - 3]) * y[size - 2] - x[0] * y[size - 1] + x[1]

    y0, prior = 2 + np.sin(np.arange(size) ** 2), uq.Box([0.8, 2.0], [1.2, 6.0])
    return Case("Lorenz 96", field, loops, y0, np.linspace(0.2, 2, 10), [0, 20], prior, 4_000)


def epidemic() -> Case:
    """An SEIR epidemic in four age groups, with a seasonal contact rate."""
    groups = 4
    contacts = np.exp(-np.abs(np.subtract.outer(np.arange(groups), np.arange(groups)))) / 1.8

    def field(t: Any, y: Array, x: Array) -> Array:
        susceptible, exposed, infectious, _ = y.reshape(4, groups)
        season = 1 + x[3] * jnp.cos(2 * jnp.pi * t / 365)
        infected = x[0] * season * susceptible * (contacts @ infectious)
        onset, recovered = x[1] * exposed, x[2] * infectious
        return jnp.concatenate([-infected, infected - onset, onset - recovered, recovered])

    def loops(t: Any, y: Any, dy: Any, x: Any) -> None:
        rate = x[0] * (1 + x[3] * math.cos(2 * math.pi * t / 365))
        for i in range(groups):
            pressure = 0.0
            for j in range(groups):
                pressure += contacts[i, j] * y[2 * groups + j]
            infected = rate * y[i] * pressure
            onset, recovered = x[1] * y[groups + i], x[2] * y[2 * groups + i]
            dy[i], dy[groups + i] = -infected, infected - onset
            dy[2 * groups + i], dy[3 * groups + i] = onset - recovered, recovered

    y0 = np.repeat([0.999, 0.0, 0.001, 0.0], groups)
    prior = uq.Box([0.3, 0.15, 0.1, 0.0], [0.9, 0.5, 0.25, 0.3])
    ts = np.linspace(15, 150, 10)
    return Case("epidemic", field, loops, y0, ts, [8, 15], prior, 10_000, held_out=True)


def robertson() -> Case:
    """Robertson's three reactions, with each rate over two decades."""

    def field(t: Any, y: Array, x: Array) -> Array:
        a, b, c = x[0] * y[0], x[1] * y[1] ** 2, x[2] * y[1] * y[2]
        return jnp.array([c - a, a - b - c, b])

    def loops(t: Any, y: Any, dy: Any, x: Any) -> None:
        a, b, c = x[0] * y[0], x[1] * y[1] ** 2, x[2] * y[1] * y[2]
        dy[0], dy[1], dy[2] = c - a, a - b - c, b

    rates, ts = np.array([0.04, 3e7, 1e4]), np.logspace(-1, 5, 7)
    prior = uq.LogBox(rates / 10, rates * 10)
    return Case("Robertson", field, loops, [1.0, 0, 0], ts, [0, 2], prior, 4_000, True, 1e-4)


def propane() -> Case:
    """Propane pyrolysis: 98 reactions, with each rate over four decades."""
    network = propane_problem.network()
    size, place = len(network.species), network.species.index
    reactions = [reaction for equation in network.equations for reaction in parse(equation)]
    factors = [[place(a) for a, n in r.orders.items() for _ in range(int(n))] for r in reactions]
    first, second = np.array([[*row, -1][:2] for row in factors]).T.copy()
    changes = [
        [
            (place(a), sign * n)
            for sign, side in ((-1, r.reactants), (1, r.products))
            for a, n in side.items()
        ]
        for r in reactions
    ]
    ends = np.cumsum([0, *map(len, changes)])
    species, amounts = (np.array(column) for column in zip(*sum(changes, []), strict=True))
    assert max(map(len, factors)) <= 2

    def loops(t: Any, y: Any, dy: Any, x: Any) -> None:
        for i in range(size):
            dy[i] = 0.0
        for j in range(len(first)):
            rate = x[j] * y[first[j]] * (y[second[j]] if second[j] >= 0 else 1.0)
            for entry in range(ends[j], ends[j + 1]):
                dy[species[entry]] += amounts[entry] * rate

    y0 = propane_problem.INITIAL_PROPANE * np.eye(size)[place("C3H8")]
    observed, prior = list(map(place, propane_problem.OBSERVED)), propane_problem.prior()
    ts = propane_problem.TIMES
    return Case("propane", network.field, loops, y0, ts, observed, prior, 2_000, True, 1e-6)


def brusselator() -> Case:
    """The Brusselator with diffusion, on 25 points of a line."""
    points = 25
    stencil = (points + 1) ** 2

    def field(t: Any, y: Array, x: Array) -> Array:
        (u, v), (a, b, diffusion) = y.reshape(2, points), x

        def spread(values: Array, edge: Array) -> Array:
            return diffusion * stencil * jnp.diff(jnp.pad(values, 1, constant_values=edge), 2)

        du = a + u * u * v - (b + 1) * u + spread(u, a)
        return jnp.concatenate([du, b * u - u * u * v + spread(v, b)])

    def loops(t: Any, y: Any, dy: Any, x: Any) -> None:
        a, b, rate = x[0], x[1], x[2] * stencil
        for i in range(points):
            u, v, j = y[i], y[points + i], points + i
            around_u = (y[i - 1] if i else a) + (y[i + 1] if i < points - 1 else a)
            around_v = (y[j - 1] if i else b) + (y[j + 1] if i < points - 1 else b)
            dy[i] = a + u * u * v - (b + 1) * u + rate * (around_u - 2 * u)
            dy[j] = b * u - u * u * v + rate * (around_v - 2 * v)

    y0 = np.append(1 + np.sin(2 * np.pi * np.arange(1, points + 1) / (points + 1)), [3.0] * points)
    prior, ts = uq.Box([0.8, 2.5, 0.1], [1.2, 3.5, 1.0]), np.arange(1.0, 11)
    return Case("Brusselator", field, loops, y0, ts, [12, 37], prior, 1_000, True, held_out=True)


def repressilator() -> Case:
    """Three genes that repress each other in a ring, each with its mRNA and protein."""

    def field(t: Any, y: Array, x: Array) -> Array:
        (messages, proteins), (strength, leak, decay, hill) = y.reshape(2, 3), x
        made = strength / (1 + jnp.roll(proteins, 1) ** hill) + leak
        return jnp.concatenate([made - messages, decay * (messages - proteins)])

    def loops(t: Any, y: Any, dy: Any, x: Any) -> None:
        for i in range(3):
            dy[i] = x[0] / (1 + y[3 + (i + 2) % 3] ** x[3]) + x[1] - y[i]
            dy[3 + i] = x[2] * (y[i] - y[3 + i])

    prior, ts = uq.Box([5, 0.01, 0.2, 1.8], [30, 0.1, 1, 2.6]), np.arange(2.0, 21, 2)
    y0 = [1.0, 0.2, 0.1, 2.0, 1.0, 3.0]
    return Case("repressilator", field, loops, y0, ts, [3, 4], prior, 10_000, held_out=True)


def drug_and_target() -> Case:
    """Target-mediated disposition: a drug in two compartments binds its receptor very fast."""

    def field(t: Any, y: Array, x: Array) -> Array:
        (drug, tissue, target, bound), (on, off, out, there, back, made, lost, taken) = y, x
        binding, exchange = on * drug * target - off * bound, there * drug - back * tissue
        rates = -out * drug - exchange - binding, exchange, made - lost * target - binding
        return jnp.array([*rates, binding - taken * bound])

    def loops(t: Any, y: Any, dy: Any, x: Any) -> None:
        binding, exchange = x[0] * y[0] * y[2] - x[1] * y[3], x[3] * y[0] - x[4] * y[1]
        dy[0], dy[1] = -x[2] * y[0] - exchange - binding, exchange
        dy[2], dy[3] = x[5] - x[6] * y[2] - binding, binding - x[7] * y[3]

    rates, ts = np.array([1e3, 1e2, 0.1, 0.5, 0.3, 0.2, 0.2, 0.3]), np.geomspace(0.1, 50, 10)
    prior, y0 = uq.LogBox(rates / 3, rates * 3), [20.0, 0, 1, 0]
    return Case("drug and target", field, loops, y0, ts, [0, 3], prior, 4_000, True, 1e-4, True)


NON_STIFF = (flow, pendulum, lorenz96, epidemic, repressilator)
STIFF = (robertson, propane, drug_and_target)
CASES = (flow, pendulum, lorenz96, epidemic, robertson, propane, brusselator)
