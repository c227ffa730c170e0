"""Search the whole prior for individuals whose outputs match the measured means."""

from typing import Any, NamedTuple

import numpy as np

from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.population.study import Study

_STARTS, _MAX_STEPS = 32, 60
MOST_STARTS = 4
# A start is kept if its cost is within this of the least, or twice the least.
_RIVAL_COST = 15.0


class Start(NamedTuple):
    """A local minimum, and the spread in y that would give about the measured SDs there."""

    y: np.ndarray
    spread: float


def find_starts(study: Study, pilot: Ensemble, varying: tuple[int, ...]) -> list[Start]:
    """Distinct minima, best first, by Levenberg–Marquardt steps from many of the pilot's nodes."""
    coordinates = study.coordinates
    statistics: Any = study.statistics  # Its methods are annotated for JAX, and get NumPy here.
    mean, assay = np.asarray(statistics.mean), statistics.assay
    # Outputs are compared on the scale of their means, where an individual has about this variance.
    # The typical individual's outputs differ from the population's mean by about half of it.
    variance = statistics.slope_of_mean(0) ** 2
    n, floor = (np.asarray(part)[: mean.size] for part in (statistics.count, statistics.floor))
    error = np.sqrt(variance / n + (variance / 2) ** 2 + floor**2)
    penalty = np.linalg.inv(np.asarray(coordinates.factor))
    lower, upper = np.asarray(coordinates.lower) + 0.01, np.asarray(coordinates.upper) - 0.01

    def misfits(u: np.ndarray) -> np.ndarray:
        u = statistics.measured(u)
        if assay.least_for_log is not None:
            u = assay.with_noise(0, 0).moments(u)[0]
        return (statistics.scaled_mean(u) - statistics.scaled_mean(mean)) / error

    def linearised(y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        _, misfit, slopes, ok = study.differentiate(y, study.step, misfits)
        jacobian = np.concatenate([slopes.transpose(1, 2, 0), np.tile(penalty, (len(y), 1, 1))], 1)
        misfit = np.hstack([misfit, y @ penalty.T])
        return np.where(ok, np.sum(misfit**2, 1), 1e100), misfit, jacobian

    x, u = (np.asarray(rows)[np.asarray(pilot.ok)] for rows in (pilot.x, pilot.u))
    y = np.asarray(coordinates.to_y(x))  # pyright: ignore[reportArgumentType]
    ranked = np.argsort(np.sum(misfits(u) ** 2, 1))
    # The best nodes, and then ever more scattered ones.
    ranks = np.linspace(0, 0.8, _STARTS) ** 3 * len(y) + np.arange(_STARTS)
    y = y[ranked[ranks.astype(int) % len(y)]]
    (cost, misfit, jacobian), damping = linearised(y), np.full(_STARTS, 1e-2)
    for _ in range(_MAX_STEPS):
        gradient = np.einsum("smd,sm->sd", jacobian, misfit)
        # An input at a bound is held there while the cost falls outwards.
        held = (y <= lower) & (gradient > 0) | (y >= upper) & (gradient < 0)
        free, gradient = jacobian * ~held[:, None], gradient * ~held
        ridge = (damping * cost + 1e-9)[:, None, None] * np.eye(y.shape[1])
        step = -np.linalg.solve(free.mT @ free + ridge, gradient[..., None])[..., 0]
        if np.all(-np.sum(step * gradient, 1) < 1e-2 + 1e-3 * (cost - cost.min())):
            break
        trial = np.clip(y + step / np.maximum(np.abs(step).max(1, keepdims=True), 1), lower, upper)
        new = linearised(trial)
        better = new[0] < cost
        for kept, value in zip((y, cost, misfit, jacobian), (trial, *new), strict=True):
            kept[better] = value[better]
        damping *= np.where(better, 0.2, 10)

    starts = []
    for index in _distinct(y, cost, jacobian):
        per_spread = np.linalg.norm(jacobian[index, : mean.size][:, list(varying)], axis=1) * error
        spread = np.median(np.sqrt(variance) / np.maximum(per_spread, 1e-12))
        starts.append(Start(y[index], float(np.clip(0.8 * spread, 1e-5, 0.5))))
    return starts


def _distinct(y: np.ndarray, cost: np.ndarray, jacobian: np.ndarray) -> list[int]:
    """The good minima that lie over three standard errors from every better one."""
    kept: list[int] = []
    for index in np.argsort(cost):
        if kept and cost[index] > cost.min() + max(_RIVAL_COST, cost.min()):
            break
        apart = (
            min(np.linalg.norm(jacobian[k] @ (y[index] - y[other])) for k in (index, other)) > 3
            for other in kept
        )
        if all(apart):
            kept.append(index)
    return kept[:MOST_STARTS]
