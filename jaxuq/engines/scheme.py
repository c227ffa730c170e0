"""A solver with its settings: all that an engine compiles in, besides the model."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import diffrax
import jax

from jaxuq.engines.jaxprs import value_key


@jax.tree_util.register_static
@dataclass(frozen=True)
class Scheme:
    """`rtol` is None for the precision's default.

    A scheme that `watches_stiffness` stops with the status STIFF once stability holds its steps
    down. One that `watches_rounding` stops with IMPRECISE once float32 loses too many digits. One
    that never `slides` is quicker, and stops with SLIDING where the solution would.
    """

    solver: Any = field(compare=False)
    rtol: float | None
    max_steps: int
    watches_stiffness: bool = False
    watches_rounding: bool = False
    slides: bool = True
    # A solver may hold arrays, which cannot be hashed.
    _solver_key: Hashable = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_solver_key", value_key(jax.tree.flatten(self.solver)))

    @property
    def is_explicit(self) -> bool:
        """Whether the solver is an explicit Runge–Kutta method that its tableau fully describes."""
        kind = type(self.solver)
        return issubclass(kind, diffrax.AbstractERK) and kind.step is diffrax.AbstractERK.step

    @property
    def is_adaptive(self) -> bool:
        """Whether the solver estimates its own error. Otherwise step doubling does."""
        return isinstance(self.solver, diffrax.AbstractAdaptiveSolver)

    @property
    def error_order(self) -> float:
        """The power of the step size that the error estimate follows."""
        order = self.solver.error_order(diffrax.ODETerm(lambda t, y, args: y)) or 1
        return order if self.is_adaptive else order + 1
