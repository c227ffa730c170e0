"""Uniform priors on star-shaped domains, as images of the unit ball."""

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxuq._checks import as_count, require
from jaxuq._compiled import jit
from jaxuq._jax import Packed, matmul, safe_sqrt
from jaxuq.priors.ball import Ball
from jaxuq.priors.base import Method, Rows, as_names, per_input
from jaxuq.priors.functions import output_of
from jaxuq.priors.rejection import MIN_ACCEPTANCE, RejectionPrior, unit_block
from jaxuq.priors.sobol import sobol
from jaxuq.priors.special import log, probit

MAX_DIM = 50
_BLOCK, _BLOCKS = 2**13, 32
# The survey's directions come close to the longest ray and the extremes, but need not hit them.
_BOUND_MARGIN, _BOX_MARGIN = 1.1, 1.1


class Shape(eqx.Module):
    """A set that holds the segment from its `centre` to each of its points.

    In the coordinates y of x = centre + factor y it is about as wide one way as another.
    """

    centre: Float[Array, " d"]
    factor: Float[Array, "d d"]

    @abc.abstractmethod
    def gauge(self, offsets: Rows) -> Float[Array, " n"]:
        """The Minkowski functional: the least t for which centre + offset / t is in the set."""

    def contains(self, x: Rows) -> Bool[Array, " n"]:
        slack = 1 + 8 * jnp.finfo(x.dtype).eps
        return jnp.all(x == self.centre, 1) | (self.gauge(x - self.centre) <= slack)

    def reach(self, y: Rows) -> Float[Array, " n"]:
        """The distance to the boundary in the direction of each y."""
        return 1 / self.gauge(matmul(directions(y), self.factor.T))

    def placed(self, y: Rows) -> Rows:
        return self.centre + matmul(y, self.factor.T)

    def rounded(self, x: Rows) -> Rows:
        return solve_triangular(self.factor, (x - self.centre).T, lower=True).T

    def moved(self, centre: Array, factor: Array) -> Any:
        return eqx.tree_at(lambda shape: (shape.centre, shape.factor), self, (centre, factor))


def directions(y: Rows) -> Rows:
    """Rows scaled to length one. A row of zeros points along the first axis."""
    norms = safe_sqrt((y**2).sum(1, keepdims=True))
    return jnp.where(norms > 0, y / jnp.where(norms > 0, norms, 1), jnp.eye(1, y.shape[1]))


class Survey(NamedTuple):
    """The mean and the largest of reachᵈ over all directions, as logarithms.

    `effective` is how many directions carry that mean, and `box` holds the boundary points found.
    """

    log_mean: Float[Array, ""]
    log_bound: Float[Array, ""]
    effective: Float[Array, ""]
    box: Float[Array, "2 d"]


@jit
def survey(shape: Shape, radius: Any = jnp.inf) -> Survey:
    """Measure the part of the set within `radius` of its centre, along Sobol directions."""
    dim = len(shape.centre)

    def of_block(block: Array) -> tuple[Array, Array]:
        y = directions(probit(sobol(jax.random.key(0), _BLOCK, dim, block)))
        if dim <= 2:  # Equal angles beat any other rule.
            angles = (block * _BLOCK + jnp.arange(_BLOCK) + 0.5) * (2 * math.pi / _BLOCK / _BLOCKS)
            y = directions(jnp.stack([jnp.cos(angles), jnp.sin(angles)], 1)[:, :dim])
        reach = jnp.minimum(shape.reach(y), radius)
        offsets = matmul(y * reach[:, None], shape.factor.T)
        return dim * jnp.log(reach), jnp.stack([offsets.min(0), offsets.max(0)])

    logs, boxes = jax.lax.map(of_block, jnp.arange(_BLOCKS))
    weights = jnp.exp(logs - logs.max())
    axes = jnp.vstack([jnp.eye(dim), -jnp.eye(dim)])
    ends = jnp.vstack([boxes.reshape(-1, dim), axes / shape.gauge(axes)[:, None]])
    return Survey(
        logs.max() + jnp.log(weights.mean()),
        logs.max() + math.log(_BOUND_MARGIN),
        weights.sum() ** 2 / (weights**2).sum(),
        shape.centre + _BOX_MARGIN * jnp.stack([ends.min(0), ends.max(0)]),
    )


class RadialPrior(RejectionPrior):
    """Uniform on a `Shape`, which is the unit ball with each ray stretched to its reach.

    That map multiplies volumes by reachᵈ (Theorem 3 of Villalón, Yang and Sing Long, 2024). The
    unit coordinates are the ball's, and a point of the ball is kept in proportion to that factor.
    """

    shape: eqx.AbstractVar[Shape]
    survey: eqx.AbstractVar[Survey]

    @property
    def acceptance(self) -> Float[Array, ""]:
        return jnp.exp(self.survey.log_mean - self.survey.log_bound)

    @property
    def bounds(self) -> tuple[Float[Array, " d"], Float[Array, " d"]]:
        return self.survey.box[0], self.survey.box[1]

    @property
    def log_volume(self) -> Float[Array, ""]:
        """The logarithm of the set's volume."""
        ball = self.dim / 2 * math.log(math.pi) - math.lgamma(1 + self.dim / 2)
        return ball + self.survey.log_mean + jnp.log(jnp.diag(self.shape.factor)).sum()

    def to_unit(self, x: Rows) -> Rows:
        y = self.shape.rounded(x)
        return Ball(self.dim).to_unit(y / self.shape.reach(y)[:, None])

    def from_unit(self, unit: Rows) -> Rows:
        y = Ball(self.dim).from_unit(unit)
        return self.shape.placed(y * self.shape.reach(y)[:, None])

    def unit_log_prob(self, unit: Rows) -> Float[Array, " n"]:
        return self.dim * jnp.log(self.shape.reach(probit(unit))) - self.survey.log_mean

    def _log_prob(self, x: Rows) -> Float[Array, " n"]:
        return jnp.where(self.shape.contains(x), -self.log_volume, -jnp.inf)

    def _candidates(
        self, key: PRNGKeyArray, n: int, block: Array, method: Method
    ) -> tuple[Rows, Bool[Array, " n"]]:
        unit = unit_block(key, n, self.dim + 2, block, method)
        y = directions(probit(unit[:, 2:]))
        reach = self.shape.reach(y)
        keep = log(unit[:, 0]) < self.dim * log(reach) - self.survey.log_bound
        return self.shape.placed(y * (reach * jnp.exp(log(unit[:, 1]) / self.dim))[:, None]), keep


def as_small_dim(dim: Any, name: str) -> int:
    if as_count(dim, name) > MAX_DIM:
        raise ValueError(f"`{name}` gives {dim} inputs, but the limit for such a set is {MAX_DIM}.")
    return int(dim)


class _Gauged(Shape):
    function: Packed[Callable[[Array], Any]]

    def gauge(self, offsets: Rows) -> Float[Array, " n"]:
        function = self.function.unpack()
        return jax.vmap(lambda row: jnp.reshape(function(row), ()))(offsets)


class Star(RadialPrior):
    """Uniform on the x with `gauge(x - centre) <= 1`, a set that is star-shaped about `centre`.

    `gauge` is the Minkowski functional: positive, with gauge(t v) = t gauge(v) for t > 0. For a set
    that reaches r(ω) in the direction ω it is ‖v‖ / r(v / ‖v‖). Draws are independent.
    """

    shape: Shape
    survey: Survey
    names: tuple[str, ...] = eqx.field(static=True)

    def __init__(
        self,
        gauge: Callable[[Float[Array, " d"]], Any],
        dim: int,
        centre: Any = 0.0,
        *,
        names: Sequence[str] | None = None,
    ) -> None:
        dim = as_small_dim(dim, "dim")
        self.names = as_names(names, dim)
        if (size := output_of(gauge, "gauge", dim).size) != 1:
            raise ValueError(f"`gauge` must return one number, but returns {size}.")
        shape = _Gauged(per_input(centre, "centre", dim), jnp.eye(dim), Packed(gauge))
        factor, homogeneous = _rounding(jax.lax.stop_gradient(shape))
        message = (
            "`gauge` must be positive and finite away from zero, with gauge(t * v) = t * gauge(v) "
            "for t > 0."
        )
        self.shape = shape.moved(shape.centre, require(homogeneous, message, factor))
        found = survey(self.shape)
        found = require(
            jnp.isfinite(found.log_mean) & jnp.isfinite(found.box).all(), message, found
        )
        self.survey = require(
            (found.effective > 1000)
            & (found.log_mean - found.log_bound > math.log(MIN_ACCEPTANCE)),
            "`gauge` describes a set that is unbounded, or whose volume lies in too few directions "
            "to measure. If it is convex, use a Polytope or a ConvexBody.",
            found,
        )


@jit
def _rounding(shape: Shape) -> tuple[Float[Array, "d d"], Bool[Array, ""]]:
    """A factor that makes an ellipsoid a ball, and whether the gauge is positively homogeneous."""
    dim = len(shape.centre)
    y = directions(probit(sobol(jax.random.key(1), _BLOCK, dim)))

    def improved(_: Array, factor: Array) -> Array:
        ends = y * shape.moved(shape.centre, factor).reach(y)[:, None]
        moments = matmul(ends.T, ends) * (dim / _BLOCK)
        ridge = 100 * jnp.finfo(y.dtype).eps * jnp.diag(jnp.diag(moments))
        return matmul(factor, jnp.linalg.cholesky(moments + ridge))

    factor = jax.lax.fori_loop(0, 12, improved, jnp.diag(1 / shape.gauge(jnp.eye(dim))))
    offsets = matmul(y, factor.T)
    whole, half = shape.gauge(offsets), shape.gauge(offsets / 2)
    return factor, jnp.all((whole > 0) & (jnp.abs(2 * half - whole) < 1e-4 * whole))
