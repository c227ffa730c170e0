"""The field of a mass-action network, and its Jacobian, from tables of indices."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxuq._jax import matmul
from jaxuq.models.equations import Reaction

# A whole order up to this is a repeated factor, which is exact and fine for a negative state.
_MOST_REPEATS = 4
# Up to this many entries, a dense product is faster than a scatter.
_MOST_DENSE_ENTRIES = 2**14


class MassAction:
    """y′ = Σⱼ kⱼ (Π yᵢ^orderᵢⱼ) (productsⱼ − reactantsⱼ), as a function of `(t, y, k)`.

    Its tables are constants of the compiled program, and equal networks share that program.
    """

    def __init__(self, species: Sequence[str], reactions: Sequence[Reaction]) -> None:
        position = {name: index for index, name in enumerate(species)}
        factors = [_factors(reaction, position) for reaction in reactions]
        # Unused slots point just past the states, where a one is kept.
        width = max(1, *map(len, factors))
        padded = np.array([row + [(len(species), 1)] * (width - len(row)) for row in factors])
        self._bases, self._powers = padded[..., 0].T.astype(np.int32), padded[..., 1].T
        changes = [
            (position[name], number, change)
            for number, reaction in enumerate(reactions)
            for name in {**reaction.reactants, **reaction.products}
            if (change := reaction.products.get(name, 0) - reaction.reactants.get(name, 0))
        ]
        self._size = len(species)
        self._field_terms = _SparseSum(changes, self._size)
        self._jacobian_terms = _SparseSum(
            [
                (row * self._size + base, slot * len(reactions) + number, change)
                for row, number, change in changes
                for slot, (base, _) in enumerate(factors[number])
            ],
            self._size**2,
        )
        self._identity = self._size, tuple(map(tuple, factors)), tuple(changes)
        self._hash = hash(self._identity)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MassAction) and self._identity == other._identity

    def __call__(self, t: Any, y: Float[Array, " n"], k: Float[Array, " r"]) -> Float[Array, " n"]:
        values, _ = self._factors_at(y, k)
        return self._field_terms(_product(k, values))

    def jacobian(self, t: Any, y: Float[Array, " n"], k: Float[Array, " r"]) -> Float[Array, "n n"]:
        """∂y′/∂y, summed over only the entries that each reaction touches."""
        values, slopes = self._factors_at(y, k)
        partials = [
            _product(k * slope, values[:slot] + values[slot + 1 :])
            for slot, slope in enumerate(slopes)
        ]
        return self._jacobian_terms(jnp.concatenate(partials)).reshape(self._size, self._size)

    def _factors_at(self, y: Array, k: Array) -> tuple[list[Array], list[Any]]:
        if k.shape != self._bases.shape[1:]:
            raise ValueError(
                f"`x` must be the {self._bases.shape[1]} rate constants, but has shape {k.shape}."
            )
        extended, values, slopes = jnp.append(y, 1), [], []
        for bases, powers in zip(self._bases, self._powers.astype(y.dtype), strict=True):
            value, slope = _take(extended, bases), 1
            if (powers != 1).any():
                # A power of a state that has dipped below zero counts as zero.
                plain, positive = powers == 1, value > 0
                base = jnp.where(positive, value, 1)
                slope = jnp.where(plain, 1, jnp.where(positive, powers * base ** (powers - 1), 0))
                value = jnp.where(plain, value, jnp.where(positive, base**powers, 0))
            values.append(value)
            slopes.append(slope)
        return values, slopes


def _factors(reaction: Reaction, position: dict[str, int]) -> list[tuple[int, float]]:
    factors: list[tuple[int, float]] = []
    for name, order in reaction.orders.items():
        repeated = order == int(order) and order <= _MOST_REPEATS
        factors += [(position[name], 1)] * int(order) if repeated else [(position[name], order)]
    return factors


def _product(first: Array, others: list[Array]) -> Array:
    for factor in others:
        first = first * factor
    return first


def _take(values: Array, indices: np.ndarray) -> Array:
    return values.at[indices].get(mode="promise_in_bounds")


class _SparseSum:
    """out[row] = Σ weight · values[column], over `(row, column, weight)` triples."""

    def __init__(self, triples: Sequence[tuple[int, int, float]], size: int) -> None:
        rows, columns, self._weights = np.array(sorted(triples), float).reshape(-1, 3).T
        self._rows, self._columns, self._size = (
            rows.astype(np.int32),
            columns.astype(np.int32),
            size,
        )

    def __call__(self, values: Array) -> Array:
        if self._size * values.size <= _MOST_DENSE_ENTRIES:
            matrix = np.zeros((self._size, values.size), values.dtype)
            np.add.at(matrix, (self._rows, self._columns), self._weights)
            return matmul(matrix, values)
        terms = self._weights.astype(values.dtype) * _take(values, self._columns)
        total = jnp.zeros(self._size, values.dtype).at[self._rows]
        return total.add(terms, mode="promise_in_bounds", indices_are_sorted=True)
