"""Turn a long statement back into loops, so that a large model's code does not grow with it.

Tracing writes out an operation on a vector entry by entry. Here two nodes have the same *form* if
they differ only in constants and indices. The many nodes of one form are computed by one loop that
looks those up in tables. A node that only one other needs is computed in that one's loop, and the
rest are kept in an array for each form.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jaxuq.engines.fused import scalars as s
from jaxuq.engines.fused.program import Assign, Program, Statement
from jaxuq.engines.fused.scalars import Node, Scalar

FEWEST_IN_A_LOOP = 24

# The same place in the formula of each member of a loop.
Column = tuple[Scalar, ...]


def index_of(program: Program, values: Sequence[int], turn: Node) -> Scalar:
    """A formula that is each of these indices in its `turn`."""
    step, *others = set(np.diff(values).tolist()) or {0}
    return program.table(values, "index")[turn] if others or step < 0 else turn * step + values[0]


def merged(
    program: Program, formulas: Column, turn: Node, leaf: Callable[[Column], Scalar]
) -> Scalar:
    """One formula that is each of these, which have one form, in its `turn`.

    `leaf` gives the formula for a column of nodes, or None to go on to their operands.
    """
    found: dict[Column, Scalar] = {}

    def parts(column: Column) -> list[Column]:
        if s.is_known(first := column[0]):
            found[column] = (
                program.table(column)[turn] if len(set(map(repr, column))) > 1 else first
            )
        elif (formula := leaf(column)) is not None:
            found[column] = formula
        else:
            count = 1 if first.op == "alias" else None
            return list(zip(*(node.args[:count] for node in column), strict=True))
        return []

    operands: dict[Column, list[Column]] = {}
    for column in s.in_order([formulas], lambda column: operands.setdefault(column, parts(column))):
        if column not in found:
            first, args = column[0], [found[part] for part in operands[column]]
            found[column] = (
                s.frozen(*args) if first.op == "alias" else Node(first.op, first.kind, *args)
            )
    return found[formulas]


def roll(program: Program) -> None:
    at_start: list[Statement] = []

    def rolled(statements: Iterable[Statement]) -> list[Statement]:
        with program.apart() as written:
            for statement in statements:
                if not isinstance(statement, Assign):
                    written.append(statement._replace(body=rolled(statement.body)))
                elif statement.targets[0].kind == "index":
                    written.append(statement)
                else:
                    _Roller(program, statement, at_start).write()
        return written

    body = rolled(program.statements)
    program.statements = [*at_start, *body]


def _place(load: Node) -> tuple[Any, int]:
    """An index as a formula, or zero, plus a constant."""
    index = load.args[1]
    if s.is_known(index):
        return 0, index
    return index.args if index.op == "add" and s.is_known(index.args[1]) else (index, 0)


def _is_leaf(node: Node) -> bool:
    return node.steady or node.op == "load" or node.kind == "index"


def _is_in_memory(node: Node) -> bool:
    """A load that a loop may repeat. An input is slow to read, and is read once."""
    return node.op == "load" and not (node.steady and node.args[0].name == "inputs")


class _Roller:
    """A target and its value are one more node, whose operation is "store"."""

    def __init__(self, program: Program, statement: Assign, at_start: list[Statement]) -> None:
        self.program, self.at_start = program, at_start
        self.mode: Any = statement.mode
        self.form: dict[Scalar, int] = {}
        self.members: list[list[Node]] = []
        self.kept: dict[Node, Node] = {}
        self.written = {target.args[0] for target in statement.targets}
        # Nodes that read an array which the statement sets, and so must not wait for the stores.
        self.early: set[Node] = set()
        pairs = zip(statement.targets, statement.values, strict=True)
        self._classify([Node("store", "real", *pair, steady=False) for pair in pairs])

    def _classify(self, stores: list[Node]) -> None:
        """Forms are numbered after those of their operands. Equal nodes become one."""
        same: dict[Any, Scalar] = {}
        distinct: dict[Any, Node] = {}
        numbers: dict[Any, int] = {}
        for node in s.in_order(stores, lambda node: () if _is_leaf(node) else s.operands(node)):
            if node.op == "alias" and not node.steady:
                same[node] = same.get(node.args[0], node.args[0])
                continue
            new = s.bare(node)
            if s.is_known(new):
                same[node] = new
                continue
            if _is_in_memory(new):
                base, offset = _place(new)
                form = new.args[0], _spelling(base)
                key, is_early = (form, offset), new.args[0] in self.written
            elif _is_leaf(new):
                key, form, is_early = new, new.kind if new.steady else new, False
            else:
                args = [same.get(arg, arg) for arg in new.args]
                new = Node(new.op, new.kind, *args, steady=False)
                key = (
                    new
                    if new.op == "store"
                    else (new.op, *(repr(a) if s.is_known(a) else a for a in args))
                )
                form = new.op, *(str(a) if type(a) is bool else self.form.get(a) for a in args)
                is_early = not self.early.isdisjoint(args)
            same[node] = distinct.setdefault(key, new)
            if same[node] is new and new not in self.form:
                number = self.form[new] = numbers.setdefault(form, len(numbers))
                self.members += [[] for _ in range(number + 1 - len(self.members))]
                self.members[number].append(new)
                if is_early:
                    self.early.add(new)

    def _forms_to_keep(self) -> set[int]:
        """A node's `owners` are the members of loops that need it, and None for other code."""
        owners: dict[Node, set[Node | None]] = defaultdict(set)
        kept: set[int] = set()
        for number, nodes in reversed(list(enumerate(self.members))):
            is_looped, is_store = len(nodes) >= FEWEST_IN_A_LOOP, nodes[0].op == "store"
            if _is_leaf(nodes[0]):
                continue
            users = [owners[node] for node in nodes]
            if any(len(u) > 1 or None in u if is_looped else u - {None} for u in users):
                kept.add(number)
            for node in nodes:
                is_own = is_store or number in kept
                for arg in s.operands(node)[is_store:]:
                    owners[arg] |= {None} if not is_looped else {node} if is_own else owners[node]
                    if is_store and is_looped and arg in self.early:
                        kept.add(self.form[arg])
        return kept

    def write(self) -> None:
        program, kept = self.program, self._forms_to_keep()
        for nodes in (self.members[number] for number in sorted(kept)):
            cells = program.cells(len(nodes), nodes[0].kind)
            cells.is_exact = True
            if len(nodes) < FEWEST_IN_A_LOOP:
                program.assign((cells, self._written_out(nodes)))
            for turn in program.count(0, len(nodes)) if len(nodes) >= FEWEST_IN_A_LOOP else ():
                program.assign((cells[turn], self._merged(tuple(nodes), turn)))
            self.kept |= dict(zip(nodes, cells, strict=True))
        stores = [nodes for nodes in self.members if nodes[0].op == "store"]
        if few := [
            node.args for nodes in stores if len(nodes) < FEWEST_IN_A_LOOP for node in nodes
        ]:
            targets, values = zip(*few, strict=True)
            program.statements.append(Assign(targets, self._written_out(values), self.mode))
        for nodes in (nodes for nodes in stores if len(nodes) >= FEWEST_IN_A_LOOP):
            targets, values = zip(*(node.args for node in nodes), strict=True)
            for turn in program.count(0, len(nodes)):
                target, value = self._loads(targets, turn), self._merged(values, turn)
                program.statements.append(Assign([target], [value], self.mode))

    def _written_out(self, formulas: Sequence[Scalar]) -> list[Scalar]:
        found: dict[Scalar, Scalar] = {}
        for node in s.in_order(
            formulas, lambda a: () if a in self.kept or _is_leaf(a) else s.operands(a)
        ):
            if node in self.kept or _is_leaf(node):
                found[node] = self.kept.get(node, node)
            else:
                found[node] = Node(node.op, node.kind, *(found.get(arg, arg) for arg in node.args))
        return [found.get(formula, formula) for formula in formulas]

    def _merged(self, formulas: Column, turn: Node) -> Scalar:
        def leaf(column: Column) -> Scalar:
            first = column[0]
            if first in self.kept:
                return self._loads([self.kept[node] for node in column], turn)
            if not _is_leaf(first):
                return None
            if all(node is first for node in column):
                return first
            if _is_in_memory(first):
                return self._loads(column, turn)
            cells = self.program.cells(len(column), first.kind)
            self.at_start.append(Assign(list(cells), column))
            return cells[turn]

        return merged(self.program, formulas, turn, leaf)

    def _loads(self, loads: Sequence[Node], turn: Node) -> Node:
        offsets = [_place(load)[1] for load in loads]
        return loads[0].args[0][_place(loads[0])[0] + index_of(self.program, offsets, turn)]


def _spelling(index: Scalar) -> Any:
    """Equal for indices that are the same formula."""
    is_sum = type(index) is Node and index.op != "to_index"
    return (index.op, *map(_spelling, index.args)) if is_sum else index
