"""Inversions and density ratios."""

from jaxuq.files.schema.fields import Entry, Fields
from jaxuq.files.stand_ins import UnsavedPrior
from jaxuq.inversion.density_ratio import DensityRatio
from jaxuq.inversion.invert import Inversion
from jaxuq.inversion.kernel_density import KernelDensity

KINDS = {
    "Inversion": Fields(
        Inversion,
        ensemble="ensemble",
        weights="weights",
        lost_mass="lost_mass",
        exact_volumes="exact_volumes",
        gap=Entry("gap", default=None),
        noise_ratio=Entry("noise_ratio", default=None),
        observed=Entry("observed", default=None, stand_in=UnsavedPrior.of),
        noises=Entry("noises", default=None),
    ),
    "DensityRatio": Fields(
        DensityRatio,
        ensemble="ensemble",
        observed=Entry("observed", stand_in=UnsavedPrior.of),
        predicted="predicted",
        weights="weights",
        expected_ratio="expected_ratio",
        least_log_predicted="least_log_predicted",
        gap=Entry("gap", default=None),
    ),
    "KernelDensity": Fields(
        KernelDensity, centres="centres", weights="weights", factor="factor", mean="mean", std="std"
    ),
}
