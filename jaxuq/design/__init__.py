"""Choosing what to measure."""

from jaxuq.design.jacobians import jacobians
from jaxuq.design.measures import scaling, skewness
from jaxuq.design.select import Selection, select_qois

__all__ = ["Selection", "jacobians", "scaling", "select_qois", "skewness"]
