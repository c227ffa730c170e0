"""A program as a flat list of instructions, which the CPU and CUDA back ends each print."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jaxuq.engines.fused.program import (
    MOST_IN_REGISTERS,
    Assign,
    Cells,
    For,
    Program,
    Solve,
    Statement,
)
from jaxuq.engines.fused.scalars import POLYNOMIAL_OPS, Kind, Node, Scalar, Unsupported, bare

MAX_INSTRUCTIONS = 500_000

_COMMUTATIVE = ("add", "mul", "fusible_mul", "and", "or", "eq", "ne")
_SMOOTH = (*POLYNOMIAL_OPS, "select", "store")


class Value(NamedTuple):
    """The result of an instruction, or a constant."""

    kind: Kind
    name: str | None = None
    constant: Any = None
    negative_zero: bool = False  # Python would take it for 0.0 when instructions are compared.


class Instruction(NamedTuple):
    """Besides a `Node`'s operations: store, and loop ... exit_unless ... end_loop."""

    op: str
    operands: tuple[Value, ...] = ()
    result: Value | None = None
    cells: Cells | None = None


class Listing:
    """Computes each distinct formula once in each statement.

    Steady formulas move to the start of the solve, and unused ones never appear.
    """

    def __init__(self, program: Program) -> None:
        self._prologue: list[Instruction] = []
        self._body: list[Instruction] = []
        self._steady: dict[Any, Value] = {}
        self._numbers = itertools.count()
        # Each steady value that the body reads, and its place in `_parked` if it has one.
        self._places: dict[Value, int] = {}
        self._parked = Cells("parked", 0)
        # How many instructions lie in branches that most steps skip.
        self.rare = 0
        self.has_solves = False
        self._write(program.statements)
        self.instructions = self._prologue + self._body
        used = dict.fromkeys(line.cells for line in self.instructions if line.cells)
        self.locals = [cells for cells in used if cells.place == "local"]
        self.tables = {cells: program.tables[cells] for cells in used if cells.place == "table"}
        self.cell_count = sum(cells.size for cells in self.locals)

    def require_at_most(self, cells: int) -> None:
        if (needed := self.cell_count) > cells:
            raise Unsupported(
                f"it is too large: a solve holds {needed:,} numbers, and the limit is {cells:,}"
            )

    def rounded_values(self) -> set[Value | None]:
        """The results that a `mul` must round, and not pass to a fused multiply-add.

        Sums and products pass a change in the last bit on as a small change. A comparison, a root
        or a division may not: `a * b - c * d` can be 0 when rounded twice and negative when fused.
        """
        found: set[Value | None] = {line.result for line in self._prologue if line.result}
        for line in reversed(self._body):
            if line.result in found or line.op not in _SMOOTH or line.cells and line.cells.is_exact:
                found.update(line.operands)
        return found

    def _write(self, statements: Iterable[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, Assign):
                (self._add if statement.mode == "add" else self._set)(statement)
            elif isinstance(statement, For | Solve):
                self.has_solves |= isinstance(statement, Solve)
                self._write(statement.as_while() if isinstance(statement, For) else statement.body)
            else:
                self._body.append(Instruction("loop"))
                condition = self._emit(statement.condition, "flag", {})
                self._body.append(Instruction("exit_unless", (condition,)))
                start, rare = len(self._body), self.rare
                self._write(statement.body)
                if statement.is_rare:
                    self.rare = rare + len(self._body) - start
                self._body.append(Instruction("end_loop"))

    def _set(self, statement: Assign) -> None:
        start, seen = len(self._body), {}
        for target, value in zip(statement.targets, statement.values, strict=True):
            cells, index = target.args
            operands = self._emit(index, "index", seen), self._emit(value, cells.kind, seen)
            self._body.append(Instruction("store", operands, cells=cells))
        self._body[start:] = _stores_after_loads(self._body[start:])

    def _add(self, statement: Assign) -> None:
        seen: dict[Any, Value] = {}
        for target, value in zip(statement.targets, statement.values, strict=True):
            cells, index = target.args
            place, gain = self._emit(index, "index", seen), self._emit(value, "real", seen)
            old = self._append(self._body, "load", "real", (place,), cells)
            new = self._append(self._body, "add", "real", (old, gain))
            self._body.append(Instruction("store", (place, new), cells=cells))

    def _emit(self, root: Scalar, kind: Kind, seen: dict[Any, Value]) -> Value:
        """Append what `root` needs, depth first, which keeps few values alive at a time."""
        if type(root := bare(root)) is not Node:
            return _constant(root, kind)
        steady, pending = self._steady, [(root, _is_early(root, False))]
        while pending:
            node, early = pending[-1]
            values = steady if early else seen
            if node in values:
                pending.pop()
                continue
            args = node.args[1:] if node.op == "load" else node.args
            operands, waiting = [], len(pending)
            for arg in map(bare, reversed(args)):
                if type(arg) is not Node:
                    operands.append(arg)
                    continue
                arg_is_early = arg.steady and _is_early(arg, early)
                if (value := (steady if arg_is_early else seen).get(arg)) is None:
                    pending.append((arg, arg_is_early))
                elif len(pending) == waiting:
                    operands.append((value,) if arg_is_early and not early else value)
            if len(pending) == waiting:
                ready = self._operands(node, args, operands[::-1], seen)
                cells = node.args[0] if node.op == "load" else None
                values[node] = self._number(node.op, node.kind, ready, cells, values)
        return self._fetch(steady[root], seen) if _is_early(root, False) else seen[root]

    def _operands(
        self, node: Node, args: Sequence[Scalar], found: list[Any], seen: dict[Any, Value]
    ) -> tuple[Value, ...]:
        """Each of `found` is a value, a steady value alone in a tuple, or a number."""
        for place, operand in enumerate(found):
            if type(operand) is tuple:
                found[place] = self._fetch(operand[0], seen)
            elif type(operand) is not Value:
                found[place] = _constant(operand, _operand_kind(node, args))
        return tuple(found)

    def _fetch(self, value: Value, seen: dict[Any, Value]) -> Value:
        """A steady value, for the body. The first few stay in registers, and the rest in memory."""
        if value.kind != "real":
            return value
        place = self._places.setdefault(value, len(self._places) - MOST_IN_REGISTERS)
        if place < 0:
            return value
        index = _constant(place, "index")
        if place == self._parked.size:
            self._parked.grow(1)
            self._prologue.append(Instruction("store", (index, value), cells=self._parked))
        return self._number("load", "real", (index,), self._parked, seen)

    def _number(
        self, op: str, kind: Kind, operands: tuple[Value, ...], cells: Any, values: dict[Any, Value]
    ) -> Value:
        """The value of an equal instruction, if there has been one, or else of a new one."""
        key = (op, cells, frozenset(operands) if op in _COMMUTATIVE else operands)
        if (value := values.get(key)) is None:
            lines = self._prologue if values is self._steady else self._body
            value = values[key] = self._append(lines, op, kind, operands, cells)
        return value

    def _append(
        self, lines: list[Instruction], op: str, kind: Kind, operands: Any, cells: Any = None
    ) -> Value:
        if (number := next(self._numbers)) > MAX_INSTRUCTIONS:
            raise Unsupported(f"it is too large: over {MAX_INSTRUCTIONS:,} scalar operations")
        lines.append(Instruction(op, operands, value := Value(kind, f"v{number}"), cells))
        return value


def _stores_after_loads(lines: list[Instruction]) -> list[Instruction]:
    """Delay each store of a statement until the last load that may read the same entry."""
    last: dict[Any, int] = {}
    for number, (op, operands, _, cells) in enumerate(lines):
        if op == "load":
            # The constant is None for a computed index, which may be any.
            last[cells] = last[cells, operands[0].constant] = number

    def position(number: int) -> float:
        op, operands, _, cells = lines[number]
        if op != "store":
            return number
        entry = operands[0].constant
        readers = [cells] if entry is None else [(cells, entry), (cells, None)]
        return max(number, *(last.get(reader, 0) + 0.5 for reader in readers))

    return [lines[number] for number in sorted(range(len(lines)), key=position)]


def _is_early(node: Node, user_is_early: bool) -> bool:
    """Whether a node belongs at the start. A shared value is as cheap to read as to keep."""
    return node.steady and (user_is_early or node.op != "load" or node.args[0].place == "row")


def _operand_kind(node: Node, args: Sequence[Scalar]) -> Kind:
    """The kind of a node's constant operands."""
    if node.op in ("load", "select"):
        return "index" if node.op == "load" else node.kind
    return next(arg.kind for arg in args if type(arg) is Node)


def _constant(number: Any, kind: Kind) -> Value:
    number = {"real": float, "index": int}.get(kind, bool)(number)
    return Value(kind, constant=number, negative_zero=repr(number) == "-0.0")
