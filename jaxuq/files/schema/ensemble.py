"""Ensembles, and the labels of their models."""

from jaxuq._jax import Packed
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.files.schema.fields import Entry, Fields
from jaxuq.files.stand_ins import UnsavedModel, UnsavedPrior
from jaxuq.models.base import Function, as_model
from jaxuq.models.labelled import Arms, Labelled, Selected

KINDS = {
    "Ensemble": Fields(
        Ensemble,
        x="x",
        u="u",
        weights="weights",
        prior=Entry("prior", stand_in=UnsavedPrior.of),
        _model=Entry("model", save=Packed.unpack, load=Packed, stand_in=UnsavedModel.of),
        backend="backend",
        ok="ok",
        dropped_mass="dropped_mass",
    ),
    "Labelled": Fields(
        Labelled, function="function", ts=Entry("ts", numpy=True), observables="observables"
    ),
    "Arms": Fields(Arms, models="models", keys="keys"),
    "Selected": Fields(
        Selected,
        model=Entry(
            "model",
            save=lambda model: model.function if isinstance(model, Function) else model,
            load=as_model,
        ),
        columns="outputs",
        among=Entry("among", default=None),
    ),
    "UnsavedModel": Fields(UnsavedModel, kind="kind", argument="argument"),
}
