"""Trace a JAX function and evaluate its jaxpr on scalars."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxuq._checks import is_traced
from jaxuq.engines.fused import arrays, dense, elementwise, indexing
from jaxuq.engines.fused import scalars as s
from jaxuq.engines.fused.arrays import Scalars, all_known, apply, from_values
from jaxuq.engines.fused.scalars import Unforeseen, Unsupported

# About two seconds of evaluation. An equation costs as much as some twenty entries.
MAX_WORK = 3_000_000
EQUATION_WORK = 20

_CALLS = ("jit", "pjit", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call")
_CHECKPOINTS = ("checkpoint", "remat", "remat2")
_IDENTITIES = ("copy", "stop_gradient", "name", "optimization_barrier", "device_put", "real")
_RULES = arrays.RULES | indexing.RULES | dense.RULES


def evaluate(function: Callable[..., Any], like: tuple[Any, ...], *arguments: Any) -> Any:
    """Call a function of PyTrees of arrays, with the shapes and dtypes in `like`, on scalars.

    In the arguments and the result, a flat list stands for an array and a scalar for a 0-d one.
    """
    jaxpr, result_shapes = jax.make_jaxpr(function, return_shape=True)(*like)
    shapes, structure = jax.tree.flatten(like)
    pairs = zip(structure.flatten_up_to(arguments), shapes, strict=True)
    with np.errstate(all="ignore"):
        shaped = [np.array(flat, object).reshape(shape.shape) for flat, shape in pairs]
        results = _Evaluator().run(jaxpr, *shaped)
    leaves = [list(result.flat) if result.ndim else result[()] for result in results]
    return jax.tree.unflatten(jax.tree.structure(result_shapes), leaves)


class _Evaluator:
    def __init__(self) -> None:
        self.work = 0

    def run(self, jaxpr: Any, *arguments: Scalars) -> list[Scalars]:
        constants = getattr(jaxpr, "consts", ())
        if is_traced(constants):
            raise Unsupported("it closes over a traced value")
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        self._spend(jaxpr.constvars)
        values = dict(zip(jaxpr.constvars, map(from_values, constants), strict=True))
        values.update(zip(jaxpr.invars, arguments, strict=True))

        def read(variable: Any) -> Scalars:
            return from_values(variable.val) if isinstance(variable, Literal) else values[variable]

        for eqn in jaxpr.eqns:
            self._spend(eqn.outvars)
            try:
                results = self._equation(eqn, *map(read, eqn.invars))
            except Unsupported:
                raise
            except Exception as error:
                # The parameters of primitives change from one version of JAX to the next.
                raise Unforeseen(f"tracing `{eqn.primitive.name}` raised {error!r}") from error
            results = results if eqn.primitive.multiple_results else [results]
            for variable, result in zip(eqn.outvars, results, strict=True):
                values[variable] = np.asarray(result, object)
        return [read(variable) for variable in jaxpr.outvars]

    def _spend(self, variables: Sequence[Any]) -> None:
        for variable in variables:
            dtype = getattr(variable.aval, "dtype", None)
            whole = dtype is not None and (dtype == np.bool_ or jnp.issubdtype(dtype, np.integer))
            if not (whole or dtype in (np.float32, np.float64, jax.dtypes.float0)):
                raise Unsupported(f"it computes with values of type {dtype or variable.aval}")
            self.work += EQUATION_WORK + math.prod(variable.aval.shape)
        if self.work > MAX_WORK:
            raise Unsupported(f"it is too large: it computes over {MAX_WORK:,} array entries")

    def _equation(self, eqn: JaxprEqn, *operands: Scalars) -> Any:
        name, params = eqn.primitive.name.replace("-", "_"), eqn.params
        if name in _CALLS + _CHECKPOINTS:
            return self.run(params.get("call_jaxpr") or params["jaxpr"], *operands)
        if name in _IDENTITIES:
            return operands if eqn.primitive.multiple_results else operands[0]
        if name in ("cond", "scan", "while", "custom_linear_solve", "call_hi_primitive"):
            return getattr(self, f"_{name}")(eqn, *operands)
        if name in _RULES and not (name in dense.RULES and all_known(*operands)):
            return _RULES[name](eqn, *operands)
        if rule := _elementwise_rule(name, eqn):
            return apply(rule, *operands)
        if eqn.effects or "callback" in name or not all_known(*operands):
            raise Unsupported(f"it uses the JAX primitive `{eqn.primitive.name}`")
        numbers = [
            a.astype(like.dtype) for a, like in zip(operands, _like(eqn.invars), strict=True)
        ]
        with jax.ensure_compile_time_eval():
            return jax.tree.map(from_values, eqn.primitive.bind(*numbers, **params))

    def _call_hi_primitive(self, eqn: JaxprEqn, *operands: Scalars) -> list[Scalars]:
        """Newer versions of JAX keep some functions whole until they are compiled."""
        expand = partial(eqn.primitive.to_lojax, **eqn.params)  # pyright: ignore[reportAttributeAccessIssue]
        return self.run(jax.make_jaxpr(expand)(*_like(eqn.invars)), *operands)

    def _custom_linear_solve(self, eqn: JaxprEqn, *operands: Scalars) -> list[Scalars]:
        counts = eqn.params["const_lengths"]
        constants = operands[counts.matvec + counts.vecmat :][: counts.solve]
        return self.run(eqn.params["jaxprs"].solve, *constants, *operands[sum(counts) :])

    def _cond(self, eqn: JaxprEqn, which: Scalars, *operands: Scalars) -> list[Scalars]:
        branches = eqn.params["branches"]
        if all_known(which):
            return self.run(branches[int(which[()])], *operands)
        outcomes = zip(*(self.run(branch, *operands) for branch in branches), strict=True)
        return [apply(elementwise.select_case, which, *cases) for cases in outcomes]

    def _scan(self, eqn: JaxprEqn, *operands: Scalars) -> list[Scalars]:
        body, length = eqn.params["jaxpr"], eqn.params["length"]
        # A sequence has one axis more than the body's view of it.
        pairs = zip(operands, body.in_avals, strict=True)
        first_sequence = sum(operand.ndim == view.ndim for operand, view in pairs)
        shapes = [like.shape for like in _like(eqn.outvars)]
        carried = sum(len(a) == b.ndim for a, b in zip(shapes, body.out_avals, strict=True))
        fixed = operands[: first_sequence - carried]
        carry = operands[first_sequence - carried : first_sequence]
        stacks = [np.empty(shape, object) for shape in shapes[carried:]]
        for i in reversed(range(length)) if eqn.params["reverse"] else range(length):
            self.work += EQUATION_WORK
            results = self.run(
                body, *fixed, *carry, *(a[i, ...] for a in operands[first_sequence:])
            )
            carry = results[:carried]
            for stack, result in zip(stacks, results[carried:], strict=True):
                stack[i, ...] = result
        return [*carry, *stacks]

    def _while(self, eqn: JaxprEqn, *operands: Scalars) -> Sequence[Scalars]:
        split = eqn.params["cond_nconsts"]
        end = split + eqn.params["body_nconsts"]
        carry = operands[end:]
        while True:
            self.work += EQUATION_WORK
            (go_on,) = self.run(eqn.params["cond_jaxpr"], *operands[:split], *carry)
            if not all_known(go_on):
                raise Unsupported("it has a `while_loop` whose length is not constant")
            if not go_on.any():
                return carry
            carry = self.run(eqn.params["body_jaxpr"], *operands[split:end], *carry)


def _like(variables: Sequence[Any]) -> list[Any]:
    """Each variable's shape and dtype."""
    return [variable.aval for variable in variables]


def _elementwise_rule(name: str, eqn: JaxprEqn) -> Callable[..., Any] | None:
    if not (eqn.invars and eqn.outvars):
        return None
    given, made = _like(eqn.invars)[0].dtype, _like(eqn.outvars)[0].dtype
    # Short integers overflow in ordinary use, and the reals that stand for them would not.
    if jnp.issubdtype(made, np.integer) and made.itemsize < 4:
        return None
    if name == "convert_element_type":
        if made == np.bool_:
            return lambda a: elementwise.RULES["ne"](a, 0.0)
        truncates = jnp.issubdtype(given, np.floating) and jnp.issubdtype(made, np.integer)
        return partial(s.call, "trunc") if truncates else elementwise.as_real
    if name == "integer_pow":
        return lambda a: s.power(a, float(eqn.params["y"]))
    if name == "div" and jnp.issubdtype(made, np.integer):
        return elementwise.divide_whole
    if name == "round":
        to_even = eqn.params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN
        return partial(s.call, "rint") if to_even else elementwise.round_half_away
    if name in elementwise.LOGIC:
        return elementwise.LOGIC[name] if made == np.bool_ else None
    return elementwise.RULES.get(name)
