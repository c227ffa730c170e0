"""A solve as a list of instructions, which the CPU and CUDA back ends each print."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from jaxuq.engines.fused.scalars import POLYNOMIAL_OPS, Kind, Node, Scalar, Unsupported, is_known

MAX_INSTRUCTIONS = 100_000

_COMMUTATIVE = ("add", "mul", "fusible_mul", "and", "or", "eq", "ne")
_SMOOTH = (*POLYNOMIAL_OPS, "select", "store")


@dataclass(frozen=True, eq=False)
class Cells:
    """An array in the kernel. Indexing it gives a formula that reads it when a statement runs.

    A "row" is one sample's row of an argument. All samples read the same "shared" argument and
    the same "table" of constants.
    """

    name: str
    size: int
    kind: Kind = "real"
    place: Literal["local", "row", "shared", "table"] = "local"

    def __getitem__(self, index: Scalar) -> Node:
        return Node("load", self.kind, self, index, steady=self.place != "local")

    def __iter__(self) -> Iterator[Node]:
        return iter(self.part(0, self.size))

    def part(self, start: Scalar, size: int) -> list[Node]:
        return [self[start + i] for i in range(size)]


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


Assignment: TypeAlias = tuple[Sequence[Node] | Cells | Node, Any]


class Program:
    """Collects statements, computing each distinct formula once in each.

    Steady formulas move to the start of the solve, and unused ones never appear. The kernel's
    arguments are `inputs`, `shared`, `outputs`, `status` and the number of rows.
    """

    def __init__(self, inputs: int, most_to_unroll: int = 0) -> None:
        self.most_to_unroll = most_to_unroll
        self.inputs = Cells("inputs", inputs, place="row")
        self.shared = Cells("shared", 0, place="shared")
        self.outputs = Cells("outputs", 0, place="row")
        self.tables: dict[Cells, list[float]] = {}
        self._prologue: list[Instruction] = []
        self._body: list[Instruction] = []
        self._steady: dict[Any, Value] = {}
        self._numbers = itertools.count()

    @property
    def instructions(self) -> list[Instruction]:
        return self._prologue + self._body

    @property
    def locals(self) -> list[Cells]:
        used = dict.fromkeys(line.cells for line in self._body)
        return [cells for cells in used if cells is not None and cells.place == "local"]

    @property
    def cell_count(self) -> int:
        return sum(cells.size for cells in self.locals)

    def rounded_values(self) -> set[Value | None]:
        """The results that a `mul` must round, and not pass to a fused multiply-add.

        Sums and products pass a change in the last bit on as a small change. A comparison, a root
        or a division may not: `a * b - c * d` can be 0 when rounded twice and negative when fused.
        """
        found: set[Value | None] = {line.result for line in self._prologue if line.result}
        for line in reversed(self._body):
            if line.result in found or line.op not in _SMOOTH:
                found.update(line.operands)
        return found

    def cells(self, size: int, kind: Kind = "real") -> Cells:
        return Cells(f"c{next(self._numbers)}", size, kind)

    def table(self, values: Iterable[float]) -> Cells:
        """Constants to look up by a loop's counter."""
        values = list(values)
        cells = Cells(f"table{len(self.tables)}", len(values), place="table")
        self.tables[cells] = values
        return cells

    def variable(self, value: Scalar, kind: Kind = "real") -> Node:
        """A new cell that starts at `value`."""
        cell = self.cells(1, kind)[0]
        self.assign((cell, value))
        return cell

    def variables(self, values: Sequence[Scalar]) -> list[Node]:
        cells = list(self.cells(len(values)))
        self.assign((cells, values))
        return cells

    def keep(self, values: Sequence[Scalar]) -> list[Scalar]:
        """Evaluate formulas here, and give ones that recall the results."""
        changing = [value for value in values if not (is_known(value) or value.steady)]
        kept = {value: self.cells(1, value.kind)[0] for value in changing}
        self.assign((list(kept.values()), list(kept)))
        return [kept.get(value, value) for value in values]

    def require_at_most(self, cells: int) -> None:
        if (needed := self.cell_count) > cells:
            raise Unsupported(
                f"it is too large: a solve holds {needed:,} numbers, and the limit is {cells:,}"
            )

    def finish(self, outputs: Sequence[Scalar], status: Scalar) -> None:
        self.outputs = Cells("outputs", len(outputs), place="row")
        self.assign((Cells("status", 1, place="row")[0], status), (self.outputs, outputs))

    def assign(self, *assignments: Assignment) -> None:
        """Set cells all at once, from the values that they had before."""
        start, seen = len(self._body), {}
        for targets, values in assignments:
            many = not isinstance(targets, Node)
            for target, value in zip(targets, values, strict=True) if many else [(targets, values)]:
                cells, index = target.args
                operands = self._emit(index, "index", seen), self._emit(value, cells.kind, seen)
                self._body.append(Instruction("store", operands, cells=cells))
        # A store waits for the end of the statement if the statement also reads its array.
        new = self._body[start:]
        read = {line.cells for line in new if line.op == "load"}
        self._body[start:] = sorted(new, key=lambda line: line.op == "store" and line.cells in read)

    @contextlib.contextmanager
    def repeat_while(self, condition: Node) -> Iterator[None]:
        self._body.append(Instruction("loop"))
        self._body.append(Instruction("exit_unless", (self._emit(condition, "flag", {}),)))
        yield
        self._body.append(Instruction("end_loop"))

    def count(self, start: Scalar, stop: Scalar, *, unroll: bool) -> Iterable[Scalar]:
        """For a `for` statement whose body is written out for each number, or once in a loop."""
        if unroll:
            yield from range(start, stop)
            return
        counter = self.variable(start, "index")
        with self.repeat_while(counter < stop):
            yield counter
            self.assign((counter, counter + 1))

    def _emit(self, root: Scalar, kind: Kind, seen: dict[Any, Value]) -> Value:
        """Append what `root` needs, depth first, which keeps few values alive at a time."""
        if is_known(root):
            return _constant(root, kind)
        pending = [(root, False)]
        while pending:
            node, early = pending[-1]
            early = _is_early(node, early)
            values = self._steady if early else seen
            if node in values:
                pending.pop()
                continue
            args = node.args[1:] if node.op == "load" else node.args
            sources = [
                None if is_known(arg) else self._steady if _is_early(arg, early) else seen
                for arg in args
            ]
            pairs = list(zip(args, sources, strict=True))
            if missing := [
                (a, early) for a, source in pairs if source is not None and a not in source
            ]:
                pending += reversed(missing)
                continue
            kinds = _operand_kinds(node, args)
            operands = tuple(
                _constant(arg, kind) if source is None else source[arg]
                for (arg, source), kind in zip(pairs, kinds, strict=True)
            )
            values[node] = self._number(node, operands, values)
        return (self._steady if _is_early(root, False) else seen)[root]

    def _number(self, node: Node, operands: tuple[Value, ...], values: dict[Any, Value]) -> Value:
        """The value of an equal instruction, if there has been one, or else of a new one."""
        cells = node.args[0] if node.op == "load" else None
        key = (node.op, cells, frozenset(operands) if node.op in _COMMUTATIVE else operands)
        if key not in values:
            if (number := next(self._numbers)) > MAX_INSTRUCTIONS:
                raise Unsupported(f"it is too large: over {MAX_INSTRUCTIONS:,} scalar operations")
            values[key] = Value(node.kind, f"v{number}")
            lines = self._prologue if values is self._steady else self._body
            lines.append(Instruction(node.op, operands, values[key], cells))
        return values[key]


def _is_early(node: Node, user_is_early: bool) -> bool:
    """Whether a node belongs at the start. A shared value is as cheap to read as to keep."""
    return node.steady and (user_is_early or node.op != "load" or node.args[0].place == "row")


def _operand_kinds(node: Node, args: Sequence[Scalar]) -> list[Kind]:
    if node.op == "load":
        return ["index"]
    if node.op == "select":
        return ["bool", node.kind, node.kind]
    return [next(arg.kind for arg in args if not is_known(arg))] * len(args)


def _constant(number: Any, kind: Kind) -> Value:
    number = {"real": float, "index": int}.get(kind, bool)(number)
    return Value(kind, constant=number, negative_zero=repr(number) == "-0.0")
