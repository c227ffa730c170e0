"""What a `Summary` holds, or is told, beyond means and SDs."""

from typing import Any, NamedTuple

import equinox as eqx
from jaxtyping import Array, Float, Int

from jaxuq.data.columns import Extras
from jaxuq.data.matching import Row


class Influence(eqx.Module):
    """A sparse matrix of how each subject moves each column. Its rows have norm one, or zero."""

    column: Int[Array, " entries"]
    subject: Int[Array, " entries"]
    value: Float[Array, " entries"]
    subjects: int = eqx.field(static=True)


class Readings(NamedTuple):
    """Single readings, each with the index of its readout and of its subject."""

    value: Float[Array, " readings"]
    readout: Int[Array, " readings"]
    subject: Int[Array, " readings"]


class Details(NamedTuple):
    """What a table knows beyond the mean, standard deviation and size of each group."""

    rows: tuple[Row, ...] | None = None
    notes: tuple[str, ...] = ()
    kurtosis: Any = 0.0
    limits: tuple[Any, Any] | None = None
    extras: Extras | None = None
    spread_known: Any = True
    mean_known: Any = True
    logged: Any = False
    """Where the mean and the SD are those of logarithms."""
    noise_share: Any = None
    drift: Any = None
