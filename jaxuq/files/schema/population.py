"""Learnt references, and the results of `fit_population`."""

from functools import partial

from jaxuq.files.schema.fields import Entry, Fields
from jaxuq.files.stand_ins import UnsavedPrior
from jaxuq.population.intervals import Quantities
from jaxuq.population.learnt import Candidate, Learnt
from jaxuq.population.result import GoodnessOfFit, Population
from jaxuq.reference.coordinates import Coordinates
from jaxuq.reference.estimator import Inferred
from jaxuq.reference.family import Family
from jaxuq.reference.weighting import Reference

# A narrow population in a wide prior needs float64, whatever JAX's precision is.
_exact = partial(Entry, numpy=True)

KINDS = {
    "Family": Fields(
        Family,
        coordinates=Fields(
            Coordinates,
            logged=_exact("log_scaled"),
            centre=_exact("centre"),
            scale=_exact("scale"),
            lower=_exact("lower"),
            upper=_exact("upper"),
            factor=_exact("prior_factor"),
            template=_exact("fixed_values"),
            free="free",
        ),
        varying="varying",
        components="components",
        correlated="correlated",
        shaped="shaped",
        pooled="pooled",
        assays="assays",
    ),
    "Reference": Fields(
        Reference,
        family="family",
        estimate=Fields(
            Inferred,
            phi="parameters",
            roots="covariance_roots",
            noise_roots="noise_roots",
            residuals="residuals",
            chi2="chi2",
            dof="dof",
            p_value="p_value",
            cost="cost",
            converged="converged",
        ),
        log_mass="log_mass",
        fits="fits",
    ),
    "Learnt": Fields(
        Learnt,
        prior=Entry("prior", stand_in=UnsavedPrior.of),
        family="family",
        phi=_exact("parameters"),
        mass=_exact("mass"),
    ),
    "Candidate": Fields(
        Candidate,
        family="family",
        phi=_exact("parameters"),
        roots=_exact("covariance_roots"),
        excess=_exact("excess"),
    ),
    "Population": Fields(
        Population,
        ensemble="ensemble",
        data="data",
        correction="reweighting",
        solutions="solutions",
        scores=_exact("scores"),
        subjects=_exact("subjects"),
        limits=Fields(
            Quantities,
            typical=_exact("limits.typical"),
            spread=_exact("limits.spread"),
            correlation=_exact("limits.correlation"),
            share=_exact("limits.share"),
            typical_within=_exact("limits.typical_within"),
            spread_within=_exact("limits.spread_within"),
            noise=_exact("limits.noise"),
        ),
        verdict=Fields(
            GoodnessOfFit,
            chi2=_exact("chi2"),
            dof=_exact("dof"),
            p_value=_exact("p_value"),
            residuals=_exact("residuals"),
            converged=_exact("converged"),
        ),
        labels="labels",
        observables="observables",
        findings="doubts",
    ),
}
