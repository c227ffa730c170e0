"""Options, derivatives and statistics of a fit.

All on the flow network with N = 10⁴ and λ = 10⁻³, unless a row says otherwise. The gradient is
that of an input's mean, with respect to the target and every output, and includes the solve.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxuq as uq
from benchmarks.harness import Row, measure
from jaxuq.problems import flow, pharmacokinetics

DTYPES = ("float64", "float32")


def run() -> Iterator[Row]:
    key = jax.random.key(0)
    ensemble = uq.push_forward(flow.model(), flow.domain(), 10**4, key=key)
    y = flow.observations("A", jax.random.key(1))

    def fit(y: Any = y, ensemble: uq.Ensemble = ensemble, **options: Any) -> uq.MomentFit:
        return uq.fit_moments(ensemble, y, lam=flow.LAM, **options)

    for who, options in {
        "quadratic": {},
        "entropy": {"regulariser": "entropy"},
        "Huber": {"loss": uq.Huber(0.03)},
        "bounded means": {"constraint": uq.Bounds(upper=0.8)},
    }.items():
        yield measure("terms", who, lambda options=options: fit(**options).weights)

    def mean(y: Any, u: Any) -> Any:
        return fit(y, uq.Ensemble(ensemble.x, u)).mean()[4]

    for who, function in {"solve": mean, "gradient": jax.grad(mean, (0, 1))}.items():
        jitted = jax.jit(function)
        yield measure("under jit", who, lambda jitted=jitted: jitted(y, ensemble.u))

    targets = y + 0.01 * jax.random.normal(key, (1000, y.size))
    batched = jax.jit(jax.vmap(lambda y: fit(y).mean()))
    one = jax.jit(lambda y: fit(y).mean())
    yield measure("1,000 targets", "`vmap`", lambda: batched(targets))
    yield measure("1,000 targets", "a loop of jitted calls", lambda: [one(y) for y in targets])

    study = uq.push_forward(pharmacokinetics.model(), pharmacokinetics.prior(), 10**4, key=key)
    summary = pharmacokinetics.study(key)
    chosen = uq.fit_moments(study, summary)
    for who, call in {
        "fit, choosing λ": lambda: uq.fit_moments(study, summary),
        "`quantile`": lambda: chosen.quantile([0.05, 0.95]),
        "`sample` of 10⁴": lambda: chosen.sample(key, 10**4),
        "`pdf` at 10⁴ points": lambda: chosen.pdf(study.x),
        "`monte_carlo_error`": lambda: uq.monte_carlo_error(chosen),
        "`expectation_range`": lambda: uq.expectation_range(chosen, jnp.square),
        "`lam_path`": lambda: uq.lam_path(study, summary),
        "`refine` to 10⁴": lambda: uq.refine(chosen, key=key, ess=10**4),
    }.items():
        yield measure(f"a dosing study: {who}", "jaxuq", call)
