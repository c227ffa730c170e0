"""Set-based inversion: Algorithm 1 of Pilosov's report, after Butler, Estep and others."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxuq._checks import (
    as_count,
    as_key,
    as_points,
    as_scalar,
    is_traced,
    require,
    require_eager,
    require_fits,
)
from jaxuq._compiled import filter_jit, jit
from jaxuq._jax import divide
from jaxuq.data.columns import per_group
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.inversion.bins import on_grid, on_voronoi
from jaxuq.inversion.cells import OnCells
from jaxuq.inversion.matching import MAX_LOST, Match, doubts_about, match, require_enough_nodes
from jaxuq.inversion.noisy import denoise
from jaxuq.inversion.observed import Observed, as_observed, is_box
from jaxuq.inversion.volumes import with_volumes
from jaxuq.priors.base import Prior, Rows

MAX_BINS = 10**8
_NOTABLE_MISFIT = 0.15


class Inversion(OnCells):
    """The result of `invert`.

    `lost_mass` is the observed probability that no output reached. The weights are scaled to sum
    to 1 without it. `ensemble.weights` holds the cells' volumes. If samples were matched to the
    nearest outputs, `gap` is their median distance, in observed standard deviations.

    After inverting with `noise`, `ensemble` also has emulated nodes, and `noise_ratio` is the size
    of the specimens' residuals over the stated noise, if there are enough readings to tell.
    """

    ensemble: Ensemble
    weights: Float[Array, " n"]
    lost_mass: Float[Array, ""]
    exact_volumes: bool = eqx.field(static=True)
    gap: Float[Array, ""] | None = None
    noise_ratio: Float[Array, ""] | None = None
    observed: Prior | Rows | None = None
    noises: Float[Array, "2 q"] | None = None
    """What was inverted, and its noise and relative noise, for plots to compare the result with."""

    @property
    def _exact_volumes(self) -> bool:
        return self.exact_volumes

    @property
    def doubts(self) -> tuple[str, ...]:
        found = doubts_about(self.lost_mass, self.gap)
        if self.noise_ratio is not None and abs(np.log(self.noise_ratio)) > _NOTABLE_MISFIT:
            found.append(
                f"The specimens' residuals are {float(self.noise_ratio):.2f} times the stated "
                "noise. Too little noise widens the spreads, and too much narrows them."
            )
        return (*found, *super().doubts)

    def _headline(self) -> str:
        return f"Set-based inversion, {float(self.lost_mass):.1%} of the observed mass lost"


def invert(
    ensemble: Ensemble,
    observed: Any,
    *,
    noise: Any = None,
    relative_noise: Any = None,
    bins: Any = None,
    centres: Any = None,
    volumes: Any = "weights",
    max_lost: Any = None,
    key: PRNGKeyArray | None = None,
) -> Inversion:
    """Reweight the prior so that the model's outputs follow `observed`.

    The outputs are cut into bins, and each bin's observed probability is shared among the nodes
    whose outputs it holds, in proportion to the volumes of their Voronoi cells.

    Args:
        ensemble: The nodes and their outputs.
        observed: A Box or any other prior on the outputs, or an array of observed outputs.
        noise: The SD of the normal noise on observed outputs: one number, or one for each output.
            The answer is then the distribution of the inputs without it. There may be many more
            outputs than inputs, and NaN is a missing reading. Eager only.
        relative_noise: The same, as a share of the true value. The two add in quadrature.
        bins: Bins a side of a regular grid over the observed box: one number, or one for each
            output. By default each observation's probability goes to the nodes nearest to it.
        centres: Voronoi bins instead: rows of outputs, or how many to draw from `observed`.
        volumes: `"weights"` takes the nodes' weights. A number estimates the volumes from that
            many extra points. `"exact"` computes them, for one or two inputs.
        max_lost: The most `lost_mass` that is not an error. By default it is 0.05, or with
            `bins` or `centres` anything short of a total loss.
        key: Scrambles the Sobol points that measure bins and volumes. The default is fixed.
    """
    if noise is not None or relative_noise is not None:
        if (
            bins is not None
            or centres is not None
            or not isinstance(volumes, str)
            or volumes != "weights"
        ):
            raise ValueError("`bins`, `centres` and `volumes` do not go with noise.")
        return _with_noise(ensemble, observed, noise, relative_noise, max_lost, key)
    observed = as_observed(ensemble, observed)
    if bins is not None and centres is not None:
        raise ValueError("Give `bins` for a regular grid or `centres` for Voronoi bins, not both.")
    if not (isinstance(volumes, str) and volumes == "weights"):
        ensemble = with_volumes(ensemble, volumes, _key(key, 0))
    u, sizes, found = ensemble.filled, ensemble.weights, None
    if bins is not None:
        sides = _as_sides(bins, u.shape[1])
        if isinstance(observed, Prior) and is_box(observed):
            masses = on_grid(u, sizes, Observed(observed, None), sides)
        else:
            masses = on_grid(u, sizes, _sampled(observed, key, 64 * math.prod(sides)), sides)
    elif centres is not None:
        centres = _as_centres(centres, observed, u.shape[1], _key(key, 1))
        masses = on_voronoi(u, sizes, _sampled(observed, key, 64 * len(centres)), centres)
    else:
        found = _match(ensemble.x, u, sizes, observed, key)
        masses, max_lost = found.masses, MAX_LOST if max_lost is None else max_lost
    weights, lost = _normalise(masses)
    weights = _checked(weights, lost, found, max_lost)
    exact = isinstance(volumes, str) and volumes == "exact" and not is_traced(ensemble.ok)
    exact = exact and bool(np.asarray(ensemble.ok).all())
    gap = None if found is None or isinstance(observed, Prior) else found.gap
    return Inversion(ensemble, weights, lost, exact, gap, observed=observed)  # pyright: ignore[reportArgumentType]


def _with_noise(
    ensemble: Ensemble, observed: Any, noise: Any, relative_noise: Any, max_lost: Any, key: Any
) -> Inversion:
    require_eager("invert(..., noise=)", ensemble, observed, noise, relative_noise)
    if isinstance(observed, Prior):
        raise TypeError("With noise, `observed` must be an array with a row for each specimen.")
    y = np.asarray(as_observed(ensemble, observed, gaps=True), float)
    y = y[~np.isnan(y).all(1)]
    if np.isinf(y).any() or len(y) < 2:
        raise ValueError("`observed` needs readings of two or more specimens, and none infinite.")
    noises = []
    for name, value in (("noise", noise), ("relative_noise", relative_noise)):
        sd = np.asarray(per_group(0.0 if value is None else value, name, y.shape[1]), float)
        noises.append(require(sd >= 0, f"`{name}` must not be negative.", sd))
    max_lost = MAX_LOST if max_lost is None else float(as_scalar(max_lost, "max_lost"))
    nodes, *numbers = denoise(ensemble, y, noises, max_lost, _key(key, 3))
    weights, lost, *others = jax.tree.map(
        lambda a: jax.device_put(np.asarray(a, nodes.u.dtype)), [*numbers, y, np.array(noises)]
    )
    return Inversion(nodes, weights, lost, False, None, *others)  # pyright: ignore[reportArgumentType]


def _key(key: Any, use: int) -> PRNGKeyArray:
    return jax.random.fold_in(jax.random.key(0) if key is None else as_key(key), use)


def _sampled(observed: Prior | Rows, key: Any, wanted: int) -> Observed:
    return Observed.of(observed, _key(key, 2), min(max(2**16, 1 << wanted.bit_length()), 2**22))


def _match(x: Rows, u: Rows, volumes: Array, observed: Prior | Rows, key: Any) -> Match:
    if not isinstance(observed, Prior):
        return match(x, u, volumes, observed, None)
    draws = observed.nodes(_key(key, 2), min(max(2**11, 1 << len(u).bit_length() >> 1), 2**16))
    u, draws, log_density = _evaluate(observed, u, draws)
    return match(x, u, volumes, draws, log_density, is_box(observed))


@filter_jit
def _evaluate(observed: Prior, u: Rows, draws: Rows) -> tuple[Rows, Rows, Array]:
    """The outputs, the draws and the log-density at the outputs. A box becomes the unit cube."""
    log_density = observed.log_prob_of_rows(u)
    if not is_box(observed):
        return u, draws, log_density
    unit = jnp.nan_to_num(observed.to_unit(u), nan=-1e9, posinf=1e9, neginf=-1e9)
    return unit, observed.to_unit(draws), jnp.where(jnp.isfinite(log_density), 0, log_density)


def _as_sides(bins: Any, outputs: int) -> tuple[int, ...]:
    sides = tuple(as_count(side, "bins") for side in (bins if np.ndim(bins) else [bins] * outputs))
    if len(sides) != outputs:
        raise ValueError(f"`bins` has {len(sides)} values, but the model has {outputs} outputs.")
    if math.prod(sides) > MAX_BINS:
        raise ValueError(
            f"`bins` asks for a grid of {math.prod(sides):,} bins on {outputs} outputs, and the "
            f"limit is {MAX_BINS:,}. Leave `bins` out, or pass `centres`."
        )
    return sides


def _as_centres(centres: Any, observed: Prior | Rows, outputs: int, key: PRNGKeyArray) -> Rows:
    if np.ndim(centres):
        return as_points(centres, "centres", outputs)[0]
    count = as_count(centres, "centres")
    require_fits((count, outputs), "centres")
    if isinstance(observed, Prior):
        return observed.nodes(key, count)
    if count > len(observed):
        raise ValueError(f"`centres` is {count}, but there are {len(observed)} observed samples.")
    return filter_jit(jax.random.choice)(key, observed, (count,), replace=False)


@jit
def _normalise(masses: Float[Array, " n"]) -> tuple[Float[Array, " n"], Float[Array, ""]]:
    total = masses.sum()
    lost = jnp.where(1 - total > 512 * jnp.finfo(total.dtype).eps, 1 - total, 0)
    return divide(masses, total), lost


def _checked(weights: Array, lost: Array, found: Match | None, max_lost: Any) -> Array:
    loss = lost if is_traced(lost) else np.asarray(lost)
    if max_lost is not None:
        max_lost = as_scalar(max_lost, "max_lost")
        max_lost = max_lost if is_traced(max_lost) else np.asarray(max_lost)
    if found is not None:
        weights = require_enough_nodes(weights, found, loss, max_lost)
    if max_lost is not None:
        share = "too much" if is_traced(loss) else f"{loss:.0%}"
        weights = require(
            loss <= max_lost,
            f"The model cannot explain the data: {share} of `observed` lies where no output falls. "
            "Widen the prior, or check the model and the units. With more outputs than inputs, "
            "noise alone does this: give its SD as `noise`. To invert just the part that is "
            "reached, raise `max_lost`.",
            weights,
        )
    return require(
        loss < 1,
        "No output falls where `observed` has probability. Either the model cannot explain the "
        "data, or there are too few nodes for so narrow a measure.",
        weights,
    )
