"""The entries of a Jacobian that are not zero, as formulas.

Autodiff would take one pass over the field for each state. This takes one pass in all.
"""

from collections.abc import Callable, Sequence
from functools import partial

from jaxuq.models.sbml.formulas import (
    ONE,
    READS_STATE,
    ZERO,
    Formula,
    apply,
    in_order,
    require_few,
)

_sqrt, _less = partial(apply, "sqrt"), partial(apply, "less")

# The derivative of f by each operand, given f and the operands. Any other operation is flat.
_PARTIALS: dict[str, Callable[..., tuple[Formula, ...]]] = {
    "add": lambda f, a, b: (ONE, ONE),
    "subtract": lambda f, a, b: (ONE, -ONE),
    "multiply": lambda f, a, b: (b, a),
    "divide": lambda f, a, b: (ONE / b, -(f * (ONE / b))),
    "power": lambda f, a, b: (b * a ** (b - 1), f * apply("log", a)),
    "fmod": lambda f, a, b: (ONE, (f - a) / b),
    "negative": lambda f, a: (-ONE,),
    "abs": lambda f, a: (apply("where", _less(a, 0), -1, 1),),
    "sqrt": lambda f, a: (ONE / (f * 2),),
    "exp": lambda f, a: (f,),
    "log": lambda f, a: (ONE / a,),
    "sin": lambda f, a: (apply("cos", a),),
    "cos": lambda f, a: (-apply("sin", a),),
    "tan": lambda f, a: (f * f + 1,),
    "sinh": lambda f, a: (apply("cosh", a),),
    "cosh": lambda f, a: (apply("sinh", a),),
    "tanh": lambda f, a: (ONE - f * f,),
    "arcsin": lambda f, a: (ONE / _sqrt(ONE - a * a),),
    "arccos": lambda f, a: (-ONE / _sqrt(ONE - a * a),),
    "arctan": lambda f, a: (ONE / (a * a + 1),),
    "arcsinh": lambda f, a: (ONE / _sqrt(a * a + 1),),
    "arccosh": lambda f, a: (ONE / _sqrt(a * a - 1),),
    "arctanh": lambda f, a: (ONE / (ONE - a * a),),
    "maximum": lambda f, a, b: (
        apply("where", _less(a, b), 0, 1),
        apply("where", _less(a, b), 1, 0),
    ),
    "minimum": lambda f, a, b: (
        apply("where", _less(b, a), 0, 1),
        apply("where", _less(b, a), 1, 0),
    ),
}


def jacobian(slopes: Sequence[Formula]) -> dict[tuple[int, int], Formula]:
    """∂ slopes[i] / ∂ state[j] at (i, j)."""
    gradients: dict[Formula, dict[int, Formula]] = {}
    operations = 0
    for part in in_order(slopes):
        if part.reads & READS_STATE:
            gradients[part] = _gradient(part, [gradients.get(arg, {}) for arg in part.args])
            operations += len(gradients[part])
            require_few(operations, "its Jacobian takes")
    return {
        (row, column): entry
        for row, slope in enumerate(slopes)
        for column, entry in gradients.get(slope, {}).items()
        if entry is not ZERO
    }


def _gradient(formula: Formula, of_args: list[dict[int, Formula]]) -> dict[int, Formula]:
    if formula.op == "state":
        return {formula.detail: ONE}
    if formula.op == "where":
        # A product with 0 or 1 would let through a NaN from the branch that is not taken.
        _, first, second = of_args
        return {
            state: apply("where", formula.args[0], first.get(state, 0), second.get(state, 0))
            for state in first | second
        }
    total: dict[int, Formula] = {}
    if formula.op in _PARTIALS:
        for factor, inner in zip(
            _PARTIALS[formula.op](formula, *formula.args), of_args, strict=True
        ):
            for state, entry in inner.items():
                term = entry if factor is ONE else factor * entry
                total[state] = total[state] + term if state in total else term
    return total
