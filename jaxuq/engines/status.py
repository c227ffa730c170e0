"""How one run of a model ended, and what to try if it failed."""

from enum import IntEnum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int


class Status(IntEnum):
    OK = 0
    BAD_INPUT = 1
    STALLED = 2
    OUT_OF_STEPS = 3
    BAD_OUTPUT = 4
    # Only passed from the explicit method to the stiff one, and never the last word.
    STIFF = 5


_REASONS = {
    Status.BAD_INPUT: "the input, the initial state or the field there is not finite",
    Status.STALLED: "the step size collapsed, as when the solution blows up or the field is NaN",
    Status.OUT_OF_STEPS: "the step budget ran out: raise `max_steps`, or leave `solver` unset "
    "if the model is stiff",
    Status.BAD_OUTPUT: "the model's output is not finite",
}
X64_ADVICE = (
    'float32 may not be enough: turn on x64 with `jax.config.update("jax_enable_x64", True)`.'
)


def explain(counts: Any, dtype: Any) -> str:
    """Say why runs failed, given how many ended in each `Status`."""
    total = sum(counts)
    sentences = [
        f"In {counts[status]:,} of {total:,} runs, {reason}."
        if total > 1
        else f"{reason[0].upper()}{reason[1:]}."
        for status, reason in _REASONS.items()
        if counts[status]
    ]
    return " ".join([*sentences, X64_ADVICE] if dtype == np.float32 else sentences)


@jax.jit
def tally(statuses: Int[Array, "..."]) -> Int[Array, " kinds"]:
    """How many runs ended in each `Status`."""
    return jnp.stack([(statuses == kind).sum() for kind in Status])
