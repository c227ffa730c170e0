"""NumPy and JAX under one set of names, for maths that is written once and runs on either.

Small eager work is far quicker in NumPy, which compiles nothing and is always in float64.
"""

from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special


class _Library:
    """An array module, with the special functions of its SciPy."""

    def __init__(self, arrays: ModuleType, special: ModuleType, **overrides: Any) -> None:
        for name in ("erfc", "erfinv", "gammaincc", "logsumexp"):
            overrides[name] = getattr(special, name)
        vars(self).update(vars(arrays), **overrides)

    def ndtr(self: Any, z: Any) -> Any:
        """The standard normal distribution function, Φ."""
        return self.erfc(z * -(0.5**0.5)) / 2


def _invert_lower(factor: Any) -> Any:
    identity = jnp.eye(factor.shape[-1], dtype=factor.dtype)
    return jax.scipy.linalg.solve_triangular(factor, identity, lower=True)


_NUMPY = _Library(np, scipy.special, invert_lower=np.linalg.inv)
_JAX = _Library(
    jnp,
    jax.scipy.special,
    invert_lower=_invert_lower,
    # NVIDIA cards otherwise multiply float32 matrices to about three digits.
    matmul=partial(jnp.matmul, precision="highest"),
)


def library(*trees: Any) -> Any:
    """JAX if any array in `trees` is JAX's, and otherwise NumPy."""
    return _JAX if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else _NUMPY
