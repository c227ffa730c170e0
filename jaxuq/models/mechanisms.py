"""Freeze a Cantera mechanism into mass-action reactions."""

import os
from typing import Any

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
    if refused := [
        f"{reaction.equation!r} ({reaction.reaction_type})"
        for reaction in gas.reactions()
        if not _is_mass_action(reaction, gas)
    ]:
        more = len(refused) - _MOST_TO_NAME
        raise ValueError(
            f"`mechanism` has reactions that are not mass action with a constant rate: "
            f"{', '.join(refused[:_MOST_TO_NAME])}{f' and {more} more' if more > 0 else ''}."
        )
    state = gas.state
    try:
        gas.TP = (
            _positive(temperature, "temperature", gas.T),
            _positive(pressure, "pressure", gas.P),
        )
        constants = zip(gas.forward_rate_constants, gas.reverse_rate_constants, strict=True)
    finally:
        gas.state = state
    reactions, rates = [], []
    for reaction, (forward, reverse) in zip(gas.reactions(), constants, strict=True):
        left, right = _with_collider(reaction)
        reactions.append(one_way(left, right)._replace(orders={**left, **reaction.orders}))
        rates.append(forward)
        if reaction.reversible:
            reactions.append(one_way(right, left))
            rates.append(reverse)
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


def _is_mass_action(reaction: Any, gas: Any) -> bool:
    if reaction.third_body is not None and _collider(reaction) not in gas.species_names:
        return False
    if reaction.rate.type not in _CONSTANT_RATES or min(reaction.orders.values(), default=0) < 0:
        return False
    return getattr(reaction.rate, "pre_exponential_factor", 0) >= 0


def _with_collider(reaction: Any) -> list[dict[str, float]]:
    sides = [dict(reaction.reactants), dict(reaction.products)]
    if name := _collider(reaction):
        for side in sides:
            side[name] = side.get(name, 0) + 1
    return sides


def _positive(value: Any, name: str, default: float) -> float:
    if value is not None and not as_scalar(value, name) > 0:
        raise ValueError(f"`{name}` must be positive, but is {value}.")
    return default if value is None else float(value)
