"""Fit a density to measured averages."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxuq._checks import as_scalar, as_vector, is_traced, require
from jaxuq.data.summary import Summary
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.moments.arguments import as_settings, as_terms, require_dense
from jaxuq.moments.choose import Discrepancy, LamRule, most_chi2
from jaxuq.moments.constraints import Constraint
from jaxuq.moments.diagnosis import failure
from jaxuq.moments.kernel import Outcome, Score, fit_kernel
from jaxuq.moments.learnt import has_spreads, labels_of, learn, outcome_at
from jaxuq.moments.losses import Loss
from jaxuq.moments.nodes import Nodes, as_nodes, without_padding
from jaxuq.moments.optimisers import Settings
from jaxuq.moments.path import cross_validate
from jaxuq.moments.precision import accurately
from jaxuq.moments.problem import Scalar, Terms
from jaxuq.moments.result import MomentFit
from jaxuq.moments.status import Status
from jaxuq.moments.target import Covariance
from jaxuq.reference.weighting import Reference

T = TypeVar("T")


class FitError(RuntimeError):
    """A fit did not converge. `fit` is the result that `throw=False` would have returned."""

    def __init__(self, message: str, fit: MomentFit | None = None) -> None:
        super().__init__(message)
        self.fit = fit


class InfeasibleError(FitError, ValueError):
    """No density meets the target, the constraint or the error bars. `fit` comes nearest."""


def fit_moments(
    ensemble: Ensemble,
    y: Any,
    *,
    sigma: Any = None,
    lam: Any = None,
    reference: Literal["learnt", "prior"] | None = None,
    solver: optax.GradientTransformation | None = None,
    throw: bool = True,
    A: Any = None,
    loss: Loss | None = None,
    constraint: Constraint | None = None,
    regulariser: Literal["l2", "entropy"] = "l2",
    start: MomentFit | None = None,
    max_steps: int | None = None,
) -> MomentFit:
    """Find the density ρ, relative to a reference measure, that is flattest for its misfit.

    It minimises ½ E[ρ²] + loss((A E[ρ u] - y) / sigma) / lam, with expectations under the reference
    (Villalón, Yang and Sing Long 2024). It works under `jit`, `vmap`, `grad` and `jacfwd`. An eager
    call on float32 nodes works in float64 where it needs to, and returns float32.

    Args:
        ensemble: nodes of the prior, with the model's outputs u.
        y: the measured mean of each readout, a `Summary` or a `Covariance`. A batch of summaries
            gives a batch of fits.
        sigma: error bars on `y`: a scalar, a vector of standard errors or a covariance matrix.
        lam: how much misfit to trade for flatness; 0 matches `y` exactly. The default needs error
            bars, and is the largest value that fits within them. `TargetESS(n)` and `"cv"` choose
            it by effective sample size and by cross-validation.
        reference: "learnt" fits a normal law, in the prior's scale, and reweights that only if it
            fails the test of fit. It is the default for a `Summary` with SDs and no `lam`. In every
            other case the reference is the "prior", and the answer is wider than the population.
        solver: `newton()`, `nesterov()`, `sgd()` or any Optax optimiser. The default is Newton's
            method, but from 256 averages on it tries `nesterov()` first.
        throw: whether a failure raises an error. Otherwise read the result's `status`.
        A: a matrix that maps the outputs to what was measured.
        loss: `Quadratic()`, the default, `Huber()`, `L1()`, `Interval()` or your own `Loss`.
        constraint: a set, such as `Bounds` or `Within`, that must hold the outputs' means.
        regulariser: `"entropy"` puts E[ρ log ρ] for ½ E[ρ²], so that the density is positive.
        start: an earlier fit of the same averages, on any nodes, to start from.
        max_steps: the optimiser's limit for each λ: 1,000 for Newton, and 20,000 for the others.
    """
    if isinstance(y, Summary) and y.mean.ndim > 1:
        shared = {"sigma": sigma, "lam": lam, "reference": reference, "solver": solver, "A": A}
        shared |= {"loss": loss, "constraint": constraint, "regulariser": regulariser}
        each = partial(
            fit_moments, ensemble, throw=throw, start=start, max_steps=max_steps, **shared
        )
        return jax.vmap(each)(y)
    terms = as_terms(ensemble, y, sigma, A, loss, constraint, regulariser)
    settings = as_settings(solver, max_steps, terms.count_columns(ensemble.u))
    if _learns(reference, terms, lam):
        require_dense(terms.m, "a learnt reference", '`reference="prior"` has none.')
        lam = Discrepancy(learnt=True)
    if isinstance(lam, str):
        if lam != "cv":
            raise ValueError(f'`lam` must be a number, a TargetESS or "cv", but is {lam!r}.')
        lam = cross_validate(as_nodes(ensemble), terms, settings.for_certain)
    fit = solve_terms(ensemble, terms, _as_lam(lam, terms), settings, start)
    return checked(fit) if throw else fit


def moment_cost(
    ensemble: Ensemble, means: Any, *, regulariser: Literal["l2", "entropy"] = "l2"
) -> Float[Array, ""]:
    """R_U(means): the least ½ E[ρ²] among the densities with these output means.

    It is convex in `means`, and infinite where no density has them. `jax.grad` gives its gradient.
    """
    means = means if isinstance(means, Covariance) else as_vector(means, "means")
    fit = fit_moments(ensemble, means, lam=0, regulariser=regulariser, throw=False)
    infeasible = fit.status == Status.INFEASIBLE
    return jnp.where(infeasible, jnp.inf, checked(fit, unless=infeasible).objective)


def solve_terms(
    ensemble: Ensemble, terms: Terms, lam: Scalar | LamRule, settings: Settings, start: Any = None
) -> MomentFit:
    """`fit_moments`, for arguments that are already checked."""
    if start is not None and not (
        isinstance(start, MomentFit)
        and _columns(start.ensemble, start.terms) == _columns(ensemble, terms)
    ):
        raise ValueError("`start` must be an earlier fit of the same averages and constraint.")
    if isinstance(lam, Discrepancy) and lam.learnt:
        return Fitter(ensemble, settings).about_learnt(terms)
    return Fitter(ensemble, settings)(terms, lam, start)


class Fitter:
    """Fits on one ensemble, padded once. Once one needs float64, the rest start there."""

    def __init__(self, ensemble: Ensemble, settings: Settings) -> None:
        self.ensemble, self.nodes = ensemble, as_nodes(ensemble)
        self.settings, self.widen = settings, False

    def __call__(
        self, terms: Terms, lam: Scalar | LamRule, start: MomentFit | None = None
    ) -> MomentFit:
        result = partial(self.result, terms, lam if isinstance(lam, LamRule) else None)
        return self._solve(self.nodes, terms, lam, start and start.outcome.score, result)

    def about_learnt(self, terms: Terms, lam: Any = None) -> MomentFit:
        """Learn the reference. Reweight it at `lam`, or by default only if it does not fit."""
        bare = terms.without_readings()
        reference, weights = learn(self.nodes, bare, labels_of(self.ensemble, terms))
        return self.about(terms, reference, outcome_at(self.nodes, bare, weights), lam)

    def about(self, terms: Terms, reference: Reference, as_learnt: Outcome, lam: Any) -> MomentFit:
        """The same, for a reference that has been learnt."""
        stands, kept = reference.fits if lam is None else float(lam) == np.inf, as_learnt

        def reweighted_at(setting: Any) -> Outcome:
            nodes = self.nodes._replace(weights=as_learnt.weights)
            return self._solve(nodes, terms, setting, None, lambda outcome: outcome)

        if terms.constraint is not None:
            # At λ = ∞ the reference moves only as far as the constraint requires.
            kept = reweighted_at(as_learnt.lam)
            within = kept.chi2 <= jnp.maximum(most_chi2(terms), 1.01 * as_learnt.chi2)
            stands &= within & (kept.status == Status.CONVERGED)
        reweighted = partial(reweighted_at, Discrepancy() if lam is None else lam)
        if is_traced(stands):
            outcome = jax.lax.cond(stands, lambda: kept, reweighted)
        else:
            outcome = kept if stands else reweighted()
        return self.result(terms, Discrepancy(learnt=True), outcome, reference)

    def _solve(
        self, nodes: Nodes, terms: Terms, lam: Any, start: Score | None, finish: Callable[..., T]
    ) -> T:
        def attempt(*arguments: Any, widen: bool) -> tuple[T, Array]:
            # The result is put together while the kernel runs, before anything waits for it.
            outcome, accurate = fit_kernel(*arguments, settings=self.settings, widen=widen)
            return finish(outcome), accurate

        arguments = nodes, terms.without_readings(), lam, start
        # A low-rank solver does not whiten the columns, which float32 can seldom afford.
        widen = self.widen or self.settings.rank(terms.count_columns(nodes.u)) is not None
        result, self.widen = accurately(attempt, *arguments, widen=widen)
        return result

    def result(
        self, terms: Terms, rule: LamRule | None, outcome: Outcome, reference: Any = None
    ) -> MomentFit:
        outcome = outcome._replace(weights=without_padding(outcome.weights, len(self.ensemble.u)))
        return MomentFit(self.ensemble, terms, rule, outcome, self.settings, reference)


def settings_for_refits(fit: MomentFit) -> Settings:
    """The fit's own solver, with at least the default number of steps."""
    default = as_settings(fit.settings.for_certain.solver, None)
    return fit.settings._replace(max_steps=max(default.max_steps, fit.settings.max_steps))


def checked(fit: MomentFit, unless: Any = False) -> MomentFit:
    """Raise if the fit failed."""
    if is_traced(fit.status):
        failed = ~fit.converged & ~jnp.asarray(unless)
        messages = [f"The fit's status is {status.name}. {_ADVICE}" for status in Status]
        status = eqx.branched_error_if(fit.status, failed, fit.status, messages)
        # Every output waits for the check, and sharded weights stay where they are.
        outcome = jax.tree.map(lambda leaf: jnp.where(status < 0, 0, leaf), fit.outcome)
        return MomentFit(fit.ensemble, fit.terms, fit.rule, outcome, fit.settings, fit.reference)
    status = fit.status
    if status == Status.CONVERGED or unless:
        return fit
    message = failure(*jax.lax.stop_gradient((fit.terms, fit.outcome)))
    if status == Status.INVALID:
        raise ValueError(message)
    unreachable = status in (Status.INFEASIBLE, Status.INCONSISTENT)
    raise (InfeasibleError if unreachable else FitError)(message, fit)


_ADVICE = (
    "Call `fit_moments` outside `jit` and `vmap` for the cause, or pass `throw=False`. Under a "
    "transformation a fit has only the precision of its ensemble, and float32 may need x64."
)


def _columns(ensemble: Ensemble, terms: Terms) -> tuple[int, int]:
    return terms.m, 0 if terms.constraint is None else ensemble.u.shape[1]


def _learns(reference: Any, terms: Terms, lam: Any) -> bool:
    if reference not in (None, "learnt", "prior"):
        raise ValueError(f'`reference` must be "learnt", "prior" or None, but is {reference!r}.')
    possible = lam is None and has_spreads(terms)
    if reference == "learnt" and not possible:
        raise ValueError('`reference="learnt"` needs a Summary with SDs as `y`, and no `lam`.')
    return possible and reference != "prior"


def _as_lam(lam: Any, terms: Terms) -> Scalar | LamRule:
    if lam is None and terms.target.sigma is None:
        raise ValueError(
            "Give error bars as `sigma`, so that λ can be chosen from them, or give `lam`. "
            "`lam=0` matches `y` exactly."
        )
    if lam is None or isinstance(lam, LamRule):
        return Discrepancy() if lam is None else lam
    if not is_traced(lam) and isinstance(lam, int | float):
        require(lam >= 0, f"`lam` must not be negative or NaN, but is {lam}.", lam)
        # The kernel takes a NumPy scalar faster than a separate transfer to the device.
        with np.errstate(over="ignore"):
            return jnp.result_type(float).type(lam)
    lam = as_scalar(lam, "lam", finite=False)
    return lam if is_traced(lam) else require(lam >= 0, "`lam` must not be negative or NaN.", lam)
