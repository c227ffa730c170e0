"""A fitted population."""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray
from scipy.special import ndtri

from jaxuq._checks import as_scalar, is_traced
from jaxuq.data.summary import Summary
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.ensemble.evaluate import evaluate
from jaxuq.models.readouts import Readout
from jaxuq.moments.result import MomentFit
from jaxuq.population.intervals import MIDDLE, MOST_LEVEL, SCORES, Quantities, reach
from jaxuq.population.learnt import Candidate
from jaxuq.priors.base import Rows
from jaxuq.results.prediction import Nudged, Uncertain
from jaxuq.results.report import Report, TextTable

if TYPE_CHECKING:
    import pandas as pd

# Derivatives of predictions are differences on this many nodes, moved by this share of a spread.
_NUDGED_NODES, _NUDGE = 1024, 0.1
# Far populations are drawn with errors this many times larger, but no larger than the prior's.
_FAR_PAIRS, _FAR_ERRORS = 6, 5


class GoodnessOfFit(NamedTuple):
    """The test of the fitted family against the data."""

    chi2: Float[Array, ""]
    dof: Float[Array, ""]
    p_value: Float[Array, ""]
    residuals: Float[Array, " m"]
    converged: Bool[Array, ""]


class Population(Uncertain):
    """The result of `fit_population`, with every method of `Distribution`.

    `prior` is the learnt reference measure, a normal law or a mixture of them. `data` is the
    summary that was fitted, with any estimated noise filled in.
    """

    ensemble: Ensemble
    data: Summary
    correction: MomentFit | None
    """`reweighting` without its ensemble, which is this one."""
    solutions: tuple[Candidate, ...]
    scores: Float[Array, "nodes varying"]
    """The standard normal points from which the nodes were made."""
    subjects: Float[Array, ""]
    limits: Quantities
    verdict: GoodnessOfFit
    labels: tuple[str, ...] = eqx.field(static=True)
    """What each of the `residuals` is."""
    observables: tuple[str, ...] = eqx.field(static=True)
    """Those whose noise was estimated."""
    findings: tuple[str, ...] = eqx.field(static=True)

    @property
    def _lost_nodes(self) -> bool:
        """Whether the model may have failed on part of the learnt reference."""
        return is_traced(self.dropped_mass) or float(self.dropped_mass) > 0

    @property
    def reweighting(self) -> MomentFit | None:
        """The moment fit that corrects the learnt reference, or None if none was needed."""
        if self.correction is None:
            return None
        return dataclasses.replace(self.correction, ensemble=self.ensemble)

    @property
    def weights(self) -> Float[Array, " n"]:
        """The probability of each node."""
        return (self.reweighting or self.ensemble).weights

    @property
    def components(self) -> int:
        """The number of subpopulations."""
        return self.solutions[0].family.components

    @property
    def chi2(self) -> Float[Array, ""]:
        """The misfit of the learnt reference, before any reweighting."""
        return self.verdict.chi2

    @property
    def p_value(self) -> Float[Array, ""]:
        """The chance of a χ² this large, were the learnt reference the truth."""
        return self.verdict.p_value

    @property
    def residuals(self) -> Float[Array, " m"]:
        """Each statistic under the learnt reference less the measured one, in standard errors."""
        return self.verdict.residuals

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether the search ended at a population that fits the data, reweighted if need be."""
        return self.verdict.converged

    @property
    def doubts(self) -> tuple[str, ...]:
        return self.findings

    @property
    def measured_readouts(self) -> dict[int, Readout]:
        return self.data.readouts

    def table(self, level: float = 0.9) -> "pd.DataFrame":
        """Each input's typical value and spread, with confidence intervals.

        The typical value is the median. The spread is the SD of log x for a log-scaled input, and
        of x otherwise. The columns are `typical`, `typical_low`, `typical_high`, `spread`,
        `spread_low` and `spread_high`.
        """
        limits = self.limits
        return _frame(self.names, "input", level, typical=limits.typical, spread=limits.spread)

    def correlations(self, level: float = 0.9) -> "pd.DataFrame":
        """The correlation of each pair of inputs that vary, on the scales of their spreads."""
        varying = [n for n, fixed in zip(self.names, self.prior.fixed, strict=True) if not fixed]
        pairs = [(a, b) for index, a in enumerate(varying) for b in varying[index + 1 :]]
        return _frame(pairs, ["input", "other"], level, correlation=self.limits.correlation)

    def subpopulations(self, level: float = 0.9) -> "pd.DataFrame":
        """Each component's share, and each input's typical value and spread within it.

        Rows are indexed by component, largest first, and by input.
        """
        limits, order = self.limits, np.argsort(-np.asarray(self.limits.share)[MIDDLE])
        return _frame(
            [(rank, name) for rank in range(self.components) for name in self.names],
            ["component", "input"],
            level,
            share=np.repeat(np.asarray(limits.share)[:, order], self.dim, 1),
            typical=np.asarray(limits.typical_within)[:, order],
            spread=np.asarray(limits.spread_within)[:, order],
        )

    def noise(self, level: float = 0.9) -> "pd.DataFrame":
        """Each observable's estimated `noise` and `relative_noise`. Empty if you stated them."""
        additive, relative = np.moveaxis(np.asarray(self.limits.noise), 1, 0)
        return _frame(
            self.observables, "observable", level, noise=additive, relative_noise=relative
        )

    def ratio(self, x: Rows) -> Float[Array, " n"]:
        if self.reweighting is not None:
            return self.reweighting.ratio(x)
        if not self._lost_nodes:
            return jnp.ones(len(x), x.dtype)
        if self.ensemble.model is None:
            raise ValueError("This needs to find where the model fails. Pass `model=` to `load`.")
        return evaluate(self.ensemble.model, x)[1].astype(x.dtype) / (1 - self.dropped_mass)

    def _sample(self, key: PRNGKeyArray, n: int) -> Rows:
        if self.reweighting is None and self._lost_nodes:
            return super()._sample(key, n)
        return (self.reweighting or self.prior).sample(key, n)

    def nudged(self, level: float) -> list[Nudged]:
        found, nodes = [], min(len(self.scores), _NUDGED_NODES)
        for solution in self.solutions:
            errors = float(reach(_score(level), solution.excess, self.subjects))
            if np.isfinite(errors):
                x, weights, roots = _nudge(solution, self.scores[:nodes])
                ratios = self._node_ratios[: x.shape[1]] if not found else 1
                found.append(Nudged(x, weights * ratios, errors * roots))
        return found

    def _report(self) -> Report:
        kinds = f"{self.components} subpopulations" if self.components > 1 else "One population"
        headline = (
            f"{kinds} fitted to {len(self.labels)} statistics: χ² = {float(self.chi2):.4g}, "
            f"p = {float(self.p_value):.2g}. Intervals are 90%."
        )
        shown: list[Any] = [self.table()]
        if (correlations := self.correlations()).size:
            clear = correlations.correlation_low * correlations.correlation_high > 0
            shown.append(correlations if len(correlations) <= 6 else correlations[clear])
        shown += [self.subpopulations()] * (self.components > 1) + [self.noise()]
        tables = [_as_text(frame) for frame in shown if len(frame)]
        return Report(headline, tables, [*self.findings, *self.data.notes])


def _score(level: Any) -> float:
    level = float(as_scalar(level, "level"))
    if not 0 < level <= MOST_LEVEL + 1e-7:
        raise ValueError(f"`level` must be above 0 and at most {MOST_LEVEL}, but is {level:g}.")
    return float(ndtri((1 + level) / 2))


def _frame(rows: Any, heading: Any, level: Any, **limits: Any) -> "pd.DataFrame":
    import pandas as pd  # Slow to import.

    score, columns = _score(level), {}
    for name, curves in limits.items():
        curves = np.asarray(curves, float).reshape(len(SCORES), -1).T
        for suffix, at in (("", 0), ("_low", -score), ("_high", score)):
            columns[name + suffix] = np.array([np.interp(at, SCORES, curve) for curve in curves])
    if isinstance(heading, str):
        return pd.DataFrame(columns, index=pd.Index(list(rows), name=heading))
    return pd.DataFrame(columns, index=pd.MultiIndex.from_tuples(rows, names=heading))


def _as_text(frame: "pd.DataFrame") -> TextTable:
    """Each estimate beside its interval."""
    header = [", ".join(map(str, frame.index.names))]
    header += [text for name in frame.columns[::3] for text in (str(name), "interval")]
    rows = []
    for label, numbers in zip(frame.index, frame.to_numpy(), strict=True):
        cells = [", ".join(map(str, label)) if isinstance(label, tuple) else str(label)]
        for value, low, high in numbers.reshape(-1, 3):
            # Enough digits to tell the limits apart.
            digits = int(
                np.clip(2 + np.log10((abs(value) + 1e-300) / (high - low or np.inf) + 1), 3, 9)
            )
            interval = f"{low:.{digits}g} to {high:.{digits}g}" if high > low else "-"
            cells += [f"{value:.{digits}g}", interval]
        rows.append(cells)
    return TextTable(header, rows)


def _nudge(solution: Candidate, z: Any) -> tuple[Any, Any, Any]:
    """The fields of a `Nudged` for one standard error, along the principal axes of cov φ."""
    family, phi, roots = solution.family, solution.phi, np.asarray(solution.roots)
    axes, errors, _ = np.linalg.svd(np.hstack(list(roots)), full_matrices=False)
    # Steps are long enough to average over many nodes, and short enough to stay linear. A trial
    # step of a tenth of an error shows how far the nodes move, in spreads.
    y, trial = family.nodes(phi, z[:64])[0], errors / 10
    moves = family.nodes(phi + (axes * trial).T, z[:64])[0] - y
    sizes = np.sqrt(np.mean(moves**2, 1)) / np.where(np.ptp(y, 0) > 0, y.std(0), 1)
    lengths = np.minimum(trial * _NUDGE / np.maximum(sizes.max(1), 1e-20), _NUDGE)
    steps = (axes * lengths).T
    draws = np.random.default_rng(0).normal(size=(_FAR_PAIRS, len(errors)))
    far = (draws * np.minimum(_FAR_ERRORS * errors, 1)) @ axes.T
    y, weights = family.nodes(phi + np.vstack([0 * phi, steps, -steps, far, -far]), z)
    return family.coordinates.to_x(y), weights, axes.T @ roots / (2 * lengths[:, None])
