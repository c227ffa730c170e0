"""Count an emulator's error in a fit, and refuse one that is too poor for the data.

The error is smooth, so it does not average out over a population as noise does. It is counted as a
systematic error of each readout, with the size that cross-validation found near the data.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxuq._checks import is_traced, require
from jaxuq._compiled import jit
from jaxuq._jax import divide, matmul
from jaxuq.data.summary import Summary
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.models.base import as_model

T = TypeVar("T")

# An error of this many SDs widens a spread by 3%.
MOST_OF_SPREAD = 0.25
ADVICE = "Make more runs, or make them over a narrower prior that still holds the population."


def is_emulated(ensemble: Ensemble) -> bool:
    return ensemble.model is not None and as_model(ensemble.model).approximate


def error_near(ensemble: Ensemble, u: Any) -> Float[Array, " q"]:
    """The error of an emulated ensemble's outputs where they are near `u`. NaN is any value."""
    x = jax.ShapeDtypeStruct(ensemble.x.shape[1:], ensemble.x.dtype)
    u = jnp.broadcast_to(jnp.asarray(u, ensemble.u.dtype), ensemble.u.shape[1:])
    return as_model(ensemble.model).error_near(x, u)


def errors_of_means(ensemble: Ensemble, means: Any, A: Any, position: Any = None) -> Array:
    """For measured `means` of the outputs at `position`, or of the rows of `A` times them."""
    if A is not None:
        return matmul(abs(A), error_near(ensemble, np.nan))
    if position is None:
        return error_near(ensemble, means)
    near = jnp.full(ensemble.u.shape[1], jnp.nan).at[position].set(means)
    return error_near(ensemble, near)[position]


def counted(data: Summary, ensemble: Ensemble, A: Any = None) -> Summary:
    """An aligned summary, with the error of the ensemble's emulator if it has one."""
    if not is_emulated(ensemble):
        return data if data.model_error is None else data.with_model_error(None)
    # Where the data are averages of logarithms, so must the error be.
    level = data.assay.if_log(jnp.exp(data.assay.if_log(data.mean, 0)), data.mean)
    errors = errors_of_means(ensemble, level, A, data.position) / data.assay.if_log(level, 1)
    own = data.of_means(data.sigma, data.sd / jnp.sqrt(data.n))
    return data.with_model_error(within_error_bars(errors.astype(data.mean.dtype), own))


def within_error_bars(errors: Array, standard_errors: Array) -> Array:
    """Return `errors`, or raise if on the whole they exceed the data's own."""
    ratio = jnp.sqrt(jnp.mean(divide(errors, standard_errors) ** 2))
    size = "over" if is_traced(ratio) else f"{float(ratio):.2g} times"
    return require(
        ratio <= 1,
        f"The emulator is too poor for these data: its cross-validated error near them is {size} "
        f"their standard error, in root mean square over the readouts. {ADVICE} If the data are "
        "less exact than their error bars say, widen those, as `error_floor` does.",
        errors,
    )


def within_spread(ensemble: Ensemble, observed: Float[Array, "m q"], value: T) -> T:
    """Return `value`, or raise if the emulator's error would blur these draws of the outputs."""
    errors = error_near(ensemble, observed.mean(0))
    ratio = _in_spreads(errors, observed, min(ensemble.x.shape[1], observed.shape[1]))
    size = "too much" if is_traced(ratio) else f"{float(ratio):.0%}"
    return require(
        ratio <= MOST_OF_SPREAD,
        f"The emulator is too poor for these data: its cross-validated error near them is {size} "
        f"of their spread, and the limit is {MOST_OF_SPREAD:.0%}. {ADVICE}",
        value,
    )


@jit
def _in_spreads(errors: Array, observed: Array, rank: Any) -> Float[Array, ""]:
    """Along the observations' leading `rank` principal axes, in root mean square."""
    errors, observed = jax.lax.stop_gradient((errors, observed))
    scale = observed.std(0)
    scores = divide(observed - observed.mean(0), scale)
    variances, axes = jnp.linalg.eigh(matmul(scores.T, scores) / len(scores))
    squares = matmul(divide(errors, scale) ** 2, axes**2) / jnp.maximum(variances, 1e-4)
    return jnp.sqrt(jnp.mean(squares, where=jnp.arange(len(scale)) >= len(scale) - rank))
