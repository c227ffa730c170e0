"""A preconditioner for many columns, which never forms a k × k matrix.

Readouts of one model are nearly collinear, so the Gram matrix G in the dual's Hessian has few large
eigenvalues. A random k × r matrix Ω finds them: L Lᵀ = GΩ (ΩᵀGΩ)⁻¹ (GΩ)ᵀ is Nyström's
approximation of G. The preconditioner is L Lᵀ + D, where the diagonal matrix D restores the
Hessian's own diagonal. It costs O(N k r) to make and O(k r) to apply.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxuq._jax import matmul
from jaxuq.moments import sums
from jaxuq.moments.dual import Dual, Params, Scores
from jaxuq.moments.problem import Scalar, Vector
from jaxuq.priors.sobol import quick_uniform

# Ω favours the columns that the penalty holds least, but by no more than the root of this.
_MOST_FAVOUR = 1e6
# The preconditioner is made again once this share of the rows' weight in the Hessian has changed.
_MOST_CHANGE = 0.03


class LowRankMetric(NamedTuple):
    """A `Metric` whose factor is not stored. See that class for the last three fields.

    With D^(-1/2) L = V S Wᵀ, the factor for the centred columns is D^(-1/2) (I + V C Vᵀ), where
    C = (I + S²)^(-1/2) − I.
    """

    scale: Vector
    """The diagonal of D^(-1/2)."""
    vectors: Float[Array, "k r"]
    changes: Float[Array, " r"]
    """The diagonal of C."""
    mean: Vector
    """What was taken from each column to centre it."""
    rows: Scores
    """Each row's weight in the Hessian that this stands for."""
    rounding: Scalar
    curvature: Vector
    mass: Scalar

    def is_stale(self, dual: Dual, scores: Scores) -> Bool[Array, ""]:
        return jnp.abs(dual.row_weights(scores) - self.rows).sum() >= _MOST_CHANGE * self.mass

    @staticmethod
    def blank(params: Params, rows: Scores, rank: int) -> "LowRankMetric":
        zeros = jnp.zeros((params.size - 1, rank), params.dtype)
        vector, zero = zeros[:, 0], zeros[0, 0]
        return LowRankMetric(
            vector, zeros, zeros[0], vector, jnp.zeros_like(rows), zero, vector, zero
        )

    def to_local(self, gradient: Params) -> Params:
        """Fᵀ gradient: the gradient in coordinates where the Hessian is near the identity."""
        centred = self.scale * (gradient[1:] - gradient[0] * self.mean)
        return jnp.append(gradient[0] * jax.lax.rsqrt(self.mass), self._shrunk(centred))

    def from_local(self, move: Params) -> Params:
        """F move: a move in those coordinates, as a change of the dual's variables."""
        change = self.scale * self._shrunk(move[1:])
        return jnp.append(move[0] * jax.lax.rsqrt(self.mass) - matmul(self.mean, change), change)

    def _shrunk(self, vector: Vector) -> Vector:
        return vector + matmul(self.vectors, self.changes * matmul(vector, self.vectors))

    def decrement(self, gradient: Params) -> Scalar:
        return jnp.linalg.norm(self.to_local(gradient))

    def descent(self, gradient: Params) -> Params:
        return -self.from_local(self.to_local(gradient))


def low_rank_metric(dual: Dual, params: Params, scores: Scores, rank: int) -> LowRankMetric:
    eps, sparse = jnp.finfo(params.dtype).eps, dual.problem.terms.regulariser.sparse
    curvature, mass, mean = dual.centring(scores)
    draws = quick_uniform(jax.random.key(0), (mean.size, rank)).astype(params.dtype) - 0.5
    # A product with random signs gives a matrix's diagonal, and exactly so if that is all it has.
    signs = jnp.where(draws[:, 0] < 0, -1, 1).astype(params.dtype)
    penalty = jnp.abs(jax.jvp(jax.grad(dual.penalty), (params[1:],), (signs,))[1])
    probes = draws * jax.lax.rsqrt(penalty + 1 / _MOST_FAVOUR)[:, None]

    def partial_sum(weights: Scores, rows: Float[Array, "n k"]) -> Float[Array, "1+r k"]:
        centred = rows - mean
        products = matmul((weights[:, None] * matmul(centred, probes)).T, centred)
        return jnp.vstack([matmul(weights, centred**2), products])

    totals = sums.sum_rows(partial_sum, curvature, dual.columns, sparse=sparse)
    diagonal, sketch = totals[0], totals[1:]
    values, vectors = jnp.linalg.eigh(matmul(sketch, probes))
    # The shift keeps rounding error from passing for an eigenvalue, so that L Lᵀ stays below G.
    shift = 8 * eps * values[-1] + jnp.finfo(params.dtype).tiny
    low = matmul(sketch.T, vectors * jax.lax.rsqrt(jnp.abs(values) + shift))
    left_over = jnp.maximum(diagonal - jnp.sum(low**2, 1), 8 * eps * (diagonal + eps))
    scale = jax.lax.rsqrt(left_over + penalty)
    vectors, values, _ = jnp.linalg.svd(scale[:, None] * low, full_matrices=False)
    rounding = dual.decrement_rounding(
        params, mean, diagonal, mass, lambda sizes: penalty * sizes, lambda errors: scale * errors
    )
    changes = jax.lax.rsqrt(1 + values**2) - 1
    return LowRankMetric(scale, vectors, changes, mean, curvature, rounding, diagonal, mass)
