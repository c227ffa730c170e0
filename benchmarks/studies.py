"""Simulated population studies whose truth is known."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtr

import jaxuq as uq
from jaxuq.problems import pharmacokinetics

NOISE = 0.1
# A "uniform" truth is uniform in log x. A "skewed" one is uniform in x, so skewed in log x.
TRUTHS = ("lognormal", "correlated", "uniform", "bimodal", "skewed")
CORRELATION = -0.6
# In a bimodal truth this share has the model's `split` input higher by this many of its log-SDs.
SHARE, GAP = 0.3, 5.0


class Problem(NamedTuple):
    model: Any
    prior: uq.Prior
    typical: np.ndarray
    spread: np.ndarray
    split: int


def _problem(model: Any, split: int, **inputs: tuple[float, float, float, float]) -> Problem:
    """Each input is (the prior's lower bound, its upper bound, the typical value, the log-SD)."""
    lower, upper, typical, spread = np.array(list(inputs.values())).T
    return Problem(model, uq.LogBox(lower, upper, names=list(inputs)), typical, spread, split)


def oral() -> Problem:
    return _problem(
        pharmacokinetics.model(),
        1,
        ka=(0.3, 12, 1.5, 0.4),
        ke=(0.01, 0.5, 0.06, 0.25),
        volume=(0.1, 2, 0.5, 0.2),
    )


def two_compartments() -> Problem:
    times = np.array([0.05, 0.25, 0.5, 1, 2, 4, 8, 16])

    def level(x: Any) -> Any:
        clearance, central, exchange, peripheral = x
        k10, k12, k21 = clearance / central, exchange / central, exchange / peripheral
        half = (k10 + k12 + k21) / 2
        fast = half + jnp.sqrt(half**2 - k10 * k21)
        slow = k10 * k21 / fast
        parts = (fast - k21) * jnp.exp(-fast * times) + (k21 - slow) * jnp.exp(-slow * times)
        return 100 / central * parts / (fast - slow)

    return _problem(
        uq.Labelled(level, times),
        1,
        CL=(0.3, 30, 3, 0.3),
        V1=(1, 100, 8, 0.25),
        Q=(1, 100, 12, 0.3),
        V2=(3, 300, 30, 0.25),
    )


def logistic() -> Problem:
    model = uq.ODEModel(
        lambda t, y, x: x[1] * y * (1 - y / x[2]), lambda x: x[:1], [0, 2, 4, 6, 8, 12, 18, 30]
    )
    return _problem(
        model, 2, start=(0.1, 10, 1, 0.3), rate=(0.05, 2, 0.5, 0.15), capacity=(5, 500, 40, 0.2)
    )


def gene() -> Problem:
    """A gene is switched on, and its RNA and protein are read. Kept out of all tuning."""

    def field(t: Any, y: Any, x: Any) -> Any:
        return jnp.array([x[0] - x[1] * y[0], x[2] * y[0] - x[3] * y[1]])

    model = uq.ODEModel(field, [0, 0], [0.3, 1, 3, 8, 20, 50], observables=["rna", "protein"])
    return _problem(
        model,
        0,
        transcription=(1, 300, 10, 0.25),
        rna_decay=(0.05, 5, 0.6, 0.3),
        translation=(0.2, 20, 3, 0.25),
        protein_decay=(0.005, 1, 0.1, 0.3),
    )


def metabolite() -> Problem:
    """An oral drug with saturable conversion to a metabolite. Kept out of all tuning."""

    def field(t: Any, y: Any, x: Any) -> Any:
        ka, volume, vmax, km, metabolite_volume, km_out = x
        conversion = vmax * y[1] / (km + y[1])
        return jnp.array(
            [
                -ka * y[0],
                (ka * y[0] - conversion) / volume,
                conversion / metabolite_volume - km_out * y[2],
            ]
        )

    model = uq.ODEModel(
        field,
        [100, 0, 0],
        [0.25, 1, 2, 4, 8, 16, 30],
        observe=lambda ys, x: ys[:, 1:],
        observables=["parent", "metabolite"],
    )
    return _problem(
        model,
        4,
        ka=(0.3, 10, 1.2, 0.35),
        volume=(2, 100, 10, 0.2),
        vmax=(0.5, 50, 6, 0.2),
        km=(0.5, 50, 5, 0.25),
        metabolite_volume=(2, 200, 15, 0.25),
        metabolite_decay=(0.02, 2, 0.2, 0.25),
    )


PROBLEMS: dict[str, Callable[[], Problem]] = {
    problem.__name__: problem for problem in (oral, two_compartments, logistic, gene, metabolite)
}


def individuals(problem: Problem, truth: str, n: int, rng: np.random.Generator) -> np.ndarray:
    z = rng.normal(size=(n, len(problem.typical)))
    if truth in ("uniform", "skewed"):
        z = 3**0.5 * (2 * ndtr(z) - 1)
    if truth == "skewed":
        return problem.typical * (1 + problem.spread * z)
    if truth == "correlated":
        z[:, -1] = CORRELATION * z[:, -2] + (1 - CORRELATION**2) ** 0.5 * z[:, -1]
    if truth == "bimodal":
        z[:, problem.split] += GAP * (rng.random(n) < SHARE)
    return problem.typical * np.exp(problem.spread * z)


def true_values(problem: Problem, truth: str) -> tuple[np.ndarray, np.ndarray]:
    """Each input's median and the SD of its logarithm."""
    typical, spread = problem.typical.copy(), problem.spread.copy()
    if truth == "skewed":
        spread = np.log1p(3**0.5 * np.outer(np.linspace(-1, 1, 10_001), spread)).std(0)
    if truth == "bimodal":
        median = brentq(lambda z: (1 - SHARE) * ndtr(z) + SHARE * ndtr(z - GAP) - 0.5, 0, GAP)
        typical[problem.split] *= np.exp(median * spread[problem.split])
        spread[problem.split] *= np.sqrt(1 + GAP**2 * SHARE * (1 - SHARE))
    return typical, spread


def readings(problem: Problem, truth: str, n: int, same: bool, seed: int) -> np.ndarray:
    """`n` noisy readings of each readout, a column each, from the same individuals or others."""
    rng, size = np.random.default_rng(seed), len(problem.model.readouts().names)
    x = individuals(problem, truth, n if same else n * size, rng)
    u = np.asarray(uq.push_forward(problem.model, x, max_dropped=0).u, float)
    u = u if same else np.einsum("njj->nj", u.reshape(n, size, size))
    return u * (1 + NOISE * rng.normal(size=u.shape))


def as_means(values: np.ndarray, **options: Any) -> uq.Summary:
    return uq.Summary(values.mean(0), values.std(0, ddof=1), len(values), **options)


def as_table(problem: Problem, values: np.ndarray, same: bool, **options: Any) -> uq.Summary:
    """Through a table of single readings, with a subject column."""
    (n, size), table = values.shape, problem.model.readouts()
    columns = {
        "subject": np.repeat(np.arange(n), size) if same else np.arange(values.size),
        "time": np.tile(table.times, n),
        "observable": np.tile([name or "level" for name in table.names], n),
        "value": values.ravel(),
    }
    return uq.read_measurements(columns, **options)


def exponentials(inputs: int, seed: int) -> tuple[Any, uq.Prior, uq.Summary]:
    """A sum of decays read at 8 times, in a population 10 to 1,000 times narrower than the prior.

    n runs from 3 to 100,000. Odd seeds have the same subjects, and half of all have 5% noise.
    """
    rng, model = np.random.default_rng([inputs, seed]), _Decays(inputs)
    n, width = round(10 ** rng.uniform(0.48, 5)), np.log(10 ** rng.uniform(1, 3))
    spread = width / 10 ** rng.uniform(1, 3)
    centre = 0.8 * rng.uniform(-1, 1, inputs) * max(width / 2 - 4 * spread, 0)
    draws = [
        model(np.exp(spread * rng.normal(size=(n, inputs))), np) for _ in range(8 - seed % 2 * 7)
    ]
    u = draws[0] if seed % 2 else np.stack([draw[:, j] for j, draw in enumerate(draws)], 1)
    noise = 0.05 * (seed % 4 < 2)
    u = u * (1 + noise * rng.normal(size=u.shape))
    prior = uq.LogBox(np.exp(centre - width / 2), np.exp(centre + width / 2))
    return model, prior, as_means(u, relative_noise=noise)


@dataclasses.dataclass(frozen=True)
class _Decays:
    inputs: int

    def __call__(self, x: Any, xp: Any = jnp) -> Any:
        times, speeds = np.geomspace(0.25, 12, 8), np.geomspace(0.15, 3, self.inputs // 2)
        return (x[..., 0::2, None] * xp.exp(-(x[..., 1::2] * speeds)[..., None] * times)).sum(-2)
