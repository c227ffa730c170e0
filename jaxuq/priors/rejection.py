"""Keep candidates until there are enough."""

import abc
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxuq._checks import require
from jaxuq._compiled import jit
from jaxuq._jax import drive
from jaxuq.priors.base import Method, Prior, Rows
from jaxuq.priors.sobol import sobol, uniform

MIN_ACCEPTANCE = 1e-4
_MAX_CANDIDATES = 2**32


class RejectionPrior(Prior):
    """A prior whose draws are those of its `_candidates` that it keeps, a share `acceptance`."""

    acceptance: eqx.AbstractVar[Float[Array, ""]]

    @abc.abstractmethod
    def _candidates(
        self, key: PRNGKeyArray, n: int, block: Array, method: Method
    ) -> tuple[Rows, Bool[Array, " n"]]:
        """One block of a sequence of candidates, and which to keep. `n` is a power of two."""

    @property
    def uniform_on_cube(self) -> bool:
        return False

    def _sample(self, key: PRNGKeyArray, n: int) -> Rows:
        return self._draw(key, n, "monte_carlo")

    def _sobol_nodes(self, key: PRNGKeyArray, n: int) -> Rows:
        return self._draw(key, n, "sobol")

    def _draw(self, key: PRNGKeyArray, n: int, method: Method) -> Rows:
        message = (
            f"`n` is too large for rejection: it would take over {_MAX_CANDIDATES // 2:,} "
            "candidates. Enclose the set more tightly."
        )
        first = require(self.acceptance >= 2 * n / _MAX_CANDIDATES, message, jnp.int32(0))
        batch = max(1024, 1 << (n - 1).bit_length() >> 1)
        prior = jax.lax.stop_gradient(self)
        kept = drive(
            lambda kept: (kept.total < n) & (kept.block < _MAX_CANDIDATES // batch),
            lambda kept: _add_block(prior, key, kept, batch, method),
            _Kept(jnp.zeros((n, self.dim)), jnp.int32(0), first),
        )
        return require(kept.total >= n, message, kept.x)


class _Kept(NamedTuple):
    x: Rows
    total: Array
    block: Array


@partial(jit, static_argnums=(3, 4), donate_argnums=2)
def _add_block(
    prior: RejectionPrior, key: PRNGKeyArray, kept: _Kept, batch: int, method: Method
) -> _Kept:
    x, keep = prior._candidates(key, batch, kept.block, method)
    counts = kept.total + jnp.cumsum(keep, dtype=jnp.int32)
    places = jnp.where(keep, counts - 1, len(kept.x))
    return _Kept(
        kept.x.at[places].set(x.astype(kept.x.dtype), mode="drop"), counts[-1], kept.block + 1
    )


def unit_block(key: PRNGKeyArray, n: int, dim: int, block: Array | int, method: Method) -> Rows:
    """One block of a sequence of points in the unit cube."""
    if method == "sobol":
        return sobol(key, n, dim, block)
    return uniform(jax.random.fold_in(key, block), n, dim)
