"""The priors: their constructors' arguments, then whatever they estimate from draws."""

from jaxuq._jax import Packed
from jaxuq.files.schema.fields import Entry, Fields
from jaxuq.files.stand_ins import UnsavedPrior
from jaxuq.priors import Ball, Box, LogBox, LogNormal, Mixture, Normal, Polytope, Product, Truncated
from jaxuq.priors.chart import Chart
from jaxuq.priors.convex import _Below, _Faces
from jaxuq.priors.fixed import Fixed
from jaxuq.priors.star import Survey

_NORMAL = Fields(Normal, loc="loc", scale="scale", names="names")

KINDS = {
    "Box": Fields(Box, lower="lower", upper="upper", names="names"),
    "LogBox": Fields(LogBox, lower="lower", upper="upper", names="names"),
    "Normal": _NORMAL,
    "LogNormal": Fields(LogNormal, logarithm=_NORMAL),
    "Ball": Fields(Ball, radius="radius", p="p", positive="positive", names="names"),
    "Fixed": Fields(Fixed, value="value"),
    "Product": Fields(Product, parts="parts", names="names"),
    "Mixture": Fields(
        Mixture,
        parts="parts",
        weights="weights",
        names="names",
        chart=Fields(
            Chart, lower="lower", upper="upper", log="log", centre="centre", scale="scale"
        ),
    ),
    "Truncated": Fields(
        Truncated,
        parent="prior",
        lower="lower",
        upper="upper",
        _where=Entry(
            "where",
            save=lambda test: None if test is None else test.unpack(),
            load=lambda test: None if test is None else Packed(test),
        ),
        start="start",
        shares="width",
        acceptance="acceptance",
    ),
    "Polytope": Fields(
        Polytope,
        shape=Fields(_Faces, A="A", b="b", centre="centre", factor="factor"),
        names="names",
        survey=Fields(
            Survey, box="box", log_mean="log_mean", log_bound="log_bound", effective="effective"
        ),
        chains="chains",
        in_box="in_box",
    ),
    "HalfSpaces": Fields(_Below, A="A", b="b"),
    "UnsavedPrior": Fields(
        UnsavedPrior,
        kind="kind",
        argument="argument",
        names="names",
        lower="lower",
        upper="upper",
        log="log",
    ),
}
