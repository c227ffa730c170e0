"""Say in words how a fit went."""

import numpy as np

from jaxuq.data.matching import Row
from jaxuq.data.summary import Summary
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.moments.choose import Discrepancy, LamRule, most_chi2
from jaxuq.moments.kernel import Outcome
from jaxuq.moments.problem import Terms
from jaxuq.moments.status import Status
from jaxuq.reference.family import LOOSE_SPREAD
from jaxuq.reference.weighting import Reference
from jaxuq.results.distribution import Distribution
from jaxuq.results.readouts import readouts_of
from jaxuq.results.report import Report, TextTable, describe_inputs, effective_nodes, few_nodes

_MOST_NAMED = 5
_MOST_ROWS = 40
_REFINE = (
    "Use more nodes, or pass `throw=False` and give the fit to `refine`. For a Summary, "
    "`fit_population` draws the nodes that it needs."
)


def failure(terms: Terms, outcome: Outcome) -> str:
    """Why the status is not CONVERGED, and what to try."""
    status, labels = Status(int(outcome.status)), terms.target.labels
    residuals, violation = np.asarray(outcome.residuals), np.asarray(outcome.violation)
    if status == Status.INFEASIBLE:
        errors = np.asarray(terms.target.standard_errors)
        measured = np.where(violation[: terms.m] != 0, residuals * errors, 0)
        misses = np.concatenate([measured, violation[terms.m :]])
        outputs = (f"constrained output {index}" for index in range(misses.size - terms.m))
        aim = "the exact target" if terms.constraint is None else "the constraint with this target"
        return (
            f"No density on these nodes reaches {aim}. The least misfit possible is "
            f"{np.linalg.norm(misses):.4g}, with {_worst((*labels, *outputs), misses, '')}. "
            "Widen the prior, use more nodes, or allow a misfit with `lam` > 0 or `sigma`."
        )
    if status == Status.INCONSISTENT:
        return (
            f"No density on these nodes fits within the error bars: the least χ² is "
            f"{float(outcome.least_chi2):.4g} for {terms.m} averages, with "
            f"{_worst(labels, residuals, ' standard errors')}. Check the model, the prior's range "
            f"and the error bars, which `error_floor` widens. A narrow population may just lack "
            f"nodes. {_REFINE}"
        )
    if status == Status.COLLAPSED:
        ess = effective_nodes(outcome.weights)
        return f"Fitting within the error bars leaves {ess:.1f} effective nodes. {_REFINE}"
    if status == Status.MAX_STEPS:
        return (
            f"The fit did not converge in {int(outcome.steps)} steps; the duality gap is "
            f"{float(outcome.gap):.3g}. Raise `max_steps` or `lam`, or use `solver=newton()`."
        )
    if status == Status.IMPRECISE:
        return (
            "The fit did not converge: its rounding error is too large. A larger `lam` or a "
            "narrower prior lowers it. Only an eager call can work in float64 on float32 nodes."
        )
    return "`y` must be finite, and `lam` must not be negative or NaN."


def _worst(labels: tuple[str, ...], misses: np.ndarray, unit: str) -> str:
    order = np.argsort(-np.abs(misses))
    large = order[np.abs(misses[order]) >= 0.2 * np.abs(misses).max()]
    named = ", ".join(f"{labels[i]} off by {misses[i]:+.3g}{unit}" for i in large[:_MOST_NAMED])
    return named + f" and {len(large) - _MOST_NAMED} more" * (len(large) > _MOST_NAMED)


def doubts(
    ensemble: Ensemble,
    terms: Terms,
    rule: LamRule | None,
    outcome: Outcome,
    reference: Reference | None,
) -> tuple[str, ...]:
    of_inputs = describe_inputs(ensemble, outcome.weights)[1]
    return (*_doubts_of_solve(ensemble, terms, rule, outcome, reference), *of_inputs)


def _doubts_of_reference(ensemble: Ensemble, reference: Reference, outcome: Outcome) -> list[str]:
    free = np.array(ensemble.names)[list(reference.family.coordinates.free)]
    found = []
    if not reference.fits and int(outcome.status) == Status.CONVERGED:
        found.append(
            "No normal law on these nodes fits the data, so the nearest was reweighted. "
            "`fit_population` draws its own nodes, and can find subpopulations."
        )
    if (loose := free[reference.spread_errors() > LOOSE_SPREAD]).size:
        found.append(f"The data do not fix the spread of: {', '.join(loose)}. It may be zero.")
    return found


def _doubts_of_solve(
    ensemble: Ensemble,
    terms: Terms,
    rule: LamRule | None,
    outcome: Outcome,
    reference: Reference | None,
) -> list[str]:
    found = [] if int(outcome.status) == Status.CONVERGED else [failure(terms, outcome)]
    by_errors = isinstance(rule, Discrepancy)
    if reference is not None:
        found += _doubts_of_reference(ensemble, reference, outcome)
    elif rule is not None and np.isinf(outcome.lam) and terms.constraint is None:
        reason = "fits within the error bars" if by_errors else "has too few effective nodes"
        found.append(f"The prior already {reason}, so it is the answer, with λ = ∞.")
    judged = terms.target.sigma is not None and not by_errors and not found
    if judged and float(outcome.chi2) > most_chi2(terms):
        worst = _worst(terms.target.labels, np.asarray(outcome.residuals), " standard errors")
        found.append(f"At this λ the fit lies outside the error bars, with {worst}.")
    return found + few_nodes(ensemble, outcome.weights)


def describe(
    fit: Distribution,
    terms: Terms,
    rule: LamRule | None,
    outcome: Outcome,
    reference: Reference | None,
) -> Report:
    target, residuals = terms.target, np.asarray(outcome.residuals)
    measured, errors = np.asarray(target.y), np.asarray(target.standard_errors)
    shown = np.sort(np.argsort(-np.abs(residuals), kind="stable")[:_MOST_ROWS])
    labels, fitted = list(target.labels), measured + residuals * errors
    if target.statistics is None and target.A is None:
        for index, row in readouts_of(fit).items():
            labels[index] = Row(*row, "").label
    rows = [
        (labels[i], f"{measured[i]:.4g}", f"{fitted[i]:.4g}", f"{residuals[i]:+.3g}") for i in shown
    ]
    last = "residual" if target.sigma is None else "residual / s.e."
    first = "average" if len(shown) == terms.m else f"average (worst {len(shown)} of {terms.m})"
    misfit = f"misfit {np.linalg.norm(residuals):.4g}"
    if target.sigma is not None:
        misfit = f"χ² = {float(outcome.chi2):.4g}"
    chosen = " (chosen from the data)" * (rule is not None)
    chosen = chosen if reference is None else " about a learnt reference"
    headline = (
        f"Moment fit to {terms.m} averages: {Status(int(outcome.status)).name.lower()}, "
        f"λ = {float(outcome.lam):.3g}{chosen}, {misfit}, "
        f"effective sample size {effective_nodes(outcome.weights):,.0f} of {len(outcome.weights):,}"
    )
    inputs, notes = describe_inputs(fit.ensemble, outcome.weights)
    if isinstance(target.statistics, Summary):
        notes += target.statistics.notes
    tables = (inputs, TextTable((first, "measured", "fitted", last), rows))
    return Report(
        headline, tables, _doubts_of_solve(fit.ensemble, terms, rule, outcome, reference) + notes
    )
