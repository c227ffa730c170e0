"""How a fit ended."""

import enum


class Status(enum.IntEnum):
    """How a fit ended. Compare a result's `status` with these."""

    CONVERGED = 0
    MAX_STEPS = 1
    """The optimiser ran out of steps."""
    IMPRECISE = 2
    """Rounding error is too large: in float64, or under a transformation in the ensemble's type."""
    INFEASIBLE = 3
    """No density meets the exact target or the constraint."""
    INCONSISTENT = 4
    """No density fits within the error bars."""
    COLLAPSED = 5
    """The λ chosen leaves the weight on a handful of nodes."""
    INVALID = 6
    """Under a transformation, an argument was not finite or λ was negative."""

    def __str__(self) -> str:
        return self.name
