import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import jaxuq as uq
from jaxuq.problems import propane

# Robertson's problem at t = 1e11, from the Bari test set for initial value problem solvers.
ROBERTSON_RATES = [0.04, 3e7, 1e4]
ROBERTSON_END = [0.2083340149701255e-7, 0.8333360770334713e-13, 0.9999999791665050]


def robertson(t, y, k):
    slow, fast, medium = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
    return jnp.array([medium - slow, slow - fast - medium, fast])


def forced(t, y, rate):
    return rate * y**2 * jnp.cos(t)


def forced_solution(t, rate=1.0):
    return 1 / (2 - rate * jnp.sin(t))


def test_rodas5p_has_order_five_and_dense_output_of_order_four():
    @jax.jit
    def local_errors(h):
        solver, term, t = uq.Rodas5P(), diffrax.ODETerm(forced), 0.3
        y, estimate, dense, *_ = solver.step(term, t, t + h, forced_solution(t), 1.0, None, False)
        inside = solver.interpolation_cls(t0=t, t1=t + h, **dense).evaluate(t + 0.4 * h)
        return jnp.array(
            [y - forced_solution(t + h), estimate, inside - forced_solution(t + 0.4 * h)]
        )

    # The step's error reaches rounding level before the other two settle at their orders.
    coarse, middle, fine = map(local_errors, (0.04, 0.02, 0.01))
    orders = np.log2([coarse[0] / middle[0], *(middle / fine)[1:]])
    np.testing.assert_allclose(orders, [6, 5, 5], atol=0.25)


@pytest.mark.parametrize(
    ("mode", "adjoint"),
    [(jax.jacfwd, diffrax.ForwardMode()), (jax.jacrev, diffrax.RecursiveCheckpointAdjoint())],
    ids=["forward", "reverse"],
)
def test_rodas5p_in_diffeqsolve_runs_backwards_on_pytrees_and_differentiates(mode, adjoint):
    ts = jnp.array([-0.7, -2.0])

    def solve(rate):
        ys = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, rate: {"a": forced(t, y["a"], rate)}),
            uq.Rodas5P(),
            *(0.0, -2.0, -0.1, {"a": jnp.array(0.5)}, rate),
            saveat=diffrax.SaveAt(ts=ts),
            stepsize_controller=diffrax.PIDController(1e-9, 1e-12),
            adjoint=adjoint,
        ).ys["a"]
        return ys, ys

    slope, value = mode(solve, has_aux=True)(1.0)
    np.testing.assert_allclose(value, forced_solution(ts), rtol=1e-8)
    np.testing.assert_allclose(slope, jax.jacfwd(forced_solution, 1)(ts, 1.0), rtol=1e-6)


def test_the_default_solves_robertson_directly_and_in_an_ensemble():
    model = uq.ODEModel(robertson, [1, 0, 0], 1e11)
    np.testing.assert_allclose(model(ROBERTSON_RATES), ROBERTSON_END, rtol=1e-5)
    ensemble = uq.push_forward(model, np.tile(ROBERTSON_RATES, (1100, 1)))
    np.testing.assert_allclose(ensemble.u[-1], ROBERTSON_END, rtol=1e-5)
    assert isinstance(ensemble.model.solver, uq.Rodas5P)


def relax(t, y, x):
    return -x[0] * (y - jnp.cos(t)) - jnp.sin(t)


def test_a_few_stiff_samples_are_handed_over_and_change_no_other():
    model = uq.ODEModel(relax, 1, [1, 10], max_steps=2000)
    mild = np.linspace(0.1, 2, 20)
    easy, mixed = uq.push_forward(model, mild), uq.push_forward(model, [*mild, 1e4, 1e9])
    assert isinstance(mixed.model.solver, diffrax.Tsit5) and mixed.ok.all()
    np.testing.assert_allclose(mixed.u, np.tile(np.cos([1, 10]), (22, 1)), atol=2e-6)
    np.testing.assert_array_equal(mixed.u[:20], easy.u)


def test_a_chosen_explicit_solver_reports_its_spent_budget():
    model = uq.ODEModel(relax, 1, 10, solver=diffrax.Tsit5(), max_steps=200)
    with pytest.raises(ValueError, match="In 1 of 2 runs, the step budget ran out"):
        uq.push_forward(model, [1, 1e9])


def test_a_large_system_matches_its_matrix_exponential():
    size = 60
    matrix = size**2 * (np.eye(size, k=1) + np.eye(size, k=-1) - 2 * np.eye(size))
    y0 = np.random.default_rng(0).random(size)
    model = uq.ODEModel(lambda t, y, x: x * matrix @ y, y0, 0.3, solver=uq.Rodas5P())
    np.testing.assert_allclose(model(1), expm(0.3 * matrix) @ y0, rtol=1e-6)


def test_a_zero_pivot_rejects_the_step():
    term = diffrax.ODETerm(lambda t, y, args: jnp.array([y[0] + y[1], -y[0]]))
    step = jax.jit(lambda h: uq.Rodas5P().step(term, 0.0, h, jnp.ones(2), None, None, False)[1])
    assert not jnp.isfinite(step(1 / 0.21193756319429014)).any() and jnp.isfinite(step(1.0)).all()


def test_what_float32_cannot_solve_is_solved_in_float64(float32):
    # Hairer and Wanner's values at t = 40.
    exact = [0.7158270687, 0.9185534765e-5, 0.2841637457]
    for rtol, error in ((None, 1e-4), (1e-9, 3e-7)):
        model = uq.ODEModel(robertson, [1, 0, 0], 40, rtol=rtol)
        np.testing.assert_allclose(model(ROBERTSON_RATES), exact, rtol=error)
    model = uq.ODEModel(robertson, [1, 0, 0], 1e11)
    for u in (model(ROBERTSON_RATES), uq.push_forward(model, [ROBERTSON_RATES] * 1100).u[-1]):
        assert u.dtype == np.float32 and not jax.config.jax_enable_x64
        np.testing.assert_allclose(u, ROBERTSON_END, rtol=1e-4)
    with pytest.raises(ValueError, match="Turn on x64"):
        jax.jit(lambda k: uq.ODEModel(robertson, [1, 0, 0], 1, rtol=1e-9)(k))(jnp.ones(3))


@pytest.mark.parametrize("end", [1e5, 1e6, 1e7, 1e8])
def test_float32_is_accurate_just_short_of_failing(end, float32):
    exact = solve_ivp(
        lambda t, y: (
            np.array([[-1, 0, 1], [1, -1, -1], [0, 1, 0]])
            @ (ROBERTSON_RATES * np.array([y[0], y[1] ** 2, y[1] * y[2]]))
        ),
        *((0, end), [1, 0, 0], "LSODA"),
        rtol=1e-10,
        atol=1e-20,
    ).y[:, -1]
    np.testing.assert_allclose(uq.ODEModel(robertson, [1, 0, 0], end)(ROBERTSON_RATES), exact, 3e-4)


@pytest.mark.parametrize("compiled_before", [False, True])
def test_float64_leaves_the_users_numpy_arrays_usable(compiled_before, float32):
    changes = np.array([[-1.0, 0, 1], [1, -1, -1], [0, 1, 0]])
    partners = np.array([1, 2], np.int32 if compiled_before else np.int64)
    ones, one = np.ones(3), np.array(1.0)

    @jax.jit
    def field(t, y, k):
        rates = k * jnp.append(y[0], y[1] * y[partners])
        return one * jnp.interp(t, ones, ones) * ones * (changes @ rates)

    if compiled_before:
        field(0.0, jnp.ones(3), jnp.ones(3))
    model = uq.ODEModel(field, [1, 0, 0], 1e11, solver=uq.Rodas5P())
    np.testing.assert_allclose(model(ROBERTSON_RATES), ROBERTSON_END, rtol=1e-4)
    slope = jax.jit(lambda y: field(0.0, y, jnp.ones(3)))(jnp.ones(3))
    assert slope.dtype == np.float32 and slope.tolist() == [0, -1, 1]


def test_a_model_that_is_tied_to_float32_says_so(float32):
    def field(t, y, k):
        return jax.lax.add(robertson(t, y, k), np.zeros(3, np.float32))

    with pytest.warns(RuntimeWarning, match="Turn on x64"), pytest.raises(RuntimeError):
        uq.ODEModel(field, [1, 0, 0], 1e11, solver=uq.Rodas5P())(ROBERTSON_RATES)


def test_a_function_that_overflows_on_the_way_is_run_in_float64(float32):
    u = uq.push_forward(lambda x: jnp.log(jnp.exp(x)), [1.0, 200]).u
    assert u.dtype == np.float32 and u[:, 0].tolist() == pytest.approx([1, 200])
    with pytest.raises(ValueError, match="output is not finite"):
        uq.push_forward(jnp.exp, [1.0, 200])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["fused", "diffrax"])
def test_the_propane_ensemble_in_float32(backend, float32, key):
    x = np.asarray(propane.prior().nodes(key, 64))
    u = uq.push_forward(propane.model(), x, backend=backend, max_dropped=0).u
    jax.config.update("jax_enable_x64", True)
    exact = uq.push_forward(propane.model(rtol=1e-9), x.astype(float)).u
    np.testing.assert_allclose(u, exact, rtol=3e-4)
