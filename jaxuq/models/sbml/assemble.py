"""Put a file's equations and a user's choices together as an `ODEModel`."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq.engines.rodas5p import Rodas5P
from jaxuq.models.base import replaced
from jaxuq.models.events import Bolus, Dose, When, as_events, changes_field
from jaxuq.models.ode import ODEModel
from jaxuq.models.readouts import as_times
from jaxuq.models.sbml.contents import Contents
from jaxuq.models.sbml.equations import Equations, split
from jaxuq.models.sbml.formulas import ONE, ZERO, Formula
from jaxuq.models.sbml.functions import (
    Assignments,
    ByName,
    Condition,
    ConvertedDose,
    GivenValues,
    Observer,
    OfInputs,
    SBMLField,
)
from jaxuq.models.sbml.plans import Plan
from jaxuq.models.sbml.resets import Reset, resets

# Sizes that leave float32 some room for products, and a tolerance that it cannot hold.
_FLOAT32_RANGE, _RTOL_FOR_FLOAT64 = (1e-30, 1e30), 4e-7
# A larger network is almost always stiff, and finding that out would double its compilation.
_MOST_STATES_TO_TRY_EXPLICITLY = 100


class Assembly:
    """The model whose x is the values named in `vary`, with others fixed at `values`."""

    def __init__(
        self,
        contents: Contents,
        vary: Sequence[str],
        values: Mapping[str, Any],
        *,
        events: Any = (),
        t0: Any = 0.0,
        **options: Any,
    ) -> None:
        given = [_settable(contents, name, "vary") for name in vary]
        given += [_settable(contents, name, "values") for name in values]
        seen = set[str]()
        for name, _ in given:
            if name in seen:
                raise ValueError(f"`vary` and `values` name {name!r} more than once.")
            seen.add(name)
        self.events, self.t0, self.options = as_events(events), t0, options
        doses = [event for event in self.events if isinstance(event, Dose)]
        self.equations = Equations(contents, given, [_dosed(contents, d)[0] for d in doses])
        fixed = [v if callable(v) else _number(v, f"values[{k!r}]") for k, v in values.items()]
        self.given = GivenValues((*fixed, _number(t0, "t0")), len(vary))
        self.resets, extra = resets(self.equations)
        # A model of rules alone gets one state that nothing reads.
        self._padding = [ZERO] * (extra if self.equations.states else 1)
        self._sizes = len(self.equations.states) + len(self._padding), len(given) + 1

    def plan(self, formulas: Sequence[Formula]) -> Plan:
        return Plan.of(formulas, *self._sizes)

    def readings(self, ts: Any, columns: Mapping[str, Any]) -> dict[str, Formula]:
        """The formula of each name that the `columns` read."""
        names = [name for column in columns.values() for name in _names_read(column, ts)]
        contents = self.equations.contents
        return {name: self.equations.reading(*split(contents, name, "observe")) for name in names}

    def model(
        self, ts: Any, formulas: Mapping[str, Formula], columns: Mapping[str, Any]
    ) -> ODEModel:
        """Each of the `columns` is the name of one of the `formulas`, or a function of them."""
        read = self.plan(list(formulas.values()))
        observer = Observer(self.given, ts, tuple(columns.values()), tuple(formulas), read)
        equations = self.equations
        slopes = equations.slopes() + self._padding
        start = OfInputs(self.given, self.plan(equations.initial_state() + self._padding))
        field = SBMLField(self.given, self.plan(slopes), equations.state_names())
        options = dict(self.options)
        if options.get("rtol") is None and _needs_float64(start.plan, field.plan, read):
            options["rtol"] = _RTOL_FOR_FLOAT64
        if options.get("solver") is None and len(slopes) > _MOST_STATES_TO_TRY_EXPLICITLY:
            options["solver"] = Rodas5P()
        return ODEModel(
            field,
            start,
            ts,
            observe=observer,
            observables=list(columns),
            t0=self.t0,
            events=[*map(self._users_event, self.events), *map(self._files_event, self.resets)],
            **options,
        )

    def _files_event(self, reset: Reset) -> When:
        values = self.plan(list(reset.changes.values()))
        return When(
            Condition(self.given, self.plan([reset.condition])),
            Assignments(self.given, values, tuple(reset.changes)),
            at_start=reset.at_start,
        )

    def _users_event(self, event: Any) -> Any:
        if isinstance(event, When):
            names = self.equations.state_names()
            return replaced(
                event, trigger=ByName(event.trigger, names), then=ByName(event.then, names)
            )
        if changes_field(event):
            raise ValueError("A `Switch` cannot change the field of an SBML model.")
        if not isinstance(event, Dose):
            return event
        equations = self.equations
        name, concentration = _dosed(equations.contents, event)
        held = equations.holds_concentration(name)
        factor = equations(equations.converted(name, ONE, concentration, held))
        if factor.reads:
            raise ValueError(
                f"A dose names {event.state!r}, whose compartment changes size. Name "
                f"{f'[{name}]' if held else name!r} instead."
            )
        if factor is not ONE:
            size = "amount" if isinstance(event, Bolus) else "rate"
            per_unit = OfInputs(self.given, self.plan([factor]))
            event = replaced(event, **{size: ConvertedDose(getattr(event, size), per_unit)})
        return replaced(event, state=equations.states[name])


def _settable(contents: Contents, name: Any, argument: str) -> tuple[str, bool]:
    symbol, concentration = split(contents, name, argument)
    if symbol in contents.assigned:
        source = "a kinetic law" if contents.quantities[symbol].kind == "reaction" else "a rule"
        raise ValueError(
            f"`{argument}` names {name!r}, which {source} of the file computes at all times. Name "
            "the values that it is computed from."
        )
    return symbol, concentration


def _dosed(contents: Contents, dose: Dose) -> tuple[str, bool]:
    if not isinstance(dose.state, str):
        raise ValueError('A dose must name its species, as in `Bolus(0, 100, "S")`.')
    name, concentration = _settable(contents, dose.state, "state")
    if contents.quantities[name].kind == "compartment":
        raise ValueError(f"A dose names the compartment {name!r}. Name a species in it.")
    return name, concentration


def _number(value: Any, name: str) -> Any:
    """An array of one entry, in float64 unless it is traced, so that a retry loses no digits."""
    if (array := as_times(value, name)).size != 1:
        raise ValueError(f"`{name}` must be one number, but has shape {array.shape}.")
    return array


def _needs_float64(*plans: Plan) -> bool:
    sizes, (least, most) = np.abs([n for plan in plans for n in plan.numbers]), _FLOAT32_RANGE
    return bool((((sizes > 0) & (sizes < least)) | ((sizes > most) & (sizes < np.inf))).any())


def _names_read(column: Any, ts: Any) -> list[str]:
    """The name, or those that a function looks up."""
    if not callable(column):
        return [column]

    class Recorder(dict[str, Any]):
        def __missing__(self, name: str) -> Any:
            return self.setdefault(name, jnp.ones(ts.shape))

    recorder = Recorder()
    shape = jax.eval_shape(lambda: jnp.asarray(column(recorder))).shape
    if shape not in ((), ts.shape):
        raise ValueError(f"A function in `observe` must give one value a time, not shape {shape}.")
    return list(recorder)
