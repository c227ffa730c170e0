"""Draw nodes of a prior and run a model on them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jaxtyping import Array, PRNGKeyArray

from jaxuq._checks import as_rows, is_traced, is_transformed
from jaxuq.engines.batches import Backend
from jaxuq.engines.status import explain, tally
from jaxuq.ensemble.devices import draw, mesh_of, place
from jaxuq.ensemble.ensemble import Ensemble, as_share, too_many_dropped
from jaxuq.ensemble.evaluate import run
from jaxuq.models.base import ModelLike, as_model
from jaxuq.priors.base import Method, Prior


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
) -> Ensemble:
    """Run `model` on `n` nodes of `prior`, or on an array of inputs given in its place.

    `model` is any JAX function of one input vector. The nodes are scrambled Sobol points, or
    independent draws if `method` is "monte_carlo". A node where the model fails gets weight zero,
    and losing more than `max_dropped` of the prior that way is an error that says why.

    Called eagerly, it uses every core and device, stops at Ctrl-C, and shows a bar on long runs
    unless `progress` says otherwise. It also works under `jit`, `vmap`, `grad` and `jacfwd`, on one
    device unless `devices` lists more.

    `backend` forces "diffrax" or "fused" for an `ODEModel`. By default an eager run on the CPU
    takes the fused kernel if that can run the model and repays its compilation.
    """
    as_model(model)
    max_dropped = as_share(max_dropped)
    if backend not in (None, "diffrax", "fused"):
        raise ValueError(f'`backend` must be "diffrax", "fused" or None, but is {backend!r}.')
    if devices is None and jax.device_count() > 1 and not is_transformed(model, prior, key):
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
    runs, model = run(model, x, progress, backend, mesh)
    _raise_if_many_failed(runs.status, max_dropped)
    return Ensemble(
        x, runs.u, prior=prior, model=model, max_dropped=max_dropped, backend=runs.backend
    )


def _raise_if_many_failed(status: Array, max_dropped: float) -> None:
    if is_traced(status):
        return
    succeeded, *failed = counts = tally(status).tolist()
    share = sum(failed) / len(status)
    if share > max_dropped or not succeeded:
        raise ValueError(too_many_dropped(share, max_dropped, explain(counts)))
