"""A weighted mixture of priors."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxuq._checks import as_vector, require
from jaxuq._compiled import filter_jit
from jaxuq.priors.base import Method, Prior, Rows, as_names, as_prior, default_names
from jaxuq.priors.chart import Chart, ChartedPrior
from jaxuq.priors.rejection import unit_block


class Mixture(ChartedPrior):
    """One of `parts`, chosen with chances in proportion to `weights`, which default to equal."""

    parts: tuple[Prior, ...]
    weights: Float[Array, " parts"]
    chart: Chart
    names: tuple[str, ...] = eqx.field(static=True)

    def __init__(
        self, parts: Sequence[Prior], weights: Any = None, *, names: Sequence[str] | None = None
    ) -> None:
        if not isinstance(parts, Sequence) or not parts:
            raise TypeError(f"`parts` must be a list of one or more priors, but is {parts!r}.")
        self.parts = tuple(as_prior(part, f"parts[{i}]") for i, part in enumerate(parts))
        dims = [part.dim for part in parts]
        if len(set(dims)) > 1:
            raise ValueError(f"`parts` must have equally many inputs, but have {dims}.")
        named = {part.names for part in parts} - {default_names(dims[0])}
        if len(named) > 1:
            raise ValueError(f"`parts` name their inputs differently: {sorted(named)}.")
        self.names = as_names(next(iter(named), None) if names is None else names, dims[0])
        weights = as_vector([1] * len(parts) if weights is None else weights, "weights")
        if weights.size != len(parts):
            raise ValueError(f"`weights` has {weights.size} values, but `parts` has {len(parts)}.")
        valid = (weights >= 0) & (weights.sum() > 0)
        weights = require(valid, "`weights` must not be negative, nor all zero.", weights)
        self.weights = weights / weights.sum()
        lower, upper = map(jnp.stack, zip(*(part.bounds for part in parts), strict=True))
        message = "`parts` must fix the same inputs at the same values, or they have no density."
        if len({part.fixed for part in parts}) > 1:
            raise ValueError(message)
        lower = require((lower == lower[0]) | ~np.array(self.fixed), message, lower)
        log = tuple(map(all, zip(*(part.log_scaled for part in parts), strict=True)))
        # Equal shares let the chart reach a part that is rare.
        x = _draw(self.parts, jnp.full(len(parts), 1 / len(parts)), jax.random.key(0), 256, "sobol")
        self.chart = Chart(x, lower.min(0), upper.max(0), log)

    @property
    def fixed(self) -> tuple[bool, ...]:
        return self.parts[0].fixed

    def _log_prob(self, x: Rows) -> Float[Array, " n"]:
        log_probs = jnp.stack([part._log_prob(x) for part in self.parts], 1)
        anywhere = jnp.any((log_probs > -jnp.inf) & (self.weights > 0), 1)
        total = jax.nn.logsumexp(jnp.where(anywhere[:, None], log_probs, 0), 1, self.weights)
        return jnp.where(anywhere, total, -jnp.inf)

    def _sample(self, key: PRNGKeyArray, n: int) -> Rows:
        return _draw(self.parts, self.weights, key, n, "monte_carlo")

    def _sobol_nodes(self, key: PRNGKeyArray, n: int) -> Rows:
        return _draw(self.parts, self.weights, key, n, "sobol")


@filter_jit
def _draw(
    parts: tuple[Prior, ...], weights: Array, key: PRNGKeyArray, n: int, method: Method
) -> Rows:
    """One coordinate chooses the part, and the others serve each part that is uniform on a cube."""
    unit = unit_block(key, n, 1 + parts[0].dim, 0, method)
    x = unit[:, 1:]
    for index, (part, start) in enumerate(zip(parts, jnp.cumsum(weights) - weights, strict=True)):
        if part.uniform_on_cube:
            drawn = part.from_unit(unit[:, 1:])
        else:
            drawn = part._sample(jax.random.fold_in(key, index + 1), n)
        x = jnp.where((unit[:, :1] >= start) & (weights[index] > 0), drawn, x)
    return x
