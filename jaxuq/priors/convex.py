"""Uniform priors on polytopes and other convex bodies."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxuq._checks import as_floats, as_vector, is_traced
from jaxuq._compiled import jit
from jaxuq._jax import Packed, matmul
from jaxuq.priors import hit_and_run
from jaxuq.priors.base import Method, Rows, as_bounds, as_names
from jaxuq.priors.box import Box
from jaxuq.priors.functions import Test, as_test, passes
from jaxuq.priors.hit_and_run import ConvexShape
from jaxuq.priors.sobol import quick_uniform
from jaxuq.priors.star import RadialPrior, Survey, as_small_dim
from jaxuq.priors.truncated import Truncated

# Down to this share kept, rejection is quicker than hit-and-run, and its draws are independent.
_LEAST_ACCEPTANCE, _LEAST_SHARE_OF_BOX = 0.02, 0.005
# In rounded coordinates the standard deviation is 1, and few chords are longer than this.
_BRACKET, _TRIES = 6.0, 4
_UNROLLED_FACES = 16


class _AbstractConvex(RadialPrior):
    shape: ConvexShape
    survey: Survey
    chains: Rows | None
    names: tuple[str, ...] = eqx.field(static=True)

    def _prepare(self, shape: ConvexShape) -> tuple[ConvexShape, Survey, Rows | None]:
        shape, chains = hit_and_run.settled(shape)
        found = hit_and_run.measured(shape, chains)
        round_enough = found.log_mean - found.log_bound > np.log(_LEAST_ACCEPTANCE)
        return shape, found, None if round_enough and found.effective > 10_000 else chains

    def _draw(self, key: PRNGKeyArray, n: int, method: Method) -> Rows:
        if self.chains is None:
            return super()._draw(key, n, method)
        return hit_and_run.draw(self.shape, self.chains, key, n)


def _require_concrete(name: str, *arguments: Any) -> None:
    if is_traced(arguments, jnp.zeros(())):
        raise TypeError(f"Make a {name} outside `jit`, `vmap` and `grad`, and pass it in.")


class _Faces(ConvexShape):
    A: Float[Array, "m d"]
    b: Float[Array, " m"]

    @property
    def _slack(self) -> Float[Array, " m"]:
        return self.b - matmul(self.A, self.centre)

    def gauge(self, offsets: Rows) -> Float[Array, " n"]:
        return matmul(self.A / self._slack[:, None], offsets.T).max(0)

    def contains(self, x: Rows) -> Bool[Array, " n"]:
        rounding = matmul(jnp.abs(x) + jnp.abs(self.centre), jnp.abs(self.A.T))
        return jnp.all(matmul(x, self.A.T) <= self.b + 8 * jnp.finfo(x.dtype).eps * rounding, 1)

    def sweep(self, y: Array, key: PRNGKeyArray, radius: Array | None) -> Array:
        faces = matmul(self.A / self._slack[:, None], self.factor)

        def step(state: tuple[Array, Array], axis: tuple[Array, ...]) -> tuple[Any, Array]:
            (slack, square), (face, now, place) = state, axis
            least, most = _extremes(face[:, None] / jnp.maximum(slack, 1e-30))
            low, high = 1 / jnp.minimum(least, -1e-30), 1 / jnp.maximum(most, 1e-30)
            if radius is not None:
                half = jnp.sqrt(jnp.maximum(radius**2 - square, 0) + now**2)
                low, high = jnp.maximum(low, -half - now), jnp.minimum(high, half - now)
            move = low + (high - low) * place
            return (slack - face[:, None] * move, square + move * (2 * now + move)), now + move

        start = 1 - matmul(faces, y), (y**2).sum(0)
        return jax.lax.scan(step, start, (faces.T, y, quick_uniform(key, y.shape)))[1]


def _extremes(rows: Float[Array, "m n"]) -> tuple[Array, Array]:
    """Each column's least and greatest. The CPU vectorises this form, and not a reduction."""
    least = most = rows
    while len(least) > _UNROLLED_FACES:
        half = -(-len(least) // 2)
        least, most = (
            jnp.minimum(least[:half], least[-half:]),
            jnp.maximum(most[:half], most[-half:]),
        )
    return reduce(jnp.minimum, least), reduce(jnp.maximum, most)


class _Below(eqx.Module):
    A: Float[Array, "m d"]
    b: Float[Array, " m"]

    def __call__(self, x: Float[Array, " d"]) -> Bool[Array, " m"]:
        return (self.A * x).sum(1) <= self.b


class Polytope(_AbstractConvex):
    """Uniform on the x with `A @ x <= b`, between `lower` and `upper`. It must be bounded.

    Draws are by rejection where that is quick, and otherwise by hit-and-run. Make it outside `jit`.
    """

    in_box: Truncated | None

    def __init__(
        self,
        A: Any,
        b: Any,
        lower: Any = None,
        upper: Any = None,
        *,
        names: Sequence[str] | None = None,
    ) -> None:
        _require_concrete("Polytope", A, b, lower, upper)
        A, b = np.atleast_2d(as_floats(A, "A")), np.asarray(as_vector(b, "b"))
        if A.ndim != 2 or b.size not in (1, len(A)):
            raise ValueError(
                f"`A` has shape {A.shape}, so it is not a row for each of `b`'s {b.size}."
            )
        dim = as_small_dim(A.shape[1], "A")
        self.names = as_names(names, dim)
        lower, upper = map(np.asarray, as_bounds(lower, upper, dim))
        b = np.concatenate([np.broadcast_to(b, len(A)), -lower, upper], dtype=float)
        A = np.vstack([A, -np.eye(dim), np.eye(dim)], dtype=float)
        binding = np.isfinite(b) & (A.any(1) | (b < 0))
        A, b = A[binding], b[binding]
        box, centre = _box_and_centre(A, b)
        shape = _Faces(*map(jnp.asarray, (centre, np.diag(box[1] - box[0]), A, b)))
        self.shape, found, self.chains = self._prepare(shape)
        self.survey, self.in_box = found._replace(box=jnp.asarray(box)), None
        log_share = self.log_volume - np.log(box[1] - box[0]).sum()
        if log_share > np.log(max(_LEAST_SHARE_OF_BOX, float(self.acceptance) / 10)):
            cuts = np.count_nonzero(A, axis=1) > 1
            cuts[0] = True
            in_box = Truncated(Box(*box), where=_Below(jnp.asarray(A[cuts]), jnp.asarray(b[cuts])))
            if self.chains is not None:  # Counting is then the better measure of the volume.
                log_mean = found.log_mean + jnp.log(in_box.mass) - log_share
                self.survey = self.survey._replace(log_mean=log_mean)
            self.in_box, self.chains = in_box, None

    def _draw(self, key: PRNGKeyArray, n: int, method: Method) -> Rows:
        return (super() if self.in_box is None else self.in_box)._draw(key, n, method)


def _box_and_centre(A: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least box around the polytope, and the centre of the largest ellipsoid of its shape."""
    from scipy.optimize import linprog  # Slow to import.

    def least(cost: np.ndarray, scale: np.ndarray, margin: float) -> np.ndarray:
        # The solver's tolerances are absolute, so each row and column is scaled to about one.
        norms = np.linalg.norm(A * scale, axis=1).clip(1e-300)
        rows = np.column_stack([A * scale / norms[:, None], np.full(len(A), margin)])
        result = linprog(cost, rows, b / norms, bounds=(None, None))
        if result.status == 3:
            raise ValueError("The polytope is unbounded. Add rows to `A`, or `lower` and `upper`.")
        if not result.success:
            raise ValueError("The polytope is empty: no x has `A @ x <= b` within the bounds.")
        return result.x[:-1] * scale

    dim = A.shape[1]
    intercepts = np.ma.log(np.ma.abs(np.ma.divide(b[:, None], A)))
    scale = np.exp(np.ma.filled(np.ma.median(intercepts, axis=0), 0)) if len(A) else np.ones(dim)
    costs = np.eye(dim + 1)
    box = np.array([[least(s * costs[j], scale, 0)[j] for j in range(dim)] for s in (1, -1)])
    if np.all(box[0] < box[1]):
        centre = least(-costs[dim], box[1] - box[0], 1)
        if np.all(b - A @ centre > 1e-12 * (np.abs(A) @ np.abs(centre))):
            return box, centre
    raise ValueError(
        "`A` and `b` leave the polytope no volume. Use an equality to remove one input instead."
    )


class _Tested(ConvexShape):
    test: Packed[Test]

    def contains(self, x: Rows) -> Bool[Array, " n"]:
        return passes(self.test, x)

    def gauge(self, offsets: Rows) -> Float[Array, " n"]:
        """By bisection on the logarithm, for offsets within 10¹⁷ times the distance."""

        def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = jnp.sqrt(ends[0] * ends[1])
            inside = self.contains(self.centre + offsets * middle[:, None])
            return jnp.where(inside, middle, ends[0]), jnp.where(inside, ends[1], middle)

        ones, steps = jnp.ones(len(offsets), offsets.dtype), jnp.finfo(offsets.dtype).nmant + 7
        return 1 / jax.lax.fori_loop(0, steps, halve, (1e-17 * ones, 1e17 * ones))[0]

    def sweep(self, y: Array, key: PRNGKeyArray, radius: Array | None) -> Array:
        """The chord's ends are unknown, so a bracket shrinks onto it (Neal's slice sampling)."""
        all_places = quick_uniform(key, (len(y), 1 + _TRIES, y.shape[1]))

        def step(axis: Array, y: Array) -> Array:
            places = all_places[axis]
            x, square = self.placed(y.T), (y**2).sum(0)

            def attempt(bracket: tuple[Array, Array], place: Array) -> tuple[Any, None]:
                low, high = bracket
                move = low + (high - low) * place
                inside = self.contains(x + move[:, None] * self.factor[:, axis])
                if radius is not None:
                    inside &= square + move * (2 * y[axis] + move) <= radius**2
                low = jnp.where(inside | (move < 0), move, low)
                return (low, jnp.where(inside | (move > 0), move, high)), None

            start = -_BRACKET * places[0]
            (low, high), _ = jax.lax.scan(attempt, (start, start + _BRACKET), places[1:])
            return y.at[axis].add(jnp.where(low == high, low, 0))

        return jax.lax.fori_loop(0, len(y), step, y)


class ConvexBody(_AbstractConvex):
    """Uniform on the bounded, convex set where `contains(x)` is true, which surrounds `point`.

    Draws are by rejection where that is quick, and otherwise by hit-and-run. Make it outside `jit`.
    """

    def __init__(self, contains: Test, point: Any, *, names: Sequence[str] | None = None) -> None:
        _require_concrete("ConvexBody", contains, point)
        point = as_vector(point, "point").astype(float)
        dim = as_small_dim(point.size, "point")
        self.names = as_names(names, dim)
        shape = _Tested(test=as_test(contains, "contains", dim), centre=point, factor=jnp.eye(dim))
        reach = np.asarray(_axis_reach(shape))
        if np.any(reach.min(0) <= 8 * np.spacing(np.abs(point)) + 2e-17):
            raise ValueError("`point` must lie inside the set, away from its boundary.")
        if reach.max() > 1e16:
            raise ValueError("`contains` describes a set that is unbounded.")
        shape = shape.moved(point, jnp.diag(reach.sum(0) / 4))
        self.shape, self.survey, self.chains = self._prepare(shape)
        if not _looks_convex(self.shape, self.sample(jax.random.key(0), hit_and_run.CHAINS)):
            raise ValueError(
                "`contains` describes a set that is not convex. Use a Star, or "
                "`Truncated(Box(...), where=contains)`."
            )


@jit
def _axis_reach(shape: _Tested) -> Float[Array, "2 d"]:
    axes = jnp.vstack([shape.factor, -shape.factor])
    return shape.contains(shape.centre[None]) * shape.reach(axes).reshape(2, -1)


@jit
def _looks_convex(shape: ConvexShape, x: Rows) -> Bool[Array, ""]:
    """Midpoints are inside, and no ray comes back in after it has left."""
    offsets = x - shape.centre
    beyond = jnp.linspace(1.05, 4, len(x))[:, None] * offsets / shape.gauge(offsets)[:, None]
    inside = shape.contains(jnp.vstack([(x + jnp.roll(x, len(x) // 3, 0)) / 2, shape.centre]))
    return inside.all() & ~shape.contains(shape.centre + beyond).any()
