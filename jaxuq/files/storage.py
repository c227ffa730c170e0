"""Save and load ensembles and results."""

from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxuq._checks import require_eager
from jaxuq.emulator.model import Emulator
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.ensemble.evaluate import evaluate
from jaxuq.files import archive
from jaxuq.files.decode import decode
from jaxuq.files.encode import Place, encode
from jaxuq.files.schema import KIND_OF_CLASS, KINDS
from jaxuq.files.stand_ins import NOT_GIVEN, Unsaved, unwrapped
from jaxuq.files.upgrade import from_version_1
from jaxuq.models.base import ModelLike, as_model
from jaxuq.models.labelled import Selected
from jaxuq.moments.constraints import Constraint
from jaxuq.moments.losses import Loss
from jaxuq.population.learnt import Learnt
from jaxuq.priors.base import Prior
from jaxuq.results.distribution import Distribution

_PROBES = 8
_SKIP = "If that is meant, pass `check=False`."


def save(path: str | PathLike[str], result: Ensemble | Distribution | Emulator) -> None:
    """Write an ensemble, a result or an emulator to one .npz file, atomically. Eager only.

    Every array is stored exactly, with the built-in priors, losses and constraints. Code is not:
    the model, and any part that holds a function or is of your own class. Give those to `load`.
    """
    path = archive.as_path(path)
    if not isinstance(result, Ensemble | Distribution | Emulator):
        raise TypeError(
            "`result` must be an Ensemble, a fit or an inversion, or an Emulator, not a "
            f"{type(result).__name__}."
        )
    require_eager("save", result)
    archive.write(path, *encode(result))


def load(
    path: str | PathLike[str],
    model: ModelLike | None = None,
    *,
    prior: Prior | None = None,
    observed: Prior | None = None,
    loss: Loss | None = None,
    constraint: Constraint | None = None,
    check: bool = True,
) -> Any:
    """Read what `save` wrote. Nothing in the file is imported, unpickled or run. Eager only.

    Statistics, `print` and `resample` need only the file. Whatever needs a part that was not
    stored raises an error that names the argument to pass here. With x64 off, float64 arrays are
    rounded to float32, as any argument would be.

    Args:
        model: The model that gave the outputs.
        prior, observed, loss, constraint: The parts that held a function or were of your own class.
        check: Whether to refuse a model that does not give the saved outputs at a few nodes, and
            any other part whose class, names or bounds are not those of the one saved.
    """
    path = archive.as_path(path)
    require_eager("load")
    if model is not None and not callable(model):
        raise TypeError(f"`model` must be a function of x, but is {model!r}.")
    model = unwrapped(model)  # The file says which of its outputs were selected.
    result = _open(path, NOT_GIVEN if model is None else model)
    if isinstance(result, Emulator):
        if any(part is not None for part in (model, prior, observed, loss, constraint)):
            raise ValueError(f"{path} holds an Emulator, which is whole: pass only `path`.")
        return result
    within = () if isinstance(result, Ensemble) else ("ensemble",)
    for place, kind, part in (
        ((*within, "prior"), Prior, prior),
        (("observed",), Prior, observed),
        (("loss",), Loss, loss),
        (("constraint",), Constraint, constraint),
    ):
        if part is not None:
            if isinstance(_entry_at(result, place), Learnt):
                place = (*place, "prior")
            _check_part(result, place, kind, part, check)
            result = _replaced(result, place, part)
    place = (*within, "model")
    if model is None:
        left_out = isinstance(unwrapped(_entry_at(result, place)), Unsaved)
        return _replaced(result, place, None) if left_out else result
    while isinstance(_entry_at(result, place), Selected):
        place = (*place, "model")
    result = _replaced(result, place, model)
    if check and as_model(model).runnable:
        _check_model(getattr(result, "ensemble", result), result.weights)
    return result


def _open(path: Path, model: ModelLike) -> Any:
    version, description, arrays = archive.read(path)
    try:
        if version == 1:
            description, arrays = from_version_1(description, arrays)
        result = decode(description, arrays, model)
        if not isinstance(getattr(result, "ensemble", result), Ensemble | Emulator):
            raise ValueError("it holds no ensemble")
    except OverflowError as error:
        raise ValueError(
            f"{path} holds numbers outside the range of float32: {error}. Turn on x64 to open it."
        ) from None
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        raise archive.damaged(path, error) from error
    return result


def _entry_at(result: Any, place: Place) -> Any:
    """The value at `place`, or None if there is no such entry."""
    for name in place:
        result = KINDS[KIND_OF_CLASS[type(result)]].split(result).get(name)
    return result


def _replaced(owner: Any, place: Place, value: Any) -> Any:
    """A copy of `owner` with another `value` at `place`."""
    if not place:
        return value
    fields = KINDS[KIND_OF_CLASS[type(owner)]]
    values = fields.split(owner)
    return fields.join(values | {place[0]: _replaced(values[place[0]], place[1:], value)})


def _check_part(result: Any, place: Place, kind: type, part: Any, same: bool) -> None:
    name, saved = place[-1], _entry_at(result, place)
    if not isinstance(part, kind):
        raise TypeError(f"`{name}` must be a {kind.__name__}, but is a {type(part).__name__}.")
    if saved is None:
        raise ValueError(f"`{name}` was given, but the saved {type(result).__name__} had none.")
    if isinstance(part, Prior) and part.dim != saved.dim:
        raise ValueError(f"`{name}` has {part.dim} inputs, but the one saved had {saved.dim}.")
    if not same:
        return
    was = saved.kind if issubclass(type(saved), Unsaved) else type(saved).__name__
    if type(part).__name__ != was:
        raise ValueError(f"`{name}` is a {type(part).__name__}, but a {was} was saved. {_SKIP}")
    if isinstance(part, Prior) and part.names != saved.names:
        raise ValueError(f"`{name}` names {part.names}, but {saved.names} were saved. {_SKIP}")
    if isinstance(part, Prior):
        new, old = np.array(part.bounds), np.array(saved.bounds)
        # Some priors estimate their bounds from draws.
        slack = 0.02 * np.nan_to_num(old[1] - old[0], posinf=0)
        if not np.isclose(new, old, rtol=1e-5, atol=slack).all():
            raise ValueError(
                f"`{name}` has the bounds {new.tolist()}, but {old.tolist()} were saved. {_SKIP}"
            )


def _check_model(ensemble: Ensemble, weights: Any) -> None:
    """Another model would give a wrong density without a sign, so try it where the weight is."""
    model: Any = ensemble.model
    x, u = (np.reshape(rows, (-1, rows.shape[-1])) for rows in (ensemble.x, ensemble.u))
    total = np.cumsum(np.nan_to_num(np.ravel(weights)), dtype=float)
    nodes = np.searchsorted(total, total[-1] * (np.arange(_PROBES) + 0.5) / _PROBES)
    try:
        found, ok = map(np.asarray, evaluate(model, jax.device_put(np.asarray(x)[nodes])))
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(f"`model` cannot run on the {x.shape[1]} saved inputs: {error}") from error
    saved = np.asarray(u)[nodes]
    if found.shape != saved.shape:
        raise ValueError(f"`model` has {found.shape[1]} outputs, but {u.shape[1]} were saved.")
    # Solvers and devices differ by their tolerances, also on an output that is all but zero.
    error = max(100 * ensemble.model_error, 1e-4)
    allowed = 0.01 * saved.std(0) + error * (np.abs(saved) + 1e-3 * np.abs(saved).max())
    found = np.where(ok[:, None], found, np.nan)
    for row, column in np.argwhere(~(np.abs(found - saved) <= allowed))[:1]:
        raise ValueError(
            f"`model` is not the one saved: at node {nodes[row]} its output {column} is "
            f"{found[row, column]:.6g}, but the file has {saved[row, column]:.6g}. To run the "
            f"population through another model, use `predict`. {_SKIP}"
        )
