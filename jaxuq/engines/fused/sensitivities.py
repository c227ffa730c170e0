"""Forward derivatives of a program, along several directions, through the very steps it takes.

Each region runs once, and its derivative then runs in a loop over the directions. So the code does
not grow with their number, and all of them share a stiff step's factorisation. The *probe*, whose
error limits the steps, is a weighted sum of the directions.

After its own entries, a row of inputs holds each direction's change in the entries that vary, and
then the weights. The shared argument holds its changes likewise. The outputs are followed by their
change along each direction.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from jaxuq.engines.fused import scalars as s
from jaxuq.engines.fused.calculus import Recall
from jaxuq.engines.fused.linearise import Activity, is_local, is_probe, steps_in
from jaxuq.engines.fused.program import Assign, Cells, For, Solve, Statement, While
from jaxuq.engines.fused.scalars import Node, Scalar


class Sensitivities:
    """Unless the directions are `reported`, they serve only as the probe."""

    def __init__(self, activity: Activity, directions: int, *, reported: bool) -> None:
        self.activity, self.program = activity, activity.program
        program, self.directions, self.reported = self.program, directions, reported
        self.direction: Scalar = program.cells(1, "index")[0] if directions > 1 else 0
        program.inputs.grow(directions * len(program.varied[program.inputs]))
        self.first_weight = program.inputs.grow(directions)
        self.outputs = program.outputs.size
        program.outputs.grow(directions * self.outputs * reported)
        self.steady = program.cells(directions * len(activity.steady))
        self.weights = program.cells(directions)
        self.shadows: dict[Cells, tuple[Cells, Scalar]] = {}

    def of(self, statements: list[Statement]) -> list[Statement]:
        lasting = self._lasting(statements)
        for cells in self.activity.active:
            copies = self.directions if cells in lasting else 1
            start = self.direction * cells.size if cells in lasting else 0
            self.shadows[cells] = self.program.cells(copies * cells.size), start
        self.shadows[self.program.outputs] = (
            self.program.outputs,
            (self.direction + 1) * self.outputs,
        )
        steady = list(self.activity.steady)
        changes = self.activity.at_start.forward(steady, self._seed)
        weight = self.program.inputs[self.first_weight + self.direction]
        targets = [*map(self._change, steady), self.weights[self.direction]]
        return [
            *self._in_each_direction([Assign(targets, [*changes, weight])]),
            *self._walk(statements),
        ]

    def _lasting(self, statements: list[Statement]) -> set[Cells]:
        """The arrays that carry values between regions, whose shadows must hold every direction."""
        users, exposed = Counter[Cells](), set[Cells]()
        for region in self._all_regions(statements):
            used: set[Cells] = set()
            self._scan(region, set(), used, exposed)
            users.update(used)
        return {cells for cells in exposed if users[cells] > 1}

    def _scan(
        self, body: list[Statement], fresh: set[Cells], used: set[Cells], exposed: set[Cells]
    ) -> None:
        """An array is exposed if it is read before the region has set all of it."""
        for statement in body:
            if isinstance(statement, For | While):
                always = isinstance(statement, For) and s.is_known(statement.stop)
                self._scan(statement.body, fresh if always else set(fresh), used, exposed)
            elif pairs := self.activity.pairs(statement):
                leaves = self.activity.calculus.leaves(value for _, value in pairs)
                read = {leaf.args[0] for leaf in leaves if is_local(leaf)}
                written = Counter(target.args[0] for target, _ in pairs)
                exposed |= read - fresh
                fresh |= {cells for cells, count in written.items() if count == cells.size}
                used |= read | written.keys()

    def _all_regions(self, statements: list[Statement]) -> Iterator[list[Statement]]:
        for part in self.activity.regions(statements):
            if isinstance(part, list | While):
                yield from [part] if isinstance(part, list) else self._all_regions(part.body)

    def _walk(self, statements: list[Statement]) -> list[Statement]:
        written: list[Statement] = []
        for part in self.activity.regions(statements):
            if isinstance(part, list):
                taped, derived = self.activity.linearise(part, self._derive, reverse=False)
                written += [*taped, *self._in_each_direction(derived)]
            else:
                written.append(
                    part._replace(body=self._walk(part.body)) if isinstance(part, While) else part
                )
        return written

    def _in_each_direction(self, body: list[Statement]) -> list[Statement]:
        if self.directions == 1 or not any(steps_in(body)):
            return body
        return [For(self.direction, 0, self.directions, None, body)]

    def _derive(
        self,
        statement: Assign | Solve,
        targets: Sequence[Node],
        formulas: Sequence[Scalar],
        recall: Recall,
    ) -> None:
        if not self.reported:
            pairs = zip(targets, formulas, strict=True)
            targets, formulas = [*zip(*(p for p in pairs if is_local(p[0])), strict=True)] or (
                (),
                (),
            )
        changes = self.activity.calculus.forward(formulas, self._change, recall)
        if isinstance(statement, Solve):
            statement.system.solve(list(map(self._shadow, targets)), changes)
        elif is_probe(statement):
            self.program.add(targets, [self.weights[self.direction] * change for change in changes])
        else:
            self.program.assign((list(map(self._shadow, targets)), changes))

    def _shadow(self, load: Node) -> Node:
        cells, start = self.shadows[load.args[0]]
        return cells[_offset(start, load.args[1])]

    def _change(self, leaf: Node) -> Scalar:
        if (slot := self.activity.steady.get(leaf)) is not None:
            return self.steady[self.direction * len(self.activity.steady) + slot]
        if is_local(leaf):
            return self._shadow(leaf) if self.activity.varies(leaf) else 0.0
        return self._seed(leaf)

    def _seed(self, leaf: Node) -> Scalar:
        if not self.activity.is_seed(leaf):
            return 0.0
        cells, index = leaf.args
        return cells[_offset((self.direction + 1) * len(self.program.varied[cells]), index)]


def _offset(start: Scalar, index: Scalar) -> Scalar:
    """`start + index`, with a constant term last, where it costs no instruction."""
    if s.is_result_of("add", index) and s.is_known(index.args[1]):
        return start + index.args[0] + index.args[1]
    return start + index
