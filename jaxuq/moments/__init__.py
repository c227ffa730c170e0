"""Fitting a density to measured averages."""

from jaxuq.moments.choose import TargetESS
from jaxuq.moments.constraints import Bounds, Constraint, Within
from jaxuq.moments.fit import FitError, InfeasibleError, fit_moments, moment_cost
from jaxuq.moments.haar import haar_average
from jaxuq.moments.losses import L1, Huber, Interval, Loss, Quadratic
from jaxuq.moments.optimisers import nesterov, newton, sgd
from jaxuq.moments.path import lam_path
from jaxuq.moments.refine import refine
from jaxuq.moments.resampling import bootstrap
from jaxuq.moments.result import MomentFit
from jaxuq.moments.status import Status
from jaxuq.moments.stochastic import fit_stochastic
from jaxuq.moments.target import Covariance
from jaxuq.moments.uncertainty import expectation_range, monte_carlo_error

__all__ = [
    "L1",
    "Bounds",
    "Constraint",
    "Covariance",
    "FitError",
    "Huber",
    "InfeasibleError",
    "Interval",
    "Loss",
    "MomentFit",
    "Quadratic",
    "Status",
    "TargetESS",
    "Within",
    "bootstrap",
    "expectation_range",
    "fit_moments",
    "fit_stochastic",
    "haar_average",
    "lam_path",
    "moment_cost",
    "monte_carlo_error",
    "nesterov",
    "newton",
    "refine",
    "sgd",
]
