"""A jaxpr as one list of operations, with its calls, branches and short loops written out."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_jaxpr
from jax.extend.core import Literal

from jaxuq.engines.jaxprs import primitives

_CALLS = ("jit", "pjit", "closed_call", "core_call", "checkpoint", "remat", "remat2")
# These functions of `jax.numpy` stay whole, since each is one switch and its parts are several.
_WHOLE = ("searchsorted", "remainder", "floor_divide", "signbit")
# These are continuous. A wide layer of them is left to error control, which is much quicker.
_ACTIVATIONS = ("relu", "relu6", "leaky_relu", "elu", "selu", "celu", "hard_tanh")
_WIDEST_ACTIVATION, _LONGEST_LOOP = 8, 512


class Line(NamedTuple):
    """One operation. Its inputs and outputs are the numbers of variables."""

    name: str
    apply: Callable[..., Sequence[Any]]
    inputs: Sequence[int]
    outputs: Sequence[int]
    params: Mapping[str, Any]


class Flat:
    """`inputs` are the jaxpr's constants and then its arguments. `like` has every type."""

    def __init__(self, jaxpr: Any) -> None:
        self.lines: list[Line] = []
        self.like: list[Any] = []
        self.constants: dict[int, Any] = {}
        self.inputs = self._new(variable.aval for variable in (*jaxpr.constvars, *jaxpr.invars))
        self.outputs = self._add_open(jaxpr, self.inputs)

    def _new(self, types: Any) -> list[int]:
        first = len(self.like)
        self.like += types
        return list(range(first, len(self.like)))

    def _constant(self, value: Any, like: Any) -> int:
        (number,) = self._new([like])
        self.constants[number] = value
        return number

    def _line(self, name: str, apply: Any, inputs: Sequence[int], like: Any) -> int:
        outputs = self._new([like])
        self.lines.append(Line(name, lambda *a: [apply(*a)], inputs, outputs, {}))
        return outputs[0]

    def _add(self, closed: Any, inputs: Sequence[int]) -> list[int]:
        jaxpr = getattr(closed, "jaxpr", closed)
        pairs = zip(getattr(closed, "consts", ()), jaxpr.constvars, strict=True)
        return self._add_open(jaxpr, [*(self._constant(c, v.aval) for c, v in pairs), *inputs])

    def _add_open(self, jaxpr: Any, inputs: Sequence[int]) -> list[int]:
        numbers = dict(zip((*jaxpr.constvars, *jaxpr.invars), inputs, strict=True))

        def number(v: Any) -> int:
            return self._constant(v.val, v.aval) if isinstance(v, Literal) else numbers[v]

        for eqn in jaxpr.eqns:
            outputs = self._equation(jaxpr, eqn, list(map(number, eqn.invars)))
            numbers.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(number, jaxpr.outvars))

    def _equation(self, jaxpr: Any, eqn: Any, inputs: list[int]) -> list[int]:
        name, params, called = eqn.primitive.name, eqn.params, _function_called(eqn)
        if called in _WHOLE or called in _ACTIVATIONS and _size(eqn) > _WIDEST_ACTIVATION:
            name = called
        elif name in _CALLS or called in _ACTIVATIONS:
            return self._add(params.get("call_jaxpr") or params["jaxpr"], inputs)
        elif name == "cond" and not _acts(eqn, *params["branches"]):
            return self._branches(eqn, *inputs)
        elif name == "scan" and 0 < params["length"] <= _LONGEST_LOOP and _is_plain(eqn):
            return self._loop(eqn, inputs)
        outputs = self._new(variable.aval for variable in eqn.outvars)
        self.lines.append(Line(name, partial(_bind, jaxpr, eqn), inputs, outputs, params))
        return outputs

    def _branches(self, eqn: Any, which: int, *operands: int) -> list[int]:
        results = zip(*(self._add(b, operands) for b in eqn.params["branches"]), strict=True)
        return [
            self._line("select_n", jax.lax.select_n, [which, *cases], variable.aval)
            for variable, cases in zip(eqn.outvars, results, strict=True)
        ]

    def _loop(self, eqn: Any, inputs: list[int]) -> list[int]:
        body, order = eqn.params["jaxpr"], -1 if eqn.params["reverse"] else 1
        # A sequence has one axis more than the body's view of it.
        whole = sum(v.aval.ndim == a.ndim for v, a in zip(eqn.invars, body.in_avals, strict=True))
        pairs = zip(eqn.outvars, body.out_avals, strict=True)
        carried = sum(variable.aval.ndim == view.ndim for variable, view in pairs)
        fixed, carry, rows = inputs[: whole - carried], inputs[whole - carried : whole], []
        for i in range(eqn.params["length"])[::order]:
            entries = [
                self._line("slice", lambda a, i=i: a[i], [sequence], view)
                for sequence, view in zip(inputs[whole:], body.in_avals[whole:], strict=True)
            ]
            results = self._add(body, [*fixed, *carry, *entries])
            carry = results[:carried]
            rows.append(results[carried:])
        columns = zip(eqn.outvars[carried:], zip(*rows[::order], strict=True), strict=True)
        return carry + [self._line("stack", lambda *a: jnp.stack(a), c, v.aval) for v, c in columns]


def _function_called(eqn: Any) -> str | None:
    """The name of a jitted function, also inside its custom derivative."""
    if eqn.primitive.name == "custom_jvp_call":
        inner = eqn.params["call_jaxpr"].eqns
        return _function_called(inner[0]) if len(inner) == 1 else None
    if eqn.primitive.name == "call_hi_primitive":
        kinds = [type(value).__name__.lower() for value in eqn.params.values()]
        return "searchsorted" if "searchsorted" in kinds else None
    return eqn.params.get("name") if eqn.primitive.name in _CALLS else None


def _size(eqn: Any) -> int:
    return eqn.outvars[0].aval.size


def _acts(eqn: Any, *bodies: Any) -> bool:
    """Whether it does more than compute, so that a branch must run only when it is taken."""
    return bool(eqn.effects) or any("callback" in name for b in bodies for name in primitives(b))


def _is_plain(eqn: Any) -> bool:
    """Whether a loop is worth writing out: it may hold a switch, and holds no solver's loop."""
    names = set(primitives(eqn.params["jaxpr"]))
    switches = {"lt", "le", "gt", "ge", "max", "min", "abs", "sign", "floor", "ceil", "rem"}
    return bool(names & switches) and "while" not in names


def _bind(jaxpr: Any, eqn: Any, *operands: Any) -> Sequence[Any]:
    """Run one equation. As a jaxpr of its own, it needs no knowledge of JAX's internals."""
    given = {v: a for v, a in zip(eqn.invars, operands, strict=True) if not isinstance(v, Literal)}
    alone = jaxpr.replace(constvars=[], invars=list(given), outvars=eqn.outvars, eqns=[eqn])
    return eval_jaxpr(alone, [], *given.values())


def is_real(like: Any) -> bool:
    return jnp.issubdtype(getattr(like, "dtype", bool), np.inexact)
