"""What each specimen's noisy readings say about its own inputs.

Everything here is in NumPy and in z, the coordinates in which the emulator's box is [−1, 1].
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import logsumexp

from jaxuq.emulator.model import Emulator
from jaxuq.ensemble.evaluate import run
from jaxuq.priors.base import Prior

STARTS = 4
_MOST_STEPS, _DIFFERENCE = 40, 2e-3
# An emulator's errors have heavy tails, so they count as noise of this many times their size.
_EMULATOR_ERRORS = 2
_WIDENING = 1.25


class Instrument(NamedTuple):
    """From z to readings. `error` is the emulator's, as a share of √(knee² + u²)."""

    emulator: Emulator
    prior: Prior
    noise: np.ndarray
    relative_noise: np.ndarray
    error: np.ndarray
    spread: np.ndarray
    """The prior's SD in z."""

    @property
    def domain(self) -> Any:
        return jax.tree.map(np.asarray, self.emulator.domain)

    @property
    def free(self) -> np.ndarray:
        return self.domain.lower < self.domain.upper

    def to_x(self, z: np.ndarray) -> Any:
        full = np.zeros((z.size // z.shape[-1], len(self.free)))
        full[:, self.free] = z.reshape(len(full), -1)
        return jax.device_put(self.domain.to_x(full).astype(self.emulator.knees.dtype))

    def to_z(self, x: Any) -> np.ndarray:
        return self.domain.to_z(np.asarray(x, float))[:, self.free]

    def outputs(self, z: np.ndarray) -> np.ndarray:
        """At the nearest point of the box. They are NaN where the simulator fails."""
        runs, _ = run(self.emulator, self.to_x(z), progress=False)
        return np.array(runs.u, float).reshape(*z.shape[:-1], -1)

    def stated_variance(self, u: np.ndarray) -> np.ndarray:
        return self.noise**2 + (self.relative_noise * u) ** 2

    def variance(self, u: np.ndarray) -> np.ndarray:
        of_emulator = self.error**2 * (np.asarray(self.emulator.knees, float) ** 2 + u**2)
        rounding = (1e-5 * u) ** 2 + 1e-200
        return self.stated_variance(u) + _EMULATOR_ERRORS**2 * of_emulator + rounding

    def log_prior(self, x: Any) -> np.ndarray:
        """The prior's log-density in z, at rows of inputs."""
        lower, upper, logged = (part[self.free] for part in self.domain)
        of_logs = np.log(np.asarray(x, float)[:, self.free][:, logged]).sum(1)
        widths = np.where(logged, 0, upper.astype(float) - lower)
        widths[logged] = np.log(upper[logged]) - np.log(lower[logged])
        return np.asarray(self.prior.log_prob_of_rows(x)) + of_logs + np.log(widths / 2).sum()


class Modes(NamedTuple):
    """Least-squares fits. The first two axes are the specimen and the start."""

    z: np.ndarray
    covariance: np.ndarray
    chi2: np.ndarray
    chi2_as_stated: np.ndarray
    """With the stated noise alone."""
    shift: np.ndarray
    """How far an error that the emulator made near the start would move z."""


def find_modes(instrument: Instrument, y: np.ndarray, starts: np.ndarray, errors: Any) -> Modes:
    """Minimise χ² + |(z − start) / spread|² within the box, by Levenberg and Marquardt's method.

    The second term only matters in directions that the readings leave open. `errors` holds one of
    the emulator's for each start. A reading of NaN is missing.
    """
    shape, dim = starts.shape[:2], starts.shape[2]
    y, starts, identity = np.repeat(y, shape[1], 0), starts.reshape(-1, dim), np.eye(dim)
    present, y, pull = np.isfinite(y), np.nan_to_num(y), instrument.spread**-2.0
    z, damping, active = starts.copy(), np.full(len(y), 1e-3), np.arange(len(y))
    u, slopes = _linearised(instrument, z)

    def cost(rows: np.ndarray, z: np.ndarray, u: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return (weights * (u - y[rows]) ** 2).sum(1) + (z - starts[rows]) ** 2 @ pull

    def normal_equations(rows: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        weights = np.nan_to_num(present[rows] / instrument.variance(u[rows]))
        weighted = slopes[rows] * weights[:, None]
        return weights, weighted, weighted @ slopes[rows].mT + np.diag(pull)

    for _ in range(_MOST_STEPS):
        weights, weighted, hessian = normal_equations(active)
        here, misses = z[active], np.nan_to_num(y[active] - u[active])
        downhill = (weighted @ misses[..., None])[..., 0] - pull * (here - starts[active])
        moves = ~((abs(here) >= 1) & (here * downhill > 0))  # Not held at a bound.
        hessian = hessian * (moves[:, None] & moves[..., None] | (identity > 0))
        downhill = downhill * moves
        damped = hessian * (1 + damping[active, None, None] * identity)
        trial = np.clip(here + np.linalg.solve(damped, downhill[..., None])[..., 0], -1, 1)
        new_u, new_slopes = _linearised(instrument, trial)
        gain = cost(active, here, u[active], weights) - cost(active, trial, new_u, weights)
        better = gain > 0
        taken = active[better]
        z[taken], u[taken], slopes[taken] = trial[better], new_u[better], new_slopes[better]
        settled = (abs(gain) < 0.02) & (damping[active] < 1e-2) | (damping[active] > 1e5)
        damping[active] = np.maximum(damping[active] * np.where(better, 0.1, 10), 1e-10)
        if not (active := active[~settled]).size:
            break
    weights, weighted, hessian = normal_equations(slice(None))
    covariance, squares = np.linalg.inv(hessian), present * (u - y) ** 2
    shift = (covariance @ weighted @ errors.reshape(len(y), -1, 1))[..., 0]
    chi2 = np.nan_to_num((weights * squares).sum(1), nan=np.inf)
    as_stated = (squares / (instrument.stated_variance(u) + 1e-200)).sum(1)
    parts = z, covariance, chi2, as_stated, shift
    return Modes(*(part.reshape(*shape, *part.shape[1:]) for part in parts))


def _linearised(instrument: Instrument, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The outputs, and their slopes by differences towards the middle of the box."""
    steps = np.where(z > 0, -_DIFFERENCE, _DIFFERENCE)
    u = instrument.outputs(z[:, None] + np.eye(1 + z.shape[1], z.shape[1], -1) * steps[:, None])
    return u[:, 0], np.nan_to_num((u[:, 1:] - u[:, :1]) / steps[..., None])


def draw_posteriors(
    instrument: Instrument, y: np.ndarray, modes: Modes, each: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Importance samples of each specimen's posterior under the prior: z, outputs and log-weights.

    The proposal is a mixture of normal laws, with `each` draws around each of its modes.
    """
    (m, starts, dim), roots = modes.z.shape, _WIDENING * np.linalg.cholesky(modes.covariance)
    half = rng.normal(size=(m, starts, each // 2, dim))
    z = modes.z[:, :, None] + np.concatenate([half, -half], 2) @ roots.mT
    cornered = abs(z).max(3).min(2) > 1
    z[cornered, 0] = modes.z[cornered]
    z = z.reshape(m, -1, dim)
    scores = (z[:, None] - modes.z[:, :, None]) @ np.linalg.inv(roots).mT
    log_volumes = np.log(np.diagonal(roots, 0, 2, 3)).sum(2, keepdims=True)
    log_proposal = logsumexp(-(scores**2).sum(3) / 2 - log_volumes, 1)
    u = instrument.outputs(z)
    variance = instrument.variance(u)
    terms = (u - y[:, None]) ** 2 / variance + np.log(variance)
    log_likelihood = -terms.sum(2, where=np.isfinite(y)[:, None]) / 2
    log_prior = instrument.log_prior(instrument.to_x(z)).reshape(m, -1)
    usable = (abs(z) <= 1).all(2) & np.isfinite(u).all(2)
    log_weights = np.where(usable, log_likelihood + log_prior - log_proposal, -np.inf)
    return z, np.nan_to_num(u), log_weights
