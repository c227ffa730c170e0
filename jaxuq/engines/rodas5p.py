"""Rodas5P, a Rosenbrock method for stiff equations, as a Diffrax solver."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import lu_factor, lu_solve
from jaxtyping import Array, Bool, Float

from jaxuq._jax import divide
from jaxuq.engines.tableaus import RODAS5P

Vector = Float[Array, " states"]
Matrix = Float[Array, "states states"]

# Up to here, elimination in XLA beats LAPACK, which also does not scale across threads.
_MOST_STATES_TO_INVERT = 48
SMALLEST_PIVOT = 1e-3


def combine(weights: np.ndarray, vectors: Sequence[Vector]) -> Vector:
    """Σ weights[i] vectors[i] over the vectors given, skipping the weights that are zero."""
    terms = [float(w) * vector for w, vector in zip(weights, vectors, strict=False) if w]
    return sum(terms[1:], terms[0]) if terms else jnp.zeros_like(vectors[0])


def rosenbrock_step(
    field: Callable[[Array, Vector], Vector], jacobian: Matrix, t: Array, h: Array, y: Vector
) -> tuple[Vector, Vector, list[Vector]]:
    """The state after a step of length `h`, its estimated error, and the stages."""
    tableau = RODAS5P
    slope, drift = jax.jvp(lambda t: field(t, y), (t,), (jnp.ones_like(t),))
    # A field such as √t has no derivative at the start. Error control covers the omission.
    drift = jnp.where(jnp.isfinite(drift), h * drift, 0)
    jacobian = jnp.where(jnp.isfinite(jacobian), jacobian, 0)
    solve, stable = _factorise(jnp.eye(y.size, dtype=y.dtype) - h * tableau.gamma * jacobian)
    stages: list[Vector] = []
    point = y
    for a, c, d, node in zip(tableau.a, tableau.c, tableau.d, tableau.nodes, strict=True):
        if stages:
            point = y + combine(a, stages)
            slope = field(t + float(node) * h, point)
        right = h * (slope + float(d) * drift if d else slope)
        stages.append(solve(tableau.gamma * (right + combine(c, stages) if stages else right)))
    return point + stages[-1], jnp.where(stable, stages[-1], jnp.inf), stages


def _factorise(matrix: Matrix) -> tuple[Callable[[Vector], Vector], Bool[Array, ""]]:
    """A function that solves with `matrix`, and whether it can be trusted.

    Elimination without row swaps fails at a small pivot. That rejects the step, and as the step
    shrinks the matrix tends to the identity.
    """
    size = len(matrix)
    if size > _MOST_STATES_TO_INVERT:
        return partial(lu_solve, lu_factor(matrix)), jnp.array(True)

    def eliminate(k: Array, state: tuple[Matrix, Array]) -> tuple[Matrix, Array]:
        matrix, smallest = state
        is_k, pivot = jnp.arange(size) == k, matrix[k, k]
        row = jnp.where(is_k, 1, matrix[k]) / pivot
        rest = jnp.where(is_k, 0, matrix) - matrix[:, k, None] * row
        return jnp.where(is_k[:, None], row, rest), jnp.minimum(smallest, jnp.abs(pivot))

    inverse, smallest = jax.lax.fori_loop(0, size, eliminate, (matrix, jnp.ones((), matrix.dtype)))
    return lambda right: (inverse * right).sum(1), smallest > SMALLEST_PIVOT


class _Interpolation(diffrax.AbstractLocalInterpolation):
    t0: Any
    t1: Any
    y0: Any
    y1: Any
    corrections: tuple[Any, Any, Any]

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True) -> Any:
        if t1 is not None:
            return jax.tree.map(jnp.subtract, self.evaluate(t1), self.evaluate(t0))
        fraction = divide(t0 - self.t0, self.t1 - self.t0)

        def quartic(y0: Array, y1: Array, p: Array, q: Array, r: Array) -> Array:
            s = fraction.astype(y0.dtype)
            return (1 - s) * y0 + s * (y1 + (1 - s) * (p + s * (q + s * r)))

        return jax.tree.map(quartic, self.y0, self.y1, *self.corrections)


class Rodas5P(diffrax.AbstractAdaptiveSolver):
    """Steinebach's (2023) L-stable Rosenbrock method of order 5, for stiff ODEs.

    A step takes one Jacobian and one factorisation, and no Newton iteration. The error estimate
    and the dense output have order 4. It works in `diffrax.diffeqsolve` as well as in `ODEModel`.
    The Jacobian comes from autodiff, unless the field has a method `jacobian(t, y, args)`.
    """

    term_structure: ClassVar = diffrax.AbstractTerm
    interpolation_cls: ClassVar[Callable[..., _Interpolation]] = _Interpolation

    def order(self, terms: Any) -> int:
        return RODAS5P.order

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> None:
        return None

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        return terms.vf(t0, y0, args)

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: None, made_jump: Any
    ) -> tuple[Any, Any, dict[str, Any], None, diffrax.RESULTS]:
        y, unravel = ravel_pytree(y0)
        t, h = jnp.asarray(t0, y.dtype), jnp.asarray(t1 - t0, y.dtype)
        # Diffrax runs backwards in time by negating both t and the control.
        direction = terms.contr(jnp.zeros_like(t), jnp.ones_like(t))

        def field(t: Array, y: Vector) -> Vector:
            return ravel_pytree(terms.vf_prod(t, unravel(y), args, direction))[0].astype(y.dtype)

        vector_field = getattr(getattr(terms, "term", terms), "vector_field", None)
        if analytic := getattr(vector_field, "jacobian", None):
            jacobian = direction * analytic(direction * t, y0, args)
        else:
            jacobian = jax.jacfwd(field, 1)(t, y)
        y1, error, stages = rosenbrock_step(field, jacobian, t, h, y)
        corrections = tuple(unravel(combine(row, stages)) for row in RODAS5P.dense)
        dense = {"y0": y0, "y1": unravel(y1), "corrections": corrections}
        return unravel(y1), unravel(error), dense, None, diffrax.RESULTS.successful
