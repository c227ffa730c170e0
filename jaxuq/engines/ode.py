"""The task of an ODE model, and the choice between the two engines.

An engine's `kernel(system, arrays, attempt, rows, demand)` makes one attempt, for the eager driver.
Under a transformation every attempt is part of a job: see `jobs.py`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from jaxuq.engines import diffrax, fused, retry
from jaxuq.engines.batches import Backend, Kernel, Results, Row
from jaxuq.engines.jobs import RowJob
from jaxuq.engines.primitive import job_for, solve_rows
from jaxuq.engines.retry import Attempt
from jaxuq.engines.scheme import Scheme
from jaxuq.engines.system import Segment, System
from jaxuq.engines.task import Demand, Task
from jaxuq.engines.tolerances import is_attainable, rtol_in

ENGINES = {"diffrax": diffrax, "fused": fused}
# The default tolerance is tightened if the readouts err by more than this many times it.
_MOST_TOLERANCES = 30
_EPS32 = float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class ODETask(Task):
    """`solver` is None until the pilot has chosen. `automatic` means that the user chose none."""

    system: System
    solver: Any
    automatic: bool
    rtol: float | None
    max_steps: int
    times: Segment

    @property
    def outputs(self) -> int:
        return self.system.observe.results.size

    def attempts(self, eager: bool) -> tuple[Attempt, ...]:
        hands_over = self.automatic and type(self.solver) is not type(retry.STIFF)
        scheme = Scheme(self.solver or retry.EXPLICIT, self.rtol, self.max_steps, hands_over)
        functions = self.system.setup, self.system.field, self.system.observe
        may_widen = eager and self.x.dtype == np.float32 and not any(f.draws for f in functions)
        rungs = retry.attempts(
            scheme, may_widen=may_widen, must_widen=may_widen and self._too_fine()
        )
        if not eager:
            return rungs
        may_slide, may_sink = self.system.survey.thresholds > 0, self.system.watches_floor
        return retry.with_shortcuts(rungs, may_slide=may_slide, may_sink=may_sink)

    def _too_fine(self) -> bool:
        """Whether float32 cannot hold the tolerance, or the times at which the field is read."""
        if not is_attainable(self.rtol, np.float32):
            return True
        _, _, reads_time, _ = self.system.field.arguments_used
        t0, duration = float(self.times.start[0]), float(self.times.time_left[0])
        return reads_time and abs(t0) * _EPS32 > rtol_in(np.float32, self.rtol) * duration

    def row(self, attempts: Sequence[Attempt]) -> Row:
        return diffrax.row(self.system, self.arrays, attempts)

    def kernel(self, attempt: Attempt, rows: Any, demand: Demand) -> Kernel:
        arguments = self.system, self.arrays, attempt, rows, demand
        if demand.backend is not None:
            return ENGINES[demand.backend].kernel(*arguments)
        return fused.kernel_if_better(
            *arguments, lambda x: diffrax.kernel(*arguments[:3], x, demand)
        )

    def jacobian_kernel(
        self, attempt: Attempt, rows: Any, demand: Demand, other: Callable[[Any], Kernel]
    ) -> Kernel:
        return fused.kernel_if_better(self.system, self.arrays, attempt, rows, demand, other)

    @property
    def working_size(self) -> int:
        """A stiff step holds several copies of a dense matrix."""
        states = self.system.states
        return 4 * states * (states + self.system.segments + 8) + self.outputs

    def run_one(self, x: Float[Array, " d"]) -> tuple[Array, Array]:
        if (job := self._job(None)) is None:
            return super().run_one(x)
        u, status = solve_rows(job, self.arrays, x[None])
        return u.squeeze(0), status.squeeze(0)

    def run_traced(self, x: Float[Array, "n d"], backend: Backend | None) -> Results:
        if (job := self._job(backend)) is None:
            return diffrax.run_traced(self.system, self.arrays, self.attempts(eager=False), x)
        return solve_rows(job, self.arrays, x)

    def traced_backend(self, backend: Backend | None) -> Backend:
        return "diffrax" if self._job(backend) is None else "fused"

    def _job(self, backend: Backend | None) -> RowJob | None:
        return job_for(self.system, self.arrays, self.attempts(eager=False), self.x, backend)

    @property
    def needs_pilot(self) -> bool:
        return self.solver is None

    def after_pilot(self, status: Any) -> tuple["ODETask", Any]:
        solver = retry.STIFF if retry.is_mostly_stiff(status) else retry.EXPLICIT
        return dataclasses.replace(self, solver=solver), solver

    def tightened(self, error: Callable[[Task], float]) -> tuple[Task, float] | None:
        if self.rtol is not None or self.system.setup.results.atol is not None:
            return None
        default, task = rtol_in(self.x.dtype, None), self
        for rtol in (default, 1e-2 * default, 1e-4 * default):
            task = (
                task
                if rtol == default
                else dataclasses.replace(self, rtol=rtol, retrace=self._at(rtol))
            )
            if error(task) <= _MOST_TOLERANCES * default:
                return None if task is self else (task, rtol)
        # The solution is chaotic, and no tolerance would follow it.
        return None

    def _at(self, rtol: float) -> Callable[[Any], Task]:
        return lambda x: dataclasses.replace(self.retrace(x), rtol=rtol)
