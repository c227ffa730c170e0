"""Write a solve's outputs as it passes each stop, in loops whose code does not grow with them.

An output that depends on the state at one stop is written there. Such outputs are grouped by the
*form* of their formulas, which ignores constants and indices, and each group is one loop that looks
those up in tables. Any other output is computed at the end, from a history of the states it reads.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jaxuq.engines.fused import scalars as s
from jaxuq.engines.fused.program import Program
from jaxuq.engines.fused.rolling import Column, index_of, merged
from jaxuq.engines.fused.scalars import Node, Scalar

_FEWEST_IN_A_LOOP = 3
# A loop computes again what its outputs have in common, and may do this many times the work.
_MOST_REPETITION = 8
_SEVERAL = -1


class OutputWriter:
    """`observe` takes the states at every stop, as one flat list, to the outputs."""

    def __init__(
        self,
        program: Program,
        shape: tuple[int, int],
        observe: Callable[[list[Node]], Sequence[Scalar]],
    ) -> None:
        stops, states = shape
        self.program, self.history = program, [program.cells(stops) for _ in range(states)]
        self.state_of = {cells: state for state, cells in enumerate(self.history)}
        self.outputs = observe([cells[stop] for stop in range(stops) for cells in self.history])
        program.outputs.grow(len(self.outputs))
        groups = list(filter(self._repays_a_loop, self._groups()))
        streamed = {place for group in groups for _, place in group}
        self.late = [place for place in range(len(self.outputs)) if place not in streamed]
        self.remembered, self.passing = self._states_read(self.late), self._states_read(streamed)
        self.now = program.cells(len(self.passing))
        self.loops = [(group, program.variable(0, "index")) for group in groups]
        # It is finite for as long as every output is.
        self.witness = program.variable(0.0)

    def record(self, stop: Node, y: Sequence[Scalar]) -> None:
        """Write the statements that end each segment."""
        program = self.program
        history = ((self.history[state][stop], y[state]) for state in self.remembered)
        program.assign((self.now, [y[state] for state in self.passing]), *history)
        for group, turn in self.loops:
            stops, places = zip(*group, strict=True)
            with program.repeat_while(
                s.compare("eq", program.table((*stops, -1), "index")[turn], stop)
            ):
                output = self._merged(tuple(self.outputs[place] for place in places), turn)
                self._write([program.outputs[index_of(program, places, turn)]], [output])
                program.assign((turn, turn + 1))

    def finish(self) -> Node:
        """Write the remaining outputs, and give a number that is finite only if all of them are."""
        targets = [self.program.outputs[place] for place in self.late]
        self._write(targets, [self.outputs[place] for place in self.late])
        return self.witness

    def _write(self, targets: Sequence[Node], outputs: Sequence[Scalar]) -> None:
        witness = self.witness
        for output in outputs:
            witness = s.where(s.is_finite(output), witness, output)
        self.program.assign((targets, outputs), (self.witness, witness))

    def _groups(self) -> Iterable[list[tuple[int, int]]]:
        """For each form, the stop and the place of its outputs that read just one stop."""
        varied = self.program.varied
        differentiated = any(varied.values())
        stop_of: dict[Scalar, int] = {}
        forms: dict[Scalar, int] = {}
        numbers: dict[Any, int] = {}
        for node in s.in_order(self.outputs, s.operands):
            if node.op == "load":
                cells, index = node.args
                stops = (
                    {index if s.is_known(index) else _SEVERAL} if cells in self.state_of else set()
                )
                place = index in varied[cells] if cells.place == "shared" else index
                form = "state" if stops else (cells, place)
            else:
                stops = {stop_of[arg] for arg in node.args if arg in stop_of}
                form = node.op, *(str(a) if type(a) is bool else forms.get(a) for a in node.args)
            if differentiated and node.op == "alias" and node.args[1] is not s.no_links:
                # A custom derivative refers to the very nodes that it was made from.
                form, stops = node, set() if node.steady else {_SEVERAL}
            forms[node] = numbers.setdefault(form, len(numbers))
            if stops:
                stop_of[node] = stops.pop() if len(stops) == 1 else _SEVERAL
        groups = defaultdict(list)
        for place, output in enumerate(self.outputs):
            if (stop := stop_of.get(output, _SEVERAL)) != _SEVERAL:
                groups[forms[output]].append((stop, place))
        return map(sorted, groups.values())

    def _repays_a_loop(self, group: list[tuple[int, int]]) -> bool:
        outputs = [self.outputs[place] for _, place in group]
        repeated = len(group) * s.count_operations(outputs[:1])
        allowed = _MOST_REPETITION * s.count_operations(outputs)
        return len(group) >= _FEWEST_IN_A_LOOP and repeated <= allowed

    def _states_read(self, places: Iterable[int]) -> dict[int, int]:
        """The states that these outputs read, each with its number among them."""
        nodes = s.nodes_of(self.outputs[place] for place in places)
        read = {self.state_of.get(node.args[0]) for node in nodes if node.op == "load"}
        return {state: number for number, state in enumerate(sorted(read - {None}))}  # pyright: ignore[reportArgumentType, reportReturnType]

    def _merged(self, outputs: Column, turn: Node) -> Scalar:
        def leaf(column: Column) -> Scalar:
            first = column[0]
            if first.steady and all(node is first for node in column):
                return first
            if first.op != "load":
                return None
            cells, places = first.args[0], [node.args[1] for node in column]
            if cells in self.state_of:
                cells, places = (
                    self.now,
                    [self.passing[self.state_of[node.args[0]]] for node in column],
                )
            return cells[index_of(self.program, places, turn)]

        return merged(self.program, outputs, turn, leaf)
