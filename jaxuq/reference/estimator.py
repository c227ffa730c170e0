"""Penalised least squares for a family's parameters φ, by Gauss–Newton steps in a trust region.

It minimises (t(φ) − t̂)ᵀ V⁻¹ (t(φ) − t̂) + |φ|², where t̂ are the measured statistics and t(φ) those
that the population predicts. Their covariance V comes from the population too, and is held fixed
within a step. A multiple of the identity, the *slack*, is added to V at first and shrunk to zero,
so that a start far from the answer is not led by the statistics' fine detail.
"""

from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Bool, Float, Int

from jaxuq._arrays import library
from jaxuq.data.assay import Assay
from jaxuq.reference.family import Vector
from jaxuq.reference.statistics import Outputs, Statistics, Values, Weights

Scalar = Float[Array, ""]

MAX_STEPS = 80
_SLACK_DECAY = 0.1
# The data contradict a population past the 99.9% point of χ².
LEAST_P_VALUE = 1e-3


class Averages(NamedTuple):
    """The population at some φ, as weighted rows of outputs, and what they average to."""

    u: Outputs
    weights: Weights
    assay: Assay
    features: Float[Array, " features"]
    slopes: Float[Array, "parameters features"]
    """The derivatives of the features' averages by φ."""
    normal: Float[Array, "simulated r"]
    """Fixed draws from which readings are simulated."""
    accuracy: Any
    """How many independent individuals would give averages as accurate."""


class Local(NamedTuple):
    """The problem linearised at `phi`."""

    phi: Vector
    predicted: Values
    jacobian: Float[Array, "m parameters"]
    expected: Values
    """The measured statistics, less their bias."""
    covariances: Float[Array, "designs m m"]
    whitener: Float[Array, "m m"]
    """W, with WᵀW the inverse of the first covariance, plus a ridge and the slack."""
    centre: Vector

    @property
    def standardised(self) -> Float[Array, "m parameters"]:
        """W J, the Jacobian of the residuals."""
        return library(self.phi).matmul(self.whitener, self.jacobian)

    def residuals(self, predicted: Values) -> Values:
        return library(predicted).matmul(self.whitener, predicted - self.expected)

    def cost(self, phi: Vector, predicted: Values) -> Scalar:
        return (self.residuals(predicted) ** 2).sum() + ((phi - self.centre) ** 2).sum()

    def gradient(self) -> Vector:
        """Half the gradient of the cost, which is zero at the estimate."""
        pull = library(self.phi).matmul(self.residuals(self.predicted), self.standardised)
        return pull + self.phi - self.centre


def linearise(statistics: Statistics, at: Averages, phi: Vector, slack: Any) -> Local:
    xp, moments = library(phi), statistics.moments(at.features)
    bias, covariances, ridge = statistics.sampling_error(
        at.u, at.weights, at.assay, moments, at.normal, at.accuracy
    )
    widened = covariances[0] + xp.diag(ridge + slack)
    return Local(
        phi=phi,
        predicted=statistics.values(moments),
        jacobian=statistics.first_order(moments, at.slopes).T,
        expected=statistics.observed - bias,
        covariances=covariances,
        whitener=xp.invert_lower(xp.linalg.cholesky(widened)),
        centre=xp.zeros_like(phi),
    )


class Search(NamedTuple):
    """The last point accepted, and the `trial` to judge next."""

    local: Local
    trial: Vector
    promised: Scalar
    """The fall in the cost that the linearisation predicts at the trial."""
    radius: Scalar
    slack: Scalar
    """The slack with which to linearise at the trial."""
    exact: Bool[Array, ""]
    """Whether `local` was made without slack."""
    steps: Int[Array, ""]
    done: Bool[Array, ""]


def begin(statistics: Statistics, phi: Vector, slack: Any) -> Search:
    """A search whose first trial is `phi`. Until that is accepted, nothing is known."""
    xp, m = library(phi), len(statistics.observed)
    square, zero = xp.zeros(statistics.overlaps.shape, phi.dtype), xp.zeros((), phi.dtype)
    blank = square[0, 0]
    nothing = Local(phi, blank, xp.zeros((m, phi.size), phi.dtype), blank, square, square[0], phi)
    no = xp.zeros((), bool)
    return Search(nothing, phi, zero, zero + 1, zero + slack, no, xp.zeros((), "int32"), no)


def advance(search: Search, new: Local, tolerance: float) -> Search:
    """Judge the trial, linearised as `new` with the search's slack, and propose the next.

    The search ends once a full step would move φ by under `tolerance` standard errors.
    """
    xp, old = library(new), search.local
    fall = old.cost(old.phi, old.predicted) - old.cost(new.phi, new.predicted)
    # A step too small to judge is still taken, since V and the slack have moved on.
    negligible = (search.promised < 0.1) & (fall > -0.1) | (search.steps == 0)
    accepted = xp.isfinite(new.gradient()).all() & ((fall > 0) | negligible)
    local = jax.tree.map(lambda a, b: xp.where(accepted, a, b), new, old)
    exact = xp.where(accepted, search.slack == 0, search.exact)

    length, gain = xp.linalg.norm(new.phi - old.phi), fall / (search.promised + 1e-30)
    radius = xp.where(gain > 0.7, xp.maximum(search.radius, 2 * length), search.radius)
    radius = xp.where(accepted & (gain > 0.25), radius, length / xp.where(accepted, 2, 4))
    radius = xp.where(negligible & ~search.exact, search.radius, radius)
    step, promised, remaining = _step_within(local, radius)

    # The slack shrinks once the misfit that is left is of its own size.
    settled = accepted & ((remaining < len(local.predicted)) | (promised > 0.9 * remaining))
    slack = xp.where(settled | (promised < 0.1), _SLACK_DECAY * search.slack, search.slack)
    slack = xp.where(slack < 0.3 * xp.diag(local.covariances[0]).min(), 0, slack)
    # A poor fit has wider errors, and no need of the last digits.
    excess = xp.maximum(local.cost(local.phi, local.predicted) - len(local.predicted), 0)
    done = exact & (promised < tolerance**2 * (1 + excess / 5)) | (search.steps + 1 >= MAX_STEPS)
    return Search(local, local.phi + step, promised, radius, slack, exact, search.steps + 1, done)


def _step_within(local: Local, radius: Scalar) -> tuple[Vector, Scalar, Scalar]:
    """The Levenberg–Marquardt step no longer than `radius`, its fall in cost, and a full step's.

    With W J = U S Vᵀ, the step at damping μ is −(V S² Vᵀ + (1 + μ) I)⁻¹ times the gradient.
    """
    xp = library(local.phi)
    left, s, right = xp.linalg.svd(local.standardised, full_matrices=False)
    away = local.phi - local.centre
    seen = xp.matmul(right, away)
    unseen = away - xp.matmul(seen, right)
    # The gradient along each singular vector, and last along the part of φ that no statistic sees.
    gradient = s * xp.matmul(local.residuals(local.predicted), left) + seen
    gradient, curvature = xp.append(gradient, xp.linalg.norm(unseen)), xp.append(s**2, 0) + 1
    dampings = xp.append(0, xp.logspace(-1, 14, 91, dtype=s.dtype))
    moves = gradient / (curvature + dampings[:, None])
    least = xp.sum(xp.linalg.norm(moves, axis=1)[:-1] > radius)
    falls = xp.sum(moves * (2 * gradient - curvature * moves), 1)
    step = -xp.matmul(moves[least, :-1], right) - unseen / (1 + dampings[least])
    return step, falls[least], falls[0]


class Inferred(NamedTuple):
    """The fitted parameters, their uncertainty, and the test of fit."""

    phi: Vector
    roots: Float[Array, "designs parameters draws"]
    """Under each design, a matrix R with R Rᵀ the covariance of φ."""
    noise_roots: Float[Array, "designs m m"]
    """The same for the statistics."""
    residuals: Values
    """Each predicted statistic less the measured one, in its own standard errors."""
    chi2: Scalar
    dof: Scalar
    p_value: Scalar
    cost: Scalar
    """χ² plus the penalty."""
    converged: Bool[Array, ""]

    @property
    def passes(self) -> Bool[Array, ""]:
        return self.p_value >= LEAST_P_VALUE


def conclude(search: Search) -> Inferred:
    """Errors e in the statistics and p in the penalty's centre move φ by H⁻¹(Aᵀ W e + p).

    Here A = W J and H = AᵀA + I. Under the design that weights the fit, cov φ is about H⁻¹.
    """
    xp, local = library(search.trial), search.local
    (m, size), dtype = local.jacobian.shape, local.phi.dtype
    q, r = xp.linalg.qr(xp.vstack([local.standardised, xp.eye(size, dtype=dtype)]))
    gain = xp.matmul(q, xp.invert_lower(r.T)).T
    noise_roots = xp.linalg.cholesky(local.covariances)
    errors = xp.matmul(local.whitener, noise_roots)
    of_penalty = xp.broadcast_to(gain[:, m:], (len(errors), size, size))
    roots = xp.concatenate([xp.matmul(gain[:, :m], errors), of_penalty], -1)

    # What the fit leaves of the errors is matched to a scaled χ² by two moments (Satterthwaite).
    left = errors - xp.matmul(q[:m], xp.matmul(q[:m].T, errors))
    products = xp.matmul(errors.mT, left)
    mean = xp.trace(products, axis1=1, axis2=2) + 1
    squares = xp.sum(products**2, (1, 2)) + 1
    chi2 = xp.sum(local.residuals(local.predicted) ** 2)
    p_value = xp.gammaincc(mean**2 / squares / 2, chi2 * mean / squares / 2).max()
    residuals = (local.predicted - local.expected) / xp.sqrt(xp.diag(local.covariances[0]))
    cost = local.cost(local.phi, local.predicted)
    converged = search.exact & (search.promised < 1 + 0.01 * cost)
    return Inferred(
        local.phi, roots, noise_roots, residuals, chi2, mean[0], p_value, cost, converged
    )
