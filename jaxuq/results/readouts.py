"""Name a result's outputs, from its model or else from its data."""

import jax

from jaxuq.models.base import as_model
from jaxuq.models.readouts import Readout
from jaxuq.results.distribution import Distribution


def readouts_of(result: Distribution) -> dict[int, Readout]:
    """The outputs that the model or the data can name, by position."""
    ensemble, measured = result.ensemble, result.measured_readouts
    x = jax.ShapeDtypeStruct(ensemble.x.shape[1:], ensemble.x.dtype)
    table = None if ensemble.model is None else as_model(ensemble.model).readouts(x)
    if table is None or len(table.names) != ensemble.u.shape[1]:
        return measured
    rows = table.rows()
    # A model with one observable need not name it, and the table's heading then does.
    names = {rows[index].arm: row.name for index, row in measured.items()}
    return {i: row._replace(name=row.name or names.get(row.arm)) for i, row in enumerate(rows)}
