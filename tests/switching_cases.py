"""Generated models with jumps, saturation and pulses, each with an independent solution."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import special
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from scipy.optimize import brentq

import jaxuq as uq

END = 24.0


class Case(NamedTuple):
    """`exact` takes one input. `low` and `high` bound inputs that are spread evenly in log x."""

    model: Any
    exact: Any
    low: list
    high: list

    def inputs(self, rng, n):
        x = np.exp(rng.uniform(np.log(self.low), np.log(self.high), (n, len(self.low))))
        return x.astype(np.float32).astype(float)


def times(rng):
    return np.append(np.sort(rng.uniform(1, END, 3)), END)


def infused(ts, rate, starts, stops):
    """The level of y′ = u − rate · y, where u is 1 from each start to its stop."""
    since = [np.maximum(ts[:, None] - np.atleast_1d(edge), 0) for edge in (stops, starts)]
    return (-np.exp(-rate * since[0]) * np.expm1(-rate * (since[1] - since[0]))).sum(1) / rate


def window(rng):
    spelling = [
        lambda t, a, w: (t > a) & (t < a + w),
        lambda t, a, w: jnp.abs(t - a - w / 2) <= w / 2,
        lambda t, a, w: (t - a) * (t - a - w) < 0,
        lambda t, a, w: jnp.heaviside(t - a, 0.5) - (1 + jnp.sign(t - a - w)) / 2,
    ][rng.integers(4)]
    return lambda t, x: spelling(t, x[1], x[2]), lambda ts, x: infused(ts, x[0], x[1], x[1] + x[2])


def repeated(rng):
    period = rng.uniform(3, 8)
    spelling = [
        lambda t, w: t % period < w,
        lambda t, w: t - period * jnp.floor(t / period) < w,
        lambda t, w: jnp.fmod(t, period) < w,
        lambda t, w: jnp.cos(2 * np.pi * (t - w / 2) / period) > jnp.cos(np.pi * w / period),
    ][rng.integers(4)]
    starts = period * np.arange(9)
    return lambda t, x: spelling(t, 0.3 + x[2]), lambda ts, x: infused(
        ts, x[0], starts, starts + 0.3 + x[2]
    )


def gaussian(rng):
    def exact(ts, x):
        rate, centre, width = x
        edges = [special.erfc((centre - t) / width + rate * width / 2) for t in (ts, 0)]
        scale = width * np.sqrt(np.pi) / 2 * np.exp(rate * (centre - ts) + (rate * width) ** 2 / 4)
        return scale * (edges[0] - edges[1])

    return lambda t, x: jnp.exp(-(((t - x[1]) / x[2]) ** 2)), exact


def table(rng):
    knots = np.array([0, 0.5, 1, 3, 4]) + np.append(0, rng.uniform(0, 0.4, 4))
    heights = np.array([0, *rng.uniform(0, 2, 3), 0])
    bends = np.diff(np.diff(heights) / np.diff(knots), prepend=0, append=0)

    def exact(ts, x):
        since = np.maximum(ts[:, None] - x[1] - x[2] * knots, 0)
        return (since + np.expm1(-x[0] * since) / x[0]) @ bends / (x[0] * x[2])

    return lambda t, x: jnp.interp((t - x[1]) / x[2], knots, heights), exact


def forced(rng, forcing):
    """One compartment that holds a little. x is its rate, and the input's time and width."""
    ts, (term, exact) = times(rng), forcing(rng)
    model = uq.ODEModel(lambda t, y, x: term(t, x) - x[0] * y, [0.05], ts)
    return Case(
        model, lambda x: 0.05 * np.exp(-x[0] * ts) + exact(ts, x), [0.02, 1, 0.03], [0.3, 20, 2]
    )


def saturating(rng):
    """Michaelis–Menten elimination, with a second dose after a lag."""
    ts = times(rng)

    def after(t, y, x):
        with np.errstate(divide="ignore"):
            return x[1] * special.wrightomega(np.log(y / x[1]) + (y - x[0] * t) / x[1]).real

    def exact(x):
        second = after(np.maximum(ts - x[2], 0), after(x[2], 10, x) + 5, x)
        return np.append(10, np.where(ts < x[2], after(ts, 10, x), second))

    dose = uq.Bolus(lambda x: x[2], 5.0)
    model = uq.ODEModel(lambda t, y, x: -x[0] * y / (x[1] + y), [10.0], [0, *ts], events=dose)
    return Case(model, exact, [0.3, 1e-7, 1], [5, 1, 23])


def regrowth(rng):
    """Cells under a drug that wears off, read as counts or as their logarithm."""
    ts, is_log = 3 * times(rng), rng.integers(2)

    def exact(x):
        logs = np.log(1e6) + x[1] * ts + x[0] * np.expm1(-0.2 * ts) / 0.2
        return logs if is_log else np.exp(logs[-1:])

    def field(t, y, x):
        return jnp.array([-0.2 * y[0], (x[1] - x[0] * y[0]) * y[1]])

    def observe(ys, x):
        return jnp.log(ys[:, 1]) if is_log else ys[-1, 1]

    return Case(uq.ODEModel(field, [1, 1e6], ts, observe=observe), exact, [1, 0.8], [14, 1])


def rebound(rng):
    """Infected cells and the virus that they shed, which may be cleared a thousand times faster."""
    stop = rng.uniform(10, 20)

    def rates(infecting, x):
        return [[-x[0], infecting * x[1]], [1.0, -x[1]]]

    def exact(x):
        treated, free = (np.array(rates(share * x[2] * x[0], x)) for share in (0.01, 1))
        return expm(free * (40 - stop)) @ expm(treated * stop) @ [1, 1 / x[1]]

    def field(t, y, x):
        return jnp.array(rates(jnp.where(t < stop, 0.01, 1) * x[2] * x[0], x)) @ y

    model = uq.ODEModel(field, lambda x: jnp.array([1, 1 / x[1]]), [40.0])
    return Case(model, exact, [1, 3, 1.8], [2, 3000, 2.3])


def time_above(rng):
    """How long an oral dose stays above a level, which may be just under its peak."""

    def level(t, x):
        return x[0] / (x[0] - x[1]) * (np.exp(-x[1] * t) - np.exp(-x[0] * t))

    def exact(x):
        top = np.log(x[0] / x[1]) / (x[0] - x[1])
        if level(top, x) <= x[2]:
            return np.array([1.0])
        rise, fall = (brentq(lambda t: level(t, x) - x[2], top, end, xtol=1e-14) for end in (0, 99))
        return np.array([1 + fall - rise])

    def field(t, y, x):
        return jnp.array([-x[0] * y[0], x[0] * y[0] - x[1] * y[1], y[1] > x[2]])

    model = uq.ODEModel(field, [1, 0, 1], [END], observe=lambda ys, x: ys[:, 2])
    return Case(model, exact, [1, 0.15, 0.3], [5, 0.4, 0.9])


def thermostat(rng):
    """A heater that holds a room at its setting while it can, and the energy that it uses."""
    ts, swing, speed = times(rng), rng.uniform(1, 2), rng.uniform(0.4, 1)

    def slopes(t, y, x, share):
        return [share * x[1] + swing * np.sin(speed * t) - x[2] * y[0], share]

    def holding(t, x):
        return (x[2] * x[0] - swing * np.sin(speed * t)) / x[1]

    def exact(x):
        """SciPy, one piece at a time. The state is "on", "off", or sliding."""
        t, y, share, found = 0.0, [0.0, 1.0], 1, []
        while t < END:
            if share is None:
                ends = [lambda t, y: holding(t, x), lambda t, y: 1 - holding(t, x)]
            else:
                ends = [lambda t, y, share=share: (x[0] - y[0]) * (2 * share - 1) + 1e-13]
            for end in ends:
                end.terminal, end.direction = True, -1

            def field(t, y, share=share):
                return slopes(t, y, x, holding(t, x) if share is None else share)

            options = {"events": ends, "rtol": 1e-11, "atol": 1e-12, "max_step": 0.25}
            piece = solve_ivp(field, (t, END), y, "DOP853", dense_output=True, **options)
            found += [piece.sol(at) for at in ts[(ts > t) & (ts <= piece.t[-1])]]
            t, y, needed = piece.t[-1], [x[0], piece.y[1, -1]], holding(piece.t[-1], x)
            share = None if share is not None and 0 < needed < 1 else int(needed > 0.5)
        return np.ravel(found)

    spelling = [
        lambda y, c: jnp.where(y < c, 1.0, 0.0),
        lambda y, c: jnp.heaviside(c - y, 0.5),
        lambda y, c: (1 - jnp.sign(y / c - 1)) / 2,
    ][rng.integers(3)]

    def field(t, y, x):
        share = spelling(y[0], x[0])
        return jnp.array([share * x[1] + swing * jnp.sin(speed * t) - x[2] * y[0], share])

    return Case(uq.ODEModel(field, [0.0, 1.0], ts), exact, [1, 1, 0.3], [2, 4, 1.5])


def firing(rng):
    """A leaky integrator that is reset at a threshold, and the integral of its level."""
    ts = times(rng)

    def exact(x):
        period = -np.log1p(-x[1] * x[2] / x[0]) / x[1]
        count, since = np.divmod(ts, period)
        return (x[0] * ts - count * x[2] + x[0] / x[1] * np.expm1(-x[1] * since)) / x[1]

    def field(t, y, x):
        return jnp.array([x[0] - x[1] * y[0], y[0]])

    reset = uq.When(lambda t, y, x: y[0] >= x[2], lambda t, y, x: y.at[0].set(0))
    model = uq.ODEModel(field, [0.0, 0.0], ts, events=reset, observe=lambda ys, x: ys[:, 1])
    return Case(model, exact, [1, 0.1, 0.3], [3, 0.6, 1.2])


FAMILIES = {
    **{f.__name__: lambda rng, f=f: forced(rng, f) for f in (window, repeated, gaussian, table)},
    **{f.__name__: f for f in (saturating, regrowth, rebound, time_above, thermostat, firing)},
}
