"""The retry policy: which attempts a row goes through, and which failures lead to the next.

    1. With the default solver, Tsit5, which stops at stiffness.
    2. The chosen solver, or Rodas5P.
    3. In an eager float32 call, the same again in float64.
    4. For an ODE, the same again with tolerances 100 times tighter. It follows sunk states too.

An eager call adds two shortcuts to the first rung. It starts without the code for sliding, which
only the rows that slide then get, and it gives rows whose states sink a tighter attempt at once.

`retry_rows` follows it eagerly, with just the rows that failed. `retry_masked` follows it for one
row in traced code, where every attempt is compiled whether or not it runs.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxuq.engines.rodas5p import Rodas5P
from jaxuq.engines.scheme import Scheme
from jaxuq.engines.status import SolveStatus

EXPLICIT, STIFF = diffrax.Tsit5(), Rodas5P()


class Attempt(NamedTuple):
    """One rung of the policy. A plain function has no `scheme`. `widened` is in float64.

    A rung that is `only` for one failure lets the rows with any other pass it by.
    """

    scheme: Scheme | None = None
    widened: bool = False
    tighter: bool = False
    only: SolveStatus | None = None


def attempts(
    scheme: Scheme | None, *, may_widen: bool, must_widen: bool = False
) -> tuple[Attempt, ...]:
    """The attempts that start with `scheme`. With `must_widen`, all of them are in float64."""
    if scheme is None:
        return (Attempt(), Attempt(widened=True)) if may_widen else (Attempt(),)
    rungs = []
    if scheme.watches_stiffness:
        rungs.append(Attempt(scheme, must_widen))
        scheme = Scheme(STIFF, scheme.rtol, scheme.max_steps)
    if may_widen and not must_widen:
        rungs.append(Attempt(dataclasses.replace(scheme, watches_rounding=True)))
    return *rungs, Attempt(scheme, may_widen), Attempt(scheme, may_widen, tighter=True)


def with_shortcuts(
    rungs: Sequence[Attempt], *, may_slide: bool, may_sink: bool
) -> tuple[Attempt, ...]:
    """The eager rungs, where one that no row needs costs nothing."""
    (first, *rest), own = rungs, [rungs[0]]
    if may_slide and first.scheme is not None:
        quick = first._replace(scheme=dataclasses.replace(first.scheme, slides=False))
        own = [quick, first._replace(only=SolveStatus.SLIDING)]
    if may_sink:
        own.append(first._replace(tighter=True, only=SolveStatus.UNDERFLOW))
    return *own, *rest


def _worth_retrying(status: Any, more_digits: bool = False) -> Any:
    """Another solver helps only if the last gave up. float64 may also cure an overflow."""
    return status != SolveStatus.OK.value if more_digits else status >= SolveStatus.STALLED.value


def is_mostly_stiff(status: Any) -> bool:
    return bool(np.mean(np.asarray(status) == SolveStatus.STIFF.value) > 0.5)


def retry_rows(
    rungs: Sequence[Attempt], run: Callable[[Attempt, Any], Any], x: Any, u: Any, status: Any
) -> tuple[Any, Any]:
    """Given the results of the first attempt, `run` the rows that failed on each later one."""
    for before, attempt in itertools.pairwise(rungs):
        if not (statuses := np.asarray(status)).any():
            break
        wanted = _worth_retrying(statuses, attempt.widened and not before.widened)
        rows = np.flatnonzero(wanted if attempt.only is None else statuses == attempt.only.value)
        if rows.size:
            new_u, new_status = run(attempt, x[rows])
            u, status = _put(u, rows, new_u), _put(status, rows, new_status)
    return u, status


def _put(array: Any, rows: np.ndarray, values: Any) -> Any:
    if isinstance(array, jax.Array):
        return array.at[rows].set(values)
    array = array if array.flags.writeable else array.copy()
    array[rows] = values
    return array


class Attempted(NamedTuple):
    """A row's `SolveStatus`, and how many attempts it took."""

    status: Any
    tries: Any


def by_scheme(schemes: Sequence[Scheme]) -> list[tuple[Scheme, int, int]]:
    """Each distinct scheme with the range of the attempts that use it, so that it compiles once."""
    return [(s, i := schemes.index(s), i + schemes.count(s)) for s in dict.fromkeys(schemes)]


def retry_masked(
    schemes: Sequence[Scheme],
    run: Callable[[Scheme, Array, Bool[Array, ""]], tuple[Array, Array]],
    zeros: Array,
) -> tuple[Array, Attempted]:
    """The first good values of `run(scheme, attempt's number, wanted)`, or else `zeros`.

    Under `vmap` an attempt runs if any row needs it, and the others are not `wanted`.
    """
    state = zeros, Attempted(jnp.int32(SolveStatus.STIFF), jnp.int32(0))
    for scheme, _, end in by_scheme(schemes):

        def wanted(state: Any, end: int = end) -> Array:
            return _worth_retrying(state[1].status) & (state[1].tries < end)

        def attempt(state: Any, scheme: Scheme = scheme, wanted: Any = wanted) -> Any:
            tries = state[1].tries
            values, status = run(scheme, tries, wanted(state))
            return jnp.where(status == SolveStatus.OK, values, 0), Attempted(status, tries + 1)

        state = attempt(state) if end == 1 else jax.lax.while_loop(wanted, attempt, state)
    return state
