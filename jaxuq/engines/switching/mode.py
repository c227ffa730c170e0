"""The discrete part of a solution, and the field while it slides along thresholds.

If the field on both sides of a threshold points at it, the solution slides along it (Filippov,
Differential Equations with Discontinuous Righthand Sides, 1988). With f the slope under the held
outcomes, and fₖ that on the other side of threshold k, the slope is then

    f + Σ αₖ (fₖ − f),

with the weights α that keep those margins still. It leaves threshold k when αₖ leaves [0, 1].
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Float

from jaxuq.engines.switching.survey import Switches

# How many thresholds a solution may slide along at once.
MOST_SLIDES = 4


class Slides(NamedTuple):
    """Row k of `flips` is the change of outcomes across threshold k, or zero if there is none.

    Row k of `leads` is 1 at the switch whose margin stays still. A solution drifts a little as it
    slides, so a switch that it has just left may be wrong by its `leeway` before it counts as
    stale.
    """

    flips: Float[Array, "slides switches"]
    leads: Float[Array, "slides switches"]
    leeway: Switches

    @property
    def active(self) -> Array:
        return (self.leads > 0).any(1)

    def pick(self, values: Switches) -> Float[Array, " slides"]:
        return jnp.where(self.leads > 0, values, 0).sum(1)


class Mode(NamedTuple):
    """What changes only at a transition. Every entry is a float.

    `signals` are the counts of doses and the triggers, as they last were, and `fired` the time at
    which each last rose. `burst` counts the transitions at about the time `since`. While `pending`
    is 1, another transition is due before the next step.
    """

    held: Switches
    pending: Array
    since: Array
    burst: Array
    signals: Array | None
    fired: Array | None
    slides: Slides | None


def slide(
    evaluate: Callable[[Array, Array, Switches], tuple[Array, Switches]],
    held: Switches,
    slides: Slides,
    t: Array,
    y: Array,
) -> tuple[Array, Float[Array, " slides"]]:
    """The slope and the weights α, from `evaluate(t, y, held)`, which gives a slope and margins."""
    slope, active = evaluate(t, y, held)[0], slides.active
    others = jax.vmap(lambda flip: evaluate(t, y, held + flip)[0])(slides.flips)
    pushes = jnp.where(active[:, None], others - slope, 0)

    def rates(dt: Array, dy: Array) -> Array:
        return slides.pick(jax.jvp(lambda t, y: evaluate(t, y, held)[1], (t, y), (dt, dy))[1])

    effects = jax.vmap(rates, (None, 0), 1)(jnp.zeros_like(t), pushes)
    weights, solvable = _solve(effects + jnp.diag(~active), -rates(jnp.ones_like(t), slope))
    blend = (weights[:, None] * pushes).sum(0)
    # A state that is held at zero would otherwise be rounding noise, which no step can follow.
    total = slope + blend
    is_noise = jnp.abs(total) <= 8 * jnp.finfo(y.dtype).eps * jnp.abs(blend)
    total -= stop_gradient(jnp.where(is_noise, total, 0))
    return total, jnp.where(solvable, weights, -1)


def _solve(matrix: Array, right: Array) -> tuple[Array, Any]:
    """Gauss–Jordan elimination, and which pivots were not zero. The others' unknowns are zero."""
    rows, solvable = list(jnp.column_stack([matrix, right])), []
    for k in range(len(rows)):
        solvable.append(usable := rows[k][k] != 0)
        pivot_row = jnp.where(usable, rows[k] / jnp.where(usable, rows[k][k], 1), 0)
        rows = [pivot_row if i == k else row - row[k] * pivot_row for i, row in enumerate(rows)]
    return jnp.stack([row[-1] for row in rows]), jnp.stack(solvable)
