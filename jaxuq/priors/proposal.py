"""Draw where a reweighted prior lives: a fitted proposal, and exact rejection from it."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import ndtr, ndtri
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxuq import _weighted
from jaxuq._checks import require
from jaxuq._jax import drive, matmul
from jaxuq.priors.base import Prior, Rows, inside_cube

MAX_TRIES_PER_DRAW = 100_000
_PRIOR_SHARES = (1.0, 0.5, 0.1)
_WIDENINGS = (1.1, 1.4, 2.0)


class Proposal(eqx.Module):
    """A mixture of the prior and one normal law in the probits of its unit coordinates.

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
        x, weights, ratios = jax.lax.stop_gradient((x, weights, ratios))
        unit = inside_cube(prior.to_unit(jnp.where(weights[:, None] > 0, x, x[weights.argmax()])))
        *parameters, bound = _fit(unit, prior.unit_log_prob(unit), weights, ratios)
        return Proposal(prior, *parameters), bound

    def draw(self, key: PRNGKeyArray, n: int) -> tuple[Rows, Float[Array, " n"]]:
        """Independent draws and their importance weights, which are zero off the support."""
        prior_key, normal_key = jax.random.split(key)
        x, unit = _mix(self, normal_key, self.prior._sample(prior_key, n))
        return x, _importance(self, unit, self.prior.unit_log_prob(unit))


def _normal_over_uniform(probits: Rows, centre: Array, factor: Array) -> Float[Array, " n"]:
    """The normal part's log-density in unit coordinates."""
    standard = solve_triangular(factor, (probits - centre).T, lower=True).T
    return (probits**2 - standard**2).sum(1) / 2 - jnp.log(jnp.diag(factor)).sum()


def _over_prior(prior_share: Array, log_normal_over_prior: Array) -> Float[Array, " n"]:
    return prior_share + (1 - prior_share) * jnp.exp(jnp.minimum(log_normal_over_prior, 80))


@jax.jit
def _fit(unit: Rows, log_prior: Array, weights: Array, ratios: Array) -> tuple[Array, ...]:
    probits, dim = ndtri(unit), unit.shape[1]
    centre, cov = _weighted.mean(weights, probits), _weighted.cov(weights, probits)
    # Few effective nodes cannot fix the correlations, and one cannot fix the spread.
    doubt = dim / (dim + _weighted.ess(weights))
    spread = doubt * jnp.diag(cov) + 1e-6 + doubt**8
    factor = jnp.linalg.cholesky((1 - doubt) * cov + jnp.diag(spread))
    shares, widenings = (jnp.array(grid, unit.dtype) for grid in (_PRIOR_SHARES, _WIDENINGS))

    def bounds_at(widening: Array) -> Array:
        log_ratio = _normal_over_uniform(probits, centre, widening * factor) - log_prior
        return (ratios / _over_prior(shares[:, None], log_ratio)).max(1)

    bounds = jax.lax.map(bounds_at, widenings)
    row, column = jnp.unravel_index(bounds.argmin(), bounds.shape)
    return shares[column], centre, widenings[row] * factor, bounds.min()


@eqx.filter_jit
def _mix(proposal: Proposal, key: PRNGKeyArray, from_prior: Rows) -> tuple[Rows, Rows]:
    choice_key, normal_key = jax.random.split(key)
    noise = jax.random.normal(normal_key, from_prior.shape, from_prior.dtype)
    unit = inside_cube(ndtr(proposal.centre + matmul(noise, proposal.factor.T)))
    use_prior = jax.random.bernoulli(choice_key, proposal.prior_share, (len(noise), 1))
    return (
        jnp.where(use_prior, from_prior, proposal.prior.from_unit(unit)),
        jnp.where(use_prior, inside_cube(proposal.prior.to_unit(from_prior)), unit),
    )


@eqx.filter_jit
def _importance(proposal: Proposal, unit: Rows, log_prior: Array) -> Float[Array, " n"]:
    log_ratio = _normal_over_uniform(ndtri(unit), proposal.centre, proposal.factor) - log_prior
    return jnp.where(jnp.isfinite(log_prior), 1 / _over_prior(proposal.prior_share, log_ratio), 0)


class _Pool(NamedTuple):
    x: Rows
    priorities: Float[Array, " n"]
    bound: Float[Array, ""]
    rounds: Array


def rejection_sample(
    key: PRNGKeyArray,
    n: int,
    proposal: Proposal,
    bound: Float[Array, ""],
    ratio: Callable[[Rows, Bool[Array, " n"]], Float[Array, " n"]],
) -> Rows:
    """`n` independent draws with density `ratio(x, on_support)` relative to the proposal's prior.

    A draw of weight w gets priority w / uniform, and the highest `n` are kept. Once the lowest of
    them passes the largest weight seen, that is rejection sampling, so `bound` is only a start.
    """
    batch = min(max(4096, 1 << (n - 1).bit_length()), 1 << 20)
    max_rounds = -(-MAX_TRIES_PER_DRAW * n // batch)
    key, order_key = jax.random.split(key)

    def unfinished(pool: _Pool) -> Array:
        hopeful = (pool.bound < MAX_TRIES_PER_DRAW) & (pool.rounds < max_rounds)
        return (pool.priorities[-1] < pool.bound) & hopeful

    def add_batch(pool: _Pool) -> _Pool:
        draw_key, priority_key = jax.random.split(jax.random.fold_in(key, pool.rounds))
        x, importance = proposal.draw(draw_key, batch)
        weights = importance * ratio(x, importance > 0)
        return _keep_highest(pool, priority_key, *jax.lax.stop_gradient((x, weights)))

    dtype = proposal.centre.dtype
    empty = _Pool(
        jnp.zeros((n, proposal.prior.dim), dtype), jnp.zeros(n, dtype), bound, jnp.int32(0)
    )
    pool = drive(unfinished, add_batch, empty)
    return require(
        pool.priorities[-1] >= pool.bound,
        f"Each fresh draw would take over {MAX_TRIES_PER_DRAW:,} model runs, because the density "
        "is so concentrated. Use `resample` to draw from the nodes.",
        jax.random.permutation(order_key, pool.x),
    )


@jax.jit
def _keep_highest(pool: _Pool, key: PRNGKeyArray, x: Rows, weights: Array) -> _Pool:
    weights = weights.astype(pool.priorities.dtype)
    priorities = weights / (1 - jax.random.uniform(key, weights.shape, weights.dtype))
    priorities, kept = jax.lax.top_k(jnp.concatenate([pool.priorities, priorities]), len(pool.x))
    bound = jnp.maximum(pool.bound, weights.max().astype(pool.bound.dtype))
    return _Pool(
        jnp.vstack([pool.x, x.astype(pool.x.dtype)])[kept], priorities, bound, pool.rounds + 1
    )
