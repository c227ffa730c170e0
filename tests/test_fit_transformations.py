"""Every ordered pair of JAX's transformations, against loops and finite differences."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxuq as uq

TIMES, Y = np.array([1.0, 2.0, 4.0]), np.array([0.74, 0.47, 0.21])
PRIOR = uq.Box([0.5, 0.05], [2.0, 2.0])
NODES = PRIOR.nodes(jax.random.key(0), 256)
FACTORS, STEP = np.array([1.0, 1.05]), 1e-6
LAMS = {"number": 0.5, "zero": 0, "default": None, "ess": uq.TargetESS(120), "cv": "cv"}


def vmap(f):
    return lambda s: jax.vmap(f)(s * FACTORS) @ np.array([1.0, -0.3])


TRANSFORMS = {"jit": jax.jit, "vmap": vmap, "grad": jax.grad, "jacfwd": jax.jacfwd}
PAIRS = list(itertools.product(TRANSFORMS, repeat=2))


def by_hand(name, f):
    """A transformation of `f(s, at)` in s. `at` is the point about which s is varied."""
    if name == "jit":
        return f
    if name == "vmap":
        return lambda s, at: f(s, at) - 0.3 * f(s * FACTORS[1], at * FACTORS[1])
    return lambda s, at: (f(s + STEP, at) - f(s - STEP, at)) / (2 * STEP)


def assert_pair_is_right(outer, inner, f, reference=None, rel=1e-4):
    reference = reference or (lambda s, at: f(s))
    if {outer, inner} <= {"grad", "jacfwd"}:
        # Differences of differences are too noisy. Other pairs vouch for the first derivative.
        expected = by_hand(outer, jax.jacfwd(reference))(1.0, 1.0)
    else:
        expected = by_hand(outer, by_hand(inner, reference))(1.0, 1.0)
    assert abs(expected) > 1e-4
    assert float(TRANSFORMS[outer](TRANSFORMS[inner](f))(1.0)) == pytest.approx(
        float(expected), rel
    )


def ensemble_at(s):
    return uq.push_forward(lambda x: x[0] * jnp.exp(-s * x[1] * TIMES), NODES)


def fit_at(s, lam):
    return uq.fit_moments(ensemble_at(s), s**0.5 * Y, sigma=0.02, lam=lam)


def loss(lam):
    def of(s):
        fit = fit_at(s, lam)
        return fit.objective + fit.std()[0] + fit.dual.eta / 100

    return of


def loss_on_shared_nodes(lam):
    """A minibatch loss: the data vary over the batch, and the parameter moves the nodes."""

    def one(s, y):
        return uq.fit_moments(ensemble_at(s), y, sigma=0.02, lam=lam, throw=False).objective

    return lambda s: jax.vmap(one, (None, 0))(s, FACTORS[:, None] * Y).mean()


@pytest.fixture(autouse=True)
def _unoptimised():
    """What is tested is tracing and lowering, and XLA's optimiser would triple the time."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.mark.parametrize("name", ["number", "default"])
def test_the_gradient_of_a_batch_of_fits_lowers(name):
    lowered = jax.jit(jax.grad(loss_on_shared_nodes(LAMS[name]))).lower(1.0)
    assert lowered.out_info.shape == ()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize("name", ["number", "default"])
def test_the_gradient_of_a_minibatch_loss(name, backend, monkeypatch):
    # Off the CPU a batch is solved at once, not in turn. The step limit forces a new trace.
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    options = {"sigma": 0.02, "lam": LAMS[name], "max_steps": 900 + (backend == "gpu")}

    def one(s, y):
        return uq.fit_moments(ensemble_at(s), y, throw=False, **options).objective

    ys = FACTORS[:, None] * Y
    expected = by_hand("grad", lambda s, at: sum(one(s, y) for y in ys))(1.0, 1.0)
    found = jax.grad(lambda s: jax.vmap(one, (None, 0))(s, ys).sum())(1.0)
    assert float(found) == pytest.approx(float(expected), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("outer", "inner"), PAIRS)
@pytest.mark.parametrize("name", LAMS)
def test_a_fit(name, outer, inner):
    # A derivative holds a cross-validated λ fixed.
    reference = (lambda s, at: loss(fit_at(at, "cv").lam)(s)) if name == "cv" else None
    assert_pair_is_right(outer, inner, loss(LAMS[name]), reference, rel=1e-3)


def statistics(s):
    ensemble = uq.Ensemble(NODES * s, NODES, jnp.exp(s * NODES[:, 0]))
    fit = uq.fit_moments(ensemble, [1.3, 0.9], lam=0.1, regulariser="entropy")
    moments = fit.mean()[0] + fit.std()[1] + fit.cov()[0, 1] + fit.expect(jnp.sin)[0]
    return moments + fit.quantile(0.3)[0] + fit.ess / 100


def hellinger(s):
    # A derivative holds the evaluation points still, so the differences must too.
    points = uq.evaluation_points(uq.Normal(0.5, 2), n=256, key=jax.random.key(0))
    return uq.hellinger(uq.Normal(s, 1), uq.Normal(0, s), points=points, squared=True)


OTHERS = {
    "push_forward": lambda s: ensemble_at(s).mean().sum(),
    "statistics": statistics,
    "hellinger": hellinger,
    "skewness": lambda s: uq.skewness(jnp.array([[1, 0.2], [s, s**3]])),
}


@pytest.mark.slow
@pytest.mark.parametrize(("outer", "inner"), PAIRS)
@pytest.mark.parametrize("name", OTHERS)
def test_another_operation(name, outer, inner):
    assert_pair_is_right(outer, inner, OTHERS[name])
