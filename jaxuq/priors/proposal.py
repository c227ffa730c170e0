"""Draw where a reweighted prior lives: a fitted proposal, and exact rejection from it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxuq import _weighted
from jaxuq._checks import require
from jaxuq._compiled import filter_jit, jit, padded_size
from jaxuq._jax import drive, matmul
from jaxuq.priors.base import Prior, Rows, first_rows, inside_cube
from jaxuq.priors.sobol import sobol, uniform
from jaxuq.priors.special import probit

T = TypeVar("T")
# A density relative to a prior, given rows and which of them lie on its support.
Ratio = Callable[[Rows, Bool[Array, " n"]], Float[Array, " n"]]

MAX_TRIES_PER_DRAW = 100_000
REPLICATES = 16
_FITTED_NODES = 2**12
_PRIOR_SHARES = (1.0, 0.5, 0.1)
_WIDENINGS = (1.1, 1.4, 2.0)


class Proposal(eqx.Module):
    """A mixture of the prior and one normal law in the probits of its free unit coordinates.

    The prior's share bounds every importance weight, however poorly the normal part fits.
    """

    prior: Prior
    prior_share: Float[Array, ""]
    centre: Float[Array, " d"]
    factor: Float[Array, "d d"]

    @staticmethod
    def fit(
        prior: Prior, x: Rows, weights: Float[Array, " n"], ratios: Float[Array, " n"]
    ) -> tuple["Proposal", Float[Array, ""]]:
        """Fit weighted nodes, whose densities relative to the prior are `ratios`.

        Also returns the largest ratio of their density to the proposal's.
        """
        x, weights, ratios = _representatives(*jax.lax.stop_gradient((x, weights, ratios)))
        *parameters, bound = _fit(*_on_prior(_locate, prior)(prior, x), weights, ratios)
        return Proposal(prior, *parameters), bound

    def draw(self, key: PRNGKeyArray, n: int) -> tuple[Rows, Float[Array, " n"]]:
        """Independent draws and their importance weights, which are zero off the support."""
        return self._place(*_independent_cube(key, padded_size(n), self.prior.dim + 1), n)

    def spread(self, key: PRNGKeyArray, n: int) -> tuple[Rows, Float[Array, " n"]]:
        """Like `draw`, but as evenly spread as `replicated_nodes`."""
        return self._place(*_replicated_cube(key, padded_size(n), self.prior.dim + 1), n)

    def _place(self, cube: Rows, key: PRNGKeyArray, n: int) -> tuple[Rows, Float[Array, " n"]]:
        prior, unit = self.prior, None
        if not prior.uniform_on_cube:
            unit = prior.to_unit(prior._sample(key, len(cube)))
        x, importance = _on_prior(_draw, prior)(self, cube, unit)
        return first_rows(x, n), first_rows(importance, n)

    def log_prob(self, x: Rows) -> Float[Array, " n"]:
        """The Lebesgue log-density of the draws that land on the prior's support."""
        return _on_prior(_log_prob, self.prior)(self, x)


def _on_prior(function: Callable[..., T], prior: Prior) -> Callable[..., T]:
    """Compile `function`, unless the prior may be a result, whose model runs best eagerly."""
    return filter_jit(function) if prior.uniform_on_cube else function


def replicated_nodes(prior: Prior, key: PRNGKeyArray, n: int) -> Rows:
    """Nodes whose rows come in turn from `REPLICATES` independent Sobol sets."""
    if not prior.uniform_on_cube:
        return prior.sample(key, n)
    cube, _ = _replicated_cube(key, padded_size(n), prior.dim + 1)
    return first_rows(_from_cube(prior, cube), n)


@filter_jit
def _from_cube(prior: Prior, cube: Rows) -> Rows:
    return prior.from_unit(cube[:, 1:])


@partial(jit, static_argnums=(1, 2))
def _independent_cube(key: PRNGKeyArray, n: int, dim: int) -> tuple[Rows, PRNGKeyArray]:
    """Points of the cube, and a spare key."""
    keys = jax.random.split(key)
    return uniform(keys[0], n, dim), keys[1]


@partial(jit, static_argnums=(1, 2))
def _replicated_cube(key: PRNGKeyArray, n: int, dim: int) -> tuple[Rows, PRNGKeyArray]:
    keys = jax.random.split(key, REPLICATES + 1)
    sets = jax.vmap(lambda key: sobol(key, -(-n // REPLICATES), dim), out_axes=1)
    return sets(keys[1:]).reshape(-1, dim)[:n], keys[0]


@jit
def _representatives(x: Rows, weights: Array, ratios: Array) -> tuple[Rows, Array, Array]:
    """Few enough nodes to fit quickly, all finite."""
    if len(x) <= _FITTED_NODES:
        return jnp.where(weights[:, None] > 0, x, x[weights.argmax()]), weights, ratios
    # Golden-ratio steps, unlike even ones, cannot fall in step with a Sobol sequence or a grid.
    levels = np.sort(np.arange(1, _FITTED_NODES + 1) * (5**0.5 - 1) / 2 % 1)
    total = jnp.cumsum(weights)
    chosen = jnp.searchsorted(total, levels.astype(total.dtype) * total[-1])
    chosen = jnp.where(weights[chosen] > 0, chosen, weights.argmax())
    # Repeats of a node are pooled on the first, so that the effective sample size is kept.
    pooled = jnp.zeros(_FITTED_NODES, weights.dtype)
    pooled = pooled.at[jnp.searchsorted(chosen, chosen)].add(1 / _FITTED_NODES)
    return x[chosen], pooled, ratios[chosen]


def _locate(prior: Prior, x: Rows) -> tuple[Rows, Float[Array, " n"]]:
    unit = inside_cube(prior.to_unit(x))
    return jax.lax.stop_gradient((_free(prior, unit), prior.unit_log_prob(unit)))


def _free(prior: Prior, rows: Rows) -> Rows:
    """The columns of the inputs that are not fixed."""
    return rows[:, ~np.array(prior.fixed)] if any(prior.fixed) else rows


def _draw(proposal: Proposal, cube: Rows, from_prior: Rows | None) -> tuple[Rows, Array]:
    """The cube's first coordinate chooses the part of the mixture."""
    prior, use_prior, cube = proposal.prior, cube[:, :1] < proposal.prior_share, cube[:, 1:]
    probits = proposal.centre + matmul(probit(_free(prior, cube)), proposal.factor.T)
    normal = (1 + jax.lax.erf(probits / 2**0.5)) / 2
    if any(prior.fixed):
        normal = cube.at[:, ~np.array(prior.fixed)].set(normal)
    unit = inside_cube(jnp.where(use_prior, cube if from_prior is None else from_prior, normal))
    return prior.from_unit(unit), _importance(
        proposal, _free(prior, unit), prior.unit_log_prob(unit)
    )


def _log_prob(proposal: Proposal, x: Rows) -> Float[Array, " n"]:
    log_prior = proposal.prior._log_prob(x)
    importance = _importance(proposal, *_locate(proposal.prior, x))
    return jnp.where(
        jnp.isfinite(log_prior) & (importance > 0), log_prior - jnp.log(importance), -jnp.inf
    )


def _normal_over_uniform(probits: Rows, centre: Array, factor: Array) -> Float[Array, " n"]:
    """The normal part's log-density in unit coordinates."""
    inverse = solve_triangular(factor, jnp.eye(len(factor), dtype=factor.dtype), lower=True)
    standard = matmul(probits - centre, inverse.T)
    return (probits**2 - standard**2).sum(1) / 2 - jnp.log(jnp.diag(factor)).sum()


def _over_prior(prior_share: Array, log_normal_over_prior: Array) -> Float[Array, " n"]:
    return prior_share + (1 - prior_share) * jnp.exp(jnp.minimum(log_normal_over_prior, 80))


@jit
def _fit(unit: Rows, log_prior: Array, weights: Array, ratios: Array) -> tuple[Array, ...]:
    probits, dim = probit(unit), unit.shape[1]
    centre, cov = _weighted.mean(weights, probits), _weighted.cov(weights, probits)
    # Few effective nodes cannot fix the correlations, and one cannot fix the spread.
    doubt = dim / (dim + _weighted.ess(weights))
    spread = doubt * jnp.diag(cov) + 1e-6 + doubt**8
    factor = jnp.linalg.cholesky((1 - doubt) * cov + jnp.diag(spread))
    shares, widenings = (jnp.array(grid, unit.dtype) for grid in (_PRIOR_SHARES, _WIDENINGS))

    def bounds_at(widening: Array) -> Array:
        log_ratio = _normal_over_uniform(probits, centre, widening * factor) - log_prior
        quotients = ratios / _over_prior(shares[:, None], log_ratio)
        return quotients.max(1, where=ratios > 0, initial=0)

    bounds = jax.lax.map(bounds_at, widenings)
    row, column = jnp.unravel_index(bounds.argmin(), bounds.shape)
    return shares[column], centre, widenings[row] * factor, bounds.min()


def _importance(proposal: Proposal, unit: Rows, log_prior: Array) -> Float[Array, " n"]:
    log_ratio = _normal_over_uniform(probit(unit), proposal.centre, proposal.factor) - log_prior
    return jnp.where(jnp.isfinite(log_prior), 1 / _over_prior(proposal.prior_share, log_ratio), 0)


def integrate(proposal: Proposal, ratio: Ratio, batch: int) -> Float[Array, ""]:
    """The mean of `ratio(x, on_support)` under the prior, to about 0.1%, on fixed points."""

    def unfinished(state: tuple[Array, Array]) -> Array:
        return _is_rough(*state, max(4, 2**22 // batch))

    def add_batch(state: tuple[Array, Array]) -> tuple[Array, Array]:
        sums, rounds = state
        x, importance = proposal.spread(jax.random.fold_in(jax.random.key(0), rounds), batch)
        return _accumulate(sums, rounds, importance, ratio(x, importance > 0))

    empty = jnp.zeros(REPLICATES, proposal.centre.dtype), jnp.int32(0)
    sums, rounds = drive(unfinished, add_batch, empty)
    return sums.sum() / (rounds * batch)


@jit
def _is_rough(sums: Array, rounds: Array, max_rounds: int) -> Array:
    return (sums.std() >= 1e-3 * REPLICATES**0.5 * sums.mean()) & (rounds < max_rounds)


@jit
def _accumulate(
    sums: Array, rounds: Array, importance: Array, ratios: Array
) -> tuple[Array, Array]:
    terms = jax.lax.stop_gradient(importance * ratios).astype(sums.dtype)
    return sums + terms.reshape(-1, REPLICATES).sum(0), rounds + 1


class _Pool(NamedTuple):
    """The first `filled` rows are accepted draws, with the largest bounds that they would pass."""

    x: Rows
    priorities: Float[Array, " n"]
    filled: Array
    bound: Float[Array, ""]
    rounds: Array


def rejection_sample(
    key: PRNGKeyArray, n: int, proposal: Proposal, bound: Float[Array, ""], ratio: Ratio
) -> Rows:
    """`n` independent draws with density `ratio(x, on_support)` relative to the proposal's prior.

    A draw of weight w is accepted if w / uniform passes the bound. A larger weight raises the
    bound, and the draws so far are judged again, so `bound` is only a start.
    """
    batch = min(max(4096, 2 << (n - 1).bit_length()), 1 << 20)
    max_rounds = min(-(-MAX_TRIES_PER_DRAW * n // batch), 2**30)

    def add_batch(pool: _Pool) -> _Pool:
        x, importance = proposal.draw(jax.random.fold_in(key, 2 * pool.rounds), batch)
        return _accept(pool, key, x, importance, ratio(x, importance > 0))

    dtype, zero = proposal.centre.dtype, jnp.int32(0)
    empty = _Pool(jnp.zeros((n, proposal.prior.dim), dtype), jnp.zeros(n, dtype), zero, bound, zero)
    pool = drive(partial(_is_short, max_rounds=max_rounds), add_batch, empty)
    return require(
        pool.filled == n,
        f"Each fresh draw would take over {MAX_TRIES_PER_DRAW:,} model runs, because the density "
        "is so concentrated. Use `resample` to draw from the nodes.",
        pool.x,
    )


@jit
def _is_short(pool: _Pool, max_rounds: int) -> Array:
    return (
        (pool.filled < len(pool.x)) & (pool.bound < MAX_TRIES_PER_DRAW) & (pool.rounds < max_rounds)
    )


@jit
def _accept(pool: _Pool, key: PRNGKeyArray, x: Rows, importance: Array, ratios: Array) -> _Pool:
    x, weights = jax.lax.stop_gradient((x, (importance * ratios).astype(pool.priorities.dtype)))
    key, n = jax.random.fold_in(key, 2 * pool.rounds + 1), len(pool.x)
    fresh = weights / (1 - jax.random.uniform(key, weights.shape, weights.dtype))
    priorities = jnp.concatenate([pool.priorities, fresh])
    bound = jnp.maximum(pool.bound, weights.max().astype(pool.bound.dtype))
    accepted = (priorities >= bound) & (priorities > 0)
    kept, count = jnp.flatnonzero(accepted, size=n), jnp.minimum(accepted.sum(dtype=jnp.int32), n)
    priorities = jnp.where(jnp.arange(n) < count, priorities[kept], 0)
    x = jnp.vstack([pool.x, x.astype(pool.x.dtype)])[kept]
    return _Pool(x, priorities, count, bound, pool.rounds + 1)
