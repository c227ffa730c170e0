"""A prior, restricted to a box or to any set."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxuq._checks import require
from jaxuq._compiled import jit
from jaxuq._jax import Packed, drive
from jaxuq.priors.base import Method, Prior, Rows, _draw_on_cube, as_bounds, as_prior
from jaxuq.priors.functions import Test, as_test, passes
from jaxuq.priors.rejection import MIN_ACCEPTANCE, RejectionPrior
from jaxuq.priors.separable import Separable
from jaxuq.priors.sobol import sobol

_BLOCK = 2**16
# Enough for an error of 0.2% even from independent draws, unless the blocks run out.
_HITS, _MAX_BLOCKS = 2**18, 256
# The normal quantile function ends at a probability of 1e-16.
_LEAST_TAIL = 1e-13


class Truncated(RejectionPrior):
    """`prior`, given that x lies between `lower` and `upper` and that `where(x)` is true.

    `Truncated(Box(...), where=f)` is uniform on any set inside that box. Bounds on independent
    inputs are exact. Anything else is drawn by rejection, and the density is normalised by the
    share of Sobol points that are kept. `mass` is the prior's probability of what is left.
    """

    parent: Prior
    lower: Float[Array, " d"]
    upper: Float[Array, " d"]
    start: None  # Only saved files of format 1 fill this, and nothing reads it.
    shares: Float[Array, " d"]
    acceptance: Float[Array, ""]
    _where: Packed[Test] | None

    def __init__(
        self, prior: Prior, lower: Any = None, upper: Any = None, *, where: Test | None = None
    ) -> None:
        self.parent = prior = as_prior(prior, "prior")
        if lower is None and upper is None and where is None:
            raise ValueError("Give `lower`, `upper` or `where`.")
        lower, upper = as_bounds(lower, upper, prior.dim)
        lower, upper = jnp.maximum(lower, prior.bounds[0]), jnp.minimum(upper, prior.bounds[1])
        message = "Nothing of `prior` lies between `lower` and `upper`."
        holds_some = jnp.where(np.array(prior.fixed), lower <= upper, lower < upper)
        self.lower, self.upper = require(holds_some, message, (lower, upper))
        self._where = None if where is None else as_test(where, "where", prior.dim)
        self.start, self.shares = None, jnp.ones(prior.dim)
        if prior._separable() is not None:
            fields, shares = _within(prior, self.lower, self.upper)
            self.shares = require(
                (abs(fields["width"]) > _LEAST_TAIL) & (shares > 0),
                f"`lower` and `upper` leave too little of `prior`: a tail of under {_LEAST_TAIL}.",
                shares,
            )
        self.acceptance = jnp.ones(())
        if not self.uniform_on_cube:
            share = _share_kept(self)
            self.acceptance = require(
                share >= MIN_ACCEPTANCE,
                f"Under {MIN_ACCEPTANCE:.2%} of `prior` passes `lower`, `upper` and `where`, too "
                "little for rejection. Enclose the set more tightly, or use a Polytope, a "
                "ConvexBody or a Star.",
                share,
            )

    @property
    def mass(self) -> Float[Array, ""]:
        return self.acceptance * self.shares.prod()

    @property
    def names(self) -> tuple[str, ...]:
        return self.parent.names

    @property
    def uniform_on_cube(self) -> bool:
        return self._where is None and self.parent._separable() is not None

    @property
    def log_scaled(self) -> tuple[bool, ...]:
        return self.parent.log_scaled

    @property
    def fixed(self) -> tuple[bool, ...]:
        return self.parent.fixed

    @property
    def bounds(self) -> tuple[Float[Array, " d"], Float[Array, " d"]]:
        return self.lower, self.upper

    def _bounded(self) -> Separable | None:
        if (whole := self.parent._separable()) is None:
            return None
        return whole._replace(**_within(self.parent, self.lower, self.upper)[0])

    def _separable(self) -> Separable | None:
        return self._bounded() if self._where is None else None

    def to_unit(self, x: Rows) -> Rows:
        return (self._bounded() or self.parent).to_unit(x)

    def from_unit(self, unit: Rows) -> Rows:
        return (self._bounded() or self.parent).from_unit(unit)

    def _contains(self, x: Rows) -> Bool[Array, " n"]:
        inside = jnp.all((x >= self.lower) & (x <= self.upper), -1)
        return inside if self._where is None else inside & passes(self._where, x)

    def unit_log_prob(self, unit: Rows) -> Float[Array, " n"]:
        log_prob = self.parent.unit_log_prob(unit) - jnp.log(self.acceptance)
        return jnp.where(self._contains(self.from_unit(unit)), log_prob, -jnp.inf)

    def _log_prob(self, x: Rows) -> Float[Array, " n"]:
        log_mass = jnp.log(self.acceptance) + jnp.log(self.shares).sum()
        return jnp.where(self._contains(x), self.parent._log_prob(x) - log_mass, -jnp.inf)

    def _draw(self, key: PRNGKeyArray, n: int, method: Method) -> Rows:
        if self.uniform_on_cube:
            return _draw_on_cube(self, key, n, method)
        return super()._draw(key, n, method)

    def _candidates(
        self, key: PRNGKeyArray, n: int, block: Array, method: Method
    ) -> tuple[Rows, Bool[Array, " n"]]:
        bounded, block_key = self._bounded(), jax.random.fold_in(key, block)
        if bounded is not None and method == "sobol":
            x = sobol(key, n, self.dim, block, bounded)
        elif bounded is not None:
            x = _draw_on_cube(self, block_key, n, method)
        else:
            x = self.parent.nodes(block_key, n, method=method)
        return x, self._contains(x)


@jit
def _within(prior: Any, lower: Array, upper: Array) -> tuple[dict[str, Any], Array]:
    return prior._separable().within(lower, upper)


def _share_kept(prior: Truncated) -> Float[Array, ""]:
    frozen = jax.tree.map(jax.lax.stop_gradient, prior)

    def unfinished(counts: tuple[Array, Array]) -> Array:
        hits, blocks = counts
        hopeful = hits + 10 >= blocks * (_BLOCK * MIN_ACCEPTANCE / 2)
        return (hits < _HITS) & (blocks < _MAX_BLOCKS) & hopeful

    hits, blocks = drive(unfinished, lambda c: _count(frozen, *c), (jnp.int32(0), jnp.int32(0)))
    return hits.astype(float) / (blocks * _BLOCK)


@jit
def _count(prior: Truncated, hits: Array, blocks: Array) -> tuple[Array, Array]:
    keep = prior._candidates(jax.random.key(0), _BLOCK, blocks, "sobol")[1]
    return hits + keep.sum(dtype=jnp.int32), blocks + 1
