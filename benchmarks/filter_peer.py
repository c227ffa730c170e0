"""One snapshot study of exponential growth, solved by jaxuq and by chi's filter inference."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxuq as uq

TIMES, INDIVIDUALS, NOISE = np.linspace(0, 2.5, 6), 100, 0.1
TYPICAL, SPREAD = np.array([10.0, 1.0]), np.array([0.2, 0.25])
PRIOR = uq.LogBox([1, 0.1], [100, 10], names=["start", "rate"])
WARM_UP, DRAWS = 150, 350


def growth(x: Any) -> Any:
    return x[0] * jnp.exp(x[1] * TIMES)


def snapshots() -> np.ndarray:
    """A row for each individual and a column for each time. Nobody is read twice."""
    rng, shape = np.random.default_rng(0), (INDIVIDUALS, TIMES.size)
    start, rate = (
        typical * rng.lognormal(0, sd, shape) for typical, sd in zip(TYPICAL, SPREAD, strict=True)
    )
    return start * np.exp(rate * TIMES) * rng.lognormal(0, NOISE, shape)


def by_jaxuq(values: np.ndarray) -> np.ndarray:
    """90% limits: a row for each typical value, and then for each spread."""
    table = {"time": np.tile(TIMES, len(values)), "value": values.ravel()}
    data = uq.read_measurements(table, relative_noise=NOISE, same_subjects=False)
    found = uq.fit_population(
        uq.Labelled(growth, TIMES), PRIOR, data, key=jax.random.key(0)
    ).table()
    return np.vstack([found[[f"{name}_low", f"{name}_high"]] for name in ("typical", "spread")])


def by_chi(values: np.ndarray) -> np.ndarray:
    """The same limits from one chain of NUTS, with chi's default of 100 simulated individuals."""
    import chi
    import pints

    class Growth(chi.MechanisticModel):
        slopes = False

        def enable_sensitivities(self, enabled: bool, parameter_names: Any = None) -> None:
            self.slopes = bool(enabled)

        def has_sensitivities(self) -> bool:
            return self.slopes

        def n_outputs(self) -> int:
            return 1

        def n_parameters(self) -> int:
            return 2

        def outputs(self) -> list[str]:
            return ["size"]

        def parameters(self) -> list[str]:
            return list(PRIOR.names)

        def simulate(self, parameters: Any, times: Any) -> Any:
            size = parameters[0] * np.exp(parameters[1] * times)
            if not self.slopes:
                return size[None]
            return size[None], np.stack([size / parameters[0], size * times], 1)[:, None]

    centres, width = np.log([10, 1]), np.log(100) / 12**0.5
    prior = pints.ComposedLogPrior(
        *(pints.GaussianLogPrior(centre, width) for centre in centres),
        *(pints.LogNormalLogPrior(np.log(width / 3), 1) for _ in centres),
    )
    posterior = chi.PopulationFilterLogPosterior(
        chi.LogNormalFilter(values[:, None, :]),
        TIMES,
        Growth(),
        chi.LogNormalModel(n_dim=2, centered=False),
        prior,
        sigma=[NOISE],
        error_on_log_scale=True,
    )
    # The chain starts at the truth, which spares it a search that jaxuq has to make.
    np.random.seed(0)
    start = np.random.normal(size=posterior.n_parameters())
    start[:4] = *np.log(TYPICAL), *SPREAD
    scales = np.append(np.full(4, 0.02), np.ones(start.size - 4))
    transformation = pints.ScalingTransformation(1 / scales)
    chain = pints.MCMCController(
        posterior, 1, [start], transformation=transformation, method=pints.NoUTurnMCMC
    )
    chain.samplers()[0].set_number_adaption_steps(WARM_UP)
    chain.set_max_iterations(WARM_UP + DRAWS)
    chain.set_log_to_screen(False)
    limits = np.quantile(chain.run()[0, WARM_UP:, :4], [0.05, 0.95], axis=0).T
    return np.vstack([np.exp(limits[:2]), limits[2:]])
