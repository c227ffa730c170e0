"""A change of the dual variables that makes collinear columns uncorrelated."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float

from jaxuq._jax import matmul
from jaxuq.moments.problem import Problem
from jaxuq.moments.sums import gram

Square = Float[Array, "k k"]


class Basis(eqx.Module):
    """The columns' multipliers are `live @ variables`, and `z @ live` has unit variance.

    A column that the others determine has no variable. Its slot in `null` holds instead the
    combination of columns that is zero at every node. `inverse` maps multipliers to variables.
    """

    live: Square
    null: Square
    inverse: Square
    is_live: Bool[Array, " k"]

    def null_part(self, vectors: Float[Array, "k ..."]) -> Float[Array, "k ..."]:
        """The orthogonal projection on the combinations that no density can move."""
        overlaps = matmul(self.null.T, self.null) + jnp.diag(self.is_live.astype(self.null.dtype))
        return matmul(self.null, jnp.linalg.solve(overlaps, matmul(self.null.T, vectors)))


def whiten(problem: Problem) -> Basis:
    """Make the columns uncorrelated, with unit variance under the prior."""
    z, weights = jax.lax.stop_gradient((problem.z, problem.weights))
    unit, noise = _units(problem)
    basis = _orthogonalise(_root_of_gram(weights, z, unit), noise)
    # Removing the null part leaves the scores as they are, and splits the quadratic loss into the
    # part that a density can change and the part that none can.
    return eqx.tree_at(lambda b: b.live, basis, basis.live - basis.null_part(basis.live))


def rescale(problem: Problem) -> Basis:
    """Give the columns unit variance, without mixing them."""
    unit, _ = _units(problem)
    null = jnp.zeros((unit.size, unit.size), unit.dtype)
    return Basis(jnp.diag(1 / unit), null, jnp.diag(unit), jnp.ones(unit.size, bool))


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


def _orthogonalise(root: Square, noise: Float[Array, " k"]) -> Basis:
    """Gram-Schmidt, largest column first, which keeps columns of any sizes accurate."""
    k = len(root)

    def eliminate(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        root, combinations, inverse, is_live = state
        norms = jnp.linalg.norm(root, axis=0)
        unsettled = ~is_live & (norms > jnp.linalg.norm(noise[:, None] * combinations, axis=0))
        pivot = jnp.argmax(jnp.where(unsettled, norms, -1))
        chosen = (jnp.arange(k) == pivot) & unsettled
        norm = jnp.where(unsettled.any(), norms[pivot], 1)
        direction, combination = root[:, pivot] / norm, combinations[:, pivot] / norm
        overlaps = jnp.where(unsettled, matmul(direction, root), 0)
        combinations = combinations - jnp.outer(combination, overlaps)
        return (
            root - jnp.outer(direction, overlaps),
            jnp.where(chosen, combination[:, None], combinations),
            jnp.where(chosen[:, None], overlaps, inverse),
            is_live | chosen,
        )

    start = (root, jnp.eye(k, dtype=root.dtype), jnp.zeros_like(root), jnp.zeros(k, bool))
    _, combinations, inverse, is_live = jax.lax.fori_loop(0, k, eliminate, start)
    live, null = jnp.where(is_live, combinations, 0), jnp.where(is_live, 0, combinations)
    return Basis(live, null, inverse, is_live)
