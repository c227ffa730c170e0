"""Name a result's outputs, from its model or else from its data."""

import jax

from jaxuq.models.base import ModelLike, as_model
from jaxuq.models.readouts import Readout
from jaxuq.results.distribution import Distribution


def readouts_of(
    result: Distribution, model: ModelLike | None = None, q: int = 0
) -> dict[int, Readout]:
    """The outputs that can be named, by position: the result's, or the `q` of another `model`."""
    ensemble, measured = result.ensemble, {}
    if model is None:
        model, q, measured = ensemble.model, ensemble.u.shape[1], result.measured_readouts
    x = jax.ShapeDtypeStruct(ensemble.x.shape[1:], ensemble.x.dtype)
    table = None if model is None else as_model(model).readouts(x)
    if table is None or len(table.names) != q:
        return measured
    rows = table.rows()
    # A model with one observable need not name it, and the table's heading then does.
    names = {rows[index].arm: row.name for index, row in measured.items()}
    return {i: row._replace(name=row.name or names.get(row.arm)) for i, row in enumerate(rows)}
