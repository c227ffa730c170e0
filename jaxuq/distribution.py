"""What every result can do: it is a prior, reweighted at an ensemble's nodes."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxuq import _weighted
from jaxuq._checks import as_count, as_floats, as_key, as_vector, require, require_fits
from jaxuq._jax import divide
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.priors.base import Prior, Rows
from jaxuq.priors.proposal import Proposal, rejection_sample


class Marginal(NamedTuple):
    """A histogram of one input: the bins' `edges`, and the Lebesgue `density` in each bin."""

    edges: Float[Array, " bins+1"]
    density: Float[Array, " bins"]


class Distribution(Prior):
    """A distribution of the inputs, held as `weights` on the nodes of an `ensemble`.

    The statistics use the nodes alone. `pdf` and `sample` reach new points. A result is itself a
    prior, so `push_forward` accepts it.
    """

    ensemble: eqx.AbstractVar[Ensemble]
    weights: eqx.AbstractVar[Float[Array, " n"]]

    @abc.abstractmethod
    def ratio(self, x: Rows) -> Float[Array, " n"]:
        """The density relative to `prior`, at rows of inputs in its support."""

    @property
    def prior(self) -> Prior:
        """The measure that was reweighted."""
        if self.ensemble.prior is None:
            raise ValueError(
                "Densities and fresh draws need the ensemble's prior. Pass `prior=` to `Ensemble`, "
                "or use `resample` to draw from the nodes."
            )
        return self.ensemble.prior

    @property
    def names(self) -> tuple[str, ...]:
        return self.ensemble.names

    @property
    def uniform_on_cube(self) -> bool:
        return False

    @property
    def log_scaled(self) -> tuple[bool, ...]:
        return super().log_scaled if self.ensemble.prior is None else self.prior.log_scaled

    @property
    def bounds(self) -> tuple[Float[Array, " d"], Float[Array, " d"]]:
        return super().bounds if self.ensemble.prior is None else self.prior.bounds

    @property
    def dropped_mass(self) -> Float[Array, ""]:
        """The share of the prior on which the model failed."""
        return self.ensemble.dropped_mass

    @property
    def ess(self) -> Float[Array, ""]:
        """The effective sample size, 1 / Σ weights²."""
        return _weighted.ess(self.weights)

    def mean(self) -> Float[Array, " d"]:
        """The mean of each input."""
        return _weighted.mean(self.weights, self.ensemble.x)

    def cov(self) -> Float[Array, "d d"]:
        """The covariance matrix of the inputs."""
        return _weighted.cov(self.weights, self.ensemble.x)

    def std(self) -> Float[Array, " d"]:
        """The standard deviation of each input."""
        return _weighted.std(self.weights, self.ensemble.x)

    def quantile(self, q: Any) -> Float[Array, "*q d"]:
        """Each input's quantiles at the probabilities `q`."""
        q = as_floats(q, "q")
        q = require((q >= 0) & (q <= 1), "`q` must lie between 0 and 1.", q)
        return _weighted.quantile(self.weights, self.ensemble.x, q)

    def expect(self, f: Callable[[Float[Array, " d"]], Any]) -> Any:
        """The mean of `f(x)`, for a JAX function of one input that returns arrays."""
        if not callable(f):
            raise TypeError(f"`f` must be a function of x, but is {f!r}.")
        # A failed node may be NaN, which would reach the gradients even with weight zero.
        x, ok = self.ensemble.x, self.ensemble.ok
        values = jax.vmap(f)(jnp.where(ok[:, None], x, x[jnp.argmax(self.weights)]))
        return jax.tree.map(lambda leaf: _weighted.mean(self.weights, leaf), values)

    def mode(self) -> Float[Array, " d"]:
        """The node of highest Lebesgue density. With no prior, the most upweighted node."""
        return self.ensemble.x[jnp.argmax(self._log_prob_at_nodes())]

    def marginal(self, which: int | str, bins: int | Sequence[float] | Array = 30) -> Marginal:
        """The histogram of one input, chosen by name or position.

        `bins` is the edges, or a number of bins across the prior's range, which are even in the
        logarithm for a log-scaled input.
        """
        index = self._index_of(which)
        values = self.ensemble.x[:, index]
        if isinstance(bins, Sequence) or jnp.ndim(bins):
            edges = as_vector(bins, "bins")
            increasing = jnp.all(jnp.diff(edges) > 0) & (edges.size > 1)
            edges = require(increasing, "`bins` must be two or more increasing edges.", edges)
        else:
            edges = self._even_edges(index, as_count(bins, "bins"))
        mass, _ = jnp.histogram(values, edges, weights=self.weights)
        return Marginal(edges, divide(mass, jnp.diff(edges)))

    def resample(self, key: PRNGKeyArray, n: int) -> Rows:
        """`n` of the nodes, drawn independently by weight. They repeat; `sample`'s do not."""
        n = as_count(n, "n")
        require_fits((n, self.dim), "n")
        return jax.random.choice(as_key(key), self.ensemble.x, (n,), p=self.weights)

    def to_unit(self, x: Rows) -> Rows:
        return self.prior.to_unit(x)

    def from_unit(self, unit: Rows) -> Rows:
        return self.prior.from_unit(unit)

    def unit_log_prob(self, unit: Rows) -> Float[Array, " n"]:
        return self._reweight(self.prior.unit_log_prob(unit), self.from_unit(unit))

    def _log_prob(self, x: Rows) -> Float[Array, " n"]:
        return self._reweight(self.prior._log_prob(x), x)

    def _reweight(self, log_prior: Float[Array, " n"], x: Rows) -> Float[Array, " n"]:
        ratio = self._ratio_on_support(x, jnp.isfinite(log_prior))
        return jnp.where(ratio > 0, log_prior + jnp.log(jnp.where(ratio > 0, ratio, 1)), -jnp.inf)

    def _ratio_on_support(self, x: Rows, inside: Array) -> Float[Array, " n"]:
        # The model may be slow or undefined outside the prior, so it is not asked there.
        stand_in = self.ensemble.x[jnp.argmax(self.weights)]
        return jnp.where(inside, self.ratio(jnp.where(inside[:, None], x, stand_in)), 0)

    def _sample(self, key: PRNGKeyArray, n: int) -> Rows:
        proposal, bound = Proposal.fit(self.prior, self.ensemble.x, self.weights, self._node_ratios)
        return rejection_sample(key, n, proposal, bound, self._ratio_on_support)

    @property
    def _node_ratios(self) -> Float[Array, " n"]:
        return divide(self.weights, self.ensemble.weights)

    def _log_prob_at_nodes(self) -> Float[Array, " n"]:
        prior = self.ensemble.prior
        log_prior = 0 if prior is None else prior._log_prob(self.ensemble.x)
        return jnp.where(self.weights > 0, jnp.log(self._node_ratios) + log_prior, -jnp.inf)

    def _index_of(self, which: int | str) -> int:
        if isinstance(which, str) and which in self.names:
            return self.names.index(which)
        if not isinstance(which, str) and jnp.ndim(which) == 0 and which in range(self.dim):
            return int(which)
        raise ValueError(
            f"`which` must be one of {self.names} or a position below {self.dim}, but is {which!r}."
        )

    def _even_edges(self, index: int, bins: int) -> Float[Array, " bins+1"]:
        require_fits((bins,), "bins")
        values, logarithmic = self.ensemble.x[:, index], self.log_scaled[index]
        lower, upper = (bound[index] for bound in self.bounds)
        usable = jnp.isfinite(jnp.log(lower) if logarithmic else lower)
        lower = jnp.where(usable, lower, values.min(where=self.ensemble.ok, initial=jnp.inf))
        highest = values.max(where=self.ensemble.ok, initial=-jnp.inf)
        upper = jnp.where(jnp.isfinite(upper), upper, highest)
        edges = (jnp.geomspace if logarithmic else jnp.linspace)(lower, upper, bins + 1)
        return edges.at[0].set(lower).at[-1].set(upper)
