"""Draw nodes of a prior and run a model on them."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jaxuq._checks import as_rows
from jaxuq.ensemble.ensemble import Ensemble, Model
from jaxuq.ensemble.evaluate import evaluate
from jaxuq.priors.base import Method, Prior


def push_forward(
    model: Model,
    prior: Any,
    n: Any = None,
    *,
    key: PRNGKeyArray | None = None,
    method: Method = "sobol",
) -> Ensemble:
    """Run `model` on `n` nodes of `prior`, or on an array of inputs given in its place."""
    if isinstance(prior, Prior):
        x = prior.nodes(key, n, method=method)  # pyright: ignore[reportArgumentType]
    else:
        x, prior = as_rows(prior, "prior", finite=False), None
    u, ok = evaluate(model, x)
    return Ensemble(x, jnp.where(ok[:, None], u, jnp.nan), prior=prior, model=model)
