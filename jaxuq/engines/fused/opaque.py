"""A function that JAX traces once, however often a rule calls or differentiates it.

The rules that review a step use the field several times, and JAX takes seconds for each use of a
large one. Here each use is one equation, and a directional derivative is taken on the formulas.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching

from jaxuq.engines.fused import scalars as s
from jaxuq.engines.fused.arrays import Scalars, apply
from jaxuq.engines.fused.calculus import Calculus, times

# Its operands are the function's, then the changes of those numbered in `moved`. With any such, its
# result is the function's change.
PRIMITIVE = Primitive("opaque")
PRIMITIVE.def_abstract_eval(lambda *_, jaxpr, moved: jaxpr.out_avals[0])


def traced_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function of PyTrees that gives one array, and closes over no traced value."""
    jaxprs: dict[Any, Any] = {}

    def call(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        like = tuple(jax.ShapeDtypeStruct(np.shape(a), jax.typeof(a).dtype) for a in leaves)
        if (key := (structure, like)) not in jaxprs:
            jaxprs[key] = jax.make_jaxpr(lambda *a: function(*structure.unflatten(a)))(*like)
        return PRIMITIVE.bind(*leaves, jaxpr=jaxprs[key], moved=())

    return call


def _written_out(*operands: Any, jaxpr: Any, moved: tuple[int, ...]) -> Any:
    own, changes = operands[: len(jaxpr.in_avals)], operands[len(jaxpr.in_avals) :]

    def of_moved(*values: Any) -> Any:
        arguments = dict(enumerate(own)) | dict(zip(moved, values, strict=True))
        return jaxpr_as_fun(jaxpr)(*arguments.values())[0]

    return jax.jvp(of_moved, [own[i] for i in moved], list(changes))[1] if moved else of_moved()


def _differentiate(operands: Any, changes: Any, *, jaxpr: Any, moved: tuple[int, ...]) -> Any:
    if moved:
        changes = list(map(ad.instantiate_zeros, changes))
        return jax.jvp(partial(_written_out, jaxpr=jaxpr, moved=moved), list(operands), changes)
    moved = tuple(i for i, change in enumerate(changes) if type(change) is not ad.Zero)
    change = PRIMITIVE.bind(*operands, *(changes[i] for i in moved), jaxpr=jaxpr, moved=moved)
    return PRIMITIVE.bind(*operands, jaxpr=jaxpr, moved=()), change


def _batch(_: Any, operands: Any, axes: Any, **parameters: Any) -> Any:
    if all(axis is None for axis in axes):
        return PRIMITIVE.bind(*operands, **parameters), None
    return jax.vmap(partial(_written_out, **parameters), tuple(axes))(*operands), 0


ad.primitive_jvps[PRIMITIVE] = _differentiate
batching.fancy_primitive_batchers[PRIMITIVE] = _batch


def on_scalars(
    run: Callable[..., Any],
    operands: Sequence[Scalars],
    known: dict[Any, Any],
    jaxpr: Any,
    moved: tuple[int, ...],
) -> Scalars:
    """`run(jaxpr, *arguments)` evaluates the function. `known` remembers where it has."""
    own, changes = list(operands[: len(jaxpr.in_avals)]), operands[len(jaxpr.in_avals) :]
    if not moved:
        return run(jaxpr, *own)[0]
    if (key := (jaxpr, moved, *(tuple(operand.flat) for operand in own))) not in known:
        for i in moved:
            own[i] = apply(lambda a: s.alias(a, lambda: [(a, times(1.0))], steady=False), own[i])
        leaves = {entry for operand in own for entry in operand.flat}
        known[key] = own, run(jaxpr, *own)[0], Calculus(lambda a: a.steady or a in leaves)
    own, result, calculus = known[key]
    pairs = zip(moved, changes, strict=True)
    seeds = {a: b for i, change in pairs for a, b in zip(own[i].flat, change.flat, strict=True)}
    found = calculus.forward(list(result.flat), lambda leaf: seeds.get(leaf, 0.0))
    return np.array(found, object).reshape(result.shape)
