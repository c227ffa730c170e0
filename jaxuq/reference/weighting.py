"""Learn a normal reference on given nodes, by weighting them. It traces, and has derivatives.

A node's weight is multiplied by the family's density over the prior's. The prior is taken as flat
in y between its bounds, and as standard normal where it has none.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxuq import _weighted
from jaxuq._jax import heaviest, matmul
from jaxuq.priors.base import Rows
from jaxuq.reference.coordinates import Coordinates, Extent
from jaxuq.reference.estimator import Averages, Inferred, Local, advance, begin, conclude, linearise
from jaxuq.reference.family import USUAL_SPREAD, Family, Vector
from jaxuq.reference.statistics import Outputs, Statistics, Values, Weights

_MOST_CORRELATED = 12
# In standard errors. It is small enough for derivatives to agree with differences of the result.
_TOLERANCE = 0.01
_FEWEST_NODES = 20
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
        learnt = _log_tilt(family, self.estimate.phi, family.coordinates.to_y(x))[0] - self.log_mass
        mixed = jnp.logaddexp(learnt + math.log1p(-_SHARE_OF_PRIOR), math.log(_SHARE_OF_PRIOR))
        return jnp.where(self.fits, learnt, mixed)

    def shifts(self, key: PRNGKeyArray, n: int) -> list[list["Shift"]]:
        """For each design, `n` draws of the sampling error and of the error of the first guess."""
        phi, roots = (np.asarray(part) for part in (self.estimate.phi, self.estimate.noise_roots))
        draws = np.asarray(jax.random.normal(key, (n, roots.shape[-1] + phi.size), phi.dtype))
        errors, guesses = np.split(draws, [roots.shape[-1]], 1)
        return [list(map(partial(Shift, phi), errors @ root.T, guesses)) for root in roots]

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
        x = jnp.where(weights[:, None] > 0, x, heaviest(weights, x))
        coordinates = Coordinates.of(prior, x, weights)
        size = len(coordinates.free)
        family = Family(coordinates, tuple(range(size)), correlated=size <= _MOST_CORRELATED)
        features = statistics.features(u, statistics.assay)
        return Weighted(family, statistics, coordinates.to_y(x), u, weights, features)


class Shift(NamedTuple):
    """For a bootstrap replicate: its start, and errors in the statistics and in the first guess."""

    start: Vector
    statistics: Values
    centre: Vector


def learn(nodes: Weighted, shift: Shift | None = None) -> tuple[Reference, Weights]:
    """The reference, and the nodes' weights under it."""
    estimate = _solve(partial(_linearised, shift=shift), nodes, shift)
    log_tilt = _log_tilt(nodes.family, estimate.phi, nodes.y)[0]
    weights, log_mass = _tilted(nodes.weights, log_tilt)
    enough = _weighted.ess(weights) >= jnp.minimum(_FEWEST_NODES, _weighted.ess(nodes.weights) / 16)
    fits = estimate.passes & enough
    mixed = (1 - _SHARE_OF_PRIOR) * weights + _SHARE_OF_PRIOR * nodes.weights
    return Reference(nodes.family, estimate, log_mass, fits), jnp.where(fits, weights, mixed)


def least_cost(nodes: Weighted) -> Float[Array, ""]:
    """The least penalised χ² of any near-normal population, in the data's own error bars."""
    phi = _solve(_with_fixed_errors, nodes, None).phi
    local = _with_fixed_errors(nodes, phi, 0)
    return local.cost(phi, local.predicted)


def _unbounded(family: Family) -> Bool[Array, " free"]:
    return jnp.isinf(family.coordinates.lower) & jnp.isinf(family.coordinates.upper)


def _wide(family: Family) -> Float[Array, " free"]:
    return jnp.where(_unbounded(family), _WIDE_WITHOUT_BOUNDS, _WIDE)


def _at_spreads(family: Family, spreads: Array) -> Vector:
    """φ with these spreads, and the first guess for all else."""
    size = len(spreads)
    log_spreads = jnp.log(spreads / USUAL_SPREAD).astype(family.coordinates.scale.dtype)
    return jnp.pad(log_spreads, (size, family.size - 2 * size))


def _normal(family: Family, phi: Vector) -> tuple[Array, Array]:
    """The mean m and the Cholesky factor L of the covariance."""
    law = family.law(phi)
    return law.location[0], law.spread[0][:, None] * law.factor


def _log_tilt(family: Family, phi: Vector, y: Array) -> tuple[Array, Array, Array]:
    """The log of the density over the prior's, up to a constant; z = L⁻¹(y − m); and L⁻¹."""
    mean, factor = _normal(family, phi)
    inverse = jax.scipy.linalg.solve_triangular(
        factor, jnp.eye(len(mean), dtype=y.dtype), lower=True
    )
    z = matmul(y - mean, inverse.T)
    return (jnp.where(_unbounded(family), y, 0) ** 2 - z**2).sum(1) / 2, z, inverse


def _tilted(weights: Weights, log_tilt: Array) -> tuple[Weights, Array]:
    top = jax.lax.stop_gradient(log_tilt.max(where=weights > 0, initial=-jnp.inf))
    tilted = weights * jnp.exp(jnp.where(weights > 0, log_tilt - top, 0))
    return tilted / tilted.sum(), top + jnp.log(tilted.sum())


def _averages(nodes: Weighted, phi: Vector) -> tuple[Averages, Array]:
    """Also the variance of each y, over the family's before it is cut off at the bounds.

    An average's derivative is its covariance with the score zᵀL⁻¹ dm + zᵀL⁻¹ dL z.
    """
    family, statistics, size = nodes.family, nodes.statistics, nodes.y.shape[1]
    log_tilt, z, inverse = _log_tilt(family, phi, nodes.y)
    weights, _ = _tilted(nodes.weights, log_tilt)
    averages = _weighted.total(weights, nodes.features)
    rows, columns = np.tril_indices(size) if family.correlated else np.diag_indices(size)
    monomials = jnp.hstack([z, z[:, rows] * z[:, columns]]) * weights[:, None]
    of_mean, of_factor = jax.jacfwd(partial(_normal, family))(phi)
    of_factor = jnp.tensordot(inverse, of_factor, 1, precision="highest")[rows, columns]
    scores = jnp.vstack([matmul(inverse, of_mean), of_factor])
    slopes = matmul(scores.T, matmul(monomials.T, nodes.features - averages))
    # Drawn in one precision, so that the answer is the same in both.
    normal = jax.random.normal(jax.random.key(0), statistics.simulated_shape(len(z)), jnp.float32)
    at = Averages(
        nodes.u,
        weights,
        statistics.assay,
        averages,
        slopes,
        normal.astype(z.dtype),
        _weighted.ess(weights),
    )
    kept = _weighted.std(weights, nodes.y) ** 2 / family.law(phi).spread[0] ** 2
    return at, kept


def _linearised(nodes: Weighted, phi: Vector, slack: Any, shift: Shift | None) -> Local:
    """The first guess of a spread widens to the prior's as the data lose hold of that input.

    Narrowing such an input would say what is not known, and would leave few nodes with weight.
    """
    family, size = nodes.family, nodes.y.shape[1]
    at, kept = _averages(nodes, phi)
    local = linearise(nodes.statistics, at, phi, slack)
    # A population's mean follows the location only as far as the bounds let it.
    by_mean = jnp.linalg.solve(family.coordinates.factor.T, local.standardised[:, :size].T).T
    by_mean /= jnp.clip(kept, 0.02, 1)
    # The share of each location's prior variance that the data leave, diag (AᵀA + I)⁻¹.
    root = jnp.linalg.qr(jnp.vstack([by_mean, jnp.eye(size, dtype=phi.dtype)]))[0][-size:]
    unknown = jnp.sum(root**2, 1)
    centre = _at_spreads(family, USUAL_SPREAD * (_wide(family) / USUAL_SPREAD) ** (unknown**2))
    if shift is None:
        return local._replace(centre=centre)
    return local._replace(centre=centre + shift.centre, expected=local.expected + shift.statistics)


def _with_fixed_errors(nodes: Weighted, phi: Vector, slack: Any) -> Local:
    """The population may be skewed or long-tailed, or a model would be bent to make up for that.

    Edgeworth's series multiplies its density by 1 + a He₃(z) / 6 + b He₄(z) / 24 for each input,
    which moves the statistics by Sᵀ(a, b). Minimising over a and b, with the penalty a² + b² in
    units of their SDs, is the same as adding SᵀS to the statistics' covariance.
    """
    statistics, at = nodes.statistics, _averages(nodes, phi)[0]
    moments, variances = statistics.moments(at.features), statistics.errors**2
    z = _log_tilt(nodes.family, phi, nodes.y)[1]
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


def _solve(linearised: Callable[..., Local], nodes: Weighted, shift: Shift | None) -> Inferred:
    frozen = jax.lax.stop_gradient(nodes)
    if shift is None:
        # Start wide enough for most nodes to carry weight, however many inputs there are.
        spread = max(1, (0.4 * nodes.y.shape[1]) ** 0.25)
        start, slack = _at_spreads(frozen.family, jnp.minimum(_wide(frozen.family), spread)), 1.0
    else:
        start, slack = shift.start, 0.0
    tolerance = _TOLERANCE if shift is None else 0.3
    search = jax.lax.while_loop(
        lambda search: ~search.done,
        lambda search: advance(search, linearised(frozen, search.trial, search.slack), tolerance),
        begin(frozen.statistics, start, slack),
    )
    estimate = conclude(search)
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
