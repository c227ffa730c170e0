"""Invert noisy readings: the distribution of the specimens' inputs, without the noise's spread.

1. An emulator of the runs gives the outputs between the nodes.
2. Least squares reduces each specimen's readings to its inputs, and draws around those sample its
   posterior under the prior (`individuals.py`).
3. Averaging those posteriors would be too wide. So the prior is replaced by the likeliest
   population of the form prior × exp(a quadratic in s), where s are the few combinations of the
   outputs that show the inputs. This is empirical Bayes (`deconvolution.py`). Since s depends on
   the outputs alone, the prior is kept along their contours.
4. The answer is the average of the posteriors under that population. It has the population's mean
   and covariance of s, and whatever other shape the readings resolve.
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from scipy.special import chdtri, logsumexp, ndtri

from jaxuq.emulator.accuracy import ADVICE, MOST_OF_SPREAD, is_emulated, within_spread
from jaxuq.emulator.model import Emulator, emulate
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.inversion.cells import prior_of
from jaxuq.inversion.deconvolution import placed, reduction, under_population
from jaxuq.inversion.individuals import STARTS, Instrument, Modes, draw_posteriors, find_modes
from jaxuq.inversion.reach import some_of
from jaxuq.models.base import replaced
from jaxuq.priors.box import Box

MAX_INPUTS, MAX_SPECIMENS = 20, 20_000
_MOST_RUNS, _NODES, _DRAWS = 2048, 2**14, 2**16
_NUMBERS_PER_BLOCK = 2**21
# New nodes come from normal laws this many times as wide as the specimens' fits, in equal shares.
_WIDTHS = np.array([1.0, 1.0, 1.3, 2.0])


class Denoised(NamedTuple):
    """`noise_ratio` is the fits' residual over the stated noise, if there is enough to tell."""

    ensemble: Ensemble
    weights: np.ndarray
    lost: float
    noise_ratio: float | None


def denoise(
    ensemble: Ensemble, y: np.ndarray, noises: list[np.ndarray], max_lost: float, key: PRNGKeyArray
) -> Denoised:
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    instrument = _instrument(ensemble, y, noises)
    modes = _modes(instrument, y)
    reached, noise_ratio = _in_reach(modes, y, max_lost)
    y, modes = y[reached], Modes(*(part[reached] for part in modes))
    best = np.arange(len(y)), modes.chi2.argmin(1)
    # A start that ended in a false minimum would waste its draws.
    poor = modes.chi2 > modes.chi2[best][:, None] + 20
    ends = np.where(poor, best[1][:, None], np.arange(STARTS))
    modes = Modes(*(part[best[0][:, None], ends] for part in modes))
    _require_accurate(modes, ensemble.names, instrument.free)

    nodes, z, fresh = _with_new_nodes(ensemble, instrument, modes, key)
    u, volumes = np.asarray(nodes.filled, float), np.asarray(nodes.weights, float)
    shown = reduction(z[fresh], u[fresh], instrument.variance(u[fresh]).mean(0))
    each, blocks = 2 * int(np.clip(_DRAWS / len(y) / STARTS / 2, 16, 64)), []
    for rows in _blocks(len(y), STARTS * each * (y.shape[1] + STARTS * z.shape[1])):
        some = Modes(*(part[rows] for part in modes))
        draws, outputs, log_weights = draw_posteriors(instrument, y[rows], some, each, rng)
        blocks.append((draws, shown(outputs), log_weights))
    draws, s, log_weights = map(np.concatenate, zip(*blocks, strict=True))
    # A specimen that only fits off the prior's support is lost too.
    kept, live = np.isfinite(log_weights).any(1), volumes > 0
    lost = _checked_loss(1 - reached.mean() * kept.mean(), max_lost, None)
    draws, s, s_of_nodes = draws[kept], s[kept], shown(u[live])
    posteriors = under_population(s, log_weights[kept], s_of_nodes, volumes[live])
    weights = np.zeros(len(z))
    weights[live] = placed(draws, s, posteriors, z[live], s_of_nodes)
    return Denoised(nodes, weights, lost, noise_ratio)


def _blocks(count: int, numbers_each: int) -> list[np.ndarray]:
    blocks = min(count, 1 + count * numbers_each // _NUMBERS_PER_BLOCK)
    return np.array_split(np.arange(count), blocks)


def _nearest_rows(u: np.ndarray, y: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The squared distance from each specimen to each row of outputs, over the readings it has."""
    weights, centre = np.isfinite(y) / scale**2, u.mean(0)
    u, y = u - centre, np.nan_to_num(y - centre)
    return weights @ (u**2).T - 2 * (weights * y) @ u.T + (weights * y**2).sum(1, keepdims=True)


def _scale(y: np.ndarray) -> np.ndarray:
    """Each output's observed SD; infinite if it has none."""
    sd = np.ma.masked_invalid(y).std(0).filled(0)
    return np.where(sd > 0, sd, np.inf)


def _instrument(ensemble: Ensemble, y: np.ndarray, noises: list[np.ndarray]) -> Instrument:
    x, u, prior = np.asarray(ensemble.x), np.asarray(ensemble.u), prior_of(ensemble)
    if (inputs := prior.dim - sum(prior.fixed)) > MAX_INPUTS or len(y) > MAX_SPECIMENS:
        raise ValueError(
            f"With `noise` the limits are {MAX_INPUTS} inputs and {MAX_SPECIMENS:,} specimens, but "
            f"there are {inputs} and {len(y):,}. `fit_population` takes more."
        )
    mean = np.ma.masked_invalid(y).mean(0).filled(np.nan)
    if not isinstance(emulator := ensemble.model, Emulator):
        if is_emulated(ensemble):
            within_spread(ensemble, jax.device_put(np.nan_to_num(np.where(y == y, y, mean))), None)
        rows = _runs_near(u, y) if len(x) > _MOST_RUNS else slice(None)
        runs = Ensemble(x[rows], u[rows], prior=ensemble.prior, model=emulator, max_dropped=1)
        emulator = emulate(runs)
    knees = np.asarray(emulator.knees, float)
    error = np.asarray(emulator.error_near(x[0], mean)) / np.hypot(knees, np.nan_to_num(mean))
    instrument = Instrument(emulator, prior, noises[0], noises[1], error, np.ones(0))
    live = np.flatnonzero(ensemble.weights)
    spread = instrument.to_z(x[live[some_of(live, 4096)]]).std(0)
    return instrument._replace(spread=np.clip(spread, 1e-3, 1))


def _runs_near(u: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Of more runs than an emulator needs, those nearest to the specimens, and some failed ones."""
    ok, some, scale = np.isfinite(u).all(1), y[some_of(y, 128)], _scale(y)
    good, failed = np.flatnonzero(ok), np.flatnonzero(~ok)
    blocks = _blocks(len(good), len(some) + u.shape[1])
    gaps = [_nearest_rows(u[good[rows]].astype(float), some, scale).min(0) for rows in blocks]
    # The runs must surround the specimens, however dense they are, so those come from a wider pool.
    pool = good[np.argsort(np.concatenate(gaps))[: max(_MOST_RUNS, len(good) // 8)]]
    chosen = pool[some_of(pool, _MOST_RUNS)]
    return np.r_[chosen, failed[some_of(failed, len(failed) * len(chosen) // len(pool))]]


def _modes(instrument: Instrument, y: np.ndarray) -> Modes:
    """Each specimen's fits start from the runs whose outputs are nearest."""
    emulator, found = instrument.emulator, []
    u, errors = np.asarray(emulator.outputs, float), np.asarray(emulator.residuals, float)
    z = np.asarray(emulator.succeeded, float)[:, instrument.free]
    for rows in _blocks(len(y), len(u) + STARTS * (1 + z.shape[1]) * y.shape[1]):
        near = np.argpartition(_nearest_rows(u, y[rows], _scale(y)), STARTS, 1)[:, :STARTS]
        found.append(find_modes(instrument, y[rows], z[near], errors[near]))
    return Modes(*map(np.concatenate, zip(*found, strict=True)))


def _in_reach(modes: Modes, y: np.ndarray, max_lost: float) -> tuple[np.ndarray, float | None]:
    """Which specimens the model fits within the noise, and the `noise_ratio`."""
    readings, best = np.isfinite(y).sum(1), (np.arange(len(y)), modes.chi2.argmin(1))
    # The factor lets the noise be a little understated, or not quite normal.
    reached = modes.chi2[best] <= 1.5 * chdtri(readings, 1e-4)
    spare, ratio = readings - modes.z.shape[2], None
    if np.maximum(spare, 0).sum() >= 400:
        typical = chdtri(spare[spare > 0], 0.5)
        low, high = (np.median(chi2[best][spare > 0] / typical) ** 0.5 for chi2 in modes[2:4])
        ratio = float(np.clip(1, low, high))
    _checked_loss(1 - reached.mean(), max_lost, ratio)
    return reached, ratio


def _checked_loss(lost: float, max_lost: float, ratio: float | None) -> float:
    if lost > max_lost + 1e-9 or lost == 1:
        misses = f" The best fits miss by {ratio:.2g} times the noise." if ratio else ""
        raise ValueError(
            f"The model cannot explain the data: no input fits {lost:.0%} of the specimens within "
            f"the noise.{misses} Check `noise`, the model and the units, or widen the prior. To "
            "invert just the other specimens, raise `max_lost`."
        )
    return lost


def _require_accurate(modes: Modes, names: tuple[str, ...], free: np.ndarray) -> None:
    variances = modes.z.var((0, 1))
    ratios = np.sqrt(np.mean(modes.shift**2, (0, 1)) / (variances + 1e-4))
    if ratios.max() > MOST_OF_SPREAD:
        name = np.array(names)[free][ratios.argmax()]
        raise ValueError(
            f"The runs are too few for these data: the error of their emulator moves {name} by "
            f"{ratios.max():.0%} of its spread, and the limit is {MOST_OF_SPREAD:.0%}. {ADVICE} "
            "`print(emulate(ensemble))` shows the worst outputs."
        )


def _with_new_nodes(
    ensemble: Ensemble, instrument: Instrument, modes: Modes, key: PRNGKeyArray
) -> tuple[Ensemble, np.ndarray, np.ndarray]:
    """The runs and then emulated nodes around the specimens, their z, and the new good ones' rows.

    Together they are drawn from a mixture, and are weighted by the prior's density over its.
    """
    fits = modes.z.reshape(-1, modes.z.shape[2])
    centre, dim, runs = fits.mean(0), fits.shape[1], len(ensemble.x)
    root = np.linalg.cholesky(np.cov(fits.T) + modes.covariance.mean((0, 1)) + 1e-12 * np.eye(dim))
    scores = ndtri(np.asarray(Box(np.zeros(dim), 1).nodes(key, _NODES), float))
    new = centre + np.repeat(_WIDTHS, _NODES // len(_WIDTHS))[:, None] * scores @ root.T
    new = new[(abs(new) <= 1).all(1)]
    new = new[np.isfinite(instrument.log_prior(instrument.to_x(new)))]
    x = np.vstack([ensemble.x, instrument.to_x(new)]).astype(ensemble.x.dtype)
    u = np.vstack([ensemble.u, instrument.outputs(new)]).astype(ensemble.u.dtype)
    finite = np.where(np.isfinite(x).all(1, keepdims=True), x, x[-1])
    z = instrument.to_z(finite)
    squares = (np.linalg.solve(root, (z - centre).T) ** 2).sum(0)
    log_normals = -squares / (2 * _WIDTHS[:, None] ** 2) - dim * np.log(_WIDTHS[:, None])
    log_normal = logsumexp(log_normals, 0) - np.log(len(_WIDTHS) * np.diag(root).prod())
    log_ratio = log_normal - dim / 2 * np.log(2 * np.pi) - instrument.log_prior(finite)
    ratio = np.where((abs(z) <= 1 + 1e-5).all(1), np.exp(np.minimum(log_ratio, 600)), 0)
    # Failed runs have lost their weights, but not the sum of those.
    ok, dropped = np.asarray(ensemble.ok), float(ensemble.dropped_mass)
    own = np.where(ok, (1 - dropped) * np.asarray(ensemble.weights), dropped / max((~ok).sum(), 1))
    volumes = np.r_[runs * own, np.ones(len(new))] / (runs + _NODES * ratio)
    nodes = Ensemble(
        x,
        u,
        volumes / volumes.max(),
        prior=ensemble.prior,
        model=instrument.emulator,
        max_dropped=1,
    )
    nodes = replaced(nodes, dropped_mass=ensemble.dropped_mass)  # Only the runs measure it.
    return nodes, z, runs + np.flatnonzero(np.isfinite(u[runs:]).all(1))
