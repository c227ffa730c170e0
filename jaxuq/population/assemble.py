"""Make a `Population` of fitted families: its nodes, any reweighting, and its intervals."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from jaxuq.data.summary import Summary
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.ensemble.push_forward import push_forward
from jaxuq.moments.fit import fit_moments
from jaxuq.moments.result import MomentFit
from jaxuq.population.doubts import left_open, misfit
from jaxuq.population.intervals import Quantities, limits_of
from jaxuq.population.learnt import Learnt
from jaxuq.population.result import GoodnessOfFit, Population
from jaxuq.population.solve import Fitted
from jaxuq.population.study import Study, allowed, standard_nodes
from jaxuq.reference.family import Family
from jaxuq.reference.measured import labelled, labels_of
from jaxuq.reference.statistics import Statistics

_NODES = 4096
_REMEDIES = (
    "Check the model and the prior's range. If the data are less exact than their counts imply, "
    "as they are when experiments differ, give an `error_floor` such as 0.05."
)


def assemble(study: Study, data: Summary, found: list[Fitted], key: PRNGKeyArray) -> Population:
    (family, estimate), statistics = found[0], study.statistics
    z = standard_nodes(key, _NODES, len(family.varying))
    y, weights = family.nodes(estimate.phi, z)
    x, assay = family.coordinates.to_x(y), statistics.noisy(family.split(estimate.phi).noise)
    on_support = np.asarray(weights) * np.asarray(allowed(study.prior, x))
    mass = np.asarray(on_support.sum())
    learnt = Learnt(study.prior, family, estimate.phi, mass)  # pyright: ignore[reportCallIssue]
    solved = push_forward(study.model, x, max_dropped=1, progress=False)
    ensemble = Ensemble(
        x,
        solved.u,
        on_support,
        prior=learnt,
        model=solved.model,
        max_dropped=1,
        backend=solved.backend,
    )
    guesses, data = data, data.with_noise(assay.noise, assay.relative_noise)

    estimate = estimate._replace(residuals=labelled(data, np.asarray(estimate.residuals)))
    labels, findings, reweighting, fits = labels_of(data, statistics), [], None, estimate.converged
    if not estimate.passes:
        reweighting = fit_moments(
            ensemble, _with_shares(data, statistics), reference="prior", throw=False
        )
        fits = reweighting.converged
        reweighting = reweighting if fits and reweighting.lam < np.inf else None
        findings.append(_of_failure(misfit(estimate, labels), bool(fits), reweighting))
    elif not fits:
        findings.append("The search for the population did not converge.")
    if float(ensemble.dropped_mass) > 0:
        share = 100 * float(ensemble.dropped_mass)
        findings.append(f"The model failed on {share:.2g}% of the population, which was dropped.")

    solutions = tuple(each.solution(found[0]) for each in found)
    subjects = _subjects(statistics)
    limits = limits_of(solutions, subjects)
    final = np.asarray((reweighting or ensemble).weights)
    if not np.allclose(final, weights, rtol=1e-6, atol=0):
        limits = _shifted(limits, family, y, weights, final)
    firsts = np.unique(np.asarray(statistics.observable), return_index=True)[1][: family.assays]
    converged: Any = np.asarray(fits)
    return Population(  # pyright: ignore[reportCallIssue]
        ensemble=ensemble,
        data=data,
        correction=reweighting and dataclasses.replace(reweighting, ensemble=None),
        solutions=solutions,
        scores=np.asarray(z),
        subjects=np.asarray(subjects),
        limits=_in_units(limits, family, guesses, firsts),
        verdict=GoodnessOfFit(
            estimate.chi2, estimate.dof, estimate.p_value, estimate.residuals, converged
        ),
        labels=tuple(labels),
        observables=tuple(study.observables[: family.assays]),
        findings=(*findings, *left_open(solutions, study.prior.names)),
    )


def _with_shares(data: Summary, statistics: Statistics) -> Summary:
    """The data, with the share of single readings above each edge among what is to be fitted."""
    published = sum(column.kind in ("quantile", "fraction") for column in data.columns)
    readouts, edges = (np.asarray(a)[published:] for a in (statistics.edge_of, statistics.edge))
    return data.with_fractions(readouts, edges) if edges.size else data


def _of_failure(misses: str, fits: bool, reweighting: MomentFit | None) -> str:
    if not fits:
        return f"No population fits the data: {misses}. {_REMEDIES}"
    done = "It was reweighted to fit" if reweighting else "No reweighting was needed for"
    return (
        f"The best near-normal population fails the test of fit: {misses}. {done} the data's own "
        f"error bars, and the intervals were widened. {_REMEDIES}"
    )


def _subjects(statistics: Statistics) -> float:
    """About how many individuals there were; the fewer, if the design is not known."""
    size = statistics.mean.size
    shared_with = np.asarray(statistics.overlaps)[-1, :size, :size].sum(1)
    return float(np.sum(np.asarray(statistics.count)[:size] / shared_with))


def _shifted(limits: Quantities, family: Family, y: Any, before: Any, after: Any) -> Quantities:
    """Move the whole population's limits by as much as other weights move its estimates."""
    size = len(family.varying)

    def described(weights: Any) -> tuple[np.ndarray, ...]:
        covariance = np.cov(y[:, family.varying].T, aweights=weights, ddof=0).reshape(size, size)
        sd = np.sqrt(np.diag(covariance))
        correlation = (covariance / sd / sd[:, None])[np.triu_indices(size, 1)]
        median = np.quantile(y, 0.5, axis=0, weights=weights, method="inverted_cdf")
        return median, sd, np.arctanh(correlation)

    (median, sd, correlation), (new_median, new_sd, new_correlation) = map(
        described, (before, after)
    )
    return limits._replace(
        typical=limits.typical + new_median - median,
        spread=limits.spread * new_sd / sd,
        correlation=np.tanh(np.arctanh(limits.correlation) + new_correlation - correlation),
    )


def _in_units(
    limits: Quantities, family: Family, guesses: Summary, firsts: np.ndarray
) -> Quantities:
    """From y to the inputs' own units, with an entry for every input, shared and fixed ones too."""
    coordinates, varying = family.coordinates, list(family.varying)

    def values(y: np.ndarray) -> np.ndarray:
        return np.asarray(coordinates.to_x(np.clip(y, coordinates.lower, coordinates.upper)))

    def spreads(of_varying: np.ndarray) -> np.ndarray:
        full = np.zeros((*of_varying.shape[:-1], coordinates.template.size))
        scale = np.asarray(coordinates.scale)[varying]
        # No distribution within the bounds is wider than half their distance.
        widest = (np.asarray(coordinates.upper) - np.asarray(coordinates.lower))[varying] / 2
        full[..., np.array(coordinates.free)[varying]] = np.minimum(of_varying, widest) * scale
        return full

    assay = guesses.assay
    return limits._replace(
        typical=values(limits.typical),
        spread=spreads(limits.spread),
        typical_within=values(limits.typical_within),
        spread_within=spreads(limits.spread_within),
        noise=limits.noise * np.array([assay.noise, assay.relative_noise])[:, firsts],
    )
