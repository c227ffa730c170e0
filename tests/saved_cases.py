"""What is saved under tests/data/saved, and the code that those files leave out.

Files of every released version are checked against these functions: add to them, never edit them.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxuq as uq

SAVED = Path(__file__).parent / "data" / "saved"
V1, CURRENT = SAVED / "v1", max(SAVED.glob("v*"), key=lambda folder: int(folder.name[1:]))
TIMES = np.array([0.5, 1.0, 2.0])
NODES = 256


def plane(x):
    return jnp.array([x[0] + x[1], x[0] - 2 * x[1]])


def arm(dose):
    def curves(x):
        left = dose * x[1] * jnp.exp(-x[0] * TIMES)
        return jnp.stack([left, dose * x[1] - left], 1)

    return uq.Labelled(curves, TIMES, ("drug", "$ave$"))


ARMS = uq.Arms(low=arm(1.0), high=arm(3.0))


def in_disc(x):
    return jnp.sum((x - 0.5) ** 2) < 0.25


class Doubled(uq.Loss):
    def __call__(self, residuals):
        return residuals**2

    def prox(self, residuals, step):
        return residuals / (1 + 2 * step)


class Positive(uq.Constraint):
    def project(self, means):
        return jnp.maximum(means, jnp.array([0, -jnp.inf]))


def disc():
    return uq.Truncated(uq.Box([0.0, 0.0], [1.0, 1.0]), where=in_disc)


def code_of(name):
    """What `load` needs beside the file."""
    if name == "own_code":
        return {"model": plane, "prior": disc(), "loss": Doubled(), "constraint": Positive()}
    if name in ("priors", "inversion", "emulated"):
        return {}
    return {"model": ARMS if name in ("table", "selected", "learnt", "population") else plane}


def table():
    """Twelve animals an arm, read at the last two times, with a limit of detection."""
    rng = np.random.default_rng(0)
    rows = []
    for name, model in ARMS.arms.items():
        for animal, x in enumerate(np.exp(rng.normal([-0.5, 0.0], 0.3, (12, 2)))):
            for time, (drug, other) in zip(TIMES[1:], model(x).reshape(3, 2)[1:], strict=True):
                drug = "<0.2" if drug < 0.2 else float(drug)
                rows.append((name, f"{name}{animal}", time, drug, float(other)))
    return dict(zip(("arm", "id", "time", "drug", "$ave$"), zip(*rows, strict=True), strict=True))


def build():
    """Between them these hold every kind of the format."""
    key = jax.random.key(0)

    def nodes(prior, model=plane):
        return uq.push_forward(model, prior, NODES, key=key)

    square = nodes(uq.Box([0.0, 0.0], [1.0, 1.0], names=["a", "β"]))
    rates = uq.Product(rate=uq.LogBox(0.1, 3.0), size=uq.LogNormal(0.0, 0.6))
    summary = uq.read_measurements(
        table(), value=["drug", "$ave$"], arm="arm", subject="id", noise=0.02, quantiles=0.5
    )
    y, moments = [1.2, -0.3], uq.Covariance([1.0, -0.5], [[0.1, -0.05], [-0.05, 0.2]])
    first = uq.fit_moments(square, y, lam=0.1, loss=uq.L1(), constraint=uq.Within(y, 1.0))
    priors = uq.Product(
        uq.Ball(2, p=np.inf),
        uq.Mixture([uq.Normal(), uq.Box(2, 3)], [3, 1]),
        uq.Truncated(uq.Normal(), 0.0),
        uq.Polytope([[1.0, 1.0]], 1.0, lower=0.0),
    )
    x = np.array(priors.nodes(key, 32))
    u = np.where(np.arange(32)[:, None] == 3, np.nan, x[:, :2])
    labels = uq.Arms(only=uq.Labelled(None, [1.0, 2.0]))
    observed = uq.Normal([1.0, -0.5], [0.2, 0.3])
    return {
        "priors": uq.Ensemble(x, u, np.arange(1, 33), prior=priors, model=labels),
        "table": uq.fit_moments(nodes(rates, ARMS), summary, reference="prior"),
        "learnt": uq.fit_moments(nodes(rates, ARMS), summary),
        "population": uq.fit_population(ARMS, rates, summary, key=key, shared="size"),
        "selected": nodes(rates, ARMS).select([7, 0]),
        "emulated": nodes(rates, uq.emulate(uq.push_forward(ARMS, rates, 24, key=key))),
        "fixed_input": nodes(uq.Product(a=uq.Box(0.0, 1.0), b=0.5)),
        "covariance": uq.fit_moments(
            square, moments, sigma=0.02, lam=uq.TargetESS(200), regulariser="entropy"
        ),
        "huber": uq.fit_moments(
            square, [0.9], A=[[1, 1]], lam=0.1, loss=uq.Huber(), constraint=uq.Bounds(-1, 2)
        ),
        "chained": uq.fit_moments(
            nodes(first),
            y,
            sigma=[[0.01, 0.002], [0.002, 0.01]],
            lam=1,
            loss=uq.Interval(-0.1, 0.1),
        ),
        "own_code": uq.fit_moments(
            nodes(disc()), y, lam=0.1, loss=Doubled(), constraint=Positive()
        ),
        "inversion": uq.invert(square, uq.Box([0.6, -1.0], [1.4, 0.0]), bins=2),
        "density_ratio": uq.density_ratio(square, observed.nodes(key, 64)),
    }


def facts(result):
    """What a user would see of a result."""
    ensemble = getattr(result, "ensemble", result)
    weights, x = np.asarray(result.weights), np.asarray(ensemble.x)
    found = {"names": list(ensemble.names), "mean": (weights @ x).tolist()}
    found["outputs"] = (weights @ np.asarray(ensemble.filled)).tolist()
    if isinstance(result, uq.MomentFit):
        found |= {"labels": list(result.labels), "residuals": result.residuals.tolist()}
        found |= {"lam": float(result.lam), "converged": bool(result.converged)}
    if isinstance(result, uq.Population):
        found["table"] = result.table().to_numpy().tolist()
    measure = ensemble.prior if result is ensemble else result
    return found | {"pdf": jax.jit(lambda m, x: m.pdf(x))(measure, x[:4]).tolist()}
