"""A dosing model whose times depend on x.

Four daily doses are each absorbed at a constant rate, after a lag and over a duration that are
among the inputs, into a model of two compartments with 8 readings. Diffrax is given the same jumps,
as `jump_ts`, and the tolerance at which it errs by one to three times as much as jaxuq. The error
is against the matrix exponential, on the first 64 nodes.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import expm

import jaxuq as uq
from benchmarks.harness import Row, measure
from benchmarks.ode_peers import Reference, at_equal_error

DOSES, TIMES, N = 24.0 * np.arange(4), np.array([2.0, 6, 12, 24, 48, 76, 84, 96]), 10_000
# Elimination, exchange in each direction, the lag and the duration.
PRIOR = uq.LogBox([0.03, 0.1, 0.05, 0.1, 0.5], [0.3, 1.0, 0.5, 1.5, 4.0])


def body(t: Any, y: Any, x: Any) -> Any:
    exchange = x[1] * y[0] - x[2] * y[1]
    return jnp.array([-x[0] * y[0] - exchange, exchange])


def dosed(t: Any, y: Any, x: Any) -> Any:
    running = (t > DOSES + x[3]) & (t < DOSES + x[3] + x[4])
    return body(t, y, x).at[0].add(running.sum() / x[4])


class Exact(Reference):
    def __init__(self, x: Any) -> None:
        self.x = x[:64]
        self.u = np.array([[self._at(t, row) for t in TIMES] for row in np.asarray(self.x, float)])

    @staticmethod
    def _at(t: float, x: np.ndarray) -> float:
        rates = np.array([[-x[0] - x[1], x[2]], [x[1], -x[2]]])
        first, last = (np.maximum(t - DOSES - x[3] - end, 0)[:, None, None] for end in (0, x[4]))
        return (
            np.linalg.solve(rates, (expm(rates * first) - expm(rates * last)).sum(0))[0, 0] / x[4]
        )


@jax.jit
@partial(jax.vmap, in_axes=(0, None))
def by_diffrax(x: Any, rtol: Any) -> Any:
    jumps = jnp.sort(jnp.append(DOSES + x[3], DOSES + x[3] + x[4]))
    controller = diffrax.PIDController(rtol, 1e-2 * rtol)
    return diffrax.diffeqsolve(
        diffrax.ODETerm(dosed),
        diffrax.Tsit5(),
        *(0.0, TIMES[-1], None, jnp.zeros(2), x),
        saveat=diffrax.SaveAt(ts=TIMES),
        stepsize_controller=diffrax.ClipStepSizeController(controller, jump_ts=jumps),
    ).ys[:, 0]


def run() -> Iterator[Row]:
    x, title = PRIOR.nodes(jax.random.key(0), N), f"Lagged doses, N = {N:,}"
    exact, model = Exact(x), partial(uq.ODEModel, ts=TIMES, observe=lambda ys, x: ys[:, 0])
    doses = uq.Infusion(
        lambda x: x[3], lambda x: x[3] + x[4], lambda x: 1 / x[4], every=24, count=4
    )
    with_events = model(body, [0.0, 0.0], events=doses)

    def timed(case: str, who: str, model: Any, **options: Any) -> Row:
        return measure(case, who, lambda: uq.push_forward(model, x, **options).u, error=exact.error)

    yield (ours := timed(title, "jaxuq, as events", with_events))
    yield timed(title, "jaxuq, as comparisons in the field", model(dosed, [0.0, 0.0]))
    jitted = jax.jit(lambda x: uq.push_forward(with_events, x).u)
    yield measure(title, "jaxuq under `jit`", lambda: jitted(x), error=exact.error)
    yield timed(title, 'jaxuq, `backend="diffrax"`', with_events, backend="diffrax")
    yield at_equal_error(title, "vmapped Diffrax", by_diffrax, x, exact, ours.error or 0, rows=N)
    periodic = model(body, uq.SteadyState([0.0, 0.0], period=24), events=doses)
    yield measure(
        "The same from its periodic state", "jaxuq", lambda: uq.push_forward(periodic, x).u
    )
