"""Run a model on the nodes of a Gauss rule."""

import jax.numpy as jnp

from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.ensemble.evaluate import run
from jaxuq.models.base import ModelLike, as_model
from jaxuq.priors.base import Prior, as_prior
from jaxuq.priors.gauss import gauss_rule


def cubature(model: ModelLike, prior: Prior, order: int, *, max_dropped: float = 0.05) -> Ensemble:
    """Like `push_forward`, on a weighted grid with `order` nodes along each axis, radius or angle.

    In a few dimensions this integrates a smooth model with far fewer runs. Boxes and normal priors
    get tensor Gauss rules; balls and star-shaped sets get Gauss–Jacobi radii times a rule on the
    sphere.
    """
    as_model(model)
    x, weights = gauss_rule(as_prior(prior, "prior"), order)
    runs, model = run(model, jnp.asarray(x))
    return Ensemble(
        x, runs.u, weights, prior=prior, model=model, max_dropped=max_dropped, backend=runs.backend
    )
