"""How one run of a model ended, and what to try if it failed."""

from collections.abc import Sequence
from enum import IntEnum

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxuq._arrays import in_numpy_if_eager, library


class SolveStatus(IntEnum):
    """Failures are numbered from 101, so that none equals the `Status` of a fit."""

    OK = 0
    BAD_INPUT = 101
    BAD_OUTPUT = 102
    # From here on the solver gave up, and another attempt may succeed.
    STALLED = 103
    OUT_OF_STEPS = 104
    STIFF = 105  # These two only pass a row on to the next attempt,
    IMPRECISE = 106  # and are never its final status.
    SLIDING = 107
    UNDERFLOW = 108
    ENDLESS = 109
    UNSTEADY = 110

    def __str__(self) -> str:
        return self.name


_REASONS = {
    SolveStatus.BAD_INPUT: "the input, the initial state or the field there is not finite, or an "
    "event's time is before `t0` or its `stop` before its `start`",
    SolveStatus.STALLED: "the step size collapsed, as when the solution blows up or the field is "
    "NaN",
    SolveStatus.OUT_OF_STEPS: "the step budget ran out: raise `max_steps`, or leave `solver` unset "
    "if the model is stiff",
    SolveStatus.BAD_OUTPUT: "the model's output is not finite",
    SolveStatus.SLIDING: "the solution slides along more than four thresholds at once: smooth "
    "the field's jumps",
    SolveStatus.UNDERFLOW: "a state fell below the smallest number that can be held, and would "
    "then grow again: solve for its logarithm",
    SolveStatus.ENDLESS: "an event fires without end, ever faster or over and over at one instant",
    SolveStatus.UNSTEADY: "the dynamics reach no steady state from `guess`",
}


def explain(counts: Sequence[int]) -> str:
    """Say why runs failed, given their `tally`."""
    total, count_of = sum(counts), dict(zip(SolveStatus, counts, strict=True))
    return " ".join(
        f"In {count_of[status]:,} of {total:,} runs, {reason}."
        if total > 1
        else f"{reason[0].upper()}{reason[1:]}."
        for status, reason in _REASONS.items()
        if count_of[status]
    )


@in_numpy_if_eager
def tally(statuses: Int[Array, "..."]) -> Int[Array, " kinds"]:
    """How many runs ended in each `SolveStatus`, in the order of their definition."""
    return library(statuses).stack([(statuses == kind.value).sum() for kind in SolveStatus])


def checked(u: Float[Array, " q"], status: Array) -> tuple[Float[Array, " q"], Int[Array, ""]]:
    """One run's outputs and final status. It fails if an output is not finite, and then is NaN."""
    unusable = (status == SolveStatus.OK) & ~jnp.isfinite(u).all()
    status = jnp.where(unusable, jnp.int32(SolveStatus.BAD_OUTPUT), status)
    return jnp.where(status == SolveStatus.OK, u, jnp.nan), status


def status_of_inputs(*inputs: Array) -> Int[Array, ""]:
    finite = jnp.stack([jnp.isfinite(values).all() for values in inputs]).all()
    return jnp.where(finite, jnp.int32(SolveStatus.OK), jnp.int32(SolveStatus.BAD_INPUT))
