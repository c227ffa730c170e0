"""Where inputs may lie, and how nodes are drawn there."""

from jaxuq.priors.ball import Ball
from jaxuq.priors.base import Prior
from jaxuq.priors.box import Box, LogBox
from jaxuq.priors.convex import ConvexBody, Polytope
from jaxuq.priors.external import External
from jaxuq.priors.mixture import Mixture
from jaxuq.priors.normal import LogNormal, Normal
from jaxuq.priors.product import Product
from jaxuq.priors.star import Star
from jaxuq.priors.truncated import Truncated

__all__ = [
    "Ball",
    "Box",
    "ConvexBody",
    "External",
    "LogBox",
    "LogNormal",
    "Mixture",
    "Normal",
    "Polytope",
    "Prior",
    "Product",
    "Star",
    "Truncated",
]
