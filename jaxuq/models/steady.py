"""A steady state as the initial state of an ODE model.

It is the fixed point y = Φ(x, y) of a *flow*: one period of the dosed model, or a long stretch of
the field at rest. The flow is repeated from the guess, so the fixed point is the one that the
dynamics reach, and never an unstable one that Newton's method might find.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array

from jaxuq._jax import matmul
from jaxuq.engines.status import SolveStatus
from jaxuq.engines.system import State
from jaxuq.models.events import as_interval, require_function
from jaxuq.models.states import as_state

Flow = Callable[..., tuple[State, Array]]
"""From x and a state, and at rest also a length of time, to a later state and a `SolveStatus`."""

MOST_PERIODS = 2000
# At rest each stretch is this much longer than the last, up to 10¹² times the model's duration.
_GROWTH, _MOST_STRETCHES = 4.0, 21
# A change within the tolerance may be the solver's noise, so this many in a row end the search.
_QUIET_STRETCHES, _QUIET_PERIODS = 4, 10
# The most periods that one extrapolation may stand for.
_LONGEST_LEAP = 1e4
# Where rounding hides how one period's change shrinks, changes are taken over up to this many.
_LONGEST_STRIDE = 128
# Rounds of refinement for a derivative. A period may leave nearly all of a disturbance in place.
_ROUNDS_AT_REST, _ROUNDS_OF_A_PERIOD = 3, 7


class SteadyState(eqx.Module):
    """As `y0`: the state at which the model comes to rest, starting from `guess`.

    `guess` is given as `y0` would be. `field(t, y, x)` takes the place of the model's own field, as
    for a condition before the experiment, and t is held at `t0`. With `period`, it is instead the
    state at `t0` if the events of the first period had been repeated for ever before it.
    """

    guess: Any
    field: Callable[..., Any] | None
    period: float | None = eqx.field(static=True)

    def __init__(self, guess: Any, *, period: Any = None, field: Any = None) -> None:
        self.guess = guess if callable(guess) else as_state(guess, "guess")
        self.field = None if field is None else require_function(field, "field")
        self.period = as_interval(period, "period")


class _Search(NamedTuple):
    """`step` is the last change, `ratio` its size beside the one before, and `slowest` the largest
    such ratio that has been trusted. `quiet` counts the changes in a row within the tolerance.
    Each change is over `stride` rounds."""

    y: State
    peak: State
    step: State
    ratio: Array
    slowest: Array
    rounds: Array
    quiet: Array
    stride: Array
    status: Array

    @staticmethod
    def from_guess(y: State) -> "_Search":
        zero, none = jnp.zeros((), y.dtype), jnp.int32(0)
        unsteady = jnp.int32(SolveStatus.UNSTEADY)
        return _Search(y, jnp.abs(y), jnp.zeros_like(y), zero, zero, none, none, none + 1, unsteady)

    def after(self, y: State, status: Array, rtol: float, quiet: int, enough: Any) -> "_Search":
        """A relative change below `enough` ends the search at once."""
        search = self._replace(y=y, peak=jnp.maximum(self.peak, jnp.abs(y)), step=y - self.y)
        change = jnp.abs(search.step / search.scale).max() / self.stride.astype(y.dtype)
        count = jnp.where(change <= rtol, self.quiet + 1, 0)
        is_steady = (change <= jnp.maximum(enough, 8 * jnp.finfo(y.dtype).eps)) | (count >= quiet)
        verdict = jnp.where(is_steady, SolveStatus.OK.value, self.status)
        verdict = jnp.where(status == SolveStatus.BAD_INPUT, status, verdict)
        # A flow that fails has blown up, or has oscillated until its steps ran out.
        rounds = jnp.where(status == SolveStatus.OK, self.rounds + self.stride, MOST_PERIODS)
        return search._replace(rounds=rounds, quiet=count, status=verdict.astype(jnp.int32))

    def going_on(self, is_early: Array) -> "_Search":
        """Take back a verdict of steady if it `is_early`."""
        undone = is_early & (self.status == SolveStatus.OK)
        return self._replace(status=jnp.where(undone, jnp.int32(SolveStatus.UNSTEADY), self.status))

    @property
    def scale(self) -> State:
        """A state that tends to zero is judged against its peak."""
        info = jnp.finfo(self.y.dtype)
        return jnp.abs(self.y) + info.eps**0.5 * self.peak + info.eps * self.peak.max() + info.tiny


def _search(advance: Callable[[_Search, State], _Search], guess: State, most: int) -> _Search:
    def unfinished(search: _Search) -> Array:
        return (search.status == SolveStatus.UNSTEADY) & (search.rounds < most)

    def step(search: _Search) -> _Search:
        # Under `vmap` a finished sample goes on with the others, and from NaN it takes no steps.
        return advance(search, jnp.where(unfinished(search), search.y, jnp.nan))

    return jax.lax.while_loop(unfinished, step, _Search.from_guess(stop_gradient(guess)))


def at_rest(
    flow: Flow, slope: Callable[[State], State], x: Array, guess: State, duration: Any, rtol: float
) -> tuple[State, Array]:
    """The state at rest and a `SolveStatus`. The first stretch is as long as `duration`."""
    duration = stop_gradient(jnp.where(duration > 0, duration, 1).astype(x.dtype))
    flow = eqx.filter_closure_convert(flow, x, guess, duration)
    still, fixed = _without_derivatives((flow, x))

    def advance(search: _Search, y: State) -> _Search:
        later, status = still(fixed, y, duration * _GROWTH ** search.rounds.astype(x.dtype))
        new = search.after(later, status, 10 * rtol, _QUIET_STRETCHES, 1e-3 * rtol)
        return new.going_on((new.rounds < _MOST_STRETCHES) & _creeps(slope, new, rtol))

    found = _search(advance, guess, _MOST_STRETCHES)
    rounds = jnp.where(found.status == SolveStatus.OK, found.rounds, 0).astype(x.dtype)
    total = duration * _GROWTH**rounds
    # Where equilibria form a continuum, as after an epidemic, the path decides which is reached.
    along_path, _ = flow(x, guess, total)
    long = jnp.maximum(total, duration * jnp.finfo(x.dtype).eps ** -0.25)
    return _fixed_point(flow, x, (long,), _ROUNDS_AT_REST, along_path, found.y), found.status


def _creeps(slope: Callable[[State], State], search: _Search, rtol: float) -> Array:
    """Whether a slope is more than a negligible move of the states could cancel.

    That shows a process which is too slow to have changed anything yet.
    """
    y, size = search.y, jnp.abs(search.y)
    share = max(64 * float(jnp.finfo(y.dtype).eps), 1e-3 * rtol)
    directions = 2 * np.cos(np.arange(1, 7)[:, None] * (1 + 2.4 * np.arange(len(y))))
    moves = np.vstack([np.zeros(len(y)), directions]).astype(y.dtype)
    moves = moves * (share * size + 10 * rtol * (search.scale - size))
    slopes = stop_gradient(jax.vmap(slope)(y + moves))
    return (jnp.abs(slopes[0]) > jnp.abs(slopes - slopes[0]).max(0)).any()


def periodic(flow: Flow, x: Array, guess: State, rtol: float) -> tuple[State, Array]:
    """The state that one period leaves unchanged, and a `SolveStatus`."""
    flow = eqx.filter_closure_convert(flow, x, guess)
    still, fixed = _without_derivatives((flow, x))

    def one_period(_: Any, before: tuple[State, Array]) -> tuple[State, Array]:
        later, status = still(fixed, before[0])
        return later, jnp.where(before[1] == SolveStatus.OK, status, before[1]).astype(jnp.int32)

    def advance(old: _Search, y: State) -> _Search:
        # If changes shrink by ρ a period, what remains is the last one over 1 − ρ.
        enough = jnp.minimum(1 - old.slowest, 1e-2) * rtol
        later, status = jax.lax.fori_loop(0, old.stride, one_period, (y, jnp.int32(SolveStatus.OK)))
        return _extrapolated(old, old.after(later, status, rtol, _QUIET_PERIODS, enough))

    found = _search(advance, guess, MOST_PERIODS)
    return _fixed_point(flow, x, (), _ROUNDS_OF_A_PERIOD, guess, found.y), found.status


def _extrapolated(old: _Search, new: _Search) -> _Search:
    """Aitken's extrapolation: once the changes shrink by a steady ratio, add all the rest."""
    before, step = old.step / new.scale, new.step / new.scale
    size, eps = jnp.linalg.norm(step), jnp.finfo(step.dtype).eps
    ratio = (step * before).sum() / (before * before).sum()
    gap = 1 - ratio
    is_geometric = (abs(ratio - old.ratio) < 0.02 * gap) & (
        jnp.linalg.norm(step - ratio * before) < 0.02 * gap * size
    )
    stride = old.stride.astype(step.dtype)
    is_resolved = gap * size > 100 * eps * stride**0.5
    trusted = is_geometric & (ratio > 0) & (gap * _LONGEST_LEAP > stride) & is_resolved
    # Small changes that keep their direction are no noise, and may add up to much.
    drifts = (abs(gap) < 0.2) & (jnp.linalg.norm(step - ratio * before) < 0.3 * size)
    lengthens = drifts & ~is_resolved & (old.stride < _LONGEST_STRIDE)
    y = new.y + new.step * ratio / gap
    leaps = trusted & (new.status == SolveStatus.UNSTEADY)
    return new._replace(
        y=jnp.where(leaps & (y * new.y >= 0), y, jnp.where(leaps, 0, new.y)),
        step=jnp.where(leaps | lengthens, 0, new.step),
        ratio=ratio,
        slowest=jnp.where(trusted, jnp.maximum(new.slowest, 1 - gap / stride), new.slowest),
        quiet=jnp.where(leaps | drifts, 0, new.quiet),
        stride=jnp.where(lengthens, 2 * old.stride, old.stride),
    )


def _without_derivatives(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: stop_gradient(leaf) if eqx.is_array(leaf) else leaf, tree)


@eqx.filter_custom_jvp
def _fixed_point(
    flow: Flow, x: Array, settings: tuple[Any, ...], rounds: int, start: State, y: State
) -> State:
    """`y`, with the derivative that the implicit function theorem gives it.

    With M = ∂Φ/∂y and A = I − M, the change in y solves A dy = (∂Φ/∂x) dx. A conserved quantity
    makes A singular, and then keeps the change that it has in `start`. So dy begins as that change,
    and is corrected by A (A + εI)⁻², which inverts A on its range and is zero on the rest.
    """
    return y


@_fixed_point.def_jvp
def _(primals: Any, tangents: Any) -> tuple[State, State]:
    (flow, x, settings, rounds, _, _), (flow_change, x_change, _, _, change, _) = primals, tangents
    y = _fixed_point(*primals)
    change = jnp.zeros_like(y) if change is None else change
    identity = jnp.eye(len(y), dtype=y.dtype)
    matrix = identity - jax.jacfwd(lambda y: flow(x, y, *settings)[0])(y)
    push = None
    if jax.tree.leaves((flow_change, x_change)):
        moving = (flow, x), (flow_change, x_change)
        _, push = eqx.filter_jvp(lambda flow, x: flow(x, y, *settings)[0], *moving)
    resolvent = jnp.linalg.inv(matrix + (1e-5 if y.dtype == jnp.float64 else 5e-4) * identity)
    inverse = matmul(matmul(matrix, resolvent), resolvent)
    # The bias from ε is about 2ε over the eigenvalue, and each round squares it.
    keep = identity - matmul(inverse, matrix)
    for _ in range(rounds):
        inverse, keep = inverse + matmul(keep, inverse), matmul(keep, keep)
    return y, change + matmul(inverse, (0 if push is None else push) - matmul(matrix, change))
