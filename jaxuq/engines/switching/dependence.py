"""How each variable of a function follows the time and the state, judged from its operations."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from jaxuq.engines.switching.flatten import Flat, Line, is_real


class Time(IntEnum):
    """A BROAD function, a polynomial or a sinusoid, shows in any step. A NARROW one may not."""

    NONE, AFFINE, BROAD, NARROW = range(4)


class InState(IntEnum):
    """LINEAR means with constant coefficients."""

    NONE, LINEAR, NONLINEAR = range(3)


class Dependence(NamedTuple):
    """`time` and `state` are the dependence that remains when every switch is held.

    A `stepwise` value also depends on an outcome or on the regime. An `unbounded` one has been
    divided by a function of the state, or is its logarithm, so it may be infinite at zero. A
    `shifted` one is made from a difference, such as y − c.
    """

    time: Time = Time.NONE
    state: InState = InState.NONE
    stepwise: bool = False
    unbounded: bool = False
    shifted: bool = False

    @property
    def moves(self) -> bool:
        return bool(self.time or self.state)

    @property
    def is_constant(self) -> bool:
        return not (self.moves or self.stepwise)


# fmt: off
_LINEAR = frozenset((
    "add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "convert_element_type", "copy", "name",
    "slice", "squeeze", "reshape", "broadcast_in_dim", "concatenate", "stack", "unstack", "split",
    "transpose", "rev", "pad", "tile", "stop_gradient", "device_put", "optimization_barrier",
    "select_n", "gather", "dynamic_slice", "dynamic_update_slice", "scatter", "scatter-add",
))
# fmt: on
_PRODUCTS = ("mul", "dot_general", "conv_general_dilated")
_PIECEWISE_LINEAR = ("abs", "max", "min", "reduce_max", "reduce_min", "clamp", "rem", "remainder")
_PIECEWISE_CONSTANT = ("floor", "ceil", "round", "sign", "floor_divide")
LOGARITHMS = ("log", "log2")
_HIGHEST_BROAD_POWER = 4


def dependences(flat: Flat, given: dict[int, Dependence]) -> list[Dependence]:
    """The dependence of every variable, from that of some inputs."""
    found = [given.get(number, Dependence()) for number in range(len(flat.like))]
    for line in flat.lines:
        operands = [found[number] for number in line.inputs]
        if all(operand.is_constant for operand in operands):
            continue
        for number in line.outputs:
            is_continuous = is_real(flat.like[number]) and line.name not in _PIECEWISE_CONSTANT
            found[number] = _after(line, operands, flat) if is_continuous else _STEPWISE
    return found


_STEPWISE = Dependence(stepwise=True)


def joined(operands: Sequence[Dependence]) -> Dependence:
    return Dependence(*map(max, zip(Dependence(), *operands, strict=True)))


def divisor(line: Line) -> int | None:
    """The variable that an operation divides by, if any."""
    if line.name == "div":
        return line.inputs[1]
    inverts = line.name == "rsqrt" or line.name == "integer_pow" and line.params["y"] < 0
    return line.inputs[0] if inverts else None


def _after(line: Line, operands: list[Dependence], flat: Flat) -> Dependence:
    result, name = joined(operands), line.name
    curved = result._replace(state=InState.NONLINEAR if result.state else InState.NONE)
    if name in _LINEAR:
        result = result._replace(shifted=result.shifted or name == "sub")
        chooses = [
            a for a, i in zip(operands, line.inputs, strict=True) if not is_real(flat.like[i])
        ]
        return result if joined(chooses).is_constant else curved
    if name in _PIECEWISE_LINEAR and not (name.startswith("rem") and operands[1].moves):
        return curved._replace(stepwise=True)
    if name in _PRODUCTS or name == "div" and not operands[1].moves:
        if any(operand.is_constant for operand in operands[name == "div" :]):
            return result
        both_in_time = all(operand.time for operand in operands)
        return curved._replace(time=max(result.time, Time.BROAD)) if both_in_time else curved
    time = Time.NARROW if result.time else Time.NONE
    power = 2 if name == "square" else line.params["y"] if name == "integer_pow" else -1
    if result.time and 0 <= power <= _HIGHEST_BROAD_POWER:
        time = max(result.time, Time.BROAD)
    if name in ("sin", "cos") and result.time == Time.AFFINE:
        time = Time.BROAD
    may_be_infinite = name in LOGARITHMS or divisor(line) is not None
    unbounded = result.unbounded or may_be_infinite and bool(operands[-1].state)
    return curved._replace(time=time, unbounded=unbounded)
