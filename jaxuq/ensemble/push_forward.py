"""Draw nodes of a prior and run a model on them."""

import warnings
from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial
from os import PathLike
from typing import Any

import jax
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray

from jaxuq._checks import as_rows, is_traced, is_transformed, require_eager
from jaxuq.engines.batches import Backend
from jaxuq.engines.status import explain, tally
from jaxuq.ensemble.devices import draw, mesh_of, place
from jaxuq.ensemble.ensemble import Ensemble, as_share, too_many_dropped
from jaxuq.ensemble.evaluate import run
from jaxuq.ensemble.simulate import as_executor, simulate
from jaxuq.models.base import ModelLike, NotJaxError, as_model
from jaxuq.priors.base import Method, Prior

_IN_PYTHON = (
    "So it runs in Python, one node at a time. For speed, write it with `jax.numpy`, or pass an "
    "`executor` such as `ProcessPoolExecutor()`."
)


def push_forward(
    model: ModelLike,
    prior: Any,
    n: Any = None,
    *,
    key: PRNGKeyArray | None = None,
    method: Method = "sobol",
    max_dropped: float = 0.05,
    progress: bool | None = None,
    backend: Backend | None = None,
    devices: Sequence[Any] | None = None,
    executor: Executor | None = None,
    checkpoint: str | PathLike[str] | None = None,
) -> Ensemble:
    """Run `model` on `n` nodes of `prior`, or on an array of inputs given in its place.

    `model` is any JAX function of one input vector. The nodes are scrambled Sobol points, or
    independent draws if `method` is "monte_carlo". A node where the model fails gets weight zero,
    and losing more than `max_dropped` of the prior that way is an error that says why.

    Called eagerly, it uses every core and device, stops at Ctrl-C, and shows a bar on long runs
    unless `progress` says otherwise. It also works under `jit`, `vmap`, `grad` and `jacfwd`, on one
    device unless `devices` lists more.

    `backend` forces "diffrax" or "fused" for an `ODEModel`, also inside a function. By default the
    fused kernel runs if it can, and in an eager call if it also repays its compilation.

    With an `executor`, such as a process pool or a Dask client, `model` is a *simulator*: an
    ordinary Python function of a NumPy vector. It runs once at each node, and a run that raises
    is a failed node. Each finished run is added to the file `checkpoint`, and a later call skips
    the runs that this holds. By default the file is a temporary one, which an error or Ctrl-C
    leaves and names. A function that JAX cannot trace is a simulator too, run in this thread.
    """
    as_model(model)
    max_dropped = as_share(max_dropped)
    if backend not in (None, "diffrax", "fused"):
        raise ValueError(f'`backend` must be "diffrax", "fused" or None, but is {backend!r}.')
    executor = as_executor(executor)
    if is_simulator := executor is not None or checkpoint is not None:
        require_eager("push_forward(..., executor=, checkpoint=)", model, prior, key)
        if backend is not None or devices is not None:
            raise ValueError("`backend` and `devices` do not go with `executor` or `checkpoint`.")
    elif devices is None and jax.device_count() > 1 and not is_transformed(model, prior, key):
        devices = jax.devices()
    mesh = None if devices is None else mesh_of(devices)
    if isinstance(prior, Prior):
        nodes: Any = prior.nodes if mesh is None else partial(draw, prior, mesh=mesh)
        x = nodes(key, n, method=method)
    elif n is None:
        x, prior = as_rows(prior, "prior", finite=False), None
        x = x if mesh is None else place(x, mesh)
    else:
        raise TypeError(
            f"With `n`, `prior` must be a prior, such as a Box, but is a {type(prior).__name__}. "
            "An array of inputs takes no `n`."
        )
    if not is_simulator:
        try:
            return solve_nodes(model, x, prior, max_dropped, progress, backend, mesh)
        except NotJaxError as error:
            if backend is not None or is_transformed(model, x):
                raise
            warnings.warn(f"{error.reason} {_IN_PYTHON}", RuntimeWarning, stacklevel=2)
    u, labels = simulate(model, x, executor, checkpoint, max_dropped, progress)
    return Ensemble(x, u, prior=prior, model=labels, max_dropped=max_dropped)


def solve_nodes(
    model: ModelLike,
    x: Array,
    prior: Prior | None,
    max_dropped: float = 0.05,
    progress: bool | None = None,
    backend: Backend | None = None,
    mesh: Mesh | None = None,
) -> Ensemble:
    """`push_forward` for checked arguments, and only for a model that JAX can trace."""
    runs, model = run(model, x, progress, backend, mesh)
    _raise_if_many_failed(runs.status, max_dropped, model)
    return Ensemble(
        x, runs.u, prior=prior, model=model, max_dropped=max_dropped, backend=runs.backend
    )


def _raise_if_many_failed(status: Array, max_dropped: float, model: ModelLike) -> None:
    if is_traced(status):
        return
    succeeded, *failed = counts = tally(status).tolist()
    share = sum(failed) / len(status)
    if share > max_dropped or not succeeded:
        why = f"{explain(counts)} {as_model(model).limits}".strip()
        raise ValueError(too_many_dropped(share, max_dropped, why))
