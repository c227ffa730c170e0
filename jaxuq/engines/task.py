"""A task is one model, traced for inputs of one length and precision, and ready to run on rows."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from jaxuq._compiled import jit
from jaxuq.engines import retry
from jaxuq.engines.batches import SOLVE_ROWS, Backend, Kernel, Results, Row, run_all, xla_kernel
from jaxuq.engines.jaxprs import primitives, with_parameters
from jaxuq.engines.retry import Attempt
from jaxuq.engines.snapshot import Traced
from jaxuq.engines.status import checked, status_of_inputs
from jaxuq.engines.tolerances import require_attainable


class Runs(NamedTuple):
    """Outputs, NaN in failed rows, each row's `SolveStatus`, and for an ODE what solved it.

    `chosen` holds the settings of the model that the pilot chose, by name.
    """

    u: Float[Array, "n q"]
    status: Int[Array, " n"]
    backend: Backend | None = None
    chosen: Mapping[str, Any] = MappingProxyType({})


class Demand(NamedTuple):
    """What a kernel is for: how many rows, on which `backend` if one is forced."""

    backend: Backend | None
    rows: int
    # A lone `model(x)`, which should not pay for the padding of a group.
    alone: bool = False
    # Each row's Jacobian in place of its outputs.
    jacobian: bool = False


@dataclass(frozen=True)
class Task(abc.ABC):
    """`retrace` makes the same model's task for another `x`, such as one in float64."""

    x: jax.ShapeDtypeStruct
    arrays: list[Any]
    retrace: Callable[[jax.ShapeDtypeStruct], "Task"]

    @property
    @abc.abstractmethod
    def outputs(self) -> int: ...

    @abc.abstractmethod
    def attempts(self, eager: bool) -> tuple[Attempt, ...]:
        """The rungs of the retry policy that apply."""

    @abc.abstractmethod
    def row(self, attempts: Sequence[Attempt]) -> Row:
        """The pure function of one input that makes these attempts in turn."""

    def kernel(self, attempt: Attempt, rows: Any, demand: Demand) -> Kernel:
        """What makes one attempt eagerly, on inputs like `rows`."""
        _refuse_fused(demand.backend)
        return xla_kernel(self.row([attempt]), rows, self.outputs, _group(len(rows)), None)

    def jacobian_kernel(
        self, attempt: Attempt, rows: Any, demand: Demand, other: Callable[[Any], Kernel]
    ) -> Kernel:
        """The same for the Jacobians, where `other(rows)` would differentiate `row`."""
        return other(rows)

    @property
    def working_size(self) -> int:
        """About how many numbers one row holds while it runs."""
        return self.x.size + self.outputs

    def run_one(self, x: Float[Array, " d"]) -> tuple[Array, Array]:
        """Make every attempt on one input, under any transformation."""
        return _call_row(self.row(self.attempts(eager=False)), x)

    def run_traced(self, x: Float[Array, "n d"], backend: Backend | None) -> Results:
        """Make every attempt on every row, under any transformation."""
        _refuse_fused(backend)
        return run_all(self.row(self.attempts(eager=False)), _group(len(x)), x)

    def traced_backend(self, backend: Backend | None) -> Backend | None:
        """The engine that `run_traced` uses."""
        return None

    @property
    def needs_pilot(self) -> bool:
        """Whether the first attempt on a few rows should decide how all of them start."""
        return False

    def after_pilot(self, status: Any) -> tuple["Task", Any]:
        """The task to go on with, and the solver that was chosen."""
        return self, None

    def tightened(self, error: Callable[["Task"], float]) -> tuple["Task", float] | None:
        """The task with a smaller tolerance, and that tolerance, if its `error` calls for one."""
        return None


@jit
def _call_row(row: Row, x: Array) -> tuple[Array, Array]:
    return row(x)


def _group(rows: int) -> int:
    """How many of so many `rows` to `vmap` together."""
    return min(256 if jax.default_backend() == "cpu" else 2**16, 1 << (rows - 1).bit_length())


def _refuse_fused(backend: Backend | None) -> None:
    if backend == "fused":
        raise ValueError(
            '`backend="fused"` needs `model` to be an ODEModel, or to call one it can run.'
        )


@dataclass(frozen=True)
class FunctionTask(Task):
    """A plain function of x."""

    function: Traced

    @property
    def outputs(self) -> int:
        return self.function.results.size

    def attempts(self, eager: bool) -> tuple[Attempt, ...]:
        # Code behind a callback has fixed types, and may be costly to run again.
        fixed = self.function.calls_back or self.function.draws
        may_widen = eager and self.x.dtype == np.float32 and not fixed
        return retry.attempts(None, may_widen=may_widen)

    def row(self, attempts: Sequence[Attempt]) -> Row:
        return Partial(_call, self.function, self.arrays)

    def kernel(self, attempt: Attempt, rows: Any, demand: Demand) -> Kernel:
        if backend := self.traced_backend(demand.backend):
            # Each group is one call of the fused kernel, which is small beside its rows' work.
            group = min(8 * _group(len(rows)), 1 << (len(rows) - 1).bit_length())
            return xla_kernel(self._on(demand.backend), rows, self.outputs, group, backend)
        kernel = super().kernel(attempt, rows, demand)
        if not self.function.always_calls_back:
            return kernel
        # Code behind a callback may be costly, so its groups of rows are not padded.
        row, x64 = self.row([attempt]), jax.config.read("jax_enable_x64")

        def call(x: Any) -> Any:
            if not len(x):
                return np.empty((0, self.outputs), x.dtype), np.empty(0, np.int32)
            with jax.enable_x64(x64):
                results = run_all(row, len(x), x)
            return tuple(map(np.asarray, results)) if isinstance(x, np.ndarray) else results

        return kernel._replace(call=call, most=kernel.group)

    def run_traced(self, x: Float[Array, "n d"], backend: Backend | None) -> Results:
        if not self.traced_backend(backend):
            _refuse_fused(backend)
            if not self.function.always_calls_back:
                return super().run_traced(x, backend)
        return run_all(self._on(backend), len(x), x)

    def traced_backend(self, backend: Backend | None) -> Backend | None:
        """The engine of the ODE models that the function calls, if any of them may be fused."""
        return (backend or "fused") if _solves(self.function) else None

    def _on(self, backend: Backend | None) -> Row:
        function = _forced(self.function, backend) if backend else self.function
        return Partial(_call, function, self.arrays)


@dataclass(frozen=True)
class ComposedTask(FunctionTask):
    """A function that calls ODE models at this `rtol`, and also gives a `SolveStatus`."""

    rtol: float | None

    @property
    def outputs(self) -> int:
        return self.function.results[0].size

    def attempts(self, eager: bool) -> tuple[Attempt, ...]:
        # The solves inside are traced, so they cannot tell when float32 is not enough.
        last = super().attempts(eager)[-1]
        if not last.widened:
            require_attainable(self.rtol, self.x.dtype)
        return (last,)

    def traced_backend(self, backend: Backend | None) -> Backend:
        return super().traced_backend(backend) or "diffrax"


@lru_cache(maxsize=64)
def _solves(function: Traced) -> bool:
    return SOLVE_ROWS in primitives(function.jaxpr)


@lru_cache(maxsize=64)
def _forced(function: Traced, backend: Backend) -> Traced:
    def change(parameters: dict[str, Any]) -> dict[str, Any]:
        return {"job": replace(parameters["job"], backend=backend)}

    return replace(function, jaxpr=with_parameters(function.jaxpr, SOLVE_ROWS, change))


def _call(function: Traced, arrays: list[Any], x: Array) -> tuple[Array, Array]:
    u = function(arrays, x)
    return checked(*u) if isinstance(u, tuple) else checked(u, status_of_inputs(x))


@dataclass(frozen=True)
class JacobianTask(Task):
    """Its outputs are another task's Jacobian, flattened by rows."""

    inner: Task

    @staticmethod
    def of(task: Task) -> "JacobianTask":
        return JacobianTask(task.x, task.arrays, lambda x: JacobianTask.of(task.retrace(x)), task)

    @property
    def outputs(self) -> int:
        return self.inner.outputs * self.x.size

    def attempts(self, eager: bool) -> tuple[Attempt, ...]:
        return self.inner.attempts(eager)

    def row(self, attempts: Sequence[Attempt]) -> Row:
        return Partial(_jacobian, self.inner.row(attempts))

    def kernel(self, attempt: Attempt, rows: Any, demand: Demand) -> Kernel:
        def by_jax(rows: Any) -> Kernel:
            return xla_kernel(self.row([attempt]), rows, self.outputs, self._group(rows), None)

        return self.inner.jacobian_kernel(attempt, rows, demand._replace(jacobian=True), by_jax)

    def run_traced(self, x: Float[Array, "n d"], backend: Backend | None) -> Results:
        if self.inner.traced_backend(backend) != "fused":
            return run_all(self.row(self.attempts(eager=False)), self._group(x), x)
        return jax.vmap(partial(_jacobian, self.inner.run_one))(x)

    def _group(self, rows: Any) -> int:
        """No more rows than about 2 GB hold, with a copy of their work for each input."""
        fitting = 2**28 // (self.inner.working_size * (1 + self.x.size))
        return min(_group(len(rows)), 1 << max(fitting, 1).bit_length() - 1)

    @property
    def needs_pilot(self) -> bool:
        return self.inner.needs_pilot

    def after_pilot(self, status: Any) -> tuple[Task, Any]:
        inner, solver = self.inner.after_pilot(status)
        return JacobianTask.of(inner), solver


def _jacobian(row: Row, x: Array) -> tuple[Array, Array]:
    few_outputs = x.size > 16 * jax.eval_shape(lambda x: row(x)[0], x).size
    jacobian, status = (jax.jacrev if few_outputs else jax.jacfwd)(row, has_aux=True)(x)
    return checked(jnp.ravel(jacobian), status)
