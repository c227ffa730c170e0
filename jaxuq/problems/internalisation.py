"""Real data: the internalisation of antibodies by single cells, measured by flow cytometry.

The model and the data are from Browning et al. (2021), doi:10.1101/2021.11.24.469957, and their
repository ap-browning/internalisation (MIT licence, © 2021 Alexander Browning).
`internalisation.csv` holds the mean and SD of the Cy5 signal in 31 of their samples at 37 °C.

Receptors inside a cell (T) come to its surface at rate β, where they bind a labelled antibody (S),
and are taken in at rate λ (E). A share p of those recycle, leaving their antibody inside (F). A
quencher darkens the antibody on the surface. The unknowns α (a cell's brightness), λ and β vary
between cells, and each cell is measured once. Times are in minutes.
"""

from importlib.resources import as_file, files
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxuq._checks import as_scalar, require
from jaxuq.data.read import read_measurements
from jaxuq.data.summary import Summary
from jaxuq.models.ode import ODEModel
from jaxuq.priors import Box, LogBox, Prior, Product

TIMES = np.array([5.0, 10.0, 20.0, 30.0, 60.0, 120.0, 180.0])
SIGNALS = ("unquenched", "quenched")
RECYCLED = 0.048
_BACKGROUND = 7.5
_LEFT_BY_QUENCHER = 0.045


class _Field(eqx.Module):
    p: Float[Array, ""] | None

    def __call__(self, t: Any, y: Float[Array, " 4"], x: Float[Array, " d"]) -> Float[Array, " 4"]:
        _, lam, beta, p = x if self.p is None else (*x, self.p)
        surfacing, uptake, recycling = beta * y[0], lam * y[1], p * beta * y[2]
        return jnp.stack(
            [-surfacing, surfacing - uptake + recycling, uptake - recycling, recycling]
        )


def _initial(x: Float[Array, " d"]) -> Float[Array, " 4"]:
    lam, beta = x[1:3]
    return jnp.array([lam, beta, 0, 0]) / (lam + beta)


def _signals(ys: Float[Array, "times 4"], x: Float[Array, " d"]) -> Float[Array, "times 2"]:
    surface, inside = ys[:, 1], ys[:, 2] + ys[:, 3]
    lit = jnp.stack([inside + surface, inside + _LEFT_BY_QUENCHER * surface], 1)
    return x[0] * lit + _BACKGROUND


def model(ts: Any = TIMES, *, p: Any = RECYCLED, **options: Any) -> ODEModel:
    """The map from (α, λ, β) to both `SIGNALS` at each time.

    The default `p` is the authors' estimate. With None, p is a fourth input.
    """
    if p is not None:
        p = as_scalar(p, "p")
        p = require((p >= 0) & (p <= 1), "`p` must lie between 0 and 1.", p)
    return ODEModel(_Field(p), _initial, ts, observe=_signals, observables=SIGNALS, **options)


def prior(*, with_p: bool = False) -> Prior:
    """About two decades around the authors' estimates of each unknown, and 0 to 0.3 for p."""
    rates = Product(alpha=LogBox(500.0, 50_000.0), lam=LogBox(0.01, 1.0), beta=LogBox(0.005, 0.5))
    return Product(rates, p=Box(0.0, 0.3)) if with_p else rates


def measurements(**options: Any) -> Summary:
    """The mean and SD of both signals at seven times, each pooled over one to three repeats.

    Repeats differ by far more than their cell counts would allow, so their scatter sets the error
    bars. `options`, such as `variances=False`, go to `read_measurements`.
    """
    with as_file(files("jaxuq.problems").joinpath("internalisation.csv")) as path:
        return read_measurements(
            path, time="time_min", observable="signal", replicate="repeat", n="n_cells", **options
        )
