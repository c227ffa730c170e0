"""A solve as statements: assignments of formulas to arrays, and loops around them."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from jaxuq.engines.fused.scalars import Kind, Node, Scalar, is_known

# An array with more entries stays in memory. Compilers are slow to give so many values registers.
MOST_IN_REGISTERS = 128


@dataclass(eq=False)
class Cells:
    """An array in the kernel. Indexing it gives a formula that reads it when a statement runs.

    A "row" is one sample's row of an argument. All samples read the same "shared" argument and
    the same "table" of constants. The "trail" is local memory whose size the caller chooses.
    """

    name: str
    size: int
    kind: Kind = "real"
    place: Literal["local", "row", "shared", "table", "trail"] = "local"
    # Whether what is stored may reach a comparison, and so must be rounded as in JAX.
    is_exact: bool = False

    def __getitem__(self, index: Scalar) -> Node:
        return Node("load", self.kind, self, index, steady=self.place not in ("local", "trail"))

    def __iter__(self) -> Iterator[Node]:
        return iter(self.part(0, self.size))

    def part(self, start: Scalar, size: int) -> list[Node]:
        return [self[start + i] for i in range(size)]

    def grow(self, size: int) -> int:
        """Add so many entries, and give the index of the first."""
        self.size += size
        return self.size - size


class Assign(NamedTuple):
    """With the `mode` "set", all targets change at once. With "add", each gains its value in turn.

    A "probe" sets each target to its value's derivative along the probe: see `sensitivities.py`.
    """

    targets: Sequence[Node]
    values: Sequence[Scalar]
    mode: Literal["set", "add", "probe"] = "set"


class While(NamedTuple):
    condition: Node
    body: list[Any]
    is_rare: bool = False


class For(NamedTuple):
    """`counter` runs over range(start, stop), which stays below `most` if that is given."""

    counter: Node
    start: Scalar
    stop: Scalar
    most: int | None
    body: list[Any]
    descending: bool = False

    def as_while(self) -> tuple[Assign, While]:
        i = self.counter
        if self.descending:
            return Assign([i], [self.stop]), While(
                i > self.start, [Assign([i], [i - 1]), *self.body]
            )
        return Assign([i], [self.start]), While(i < self.stop, [*self.body, Assign([i], [i + 1])])


class Solve(NamedTuple):
    """`body` solves a factorised linear system, whose right side is `values`, for `targets`."""

    targets: Sequence[Node]
    values: Sequence[Scalar]
    system: Any
    body: list[Any]


Statement: TypeAlias = Assign | While | For | Solve
Assignment: TypeAlias = tuple[Sequence[Node] | Cells | Node, Any]


def assignments_in(statements: Iterable[Statement]) -> Iterator[Assign]:
    for statement in statements:
        if isinstance(statement, Assign):
            yield statement
        else:
            yield from assignments_in(statement.body)


class Program:
    """Collects statements.

    The kernel's arguments are `inputs`, `shared`, `outputs`, `status` and the number of rows.
    """

    def __init__(self, inputs: int = 0, most_to_unroll: int = 0) -> None:
        self.most_to_unroll = most_to_unroll
        self.inputs = Cells("inputs", inputs, place="row")
        self.shared = Cells("shared", 0, place="shared")
        self.outputs = Cells("outputs", 0, place="row")
        self.status = Cells("status", 1, place="row")[0]
        self.trail = Cells("trail", 0, place="trail")
        # The entries of `inputs` and of `shared` that derivatives are taken by.
        self.varied: dict[Cells, range] = {}
        self.tables: dict[Cells, list[Any]] = {}
        self.statements: list[Statement] = []
        self._numbers = itertools.count()

    def cells(self, size: int, kind: Kind = "real") -> Cells:
        return Cells(f"c{next(self._numbers)}", size, kind)

    def separate(self, size: int, kind: Kind = "real") -> list[Node]:
        """Cells that are unrelated, and share an array only if they are many."""
        if size > MOST_IN_REGISTERS:
            return list(self.cells(size, kind))
        return [self.cells(1, kind)[0] for _ in range(size)]

    def table(self, values: Iterable[Any], kind: Kind = "real") -> Cells:
        """Constants to look up by a loop's counter."""
        values = list(map(float if kind == "real" else int, values))
        cells = Cells(f"table{len(self.tables)}", len(values), kind, "table")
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
        changing = dict.fromkeys(v for v in values if not (is_known(v) or v.steady))
        kept: dict[Node, Node] = {}
        for kind in dict.fromkeys(value.kind for value in changing):
            alike = [value for value in changing if value.kind == kind]
            kept |= dict(zip(alike, self.separate(len(alike), kind), strict=True))
        self.assign((list(kept.values()), list(kept)))
        return [kept.get(value, value) for value in values]

    def probes(self, values: Sequence[Scalar]) -> list[Node]:
        """Cells that hold the derivatives of these formulas along the probe."""
        cells = list(self.cells(len(values)))
        self.statements.append(Assign(cells, values, "probe"))
        return cells

    def finish(self, outputs: Sequence[Scalar], status: Scalar) -> None:
        targets = self.outputs.part(self.outputs.grow(len(outputs)), len(outputs))
        self.assign((self.status, status), (targets, outputs))

    def assign(self, *assignments: Assignment) -> None:
        """Set cells all at once, from the values that they had before."""
        pairs = [
            pair
            for targets, values in assignments
            for pair in (
                [(targets, values)]
                if isinstance(targets, Node)
                else zip(targets, values, strict=True)
            )
        ]
        # An index depends on other indices alone, so it can wait for a statement of its own.
        for is_index in (False, True):
            if chosen := [pair for pair in pairs if (pair[0].kind == "index") == is_index]:
                self.statements.append(Assign([a for a, _ in chosen], [b for _, b in chosen]))

    def add(self, targets: Sequence[Node], gains: Sequence[Scalar]) -> None:
        """Add to each target in turn. No gain may read a target."""
        if targets:
            self.statements.append(Assign(targets, gains, "add"))

    @contextlib.contextmanager
    def apart(self) -> Iterator[list[Statement]]:
        """Collect statements in a list of their own."""
        outer, self.statements = self.statements, []
        yield self.statements
        self.statements = outer

    @contextlib.contextmanager
    def inside(self, statement: While | For | Solve) -> Iterator[None]:
        """Append a statement, and then to its body."""
        self.statements.append(statement)
        with self.apart() as body:
            yield
        statement.body.extend(body)

    def repeat_while(self, condition: Node) -> contextlib.AbstractContextManager[None]:
        return self.inside(While(condition, []))

    @contextlib.contextmanager
    def only_if(self, condition: Node) -> Iterator[None]:
        """A block that runs at most once, as a loop that ends after its first turn."""
        turns = self.variable(0, "index")
        with self.inside(While((turns < 1) & condition, [], is_rare=True)):
            yield
            self.assign((turns, turns + 1))

    def count(
        self, start: Scalar, stop: Scalar, *, unroll: bool = False, most: int | None = None
    ) -> Iterable[Scalar]:
        """For a `for` statement whose body is written out for each number, or once in a loop."""
        if unroll:
            yield from range(start, stop)
            return
        counter = self.cells(1, "index")[0]
        with self.inside(For(counter, start, stop, stop if is_known(stop) else most, [])):
            yield counter
