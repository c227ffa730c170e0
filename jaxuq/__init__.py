"""Infer the distribution of a model's inputs from measurements of a population."""

from jaxuq.data import *
from jaxuq.design import *
from jaxuq.distribution import Distribution as Distribution
from jaxuq.ensemble import *
from jaxuq.files import *
from jaxuq.inversion import *
from jaxuq.metrics import *
from jaxuq.models import *
from jaxuq.moments import *
from jaxuq.prediction import predict as predict
from jaxuq.priors import *


def __getattr__(name: str) -> object:
    if name == "plot":
        import importlib

        return importlib.import_module("jaxuq.plot")
    raise AttributeError(f"module 'jaxuq' has no attribute {name!r}")
