"""The fused kernel under transformations, against closed forms and finite differences."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm_frechet

import jaxuq as uq
from jaxuq.engines import primitive
from jaxuq.engines.fused import cpu, sparse

TIMES = np.array([0.5, 1.0, 2.0, 3.0])
SOLVERS = [diffrax.Tsit5(), uq.Rodas5P()]
X = np.random.default_rng(0).uniform(0.3, 2, (5, 2))


@pytest.fixture(autouse=True)
def without_diffrax(monkeypatch, request):
    """Any use of the other engine fails the test."""
    if "diffrax" not in request.node.name.partition("[")[0]:
        monkeypatch.setattr("jaxuq.engines.diffrax.solve", None)


@pytest.fixture(params=["jacobian", "sweeps"])
def either_way(request, monkeypatch):
    if request.param == "sweeps":
        monkeypatch.setattr(primitive, "MOST_SENSITIVITIES", 0)


def dosed(p, solver=SOLVERS[0]):
    """p holds a rate, the time of a dose and the time of the last reading."""
    return uq.ODEModel(
        lambda t, y, x: -p[0] * x[0] * y,
        lambda x: x[1],
        jnp.append(TIMES[:-1], p[2]),
        observe=lambda ys, x: ys**2 * x[0],
        events=uq.Bolus(p[1], lambda x: x[1] ** 2),
        solver=solver,
        rtol=1e-9,
    )


def dosed_exactly(p, x):
    t, rate = jnp.append(TIMES[:-1], p[2]), p[0] * x[0]
    dose = jnp.where(t > p[1], x[1] ** 2 * jnp.exp(-rate * (t - p[1])), 0)
    return (x[1] * jnp.exp(-rate * t) + dose) ** 2 * x[0]


P = jnp.array([0.7, 0.8, 3.0])


def assert_close(found, expected, rtol=1e-6):
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=rtol * np.abs(theirs).max())


@pytest.mark.parametrize(
    "solver", [SOLVERS[0], pytest.param(SOLVERS[1], marks=pytest.mark.slow)], ids=repr
)
def test_rates_doses_and_times_have_derivatives_in_both_modes(solver, either_way):
    def derivatives(f):
        return jax.jit(lambda p, x: [d(f, (0, 1))(p, x) for d in (jax.jacfwd, jax.jacrev)])(P, X)

    found = derivatives(lambda p, x: jax.vmap(dosed(p, solver))(x))
    assert_close(found, derivatives(jax.vmap(dosed_exactly, (None, 0))))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [5, 300])
def test_a_batch_of_models_in_any_nesting(rows, either_way):
    ps, x = P * jnp.array([[1.0], [1.5], [0.9]]), np.resize(X, (rows, 2))

    def nestings(f):
        def total(p, x):
            return jax.vmap(lambda row: f(p, row))(x).sum()

        def each(p):
            return jax.vmap(total, (0, None))(p, x)

        return (
            jax.vmap(jax.grad(total, (0, 1)), (0, None))(ps, x),
            jax.grad(lambda p: each(p) @ jnp.arange(3.0))(ps),
            jax.vmap(lambda p: jax.jvp(total, (p, x), (P, x))[1])(ps),
            jax.vmap(jax.grad(total), (None, 0))(P, jnp.stack([x, 2 * x])),
        )

    found = jax.jit(lambda: nestings(lambda p, x: dosed(p)(x)))()
    assert_close(found, nestings(dosed_exactly))


@pytest.mark.slow
def test_second_derivatives_come_from_diffrax(either_way):
    def hessians(f):
        def total(k):
            return jax.vmap(lambda x: f(k, x))(X[:, 0]).sum()

        return jax.jit(lambda k: [jax.jacfwd(d(total))(k) for d in (jax.grad, jax.jacfwd)])(0.7)

    def solved(k, x):
        return uq.ODEModel(lambda t, y, x: -k * x * y, 1, 2, solver=SOLVERS[0], rtol=1e-9)(x)

    assert_close(hessians(solved), hessians(lambda k, x: jnp.exp(-2 * k * x)))


class Linear(eqx.Module):
    rates: jax.Array
    patterns: tuple = eqx.field(static=True)

    def __call__(self, t, y, x):
        sources, sinks = map(np.array, self.patterns)
        flows = x[0] * self.rates * y[sources]
        return jnp.zeros_like(y).at[sources].add(-flows).at[sinks].add(flows)


@pytest.mark.slow
@pytest.mark.parametrize("size", [6, 150], ids=["small", "large"])
def test_a_stiff_network_factorised_in_loops_has_the_derivatives_of_its_exponential(
    size, monkeypatch
):
    monkeypatch.setattr(sparse, "MOST_PRODUCTS_TO_WRITE_OUT", 0)
    monkeypatch.setattr(cpu, "_FIRST_ROOM", 16)
    rng = np.random.default_rng(0)
    sources = np.arange(3 * size) % size
    sinks = (sources + rng.integers(1, 5, 3 * size)) % size
    patterns = tuple(sources.tolist()), tuple(sinks.tolist())
    rates, y0, pull = 10 ** rng.uniform(-1, 5, 3 * size), *rng.random((2, size))

    def final(rates):
        field = Linear(rates, patterns)
        return uq.ODEModel(field, y0, 0.01, solver=uq.Rodas5P(), rtol=1e-8)([1.0])

    def matrix(rates):
        return 0.01 * jax.jacfwd(Linear(rates, patterns), 1)(0, y0, [1.0])

    direction = rates * rng.normal(size=rates.size)
    exact = [part @ y0 for part in expm_frechet(matrix(rates), matrix(direction))]
    assert_close(jax.jvp(final, (rates,), (direction,)), exact)
    assert_close(jax.grad(lambda rates: final(rates) @ pull)(rates) @ direction, exact[1] @ pull)


def test_failed_and_stiff_rows_spoil_no_gradient(either_way, float32):
    x = np.array([[1, 0], [1e6, 0], [np.nan, 0], [0, 9]], np.float32)

    def mean(forcing):
        model = uq.ODEModel(lambda t, y, x: x[0] * (forcing - y) + x[1] * y**2, 1, 1)
        return uq.push_forward(model, x, max_dropped=0.5).mean()[0]

    assert jax.jit(jax.grad(mean))(2.0) == pytest.approx((2 - np.exp(-1)) / 2, rel=1e-4)


def test_the_probe_limits_the_steps_at_rest(either_way):
    model = uq.ODEModel(
        lambda t, y, x: jnp.array([y[1], x[0] - y[0]]), [1, 0], 30, solver=SOLVERS[0]
    )
    assert jax.grad(lambda x: model(x)[0])(1.0) == pytest.approx(1 - np.cos(30), abs=2e-4)


@pytest.mark.slow
def test_a_wrapped_model_runs_in_the_kernel_and_has_jacobians():
    ensemble = uq.push_forward(lambda x: jnp.log(dosed(np.array(P))(10**x)), np.log10(X))
    exact = jax.vmap(jax.jacfwd(lambda x: jnp.log(dosed_exactly(P, 10**x))))(np.log10(X))
    assert ensemble.backend == "fused"
    assert_close(uq.jacobians(ensemble), exact)
    exact = jax.vmap(jax.jacfwd(dosed_exactly, 1), (None, 0))(P, X)
    assert_close(uq.jacobians(uq.push_forward(dosed(np.array(P)), X)), exact)


@pytest.mark.slow
def test_diffrax_can_be_forced_inside_a_wrapper(monkeypatch):
    monkeypatch.setattr("jaxuq.engines.fused.run_traced", None)
    model = jax.jit(dosed(np.array(P)))
    ensemble = uq.push_forward(lambda x: model(10**x), np.log10(X), backend="diffrax")
    assert ensemble.backend == "diffrax"
    assert_close(ensemble.u, jax.vmap(dosed_exactly, (None, 0))(P, X))


@pytest.mark.slow
def test_diffrax_takes_over_a_derivative_that_the_kernel_lacks():
    lgamma = jax.custom_jvp(lambda a: jax.lax.lgamma(a))
    lgamma.defjvps(lambda change, value, a: change * jax.lax.digamma(a))
    model = uq.ODEModel(lambda t, y, x: -lgamma(x) * y, 1, 1, solver=SOLVERS[0])
    exact = jax.grad(lambda x: jnp.exp(-jax.lax.lgamma(x)))(3.0)
    assert jax.grad(lambda x: model(x)[0])(3.0) == pytest.approx(float(exact), rel=1e-5)
    with pytest.raises(ValueError, match="digamma"):
        jax.grad(lambda x: uq.push_forward(model, x, backend="fused").u.sum())(jnp.ones(2))


@pytest.mark.slow
def test_a_gradient_is_summed_in_blocks(monkeypatch):
    monkeypatch.setattr(primitive, "MOST_SENSITIVITIES", 0)
    monkeypatch.setattr(primitive, "_MOST_NUMBERS", 1)
    x = np.resize(X, (600, 2))
    found = jax.grad(lambda p, x: jax.vmap(dosed(p))(x).sum(), (0, 1))(P, x)
    exact = jax.grad(lambda p, x: jax.vmap(dosed_exactly, (None, 0))(p, x).sum(), (0, 1))(P, x)
    assert_close(found, exact)


@pytest.mark.slow
@pytest.mark.parametrize("solver", SOLVERS, ids=repr)
def test_a_lag_a_threshold_and_a_reset_have_derivatives(solver, either_way):
    def field(t, y, x):
        return jnp.array([jnp.where(t > x[0], 1, 0), jnp.where(y[0] > x[1], 3, 1), x[2]])

    def exactly(x):
        return jnp.array([4 - x[0], 4 + 2 * (4 - x[0] - x[1]), 4 * x[2] - 2 * x[1]])

    reset = uq.When(lambda t, y, x: y[2] > x[1], lambda t, y, x: y.at[2].set(0))
    model = uq.ODEModel(field, np.zeros(3), 4, events=reset, solver=solver)
    x = np.array([[0.5, 1.5, 1.0], [1.3, 0.7, 0.4]])
    for derivative in (jax.jacfwd, jax.jacrev):
        assert_close(jax.jit(jax.vmap(derivative(model)))(x), jax.vmap(derivative(exactly))(x))


@pytest.mark.slow
def test_a_model_with_many_readings_may_be_an_argument():
    times = np.random.default_rng(0).uniform(0, 3, 1100)
    model = uq.ODEModel(lambda t, y, x: -x * y, [1, 2], times, solver=SOLVERS[0])
    u = eqx.filter_jit(lambda model: jax.vmap(model)(X))(model)
    assert_close(u.reshape(len(X), -1, 2), np.exp(-X[:, None] * times[:, None]) * [1, 2])
