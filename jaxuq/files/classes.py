"""The only classes that a file may hold, under the names that it gives them.

These names and the classes' fields are the file format. A released format never changes: to change
one, raise `FORMAT_VERSION` and teach `decode` to read the old layout.
"""

import dataclasses

from jaxuq.data.assay import Assay
from jaxuq.data.columns import Column
from jaxuq.data.matching import Row
from jaxuq.data.summary import Influence, Summary
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.files.stand_ins import UnsavedConstraint, UnsavedLoss, UnsavedModel, UnsavedPrior
from jaxuq.inversion.density_ratio import DensityRatio
from jaxuq.inversion.invert import Inversion
from jaxuq.inversion.kernel_density import KernelDensity
from jaxuq.models.labelled import Arms, Labelled
from jaxuq.moments.choose import Discrepancy, TargetESS
from jaxuq.moments.constraints import Bounds, Within
from jaxuq.moments.kernel import Outcome, Score
from jaxuq.moments.losses import L1, Huber, Interval, Quadratic
from jaxuq.moments.problem import Terms
from jaxuq.moments.regularisers import L2, Entropy
from jaxuq.moments.result import MomentFit
from jaxuq.moments.target import Covariance, Target
from jaxuq.priors import Ball, Box, LogBox, LogNormal, Mixture, Normal, Polytope, Product, Truncated
from jaxuq.priors.chart import Chart
from jaxuq.priors.convex import _Below, _Faces
from jaxuq.priors.star import Survey

FORMAT_VERSION = 1

_RESULTS = (Ensemble, MomentFit, Inversion, DensityRatio, KernelDensity, Labelled, Arms)
_PRIORS = (Ball, Box, LogBox, Normal, LogNormal, Product, Mixture, Truncated, Polytope)
_PRIOR_PARTS = (Chart, _Below, _Faces, Survey)
_FIT_PARTS = (Terms, Target, Covariance, Outcome, Score, Discrepancy, TargetESS, L2, Entropy)
_PENALTIES = (Quadratic, L1, Huber, Interval, Bounds, Within)
_DATA = (Summary, Assay, Influence, Column, Row)
_STAND_INS = (UnsavedPrior, UnsavedLoss, UnsavedConstraint, UnsavedModel)

CLASSES: dict[str, type] = {
    kind.__name__.lstrip("_"): kind
    for group in (_RESULTS, _PRIORS, _PRIOR_PARTS, _FIT_PARTS, _PENALTIES, _DATA, _STAND_INS)
    for kind in group
}


def fields_of(kind: type) -> dict[str, str]:
    """Each field's name in a file, with its attribute."""
    names = getattr(kind, "_fields", None) or [field.name for field in dataclasses.fields(kind)]
    return {name.lstrip("_"): name for name in names}
