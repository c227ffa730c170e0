"""The optimisers of the dual, each an Optax transformation.

Besides the gradient, `update` receives the `dual` and the nodes' current `scores`. Each state has
the `metric` in use, by which the loop judges the gradient.
"""

from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from jaxuq._checks import require
from jaxuq._jax import matmul
from jaxuq.moments.dual import Dual, Metric, Params, Scores

_RESTART_EVERY = 25


class DualOptimiser(optax.GradientTransformationExtraArgs):
    """An Optax transformation that needs no further preconditioning."""


class _State(NamedTuple):
    metric: Metric
    age: Array
    """Steps since the metric was refreshed."""
    memory: Any


def _blank(params: Params, memory: Any) -> _State:
    metric = Metric(jnp.diag(zeros := jnp.zeros_like(params)), zeros[0], zeros[1:], zeros[0])
    return _State(metric, jnp.int32(0), memory)


def _current_metric(state: _State, dual: Dual, params: Params, scores: Scores) -> Metric:
    return jax.lax.cond(state.age == 0, lambda: dual.metric(params, scores), lambda: state.metric)


@cache
def newton() -> optax.GradientTransformationExtraArgs:
    """Newton's method on the active rows, with a line search. This is the default."""

    def update(
        gradient: Params, state: _State, params: Params, *, dual: Dual, scores: Scores, **_: Any
    ) -> tuple[Params, _State]:
        metric = dual.metric(params, scores)
        direction = metric.descent(gradient)
        step = dual.line_search(params, scores, direction)
        return step * direction, state._replace(metric=metric)

    return DualOptimiser(lambda params: _blank(params, None), update)  # pyright: ignore


@cache
def nesterov() -> optax.GradientTransformationExtraArgs:
    """Nesterov's method, restarted when the momentum points uphill (O'Donoghue and Candès 2015).

    Each restart refreshes the preconditioner from the active rows.
    """

    def update(
        gradient: Params, state: _State, params: Params, *, dual: Dual, scores: Scores, **_: Any
    ) -> tuple[Params, _State]:
        metric = _current_metric(state, dual, params, scores)
        direction = metric.descent(gradient)
        step = dual.line_search(params, scores, direction) * direction
        # `params` is the look-ahead point, and the memory is how far ahead it lies.
        velocity = state.memory + step
        restart = (matmul(gradient, velocity) >= 0) | (state.age + 1 >= _RESTART_EVERY)
        ahead = jnp.where(restart, 0, state.age / (state.age + 3)).astype(step.dtype) * velocity
        return step + ahead, _State(metric, jnp.where(restart, 0, state.age + 1), ahead)

    return DualOptimiser(lambda params: _blank(params, jnp.zeros_like(params)), update)  # pyright: ignore


@cache
def sgd(learning_rate: float = 1.0) -> optax.GradientTransformationExtraArgs:
    """`optax.sgd` on the whole ensemble's gradient. `fit_stochastic` draws fresh batches."""
    require(learning_rate > 0, f"`learning_rate` must be positive, but is {learning_rate}.", None)
    return as_optimiser(optax.sgd(learning_rate))


def as_optimiser(solver: Any) -> DualOptimiser:
    if solver is None:
        solver = newton()
    if isinstance(solver, DualOptimiser):
        return solver
    if not isinstance(solver, optax.GradientTransformation):
        raise TypeError(f"`solver` must be an Optax optimiser, such as `newton()`: got {solver!r}.")
    return _preconditioned(solver)


@cache
def _preconditioned(solver: optax.GradientTransformation) -> DualOptimiser:
    """Run any optimiser in coordinates where the dual is round and its minimum about 1 away.

    The coordinates and the optimiser start afresh at intervals, so a fixed learning rate still
    converges, and a step that would overshoot is shortened, so a large one cannot diverge.
    """
    inner = optax.with_extra_args_support(solver)

    def init(params: Params) -> _State:
        origin = jnp.zeros_like(params)
        # Carried values must not be weakly typed, which a fresh Optax state may be.
        fresh = jax.tree.map(
            lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), inner.init(origin)
        )
        return _blank(params, (fresh, origin, jnp.ones((), params.dtype)))

    def update(
        gradient: Params, state: _State, params: Params, *, dual: Dual, scores: Scores, value: Array
    ) -> tuple[Params, _State]:
        metric = _current_metric(state, dual, params, scores)
        distance = jnp.maximum(metric.decrement(gradient), metric.rounding)
        fresh = (*init(params).memory[:2], distance)
        inner_state, position, unit = optax.tree.where(state.age == 0, fresh, state.memory)  # pyright: ignore
        local_gradient = matmul(gradient, metric.factor) / unit

        def local_value(point: Params) -> Array:
            return dual(params + unit * matmul(metric.factor, point - position)) / unit**2

        move, inner_state = inner.update(
            local_gradient,
            inner_state,
            position,
            value=value / unit**2,
            grad=local_gradient,
            value_fn=local_value,
        )
        direction = unit * matmul(metric.factor, move)  # pyright: ignore
        length = jnp.minimum(dual.line_search(params, scores, direction), 1)
        age = jnp.where((length > 0) | (state.age < 2), (state.age + 1) % _RESTART_EVERY, 0)
        memory = (inner_state, position + length * move, unit)  # pyright: ignore
        return jnp.where(length > 0, length * direction, 0), _State(metric, age, memory)

    return DualOptimiser(init, update)  # pyright: ignore
