"""Emulators, which unlike other models hold no code."""

from jaxuq.emulator.model import Domain, Emulator
from jaxuq.files.schema.fields import Entry, Fields
from jaxuq.models.readouts import Readout

KINDS = {
    "Emulator": Fields(
        Emulator,
        domain=Fields(Domain, lower="lower", upper="upper", logged="log_scaled"),
        degrees="degrees",
        factors="factors",
        coefficients="coefficients",
        knees="knees",
        outputs="outputs",
        residuals="residuals",
        succeeded="succeeded",
        failed="failed",
        highest="highest_degree",
        names="names",
        rows=Entry(
            "readouts",
            save=lambda rows: rows and tuple(map(tuple, rows)),
            load=lambda rows: rows and tuple(map(Readout._make, rows)),
        ),
    )
}
