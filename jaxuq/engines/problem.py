"""An initial value problem as a PyTree, and its field between two stops."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Float, Int

from jaxuq.engines.closures import frozen


class Problem(eqx.Module):
    """An initial value problem with every closed-over array made a leaf.

    `setup(x)` gives the initial state and the schedule's jumps and inflows. `field` and `jacobian`
    take `(regime, t, y, x)`.

    Steps that suit a solution need not suit its derivatives: at rest, it allows any step. So under
    differentiation `varied` flags the leaves that change, and the state doubles in length to carry
    a *probe*, its derivative in one fixed direction of those leaves, which also limits the steps.
    """

    setup: Callable[..., tuple[Array, Array | None, Array | None]]
    field: Callable[..., Array]
    jacobian: Callable[..., Array] | None
    starts: Float[Array, " segments"]
    stops: Float[Array, " segments"]
    regimes: Int[Array, " segments"]
    x: Float[Array, " d"]
    varied: tuple[bool, ...] = eqx.field(static=True, default=())

    def probed(self, varied: list[bool]) -> "Problem":
        return dataclasses.replace(self, varied=tuple(varied))

    def nudged(self, amount: Array) -> "Problem":
        """This problem, moved along the probe's direction and out of differentiation's sight."""

        def nudge(leaf: Array) -> Array:
            signs = jnp.cos(1 + 2.4 * jnp.arange(leaf.size)).reshape(leaf.shape)
            return leaf + (amount * signs * jnp.where(leaf == 0, 1, leaf)).astype(leaf.dtype)

        leaves, structure = jax.tree.flatten(frozen(self))
        pairs = zip(leaves, self.varied, strict=True)
        return jax.tree.unflatten(structure, [nudge(a) if varied else a for a, varied in pairs])

    def tables(self) -> tuple[Array, Array | None, Array | None]:
        """What `setup` gives, with the probe's part if there is one."""
        tables = self.setup(self.x)
        if not self.varied:
            return tables

        def nudged_setup(amount: Array) -> Any:
            problem = self.nudged(amount)
            return problem.setup(problem.x)

        return _beside(tables, nudged_setup, self.x.dtype)


class Dynamics(NamedTuple):
    """The field between two stops, in time since the first, which keeps its precision."""

    problem: Problem
    clock: Callable[[Array], Array]
    regime: Array
    inflow: Array | None

    def field(self, elapsed: Array, y: Array) -> Array:
        slope = self.problem.field(self.regime, self.clock(elapsed), y, self.problem.x)
        return slope if self.inflow is None else slope + self.inflow

    def jacobian(self, elapsed: Array, y: Array) -> Array:
        if self.problem.jacobian is None:
            return jax.jacfwd(self.field, 1)(elapsed, y)
        return self.problem.jacobian(self.regime, self.clock(elapsed), y, self.problem.x)

    def unprobed(self) -> "Dynamics":
        """With only the state's half of the inflow, for use on that half."""
        if self.inflow is None or not self.problem.varied:
            return self
        return self._replace(inflow=self.inflow[: len(self.inflow) // 2])

    def apply(self, function: Callable[..., Any], times: Any, states: Any) -> Any:
        """The states that `function(dynamics, times, states)` gives, for the probe as well."""
        if not self.problem.varied:
            return function(self, times, states)
        both = self.inflow, states
        own = jax.tree.map(lambda state: state[: len(state) // 2], both)
        probe = jax.tree.map(lambda state: state[len(state) // 2 :], both)

        def nudged(amount: Array) -> Any:
            inflow, states = jax.tree.map(lambda a, b: a + amount * b, *frozen((own, probe)))
            moved = Dynamics(self.problem.nudged(amount), self.clock, self.regime, inflow)
            return function(moved, frozen(times), states)

        results = function(self.unprobed(), times, own[1])
        return _beside(results, nudged, self.problem.x.dtype)


def _beside(values: Any, nudged: Callable[[Array], Any], dtype: Any) -> Any:
    """Append the derivative of `nudged` at zero to each of `values`. Where it has none, zero."""
    _, changes = jax.jvp(nudged, (jnp.zeros((), dtype),), (jnp.ones((), dtype),))

    def join(value: Array, change: Array) -> Array:
        return jnp.concatenate(
            [value, jnp.where(jnp.isfinite(change), stop_gradient(change), 0)], -1
        )

    return jax.tree.map(join, values, changes)
