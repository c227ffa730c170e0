"""`read_sbml`, and what it returns."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxuq._checks import as_strings, require_eager
from jaxuq.engines.status import SolveStatus, explain
from jaxuq.models.ode import ODEModel
from jaxuq.models.readouts import as_times
from jaxuq.models.sbml.assemble import Assembly
from jaxuq.models.sbml.contents import Contents
from jaxuq.models.sbml.formulas import TIME, Formula, evaluated, in_order, node
from jaxuq.models.sbml.plans import require_values

if TYPE_CHECKING:
    import pandas as pd

Observe = str | Sequence[str] | Mapping[str, str | Callable[[Mapping[str, Any]], Any]]


def read_sbml(path: str | os.PathLike[str]) -> "SBML":
    """Read a model in SBML Level 2 or 3. It needs the `sbml` extra.

    A file that is invalid is an error with libSBML's message and line. So is one that uses what
    is not supported, such as delays and algebraic rules, which the message names.
    """
    if not isinstance(path, str | os.PathLike) or str(path).lstrip().startswith("<"):
        raise TypeError(f"`path` must be the path of a file, but is {path!r:.60}.")
    try:
        from jaxuq.models.sbml.elements import read_contents
    except ModuleNotFoundError as error:
        raise ImportError("`read_sbml` needs libSBML: install `jaxuq[sbml]`.") from error
    return SBML(read_contents(Path(path)))


class SBML:
    """The model in an SBML file. Make one with `read_sbml`.

    Names are the file's identifiers. For a species S, "S" is its amount and "[S]" its
    concentration. The local parameter k of reaction R is "R.k". No unit is converted.
    """

    def __init__(self, contents: Contents) -> None:
        self._contents = contents

    def __repr__(self) -> str:
        contents = self._contents
        counts = {
            "species": len(self.species),
            "reactions": len(contents.names("reaction")),
            "parameters": len(self.parameters),
            "events": len(contents.events),
        }
        parts = [f"{kind}: {count}" for kind, count in counts.items()]
        return f"SBML({contents.name!r}, {', '.join(parts)}, time unit: {self.time_unit})"

    @property
    def parameters(self) -> dict[str, float]:
        """The value of each parameter that is not assigned from others. NaN if it has none."""
        contents = self._contents
        return {
            name: self.initial[name]
            for name in contents.names("parameter")
            if name not in contents.assigned and name not in contents.initial
        }

    @property
    def species(self) -> tuple[str, ...]:
        """Each species as the file's formulas read it: "[S]" for a concentration, or else "S"."""
        names, quantities = self._contents.names("species"), self._contents.quantities
        return tuple(f"[{s}]" if quantities[s].is_concentration else s for s in names)

    @property
    def time_unit(self) -> str | None:
        """Such as "s", "min" or "h". None if the file does not say."""
        return self._contents.time_unit

    @functools.cached_property
    def initial(self) -> dict[str, float]:
        """The value of every name at time 0, before any event. NaN if it has none."""
        equations = Assembly(self._contents, (), {}).equations
        formulas = {}
        for name, quantity in self._contents.quantities.items():
            formulas[name] = equations.start(name, False)
            if quantity.compartment is not None:
                formulas[f"[{name}]"] = equations.start(name, True)
        values = evaluated(list(formulas.values()), {node("given", detail=0): 0.0})
        return dict(zip(formulas, map(float, values), strict=True))

    def model(
        self,
        ts: Any,
        observe: Observe | None = None,
        *,
        vary: str | Sequence[str] | None = None,
        values: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> ODEModel:
        """The map from x to the `observe`d values, by default `species`, at each time in `ts`.

        x is the values named in `vary`: parameters, initial values and sizes of compartments. By
        default it is all the `parameters` that `values` leaves. `values` sets others, each to a
        number or a function of x. Whatever the file assigns from any of these follows them.

        `observe` may be a dictionary that gives each readout a name of your own. Its entries are
        names in the file, or functions such as `lambda v: v["[A]"] + v["[B]"]`.

        `options` go to `ODEModel`, and their doses name a species.
        """
        values, columns = _as_values(values), self._columns(observe)
        if vary is None:
            vary = [name for name in self.parameters if name not in values]
        if not (names := as_strings(vary, "vary")):
            raise ValueError("`vary` must name at least one value. `simulate` needs none.")
        assembly, ts = Assembly(self._contents, names, values, **options), as_times(ts, "ts")
        return assembly.model(ts, assembly.readings(ts, columns), columns)

    def simulate(
        self,
        ts: Any,
        observe: Observe | None = None,
        *,
        values: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> "pd.DataFrame":
        """One solve at the file's own values, with a row for each time and a column for each name.

        The arguments are those of `model`. It is eager only, and works in float64 with an `rtol`
        of 1e-8 by default. A formula that is infinite or undefined gives `inf` or NaN.
        """
        import pandas as pd

        require_eager("simulate", ts, values)
        values, columns, ts = _as_values(values), self._columns(observe), as_times(ts, "ts")
        if functions := [name for name, value in values.items() if callable(value)]:
            raise TypeError(f"`values[{functions[0]!r}]` must be a number: `simulate` has no x.")
        with jax.enable_x64(True):
            assembly = Assembly(self._contents, (), values, **{"rtol": 1e-8} | options)
            found = _simulated(assembly, ts, assembly.readings(ts, columns))
            table = {
                k: np.asarray(c(found)) if callable(c) else found[c] for k, c in columns.items()
            }
        return pd.DataFrame(table, index=pd.Index(ts, name="time"))

    def _columns(self, observe: Observe | None) -> dict[str, Any]:
        if isinstance(observe, Mapping):
            columns = dict(observe)
        elif callable(observe):
            raise TypeError('A function in `observe` needs a name, as in `{"total": function}`.')
        else:
            default = self.species or (*self._contents.rates, *self._contents.assigned)
            names = as_strings(default if observe is None else observe, "observe")
            if len(columns := {name: name for name in names}) < len(names):
                raise ValueError(f"`observe` must not repeat a name, but is {observe!r}.")
        if not columns:
            raise ValueError("`observe` must name at least one value.")
        return columns


def _as_values(values: Any) -> dict[str, Any]:
    if values is not None and not hasattr(values, "items"):
        raise TypeError(f"`values` must map names to numbers, but is {values!r}.")
    return {} if values is None else dict(values.items())


def _simulated(assembly: Assembly, ts: np.ndarray, readings: dict[str, Formula]) -> dict[str, Any]:
    """Only states are solved for. An `ODEModel` would count a readout of `inf` as a failure."""
    formulas = list(readings.values())
    parts, quantities = in_order(formulas), assembly.equations.contents.quantities
    # A value that the file gives as NaN may be shown.
    require_values([p for p in parts if p.op == "missing" and quantities[p.detail].value is None])
    leaves: dict[Any, Any] = {TIME: ts}
    leaves |= {node("given", detail=i): value for i, value in enumerate(assembly.given.fixed)}
    if states := {f"state {part.detail}": part for part in parts if part.op == "state"}:
        model = assembly.model(ts, states, {name: name for name in states})
        u, status = model.solve(np.zeros(1))
        if status != SolveStatus.OK:
            raise RuntimeError(f"The solve failed. {explain([status == s for s in SolveStatus])}")
        leaves |= zip(states.values(), np.asarray(u).reshape(len(ts), -1).T, strict=True)
    columns = (np.broadcast_to(column, ts.shape) for column in evaluated(formulas, leaves))
    return dict(zip(readings, columns, strict=True))
