"""Where inputs may lie, and how nodes are drawn there."""

from jaxuq.priors.ball import Ball
from jaxuq.priors.base import Prior
from jaxuq.priors.box import Box, LogBox
from jaxuq.priors.normal import LogNormal, Normal
from jaxuq.priors.product import Product

__all__ = ["Ball", "Box", "LogBox", "LogNormal", "Normal", "Prior", "Product"]
