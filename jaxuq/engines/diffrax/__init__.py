"""The general engine: `diffrax.diffeqsolve`, vmapped. It runs any model, and has derivatives.

`derivatives` makes the attempts and picks an adjoint, `integrate` calls `diffeqsolve` once for each
segment, and `stepper` is the solver that it is given, which takes one step by `methods`.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float

from jaxuq.engines.batches import Kernel, Results, Row, run_all, xla_kernel
from jaxuq.engines.diffrax.derivatives import solve
from jaxuq.engines.retry import Attempt
from jaxuq.engines.scheme import Scheme
from jaxuq.engines.status import checked
from jaxuq.engines.system import System
from jaxuq.engines.task import Demand

# On a GPU, padding a few rows to this many costs less than compiling for another size.
_FEWEST_ROWS = 1024


def kernel(
    system: System, arrays: list[Any], attempt: Attempt, rows: Any, demand: Demand
) -> Kernel:
    group = 1 if demand.alone else _group(system, [attempt], len(rows))
    outputs = system.observe.results.size
    return xla_kernel(row(system, arrays, [attempt]), rows, outputs, group, "diffrax")


def run_traced(
    system: System, arrays: list[Any], attempts: Sequence[Attempt], x: Float[Array, "n d"]
) -> Results:
    return run_all(row(system, arrays, attempts), _group(system, attempts, len(x)), x)


def row(system: System, arrays: list[Any], attempts: Sequence[Attempt]) -> Row:
    """The function of one input. Tighter tolerances are data, and need no program of their own."""
    schemes, _, tighter, _ = zip(*attempts, strict=True)
    return Partial(_solve_and_observe, system, schemes, np.array(tighter), arrays)


def _solve_and_observe(
    system: System, schemes: Sequence[Scheme], tighter: Array, arrays: list[Any], x: Array
) -> tuple[Array, Array]:
    ys, status = solve(system, schemes, tighter, arrays, x)
    return checked(system.observe(arrays, x, ys), status)


def _group(system: System, attempts: Sequence[Attempt], rows: int) -> int:
    """As many rows as fit a core's cache, or about 2 GB of a GPU."""
    explicit = [attempt.scheme is not None and attempt.scheme.is_explicit for attempt in attempts]
    states = system.states
    if jax.default_backend() == "cpu":
        return (256 if states <= 12 else 64) if explicit[0] else (64 if states <= 8 else 1)
    numbers = 16 * (states if all(explicit) else states**2) + 4 * system.segments * states
    fitting = 1 << max(2**28 // numbers, 1).bit_length() - 1
    return min(fitting, max(_FEWEST_ROWS, 1 << (rows - 1).bit_length()))
