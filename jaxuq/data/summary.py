"""Statistics of a population, with their standard errors."""

import copy
import dataclasses
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxuq._arrays import library
from jaxuq._checks import (
    as_count,
    as_floats,
    as_key,
    as_rows,
    as_vector,
    is_traced,
    readable,
    require,
)
from jaxuq.data.arguments import (
    as_floor,
    first_statistic,
    least_for_log,
    not_negative,
    optional,
    zero_if_single,
)
from jaxuq.data.assay import Assay
from jaxuq.data.columns import (
    Column,
    Extras,
    only_quantiles,
    per_group,
    published_extras,
    select,
    share_error,
    targets_and_errors,
)
from jaxuq.data.features import features, resampled, total_sigma
from jaxuq.data.matching import Row, match
from jaxuq.data.parts import Details, Influence, Readings
from jaxuq.data.printing import as_text
from jaxuq.models.base import as_model
from jaxuq.models.readouts import Readout


class Summary(eqx.Module):
    """The `mean`, standard deviation `sd` and number `n` of the readings of each readout.

    `fit_moments` matches each mean and each variance, within standard errors that follow from `n`.
    `sd` may be NaN where `n` is 1. `read_measurements` makes a summary from a table. With a
    leading axis on `mean`, this is a batch of summaries, which `vmap` maps over and `[]` indexes.

    For medians with quartiles, leave out `mean` and `sd`, and give `quantiles`.

    Args:
        geometric: whether `mean` and `sd` are geometric, the latter as a factor of at least 1.
            Their logarithms are then kept, and fitted as the mean and SD of the log-readings.
        noise: the assay's standard deviation, which `sd` includes and the population does not.
        relative_noise: the same, as a share of the true value. The two add in quadrature. If
            neither is given, `fit_population` estimates both and `fit_moments` takes them as zero.
        same_subjects: whether the same individuals gave every readout of an arm. With None, for
            not known, intervals are wide enough for either.
        error_floor: the least relative error of a mean, for when `n` is huge. A variance gets
            twice that, or give a pair.
        variances: whether to fit the variances. Means alone leave the spread open.
        quantiles: more to fit, as `{0.5: medians}`.
        fractions: more to fit, as `{threshold: fraction of each readout above it}`.
        correlations: more to fit, as `{(0, 1): correlation of those two readouts}`.
    """

    mean: Float[Array, " r"]
    sd: Float[Array, " r"]
    n: Float[Array, " r"]
    assay: Assay
    target: Float[Array, " m"]
    sigma: Float[Array, " m"]
    least_sigma: Float[Array, " m"] | None
    """The part of `sigma` that more readings would not shrink: a floor, or replicates' scatter."""
    model_error: Float[Array, " r"] | None
    """The error in each readout of the emulator that the summary is fitted with."""
    threshold: Float[Array, " m"]
    position: Int[Array, " r"] | None
    influence: Influence | None
    readings: Readings | None
    same_subjects: bool | None = eqx.field(static=True)
    linked: bool = eqx.field(static=True)
    """Whether the `readings` say for certain which subject gave each."""
    noise_stated: bool = eqx.field(static=True)
    columns: tuple[Column, ...] = eqx.field(static=True)
    rows: tuple[Row, ...] | None = eqx.field(static=True)
    notes: tuple[str, ...] = eqx.field(static=True)
    outputs: int | None = eqx.field(static=True)

    def __init__(
        self,
        mean: Any = None,
        sd: Any = None,
        n: Any = None,
        noise: Any = None,
        *,
        geometric: bool = False,
        relative_noise: Any = None,
        same_subjects: bool | None = None,
        error_floor: Any = 0.0,
        variances: bool = True,
        quantiles: Mapping[float, Any] | None = None,
        fractions: Mapping[float, Any] | None = None,
        correlations: Mapping[tuple[int, int], Any] | None = None,
        _details: Details | None = None,
    ) -> None:
        if same_subjects is not None and not isinstance(same_subjects, bool | np.bool_):
            raise TypeError(f"`same_subjects` must be True, False or None, not {same_subjects!r}.")
        if n is None or (mean is None) != (sd is None):
            raise TypeError("A Summary needs `n`, and either `mean` and `sd` or `quantiles`.")
        if geometric and (mean is None or quantiles or fractions):
            raise ValueError(
                "`geometric` needs `mean` and `sd`, and no `quantiles` or `fractions`."
            )
        first = first_statistic(mean, quantiles)
        if first.ndim == 2:
            each = {
                "mean": mean,
                "sd": sd,
                "n": n,
                "noise": noise,
                "relative_noise": relative_noise,
            }
            each |= {"quantiles": quantiles, "fractions": fractions, "correlations": correlations}
            common = {"same_subjects": same_subjects, "error_floor": error_floor}
            vars(self).update(
                vars(_batch(len(first), each, variances=variances, geometric=geometric, **common))
            )
            return
        details = _details or Details()
        self.same_subjects = None if same_subjects is None else bool(same_subjects)
        self.noise_stated = noise is not None or relative_noise is not None
        size = (first := as_vector(first, "mean")).size
        with nullcontext() if is_traced(n) else jax.ensure_compile_time_eval():
            n = per_group(n, "n", size)
            self.n = require(readable(n) >= 1, "`n` must be at least 1.", n)
        extras = details.extras or published_extras(quantiles, fractions, correlations, n)
        if mean is None:
            extras, first, sd = only_quantiles(extras, size)
            details = Details(mean_known=False, spread_known=False)
        sd = per_group(sd, "sd", size, finite=False)
        if geometric:
            first = jnp.log(require(first > 0, "A geometric `mean` must be positive.", first))
            sd = jnp.log(require(~(sd < 1), "A geometric `sd` is a factor of at least 1.", sd))
        self.mean, logged = first, np.logical_or(geometric, details.logged)
        sd, usable = zero_if_single(sd, n)
        message = "`sd` must be finite and not negative. It may be NaN only where `n` is 1."
        self.sd = require(usable, message, sd)
        self.assay = Assay(
            not_negative(noise, "noise", size),
            not_negative(relative_noise, "relative_noise", size),
            *(as_vector(limit, "limit", finite=False) for limit in details.limits or ()),
            least_for_log=least_for_log(self.mean, self.sd, logged) if logged.any() else None,
            noise_share=optional(details.noise_share),
            drift=optional(details.drift),
        )
        # Traced sizes cannot shape the columns, so a single reading's variance is then all zeros.
        several = np.ones(size, bool) if is_traced(n) else np.asarray(n) > 1
        varied = np.flatnonzero(several & details.spread_known).tolist()
        averaged = np.flatnonzero(np.broadcast_to(details.mean_known, size)).tolist()
        extras = extras or Extras((), *np.zeros((3, 0), self.mean.dtype))
        self.columns = (
            *(Column("mean", group, group) for group in averaged),
            *(Column("variance", group, group) for group in varied if variances),
            *extras.columns,
        )
        self.threshold, self.target, sigma, self.least_sigma = targets_and_errors(
            self.columns,
            self.mean,
            self.sd,
            self.n,
            details.kurtosis,
            self.assay,
            as_floor(error_floor),
            extras[1:],
        )
        self.sigma = require(
            (readable(sigma) > 0) & (readable(sigma) < np.inf),
            "There is no spread to take error bars from: every `sd` is zero or every `n` is 1, or "
            "their squares overflow. Give `noise`, `relative_noise` or `error_floor`, or rescale.",
            sigma,
        )
        self.rows, self.notes = details.rows, details.notes
        self.position, self.influence, self.readings, self.linked = None, None, None, False
        self.model_error = None
        self.outputs = size if self.rows is None else None

    @property
    def names(self) -> tuple[str, ...]:
        """What each group of readings measured."""
        if self.rows is None:
            return tuple(f"readout {index}" for index in range(self.mean.shape[-1]))
        return tuple(row.label for row in self.rows)

    @property
    def labels(self) -> tuple[str, ...]:
        """What each column is."""
        names = self.fitted_names
        return tuple(column.label(names) for column in self.columns)

    @property
    def fitted_names(self) -> tuple[str, ...]:
        """`names`, with "log" before those whose logarithms are averaged."""
        logged = np.zeros(len(self.names), bool)
        if (least := self.assay.least_for_log) is not None and not is_traced(least):
            logged = np.asarray(least).reshape(-1, len(logged))[0] > 0
        return tuple("log " * bool(log) + n for log, n in zip(logged, self.names, strict=True))

    def of_means(self, values: Any, otherwise: Any) -> Float[Array, " r"]:
        """From one value for each column: each readout's mean's, or `otherwise` if it has none."""
        averaged, size = select(self.columns, "mean")[1], self.mean.shape[-1]
        if len(averaged) == size:
            return values[:size]
        known = np.isin(np.arange(size), averaged)
        return library(values).where(known, values[np.cumsum(known) - 1], otherwise)

    @property
    def positions(self) -> np.ndarray:
        """For each of `names`, the index of the model's readout. Eager only."""
        self._require_aligned()
        return np.arange(self.mean.size) if self.position is None else np.asarray(self.position)

    @property
    def readout(self) -> Int[Array, " m"]:
        """For each column, the index of the model's readout; the first, for a correlation."""
        self._require_aligned()
        groups = jnp.array([column.group for column in self.columns])
        return groups if self.position is None else self.position[..., groups]

    @property
    def readouts(self) -> dict[int, Readout]:
        """The table's arm, time and name for each of the model's outputs that it measured."""
        pairs = zip(self.positions.tolist(), self.rows or (), strict=False)
        return {index: Readout(row.arm, row.time, row.name) for index, row in pairs}

    def aligned(self, model: Any, q: int) -> "Summary":
        """This summary, matched to the `q` outputs of `model`.

        A table's rows are matched by arm, time and name, and anything else by position.
        """
        q = as_count(q, "q")
        table = None if model is None or self.rows is None else as_model(model).readouts()
        if self.rows is not None and table is not None:
            position, assay = match(self.rows, table, q), self.assay
            if assay.drift is not None:
                lag = np.array([row.time for row in self.rows]) - table.times[position]
                assay = dataclasses.replace(assay, lag=jnp.nan_to_num(lag).astype(self.sd.dtype))
            return self._replace(position=position, outputs=q, assay=assay)
        self._require_aligned()
        if self.outputs != q:
            raise ValueError(f"The summary has {self.outputs} readouts, but the model has {q}.")
        return self

    def by_position(self) -> "Summary":
        """This summary, to be matched to a model's outputs in the order of `names`."""
        assay = dataclasses.replace(self.assay, lag=None)
        return self._replace(position=None, outputs=self.mean.shape[-1], assay=assay)

    def with_noise(self, noise: Any, relative_noise: Any) -> "Summary":
        """This summary with another noise for each readout, and its error bars as they are."""
        return self._replace(assay=self.assay.with_noise(noise, relative_noise))

    def with_model_error(self, errors: Any) -> "Summary":
        return self._replace(model_error=errors)

    @property
    def total_sigma(self) -> Float[Array, " m"]:
        """`sigma` with any `model_error`."""
        return self.sigma if self.model_error is None else total_sigma(self)

    def with_fractions(self, readouts: np.ndarray, thresholds: np.ndarray) -> "Summary":
        """Also fit the fraction of each of these readouts' readings above its threshold."""
        assert self.readings is not None
        value, of_reading, _ = map(np.asarray, self.readings)
        pairs = list(zip(readouts.tolist(), thresholds.tolist(), strict=True))
        # A rounded reading that equals the threshold lay above it half the time.
        above = [np.heaviside(value[of_reading == group] - at, 0.5) for group, at in pairs]
        shares = np.array([each.mean() for each in above])
        count, spread = np.asarray(self.n)[readouts], np.asarray(self.sd)[readouts]
        errors = share_error(shares, count, np.asarray(self.least_sigma)[readouts] / spread)
        # Correlations come last among the columns.
        place = sum(column.kind != "correlation" for column in self.columns)
        added = tuple(Column("fraction", group, group, at) for group, at in pairs)
        arrays = {
            "threshold": thresholds,
            "target": shares,
            "sigma": errors,
            "least_sigma": 0 * shares,
        }
        return self._replace(
            columns=(*self.columns[:place], *added, *self.columns[place:]),
            influence=None,
            **{k: jnp.asarray(np.insert(getattr(self, k), place, v)) for k, v in arrays.items()},
        )

    def astype(self, dtype: Any) -> "Summary":
        """With its floats in another precision."""
        return jax.tree.map(lambda a: a.astype(dtype) if eqx.is_inexact_array(a) else a, self)

    def without_readings(self) -> "Summary":
        """Without the arrays that grow with the table, so that compiled programs are shared."""
        return self._replace(readings=None, influence=None, notes=())

    def __len__(self) -> int:
        if self.mean.ndim < 2:
            raise TypeError("Only a batch of summaries has a length, or can be indexed.")
        return len(self.mean)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> "Summary":
        """One summary of a batch, or a smaller batch."""
        np.empty(len(self))[0 if is_traced(index) else index]  # JAX would clamp an index.
        index = np.asarray(index) if isinstance(index, list) else index
        return jax.tree.map(lambda leaf: leaf[index], self)

    def features(self, u: Any) -> Float[Array, "n m"]:
        """For each row of the model's outputs, the columns whose averages should be `target`."""
        self._require_aligned()
        u = as_rows(u, "u", finite=False)
        if u.shape[1] != self.outputs:
            raise ValueError(f"`u` has {u.shape[1]} columns, but the summary needs {self.outputs}.")
        return features(self, u)

    def resampled(self, key: PRNGKeyArray) -> "Summary":
        """A bootstrap replicate: each target moves by its standard error, which stays as it is.

        With readings, each subject gets a normal multiplier, so statistics that share subjects
        move together. Without them the columns move independently.
        """
        return resampled(self, as_key(key))

    def _require_aligned(self) -> None:
        if self.outputs is None:
            raise ValueError(
                "The table's rows are matched to the model's readouts by time and name, but the "
                "model gives neither. Use an ODEModel or `Labelled(function, ts, observables)`, or "
                "`summary.by_position()` if the outputs are in the order of `summary.names`."
            )

    def _replace(self, **fields: Any) -> "Summary":
        changed = copy.copy(self)
        for name, value in fields.items():
            object.__setattr__(changed, name, value)
        return changed

    def __str__(self) -> str:
        return repr(self) if is_traced(self) or self.mean.ndim > 1 else as_text(self)


def _batch(size: int, arguments: dict[str, Any], **common: Any) -> Summary:
    """Arguments with a row for each summary are mapped over, and the others are shared."""
    mapped = {}
    for name, given in arguments.items():
        parts = given if isinstance(given, Mapping) else {} if given is None else {None: given}
        for label, part in parts.items():
            part = as_floats(part, name, finite=False)
            if part.ndim == 2 - (name == "correlations"):
                if len(part) != size:
                    raise ValueError(f"`{name}` has {len(part)} rows, but `mean` has {size}.")
                mapped[name, label] = part

    def one(parts: list[Array]) -> Summary:
        own = {k: dict(v) if isinstance(v, Mapping) else v for k, v in arguments.items()}
        for (name, label), part in zip(mapped, parts, strict=True):
            (own if label is None else own[name])[name if label is None else label] = part
        return Summary(**own, **common)

    return jax.vmap(one)(list(mapped.values()))
