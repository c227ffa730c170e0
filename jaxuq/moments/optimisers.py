"""The optimisers of the dual, each an Optax transformation.

Besides the gradient, `update` receives the `dual`, its `value` and the nodes' current `scores`.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from jaxuq._checks import as_count, as_scalar, require
from jaxuq._jax import matmul
from jaxuq.moments.dual import Dual, Params, Scores
from jaxuq.moments.low_rank import LowRankMetric, low_rank_metric

# How many steps a first-order method takes before its preconditioner is computed again.
_REFRESH_EVERY = 25


class OptimiserState(NamedTuple):
    metric: Any
    """The preconditioner: a `Metric` or a `LowRankMetric`. The solver measures gradients in it."""
    age: Array
    """Steps since the metric was computed. At zero it is due again."""
    inner: Any


class BuiltIn(optax.GradientTransformationExtraArgs):
    """An optimiser that needs no further preconditioning, and can be saved by name."""

    name: str
    arguments: tuple[float, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return BUILT_IN[self.name], self.arguments


class Settings(NamedTuple):
    """How the dual is minimised. `solver` is the optimiser as the user gave it."""

    solver: optax.GradientTransformation
    max_steps: int
    then_newton: bool = False
    """Whether `solver` is only tried, and Newton's method takes over if it is slow or fails."""

    @property
    def for_certain(self) -> "Settings":
        """Without the solver that is only tried."""
        return Settings(newton(), self.max_steps) if self.then_newton else self

    def on_trial(self, columns: int) -> "Settings":
        """The solver that is tried, for about the time that Newton's method would take."""
        return Settings(self.solver, min(self.max_steps, columns // 2))

    def rank(self, columns: int) -> int | None:
        """The rank of the preconditioner for so many columns, or None if it is exact."""
        if not (isinstance(self.solver, BuiltIn) and self.solver.name == "nesterov"):
            return None
        # With few columns the exact preconditioner costs no more.
        rank = int(self.solver.arguments[0])
        return rank if columns > 2 * rank else None

    @property
    def optimiser(self) -> optax.GradientTransformationExtraArgs:
        return self.solver if isinstance(self.solver, BuiltIn) else _preconditioned(self.solver)


def _built_in(name: str, init: Callable, update: Callable, *arguments: float) -> BuiltIn:
    optimiser = BuiltIn(init, update)
    optimiser.name, optimiser.arguments = name, arguments
    return optimiser


def _first_state(params: Params, inner: Any = None) -> OptimiserState:
    """The solver adds a blank metric, of the kind that suits its basis."""
    # A loop's carried values must not be weakly typed, which a fresh Optax state may be.
    inner = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), inner)
    return OptimiserState(None, jnp.int32(0), inner)


def _current_metric(state: OptimiserState, dual: Dual, params: Params, scores: Scores) -> Any:
    rank = dual.basis.rank
    fresh = dual.metric if rank is None else partial(low_rank_metric, dual, rank=rank)
    return jax.lax.cond(state.age == 0, lambda: fresh(params, scores), lambda: state.metric)


@cache
def newton() -> optax.GradientTransformationExtraArgs:
    """Newton's method on the rows where the density is positive, with a line search."""

    def update(
        gradient: Params, state: Any, params: Params, *, dual: Dual, scores: Scores, **_: Any
    ) -> tuple[Params, OptimiserState]:
        metric = dual.metric(params, scores)
        direction = metric.descent(gradient)
        length = dual.line_search(params, scores, direction)
        return length * direction, state._replace(metric=metric)

    return _built_in("newton", _first_state, update)


def nesterov(rank: int = 96) -> optax.GradientTransformationExtraArgs:
    """`optax.trace` with Nesterov's momentum, on the preconditioned gradient, with a line search.

    The momentum is k / (k + 3) at k steps after a restart. It restarts when it points uphill
    (O'Donoghue and Candès 2015), and whenever the preconditioner is refreshed.

    With over twice `rank` averages, the preconditioner is a diagonal matrix plus one of that rank,
    and a step costs O(N m) for N nodes and m averages. A higher rank takes fewer, dearer steps.
    """
    return _nesterov(as_count(rank, "rank"))


@cache
def _nesterov(rank: int) -> BuiltIn:
    def momentum(age: Array | int, like: Params) -> optax.GradientTransformation:
        return optax.trace(jnp.asarray(age / (age + 3), like.dtype), nesterov=True)

    def init(params: Params) -> OptimiserState:
        return _first_state(params, momentum(0, params).init(params))

    def update(
        gradient: Params, state: Any, params: Params, *, dual: Dual, scores: Scores, **_: Any
    ) -> tuple[Params, OptimiserState]:
        if isinstance(state.metric, LowRankMetric):
            state = state._replace(age=jnp.where(state.metric.is_stale(dual, scores), 0, state.age))
        metric = _current_metric(state, dual, params, scores)
        direction: Any
        direction, inner = momentum(state.age, params).update(metric.descent(gradient), state.inner)
        uphill = matmul(gradient, optax.tree.get(inner, "trace")) >= 0
        age = jnp.where(uphill, 0, (state.age + 1) % _REFRESH_EVERY)
        length = dual.line_search(params, scores, direction)
        return length * direction, OptimiserState(metric, age, inner)

    return _built_in("nesterov", init, update, rank)


def sgd(learning_rate: float = 1.0) -> optax.GradientTransformationExtraArgs:
    """`optax.sgd` on the whole ensemble's gradient. `fit_stochastic` draws fresh batches."""
    positive = as_scalar(learning_rate, "learning_rate") > 0
    require(positive, f"`learning_rate` must be positive, but is {learning_rate}.", None)
    return _sgd(float(learning_rate))


@cache
def _sgd(learning_rate: float) -> BuiltIn:
    init, update = _preconditioned(optax.sgd(learning_rate))
    return _built_in("sgd", init, update, learning_rate)


BUILT_IN: dict[str, Callable[..., Any]] = {"newton": newton, "nesterov": nesterov, "sgd": sgd}


def _preconditioned(solver: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Run any optimiser in coordinates where the Hessian is the identity and the minimum 1 away.

    The coordinates are rescaled at intervals, so that a fixed learning rate still converges. The
    optimiser's own state and position carry on. A step that would pass the minimum along its line
    is cut short there, so that a large learning rate cannot diverge.
    """
    inner = optax.with_extra_args_support(solver)

    def init(params: Params) -> OptimiserState:
        origin = jnp.zeros_like(params)
        return _first_state(params, (inner.init(origin), origin, jnp.ones((), params.dtype)))

    def update(
        gradient: Params, state: Any, params: Params, *, dual: Dual, scores: Scores, value: Array
    ) -> tuple[Params, OptimiserState]:
        metric = _current_metric(state, dual, params, scores)
        inner_state, position, unit = state.inner
        distance = jnp.maximum(metric.decrement(gradient), metric.rounding)
        unit = jnp.where(state.age == 0, distance, unit)
        local_gradient = matmul(gradient, metric.factor) / unit

        def local_value(point: Params) -> Array:
            return dual(params + unit * matmul(metric.factor, point - position)) / unit**2

        move: Any
        move, inner_state = inner.update(
            local_gradient,
            inner_state,
            position,
            value=value / unit**2,
            grad=local_gradient,
            value_fn=local_value,
        )
        direction = unit * matmul(metric.factor, move)
        length = jnp.minimum(dual.line_search(params, scores, direction), 1)
        # A step that is not downhill may mean that the metric is out of date.
        age = jnp.where((length > 0) | (state.age < 2), (state.age + 1) % _REFRESH_EVERY, 0)
        state = OptimiserState(metric, age, (inner_state, position + length * move, unit))
        return jnp.where(length > 0, length * direction, 0), state

    return optax.GradientTransformationExtraArgs(init, update)  # pyright: ignore[reportArgumentType]
