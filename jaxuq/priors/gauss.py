"""Gauss rules for priors: nodes and positive weights that sum to one."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import special

from jaxuq._checks import as_count
from jaxuq._compiled import jit
from jaxuq.priors.ball import Ball
from jaxuq.priors.base import Prior
from jaxuq.priors.mixture import Mixture
from jaxuq.priors.product import Product
from jaxuq.priors.separable import Separable
from jaxuq.priors.star import RadialPrior
from jaxuq.priors.truncated import Truncated

MAX_NODES, MAX_ORDER = 2**24, 1000


class Quadrature(NamedTuple):
    x: Float[Array | np.ndarray, "n d"]
    weights: Float[Array | np.ndarray, " n"]


def gauss_rule(prior: Prior, order: int) -> Quadrature:
    """The rule with `order` nodes along each axis, radius or angle."""
    order = as_count(order, "order")
    size, _ = _plan(prior, order)
    if size > MAX_NODES or order > MAX_ORDER:
        count = f"{size:,}" if size < 10**18 else f"about 10^{math.log10(size):.0f}"
        raise ValueError(
            f"`order` {order} in {prior.dim} dimensions gives {count} nodes. The limits are "
            f"{MAX_NODES:,} nodes and order {MAX_ORDER:,}. Lower it, or use `push_forward`."
        )
    return _build(prior, order)


@partial(jit, static_argnums=1)
def _build(prior: Prior, order: int) -> Quadrature:
    x, weights = _plan(prior, order)[1]()
    return Quadrature(jnp.asarray(x), jnp.asarray(weights / weights.sum()))


def _plan(prior: Prior, order: int) -> tuple[int, Callable[[], Quadrature]]:
    """The rule's size, which is known before anything is built, and how to build it."""
    dim = prior.dim
    if isinstance(prior, Product | Mixture):
        sizes, builders = zip(*(_plan(part, order) for part in prior.parts), strict=True)
        if isinstance(prior, Product):
            return math.prod(sizes), lambda: reduce(_tensor, (build() for build in builders))
        return sum(sizes), lambda: _union([build() for build in builders], prior.weights)
    if all(prior.fixed):
        return 1, lambda: Quadrature(prior.bounds[0][None], np.ones(1))
    if (separable := prior._separable()) is not None:
        return order**dim, lambda: _on_box(separable, order, isinstance(prior, Truncated))
    if isinstance(prior, Ball) and prior.p == math.inf:
        return order**dim, lambda: _on_cube(prior, order)
    if isinstance(prior, Ball) and (prior.p != 2 or prior.positive):
        return (order * (1 if prior.positive else 2)) ** dim, lambda: _by_orthant(prior, order)
    if isinstance(prior, Ball | RadialPrior):
        return 2 * order**dim, lambda: _by_sphere(prior, order)
    raise TypeError(
        f"`prior` is or holds a {type(prior).__name__} that has no Gauss rule. Use `push_forward`."
    )


def _tensor(a: Quadrature, b: Quadrature) -> Quadrature:
    x = jnp.hstack([jnp.repeat(a.x, len(b.x), 0), jnp.tile(b.x, (len(a.x), 1))])
    return Quadrature(x, (a.weights[:, None] * b.weights).ravel())


def _union(rules: list[Quadrature], shares: Array) -> Quadrature:
    weights = [w * (share / w.sum()) for (_, w), share in zip(rules, shares, strict=True)]
    return Quadrature(jnp.vstack([x for x, _ in rules]), jnp.concatenate(weights))


def _jacobi(order: int, alpha: float = 0, beta: float = 0) -> Quadrature:
    """For the weight (1 - t)^alpha t^beta on (0, 1)."""
    nodes, weights = special.roots_jacobi(order, alpha, beta)
    return Quadrature((1 + nodes[:, None]) / 2, weights / weights.sum())


def _on_cube(prior: Prior, order: int) -> Quadrature:
    unit, weights = reduce(_tensor, [_jacobi(order)] * prior.dim)
    return Quadrature(prior.from_unit(jnp.asarray(unit)), weights)


def _on_box(inputs: Separable, order: int, truncated: bool) -> Quadrature:
    """Legendre's rule for each uniform input, and Hermite's for each normal one."""
    rules = []
    for normal, start, width in zip(inputs.normal, inputs.start, inputs.width, strict=True):
        if not normal:
            rules.append(_jacobi(order)._replace(x=start + width * _jacobi(order).x))
        elif truncated:
            rules.append(_cut_normal(order, start, width))
        else:
            nodes, weights = special.roots_hermitenorm(order)
            rules.append(Quadrature(nodes[:, None], weights / weights.sum()))
    z, weights = reduce(_tensor, rules)
    return Quadrature(inputs.from_standard(jnp.asarray(z)), weights)


def _cut_normal(order: int, start: Array, width: Array) -> Quadrature:
    """Gauss's rule for part of a normal law: Lanczos's process on a fine Legendre rule."""
    ends = jax.scipy.special.ndtri(jnp.stack([start, start + width]).clip(1e-30, 1))
    low, high = jnp.minimum(ends, 11.5)
    fine, weights = _jacobi(2 * order + 100)
    root = jnp.sqrt(weights) * jnp.exp(-((low + (high - low) * fine[:, 0]) ** 2) / 4)

    def step(
        state: tuple[Array, Array, Array], _: None
    ) -> tuple[tuple[Array, Array, Array], tuple[Array, Array]]:
        previous, current, off = state
        diagonal = (fine[:, 0] * current**2).sum()
        following = (fine[:, 0] - diagonal) * current - off * previous
        off = jnp.linalg.norm(following)
        return (current, following / off, off), (diagonal, off)

    first = (0 * root, root / jnp.linalg.norm(root), jnp.zeros((), root.dtype))
    _, (diagonal, off) = jax.lax.scan(step, first, length=order)
    nodes, vectors = jnp.linalg.eigh(
        jnp.diag(diagonal) + jnp.diag(off[:-1], 1) + jnp.diag(off[:-1], -1)
    )
    return Quadrature(low + (high - low) * nodes[:, None], vectors[0] ** 2)


def _with_radii(ends: Quadrature, order: int) -> Quadrature:
    """Gauss–Jacobi radii along the ray to each point of a boundary."""
    x, weights = _tensor(_jacobi(order, 0, ends.x.shape[1] - 1), ends)
    return Quadrature(x[:, :1] * x[:, 1:], weights)


def _by_sphere(prior: Ball | RadialPrior, order: int) -> Quadrature:
    """Equal angles on a circle, then a Gauss–Gegenbauer height for each further dimension."""
    angles = (np.arange(2 * order) + 0.5) * math.pi / order
    y, weights = np.column_stack([np.cos(angles), np.sin(angles)]), np.full(2 * order, 0.5 / order)
    if prior.dim == 1:
        y, weights = np.array([[-1.0], [1.0]]), np.full(2, 0.5)
    for power in np.arange(prior.dim - 2) / 2:
        y, weights = _tensor(_jacobi(order, power, power), Quadrature(y, weights))
        height = 2 * y[:, :1] - 1
        y = jnp.hstack([jnp.sqrt(1 - height**2) * y[:, 1:], height])
    if isinstance(prior, Ball):
        return _with_radii(Quadrature(prior.radius * y, weights), order)
    reach = prior.shape.reach(jnp.asarray(y))
    stretch = (reach / reach.max()) ** prior.dim
    y, weights = _with_radii(Quadrature(y * reach[:, None], weights * stretch), order)
    return Quadrature(prior.shape.placed(jnp.asarray(y)), weights)


def _by_orthant(ball: Ball, order: int) -> Quadrature:
    """An ℓp sphere has kinks where orthants meet, so each takes its rays from a simplex's rule."""
    y, weights = np.ones((1, 1)), np.ones(1)
    for power in range(ball.dim - 1):
        y, weights = _tensor(_jacobi(order, power), Quadrature(y, weights))
        y = jnp.hstack([(1 - y[:, :1]) * y[:, 1:], y[:, :1]])
    largest = y.max(1, keepdims=True)
    reach = 1 / (largest * jnp.linalg.norm(y / largest, ball.p, axis=1, keepdims=True))
    ends = Quadrature(ball.radius * reach * y, weights * (reach[:, 0] / reach.max()) ** ball.dim)
    if not ball.positive:
        signs = [Quadrature(np.array([[-1.0], [1.0]]), np.full(2, 0.5))] * ball.dim
        x, weights = reduce(_tensor, [*signs, ends])
        ends = Quadrature(x[:, : ball.dim] * x[:, ball.dim :], weights)
    return _with_radii(ends, order)
