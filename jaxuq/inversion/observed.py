"""The observed measure on the outputs, given as a prior or as samples."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxuq._checks import as_rows, require
from jaxuq._compiled import jit
from jaxuq.emulator.accuracy import is_emulated, within_spread
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.priors.base import Prior, Rows
from jaxuq.priors.box import Box, LogBox
from jaxuq.priors.product import Product


def as_observed(ensemble: Any, observed: Any, gaps: bool = False) -> Prior | Rows:
    """Check that `observed` describes the outputs of `ensemble`. With `gaps`, NaN is allowed."""
    if not isinstance(ensemble, Ensemble):
        raise TypeError(f"`ensemble` must be an Ensemble, but is a {type(ensemble).__name__}.")
    outputs = ensemble.u.shape[1]
    if isinstance(observed, Prior):
        if observed.dim != outputs:
            raise ValueError(
                f"`observed` has {observed.dim} dimensions, but the model has {outputs} outputs."
            )
        if is_emulated(ensemble) and observed.drawable:
            return within_spread(ensemble, observed.nodes(jax.random.key(0), 256), observed)
        return observed
    samples = as_rows(observed, "observed", finite=not gaps)
    if samples.shape[1] != outputs:
        raise ValueError(
            f"`observed` must have one row for each sample and {outputs} columns, one for each "
            f"output, but has shape {np.shape(observed)}."
        )
    samples = require(
        _varies(samples),
        "`observed` needs at least two different samples. Describe one measurement by a Box or a "
        "Normal around it.",
        samples.astype(ensemble.u.dtype),
    )
    checks = is_emulated(ensemble) and not gaps
    return within_spread(ensemble, samples, samples) if checks else samples


@jit
def _varies(samples: Rows) -> Bool[Array, ""]:
    return jnp.any(samples != samples[0])


def is_box(observed: Any) -> bool:
    """Whether it is uniform on a box, once log-scaled axes are replaced by their logarithms."""
    if isinstance(observed, Product):
        return all(map(is_box, observed.parts))
    return isinstance(observed, Box | LogBox)


class Observed(eqx.Module):
    """The `measure`, if there is one, and equally likely `samples`, if they are needed."""

    measure: Prior | None
    samples: Rows | None

    @staticmethod
    def of(observed: Prior | Rows, key: PRNGKeyArray, draws: int) -> "Observed":
        if not isinstance(observed, Prior):
            return Observed(None, observed)
        return Observed(observed, observed.nodes(key, draws))

    def _straighten(self, u: Rows) -> Rows:
        """Take logarithms of the measure's log-scaled axes."""
        if self.measure is None or not any(self.measure.log_scaled):
            return u
        logarithms = jnp.log(jnp.maximum(u, jnp.finfo(u.dtype).tiny))
        return jnp.where(jnp.array(self.measure.log_scaled), logarithms, u)

    def in_box(self, u: Rows) -> tuple[Rows, Bool[Array, " n"]]:
        """Coordinates in which the observed box is the unit cube, and which rows it supports.

        The box of anything but a box is the range of its samples.
        """
        supported = jnp.ones(len(u), bool)
        if self.measure is not None:
            supported = jnp.isfinite(self.measure.log_prob_of_rows(u))
        if self.measure is not None and is_box(self.measure):
            return jax.lax.stop_gradient(self.measure.to_unit(u)), supported
        assert self.samples is not None
        u, samples = jax.lax.stop_gradient((self._straighten(u), self._straighten(self.samples)))
        lower, upper = samples.min(0), samples.max(0)
        unit: Float[Array, "n q"] = (u - lower) / jnp.where(lower < upper, upper - lower, 1)
        return unit, supported & jnp.all((u >= lower) & (u <= upper), 1)
