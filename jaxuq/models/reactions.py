"""Networks of chemical reactions that follow the law of mass action."""

import difflib
import functools
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxuq._checks import as_scalar, as_strings, as_vector, is_traced, require
from jaxuq.models.equations import Reaction, parse
from jaxuq.models.mass_action import MassAction
from jaxuq.models.mechanisms import freeze
from jaxuq.models.ode import ODEModel, as_events
from jaxuq.models.steady import SteadyState


class ReactionNetwork(eqx.Module):
    """One-way mass-action reactions between `species`, with nominal rate constants `rates`.

    Make one with `from_equations` or `from_cantera`. `equations` has one entry for each rate
    constant, no two alike, so it can name the inputs of a prior. `field(t, y, rates)` is the
    right-hand side, and `field.jacobian` its derivative.
    """

    rates: Float[Array, " reactions"]
    species: tuple[str, ...] = eqx.field(static=True)
    equations: tuple[str, ...] = eqx.field(static=True)
    field: MassAction = eqx.field(static=True)

    def __init__(self, species: Sequence[str], reactions: Sequence[Reaction], rates: Any) -> None:
        rates = as_vector(rates, "rates")
        self.rates = require(rates >= 0, "`rates` must not be negative.", rates)
        self.species, self.field = tuple(species), MassAction(species, reactions)
        seen, equations = Counter[str](), []
        for equation, *_ in reactions:
            seen[equation] += 1
            equations.append(equation if seen[equation] == 1 else f"{equation} ({seen[equation]})")
        self.equations = tuple(equations)

    @staticmethod
    def from_equations(equations: str | Sequence[str], rates: Any) -> "ReactionNetwork":
        """Read equations such as "2 B -> B + C", "A + B <=> C", "0 -> A" and "A -> 0".

        A reversible equation takes two rate constants, forward then reverse, either as a pair or
        one after the other. Species are in order of first appearance.
        """
        equations = [equations] if isinstance(equations, str) else list(equations)
        if not equations:
            raise ValueError("`equations` is empty.")
        parsed = [parse(equation) for equation in equations]
        reactions = [reaction for group in parsed for reaction in group]
        rates = _as_rates(rates, equations, [len(group) for group in parsed])
        species = dict.fromkeys(name for r in reactions for name in (*r.reactants, *r.products))
        return ReactionNetwork(list(species), reactions, rates)

    @staticmethod
    def from_cantera(
        mechanism: str | os.PathLike[str] | Any,
        temperature: float | None = None,
        pressure: float | None = None,
    ) -> "ReactionNetwork":
        """Freeze a Cantera file or `Solution` at a `temperature` in K and a `pressure` in Pa.

        Both default to the mechanism's own state. Units are mol/L and seconds. A reaction whose
        rate depends on the mixture, as a falloff reaction's does, is refused by name.
        """
        species, reactions, rates = freeze(mechanism, temperature, pressure)
        return ReactionNetwork(species, reactions, as_vector(rates, "mechanism"))

    def model(
        self,
        initial: Mapping[str, Any] | SteadyState,
        ts: Any,
        observe: str | Sequence[str] | None = None,
        *,
        vary: str | Sequence[str] | None = None,
        **options: Any,
    ) -> ODEModel:
        """The map from x to the `observe`d species at each time in `ts`.

        x is the values named in `vary`: an equation stands for its rate constant, and a species for
        its initial amount. Other values stay at `rates` and `initial`. By default x is every rate.

        Species missing from `initial` start at zero, and by default all are observed. `options`
        go to `ODEModel`, and their doses may name a species. `initial` may also be a `SteadyState`
        whose guess is such a mapping.
        """
        steady = initial if isinstance(initial, SteadyState) else None
        initial = initial.guess if isinstance(initial, SteadyState) else initial
        if isinstance(initial, SteadyState) or not hasattr(initial, "items"):
            raise TypeError(f"`initial` must map species to concentrations, but is {initial!r}.")
        position = functools.partial(_position, self.species)
        y0: list[Any] = [0.0] * len(self.species)
        for name, value in initial.items():
            y0[position(name, "initial")] = as_scalar(value, f"initial[{name!r}]")
        start = as_vector(y0, "initial")
        start = require(start >= 0, "`initial` must not be negative.", start)
        names = _distinct(self.species if observe is None else observe, "observe")
        columns = _Columns(tuple(position(name, "observe") for name in names))
        field = self.field
        if vary is not None:
            choices = self.equations + self.species
            varied = [_position(choices, name, "vary") for name in _distinct(vary, "vary")]
            field = _WithRates(self.field, _Varied.of(self.rates, varied))
            start = _Varied.of(start, [place - len(self.equations) for place in varied])
        if steady is not None:
            start = SteadyState(start, period=steady.period, field=steady.field)
        events = [
            eqx.tree_at(lambda dose: dose.state, event, position(state, "state"))
            if isinstance(state := getattr(event, "state", None), str)
            else event
            for event in as_events(options.pop("events", ()))
        ]
        return ODEModel(
            field, start, ts, observe=columns, observables=names, events=events, **options
        )


def _distinct(names: Any, argument: str) -> tuple[str, ...]:
    listed = as_strings(names, argument)
    if not 0 < len(set(listed)) == len(listed):
        raise ValueError(f"`{argument}` must be one or more distinct names, but is {names!r}.")
    return listed


def _position(names: tuple[str, ...], name: Any, argument: str) -> int:
    if name not in names:
        folded = {known.casefold(): known for known in names}
        nearest = difflib.get_close_matches(str(name).casefold(), folded, 5, 0)
        raise ValueError(
            f"`{argument}` names {name!r}, which is not in the network. The nearest names "
            f"are {', '.join(folded[match] for match in nearest)}."
        )
    return names.index(name)


class _Varied(eqx.Module):
    """A vector as a function of x. Entry i is entry `sources[i]` of x followed by `nominal`."""

    nominal: Float[Array, " n"]
    sources: tuple[int, ...] = eqx.field(static=True)
    dim: int = eqx.field(static=True)

    @staticmethod
    def of(nominal: Array, places: list[int]) -> "_Varied":
        """x[j] replaces entry `places[j]`, if there is such an entry."""
        dim = len(places)
        sources = (places.index(i) if i in places else dim + i for i in range(len(nominal)))
        return _Varied(nominal, tuple(sources), dim)

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, " n"]:
        if x.shape != (self.dim,):
            raise ValueError(f"`x` must be the {self.dim} values in `vary`, not shape {x.shape}.")
        return jnp.append(x, self.nominal.astype(x.dtype))[np.array(self.sources)]


class _WithRates(eqx.Module):
    """A network's field, with rate constants that are a function of x."""

    law: MassAction = eqx.field(static=True)
    rates: _Varied

    def __call__(self, t: Any, y: Float[Array, " n"], x: Array) -> Float[Array, " n"]:
        return self.law(t, y, self.rates(x))

    def jacobian(self, t: Any, y: Float[Array, " n"], x: Array) -> Float[Array, "n n"]:
        return self.law.jacobian(t, y, self.rates(x))


class _Columns(eqx.Module):
    positions: tuple[int, ...] = eqx.field(static=True)

    def __call__(self, ys: Float[Array, "times states"], x: Any) -> Float[Array, "times observed"]:
        return ys[:, np.array(self.positions)]


def _is_group(rate: Any) -> bool:
    return isinstance(rate, list | tuple) or np.ndim(rate) > 0


def _as_rates(rates: Any, equations: list[str], counts: list[int]) -> Float[Array, " reactions"]:
    if getattr(rates, "ndim", None) == 2 or getattr(rates, "dtype", None) == np.dtype(object):
        rates = list(rates if is_traced(rates) else np.asarray(rates))
    if isinstance(rates, list | tuple) and any(map(_is_group, rates)):
        groups = [as_vector(group, "rates") for group in rates]
        for equation, count, group in zip(equations, counts, groups, strict=False):
            if group.size != count:
                raise ValueError(
                    f"{equation!r} takes {count} of `rates`, but is given {group.size}."
                )
        rates = jnp.concatenate(groups)
    rates = as_vector(rates, "rates")
    if rates.size != sum(counts):
        raise ValueError(
            f"`rates` has {rates.size} values, but `equations` calls for {sum(counts)}: one for "
            "each one-way equation and two for each reversible one."
        )
    return rates
