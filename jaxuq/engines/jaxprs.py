"""Compare jaxprs by what they compute, and free them from the arrays that they were traced with."""

import hashlib
import operator
import os
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend.core import ClosedJaxpr, Literal, jaxprs_in_params

_WIDER = {"float32": "float64", "int32": "int64"}


def detached(value: Any) -> Any:
    """A jaxpr, or a parameter of an equation, with its own copy of each NumPy array.

    The user may write to such an array later. Also, JAX reuses its conversion of a NumPy array for
    as long as any jaxpr holds it, even if the array has changed or the precision is another.
    """
    if type(value) in (tuple, list):
        return _if_changed(value, type(value)(map(detached, value)))
    if isinstance(value, Literal):
        like: Any = value.aval
        is_users = isinstance(value.val, np.ndarray) and like.dtype.kind == "f"
        return Literal(np.array(value.val), like) if is_users and not like.weak_type else value
    if not hasattr(value, "eqns"):
        return value
    jaxpr, consts = getattr(value, "jaxpr", value), getattr(value, "consts", [])
    eqns = [new for eqn in jaxpr.eqns for new in _well_typed(_detached_equation(eqn))]
    outvars = detached(jaxpr.outvars)
    copies = [np.array(const) if isinstance(const, np.ndarray) else const for const in consts]
    old = [*jaxpr.eqns, jaxpr.outvars, *consts]
    if _if_changed(old, [*eqns, outvars, *copies]) is old:
        return value
    jaxpr = jaxpr.replace(eqns=eqns, outvars=outvars)
    return ClosedJaxpr(jaxpr, copies) if hasattr(value, "consts") else jaxpr


def _detached_equation(eqn: Any) -> Any:
    params = list(eqn.params.values())
    invars, values = detached(eqn.invars), detached(params)
    if invars is eqn.invars and values is params:
        return eqn
    return eqn.replace(invars=invars, params=dict(zip(eqn.params, values, strict=True)))


def _well_typed(eqn: Any) -> list[Any]:
    """An equation, after a conversion of each operand that has 32 bits in place of 64.

    JAX leaves such operands when it traces in float64 a function that the user has also compiled
    in float32, since it reuses the float32 conversion of the function's NumPy arrays.
    """
    name, given, made = eqn.primitive.name, _types(eqn.invars), _types(eqn.outvars)
    if name in ("jit", "pjit", "scan"):
        wanted = _types(next(iter(jaxprs_in_params(eqn.params))).invars)
    elif eqn.primitive.multiple_results or "convert" in name:
        return [eqn]
    else:
        mixed = {k: wide for k, wide in _WIDER.items() if wide in given + made and k not in made}
        wanted = [mixed.get(kind, kind) for kind in given]
    conversions, invars = [], list(eqn.invars)
    for place, (variable, kind) in enumerate(zip(eqn.invars, wanted, strict=True)):
        if kind != given[place]:
            convert = jax.make_jaxpr(lambda a, kind=kind: a.astype(kind))(variable.aval).eqns[0]
            conversions.append(convert.replace(invars=[variable]))
            invars[place] = convert.outvars[0]
    return [*conversions, eqn.replace(invars=invars)] if conversions else [eqn]


def _types(variables: Any) -> list[Any]:
    return [getattr(getattr(variable.aval, "dtype", None), "name", None) for variable in variables]


def _if_changed(old: Any, new: Any) -> Any:
    """JAX's caches go by identity, so what has not changed stays the same object."""
    return old if len(old) == len(new) and all(map(operator.is_, old, new)) else new


def primitives(jaxpr: Any, skip: str | None = None) -> Iterator[str]:
    """The name of each equation, with those of its loops, branches and calls, but for `skip`."""
    for eqn in jaxpr.eqns:
        yield eqn.primitive.name
        for inner in () if eqn.primitive.name == skip else jaxprs_in_params(eqn.params):
            yield from primitives(inner, skip)


def with_parameters(value: Any, primitive: str, change: Callable[[dict[str, Any]], Any]) -> Any:
    """A jaxpr, or a parameter that holds some, with each such primitive's parameters changed."""
    if type(value) in (tuple, list):
        return type(value)(with_parameters(part, primitive, change) for part in value)
    if not hasattr(value, "eqns") or primitive not in primitives(value):
        return value

    def rewritten(eqn: Any) -> Any:
        params = {name: with_parameters(p, primitive, change) for name, p in eqn.params.items()}
        return eqn.replace(params=change(params) if eqn.primitive.name == primitive else params)

    jaxpr = getattr(value, "jaxpr", value)
    jaxpr = jaxpr.replace(eqns=list(map(rewritten, jaxpr.eqns)))
    return ClosedJaxpr(jaxpr, value.consts) if hasattr(value, "consts") else jaxpr


def value_key(value: Any) -> Hashable:
    """A key that is equal for equal numbers, arrays and jaxprs, and for sequences of them."""
    if isinstance(value, tuple | list):
        return tuple(map(value_key, value))
    if hasattr(value, "eqns"):
        return jaxpr_key(getattr(value, "jaxpr", value)), value_key(getattr(value, "consts", ()))
    if isinstance(value, float):
        return repr(float(value))
    if isinstance(value, Tracer):
        return id(value)
    if hasattr(value, "__array__") and not isinstance(value, type):
        is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
        numbers = np.asarray(jax.random.key_data(value) if is_key else value)
        return value.dtype, value.shape, hashlib.sha256(numbers.tobytes()).digest()
    try:
        hash(value)
    except TypeError:
        return id(value)
    return value


def jaxpr_key(jaxpr: Any) -> Hashable:
    numbers: dict[Any, int] = {}

    def name(variable: Any) -> Hashable:
        if isinstance(variable, Literal):
            return variable.aval, value_key(variable.val)
        return variable.aval, numbers.setdefault(variable, len(numbers))

    def line(eqn: Any) -> Hashable:
        params = dict(eqn.params)
        # A custom derivative is a new object in each trace. Those of JAX itself never change.
        if "jvp_jaxpr_fun" in params and _is_part_of_jax(params["call_jaxpr"]):
            del params["jvp_jaxpr_fun"]
        variables = map(name, (*eqn.invars, *eqn.outvars))
        return eqn.primitive, value_key(list(params.items())), *variables

    inputs = tuple(map(name, (*jaxpr.constvars, *jaxpr.invars)))
    return inputs, *map(line, jaxpr.eqns), *map(name, jaxpr.outvars)


def _is_part_of_jax(jaxpr: Any) -> bool:
    source = getattr(jaxpr, "jaxpr", jaxpr).debug_info.func_src_info
    return os.path.dirname(jax.__file__) + os.sep in str(source)
