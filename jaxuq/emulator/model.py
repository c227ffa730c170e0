"""The emulator as a model, and the function that fits one."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxuq._arrays import library
from jaxuq._checks import as_vector, is_traced, require_eager
from jaxuq._compiled import jit
from jaxuq._jax import divide, matmul
from jaxuq.emulator.expansion import fit_expansion
from jaxuq.engines.task import Runs
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.models.base import Driver, Function, Model, ModelLike, as_model
from jaxuq.models.readouts import Readout, Readouts
from jaxuq.reference.coordinates import Coordinates
from jaxuq.results.report import Report, TextTable

MAX_INPUTS, MAX_RUNS, MAX_NUMBERS = 50, 20_000, 10**7
# How far past the outermost runs an emulator reaches, as a share of their range, if the prior goes
# on: about five SDs of a normal prior. With no prior the runs are taken to fill a box.
_MARGIN, _MARGIN_OF_BOX = 0.35, 0.05
_MOST_ROWS = 12


class Domain(NamedTuple):
    """The box of inputs in which an emulator holds. A fixed input has equal bounds."""

    lower: Float[Array, " d"]
    upper: Float[Array, " d"]
    logged: Bool[Array, " d"]

    @staticmethod
    def of(ensemble: Ensemble) -> "Domain":
        prior, x = ensemble.prior, np.asarray(ensemble.x, float)
        x = x[np.isfinite(x).all(1)]
        coordinates = Coordinates.of(prior, x, np.full(len(x), 1 / len(x)))
        logged = np.zeros(x.shape[1], bool)
        logged[list(coordinates.free)] = coordinates.logged
        logged &= x.min(0) > 0
        ends = _straight(np.stack([x.min(0), x.max(0)]), logged)
        ends += np.ptp(ends, 0) * [[-1], [1]] * (_MARGIN_OF_BOX if prior is None else _MARGIN)
        ends = np.where(logged, np.exp(np.where(logged, ends, 0)), ends)
        if prior is not None:
            ends = np.clip(ends, *np.array(prior.bounds, float))
        ends = np.where(np.ptp(x, 0) > 0, np.sort([*ends, x.min(0), x.max(0)], 0)[[0, -1]], x[0])
        return Domain(*ends, logged)  # pyright: ignore[reportArgumentType, reportCallIssue]

    def to_z(self, x: Any) -> Any:
        """Coordinates in which the box is [−1, 1]. A fixed input is at 0."""
        low, high, y = (_straight(each, self.logged) for each in (self.lower, self.upper, x))
        return ((y - low) - (high - y)) / library(x).where(low < high, high - low, np.inf)

    def to_x(self, z: np.ndarray) -> np.ndarray:
        low, high = (_straight(each, self.logged) for each in (self.lower, self.upper))
        y = low + (high - low) * (z + 1) / 2
        x = np.where(self.logged, np.exp(np.where(self.logged, y, 0)), y)
        return np.clip(x, self.lower, self.upper)

    def holds(self, x: Float[Array, " d"]) -> Bool[Array, ""]:
        """Rounding past a bound does not count, since nodes may be drawn in float32."""
        slack = 1e-5 * jnp.where(self.logged, abs(x), abs(x) + self.upper - self.lower)
        return jnp.all((x >= self.lower - slack) & (x <= self.upper + slack))


def _straight(x: Any, logged: Any) -> Any:
    xp = library(x, logged)
    return xp.where(logged, xp.log(xp.where(logged & (x > 0), x, 1)), x)


class Emulator(Model):
    """A polynomial that `emulate` fitted to a simulator's runs. It is an ordinary JAX model.

    `outputs` are those of the runs. Each row of `residuals` is the emulator's error at one run when
    that run is left out of the fit. It gives NaN outside its `bounds`, and where runs failed.
    """

    domain: Domain
    degrees: Int[Array, "terms factors"]
    factors: Int[Array, "terms factors"]
    """The input of each polynomial in a term, whose degree is in `degrees`."""
    coefficients: Float[Array, "terms q"]
    knees: Float[Array, " q"]
    outputs: Float[Array, "n q"]
    residuals: Float[Array, "n q"]
    succeeded: Float[Array, "n d"]
    failed: Float[Array, "failures d"]
    highest: int = eqx.field(static=True)
    names: tuple[str, ...] = eqx.field(static=True)
    rows: tuple[Readout, ...] | None = eqx.field(static=True)

    def __call__(self, x: Any) -> Float[Array, " q"]:
        x = as_vector(x, "x", finite=False)
        if x.size != len(self.names):
            raise ValueError(
                f"`x` has {x.size} values, but the emulator's inputs are {self.names}."
            )
        return _evaluate(self, x)

    def run(self, x: jax.ShapeDtypeStruct, driver: Driver) -> tuple[Runs, ModelLike]:
        return Function(self).run(x, driver)

    def readouts(self, x: jax.ShapeDtypeStruct | None = None) -> Readouts | None:
        if self.rows is None:
            return None
        arms, times, names = zip(*self.rows, strict=True)
        return Readouts(arms, np.array(times, float), names)

    @property
    def bounds(self) -> tuple[Float[Array, " d"], Float[Array, " d"]]:
        """The lower and upper corners of the box of inputs that the runs cover."""
        return self.domain.lower, self.domain.upper

    @property
    def error(self) -> Float[Array, " q"]:
        """Each output's root-mean-square error, by leave-one-out cross-validation."""
        return _root_mean_square(self.residuals)

    @property
    def approximate(self) -> bool:
        return True

    def error_near(self, x: jax.ShapeDtypeStruct, u: Float[Array, " q"]) -> Float[Array, " q"]:
        return _error_near(self.outputs, self.residuals, self.knees, u)

    @property
    def limits(self) -> str:
        if is_traced(self):
            return ""
        ends = zip(self.names, *map(np.asarray, self.bounds), strict=True)
        box = ", ".join(f"{name} from {low:.4g} to {high:.4g}" for name, low, high in ends)
        failures = ", and not where they failed" if len(self.failed) else ""
        return f"An emulator has outputs only where its simulator was run{failures}: {box}."

    def __str__(self) -> str:
        return repr(self) if is_traced(self) else self._report().text()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return self._report().html()

    def _report(self) -> Report:
        u, residuals = np.asarray(self.outputs, float), np.asarray(self.residuals, float)
        error, sd = np.sqrt(np.mean(residuals**2, 0)), u.std(0)
        share = np.divide(error, sd, out=np.zeros_like(sd), where=np.ptp(u, 0) > 0)
        shown = np.sort(np.argsort(-share, kind="stable")[:_MOST_ROWS])
        rows = [
            (self._label(j), f"{error[j]:.3g}", f"{abs(residuals[:, j]).max():.3g}")
            + (f"{sd[j]:.3g}", f"{100 * share[j]:.2g}%")
            for j in shown
        ]
        first = "output" + f" (worst {len(shown)} of {len(sd)})" * (len(shown) < len(sd))
        headline = (
            f"Emulator of {len(u):,} runs: the worst output's cross-validated error is "
            f"{100 * share.max():.2g}% of its SD"
        )
        header = first, "rms error", "largest", "SD of the runs", "error / SD"
        return Report(headline, [TextTable(header, rows)], [self.limits])

    def _label(self, index: int) -> str:
        arm, time, name = self.rows[index] if self.rows else Readout()
        at = "" if time is None else f" at t = {time:g}"
        return f"{name or f'u{index}'}{at}" + f" in {arm}" * (arm is not None)


@jit
def _evaluate(emulator: Emulator, x: Float[Array, " d"]) -> Float[Array, " q"]:
    z, holds = emulator.domain.to_z(x), emulator.domain.holds(x)
    z = jnp.where(holds, z, 0)
    table = [jnp.ones_like(z), z]
    while len(table) <= emulator.highest:
        table.append(2 * z * table[-1] - table[-2])
    places = emulator.degrees * len(z) + emulator.factors
    factors = jnp.concatenate(table).at[places.T].get(mode="promise_in_bounds")
    u = emulator.knees * jnp.sinh(matmul(factors.prod(0), emulator.coefficients))
    if len(emulator.failed) > 1:
        # Two of the three nearest runs must have failed, so a lone accident leaves no hole.
        holds &= _second_nearest(emulator.succeeded, z) <= _second_nearest(emulator.failed, z)
    return jnp.where(holds, u, jnp.nan).astype(x.dtype)


def _second_nearest(sites: Float[Array, "n d"], z: Float[Array, " d"]) -> Float[Array, ""]:
    squares = sum((column - at) ** 2 for column, at in zip(sites.T, z, strict=True))
    return jnp.min(squares, where=squares > jnp.min(squares), initial=jnp.inf)


@jit
def _root_mean_square(rows: Float[Array, "n q"]) -> Float[Array, " q"]:
    largest = abs(rows).max(0)  # Squares may leave the range of float32.
    return largest * jnp.sqrt(jnp.mean(divide(rows, largest) ** 2, 0))


@jit
def _error_near(outputs: Array, residuals: Array, knees: Array, u: Array) -> Float[Array, " q"]:
    """Over the tenth of the runs whose outputs are nearest to `u`, on the scale of the fit."""
    outputs, residuals, knees, u = jax.lax.stop_gradient((outputs, residuals, knees, u))
    known, t = jnp.isfinite(u), jnp.arcsinh(outputs / knees)
    gaps = jnp.where(known, divide(t - jnp.arcsinh(u / knees), t.std(0)), 0)
    nearest = jax.lax.top_k(-jnp.sum(gaps**2, 1), min(len(t), max(20, len(t) // 10)))[1]
    scaled = residuals * (
        jnp.hypot(knees, jnp.where(known, u, outputs)) / jnp.hypot(knees, outputs)
    )
    return jnp.where(known.any(), _root_mean_square(scaled[nearest]), _root_mean_square(scaled))


def emulate(ensemble: Ensemble) -> Emulator:
    """Fit a fast JAX model to the runs of a simulator, and cross-validate it. Eager only.

    The emulator takes the simulator's place anywhere, and keeps its labels. `print` it to see its
    error. A fit adds that error to the data's, and refuses an emulator whose error is the larger.

    Args:
        ensemble: a few hundred runs over a prior, from `push_forward` or `Ensemble(x, u, prior=)`.
    """
    if not isinstance(ensemble, Ensemble):
        raise TypeError(
            "`ensemble` must come from `push_forward` or `Ensemble(x, u)`, but is a "
            f"{type(ensemble).__name__}."
        )
    require_eager("emulate", ensemble)
    x, u, ok = np.asarray(ensemble.x, float), np.asarray(ensemble.u, float), np.array(ensemble.ok)
    free = np.flatnonzero(np.ptp(x[ok], 0))
    _require_size(len(np.unique(x[ok], axis=0)), len(x), len(free), u.shape[1])
    domain = Domain.of(ensemble)
    z = domain.to_z(x)
    expansion, residuals = fit_expansion(z[ok][:, free], u[ok])
    # A term has few inputs of a degree above 0, and only those are multiplied.
    most = max(np.count_nonzero(expansion.degrees, 1).max(), 1)
    factors = np.argsort(expansion.degrees == 0, axis=1, kind="stable")[:, :most]
    degrees = np.take_along_axis(expansion.degrees, factors, 1)
    table = None
    if ensemble.model is not None:
        like = jax.ShapeDtypeStruct(x.shape[1:], ensemble.x.dtype)
        table = as_model(ensemble.model).readouts(like)
    arrays = domain, degrees, free[factors].astype(np.int32), *expansion[1:], u[ok], residuals
    return Emulator(  # pyright: ignore[reportCallIssue]
        *jax.device_put((*arrays, z[ok], z[~ok & np.isfinite(x).all(1)])),
        highest=int(degrees.max()),
        names=tuple(ensemble.names),
        rows=tuple(table.rows()) if table and len(table.names) == u.shape[1] else None,
    )


def _require_size(distinct: int, runs: int, inputs: int, outputs: int) -> None:
    if inputs > MAX_INPUTS or runs > MAX_RUNS or runs * outputs > MAX_NUMBERS:
        raise ValueError(
            f"`ensemble` has {inputs:,} inputs that vary, {runs:,} runs and {outputs:,} outputs. "
            f"The limits are {MAX_INPUTS} inputs, {MAX_RUNS:,} runs, and {MAX_NUMBERS:,} outputs "
            "over all the runs."
        )
    if distinct < (least := 10 + 2 * inputs):
        raise ValueError(
            f"`ensemble` has {distinct} good runs at distinct inputs, and an emulator of {inputs} "
            f"inputs needs at least {least}. A few hundred are usual."
        )
