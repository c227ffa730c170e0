"""Reverse derivatives of a program: the gradient of a weighted sum of its outputs.

The solve runs forward and leaves a *trail*, which a second sweep reads from its end. A simple
statement leaves its tape there. A region with loops, such as a step's stages, leaves only the
arrays that it starts from, and runs again in the second sweep. So a step adds only a few states.

A row of inputs ends with the outputs' weights. The outputs are followed by the gradient in the
row's entries that vary, and then in the shared ones. The status is `OUT_OF_ROOM` if the trail needs
more entries than the shared argument allows it.
"""

from collections import defaultdict
from collections.abc import Sequence

from jaxuq.engines.fused import scalars as s
from jaxuq.engines.fused.calculus import Recall
from jaxuq.engines.fused.linearise import Activity, Tape, is_local, is_probe
from jaxuq.engines.fused.parameters import OUT_OF_ROOM, ROOM
from jaxuq.engines.fused.program import (
    MOST_IN_REGISTERS,
    Assign,
    Cells,
    Solve,
    Statement,
    While,
    assignments_in,
)
from jaxuq.engines.fused.scalars import Node, Scalar
from jaxuq.engines.fused.sensitivities import Sensitivities

Sweeps = tuple[list[Statement], list[Statement]]


def write_adjoint(activity: Activity) -> None:
    """Replace a program's statements by the two sweeps. The first carries the probe."""
    probe = Sensitivities(activity, 1, reported=False)
    _Adjoint(activity).write(probe)


class _Adjoint:
    def __init__(self, activity: Activity) -> None:
        self.activity, self.program = activity, activity.program
        program = self.program
        self.first_pull = program.inputs.grow(program.outputs.size)
        self.top, self.overflows = program.cells(1, "index")[0], program.cells(1, "index")[0]
        self.steady = program.cells(len(activity.steady))
        self.gradients = {cells: program.cells(len(at)) for cells, at in program.varied.items()}
        self.shadows = {c: program.cells(c.size) for c in activity.active if c.place == "local"}
        # The statements that set each array inside a loop. Any other array is constant by then.
        self.setters: dict[Cells, set[int]] = defaultdict(set)
        first_loop = next(i for i, a in enumerate(program.statements) if isinstance(a, While))
        before = assignments_in(program.statements[:first_loop])
        self.preset = {target.args[0] for statement in before for target in statement.targets}
        for statement in assignments_in(program.statements[first_loop:]):
            for target in statement.targets:
                self.setters[target.args[0]].add(id(statement))

    def write(self, probe: Sensitivities) -> None:
        program, activity = self.program, self.activity
        forward, backward = self._walk(program.statements)
        program.statements = [Assign([self.top, self.overflows], [0, 0]), *probe.of(forward)]
        program.assign((self.overflows, self.overflows - 1))
        with program.repeat_while(self.overflows < 0):
            for cells in (self.steady, *self.gradients.values(), *self.shadows.values()):
                for i in program.count(0, cells.size, unroll=cells.size <= MOST_IN_REGISTERS):
                    program.assign((cells[i], 0.0))
            program.statements += backward
            pulls = activity.at_start.backward(
                list(activity.steady), list(self.steady), activity.is_seed
            )
            program.add(list(map(self._gradient, pulls)), list(pulls.values()))
            for cells in self.gradients.values():
                first = program.outputs.grow(cells.size)
                for i in program.count(0, cells.size) if cells.size else ():
                    program.assign((program.outputs[first + i], cells[i]))
            program.assign((self.overflows, 2**30))
        with program.repeat_while(self.overflows < 2**30):
            program.assign((program.status, OUT_OF_ROOM), (self.overflows, 2**30))

    def _walk(self, statements: Sequence[Statement]) -> Sweeps:
        sweeps: list[Sweeps] = []
        for part in self.activity.regions(statements):
            if isinstance(part, While):
                sweeps.append(self._loop(part))
            elif not isinstance(part, list):
                assert isinstance(part, Assign)
                save, restore = self._saved(part.targets)
                sweeps.append(([*save, part], restore))
            elif all(isinstance(statement, Assign) for statement in part):
                sweeps += map(self._taped, part)  # pyright: ignore[reportArgumentType]
            else:
                sweeps.append(self._run_again(part))
        forward = [statement for sweep, _ in sweeps for statement in sweep]
        return forward, [statement for _, sweep in reversed(sweeps) for statement in sweep]

    def _loop(self, loop: While) -> Sweeps:
        """The trail has a 0 before the loop, and a 1 after each turn."""
        forward, backward = self._walk(loop.body)
        if not backward:
            return [loop], []
        top, mark = self.top, self.program.trail[self.top]
        room = Node("to_index", "index", self.program.shared[ROOM])
        check = While(top > room, [Assign([top, self.overflows], [0, self.overflows + 1])])
        (first, last), (push, pop) = ([Assign([mark], [a])] for a in (0.0, 1.0)), self._moves(1)
        return (
            [*first, push, loop._replace(body=[*forward, *last, push, check])],
            [pop, While(s.anywhere(mark > 0), [*backward, pop])],
        )

    def _moves(self, size: int) -> tuple[Assign, Assign]:
        """The trail's own size is the most that can be pushed between two checks for room."""
        self.program.trail.grow(size)
        return Assign([self.top], [self.top + size]), Assign([self.top], [self.top - size])

    def _saved(self, cells: Sequence[Node]) -> Sweeps:
        """Statements that put cells on the trail, and that take them back."""
        entries, (push, pop) = (
            self.program.trail.part(self.top, len(cells)),
            self._moves(len(cells)),
        )
        values = [_as_real(cell) for cell in cells]
        with self.program.apart() as restore:
            self.program.assign((cells, list(map(_as_kind_of, cells, entries))))
        return ([Assign(entries, values), push], [pop, *restore]) if cells else ([], [])

    def _taped(self, statement: Assign) -> Sweeps:
        if is_probe(statement) or not (pairs := self.activity.pairs(statement)):
            return [statement], []
        tape = Tape(self.program.trail, self.top, finite=True)
        with self.program.apart() as derived:
            self._derive(statement, *zip(*pairs, strict=True), tape.recall)  # pyright: ignore[reportCallIssue]
        if not tape.values:
            return [statement], derived
        push, pop = self._moves(len(tape.values))
        return [*tape.filled_by(statement), push], [pop, *derived]

    def _run_again(self, region: list[Statement]) -> Sweeps:
        own = [statement for statement in region if not is_probe(statement)]
        taped, derived = self.activity.linearise(own, self._derive, reverse=True)
        if not derived:
            return region, []
        inside = list(assignments_in(own))
        nodes = s.in_order(
            (v for a in inside for v in a.values), lambda a: [] if a.steady else s.operands(a)
        )
        read = dict.fromkeys(node.args[0] for node in nodes if is_local(node))
        here = set(map(id, inside))
        # An array that only this region sets is carried over if it was first set before the loops.
        given = [c for c in read if self.setters[c] - here or self.setters[c] and c in self.preset]
        save, restore = self._saved([cell for c in given if c.kind != "index" for cell in c])
        return [*save, *region], [*restore, *taped, *derived]

    def _derive(
        self,
        statement: Assign | Solve,
        targets: Sequence[Node],
        formulas: Sequence[Scalar],
        recall: Recall,
    ) -> None:
        program, activity = self.program, self.activity
        pulls, local = (
            list(program.cells(len(targets))),
            list(map(self._shadow, filter(is_local, targets))),
        )
        if isinstance(statement, Solve):
            statement.system.solve(pulls, local, transposed=True)
            program.assign((pulls, list(map(s.finite_or_zero, pulls))), (local, [0.0] * len(local)))
        else:
            program.assign((pulls, list(map(self._shadow, targets))), (local, [0.0] * len(local)))
        gains = activity.calculus.backward(formulas, pulls, activity.varies, recall)
        program.add(list(map(self._shadow, gains)), list(gains.values()))

    def _shadow(self, leaf: Node) -> Node:
        if (slot := self.activity.steady.get(leaf)) is not None:
            return self.steady[slot]
        cells, index = leaf.args
        if cells is self.program.outputs:
            return self.program.inputs[self.first_pull + index]
        return self.shadows[cells][index] if is_local(leaf) else self._gradient(leaf)

    def _gradient(self, seed: Node) -> Node:
        cells, index = seed.args
        return self.gradients[cells][index - self.program.varied[cells].start]


def _as_real(cell: Node) -> Scalar:
    if cell.kind == "index":
        return Node("from_index", "real", cell)
    return cell if cell.kind == "real" else s.where(cell, 1.0, 0.0)


def _as_kind_of(cell: Node, entry: Node) -> Node:
    if cell.kind == "index":
        return Node("to_index", "index", entry)
    return entry if cell.kind == "real" else entry > 0
