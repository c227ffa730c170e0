"""Another library's distribution as a prior."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxuq._checks import is_traced, require
from jaxuq._compiled import filter_jit
from jaxuq._jax import Packed
from jaxuq.priors.base import Rows, as_bounds, as_names
from jaxuq.priors.chart import Chart, ChartedPrior


class External(ChartedPrior):
    """Any continuous JAX distribution with `sample` and `log_prob`, as in NumPyro or Distrax.

    One draw, flattened, is x. `lower` and `upper` say where the support ends, for a `log_prob` that
    does not give -inf beyond it. NumPyro's own `support` is respected without them.
    """

    _distribution: Packed[Any]
    chart: Chart
    shape: tuple[int, ...] = eqx.field(static=True)
    names: tuple[str, ...] = eqx.field(static=True)

    def __init__(
        self,
        distribution: Any,
        lower: Any = None,
        upper: Any = None,
        *,
        names: Sequence[str] | None = None,
    ) -> None:
        if not all(callable(getattr(distribution, name, None)) for name in ("sample", "log_prob")):
            raise TypeError(
                f"`distribution` needs `sample` and `log_prob`, but is {distribution!r}."
            )
        self._distribution = Packed(distribution)
        draws = _draws(self._distribution, jax.random.key(0), 1024)
        if not jnp.issubdtype(draws.dtype, jnp.floating):
            raise TypeError(f"`distribution` must be continuous, but it draws {draws.dtype}.")
        self.shape = draws.shape[1:]
        self.names = as_names(names, math.prod(self.shape))
        x = draws.reshape(len(draws), -1)
        least, most = (bound.ravel() for bound in _box_around(distribution, self.shape))
        lower, upper = as_bounds(
            least if lower is None else lower, most if upper is None else upper, self.dim
        )
        x = require(
            jnp.isfinite(x) & (x >= lower) & (x <= upper),
            "`distribution` draws values that are not finite or lie outside `lower` and `upper`. "
            "To cut it off there, use `Truncated`.",
            x,
        )
        if not is_traced(x) and _is_flat(x):
            raise ValueError(
                "`distribution` draws inputs that are tied together, as a Dirichlet's are by their "
                "sum, so it has no density. Leave out the input that the others fix."
            )
        self.chart = Chart(x, lower, upper, (False,) * self.dim)

    def _sample(self, key: PRNGKeyArray, n: int) -> Rows:
        return _draws(self._distribution, key, n).reshape(n, -1).astype(float)

    def _log_prob(self, x: Rows) -> Float[Array, " n"]:
        distribution = self._distribution.unpack()
        support = getattr(distribution, "support", None)
        _mask_parts(distribution)

        def of_row(row: Float[Array, " d"]) -> Float[Array, ""]:
            inside = jnp.all((row >= self.chart.lower) & (row <= self.chart.upper))
            if callable(support):
                inside &= jnp.all(jnp.asarray(support(row.reshape(self.shape))))
            # Off the support a log-density may be NaN, which would reach the gradients.
            point = jnp.where(inside, row, self.chart.centre).reshape(self.shape)
            log_prob = jnp.sum(distribution.log_prob(point))
            return jnp.where(inside & ~jnp.isnan(log_prob), log_prob, -jnp.inf)

        return jax.vmap(of_row)(x)


def _box_around(distribution: Any, shape: tuple[int, ...]) -> Float[Array, "2 *shape"]:
    """The ends of NumPyro's `support`, which for a transformed law ignores the base's own ends."""
    support = getattr(distribution, "support", None)
    support = getattr(support, "base_constraint", support)
    ends = getattr(support, "lower_bound", -jnp.inf), getattr(support, "upper_bound", jnp.inf)
    box = jnp.stack([jnp.broadcast_to(end, shape) for end in ends]).astype(float)
    transforms = getattr(distribution, "transforms", ())
    # These take each number through a monotone function, and so take ends to ends.
    monotone = {"Affine", "Exp", "Power", "Sigmoid", "Softplus", "Identity"}
    kinds = {type(each).__name__.removesuffix("Transform") for each in transforms}
    if not (hasattr(distribution, "base_dist") and kinds <= monotone):
        return box
    image = _box_around(distribution.base_dist, shape)
    for transform in transforms:
        image = jax.lax.stop_gradient(transform(image))
    return jnp.stack([jnp.fmax(box[0], image.min(0)), jnp.fmin(box[1], image.max(0))])


def _mask_parts(distribution: Any) -> None:
    """Make the laws inside a NumPyro law, such as a base or a component, give -inf off support."""
    for value in getattr(distribution, "__dict__", {}).values():
        for part in value if isinstance(value, list | tuple) else [value]:
            if hasattr(part, "_validate_args"):
                part._validate_args = True  # NumPyro sets this only in constructors.
                _mask_parts(part)


def _is_flat(x: Rows) -> bool:
    """Whether the draws span fewer dimensions than they have, as far as so few can show."""
    x = x[:, : len(x) // 4]
    scores = (x - jnp.median(x, 0)) / jnp.maximum(jnp.ptp(x, 0), jnp.finfo(x.dtype).tiny)
    sizes = jnp.linalg.svd(scores - scores.mean(0), compute_uv=False)
    return bool(sizes[-1] <= 20 * jnp.finfo(x.dtype).eps * sizes[0])


@filter_jit
def _draws(packed: Packed[Any], key: PRNGKeyArray, n: int) -> Float[Array, "n *shape"]:
    """Libraries agree on how to ask for one draw more than on how to ask for `n`."""
    sample = packed.unpack().sample
    parameters = inspect.signature(sample).parameters

    def draw(key: PRNGKeyArray) -> Array:
        if "seed" in parameters:
            return sample(seed=key)
        second = next(iter(list(parameters.values())[1:]), None)
        if (
            second is None
            or second.default is not second.empty
            or second.name in ("args", "kwargs")
        ):
            return sample(key)
        return sample(key, ()) if "shape" in second.name else sample(key, 1)[0]

    return jax.vmap(draw)(jax.random.split(key, n))
