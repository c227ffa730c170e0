"""Infer the distribution of a model's inputs from measurements of a population."""

import importlib
from typing import TYPE_CHECKING

from jaxuq.data.read import read_measurements
from jaxuq.data.summary import Summary
from jaxuq.design import Selection, jacobians, scaling, select_qois, skewness
from jaxuq.emulator.model import Emulator, emulate
from jaxuq.engines.rodas5p import Rodas5P
from jaxuq.engines.status import SolveStatus
from jaxuq.ensemble import Ensemble, cubature, push_forward
from jaxuq.files import load, save
from jaxuq.inversion import DensityRatio, Inversion, density_ratio, invert
from jaxuq.inversion.kernel_density import KernelDensity
from jaxuq.metrics import (
    discrepancy,
    double_until_stable,
    evaluation_points,
    hellinger,
    output_density,
    prokhorov,
    total_variation,
)
from jaxuq.metrics.densities import Estimate
from jaxuq.metrics.points import EvaluationPoints, Weighed
from jaxuq.metrics.stopping import Convergence
from jaxuq.models.base import Model
from jaxuq.models.events import Bolus, Infusion, Switch, When
from jaxuq.models.labelled import Arms, Labelled
from jaxuq.models.ode import ODEModel
from jaxuq.models.reactions import ReactionNetwork
from jaxuq.models.sbml.reader import SBML, read_sbml
from jaxuq.models.steady import SteadyState
from jaxuq.moments import (
    L1,
    Bounds,
    Constraint,
    Covariance,
    FitError,
    Huber,
    InfeasibleError,
    Interval,
    Loss,
    MomentFit,
    Quadratic,
    Status,
    TargetESS,
    Within,
    bootstrap,
    expectation_range,
    fit_moments,
    fit_stochastic,
    haar_average,
    lam_path,
    moment_cost,
    monte_carlo_error,
    nesterov,
    newton,
    refine,
    sgd,
)
from jaxuq.moments.path import LamPath
from jaxuq.moments.result import DualVariables
from jaxuq.population.fit import fit_population
from jaxuq.population.result import Population
from jaxuq.priors import (
    Ball,
    Box,
    ConvexBody,
    External,
    LogBox,
    LogNormal,
    Mixture,
    Normal,
    Polytope,
    Prior,
    Product,
    Star,
    Truncated,
)
from jaxuq.results.distribution import Distribution, Marginal, Region
from jaxuq.results.export import virtual_population
from jaxuq.results.prediction import Prediction, Range, predict

if TYPE_CHECKING:
    from jaxuq import plot as plot

__all__ = [
    "Arms",
    "Ball",
    "Bolus",
    "Bounds",
    "Box",
    "Constraint",
    "Convergence",
    "ConvexBody",
    "Covariance",
    "DensityRatio",
    "Distribution",
    "DualVariables",
    "Emulator",
    "Ensemble",
    "Estimate",
    "EvaluationPoints",
    "External",
    "FitError",
    "Huber",
    "InfeasibleError",
    "Infusion",
    "Interval",
    "Inversion",
    "KernelDensity",
    "L1",
    "Labelled",
    "LamPath",
    "LogBox",
    "LogNormal",
    "Loss",
    "Marginal",
    "Mixture",
    "Model",
    "MomentFit",
    "Normal",
    "ODEModel",
    "Polytope",
    "Population",
    "Prediction",
    "Prior",
    "Product",
    "Quadratic",
    "Range",
    "ReactionNetwork",
    "Region",
    "Rodas5P",
    "SBML",
    "Selection",
    "SolveStatus",
    "Star",
    "Status",
    "SteadyState",
    "Summary",
    "Switch",
    "When",
    "TargetESS",
    "Truncated",
    "Weighed",
    "Within",
    "bootstrap",
    "cubature",
    "density_ratio",
    "discrepancy",
    "double_until_stable",
    "emulate",
    "evaluation_points",
    "expectation_range",
    "fit_moments",
    "fit_population",
    "fit_stochastic",
    "haar_average",
    "hellinger",
    "invert",
    "jacobians",
    "lam_path",
    "load",
    "moment_cost",
    "monte_carlo_error",
    "nesterov",
    "newton",
    "output_density",
    "predict",
    "prokhorov",
    "push_forward",
    "read_measurements",
    "read_sbml",
    "refine",
    "save",
    "scaling",
    "select_qois",
    "sgd",
    "skewness",
    "total_variation",
    "virtual_population",
]


def __getattr__(name: str) -> object:
    """Load `plot`, and Matplotlib with it, on first use."""
    if name == "plot":
        return importlib.import_module("jaxuq.plot")
    raise AttributeError(f"module 'jaxuq' has no attribute {name!r}")
