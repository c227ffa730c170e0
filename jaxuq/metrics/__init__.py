"""Distances between measures."""

from jaxuq.metrics.densities import hellinger, total_variation
from jaxuq.metrics.outputs import output_density
from jaxuq.metrics.point_sets import discrepancy, prokhorov
from jaxuq.metrics.points import evaluation_points
from jaxuq.metrics.stopping import double_until_stable

__all__ = [
    "discrepancy",
    "double_until_stable",
    "evaluation_points",
    "hellinger",
    "output_density",
    "prokhorov",
    "total_variation",
]
