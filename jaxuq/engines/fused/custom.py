"""Formulas for the functions that have derivative rules of their own, such as a `custom_jvp`."""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_jaxpr
from jax.extend.core import JaxprEqn

from jaxuq.engines.fused import scalars as s
from jaxuq.engines.fused.arrays import Scalars, all_known, apply
from jaxuq.engines.fused.calculus import Link, linear_links
from jaxuq.engines.fused.scalars import Node, Unsupported

PRIMITIVES = ("custom_jvp_call", "custom_vjp_call", "custom_linear_solve", "call_hi_primitive")


def with_custom_rule(
    eqn: JaxprEqn, operands: Sequence[Scalars], results: Sequence[Scalars], run: Callable[..., Any]
) -> list[Scalars]:
    """The results as aliases, whose derivatives are traced from JAX's rule if they are needed.

    `run(jaxpr, *arguments)` evaluates that rule on scalars.
    """
    nodes = {a for operand in operands for a in operand.flat if not s.is_known(a)}
    # Values that the function closes over come first, and its rule takes them to be constant.
    first, given, made = (
        eqn.params.get("num_consts", 0),
        *([v.aval for v in side] for side in (eqn.invars, eqn.outvars)),
    )
    varied = [i for i in range(first, len(given)) if _is_real(given[i])]
    varied = [i for i in varied if not all_known(operands[i])]
    changes: dict[Node, Node] = {}

    def change_of(a: s.Scalar) -> s.Scalar:
        if s.is_known(a):
            return 0.0
        changes[change := Node("change", "real")] = a
        return change

    def derivative(values: list[Any], directions: list[Any]) -> Any:
        shell = jax.make_jaxpr(lambda *a: a)(*given).jaxpr
        alone = shell.replace(eqns=[eqn.replace(invars=shell.invars)], outvars=eqn.outvars)

        def call(*moved: Any) -> list[Any]:
            arguments = dict(enumerate(values)) | dict(zip(varied, moved, strict=True))
            return eval_jaxpr(alone, [], *arguments.values())

        return jax.jvp(call, [values[i] for i in varied], directions)[1]

    @functools.cache
    def formulas() -> list[Scalars]:
        try:
            jaxpr = jax.make_jaxpr(derivative)(given, [given[i] for i in varied])
        except Exception as error:
            raise Unsupported(f"a custom derivative in it raised {error!r}") from error
        directions = [apply(change_of, operands[i]) for i in varied]
        with np.errstate(all="ignore"):
            return run(jaxpr, *operands, *directions)

    def links(number: int, place: tuple[int, ...]) -> list[Link]:
        return linear_links(formulas()[number][place], changes, nodes)

    steady, aliases = all(node.steady for node in nodes), [np.array(a, object) for a in results]
    for number, result in enumerate(aliases):
        for place in np.ndindex(result.shape) if _is_real(made[number]) else ():
            result[place] = s.alias(result[place], partial(links, number, place), steady=steady)
    return aliases


def _is_real(like: Any) -> bool:
    return jnp.issubdtype(like.dtype, np.floating)
