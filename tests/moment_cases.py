"""One small, collinear problem that the tests of the moment fit share, and cvxpy's answer to it."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np

import jaxuq as uq

TIMES = np.arange(1.0, 7.0) / 2
PRIOR = uq.Product(amount=uq.Box(0.5, 2.0), rate=uq.Box(0.1, 2.0))
POPULATION = uq.Box([0.9, 0.4], [1.6, 1.0])
N = 300


def decay(x):
    return x[0] * jnp.exp(-x[1] * TIMES)


def decay_case(seed=0, noise=0.01):
    """An ensemble with uneven weights, and a population's means with some noise."""
    random = np.random.default_rng(seed)
    x = PRIOR.nodes(jax.random.key(seed), N)
    u = np.asarray(jax.vmap(decay)(x))
    y = np.asarray(jax.vmap(decay)(POPULATION.sample(jax.random.key(seed + 1), N))).mean(0)
    ensemble = uq.Ensemble(x, u, random.uniform(0.5, 1.5, N), prior=PRIOR, model=decay)
    return ensemble, y + noise * random.normal(size=y.size)


def primal(ensemble, cost=lambda means: 0, constraints=lambda means: [], entropy=False):
    """The weights and the objective of the discretised primal."""
    mass, u = np.asarray(ensemble.weights), np.asarray(ensemble.u)
    density = cp.Variable(len(mass), nonneg=True)
    means = (u.T * mass) @ density
    roughness = -mass @ cp.entr(density) if entropy else mass @ cp.square(density) / 2
    problem = cp.Problem(
        cp.Minimize(roughness + cost(means)), [mass @ density == 1, *constraints(means)]
    )
    problem.solve(cp.CLARABEL, tol_gap_abs=1e-13, tol_gap_rel=1e-13, tol_feas=1e-13)
    return mass * density.value, problem.value


def distance(fit, weights):
    return np.abs(np.asarray(fit.weights) - weights).sum()
