"""What every result can do: it is a prior, reweighted at an ensemble's nodes."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxuq import _weighted
from jaxuq._checks import (
    as_count,
    as_key,
    as_points,
    as_probabilities,
    as_scalar,
    as_vector,
    is_traced,
    require,
    require_fits,
)
from jaxuq._compiled import filter_jit, in_full_precision, jit, padded_size
from jaxuq._jax import divide
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.models.readouts import Readout
from jaxuq.priors.base import Prior, Rows, by_name
from jaxuq.priors.proposal import Proposal, Ratio, rejection_sample
from jaxuq.results.report import Report, describe_inputs, effective_nodes, few_nodes

_divide = jit(divide)


class Marginal(NamedTuple):
    """A histogram of one input: the bins' `edges`, and the Lebesgue `density` in each bin."""

    edges: Float[Array, " bins+1"]
    density: Float[Array, " bins"]


class Region(eqx.Module):
    """Where a distribution's density is highest.

    `members` marks the nodes inside. It holds `mass` of the distribution and `prior_mass` of the
    prior, and `edge` is the member of least density.
    """

    distribution: "Distribution"
    members: Bool[Array, " n"]
    mass: Float[Array, ""]
    prior_mass: Float[Array, ""]
    edge: Float[Array, " d"]

    def contains(self, x: Any) -> Bool[Array, "*batch"]:
        """Whether one point, or each of a batch, lies in the region."""
        rows, batch = as_points(by_name(x, self.distribution.names), "x", self.distribution.dim)
        log_prob = self.distribution.unnormalised_log_prob(jnp.vstack([self.edge, rows]))
        return _at_least(log_prob[1:], log_prob[0]).reshape(batch)


@jit
def add_log(log_prob: Float[Array, " n"], ratio: Float[Array, " n"]) -> Float[Array, " n"]:
    """`log_prob + log(ratio)`, with finite derivatives where the ratio is zero."""
    return jnp.where(ratio > 0, log_prob + jnp.log(jnp.where(ratio > 0, ratio, 1)), -jnp.inf)


@jit
def _or_heaviest(usable: Array, x: Rows, nodes: Rows, weights: Array) -> Rows:
    return jnp.where(usable[:, None], x, nodes[jnp.argmax(weights)])


@jit
def live_rows(rows: Rows, weights: Float[Array, " n"]) -> Rows:
    """Replace the rows of weight zero, which may be NaN, by the heaviest."""
    return _or_heaviest(weights > 0, rows, rows, weights)


@filter_jit
def draw_rows(key: PRNGKeyArray, rows: Rows, weights: Float[Array, " m"], n: int) -> Rows:
    """`n` rows, drawn independently by weight."""
    if weights.dtype != jnp.float32:
        return jax.random.choice(key, rows, (n,), p=weights)
    # Near 1, float32 cannot resolve one weight among millions. Integers, rounded at random, can.
    rounding_key, key = jax.random.split(key)
    tickets = weights * 2**30 + jax.random.uniform(rounding_key, weights.shape, weights.dtype)
    total = jnp.cumsum(tickets.astype(jnp.int32), dtype=jnp.int32)
    return rows[jnp.searchsorted(total, jax.random.randint(key, (n,), 0, total[-1]), "right")]


def log_prob_at(prior: Prior, x: Rows) -> Float[Array, " n"]:
    """Compiled, unless the prior may be a result, whose model runs best eagerly."""
    return _log_prob(prior, x) if prior.uniform_on_cube else prior.log_prob_of_rows(x)


@filter_jit
def _log_prob(prior: Prior, x: Rows) -> Float[Array, " n"]:
    return prior.log_prob_of_rows(x)


@jit
def _padded(x: Rows, weights: Array) -> tuple[Rows, Array]:
    """Finite nodes and their weights, in one of few sizes: a user's function compiles for each."""
    extra = padded_size(len(x)) - len(x)
    x = _or_heaviest(jnp.isfinite(x).all(1), x, x, weights)
    return jnp.pad(x, ((0, extra), (0, 0)), "edge"), jnp.pad(weights, (0, extra))


def _at_least(log_prob: Array, level: Array) -> Array:
    """Densities that differ by rounding alone count as equal."""
    return log_prob >= level - 32 * jnp.finfo(log_prob.dtype).eps * (1 + jnp.abs(level))


@jit
def _highest(log_prob: Array, weights: Array, mass: Array, volumes: Array, x: Rows) -> tuple:
    """The fields of a `Region`."""
    order = jnp.argsort(-log_prob)
    total = jnp.cumsum(weights[order])
    last = jnp.searchsorted(total, mass * total[-1] * (1 - 8 * jnp.finfo(total.dtype).eps))
    edge = order[jnp.minimum(last, jnp.count_nonzero(weights) - 1)]
    members = _at_least(log_prob, log_prob[edge])
    return members, weights.sum(where=members), volumes.sum(where=members), x[edge]


@jit
def _histogram(x: Rows, index: int, weights: Array, edges: Array) -> Marginal:
    values, count = x[:, index], len(edges) - 1
    bins = jnp.where(values == edges[-1], count, jnp.searchsorted(edges, values, "right")) - 1
    return Marginal(edges, divide(_weighted.binned_sum(weights, bins, count), jnp.diff(edges)))


@jit
def _range(x: Rows, ok: Array) -> tuple[Array, Array]:
    return x.min(0, where=ok[:, None], initial=jnp.inf), x.max(
        0, where=ok[:, None], initial=-jnp.inf
    )


@jit
def _best_row(x: Rows, scores: Array) -> Float[Array, " d"]:
    return x[jnp.argmax(scores)]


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
    def fixed(self) -> tuple[bool, ...]:
        return super().fixed if self.ensemble.prior is None else self.prior.fixed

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

    @property
    def doubts(self) -> tuple[str, ...]:
        """Each reason to distrust this result, as a sentence. Eager only."""
        return tuple(few_nodes(self.ensemble, self.weights))

    @property
    def measured_readouts(self) -> dict[int, Readout]:
        """What the data call the outputs that they measured, by position."""
        return {}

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
        q = as_probabilities(q, "q")
        return _weighted.quantile(self.weights, self.ensemble.x, q)

    def expect(self, f: Callable[[Float[Array, " d"]], Any]) -> Any:
        """The mean of `f(x)`, for a JAX function of one input that returns arrays."""
        if not callable(f):
            raise TypeError(f"`f` must be a function of x, but is {f!r}.")
        x, weights = _padded(self.ensemble.x, self.weights)
        values = in_full_precision(jax.vmap(f))(x)
        return jax.tree.map(lambda leaf: _weighted.mean(weights, leaf), values)

    def probability(self, event: Prior | Callable[[Float[Array, " d"]], Any]) -> Float[Array, ""]:
        """The probability of an event: a prior's support, or where `event(x)` is true."""
        nodes, weights = _padded(self.ensemble.x, self.weights)
        if isinstance(event, Prior):
            if event.dim != self.dim:
                raise ValueError(f"`event` has {event.dim} inputs, but there are {self.dim}.")
            inside = jnp.isfinite(event.log_prob_of_rows(nodes))
        elif callable(event):
            inside = in_full_precision(jax.vmap(lambda x: jnp.asarray(event(x))))(nodes)
        else:
            raise TypeError(f"`event` must be a Box or a function of x, but is {event!r}.")
        if inside.dtype != bool or inside.size != len(inside):
            raise TypeError(
                "`event` must return one true or false value, but returns "
                f"{inside.dtype} of shape {inside.shape[1:]}."
            )
        return jnp.minimum(jnp.sum(weights, where=inside.ravel()), 1)

    def highest_density(self, mass: Any = 0.95) -> Region:
        """The smallest region that holds at least `mass`. Nodes of equal density stay together."""
        mass = as_scalar(mass, "mass")
        mass = require((mass > 0) & (mass <= 1), "`mass` must be above 0 and at most 1.", mass)
        nodes = self.ensemble.weights, self.ensemble.x
        return Region(self, *_highest(self._log_prob_at_nodes(), self.weights, mass, *nodes))

    def mode(self) -> Float[Array, " d"]:
        """The node of highest Lebesgue density. With no prior, the most upweighted node."""
        return _best_row(self.ensemble.x, self._log_prob_at_nodes())

    def marginal(self, which: int | str, bins: int | Sequence[float] | Array = 30) -> Marginal:
        """The histogram of one input, chosen by name or position.

        `bins` is the edges, or a number of bins across the prior's range, which are even in the
        logarithm for a log-scaled input.
        """
        index = self._index_of(which)
        if self.fixed[index]:
            raise ValueError(f"`which` is {self.names[index]!r}, whose one value has no density.")
        if isinstance(bins, Sequence) or jnp.ndim(bins):
            edges = as_vector(bins, "bins")
            increasing = jnp.all(jnp.diff(edges) > 0) & (edges.size > 1)
            edges = require(increasing, "`bins` must be two or more increasing edges.", edges)
        else:
            edges = self._even_edges(index, as_count(bins, "bins"))
        return _histogram(self.ensemble.x, index, self.weights, edges)

    def resample(self, key: PRNGKeyArray, n: int) -> Rows:
        """`n` of the nodes, drawn independently by weight. They repeat; `sample`'s do not."""
        n = as_count(n, "n")
        require_fits((n, self.dim), "n")
        return draw_rows(as_key(key), self.ensemble.x, self.weights, n)

    def __str__(self) -> str:
        return repr(self) if is_traced(self) or self.weights.ndim > 1 else self._report().text()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str | None:
        return None if self.weights.ndim > 1 else self._report().html()

    def _report(self) -> Report:
        table, notes = describe_inputs(self.ensemble, self.weights)
        nodes = f"{effective_nodes(self.weights):,.0f} effective nodes of {len(self.weights):,}"
        headline = f"{self._headline()}: {nodes}"
        return Report(headline, [table], [*self.doubts, *notes])

    def _headline(self) -> str:
        return type(self).__name__

    def to_unit(self, x: Rows) -> Rows:
        return self.prior.to_unit(x)

    def from_unit(self, unit: Rows) -> Rows:
        return self.prior.from_unit(unit)

    def unit_log_prob(self, unit: Rows) -> Float[Array, " n"]:
        return self._reweight(self.prior.unit_log_prob(unit), self.from_unit(unit))

    def _log_prob(self, x: Rows) -> Float[Array, " n"]:
        return self._reweight(self.prior.log_prob_of_rows(x), x)

    def unnormalised_log_prob(self, x: Rows) -> Float[Array, " n"]:
        """`log_prob_of_rows` up to a constant, which some results would have to integrate for."""
        return self._log_prob(x)

    def _reweight(self, log_prior: Float[Array, " n"], x: Rows) -> Float[Array, " n"]:
        return add_log(log_prior, self._ratio_on_support(x, jnp.isfinite(log_prior)))

    def _ratio_on_support(self, x: Rows, inside: Array) -> Float[Array, " n"]:
        # The model may be slow or undefined outside the prior, so it is not asked there.
        ratio = self.ratio(_or_heaviest(inside, x, self.ensemble.x, self.weights))
        return jnp.where(inside, ratio, 0)

    def _sample(self, key: PRNGKeyArray, n: int) -> Rows:
        return self._draw_by(self._ratio_on_support, key, n)

    def _draw_by(self, ratio: Ratio, key: PRNGKeyArray, n: int) -> Rows:
        return rejection_sample(key, n, *self.proposal(), self._from_root(ratio))

    def proposal(self) -> tuple[Proposal, Float[Array, ""]]:
        """A measure to draw from that covers this one, and the largest ratio of their densities.

        In a chain of results it is built on the first prior, the root, so that no draw waits on
        another result's rejection sampling.
        """
        root, ratios = self._root, self._node_ratios
        if isinstance(self.prior, Distribution):
            x = live_rows(self.ensemble.x, self.ensemble.weights)
            ratios = self._from_root(lambda x, inside: self._node_ratios)(x, self.ensemble.ok)
        return Proposal.fit(root, self.ensemble.x, self.weights, ratios)

    @property
    def _root(self) -> Prior:
        return prior._root if isinstance(prior := self.prior, Distribution) else prior

    def _from_root(self, ratio: Ratio) -> Ratio:
        """Turn a density relative to `prior` into one relative to the root of the chain."""
        if not isinstance(prior := self.prior, Distribution):
            return ratio

        def product(x: Rows, inside: Array) -> Float[Array, " n"]:
            earlier = prior._from_root(prior._ratio_on_support)(x, inside)
            return earlier * ratio(x, earlier > 0)

        return product

    @property
    def _node_ratios(self) -> Float[Array, " n"]:
        return _divide(self.weights, self.ensemble.weights)

    def _log_prob_at_nodes(self) -> Float[Array, " n"]:
        prior = self.ensemble.prior
        log_prior = jnp.zeros(()) if prior is None else log_prob_at(prior, self.ensemble.x)
        return add_log(log_prior, self._node_ratios)

    def _index_of(self, which: int | str) -> int:
        if isinstance(which, str) and which in self.names:
            return self.names.index(which)
        if not isinstance(which, str) and np.ndim(which) == 0 and which in range(self.dim):
            return int(which)
        raise ValueError(
            f"`which` must be one of {self.names} or a position below {self.dim}, but is {which!r}."
        )

    def _even_edges(self, index: int, bins: int) -> Float[Array, " bins+1"]:
        require_fits((bins,), "bins")
        logarithmic = self.log_scaled[index]
        ends = *self.bounds, *_range(self.ensemble.x, self.ensemble.ok)
        lower, upper, lowest, highest = (end[index] for end in ends)
        lower = jnp.where(jnp.isfinite(jnp.log(lower) if logarithmic else lower), lower, lowest)
        upper = jnp.where(jnp.isfinite(upper), upper, highest)
        edges = (jnp.geomspace if logarithmic else jnp.linspace)(lower, upper, bins + 1)
        return edges.at[0].set(lower).at[-1].set(upper)
