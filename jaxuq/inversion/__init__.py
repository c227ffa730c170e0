"""Inverting an observed distribution of outputs."""

from jaxuq.inversion.density_ratio import DensityRatio, density_ratio
from jaxuq.inversion.invert import Inversion, invert

__all__ = ["DensityRatio", "Inversion", "density_ratio", "invert"]
