"""An ODE's state may be any PyTree of arrays. The engines see it as one flat vector."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxuq._checks import as_floats


def _is_array(value: Any) -> bool:
    """A plain list or tuple of numbers is a vector, and not a PyTree of scalars."""
    if type(value) in (list, tuple):
        return all(
            _is_array(item) and type(item) not in (list, tuple) and not np.ndim(item)
            for item in value
        )
    return value is None or jax.tree_util.all_leaves([value])


def as_state(value: Any, name: str, *, finite: bool = True) -> Any:
    """A PyTree of float arrays. A lone number is a vector of one."""
    state = jax.tree.map(
        lambda leaf: as_floats(leaf, name, finite=finite), value, is_leaf=_is_array
    )
    if not jax.tree.leaves(state):
        raise ValueError(f"`{name}` is empty.")
    return state[None] if _is_array(value) and not state.ndim else state


class StateLayout:
    """Where each array of a state lies in the flat vector. A dictionary goes in order of key."""

    def __init__(self, state: Any) -> None:
        leaves, self.structure = jax.tree.flatten_with_path(state)
        self.shapes = [leaf.shape for _, leaf in leaves]
        self.size = sum(leaf.size for _, leaf in leaves)
        self.is_array, self.is_keyed = not leaves[0][0], isinstance(state, Mapping)
        self._paths = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in leaves]
        self._ends = np.cumsum([leaf.size for _, leaf in leaves]).tolist()

    @property
    def names(self) -> tuple[str, ...]:
        """A name for each entry of the vector, such as "gut" or "levels[2]"."""
        return tuple(
            path + (str(list(index)) if index else "")
            for path, shape in zip(self._paths, self.shapes, strict=True)
            for index in np.ndindex(shape)
        )

    def position(self, state: int | str) -> int:
        """The entry that a dose goes to. A dictionary's are not in the order of writing."""
        by_position = not self.is_keyed or len(self.shapes) == 1
        if by_position and isinstance(state, int) and state < self.size:
            return state
        if not self.is_array and state in self.names:
            return self.names.index(state)
        choices = [f"a position below {self.size}"] if by_position else []
        choices += [] if self.is_array else [f"one of {list(self.names)}"]
        raise ValueError(f"A dose's `state` must be {' or '.join(choices)}, but is {state!r}.")

    def unravel(self, flat: Float[Array, "*batch states"]) -> Any:
        """The PyTree, with any leading axes of `flat` on each of its arrays."""
        parts = [flat] if len(self.shapes) == 1 else jnp.split(flat, self._ends[:-1], -1)
        pairs = zip(parts, self.shapes, strict=True)
        return self.structure.unflatten([a.reshape(*flat.shape[:-1], *shape) for a, shape in pairs])

    def ravel(self, tree: Any, source: str, dtype: Any) -> Float[Array, " states"]:
        """The flat vector of something shaped like the state, which `source` gave."""
        try:
            leaves = self.structure.flatten_up_to(tree)
        except ValueError as error:
            raise ValueError(f"{source} must have the structure of `y0`: {error}") from None
        arrays = list(map(jnp.asarray, leaves))
        for array, shape in zip(arrays, self.shapes, strict=True):
            if jnp.iscomplexobj(array):
                raise TypeError(
                    f"{source} must be real: make real and imaginary parts separate states."
                )
            if array.shape != shape and not array.size == np.prod(shape) == 1:
                raise ValueError(f"{source} gives shape {array.shape}, but `y0` calls for {shape}.")
        return jnp.concatenate([array.ravel().astype(dtype) for array in arrays])
