"""Freeze a Cantera mechanism into mass-action reactions."""

import math
import os
from typing import Any

import numpy as np

from jaxuq._checks import as_scalar
from jaxuq.models.equations import Reaction, one_way

# At a fixed temperature and pressure these rates are constants.
_CONSTANT_RATES = ("Arrhenius", "pressure-dependent-Arrhenius", "Chebyshev", "Blowers-Masel")
_MOST_TO_NAME = 20


def freeze(
    mechanism: Any, temperature: Any, pressure: Any
) -> tuple[list[str], list[Reaction], list[float]]:
    """The species, one-way reactions and rate constants. Cantera's kmol/m³ is mol/L."""
    gas = _load(mechanism)
    if gas.thermo_model != "ideal-gas" or not gas.n_reactions:
        raise ValueError(
            f"`mechanism` must be an ideal gas with reactions, but is {gas.thermo_model!r} with "
            f"{gas.n_reactions}."
        )
    state = gas.state
    try:
        gas.TPX = (
            _positive(temperature, "temperature", gas.T),
            _positive(pressure, "pressure", gas.P),
            np.sqrt(2 + np.arange(gas.n_species)),  # Every species, and no two alike.
        )
        amounts = dict(zip(gas.species_names, gas.concentrations, strict=True))
        constants = np.array([gas.forward_rate_constants, gas.reverse_rate_constants]).T
        speeds = np.array([gas.forward_rates_of_progress, gas.reverse_rates_of_progress]).T
    finally:
        gas.state = state
    reactions, rates, refused = [], [], []
    for reaction, pair, speed in zip(gas.reactions(), constants, speeds, strict=True):
        ways = _one_way_reactions(reaction)
        reactions += ways
        rates += list(pair[: len(ways)])
        # Cantera's own rates catch any form of rate law that is not understood here.
        powers = [math.prod(amounts.get(s, 0) ** n for s, n in way.orders.items()) for way in ways]
        agrees = np.allclose(pair[: len(ways)] * powers, speed[: len(ways)], 1e-9, 1e-290)
        known = all(way.orders.keys() <= amounts.keys() for way in ways)
        if not (known and agrees and _has_constant_rate(reaction)):
            refused.append(f"{reaction.equation!r} ({reaction.reaction_type})")
    if refused:
        more = len(refused) - _MOST_TO_NAME
        raise ValueError(
            f"`mechanism` has reactions that are not mass action with a constant rate: "
            f"{', '.join(refused[:_MOST_TO_NAME])}{f' and {more} more' if more > 0 else ''}."
        )
    return gas.species_names, reactions, rates


def _load(mechanism: Any) -> Any:
    try:
        import cantera
    except ImportError:
        raise ImportError("`from_cantera` needs Cantera, from the `cantera` extra.") from None
    if isinstance(mechanism, str | os.PathLike):
        try:
            return cantera.Solution(os.fspath(mechanism), transport_model=None)
        except cantera.CanteraError as error:
            raise ValueError(f"Cantera cannot load `mechanism`, {mechanism!r}:{error}") from None
    if not isinstance(mechanism, cantera.Solution):
        raise TypeError(f"`mechanism` must be a file or a Cantera Solution, but is {mechanism!r}.")
    return mechanism


def _collider(reaction: Any) -> str | None:
    """The one named species that a three-body reaction needs, as in "H + O2 + N2 <=> HO2 + N2"."""
    body = reaction.third_body
    if body is None or not body.mass_action or body.default_efficiency:
        return None
    return next(iter(body.efficiencies)) if [*body.efficiencies.values()] == [1] else None


def _has_constant_rate(reaction: Any) -> bool:
    if reaction.rate.type not in _CONSTANT_RATES or min(reaction.orders.values(), default=0) < 0:
        return False
    return getattr(reaction.rate, "pre_exponential_factor", 0) >= 0


def _one_way_reactions(reaction: Any) -> list[Reaction]:
    """A collider stands on both sides, and adds one to whatever order its species has."""
    left, right = dict(reaction.reactants), dict(reaction.products)
    orders = left | reaction.orders
    if name := _collider(reaction):
        for counts in (left, right, orders):
            counts[name] = counts.get(name, 0) + 1
    forward = one_way(left, right)._replace(orders=orders)
    return [forward, one_way(right, left)] if reaction.reversible else [forward]


def _positive(value: Any, name: str, default: float) -> float:
    if value is not None and not as_scalar(value, name) > 0:
        raise ValueError(f"`{name}` must be positive, but is {value}.")
    return default if value is None else float(value)
