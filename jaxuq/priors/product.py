"""Independent priors, side by side."""

from collections.abc import Iterator
from numbers import Real
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxuq._arrays import in_numpy_if_eager, library
from jaxuq.priors.base import Prior, Rows, as_names, default_names
from jaxuq.priors.fixed import Fixed
from jaxuq.priors.separable import Separable


class Product(Prior):
    """Independent parts, in the order given.

    A keyword names its part's input, or its inputs as `name[0]`, `name[1]` and so on. A number
    fixes an input: x keeps that column, and the density is that of the other inputs.
    """

    parts: tuple[Prior, ...]
    names: tuple[str, ...] = eqx.field(static=True)

    def __init__(self, /, *parts: Prior | float, **named_parts: Prior | float) -> None:
        labels = (*range(len(parts)), *named_parts)
        self.parts = tuple(map(_as_part, labels, (*parts, *named_parts.values())))
        if not self.parts:
            raise ValueError("`parts` is empty: a Product needs at least one prior.")
        names: list[str] = []
        for label, part in zip(labels, self.parts, strict=True):
            if isinstance(label, str):
                names += [label] if part.dim == 1 else [f"{label}[{i}]" for i in range(part.dim)]
            else:
                by_position = default_names(len(names) + part.dim)[len(names) :]
                choices = zip(part.names, default_names(part.dim), by_position, strict=True)
                names += [moved if name == default else name for name, default, moved in choices]
        self.names = as_names(names, len(names))
        if all(self.fixed):
            raise ValueError(f"A Product needs at least one prior, but all of {labels} are fixed.")

    @property
    def uniform_on_cube(self) -> bool:
        return all(part.uniform_on_cube for part in self.parts)

    @property
    def fills_bounds(self) -> bool:
        return all(part.fills_bounds for part in self.parts)

    @property
    def log_scaled(self) -> tuple[bool, ...]:
        return tuple(flag for part in self.parts for flag in part.log_scaled)

    @property
    def fixed(self) -> tuple[bool, ...]:
        return tuple(flag for part in self.parts for flag in part.fixed)

    @property
    def bounds(self) -> tuple[Float[Array, " d"], Float[Array, " d"]]:
        lower, upper = zip(*(part.bounds for part in self.parts), strict=True)
        return _joined(lower), _joined(upper)

    def _split(self, rows: Rows) -> Iterator[tuple[Prior, Rows]]:
        start = 0
        for part in self.parts:
            yield part, rows[:, start : start + part.dim]
            start += part.dim

    def to_unit(self, x: Rows) -> Rows:
        return jnp.hstack([part.to_unit(block) for part, block in self._split(x)])

    def _separable(self) -> Separable | None:
        found = [each for part in self.parts if (each := part._separable()) is not None]
        return Separable.joined(found) if len(found) == len(self.parts) else None

    def from_unit(self, unit: Rows) -> Rows:
        if (separable := self._separable()) is not None:
            return separable.from_unit(unit)
        return jnp.hstack([part.from_unit(block) for part, block in self._split(unit)])

    def unit_log_prob(self, unit: Rows) -> Float[Array, " n"]:
        return jnp.stack([part.unit_log_prob(block) for part, block in self._split(unit)]).sum(0)

    def _log_prob(self, x: Rows) -> Float[Array, " n"]:
        return jnp.stack([part._log_prob(block) for part, block in self._split(x)]).sum(0)

    def _sample(self, key: PRNGKeyArray, n: int) -> Rows:
        if self.uniform_on_cube:
            return super()._sample(key, n)
        keys = jax.random.split(key, len(self.parts))
        return jnp.hstack([part._sample(k, n) for part, k in zip(self.parts, keys, strict=True)])

    def _sobol_nodes(self, key: PRNGKeyArray, n: int) -> Rows:
        """Two Sobol sequences side by side would move in step, so only one is used."""
        if self.uniform_on_cube:
            return super()._sobol_nodes(key, n)
        first, *keys = jax.random.split(key, 1 + len(self.parts))
        on_cube = [part for part in self.parts if part.uniform_on_cube]
        if all(all(part.fixed) for part in on_cube):
            return jnp.hstack([p._sample(k, n) for p, k in zip(self.parts, keys, strict=True)])
        joint = Product(**{f"part {index}": part for index, part in enumerate(on_cube)})
        blocks = (block for _, block in joint._split(joint._sobol_nodes(first, n)))
        pairs = zip(self.parts, keys, strict=True)
        return jnp.hstack(
            [next(blocks) if p.uniform_on_cube else p._sample(k, n) for p, k in pairs]
        )


@in_numpy_if_eager
def _joined(vectors: tuple[Array, ...]) -> Array:
    return library(vectors).concatenate(vectors)


def _as_part(label: int | str, part: Any) -> Prior:
    if isinstance(part, Prior):
        return part
    if isinstance(part, Real) or getattr(part, "shape", None) == ():
        return Fixed(part, label if isinstance(label, str) else f"parts[{label}]")
    raise TypeError(f"Part {label!r} of `parts` must be a prior or one number, but is {part!r}.")
