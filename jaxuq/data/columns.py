"""The statistics that a summary fits, each the average of one column, and their standard errors."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jaxtyping import Array, Float

from jaxuq._arrays import in_numpy_if_eager, library
from jaxuq._checks import as_count, as_scalar, as_vector, broadcast, require
from jaxuq._jax import divide
from jaxuq.data.assay import Assay, safe_root
from jaxuq.data.spread import Values, moderated_variance

Kind = Literal["mean", "variance", "quantile", "fraction", "correlation"]


class Column(NamedTuple):
    """A statistic of one group of readings, or of two. `level` is a probability or a threshold."""

    kind: Kind
    group: int
    other: int
    level: float = 0.0

    def label(self, names: tuple[str, ...]) -> str:
        name = names[self.group]
        if self.kind == "quantile":
            return f"{100 * self.level:g}% quantile of {name}"
        if self.kind == "fraction":
            return f"fraction above {self.level:g} of {name}"
        return f"{self.kind} of {name}" + (self.kind == "correlation") * f" and {names[self.other]}"


class Extras(NamedTuple):
    """Columns beyond means and variances, in the order of `Kind`, and readings behind each."""

    columns: tuple[Column, ...]
    threshold: Any
    target: Any
    count: Any


def select(columns: tuple[Column, ...], *kinds: Kind) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The indices of the columns of these kinds, of their groups and of their other groups."""
    chosen = [(i, c.group, c.other) for i, c in enumerate(columns) if c.kind in kinds]
    index, group, other = np.array(chosen, int).reshape(-1, 3).T
    return index, group, other


def per_group(value: Any, name: str, size: int, *, finite: bool = True) -> Values:
    """One value for each readout, from a vector or a scalar."""
    vector = as_vector(value, name, finite=finite)
    if vector.size not in (1, size):
        raise ValueError(f"`{name}` has {vector.size} values, but there are {size} readouts.")
    return broadcast(vector, size)


def as_level(value: Any, name: str) -> float:
    """A quantile's probability or a fraction's threshold, which labels its column."""
    with jax.ensure_compile_time_eval():
        as_scalar(value, name)
    if name == "quantiles" and not 0 < float(value) < 1:
        raise ValueError(f"`quantiles` needs probabilities between 0 and 1, but has {value!r}.")
    return float(value)


def published_extras(quantiles: Any, fractions: Any, correlations: Any, n: Values) -> Extras | None:
    """Read the dictionaries that `Summary` takes."""
    size, parts = len(n), []
    for level, values in _items(quantiles, "quantiles", "{0.5: medians}"):
        level = as_level(level, "quantiles")
        columns = [Column("quantile", i, i, level) for i in range(size)]
        parts.append((columns, per_group(values, "quantiles", size), jnp.full(size, level), n))
    for level, values in _items(fractions, "fractions", "{threshold: fractions above it}"):
        level, shares = as_level(level, "fractions"), per_group(values, "fractions", size)
        shares = require((shares >= 0) & (shares <= 1), "`fractions` must lie in [0, 1].", shares)
        columns = [Column("fraction", i, i, level) for i in range(size)]
        parts.append((columns, jnp.full(size, level), shares, n))
    for pair, value in _items(correlations, "correlations", "{(0, 1): correlation}"):
        indices = [as_count(i, "correlations", minimum=0) for i in np.atleast_1d(pair)]
        if len(indices) != 2 or len(set(indices)) != 2 or max(indices) >= size:
            raise ValueError(f"`correlations` needs two readouts under {size}, but has {pair!r}.")
        r = as_scalar(value, "correlations")[None]
        r = require(abs(r) <= 1, "`correlations` must lie between -1 and 1.", r)
        count = n[np.array(indices)].min(keepdims=True)
        parts.append(([Column("correlation", indices[0], indices[1])], 0 * r, r, count))
    if not parts:
        return None
    columns, *arrays = zip(*parts, strict=True)
    return Extras(tuple(c for part in columns for c in part), *map(jnp.concatenate, arrays))


def expected_share(level: Any, n: Any) -> Any:
    """The share of a population that lies, on average, below a quantile of `n` readings.

    The k-th of them has k / (n + 1) below it. Programs differ in which k they report, and
    n · level + 1/2 is midway between the usual rules.
    """
    return (n * level + 0.5) / (n + 1)


def only_quantiles(extras: Extras | None, size: int) -> tuple[Extras, Values, Values]:
    """With no means: the columns, and the mean and SD of a normal law with about these quantiles.

    Those two are not fitted. They set scales, and where a search starts.
    """
    index = select(extras.columns, "quantile")[0] if extras else np.zeros(0, int)
    if extras is None or len(index) < 2 * size:
        raise ValueError(
            "Give `mean` and `sd`, or at least two `quantiles`, such as {0.25: lower quartiles, "
            "0.5: medians, 0.75: upper quartiles}."
        )
    levels = np.array([extras.columns[i].level for i in index[::size]])
    order, scores = np.argsort(levels), scipy.special.ndtri(np.sort(levels))
    values = extras.threshold[index].reshape(-1, size)[order]
    values = require(jnp.diff(values, axis=0) >= 0, "`quantiles` must rise with level.", values)
    sd, middle = (values[-1] - values[0]) / np.ptp(scores).item(), np.abs(scores).argmin()
    sd = require(sd > 0, "A readout's `quantiles` are all equal. Leave that readout out.", sd)
    target = extras.target.at[index].set(expected_share(extras.target, extras.count)[index])
    return extras._replace(target=target), values[middle] - scores[middle].item() * sd, sd


def _items(mapping: Any, name: str, example: str) -> Any:
    if mapping is not None and not isinstance(mapping, Mapping):
        raise TypeError(f"`{name}` must be a dictionary such as {example}, but is {mapping!r}.")
    return (mapping or {}).items()


@partial(in_numpy_if_eager, static_argnames="columns")
def targets_and_errors(
    columns: tuple[Column, ...],
    mean: Values,
    sd: Values,
    n: Values,
    kurtosis: Values,
    assay: Assay,
    floor: Float[Array, " 2"],
    extras: tuple[Array, Array, Array],
) -> tuple[Array, Array, Array, Array]:
    """Each column's threshold, target, standard error and floor. `kurtosis` is less 3."""
    xp = library(mean, sd, n, kurtosis, assay, floor, extras)
    # The variance of s² is 2σ⁴ / dof. A spread given for a single reading is taken as known.
    dof = xp.where(n > 1, 2 / (2 / xp.where(n > 1, n - 1, 1) + kurtosis / n), 1e6)
    # An error in a logarithm is a relative one already.
    size = assay.if_log(1, mean)
    typical, doubt = moderated_variance(size, sd, dof, sd > 0)
    least = assay.if_log(assay.moments(xp.exp(assay.if_log(mean, 0)))[1], assay.variance(mean))
    spread = safe_root(xp.maximum(typical * xp.exp(doubt / 2), least))
    of_mean = xp.maximum(spread / xp.sqrt(n), floor[0] * xp.abs(size))
    # How far the true variance may be from s², given all the readouts; at least the usual error.
    expected = spread**2
    distance = safe_root(xp.expm1(doubt) + (1 - divide(sd**2, expected)) ** 2)
    of_variance = expected * xp.maximum(distance, xp.sqrt(2 / dof))
    of_variance = xp.maximum(of_variance, floor[1] * sd**2)
    of_variance = xp.where((n > 1) & (of_variance > 0), of_variance, of_mean**2)
    averaged, varied = select(columns, "mean")[1], select(columns, "variance")[1]
    threshold, target, count = extras
    shares = len(select(columns, "quantile", "fraction")[0])
    group = select(columns, "quantile", "fraction")[1]
    moved = floor[0] * divide(xp.abs(threshold[:shares]), spread[group])
    errors = [
        of_mean[averaged],
        of_variance[varied],
        share_error(target[:shares], count[:shares], xp.minimum(moved, 1)),
        _correlation_error(target[shares:], count[shares:], floor[1]),
    ]
    return (
        xp.concatenate([xp.zeros(len(averaged) + len(varied), mean.dtype), threshold]),
        xp.concatenate([mean[averaged], xp.where(n > 1, sd**2, 0)[varied], target]),
        xp.concatenate(errors),
        xp.concatenate([floor[0] * xp.abs(size)[averaged], floor[1] * sd[varied] ** 2, 0 * target]),
    )


def share_error(share: Any, count: Any, moved: Any) -> Array:
    """Agresti and Coull's error, which is not zero at 0 or 1; or that of a moved threshold."""
    xp, share = library(share, count, moved), (share * count + 2) / (count + 4)
    density = xp.exp(-(xp.ndtri(share) ** 2) / 2) / math.sqrt(2 * math.pi)
    return xp.maximum(xp.sqrt(share * (1 - share) / (count + 1)), moved * density)


def _correlation_error(r: Array, count: Array, floor: Array) -> Array:
    """The longer side of Fisher's interval."""
    xp = library(r, count, floor)
    size = xp.minimum(xp.abs(r), 1 - xp.maximum(1 / (count + 1) ** 2, 1e-6))
    step = xp.tanh(xp.maximum(1 / xp.sqrt(xp.maximum(count - 3, 0.25)), floor))
    return step * (1 - size**2) / (1 - step * size)
