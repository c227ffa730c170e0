"""What every probability measure on the inputs can do."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxuq._checks import (
    as_count,
    as_key,
    as_points,
    as_strings,
    as_vector,
    broadcast,
    is_traced,
    readable,
    require,
    require_fits,
)
from jaxuq._compiled import filter_jit, jit, padded_size
from jaxuq.priors.separable import Separable
from jaxuq.priors.sobol import sobol, uniform
from jaxuq.priors.special import inside_cube as inside_cube

Method = Literal["sobol", "monte_carlo"]
Rows = Float[Array, "n d"]


class Prior(eqx.Module):
    """A probability measure on flat vectors of named inputs.

    Each has scale-free *unit coordinates*: `to_unit` maps its support one to one into the unit
    cube, and `from_unit` maps back. If the prior is uniform on that cube, those two and
    `_log_prob` are all that a subclass needs. Otherwise it sets `uniform_on_cube` to false and
    overrides `_sample`.
    """

    names: eqx.AbstractVar[tuple[str, ...]]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for method, argument in (("to_unit", "x"), ("from_unit", "unit")):
            if method in vars(cls):
                setattr(cls, method, _on_any_points(vars(cls)[method], argument))

    @property
    def dim(self) -> int:
        """The number of inputs."""
        return len(self.names)

    @property
    def uniform_on_cube(self) -> bool:
        """Whether the prior is uniform on the whole cube of its unit coordinates."""
        return True

    @property
    def fills_bounds(self) -> bool:
        """Whether the support is known to be the whole box of `bounds`."""
        return False

    @property
    def drawable(self) -> bool:
        """False for the names and bounds that a file keeps of a prior that held code."""
        return True

    @property
    def log_scaled(self) -> tuple[bool, ...]:
        """Which inputs are best shown on a logarithmic axis."""
        return (False,) * self.dim

    @property
    def fixed(self) -> tuple[bool, ...]:
        """Which inputs have one value. Densities are those of the other, free inputs."""
        return (False,) * self.dim

    @property
    def bounds(self) -> tuple[Float[Array, " d"], Float[Array, " d"]]:
        """The lower and upper corners of a box around the support, which may be infinite."""
        return jax.device_put((np.full(self.dim, -np.inf), np.full(self.dim, np.inf)))

    @abc.abstractmethod
    def to_unit(self, x: Rows) -> Rows:
        """Map rows of inputs to unit coordinates."""

    @abc.abstractmethod
    def from_unit(self, unit: Rows) -> Rows:
        """Map rows of unit coordinates to inputs."""

    @abc.abstractmethod
    def _log_prob(self, x: Rows) -> Float[Array, " n"]: ...

    def _separable(self) -> Separable | None:
        """The quantile functions, if the inputs are independent and uniform or normal at heart."""
        return None

    def _sample(self, key: PRNGKeyArray, n: int) -> Rows:
        return _draw_on_cube(self, key, n, "monte_carlo")

    def _sobol_nodes(self, key: PRNGKeyArray, n: int) -> Rows:
        if self.uniform_on_cube:
            return _draw_on_cube(self, key, n, "sobol")
        return self._sample(key, n)

    def unit_log_prob(self, unit: Rows) -> Float[Array, " n"]:
        """The log-density in unit coordinates, at rows inside the cube."""
        if self.uniform_on_cube:
            return jnp.zeros(len(unit), unit.dtype)
        jacobians = jax.vmap(jax.jacfwd(lambda row: self.from_unit(row[None])[0]))(unit)
        return self._log_prob(self.from_unit(unit)) + jnp.linalg.slogdet(jacobians)[1]

    def log_prob(self, x: Any) -> Float[Array, "*batch"]:
        """The log of the Lebesgue density at one point or a batch: -inf off the support."""
        rows, batch = as_points(by_name(x, self.names), "x", self.dim)
        return self._log_prob(rows).reshape(batch)

    def log_prob_of_rows(self, x: Rows) -> Float[Array, " n"]:
        """`log_prob` for a JAX array with one row a point, without checking it."""
        return self._log_prob(x)

    def pdf(self, x: Any) -> Float[Array, "*batch"]:
        """The Lebesgue density at one point or a batch."""
        return jnp.exp(self.log_prob(x))

    def sample(self, key: PRNGKeyArray, n: int) -> Rows:
        """`n` fresh, independent draws."""
        return self.nodes(key, n, method="monte_carlo")

    def nodes(self, key: PRNGKeyArray, n: int, *, method: Method = "sobol") -> Rows:
        """`n` equally weighted nodes: scrambled Sobol points, or independent draws.

        A prior that cannot be drawn from a cube gives independent draws either way.
        """
        if method not in ("sobol", "monte_carlo"):
            raise ValueError(f'`method` must be "sobol" or "monte_carlo", but is {method!r}.')
        n = as_count(n, "n")
        require_fits((n, self.dim), "n")
        draw = self._sobol_nodes if method == "sobol" else self._sample
        return first_rows(jnp.asarray(draw(as_key(key), padded_size(n))), n)


def first_rows(array: Array, n: int) -> Array:
    """`array[:n]`. Draws are made in a few sizes and cut, so that a new `n` compiles nothing."""
    if len(array) == n:
        return array
    if is_traced(array) or [device.platform for device in array.devices()] != ["cpu"]:
        return _slice_on_device(array, n)
    return jax.device_put(np.asarray(array)[:n], array.sharding if array.committed else None)


_slice_on_device = jit(lambda array, n: array[:n], static_argnums=1)


def by_name(points: Any, names: tuple[str, ...]) -> Any:
    """A pandas object that labels every input gives them by name, and not by position."""
    labelled = hasattr(points, "iloc") and set(names) <= set(points.keys())
    return points[list(names)] if labelled else points


def _on_any_points(on_rows: Callable[[Any, Rows], Rows], argument: str) -> Callable[..., Array]:
    """Let a map that a subclass wrote for JAX rows take whatever `pdf` does."""

    @functools.wraps(on_rows)
    def on_points(self: Prior, *by_position: Any, **by_keyword: Any) -> Array:
        (points,) = (*by_position, *by_keyword.values())
        floats = isinstance(points, jax.Array) and jnp.issubdtype(points.dtype, jnp.floating)
        if floats and points.shape[1:] == (self.dim,):
            return on_rows(self, points)
        points = by_name(points, self.names)
        return on_rows(self, as_points(points, argument, self.dim)[0]).reshape(np.shape(points))

    return on_points


@filter_jit
def _draw_on_cube(prior: Prior, key: PRNGKeyArray, n: int, method: Method) -> Rows:
    if method != "sobol":
        return prior.from_unit(uniform(key, n, prior.dim))
    if (separable := prior._separable()) is None:
        return prior.from_unit(sobol(key, n, prior.dim))
    return sobol(key, n, prior.dim, onto=separable)


def default_names(dim: int) -> tuple[str, ...]:
    return tuple(f"x{index}" for index in range(dim))


def as_names(names: str | Sequence[str] | None, dim: int) -> tuple[str, ...]:
    """Check one distinct name for each input. The default is x0, x1, and so on."""
    if names is None:
        return default_names(dim)
    names = as_strings(names, "names")
    if len(names) != dim or not all(isinstance(name, str) for name in names):
        raise ValueError(f"`names` must be {dim} strings, one for each input, but is {names!r}.")
    if len(set(names)) < dim:
        repeated = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"`names` must be distinct, but {repeated!r} is repeated.")
    return tuple(map(str, names))


def as_matching_vectors(**arguments: Any) -> list[Float[Array, " d"]]:
    """Broadcast named scalars and vectors to one length."""
    vectors = {name: as_vector(value, name) for name, value in arguments.items()}
    if len({vector.size for vector in vectors.values()} - {1}) > 1:
        lengths = " and ".join(f"`{name}` has {vector.size}" for name, vector in vectors.items())
        raise ValueError(f"The lengths must match, but {lengths} values.")
    size = max(vector.size for vector in vectors.values())
    return [broadcast(vector, size) for vector in vectors.values()]


def as_prior(prior: Any, name: str) -> Prior:
    if not isinstance(prior, Prior):
        raise TypeError(
            f"`{name}` must be a prior, such as a Box, but is {prior!r}. `External` adapts another "
            "library's distribution."
        )
    return prior


def per_input(value: Any, name: str, dim: int, *, finite: bool = True) -> Float[Array, " d"]:
    """One value for each input, from a vector or a scalar."""
    vector = as_vector(value, name, finite=finite)
    if vector.size not in (1, dim):
        raise ValueError(f"`{name}` has {vector.size} values, but there are {dim} inputs.")
    return broadcast(vector, dim)


def as_bounds(lower: Any, upper: Any, dim: int) -> tuple[Float[Array, " d"], Float[Array, " d"]]:
    """Corners of a box, in which None and infinity mean no bound."""
    lower = per_input(-jnp.inf if lower is None else lower, "lower", dim, finite=False)
    upper = per_input(jnp.inf if upper is None else upper, "upper", dim, finite=False)
    message = "`lower` must be below `upper` for every input, and neither may be NaN."
    return require(readable(lower) < readable(upper), message, (lower, upper))
