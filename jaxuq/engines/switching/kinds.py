"""Each kind of switch: its outcome, its margins, and its result for a given outcome."""

import math
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxuq.engines.switching.dependence import Dependence, Time, joined
from jaxuq.engines.switching.flatten import Flat, Line, is_real


class Effect(Enum):
    """What a change of outcome does to the field.

    At a TURN it does nothing. A function has a turning point or is steepest there, so a step that
    ends there cannot miss the pulse, or the pair of crossings, that lies around it.
    """

    JUMP, KINK, TURN = range(3)


class Kind(NamedTuple):
    """Each function takes the operation's operands last.

    outcome(*operands)       a whole number for each entry
    margins(n, *operands)    how far the argument is from each of the `sides` of outcome n
    result(n, *operands)     the operation's result if its outcome were n
    """

    effect: Effect
    sides: int
    outcome: Callable[..., Any]
    margins: Callable[..., Sequence[Any]]
    result: Callable[..., Any]


def kind_of(line: Line, operands: Sequence[Dependence], flat: Flat) -> Kind | None:
    """The kind of switch that an operation is, if it is one."""
    name, whole = line.name, joined(operands)
    if not whole.moves or len(line.outputs) != 1:
        return None

    def plain(*operands: Any) -> Any:
        return line.apply(*operands)[0]

    if name in ("lt", "le", "gt", "ge"):
        sign = 1 if name in ("gt", "ge") else -1
        return _threshold(Effect.JUMP, plain, lambda a, b: sign * (a - b), lambda n, *_: n > 0)
    if name == "signbit":
        return _threshold(Effect.JUMP, lambda a: a < 0, jnp.negative, lambda n, _: n > 0)
    if name in ("max", "min"):
        return _extremum(1 if name == "max" else -1, plain)
    if name == "abs":
        return _threshold(Effect.KINK, lambda a: a >= 0, _first, lambda n, a: (2 * n - 1) * a)
    if name in ("argmax", "argmin", "reduce_max", "reduce_min") and len(line.params["axes"]) == 1:
        return _choice(name, *line.params["axes"])
    if name == "clamp":
        return _clamp()
    if name == "searchsorted" and not operands[0].moves and flat.like[line.inputs[0]].ndim == 1:
        return _look_up(plain)
    if name in _INTERVALS:
        return _rounding(Effect.JUMP, _first, plain, _INTERVALS[name], _first)
    if name == "convert_element_type" and not is_real(like := flat.like[line.outputs[0]]):
        to_integer = _rounding(Effect.JUMP, _first, plain, _toward_zero, _first)
        return None if like.dtype == bool else to_integer
    if name in ("rem", "remainder", "floor_divide"):
        return _division(name, plain)
    return _turn(line, operands, flat, lambda n, *operands: plain(*operands))


def _first(a: Any, *_: Any) -> Any:
    return a


def _threshold(effect: Effect, outcome: Any, gap: Any, result: Any) -> Kind:
    """The outcome is 1 where `gap` is positive, and 0 where it is negative."""
    return Kind(effect, 1, outcome, lambda n, *operands: [(2 * n - 1) * gap(*operands)], result)


def _extremum(sign: int, plain: Any) -> Kind:
    def result(n: Any, a: Any, b: Any) -> Any:
        return jnp.where(jnp.isnan(a - b), plain(a, b), jnp.where(n > 0, a, b))

    def gap(a: Any, b: Any) -> Any:
        return sign * (a - b)

    return _threshold(Effect.KINK, lambda a, b: gap(a, b) >= 0, gap, result)


def _choice(name: str, axis: int) -> Kind:
    """The outcome is the place of the best entry, and the margin its lead over the second best."""
    sign, gives_place = 1 if name.endswith("max") else -1, name.startswith("arg")

    def best_and_rest(n: Any, a: Any) -> tuple[Any, Any]:
        a = sign * jnp.moveaxis(a, axis, -1)
        chosen = jnp.arange(a.shape[-1]) == n[..., None]
        return jnp.where(chosen, a, 0).sum(-1), jnp.where(chosen, -jnp.inf, a).max(-1)

    return Kind(
        Effect.JUMP if gives_place else Effect.KINK,
        1,
        lambda a: jnp.argmax(sign * a, axis),
        lambda n, a: [jnp.subtract(*best_and_rest(n, a))],
        _first if gives_place else lambda n, a: sign * best_and_rest(n, a)[0],
    )


def _rounding(effect: Effect, argument: Any, outcome: Any, interval: Any, result: Any) -> Kind:
    """The outcome is n while the argument lies in `interval(n)`."""

    def margins(n: Any, *operands: Any) -> list[Any]:
        (low, high), a = interval(n), argument(*operands)
        return [a - low, high - a]

    return Kind(effect, 2, outcome, margins, result)


def _toward_zero(n: Any) -> tuple[Any, Any]:
    return jnp.where(n > 0, n, n - 1), jnp.where(n < 0, n, n + 1)


_INTERVALS: dict[str, Callable[[Any], tuple[Any, Any]]] = {
    "floor": lambda n: (n, n + 1),
    "ceil": lambda n: (n - 1, n),
    "round": lambda n: (n - 0.5, n + 0.5),
    "sign": lambda n: (jnp.where(n < 0, -jnp.inf, 0), jnp.where(n > 0, jnp.inf, 0)),
}


def _division(name: str, plain: Any) -> Kind:
    def quotient(a: Any, b: Any) -> Any:
        return plain(a, b) if name == "floor_divide" else jnp.rint((a - plain(a, b)) / b)

    def remainder(n: Any, a: Any, b: Any) -> Any:
        return a - n * b

    interval = _toward_zero if name == "rem" else _INTERVALS["floor"]
    result = _first if name == "floor_divide" else remainder
    return _rounding(Effect.JUMP, jnp.divide, quotient, interval, result)


def _clamp() -> Kind:
    def margins(n: Any, low: Any, a: Any, high: Any) -> list[Any]:
        below = jnp.where(n < 0, jnp.inf, a - jnp.where(n > 0, high, low))
        return [below, jnp.where(n > 0, jnp.inf, jnp.where(n < 0, low, high) - a)]

    def result(n: Any, low: Any, a: Any, high: Any) -> Any:
        return jnp.where(n < 0, low, jnp.where(n > 0, high, a))

    return Kind(Effect.KINK, 2, lambda low, a, high: 1 * (a > high) - (a < low), margins, result)


def _look_up(plain: Any) -> Kind:
    def margins(n: Any, table: Any, a: Any) -> list[Any]:
        edges = jnp.pad(jnp.asarray(table, a.dtype), 1, constant_values=(-jnp.inf, jnp.inf))
        index = n.astype(jnp.int32)
        return [a - edges[:-1].at[index].get(mode="clip"), edges[1:].at[index].get(mode="clip") - a]

    return Kind(Effect.JUMP, 2, plain, margins, _first)


SIGMOIDS = ("tanh", "logistic", "erf", "erfc", "atan")


def _turn(line: Line, operands: Sequence[Dependence], flat: Flat, result: Any) -> Kind | None:
    name, argument = line.name, operands[0]
    if name in ("sin", "cos", "tan"):

        def quarters(a: Any) -> Any:
            return a * (2 / math.pi)

        floor = _INTERVALS["floor"]
        return _rounding(Effect.TURN, quarters, lambda a: jnp.floor(quarters(a)), floor, result)
    # A power of the state itself, as in a Hill term, turns at zero, where no pulse lies.
    if not argument.moves or joined(operands).state and not argument.shifted:
        return None
    is_affine = all(operand.time == Time.AFFINE and not operand.state for operand in operands)
    power = flat.constants.get(line.inputs[1], 1) if name == "pow" else line.params.get("y", 1)
    is_even = bool((np.asarray(power) % 2 == 0).all())
    is_square = name == "mul" and (is_affine or line.inputs[0] == line.inputs[1])
    if is_even or is_square or name in ("square", "cosh") or name in SIGMOIDS and is_affine:
        return _threshold(Effect.TURN, lambda a, *_: a >= 0, _first, result)
    return None
