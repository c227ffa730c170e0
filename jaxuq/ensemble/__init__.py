"""Nodes of a prior, pushed through a model."""

from jaxuq.ensemble.cubature import cubature
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.ensemble.push_forward import push_forward

__all__ = ["Ensemble", "cubature", "push_forward"]
