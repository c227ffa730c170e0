"""A result as a table of individuals."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxuq._checks import as_count, as_key, require_eager, require_fits
from jaxuq.ensemble.evaluate import evaluate
from jaxuq.models.readouts import Readout
from jaxuq.results.distribution import Distribution
from jaxuq.results.readouts import readouts_of

if TYPE_CHECKING:
    import pandas as pd


def virtual_population(
    result: Distribution, n: Any = None, *, key: PRNGKeyArray | None = None, fresh: bool = False
) -> "pd.DataFrame":
    """A DataFrame with a row for each individual: its inputs, then its outputs. Eager only.

    Args:
        result: A fit or an inversion.
        n: How many equally likely individuals to draw, with `key`. Without it, the rows are all
            the nodes that carry weight, and a last column gives each one's `probability`.
        fresh: Draw new individuals and solve the model for them. Otherwise they are nodes, which
            may repeat.
    """
    import pandas as pd  # Slow to import.

    if not isinstance(result, Distribution):
        raise TypeError(f"`result` must be a fit or an inversion, not a {type(result).__name__}.")
    require_eager("virtual_population", result)
    if result.weights.ndim > 1:
        raise ValueError("`result` is a batch of results from `vmap`: export one at a time.")
    ensemble, readouts = result.ensemble, readouts_of(result)
    names: list[str] = []
    for name in result.names:
        names.append(_safe_heading(name, names))
    for index in range(ensemble.u.shape[1]):
        names.append(_safe_heading(_heading(readouts.get(index, Readout()), index), names))
    if n is None:
        if fresh or key is not None:
            raise ValueError("`key` and `fresh` are for drawing individuals: give `n` too.")
        kept = np.asarray(result.weights) > 0
        columns = [np.asarray(part)[kept] for part in (ensemble.x, ensemble.u, result.weights)]
        names.append(_safe_heading("probability", names))
    else:
        n = as_count(n, "n")
        require_fits((n, len(names)), "n")
        columns = (_fresh if fresh else _resampled)(result, as_key(key), n)
    return pd.DataFrame(np.column_stack(columns), columns=pd.Index(names))


def _resampled(result: Distribution, key: PRNGKeyArray, n: int) -> list[np.ndarray]:
    nodes = np.asarray(jax.random.choice(key, len(result.weights), (n,), p=result.weights))
    return [np.asarray(result.ensemble.x)[nodes], np.asarray(result.ensemble.u)[nodes]]


def _fresh(result: Distribution, key: PRNGKeyArray, n: int) -> list[np.ndarray]:
    if result.ensemble.model is None:
        raise ValueError("`fresh` needs the model: pass `model=` to `Ensemble` or `load`.")
    x = result.sample(key, n)
    u, ok = map(np.asarray, evaluate(result.ensemble.model, x))
    return [np.asarray(x), np.where(ok[:, None], u, np.nan)]


def _heading(readout: Readout, index: int) -> str:
    arm, time, name = readout
    name = name or (f"u{index}" if time is None and arm is None else "output")
    return name + ("" if time is None else f" at t = {time:g}") + (f" in {arm}" if arm else "")


def _safe_heading(name: str, taken: list[str]) -> str:
    """A heading that is not taken, and that a spreadsheet will not run as a formula."""
    if name.lstrip().startswith(("=", "+", "-", "@")):
        name = "'" + name
    while name in taken:
        name += "_"
    return name
