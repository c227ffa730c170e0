"""Do in float64 what float32 cannot, without changing JAX's settings outside the call."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxuq._checks import is_transformed
from jaxuq._widen import in_float64
from jaxuq.moments.constraints import Constraint, Means
from jaxuq.moments.losses import Loss, Quadratic, Residuals
from jaxuq.moments.misfit import is_quadratic
from jaxuq.moments.nodes import Nodes
from jaxuq.moments.optimisers import Settings
from jaxuq.moments.problem import Terms

T = TypeVar("T")


def can_widen(u: jax.Array, *arguments: Any) -> bool:
    """Whether the outputs `u` are float32, and the call is eager.

    Under a transformation the caller's trace is lowered later, outside any `jax.enable_x64`.
    """
    return u.dtype == jnp.float32 and not is_transformed(u, arguments)


def call_kernel(kernel: Callable[..., T], *arguments: Any, widen: bool) -> T:
    """Call a kernel whose static argument `widen` tells it to cast its inputs to float64."""
    if not widen:
        return kernel(*arguments, widen=False)
    if not jax.config.read("jax_enable_x64"):
        # A solver is a named tuple with attributes, which rebuilding it would lose.
        whole = Loss | Constraint | Settings
        arguments = jax.tree.map(_guarded, arguments, is_leaf=lambda a: isinstance(a, whole))
    with jax.enable_x64(True):
        return kernel(*arguments, widen=True)


def accurately(
    kernel: Callable[..., tuple[T, Any]], nodes: Nodes, terms: Terms, *rest: Any, widen: bool
) -> tuple[T, bool]:
    """The result of a kernel that also says if it is accurate, and whether it needed float64.

    An eager call tries float32 first, which is faster, unless `widen` says that it will not do.
    """
    arguments = (nodes, terms, *rest)
    # Without whitening the condition number is squared, which float32 can seldom afford.
    if not ((widen or not is_quadratic(terms)) and can_widen(nodes.u, arguments)):
        result, accurate = call_kernel(kernel, *arguments, widen=False)
        if not can_widen(nodes.u, arguments) or accurate:
            return result, False
    return call_kernel(kernel, *arguments, widen=True)[0], True


def _guarded(part: Any) -> Any:
    """Keep a loss's or a constraint's Python, which may be the user's, from running under x64."""
    if isinstance(part, Constraint):
        return _WidenedConstraint(part)
    return _WidenedLoss(part) if isinstance(part, Loss) and type(part) is not Quadratic else part


class _WidenedLoss(Loss):
    loss: Loss

    def __call__(self, residuals: Residuals) -> Residuals:
        return in_float64(type(self.loss).__call__, self.loss, residuals)

    def prox(self, residuals: Residuals, step: Residuals) -> Residuals:
        return in_float64(type(self.loss).prox, self.loss, residuals, step)


class _WidenedConstraint(Constraint):
    constraint: Constraint

    @property
    def separable(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.constraint.separable

    def project(self, means: Means) -> Means:
        return in_float64(type(self.constraint).project, self.constraint, means)


def cast(tree: T, dtype: Any) -> T:
    """Give every floating-point array this type."""
    return jax.tree.map(
        lambda leaf: leaf.astype(dtype) if eqx.is_inexact_array(leaf) else leaf, tree
    )
