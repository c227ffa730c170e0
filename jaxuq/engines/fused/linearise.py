"""What forward and reverse derivatives of a whole program share.

An array is *active* if it depends on an operand that varies, and an output or probe depends on it.
Each active array has a *shadow* that holds its derivatives. A *region* is a run of statements with
no loop of unknown length. It runs once, keeping the partial derivatives that it meets on a *tape*,
and its derivative statements then read those and do only sums and products.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jaxuq.engines.fused import scalars as s
from jaxuq.engines.fused.calculus import Calculus, Recall
from jaxuq.engines.fused.program import Assign, Cells, For, Program, Solve, Statement, While
from jaxuq.engines.fused.scalars import Node, Scalar

# Writes the derivative of targets = formulas. For a `Solve`, its system is still to be applied.
Derive = Callable[[Assign | Solve, Sequence[Node], Sequence[Scalar], Recall], None]


class Activity:
    """Which arrays are active. `steady` numbers the steady formulas they read that vary."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.calculus = Calculus(lambda node: node.steady or node.op == "load")
        self.at_start = Calculus(lambda node: node.op == "load")
        self._residuals: dict[int, Sequence[Scalar]] = {}
        formulas: dict[Cells, list[Scalar]] = defaultdict(list)
        pending = [program.outputs]
        for statement in steps_in(program.statements):
            for target, value in zip(statement.targets, self._values(statement), strict=True):
                formulas[target.args[0]].append(value)
            if is_probe(statement):
                pending.append(statement.targets[0].args[0])
        probes, leaves = set(pending[1:]), {}
        while pending:
            if (cells := pending.pop()) not in leaves:
                leaves[cells] = self.calculus.leaves(formulas[cells])
                pending += [leaf.args[0] for leaf in leaves[cells] if is_local(leaf)]

        steady = dict.fromkeys(
            a
            for found in leaves.values()
            for a in found
            if a.op != "load" or a.args[0].place == "row"
        )
        moving: set[Node] = set()
        for node in self.at_start.ordered(steady):
            if self.is_seed(node) or any(a in moving for a, _ in self.at_start.links(node)):
                moving.add(node)
        self.steady = {node: slot for slot, node in enumerate(filter(moving.__contains__, steady))}
        self.active = {program.outputs: None}
        waiting = {cells: found for cells, found in leaves.items() if cells not in probes}
        while woken := [cells for cells, found in waiting.items() if any(map(self.varies, found))]:
            self.active |= dict.fromkeys(woken)
            waiting = {cells: found for cells, found in waiting.items() if cells not in self.active}

    def _values(self, statement: Assign | Solve) -> Sequence[Scalar]:
        if isinstance(statement, Assign):
            return statement.values
        if id(statement) not in self._residuals:
            residual = statement.system.residual(statement.targets, statement.values)
            self._residuals[id(statement)] = residual
        return self._residuals[id(statement)]

    def is_seed(self, node: Node) -> bool:
        """Whether a node reads an operand that varies."""
        varied = self.program.varied.get(node.args[0], ()) if node.op == "load" else ()
        return bool(varied) and self._an_index(node.args[1]) in varied

    def _an_index(self, index: Scalar) -> int:
        """One value of a computed index. Its other values lie in operands of the same kind."""
        if s.is_known(index):
            return index
        if index.op == "load":
            return self.program.tables.get(index.args[0], [0])[0]
        return (sum if index.op == "add" else math.prod)(map(self._an_index, index.args))

    def varies(self, leaf: Node) -> bool:
        return (
            leaf.args[0] in self.active
            if is_local(leaf)
            else leaf in self.steady or self.is_seed(leaf)
        )

    def pairs(self, statement: Assign | Solve) -> list[tuple[Node, Scalar]]:
        """The targets that have derivatives, each with its formula."""
        pairs = zip(statement.targets, self._values(statement), strict=True)
        return [pair for pair in pairs if is_probe(statement) or pair[0].args[0] in self.active]

    def touches(self, statement: Statement) -> bool:
        return any(map(self.pairs, steps_in([statement])))

    def regions(self, statements: Iterable[Statement]) -> Iterator[list[Statement] | Statement]:
        """The regions, and between them the other statements. A region ends with its probes."""
        for is_straight, group in itertools.groupby(statements, self._is_straight):
            if is_straight:
                run = list(group)
                ends = [i for i in range(1, len(run)) if is_probe(run[i - 1]) > is_probe(run[i])]
                yield from (run[a:b] for a, b in itertools.pairwise([0, *ends, len(run)]))
            else:
                for statement in group:
                    yield from statement.as_while() if isinstance(statement, For) else [statement]

    def _is_straight(self, statement: Statement) -> bool:
        if isinstance(statement, For):
            is_bounded = statement.most is not None or not self.touches(statement)
            return is_bounded and all(
                self._is_straight(a) and not is_probe(a) for a in statement.body
            )
        return not isinstance(statement, While) and statement.targets[0].kind != "index"

    def linearise(
        self,
        region: Iterable[Statement],
        derive: Derive,
        reverse: bool,
        turn: Scalar = 0,
        turns: int = 1,
    ) -> tuple[list[Statement], list[Statement]]:
        """The region with its tapes filled, and its derivative. It runs in one of `turns` turns."""
        taped: list[Statement] = []
        parts: list[list[Statement]] = []
        for statement in region:
            if not self.touches(statement):
                taped.append(statement)
            elif isinstance(statement, For | While):
                assert isinstance(statement, For) and statement.most is not None
                inner = turn * statement.most + statement.counter, turns * statement.most
                body, derived = self.linearise(statement.body, derive, reverse, *inner)
                taped.append(statement._replace(body=body))
                parts.append([statement._replace(body=derived, descending=reverse)])
            else:
                start = self.program.cells(1, "index")[0] if turns > 1 else 0
                tape = Tape(self.program.cells(0), start, finite=reverse)
                with self.program.apart() as derived:
                    derive(statement, *zip(*self.pairs(statement), strict=True), tape.recall)  # pyright: ignore[reportCallIssue]
                tape.cells.grow(turns * len(tape.values))
                seek = [Assign([start], [turn * len(tape.values)])] if turns > 1 else []  # pyright: ignore[reportArgumentType]
                taped += [*seek, *tape.filled_by(statement)]
                parts.append([*seek, *derived])
        return taped, list(itertools.chain(*parts[:: -1 if reverse else 1]))


class Tape:
    """The values that one statement's derivative needs, in `cells` from `start` on.

    A rejected step may hold NaN, and reverse mode multiplies that by zero. So its tape is `finite`.
    """

    def __init__(self, cells: Cells, start: Scalar, *, finite: bool) -> None:
        self.cells, self.start, self.finite = cells, start, finite
        self.values: list[Scalar] = []
        self._loads: dict[Any, Node] = {}

    def recall(self, formula: Scalar) -> Scalar:
        formula = s.bare(formula)
        if s.is_known(formula) or formula.steady:
            return formula
        if formula.op == "neg":
            return -self.recall(formula.args[0])
        key = formula.args if formula.op == "load" else formula
        if key not in self._loads:
            load = self.cells[self.start + len(self.values)]
            if formula.kind == "real":
                self.values.append(s.finite_or_zero(formula) if self.finite else formula)
            else:
                self.values.append(s.where(formula, 1.0, 0.0))
            self._loads[key] = load if formula.kind == "real" else load > 0
        return self._loads[key]

    def filled_by(self, statement: Assign | Solve) -> list[Statement]:
        """The statement, which also fills this tape. A probe starts from zero."""
        entries = self.cells.part(self.start, len(self.values))
        if isinstance(statement, Solve):
            return [statement, *([Assign(entries, self.values)] if entries else [])]
        values = [0.0] * len(statement.targets) if is_probe(statement) else statement.values
        return [Assign([*statement.targets, *entries], [*values, *self.values])]


def is_local(leaf: Node) -> bool:
    return leaf.op == "load" and leaf.args[0].place == "local"


def is_probe(statement: Statement) -> bool:
    return isinstance(statement, Assign) and statement.mode == "probe"


def steps_in(statements: Iterable[Statement]) -> Iterator[Assign | Solve]:
    for statement in statements:
        if isinstance(statement, Assign | Solve):
            yield statement
        else:
            yield from steps_in(statement.body)
