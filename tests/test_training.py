"""Train a neural term of an ODE through the fit, from a population's means and variances."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxuq as uq

TIMES = np.linspace(0.25, 2.5, 10)


class Decay(eqx.Module):
    """y′ = -y · rate(y), where the rate is a small network."""

    network: eqx.nn.MLP

    def rate(self, y):
        return jax.nn.softplus(self.network(y))

    def __call__(self, t, y, x):
        return -y * self.rate(y)


def true_rate(y):
    return 2 / (1 + y)


def model(field):
    return uq.ODEModel(
        field, lambda x: x, np.append(0.01, TIMES), solver=diffrax.Tsit5(), rtol=1e-4
    )


def test_a_neural_term_is_recovered_from_aggregate_data(key):
    population = uq.LogNormal(np.log(2.0), 0.2)
    readings = uq.push_forward(
        model(lambda t, y, x: -y * true_rate(y)), population, 1024, key=key
    ).u
    summary = uq.Summary(readings.mean(0), readings.std(0), 1000)
    nodes = uq.Box(0.5, 4.0).nodes(key, 64)
    field = Decay(eqx.nn.MLP(1, 1, 8, 1, jnp.tanh, key=key))
    optimiser = optax.adam(optax.cosine_decay_schedule(0.05, 300), b2=0.9)

    @eqx.filter_jit
    def step(field, state):
        def loss(field):
            ensemble = uq.push_forward(model(field), nodes)
            return jnp.log(uq.fit_moments(ensemble, summary, throw=False).training_loss)

        updates, state = optimiser.update(eqx.filter_grad(loss)(field), state)
        return eqx.apply_updates(field, updates), state

    def error(field):
        levels = jnp.linspace(0.3, 2.2, 20)[:, None]
        return np.abs(jax.vmap(field.rate)(levels) / true_rate(levels) - 1).max()

    assert error(field) > 0.3
    state = optimiser.init(eqx.filter(field, eqx.is_array))
    for _ in range(300):
        field, state = step(field, state)
    print(f"largest relative error of the rate {error(field):.3f}")
    assert error(field) < 0.05
