"""Jacobians at an ensemble's nodes: by autodiff, or fitted to neighbouring nodes."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxuq import _weighted
from jaxuq._checks import as_count, require, require_fits
from jaxuq._compiled import filter_jit, jit
from jaxuq._jax import divide, einsum
from jaxuq._neighbours import nearest
from jaxuq.engines.status import SolveStatus
from jaxuq.engines.task import JacobianTask, Runs, Task
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.ensemble.evaluate import driver_for
from jaxuq.inversion.cells import prior_of
from jaxuq.models.base import ModelLike, as_model
from jaxuq.priors.base import Prior, Rows

Jacobians = Float[Array, "n q d"]


def jacobians(
    ensemble: Ensemble, *, neighbours: Any = None, unit_inputs: bool = False
) -> Jacobians:
    """The Jacobian `J[n, q, d]` of the outputs at each node. It is zero at a failed node.

    Args:
        ensemble: With a model, that is differentiated. Without one, planes are fitted.
        neighbours: Fit a plane to this many nodes around each, even if there is a model. With no
            model the default is 4d + 2.
        unit_inputs: Differentiate by the prior's unit coordinates, so that the inputs' own units
            and scales play no part in skewness.
    """
    if not isinstance(ensemble, Ensemble):
        raise TypeError(
            f"`ensemble` must be an Ensemble, but is a {type(ensemble).__name__}. For chosen "
            "inputs, pass `push_forward(model, x)`."
        )
    prior, ok, (n, dim) = prior_of(ensemble), ensemble.ok, ensemble.x.shape
    require_fits((*ensemble.u.shape, dim), "ensemble")
    x = jnp.where(ok[:, None], ensemble.x, ensemble.x[ok.argmax()])
    if neighbours is None and ensemble.model is not None and ensemble.runnable:
        J = _differentiate(ensemble.model, x)
        J = _without_noise(J, x, ensemble.filled, ok)
        return _to_unit_inputs(prior, J, x) if unit_inputs else J
    count = min(4 * dim + 2, n - 1) if neighbours is None else as_count(neighbours, "neighbours")
    if not dim <= count < n:
        raise ValueError(
            f"`neighbours` must be at least the {dim} inputs and below the {n} nodes, but is "
            f"{count}."
        )
    return _fit_planes(prior, x, ensemble.filled, ok, count, bool(unit_inputs))


def _differentiate(model: ModelLike, x: Rows) -> Jacobians:
    driver, (n, dim) = driver_for(x), x.shape

    def differentiate(task: Task) -> Runs:
        runs = driver(JacobianTask.of(task))
        return runs._replace(u=runs.u.reshape(n, -1, dim))

    runs, _ = as_model(model).run(jax.ShapeDtypeStruct((dim,), x.dtype), differentiate)
    return require(
        runs.status == SolveStatus.OK,
        "The model's Jacobian is not finite at some nodes. Pass `neighbours=` to fit it instead.",
        runs.u,
    )


@jit
def _without_noise(J: Jacobians, x: Rows, u: Rows, ok: Bool[Array, " n"]) -> Jacobians:
    """A conserved quantity's gradient is rounding error, which would pass for a new direction."""
    reach = jnp.maximum(jnp.ptp(x, 0), jnp.abs(x).max(0))
    change = jnp.abs(J * reach).max((0, 2))
    varies = change >= 64 * jnp.finfo(J.dtype).eps * jnp.abs(u).max(0)
    return jnp.where(ok[:, None, None] & varies[:, None], J, 0)


@filter_jit
def _to_unit_inputs(prior: Prior, J: Jacobians, x: Rows) -> Jacobians:
    stretch = jax.vmap(jax.jacfwd(lambda row: prior.from_unit(row[None])[0]))(prior.to_unit(x))
    return einsum("nqd,nde->nqe", J, stretch)


@filter_jit
def _fit_planes(
    prior: Prior, x: Rows, u: Rows, ok: Bool[Array, " n"], count: int, unit_inputs: bool
) -> Jacobians:
    """Least squares on the differences from each node. Neighbours are found in unit coordinates."""
    unit = prior.to_unit(x)
    exile = 1e3 * (1 + jnp.arange(len(x), dtype=x.dtype)[:, None] / len(x))
    near = nearest(jnp.where(ok[:, None], unit, exile), unit, count + 1)
    # Planes are fitted in logarithms where the prior is, and otherwise in the inputs themselves.
    logged = jnp.array(prior.log_scaled)
    straight = jnp.where(logged, jnp.log(jnp.where(logged, x, 1)), x)
    scale = _weighted.std(ok / ok.sum(), straight)
    varies = jnp.abs(u - u[ok.argmax()]).max(0, where=ok[:, None], initial=0)
    varies = varies > 64 * jnp.finfo(u.dtype).eps * jnp.abs(u).max(0)

    def fit(node: tuple[Array, Array]) -> Float[Array, "q d"]:
        index, others = node
        steps = divide(straight[others] - straight[index], scale) * ok[others, None]
        slopes = jnp.linalg.lstsq(steps, (u[others] - u[index]) * varies)[0]
        return divide(slopes.T, scale * jnp.where(logged, x[index], 1)) * ok[index]

    J = jax.lax.map(fit, (jnp.arange(len(x)), near), batch_size=4096)
    return _to_unit_inputs(prior, J, x) if unit_inputs else J
