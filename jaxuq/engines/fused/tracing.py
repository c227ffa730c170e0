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
from jaxuq.engines.fused import arrays, custom, dense, elementwise, indexing, opaque
from jaxuq.engines.fused import scalars as s
from jaxuq.engines.fused.arrays import Scalars, all_known, apply, from_values
from jaxuq.engines.fused.program import Program
from jaxuq.engines.fused.scalars import Node, Unforeseen, Unsupported

# About six seconds of evaluation. An equation costs as much as some twenty entries.
MAX_WORK = 10_000_000
EQUATION_WORK = 20

_CALLS = ("jit", "pjit", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call")
_CHECKPOINTS = ("checkpoint", "remat", "remat2")
_IDENTITIES = ("copy", "name", "optimization_barrier", "device_put", "real")
_SUMS = ("reduce_sum", "cumsum", "dot_general", "scatter_add", "scatter_sub")
_PRODUCTS = ("mul", "dot_general", "square", "integer_pow", "reduce_prod", "cumprod", "scatter_mul")
_LARGEST_FACTOR = 4096
_RULES = arrays.RULES | indexing.RULES | dense.RULES


def evaluate(
    function: Callable[..., Any],
    like: tuple[Any, ...],
    *arguments: Any,
    exact: bool = False,
    program: Program | None = None,
) -> Any:
    """Call a function of PyTrees of arrays, with the shapes and dtypes in `like`, on scalars.

    In the arguments and the result, a flat list stands for an array and a scalar for a 0-d one.

    A model's own functions need `exact`. Without it `0 * a` is zero even where JAX gives NaN, which
    keeps a Jacobian sparse, and no time is spent on what step-size control can do without: the sign
    of `max(0.0, -0.0)`, integer overflow, and rounding to float32 inside a float64 kernel.

    With a `program`, `lockstep.where_needed` appends a branch to it, and the results read its
    cells.
    """
    jaxpr, result_shapes = jax.make_jaxpr(function, return_shape=True)(*like)
    shapes, structure = jax.tree.flatten(like)
    pairs = zip(structure.flatten_up_to(arguments), shapes, strict=True)
    with np.errstate(all="ignore"):
        shaped = [np.array(flat, object).reshape(shape.shape) for flat, shape in pairs]
        evaluator = _Evaluator(exact, any(a.dtype == np.float64 for a in shapes), program)
        results = evaluator.run(jaxpr, *shaped)
    leaves = [list(result.flat) if result.ndim else result[()] for result in results]
    return jax.tree.unflatten(jax.tree.structure(result_shapes), leaves)


class _Evaluator:
    def __init__(self, exact: bool, in_float64: bool, program: Program | None = None) -> None:
        self.program = program
        self.rules = elementwise.EXACT_RULES if exact else elementwise.RULES
        self.exact, self.in_float64 = exact, in_float64
        self.work = 0
        self.linearised: dict[Any, Any] = {}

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

        for place, eqn in enumerate(jaxpr.eqns):
            self._spend(eqn.outvars)
            if eqn.primitive.name == "anywhere" and self.program is not None:
                later = [v for e in jaxpr.eqns[place:] for v in e.invars] + list(jaxpr.outvars)
                live = [v for v in later if not isinstance(v, Literal) and v in values]
                values |= _kept(self.program, {v: values[v] for v in live})
            operands = list(map(read, eqn.invars))
            try:
                results = self._equation(eqn, *operands)
            except Unsupported:
                raise
            except Exception as error:
                # The parameters of primitives change from one version of JAX to the next.
                raise Unforeseen(f"tracing `{eqn.primitive.name}` raised {error!r}") from error
            results = results if eqn.primitive.multiple_results else [results]
            if eqn.primitive.name in custom.PRIMITIVES and not all_known(*operands):
                run = _Evaluator(False, self.in_float64).run
                results = custom.with_custom_rule(eqn, operands, results, run)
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
        if eqn.primitive is opaque.PRIMITIVE:
            return opaque.on_scalars(self.run, operands, self.linearised, **params)
        if name in _IDENTITIES:
            return operands if eqn.primitive.multiple_results else operands[0]
        if name == "anywhere":
            return operands[0] if self.program is None else apply(s.anywhere, *operands)
        if name in ("cond", "scan", "while", "custom_linear_solve", "call_hi_primitive"):
            return getattr(self, f"_{name}")(eqn, *operands)
        if not _may_lose_digits(name, eqn, operands):
            if name in _RULES and not (name in dense.RULES and all_known(*operands)):
                result = _RULES[name](eqn, *operands)
                return self._in_type(eqn, result) if name in _SUMS else result
            if rule := self._elementwise_rule(name, eqn):
                result = apply(rule, *operands)
                return self._in_type(eqn, result) if _may_leave_type(name, eqn) else result
        elif not all_known(*operands):
            raise Unsupported("it multiplies integers that may be large")
        if eqn.effects or "callback" in name or not all_known(*operands):
            raise Unsupported(f"it uses the JAX primitive `{eqn.primitive.name}`")
        numbers = [
            a.astype(like.dtype) for a, like in zip(operands, _like(eqn.invars), strict=True)
        ]
        with jax.ensure_compile_time_eval():
            return jax.tree.map(from_values, eqn.primitive.bind(*numbers, **params))

    def _elementwise_rule(self, name: str, eqn: JaxprEqn) -> Callable[..., Any] | None:
        if not (eqn.invars and eqn.outvars):
            return None
        given, made = _like(eqn.invars)[0].dtype, _like(eqn.outvars)[0].dtype
        if name == "convert_element_type":
            return _conversion(given, made)
        if name == "integer_pow":
            return partial(elementwise.integer_power, exponent=eqn.params["y"])
        if name in ("div", "rem") and _is_integer(made):
            return elementwise.divide_whole if name == "div" else elementwise.remainder_whole
        if name == "round":
            to_even = eqn.params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN
            return partial(s.call, "rint") if to_even else elementwise.round_half_away
        if name in elementwise.LOGIC:
            return elementwise.LOGIC[name] if made == np.bool_ else None
        return self.rules.get(name)

    def _in_type(self, eqn: JaxprEqn, result: Scalars) -> Scalars:
        """Round or wrap as JAX's type does. Constants are float64, formulas the kernel's type."""
        dtype = _like(eqn.outvars)[0].dtype
        if _is_integer(dtype):
            rule, on_formulas = partial(elementwise.overflowing, np.iinfo(dtype)), self.exact
        elif dtype == np.float32:
            rule, on_formulas = elementwise.to_single, self.exact and self.in_float64
        else:
            return result
        return apply(lambda a: rule(a) if on_formulas or s.is_known(a) else a, result)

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
        if self.program is not None and which.item().kind == "flag":
            return self._branch(self.program, which.item(), branches, operands)
        outcomes = zip(*(self.run(branch, *operands) for branch in branches), strict=True)
        return [apply(elementwise.select_case, which, *cases) for cases in outcomes]

    def _branch(self, program: Program, flag: Node, branches: Any, operands: Any) -> list[Scalars]:
        def cells_like(result: Scalars) -> Scalars:
            kind = "bool" if all(map(s.is_bool, result.flat)) else "real"
            return np.array(program.separate(result.size, kind), object).reshape(result.shape)

        def assign(results: list[Scalars]) -> None:
            program.assign(
                *((list(a.flat), list(b.flat)) for a, b in zip(cells, results, strict=True))
            )

        cells = list(map(cells_like, self.run(branches[0], *operands)))
        assign(self.run(branches[0], *operands))
        with program.only_if(flag):
            assign(self.run(branches[1], *operands))
        return cells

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
            updated = self.run(eqn.params["body_jaxpr"], *operands[split:end], *carry)
            # Under `vmap` the condition has the carry's leading axes, and finished members wait.
            carry = [
                np.where(go_on.T.astype(bool), new.T, old.T).T
                for new, old in zip(updated, carry, strict=True)
            ]


def _kept(program: Program, values: dict[Any, Scalars]) -> dict[Any, Scalars]:
    """Store formulas, which the statements after a branch would otherwise each compute again."""
    entries = [a for array in values.values() for a in array.flat]
    formulas = [a for a in entries if not (s.is_known(a) or s.is_result_of("load", s.bare(a)))]
    cells = dict(zip(formulas, program.keep(formulas), strict=True))
    return {variable: apply(lambda a: cells.get(a, a), array) for variable, array in values.items()}


def _like(variables: Sequence[Any]) -> list[Any]:
    """Each variable's shape and dtype."""
    return [variable.aval for variable in variables]


def _is_integer(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, np.integer)


def _conversion(given: Any, made: Any) -> Callable[..., Any]:
    if made == np.bool_:
        return lambda a: elementwise.RULES["ne"](a, 0.0)
    if given == np.bool_ or _is_integer(given) == _is_integer(made):
        return elementwise.as_real
    if _is_integer(made):
        return partial(elementwise.to_integer, np.iinfo(made))
    return elementwise.from_integer


def _may_lose_digits(name: str, eqn: JaxprEqn, operands: Sequence[Scalars]) -> bool:
    """Whether this is a product of integers that could soon outgrow the reals that hold them."""
    if name not in _PRODUCTS or not _is_integer(_like(eqn.outvars)[0].dtype):
        return False

    def is_small(a: s.Scalar) -> bool:
        if s.is_known(a):
            return abs(a) <= _LARGEST_FACTOR
        return a.op == "select" and all(s.is_known(b) and is_small(b) for b in a.args[1:])

    has_factors = name in ("mul", "dot_general")
    return not (has_factors and any(all(map(is_small, a.flat)) for a in operands))


def _may_leave_type(name: str, eqn: JaxprEqn) -> bool:
    """Whether the exact result of an elementwise primitive may not be a number of its type."""
    if name == "convert_element_type":
        given, made = _like(eqn.invars)[0].dtype, _like(eqn.outvars)[0].dtype
        return not np.can_cast(given, made) and (_is_integer(given) or not _is_integer(made))
    return name not in ("select_n", "max", "min", "clamp", "sign")
