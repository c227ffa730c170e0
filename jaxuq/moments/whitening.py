"""A change of the dual variables that makes collinear columns uncorrelated."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float

from jaxuq._jax import matmul
from jaxuq.moments.problem import Problem, Vector
from jaxuq.moments.sums import gram

Square = Float[Array, "k k"]
Vectors = Float[Array, "k ..."]
Rows = Float[Array, "*n k"]


class Whitening(eqx.Module):
    """The columns' multipliers are `live @ variables`, and `z @ live` has unit variance.

    A column that the others determine has no variable. Its slot in `null` holds instead the
    combination of columns that is zero at every node. `inverse` maps multipliers to variables.
    """

    live: Square
    null: Square
    inverse: Square
    is_live: Bool[Array, " k"]

    rank: ClassVar[None] = None

    def multipliers(self, variables: Vectors) -> Vectors:
        return matmul(self.live, variables)

    def variables(self, multipliers: Vector) -> Vector:
        return matmul(self.inverse, multipliers)

    def transform(self, rows: Rows) -> Rows:
        """Rows with an entry for each column, as rows with one for each variable."""
        return matmul(rows, self.live)

    def idle(self, variables: Vector) -> Vector:
        """The multipliers that the slots with no variable stand for."""
        return matmul(self.null, variables)

    def transform_idle(self, row: Vector) -> Vector:
        return matmul(row, self.null)

    @property
    def units(self) -> Vector:
        return jnp.diag(self.inverse)

    def null_part(self, vectors: Vectors) -> Vectors:
        """The orthogonal projection on the combinations that no density can move."""
        overlaps = matmul(self.null.T, self.null) + jnp.diag(self.is_live.astype(self.null.dtype))
        return matmul(self.null, jnp.linalg.solve(overlaps, matmul(self.null.T, vectors)))


class Scaling(eqx.Module):
    """A `Whitening` that only divides each column by its `units`, so that every one is live.

    With a `rank`, a preconditioner of that rank must undo the columns' correlations instead.
    """

    units: Vector
    rank: int | None = eqx.field(static=True)

    def multipliers(self, variables: Vectors) -> Vectors:
        return (variables.T / self.units).T

    def variables(self, multipliers: Vector) -> Vector:
        return multipliers * self.units

    def transform(self, rows: Rows) -> Rows:
        return rows / self.units

    def null_part(self, vectors: Vectors) -> Vectors:
        return jnp.zeros_like(vectors)

    idle = transform_idle = null_part

    @property
    def is_live(self) -> Bool[Array, " k"]:
        return jnp.ones(self.units.size, bool)


Basis = Whitening | Scaling


def whiten(problem: Problem) -> Whitening:
    """Make the columns uncorrelated, with unit variance under the prior."""
    z, weights = jax.lax.stop_gradient((problem.z, problem.weights))
    unit, noise = _units(problem)
    basis = _orthogonalise(_root_of_gram(weights, z, unit), noise)
    # Removing the null part leaves the scores as they are, and splits the quadratic loss into the
    # part that a density can change and the part that none can.
    return eqx.tree_at(lambda b: b.live, basis, basis.live - basis.null_part(basis.live))


def rescale(problem: Problem, rank: int | None) -> Scaling:
    """Give the columns unit variance, without mixing them."""
    return Scaling(_units(problem)[0], rank)


def inverse_factor(hessian: Square) -> Square:
    """F with F Fᵀ the inverse, damped at the level of rounding where the matrix is singular."""
    eps, identity = jnp.finfo(hessian.dtype).eps, jnp.eye(len(hessian), dtype=hessian.dtype)
    scale = jax.lax.rsqrt(jnp.where(jnp.diag(hessian) > 0, jnp.diag(hessian), 1))
    dampings = jnp.array([8 * eps, eps**0.5], hessian.dtype)[:, None, None]
    light, heavy = jnp.linalg.cholesky(hessian * scale * scale[:, None] + dampings * identity)
    lower = jnp.where(jnp.isfinite(light).all(), light, heavy)
    return scale[:, None] * solve_triangular(lower, identity, lower=True).T


def _units(problem: Problem) -> tuple[Array, Array]:
    """Each column's standard deviation, or 1 for a constant, and the least that counts."""
    spread, noise = jax.lax.stop_gradient((problem.spread, problem.noise))
    # Squares of the basis must not overflow.
    noise = jnp.maximum(noise, jnp.finfo(spread.dtype).tiny ** 0.4)
    return jnp.where(spread > noise, spread, 1), noise


def _root_of_gram(weights: Array, rows: Float[Array, "n k"], unit: Array) -> Square:
    """A matrix R with RᵀR the Gram matrix, as accurate as QR's but made of matrix products.

    Forming a Gram matrix squares the condition number. As in CholeskyQR2, a second pass, over the
    rows whitened by the first, recovers the accuracy.
    """
    values, vectors = jnp.linalg.eigh(gram(weights, rows, lambda rows: rows / unit))
    roots = jnp.sqrt(jnp.maximum(values, jnp.finfo(rows.dtype).eps * jnp.maximum(values[-1], 1)))
    rough = vectors / roots / unit[:, None]
    values, correction = jnp.linalg.eigh(gram(weights, rows, lambda rows: matmul(rows, rough)))
    return matmul((correction * jnp.sqrt(jnp.maximum(values, 0))).T, (vectors * roots).T) * unit


def _orthogonalise(root: Square, noise: Vector) -> Whitening:
    """Gram-Schmidt, largest column first, which keeps columns of any sizes accurate."""
    k = len(root)

    def sizes(state: tuple[Array, ...]) -> tuple[Array, Array]:
        """What is left of each column, and whether that is yet to be used and above its noise."""
        root, combinations, _, is_live = state
        norms = jnp.linalg.norm(root, axis=0)
        return norms, ~is_live & (norms > jnp.linalg.norm(noise[:, None] * combinations, axis=0))

    def eliminate(carry: tuple[Any, Any]) -> tuple[Any, Any]:
        (root, combinations, inverse, is_live), (norms, unsettled) = carry
        pivot = jnp.argmax(jnp.where(unsettled, norms, -1))
        chosen, norm = jnp.arange(k) == pivot, norms[pivot]
        direction, combination = root[:, pivot] / norm, combinations[:, pivot] / norm
        overlaps = jnp.where(unsettled, matmul(direction, root), 0)
        combinations = combinations - jnp.outer(combination, overlaps)
        state = (
            root - jnp.outer(direction, overlaps),
            jnp.where(chosen, combination[:, None], combinations),
            jnp.where(chosen[:, None], overlaps, inverse),
            is_live | chosen,
        )
        return state, sizes(state)

    start = (root, jnp.eye(k, dtype=root.dtype), jnp.zeros_like(root), jnp.zeros(k, bool))
    state, _ = jax.lax.while_loop(lambda carry: carry[1][1].any(), eliminate, (start, sizes(start)))
    _, combinations, inverse, is_live = state
    live, null = jnp.where(is_live, combinations, 0), jnp.where(is_live, 0, combinations)
    return Whitening(live, null, inverse, is_live)
