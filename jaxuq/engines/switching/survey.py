"""What a traced field holds that a solver must allow for, and the field with its switches held."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float

from jaxuq.engines.snapshot import Traced
from jaxuq.engines.switching.dependence import (
    LOGARITHMS,
    Dependence,
    InState,
    Time,
    dependences,
    divisor,
    joined,
)
from jaxuq.engines.switching.finite import with_finite_derivatives
from jaxuq.engines.switching.flatten import Flat
from jaxuq.engines.switching.kinds import SIGMOIDS, Effect, Kind, kind_of

Switches = Float[Array, " switches"]

# With more, stopping at each costs far more than leaving them to error control.
MOST_KINKS_IN_STATE, MOST_TURNS = 32, 256

_ROOTS = ("pow", "sqrt", "cbrt")
_STARTS_STEEPLY = (*_ROOTS, *LOGARITHMS, "exp", "exp2", "expm1")
_FLAT_ON_ONE_SIDE = ("max", "min", "clamp", "reduce_max", "reduce_min")
_KEEP_FALSE = ("and", "convert_element_type", "reshape", "broadcast_in_dim", "concatenate", "stack")
_PARTLY_DEFINED = (*_ROOTS, *LOGARITHMS, "rsqrt", "log1p", "asin", "acos", "acosh", "atanh")


class Evaluation(NamedTuple):
    """The function's results, and for each switch its margin and the outcome that was used.

    A switch is `stale` if its argument has left that outcome on its side.
    """

    results: Any
    margins: Switches
    held: Switches
    stale: Bool[Array, " switches"]


class _Site(NamedTuple):
    """An operation that is `size` switches on each of its sides."""

    kind: Kind
    argument: Dependence
    size: int


class FieldSurvey:
    """Of `field(x, regime, t, y)`, whose results are the slope, then any doses and any triggers.

    An outcome with two sides, such as that of `floor`, is two switches, each other's `twin`.
    Without any switch there is one all the same, which never changes, so that no array is empty.
    """

    def __init__(self, field: Traced) -> None:
        self._field, self._flat = field, (flat := Flat(field.jaxpr))
        regime, t, y = flat.inputs[-3:]
        given = {regime: Dependence(stepwise=True), t: Dependence(Time.AFFINE)}
        self._of = of = dependences(flat, given | {y: Dependence(state=InState.LINEAR)})
        self._sites = self._find_sites()
        _refuse_instants(flat, of)
        self.has_signals = len(flat.outputs) > 1
        self.switches = bool(self._sites) or self.has_signals

        slope, live = of[flat.outputs[0]], self._upstream(flat.outputs)
        lines = {place: line for place, line in enumerate(flat.lines) if place in live}
        names = {place: line.name for place, line in lines.items()}
        argument = {place: joined([of[i] for i in line.inputs]) for place, line in lines.items()}
        self.is_linear = slope.state != InState.NONLINEAR
        self.is_forced = slope.time != Time.NONE
        self.has_narrow_forcing = slope.time == Time.NARROW
        self.has_transients = any(names[p] in _STARTS_STEEPLY and argument[p].time for p in lines)
        self.saturates = _is_steep_near_zero(lines.values(), of, (*_ROOTS, "exp", *LOGARITHMS))
        self.has_roots = any(names[p] in _ROOTS and of[lines[p].inputs[0]].state for p in lines)
        self._has_domain = any(names[p] in _PARTLY_DEFINED and argument[p].moves for p in lines)
        powers, tamed = ("pow", "integer_pow", "square", "exp"), _ROOTS
        # As in 1 / (1 + (K / y)^n), an infinite value can give a finite slope.
        if any(names[p] in powers and argument[p].unbounded for p in lines):
            tamed += (*powers, *LOGARITHMS, "div", "mul")
        self._tamed = {p for p in lines if names[p] in tamed and argument[p].moves}
        self.is_plain = not (self.switches or self._tamed)

        in_triggers = self._upstream(flat.outputs[2:])
        self.jumps = self._mask(lambda _, site: site.kind.effect is Effect.JUMP)
        self.kinks = self._mask(lambda _, site: site.kind.effect is Effect.KINK)
        self.on_state = self._mask(lambda _, site: site.argument.state)
        self.timed = ~self.on_state & self._mask(lambda _, s: s.argument.time == Time.AFFINE)
        self.curved = ~self.on_state & self._mask(lambda _, s: s.argument.time > Time.AFFINE)
        self.in_triggers = self._mask(lambda place, _: place in in_triggers)
        in_slope = self._upstream(flat.outputs[:1])
        self.may_slide = self.jumps & self.on_state & self._mask(lambda place, _: place in in_slope)
        self.twin, first = np.arange(len(self.jumps)), 0
        for site in self._sites.values():
            block = slice(first, first := first + site.size * site.kind.sides)
            self.twin[block] = np.roll(self.twin[block], site.size)
        self.thresholds = int((self.may_slide & (self.twin >= np.arange(len(self.twin)))).sum())

    def both_sides(self, mask: Array) -> Array:
        return mask | mask[self.twin]

    def _upstream(self, variables: Iterable[int]) -> set[int]:
        """The places of the operations that these variables depend on."""
        wanted, places = set(variables), set()
        for place, line in reversed(list(enumerate(self._flat.lines))):
            if not wanted.isdisjoint(line.outputs):
                places.add(place)
                wanted.update(line.inputs)
        return places

    def _find_sites(self) -> dict[int, _Site]:
        flat, of, sites = self._flat, self._of, {}
        live = sorted(self._upstream(flat.outputs))
        for place in live:
            line = flat.lines[place]
            operands = [of[number] for number in line.inputs]
            size = flat.like[line.outputs[0]].size if line.outputs else 0
            if size and (kind := kind_of(line, operands, flat)):
                sites[place] = _Site(kind, joined(operands), size)
        turns = {place for place, site in sites.items() if site.kind.effect is Effect.TURN}
        kinks = {p for p, s in sites.items() if s.kind.effect is Effect.KINK and s.argument.state}
        if sum(sites[place].size for place in kinks) > MOST_KINKS_IN_STATE:
            sites = {place: site for place, site in sites.items() if place not in kinks}

        def sharpens(place: int) -> bool:
            line = flat.lines[place]
            return any(of[i].time == Time.NARROW for i in line.outputs) and (
                line.name not in ("add", "sub", "mul", "concatenate", "stack", "select_n")
            )

        def equates(place: int) -> bool:
            line = flat.lines[place]
            return line.name in ("eq", "ne") and len(set(line.inputs)) == 2

        def before(places: Iterable[int]) -> set[int]:
            return self._upstream(number for p in places for number in flat.lines[p].inputs)

        # In `maximum(t - lag, 0) > 0` the comparison's margin is flat, so the bend times the jump.
        jumps = [p for p, site in sites.items() if site.kind.effect is Effect.JUMP]
        for place in before(jumps + list(filter(equates, live))) & sites.keys():
            if flat.lines[place].name in _FLAT_ON_ONE_SIDE:
                kind = sites[place].kind._replace(effect=Effect.JUMP)
                sites[place] = sites[place]._replace(kind=kind)

        # A turning point matters only if a switch, or a function that can make a pulse, follows it.
        in_time = {place for place in turns if not sites[place].argument.state}
        needed = in_time & before(filter(sharpens, live)) | turns & before(sites.keys() - turns)
        needed |= turns & before(p for p in live if flat.lines[p].name == "exp")
        needed |= {p for p in in_time if flat.lines[p].name in SIGMOIDS or sharpens(p)}
        if sum(sites[place].size for place in needed) > MOST_TURNS:
            needed = set()
        return {place: site for place, site in sites.items() if place not in turns - needed}

    def _mask(self, test: Any) -> np.ndarray:
        sites = self._sites.items()
        values = [bool(test(p, s)) for p, s in sites for _ in range(s.size * s.kind.sides)]
        return np.array(values or [False])

    def evaluate(
        self, arrays: Sequence[Any], *arguments: Any, held: Switches | None, free: Any = None
    ) -> Evaluation:
        """Run the field with the outcomes `held`. A switch that is `free` takes its true outcome.

        With no outcomes given, every switch is free.
        """
        found = self._run(arrays, arguments, held, free)
        if held is None or not (self._has_domain and self._sites):
            return found
        # Past its threshold, a branch such as sqrt(max(y, 0)) may not be defined.
        slope, *signals = jax.tree.leaves(found.results)
        true = jax.tree.leaves(self._run(arrays, arguments, None, None).results)[0]
        slope = jnp.where(jnp.isfinite(slope), slope, true)
        return found._replace(results=self._field.structure.unflatten([slope, *signals]))

    def _run(self, arrays: Sequence[Any], arguments: Any, held: Any, free: Any) -> Evaluation:
        flat, dtype = self._flat, arguments[-1].dtype
        values = dict(zip(flat.inputs, self._field.inputs(arrays, *arguments), strict=True))
        values |= flat.constants
        margins, used, stale, first = [], [], [], 0
        for place, line in enumerate(flat.lines):
            operands = [values[number] for number in line.inputs]
            if place in self._tamed and place not in self._sites:
                results = [with_finite_derivatives(lambda *a, f=line.apply: f(*a)[0])(*operands)]
            elif site := self._sites.get(place):
                kind, like = site.kind, flat.like[line.outputs[0]]
                types = (flat.like[number].dtype for number in line.inputs)
                operands = list(map(jnp.asarray, operands, types))
                true = jnp.broadcast_to(kind.outcome(*stop_gradient(operands)), like.shape)
                n = true = true.astype(dtype)
                if held is not None:
                    n = held[first : first + site.size].reshape(like.shape)
                if free is not None:
                    n = jnp.where(free[first : first + site.size].reshape(like.shape), true, n)
                first += site.size * kind.sides
                margins += [m.astype(dtype) for m in kind.margins(n, *operands)]
                used += [n] * kind.sides
                stale += [true != n] if kind.sides == 1 else [true < n, true > n]
                results = [kind.result(n, *operands).astype(like.dtype)]
            else:
                results = line.apply(*operands)
            values.update(zip(line.outputs, results, strict=True))
        results = self._field.structure.unflatten([values[number] for number in flat.outputs])
        if not self._sites:
            return Evaluation(results, jnp.ones(1, dtype), jnp.zeros(1, dtype), jnp.zeros(1, bool))
        parts = (jnp.concatenate([a.ravel() for a in part]) for part in (margins, used, stale))
        return Evaluation(results, *parts)


def _refuse_instants(flat: Flat, of: list[Dependence]) -> None:
    """A trigger such as `t == 5` is true for no length of time, so no step would see it."""
    required = set(flat.outputs[2:])
    for line in reversed(flat.lines):
        if required.isdisjoint(line.outputs):
            continue
        argument = joined([of[number] for number in line.inputs])
        if line.name == "eq" and argument.time and not argument.state:
            raise ValueError(
                "`trigger` tests t with `==`, which holds only for an instant. Write a condition "
                "that turns true there, such as `t >= 5`, or `t % 24 < 12` for once a day."
            )
        if line.name in _KEEP_FALSE:
            required.update(line.inputs)


def _is_steep_near_zero(lines: Iterable[Any], of: list[Dependence], names: Sequence[str]) -> bool:
    """Whether a line divides by a function of the state, or applies one of these to it."""
    arguments = (
        line.inputs[0] if line.name in names else divisor(line) for line in lines if line.inputs
    )
    return any(number is not None and of[number].state for number in arguments)


def reads_small_values(observe: Traced) -> bool:
    """Whether the readouts take a logarithm, a root or a quotient, and so magnify tiny states."""
    flat = Flat(observe.jaxpr)
    of = dependences(flat, {flat.inputs[-1]: Dependence(state=InState.LINEAR)})
    return _is_steep_near_zero(flat.lines, of, (*_ROOTS, *LOGARITHMS))
