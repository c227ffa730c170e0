"""Moment fits: the arguments of `fit_moments`, then what it found."""

import jax
import numpy as np

from jaxuq.files.schema.fields import Entry, Fields
from jaxuq.files.stand_ins import UnsavedConstraint, UnsavedLoss
from jaxuq.moments.arguments import as_settings
from jaxuq.moments.choose import Discrepancy, TargetESS
from jaxuq.moments.constraints import Bounds, Within
from jaxuq.moments.kernel import Outcome, Score
from jaxuq.moments.losses import L1, Huber, Interval, Quadratic
from jaxuq.moments.optimisers import BUILT_IN, BuiltIn, Settings
from jaxuq.moments.problem import Terms
from jaxuq.moments.regularisers import L2, Entropy
from jaxuq.moments.result import MomentFit
from jaxuq.moments.status import Status
from jaxuq.moments.target import Covariance, Target

# A file gives a status as its position here, whatever number `Status` has for it. Only append.
STATUSES = [
    "CONVERGED",
    "MAX_STEPS",
    "IMPRECISE",
    "INFEASIBLE",
    "INCONSISTENT",
    "COLLAPSED",
    "INVALID",
]
_NUMBERS = np.array([Status[name] for name in STATUSES], np.int32)
_STATUS = Entry(
    "outcome.status",
    save=lambda status: np.asarray(np.argmax(np.asarray(status)[..., None] == _NUMBERS, -1)),
    load=lambda position: jax.device_put(_NUMBERS[position]),
    numpy=True,
)
_REGULARISER = Entry(
    "regulariser",
    save=lambda regulariser: {L2: "l2", Entropy: "entropy"}[type(regulariser)],
    load=lambda name: {"l2": L2, "entropy": Entropy}[name](),
)
_THEN_NEWTON = ", then newton"


def _describe(settings: Settings) -> tuple | None:
    """A built-in solver's name, step limit and arguments. Any other opens as Newton."""
    solver = settings.solver
    if not isinstance(solver, BuiltIn) or settings == as_settings(None, None):
        return None
    return solver.name + _THEN_NEWTON * settings.then_newton, settings.max_steps, *solver.arguments


def _rebuild(description: tuple | None) -> Settings:
    name, max_steps, *arguments = description or ("newton", None)
    settings = as_settings(BUILT_IN[name.removesuffix(_THEN_NEWTON)](*arguments), max_steps)
    return settings._replace(then_newton=name.endswith(_THEN_NEWTON))


_BOUNDS = Fields(Bounds, lower="lower", upper="upper")

KINDS = {
    "MomentFit": Fields(
        MomentFit,
        ensemble="ensemble",
        terms=Fields(
            Terms,
            target=Fields(Target, y="y", sigma="sigma", A="A", statistics="data"),
            loss=Entry("loss", stand_in=UnsavedLoss.of),
            constraint=Entry("constraint", stand_in=UnsavedConstraint.of),
            regulariser=_REGULARISER,
        ),
        rule="rule",
        reference=Entry("reference", default=None),
        settings=Entry("solver", default=None, save=_describe, load=_rebuild),
        outcome=Fields(
            Outcome,
            weights="outcome.weights",
            lam="outcome.lam",
            predicted="outcome.predicted",
            residuals="outcome.residuals",
            violation="outcome.violation",
            chi2="outcome.chi2",
            least_chi2="outcome.least_chi2",
            objective="outcome.objective",
            gap="outcome.duality_gap",
            status=_STATUS,
            steps="outcome.steps",
            score=Fields(
                Score,
                centre="dual.centre",
                level="dual.level",
                slopes="dual.slopes",
                idle="dual.idle",
            ),
        ),
    ),
    "Covariance": Fields(Covariance, mean="mean", cov="cov", of="of"),
    "Discrepancy": Fields(Discrepancy, learnt=Entry("learnt", default=False)),
    "TargetESS": Fields(TargetESS, ess="ess"),
    "Quadratic": Fields(Quadratic),
    "L1": Fields(L1),
    "Huber": Fields(Huber, delta="delta"),
    "Interval": Fields(Interval, bounds=_BOUNDS),
    "Bounds": _BOUNDS,
    "Within": Fields(Within, centre="centre", radius="radius"),
    "UnsavedLoss": Fields(UnsavedLoss, kind="kind", argument="argument"),
    "UnsavedConstraint": Fields(UnsavedConstraint, kind="kind", argument="argument"),
}
