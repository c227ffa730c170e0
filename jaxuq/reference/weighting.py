"""Learn a normal reference on given nodes, by weighting them. It traces, and has derivatives.

A node's weight is multiplied by the family's density over the prior's. The prior is taken as flat
in y between its bounds, and as standard normal where it has none. The arrays may be NumPy's too.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxuq import _weighted
from jaxuq._arrays import central_slopes, library
from jaxuq._jax import divide, drive, heaviest, matmul
from jaxuq.priors.base import Rows
from jaxuq.reference.coordinates import Coordinates, Extent
from jaxuq.reference.estimator import (
    Averages,
    Inferred,
    Local,
    Search,
    advance,
    begin,
    conclude,
    linearise,
)
from jaxuq.reference.family import USUAL_SPREAD, Family, Vector
from jaxuq.reference.statistics import Outputs, Statistics, Weights

_MOST_CORRELATED = 12
# In standard errors. It is small enough for derivatives to agree with differences of the result.
_TOLERANCE = 0.01
_FEWEST_NODES = 20
# With over four times this many nodes, the search begins on this many, while enough carry weight.
_SAMPLE, _FEWEST_IN_SAMPLE = 4096, 100
# A node of under this share of the heaviest's weight lies over six spreads from the centre.
_NEGLIGIBLE = 1e-9
# A prime, so that rows of any length take different draws.
_DRAWS = 65_537
# Where the family fails, this share of the prior is kept, so that reweighting can reach any node.
_SHARE_OF_PRIOR = 1e-3
# Spreads in y at which a weighted prior is about the prior itself, with and without bounds.
_WIDE, _WIDE_WITHOUT_BOUNDS = 3.0, 0.95
# Beforehand, the SD of an input's skewness and that of its excess kurtosis.
_SKEWNESS, _KURTOSIS = 0.5, 1.0


class Reference(eqx.Module):
    """A learnt reference measure, as its density relative to the prior."""

    family: Family
    estimate: Inferred
    log_mass: Float[Array, ""]
    fits: Bool[Array, ""]
    """Whether it passed the test of fit, on enough nodes."""

    def log_ratio(self, x: Rows) -> Float[Array, " n"]:
        family = self.family
        learnt = log_tilt(family, self.estimate.phi, family.coordinates.to_y(x))[0] - self.log_mass
        mixed = jnp.logaddexp(learnt + math.log1p(-_SHARE_OF_PRIOR), math.log(_SHARE_OF_PRIOR))
        return jnp.where(self.fits, learnt, mixed)

    def mixed(self, learnt: Weights, prior: Weights) -> Weights:
        """The nodes' weights under this reference, from those under its normal law."""
        mixed = (1 - _SHARE_OF_PRIOR) * learnt + _SHARE_OF_PRIOR * prior
        return library(learnt).where(self.fits, learnt, mixed)

    def spread_errors(self) -> np.ndarray:
        """The standard error of each free input's log-spread, under the worse design."""
        moves = self.family.split(np.asarray(self.estimate.roots).mT).spread
        return np.linalg.norm(moves, axis=1).max(0)


class Weighted(NamedTuple):
    """All that the reference depends on."""

    family: Family
    statistics: Statistics
    y: Float[Array, "n free"]
    u: Outputs
    weights: Weights
    features: Float[Array, "n features"]

    @staticmethod
    def of(
        prior: Extent | None, x: Rows, u: Outputs, weights: Weights, statistics: Statistics
    ) -> "Weighted":
        x = library(x).where(weights[:, None] > 0, x, heaviest(weights, x))
        coordinates = Coordinates.of(prior, x, weights)
        size = len(coordinates.free)
        family = Family(coordinates, tuple(range(size)), correlated=size <= _MOST_CORRELATED)
        features = statistics.features(u, statistics.assay)
        y, u, features = map(_by_columns, (coordinates.to_y(x), u, features))
        return Weighted(family, statistics, y, u, weights, features)

    def sample(self, n: int) -> "Weighted":
        """`n` of the nodes, chosen at random: a regular choice could follow their pattern."""
        rows = np.sort(np.random.default_rng(0).choice(len(self.y), n, replace=False))
        y, u, weights, features = (_rows(part, rows) for part in self[2:])
        return Weighted(
            self.family, self.statistics, y, u, divide(weights, weights.sum()), features
        )


def _by_columns(array: Any) -> Any:
    """NumPy's loops are several times quicker down long columns than along short rows."""
    return np.asfortranarray(array) if isinstance(array, np.ndarray) else array


def _rows(array: Any, rows: np.ndarray) -> Any:
    return array.T.take(rows, -1, mode="clip").T


def learn(nodes: Weighted) -> tuple[Reference, Weights]:
    """The reference, and the nodes' weights under it."""
    xp, estimate = library(nodes.y), _solve(linearised, nodes)
    weights, log_mass = _tilted(nodes, estimate.phi)
    enough = _ess(weights) >= xp.minimum(_FEWEST_NODES, _ess(nodes.weights) / 16)
    reference = Reference(nodes.family, estimate, log_mass, estimate.passes & enough)
    return reference, reference.mixed(weights, nodes.weights)


def least_cost(nodes: Weighted) -> Float[Array, ""]:
    """The least penalised χ² of any near-normal population, in the data's own error bars."""
    phi = _solve(_with_fixed_errors, nodes).phi
    local = _with_fixed_errors(nodes, phi, 0)
    return local.cost(phi, local.predicted)


def _unbounded(family: Family) -> Bool[Array, " free"]:
    xp, coordinates = library(family), family.coordinates
    return xp.isinf(coordinates.lower) & xp.isinf(coordinates.upper)


def _wide(family: Family) -> Float[Array, " free"]:
    return library(family).where(_unbounded(family), _WIDE_WITHOUT_BOUNDS, _WIDE)


def _at_spreads(family: Family, spreads: Array) -> Vector:
    """φ with these spreads, and the first guess for all else."""
    xp, size = library(spreads), len(spreads)
    log_spreads = xp.log(spreads / USUAL_SPREAD).astype(family.coordinates.scale.dtype)
    return xp.pad(log_spreads, (size, family.size - 2 * size))


def normal_law(family: Family, phi: Vector) -> tuple[Array, Array]:
    """The mean m and the Cholesky factor L of the covariance."""
    law = family.law(phi)
    return law.location[..., 0, :], law.spread[..., 0, :, None] * law.factor


def log_tilt(family: Family, phi: Vector, y: Array) -> tuple[Array, Array, Array]:
    """The log of the density over the prior's, up to a constant; z = L⁻¹(y − m); and L⁻¹."""
    xp, (mean, factor) = library(phi, y), normal_law(family, phi)
    inverse = xp.invert_lower(factor)
    z = xp.matmul(inverse, (y - mean).T).T
    return (xp.where(_unbounded(family), y, 0) ** 2 - z**2).sum(1) / 2, z, inverse


def _tilted(nodes: Weighted, phi: Vector) -> tuple[Weights, Array]:
    """The nodes' weights under the law φ, and the log of their sum before it is made one."""
    return tilt(nodes.weights, log_tilt(nodes.family, phi, nodes.y)[0])


def tilt(weights: Weights, logs: Array) -> tuple[Weights, Array]:
    xp = library(weights, logs)
    top = xp.stop_gradient(xp.where(weights > 0, logs, -np.inf).max())
    tilted = weights * xp.exp(xp.where(weights > 0, logs - top, 0))
    return tilted / tilted.sum(), top + xp.log(tilted.sum())


def _ess(weights: Weights) -> Float[Array, ""]:
    return 1 / (weights**2).sum()


@cache
def _normal_draws() -> np.ndarray:
    """In one precision, so that the answer is the same in both."""
    return np.random.default_rng(0).standard_normal(_DRAWS, np.float32)


def _averages(nodes: Weighted, phi: Vector) -> tuple[Averages, Array]:
    """Also the variance of each y, over the family's before it is cut off at the bounds.

    An average's derivative is its covariance with the score zᵀL⁻¹ dm + zᵀL⁻¹ dL z.
    """
    xp, family, statistics = library(nodes.y, phi), nodes.family, nodes.statistics
    logs, z, inverse = log_tilt(family, phi, nodes.y)
    weights, _ = tilt(nodes.weights, logs)
    draws = xp.asarray(_normal_draws(), z.dtype)
    normal = xp.resize(draws, statistics.simulated_shape(len(z))[::-1]).T
    if isinstance(weights, np.ndarray) and len(normal) == len(z):
        # NumPy is not held to fixed shapes, and a narrow population leaves most nodes no weight.
        kept = np.flatnonzero(weights > _NEGLIGIBLE * weights.max())
        weights, z, normal, *rest = (_rows(a, kept) for a in (weights, z, normal, *nodes[2:]))
        nodes = Weighted(family, statistics, *rest)
    averages = _weighted.total(weights, nodes.features)
    rows, columns = pairs_of(family)
    monomials = xp.hstack([z, z[:, rows] * z[:, columns]]) * weights[:, None]
    if isinstance(phi, np.ndarray):
        of_mean, of_factor = central_slopes(partial(normal_law, family), phi)
    else:
        of_mean, of_factor = jax.vmap(jax.linearize(partial(normal_law, family), phi)[1])(
            jnp.eye(phi.size, dtype=phi.dtype)
        )
    of_factor = xp.matmul(inverse, of_factor)[:, rows, columns]
    scores = xp.hstack([xp.matmul(of_mean, inverse.T), of_factor])
    slopes = xp.matmul(scores, xp.matmul(monomials.T, nodes.features - averages))
    at = Averages(nodes.u, weights, statistics.assay, averages, slopes, normal, _ess(weights))
    variance = _weighted.total(weights, (nodes.y - _weighted.total(weights, nodes.y)) ** 2)
    return at, variance / (xp.invert_lower(inverse) ** 2).sum(1)


def pairs_of(family: Family) -> tuple[np.ndarray, ...]:
    """The entries of L that are not always zero."""
    size = len(family.varying)
    return np.tril_indices(size) if family.correlated else np.diag_indices(size)


def linearised(nodes: Weighted, phi: Vector, slack: Any) -> Local:
    at, kept = _averages(nodes, phi)
    local = linearise(nodes.statistics, at, phi, slack)
    return local._replace(centre=first_guess(nodes.family, local.standardised, kept))


def first_guess(family: Family, jacobian: Float[Array, "m parameters"], kept: Array) -> Vector:
    """The first guess of a spread widens to the prior's as the data lose hold of that input.

    Narrowing such an input would say what is not known, and would leave few nodes with weight.
    """
    xp, size = library(jacobian), len(kept)
    # A population's mean follows the location only as far as the bounds let it.
    by_mean = xp.matmul(jacobian[:, :size], xp.invert_lower(family.coordinates.factor))
    by_mean /= xp.clip(kept, 0.02, 1)
    # The share of each location's prior variance that the data leave, diag (AᵀA + I)⁻¹.
    root = xp.linalg.qr(xp.vstack([by_mean, xp.eye(size, dtype=kept.dtype)]))[0][-size:]
    unknown = xp.sum(root**2, 1)
    return _at_spreads(family, USUAL_SPREAD * (_wide(family) / USUAL_SPREAD) ** (unknown**2))


def _with_fixed_errors(nodes: Weighted, phi: Vector, slack: Any) -> Local:
    """The population may be skewed or long-tailed, or a model would be bent to make up for that.

    Edgeworth's series multiplies its density by 1 + a He₃(z) / 6 + b He₄(z) / 24 for each input,
    which moves the statistics by Sᵀ(a, b). Minimising over a and b, with the penalty a² + b² in
    units of their SDs, is the same as adding SᵀS to the statistics' covariance.
    """
    statistics, at = nodes.statistics, _averages(nodes, phi)[0]
    moments, variances = statistics.moments(at.features), statistics.errors**2
    z = log_tilt(nodes.family, phi, nodes.y)[1]
    shapes = jnp.hstack([_SKEWNESS * z * (z**2 - 3) / 6, _KURTOSIS * (z**4 - 6 * z**2 + 3) / 24])
    moves = matmul(shapes.T * at.weights, nodes.features - at.features)
    unit = jax.lax.rsqrt(variances + slack)
    # A QR factor of [S; I] is a root of SᵀS + I that does not square the condition number.
    stacked = [statistics.first_order(moments, moves) * unit, jnp.eye(len(unit), dtype=unit.dtype)]
    root = jnp.linalg.qr(jnp.vstack(stacked), "r")
    return Local(
        phi=phi,
        predicted=statistics.values(moments),
        jacobian=statistics.first_order(moments, at.slopes).T,
        expected=statistics.observed,
        covariances=jnp.broadcast_to(jnp.diag(variances), statistics.overlaps.shape),
        whitener=jax.scipy.linalg.solve_triangular(root, jnp.diag(unit), trans=1),
        centre=_at_spreads(nodes.family, jnp.minimum(_wide(nodes.family), 1)),
    )


def _solve(linearised: Callable[..., Local], nodes: Weighted) -> Inferred:
    xp = library(nodes.y)
    frozen, family = xp.stop_gradient(nodes), nodes.family

    def step(nodes: Weighted, search: Search) -> Search:
        return advance(search, linearised(nodes, search.trial, search.slack), _TOLERANCE)

    # Start wide enough for most nodes to carry weight, however many inputs there are.
    spread = max(1, (0.4 * nodes.y.shape[1]) ** 0.25)
    start = xp.stop_gradient(_at_spreads(family, xp.minimum(_wide(family), spread)))
    search = begin(frozen.statistics, start, 1.0)
    # Picking rows would move sharded ones between devices.
    if len(nodes.y) > 4 * _SAMPLE and jax.device_count() == 1:
        few = frozen.sample(_SAMPLE)

        def few_will_do(search: Search) -> Bool[Array, ""]:
            return ~search.done & (_ess(_tilted(few, search.trial)[0]) > _FEWEST_IN_SAMPLE)

        rough = drive(few_will_do, partial(step, few), search)
        search = begin(frozen.statistics, rough.local.phi, rough.slack)
    estimate = conclude(drive(lambda search: ~search.done, partial(step, frozen), search))
    if isinstance(estimate.phi, np.ndarray):
        return estimate
    return estimate._replace(phi=_optimum(linearised, nodes, estimate.phi))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _optimum(linearised: Callable[..., Local], nodes: Weighted, phi: Vector) -> Vector:
    """`phi`, with the derivatives that keep the cost's gradient at zero as `nodes` change."""
    return phi


@_optimum.defjvp
def _(linearised: Callable[..., Local], primals: Any, tangents: Any) -> tuple[Vector, Vector]:
    nodes, phi = primals[0], _optimum(linearised, *primals)

    def gradient(nodes: Weighted, phi: Vector) -> Vector:
        return linearised(nodes, phi, 0).gradient()

    _, push = jax.jvp(partial(gradient, phi=phi), (nodes,), (tangents[0],))
    return phi, -jnp.linalg.solve(jax.jacfwd(gradient, 1)(nodes, phi), push)
