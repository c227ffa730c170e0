"""Gradients through stiff ODE ensembles.

The loss and the method are those of the gradients suite. pydiffsol runs its BDF solver with forward
sensitivities and their error control, compiled by LLVM, with the logarithms as its inputs. It is
timed on one core, and its time is divided by the number of cores. A model that Diffrax cannot
differentiate is left out of its mean.
"""

import importlib.util
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from benchmarks import ode_models
from benchmarks.harness import Row, empty_kernel_cache, skipped
from benchmarks.ode_peers import Peer, against_target, at_equal_error, gain
from benchmarks.suites.gradients import NUMBERS, Differences, one


def run() -> Iterator[Row]:
    if missing := [name for name in ("numba", "pydiffsol") if not importlib.util.find_spec(name)]:
        yield skipped("all", "jaxuq", f"{' and '.join(missing)} must be installed")
        return
    over_diffrax, over_pydiffsol = [], []
    with empty_kernel_cache():
        for case in (make() for make in ode_models.STIFF):
            x = case.prior.nodes(jax.random.key(0), case.n)
            reference, rows = Differences(case, x), 12 if case.name == "propane" else 256
            ours, *peers = one(case, x, reference, rows)
            peer = pydiffsol_peer(case, x.shape[1])
            other = at_equal_error(
                ours.case, "pydiffsol", peer, x, reference, ours.error or 0, rows=64
            )
            other.warm_s, other.first_s = (other.warm_s or 0) / (os.cpu_count() or 1), None
            over_diffrax += sorted(gain(ours, peer) for peer in peers if peer.warm_s)[:1]
            over_pydiffsol.append(gain(ours, other))
            yield from (ours, *peers, other)
    yield against_target("geometric mean", "against Diffrax's faster mode", over_diffrax, 100)
    yield against_target("geometric mean", "against pydiffsol", over_pydiffsol, 5)


class Text(str):
    """A formula in DiffSL, pydiffsol's language. The models' loops can compute with these."""

    def _with(self, sign: str, other: Any) -> "Text":
        return Text(f"({self} {sign} {other if isinstance(other, str) else f'({float(other)})'})")

    def __add__(self, other: Any) -> "Text":
        return self._with("+", other)

    def __sub__(self, other: Any) -> "Text":
        return self._with("-", other)

    def __mul__(self, other: Any) -> "Text":
        return self._with("*", other)

    def __pow__(self, exponent: int) -> "Text":
        return Text(f"({' * '.join([self] * exponent)})")

    def __neg__(self) -> "Text":
        return Text(f"(-{self})")

    __radd__, __rmul__, __array_ufunc__ = __add__, __mul__, None


def pydiffsol_peer(case: ode_models.Case, dim: int) -> Peer:
    """Every input of pydiffsol gets a sensitivity, so any others are one row's, as constants."""
    import pydiffsol

    count, solvers = min(NUMBERS, dim), {}
    y = [Text(f"y{i}") for i in range(len(case.y0))]

    def solver_for(row: np.ndarray) -> Any:
        if (key := row[count:].tobytes()) not in solvers:
            x = [Text(f"x{j}" if j < count else f"{row[j]:.17e}") for j in range(dim)]
            slopes: list[Any] = [0.0] * len(y)
            case.loops(0.0, y, slopes, x)
            parts = {
                "in": [f"log{name} = 1" for name in x[:count]],
                "u": [f"{name} = {float(value)}" for name, value in zip(y, case.y0, strict=True)],
                "F": map(str, slopes),
                "out": [y[i] for i in case.observed],
            }
            first, *rest = (f"{name}_i {{ {', '.join(part)} }}" for name, part in parts.items())
            code = "\n".join([first, *(f"{a} {{ exp(log{a}) }}" for a in x[:count]), *rest])
            solvers[key] = pydiffsol.Ode(code, jit_backend=pydiffsol.llvm)
        return solvers[key]

    def gradient(row: np.ndarray, rtol: float) -> np.ndarray:
        solver = solver_for(row)
        solver.rtol = solver.sens_rtol = rtol
        solver.atol = solver.sens_atol = rtol * case.floor
        try:
            solution = solver.solve_fwd_sens(np.log(row[:count]), case.ts)
        except RuntimeError:
            return np.full(count, np.nan)
        return 2 * (np.asarray(solution.sens) * solution.ys).sum((1, 2))

    return lambda x, rtol: np.array([gradient(row, rtol) for row in np.array(x)])
