"""The result of fitting averages."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from jaxuq._checks import is_traced
from jaxuq._compiled import jit
from jaxuq._jax import matmul
from jaxuq.data.summary import Summary
from jaxuq.ensemble.ensemble import Ensemble
from jaxuq.ensemble.evaluate import evaluate
from jaxuq.models.base import ModelLike
from jaxuq.models.readouts import Readout
from jaxuq.moments.choose import Discrepancy, LamRule
from jaxuq.moments.diagnosis import describe, doubts
from jaxuq.moments.kernel import Outcome, fit_kernel
from jaxuq.moments.learnt import labels_of, least_cost
from jaxuq.moments.nodes import as_nodes
from jaxuq.moments.optimisers import Settings
from jaxuq.moments.precision import accurately
from jaxuq.moments.problem import Scalar, Terms
from jaxuq.moments.regularisers import Entropy
from jaxuq.moments.status import Status
from jaxuq.priors.base import Rows
from jaxuq.reference.weighting import Reference
from jaxuq.results.distribution import Distribution
from jaxuq.results.report import Report

_log_ratio = jit(Reference.log_ratio)


class DualVariables(NamedTuple):
    """The density relative to the reference is (eta + xi · v + omega · u)₊, or exp of that sum.

    v is a node's measured columns, and u its outputs. `omega` is zero without a constraint.
    """

    eta: Scalar
    xi: Float[Array, " m"]
    omega: Float[Array, " q"]


class MomentFit(Distribution):
    """A density fitted to measured averages, with every method of `Distribution`."""

    ensemble: Ensemble
    terms: Terms
    rule: LamRule | None
    outcome: Outcome
    settings: Settings = eqx.field(static=True)
    reference: Reference | None
    """The measure that was reweighted, if it was learnt from the data and is not the prior."""

    def __init__(
        self,
        ensemble: Ensemble,
        terms: Terms,
        rule: LamRule | None,
        outcome: Outcome,
        settings: Settings,
        reference: Reference | None = None,
    ) -> None:
        self.ensemble, self.terms, self.rule = ensemble, terms, rule
        self.outcome, self.settings, self.reference = outcome, settings, reference

    @property
    def weights(self) -> Float[Array, " n"]:
        """The fitted probability of each node."""
        return self.outcome.weights

    @property
    def predicted(self) -> Float[Array, " q"]:
        """The fitted mean of each readout, after `A` if there is one."""
        return self.outcome.predicted

    @property
    def residuals(self) -> Float[Array, " m"]:
        """Each fitted average less the measured one, in standard errors if there are any."""
        return self.outcome.residuals

    @property
    def labels(self) -> tuple[str, ...]:
        """What each residual is."""
        return self.terms.target.labels

    @property
    def chi2(self) -> Scalar:
        """Twice the loss: for the quadratic loss, the sum of squared standardised residuals."""
        return self.outcome.chi2

    @property
    def lam(self) -> Scalar:
        """The λ given or chosen. It is infinite when the reference already fits."""
        return self.outcome.lam

    @property
    def objective(self) -> Scalar:
        """The regulariser plus the loss over λ. To train a model, use `training_loss`."""
        return self.outcome.objective

    @property
    def training_loss(self) -> Scalar:
        """What to minimise over a model's own parameters, however λ was set.

        With a learnt reference it is half the least penalised χ² of any near-normal population.
        Otherwise it is `objective` at a λ that does not move with the model: the one given, or 1
        where the error bars would choose it. For `TargetESS` it is the loss alone.
        """
        if self.weights.ndim > 1:
            return jax.vmap(lambda fit: fit.training_loss)(self)
        if not isinstance(self.rule, Discrepancy):
            return self.objective if self.rule is None else self.chi2 / 2
        nodes, terms = as_nodes(self.ensemble), self.terms.without_readings()
        if self.rule.learnt:
            return least_cost(nodes, terms, labels_of(self.ensemble, terms)) / 2
        lam = jnp.ones((), nodes.u.dtype)
        return accurately(fit_kernel, nodes, terms, lam, None, self.settings, widen=False)[
            0
        ].objective

    @property
    def duality_gap(self) -> Scalar:
        """The primal objective less the dual one, which is zero at the optimum."""
        return self.outcome.gap

    @property
    def steps(self) -> Int[Array, ""]:
        """How many steps the optimiser took."""
        return self.outcome.steps

    @property
    def solver(self) -> optax.GradientTransformation:
        """The optimiser, which `bootstrap`, `refine` and `monte_carlo_error` use too."""
        return self.settings.solver

    @property
    def status(self) -> Status | Int[Array, "*batch"]:
        """How the fit ended: a `Status`, or its number under a transformation and in a batch."""
        status = self.outcome.status
        return status if is_traced(status) or status.ndim else Status(int(status))

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether the status is `Status.CONVERGED`."""
        return self.outcome.status == Status.CONVERGED.value

    @property
    def doubts(self) -> tuple[str, ...]:
        """Each reason to distrust this fit, as a sentence. Eager only."""
        return doubts(self.ensemble, self.terms, self.rule, self.outcome, self.reference)

    @property
    def measured_readouts(self) -> dict[int, Readout]:
        target = self.terms.target
        named = isinstance(target.statistics, Summary) and target.A is None
        return target.statistics.readouts if named else {}  # pyright: ignore

    @property
    def dual(self) -> DualVariables:
        """The dual variables, in the units of the data."""
        score, m = self.outcome.score, self.terms.m
        (raw,) = jax.vjp(self.terms.standardise, score.centre)[1](score.slopes + score.idle)
        omega = jnp.zeros(self.ensemble.u.shape[1]) if self.terms.constraint is None else raw[m:]
        return DualVariables(score.level - matmul(raw, score.centre), raw[:m], omega)

    @property
    def setting(self) -> Scalar | LamRule:
        """The λ that was given, or the rule that chose it."""
        return self.lam if self.rule is None else self.rule

    @property
    def model(self) -> ModelLike:
        """The ensemble's model."""
        if self.ensemble.model is None or not self.ensemble.runnable:
            raise ValueError(
                "This needs to solve the model at new points. Pass `model=` to `Ensemble` or "
                "`load`, or use `resample` to draw from the nodes. For a simulator that is not "
                "JAX, fit on the nodes of its `emulate`d model."
            )
        return self.ensemble.model

    def ratio(self, x: Rows) -> Float[Array, " n"]:
        scores, ok = self._scores(x)
        density = self.terms.regulariser.density(scores) * jnp.exp(self._log_reference(x))
        return jnp.where(ok, density, 0)

    def _log_reference(self, x: Rows) -> Float[Array, " #n"]:
        """The log-density, relative to the prior, of the measure that the score reweights."""
        learnt = 0 if self.reference is None else _log_ratio(self.reference, x)
        return learnt - jnp.log1p(-self.dropped_mass)

    def _log_prob(self, x: Rows) -> Float[Array, " n"]:
        if not isinstance(self.terms.regulariser, Entropy):
            return super()._log_prob(x)
        # The exponential of a score can underflow, and its logarithm must stay finite.
        log_prior = self.prior.log_prob_of_rows(x)
        stand_in = self.ensemble.x[jnp.argmax(self.weights)]
        x = jnp.where(jnp.isfinite(log_prior)[:, None], x, stand_in)
        scores, ok = self._scores(x)
        return jnp.where(ok, log_prior + scores + self._log_reference(x), -jnp.inf)

    def _scores(self, x: Rows) -> tuple[Float[Array, " n"], Bool[Array, " n"]]:
        u, ok = evaluate(self.model, x)
        return jnp.where(ok, self.outcome.score(self.terms, x, u), 0), ok

    def _report(self) -> Report:
        return describe(self, self.terms, self.rule, self.outcome, self.reference)
