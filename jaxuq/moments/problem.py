"""The discretised primal problem, in centred and scaled columns."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxuq import _weighted
from jaxuq._jax import heaviest, matmul
from jaxuq.data.summary import Summary
from jaxuq.models.base import replaced
from jaxuq.moments import sums
from jaxuq.moments.constraints import Constraint
from jaxuq.moments.losses import Loss
from jaxuq.moments.nodes import Nodes
from jaxuq.moments.regularisers import Regulariser
from jaxuq.moments.target import Target

Scalar = Float[Array, ""]
Vector = Float[Array, " k"]


class Terms(eqx.Module):
    """Everything that defines a fit, other than the nodes and λ.

    Its k columns are the target's m, then the model's outputs if a constraint holds them.
    """

    target: Target
    loss: Loss
    constraint: Constraint | None
    regulariser: Regulariser

    @property
    def m(self) -> int:
        return self.target.y.shape[-1]

    def with_target(self, y: Float[Array, " m"]) -> "Terms":
        return replaced(self, target=replaced(self.target, y=y))

    def count_columns(self, u: Float[Array, "n q"]) -> int:
        return self.m + (self.constraint is not None) * u.shape[1]

    def without_readings(self) -> "Terms":
        """Without what grows with a table's length, so that compiled programs are shared."""
        target = self.target
        if not isinstance(target.statistics, Summary) or target.statistics.rows is None:
            return self
        target = Target(target.y, target.sigma, target.A, target.statistics.without_readings())
        return Terms(target, self.loss, self.constraint, self.regulariser)

    def columns(self, x: Float[Array, "n d"], u: Float[Array, "n q"]) -> Float[Array, "n k"]:
        measured = self.target.columns(x, u).astype(u.dtype)
        return measured if self.constraint is None else jnp.hstack([measured, u])

    def standardise(self, differences: Float[Array, "*n k"]) -> Float[Array, "*n k"]:
        measured = self.target.standardise(differences[..., : self.m]).astype(differences.dtype)
        return jnp.concatenate([measured, differences[..., self.m :]], -1)

    def standardised_size(self, values: Vector) -> Vector:
        """The sum of the absolute terms in each entry of `standardise(values)`."""
        if self.target.sigma is None or self.target.sigma.ndim < 2:
            return jnp.abs(self.standardise(values))
        return matmul(jnp.abs(values), jnp.abs(self.standardise(jnp.eye(values.size))))


class Problem(eqx.Module):
    """Minimise Σ weights · φ(ρ) + G(v) over densities ρ, where v is the mean of `z` under ρ.

    G is the loss over λ, plus the constraint. It acts on `offset + scale * v`: the standardised
    residuals, then the constrained means. `centre` and `scale` only change variables, so they
    carry no derivative.
    """

    terms: Terms
    z: Float[Array, "n k"]
    weights: Float[Array, " n"]
    centre: Vector
    scale: Vector
    offset: Vector
    spread: Vector
    """Each column's standard deviation under the prior."""
    rounding: Vector
    """The rounding error of each column's entries."""
    noise: Vector
    """The least variation of a column that is fitted. An exact fit ignores the model's error."""

    @staticmethod
    def build(terms: Terms, nodes: Nodes, *, exact: Bool[Array, ""]) -> "Problem":
        """`exact` says whether λ is zero."""
        raw, weights, ok = terms.columns(nodes.x, nodes.u), nodes.weights, nodes.ok
        frozen_terms, frozen, mass = jax.lax.stop_gradient((terms, raw, weights))
        # Starting from one row keeps a constant column exactly constant.
        origin = heaviest(mass, frozen)
        centre = origin + sums.mean(mass, frozen, lambda rows: rows - origin)
        variance = sums.mean(
            mass, frozen, lambda rows: frozen_terms.standardise(rows - centre) ** 2
        )
        z, spread = jnp.where(ok[:, None], terms.standardise(raw - centre), 0), jnp.sqrt(variance)
        size = frozen_terms.standardised_size(centre)
        scale = _scales(terms, spread, exact)
        magnitude = (size + 30 * spread) / scale
        rounding = (jnp.finfo(z.dtype).eps * magnitude).astype(z.dtype)
        of_model = nodes.eps * magnitude + nodes.model_error * spread / scale
        noise = jnp.where(exact, of_model, rounding).astype(z.dtype)
        offset = _offset(terms, centre)
        return Problem(
            terms, z / scale, weights, centre, scale, offset, spread / scale, rounding, noise
        )

    def with_target(self, y: Float[Array, " m"]) -> "Problem":
        terms = self.terms.with_target(y)
        return replaced(self, terms=terms, offset=_offset(terms, self.centre))

    def node_weights(self, scores: Float[Array, " n"]) -> Float[Array, " n"]:
        mass = self.weights * self.terms.regulariser.density(scores)
        return mass / mass.sum()

    def loss(self, means: Vector) -> Scalar:
        return self.terms.loss((self.offset + self.scale * means)[: self.terms.m]).sum()

    def chi2(self, weights: Float[Array, " n"]) -> Scalar:
        return 2 * self.loss(_weighted.total(weights, self.z))

    def scaled_lam(self, lam: Scalar) -> Scalar:
        """λ / scale², capped where the density is the prior to within rounding."""
        unit = self.scale[: self.terms.m].max()
        limits = jnp.finfo(unit.dtype)
        return jnp.minimum(jnp.minimum(lam, limits.max) / unit / unit, limits.eps**-2)

    def room_to_improve(self, scores: Float[Array, " n"]) -> Scalar:
        """λ times this bounds how much lower the loss of any other density can be.

        The loss is convex, and at the optimum its slope towards a node is -λ times the score.
        """
        highest = scores.max(where=self.weights > 0, initial=-jnp.inf)
        return highest - _weighted.total(self.node_weights(scores), scores)

    def prox(self, means: Vector, step: Vector, lam: Scalar) -> Vector:
        """The prox of G. At λ = 0 the loss becomes the set on which it is zero."""
        m, constraint = self.terms.m, self.terms.constraint
        values = self.offset + self.scale * means
        hard = jnp.sqrt(jnp.finfo(means.dtype).max)
        loss_step = self.scale[:m] ** 2 * step[:m] / jnp.where(lam > 0, lam, 1)
        moved = [self.terms.loss.prox(values[:m], jnp.where(lam > 0, loss_step, hard))]
        if constraint is not None:
            moved.append(constraint.project(values[m:]))
        return (jnp.concatenate(moved).astype(means.dtype) - self.offset) / self.scale

    def prox_step(self, variance: Vector) -> Vector:
        """A step for the prox, given the curvature of the dual's integral along each column.

        A longer step needs fewer rounds, but magnifies rounding error. At 30 times the curvature,
        each round cuts the error about 30-fold.
        """
        m, constraint = self.terms.m, self.terms.constraint
        variance += 1e-6 * jnp.where(self.spread > self.noise, self.spread, 1) ** 2
        if constraint is not None and not constraint.separable:
            variance = variance.at[m:].set(variance[m:].max())
        return 30 * variance

    def nearest_exact(self, means: Vector) -> Vector:
        """The nearest means that have no loss and meet the constraint."""
        return self.prox(means, jnp.ones_like(means), jnp.zeros((), means.dtype))

    def hard_columns(self, lam: Scalar) -> Bool[Array, " k"]:
        """The columns that must be met exactly."""
        return (jnp.arange(self.offset.size) >= self.terms.m) | (lam == 0)


def _offset(terms: Terms, centre: Vector) -> Vector:
    y = terms.target.y.astype(centre.dtype)
    return terms.standardise(centre - jnp.pad(y, (0, centre.size - terms.m)))


def _scales(terms: Terms, spread: Vector, exact: Bool[Array, ""]) -> Vector:
    """What to divide each column by.

    The loss's columns share one scale, which keeps their relative weights. So do those of a
    constraint that is not separable, such as a ball.
    """

    def shared(block: Vector) -> Vector:
        return jnp.full_like(block, jnp.where(block.max() > 0, block.max(), 1))

    def at_most(block: Vector, times: Array | float) -> Vector:
        return jnp.where(block > 0, jnp.minimum(shared(block), times * block), shared(block))

    measured, held = spread[: terms.m], spread[terms.m :]
    # Relative weights do not affect an exact match, so there a tiny column may be scaled up.
    scales = [at_most(measured, jnp.where(exact, 1e3, jnp.inf))]
    if terms.constraint is not None:
        scales.append(at_most(held, 1 if terms.constraint.separable else jnp.inf))
    return jnp.concatenate(scales).astype(spread.dtype)
