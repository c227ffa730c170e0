"""Print a program as LLVM IR in which every value is a vector of samples.

The syntax is that of LLVM 14, which llvmlite 0.43 holds and later versions still read: pointers
have types, and a constant vector lists every lane.
"""

import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxuq.engines.fused.listing import Instruction, Listing, Value
from jaxuq.engines.fused.program import MOST_IN_REGISTERS, Cells

_INTRINSICS = ("fabs", "sqrt", "floor", "ceil", "trunc", "rint")
_ON_REALS = {
    **{op: f"f{op} contract" for op in ("add", "sub", "mul")},
    **{"fusible_mul": "fmul contract", "div": "fdiv", "neg": "fneg"},
    **{op: f"fcmp o{op}" for op in ("lt", "le", "eq")},
    "ne": "fcmp une",
}
_ON_OTHERS = {
    **{op: op for op in ("add", "sub", "mul", "and", "or")},
    **{"lt": "icmp slt", "le": "icmp sle", "eq": "icmp eq", "ne": "icmp ne"},
}

# LLVM's time is quadratic in the length of a basic block, so a branch that is always taken ends one
# after this many instructions.
_PIECE = 700

# `solve` moves the stack pointer into memory that the caller gives, since the cells and spilled
# registers can take megabytes and the calling thread's stack may be of any size. The `alloca` of
# variable size tells LLVM that the pointer moves.
# Lanes past the last row repeat it, so that no load or store needs a mask.
_KERNEL = """
declare i8* @llvm.stacksave()
declare void @llvm.stackrestore(i8*)
define void @solve({real}* %inputs, {real}* %shared, {real}* %outputs, {real}* %status,
                   i64 %count, i8* %stack, i64 %zero) nounwind "frame-pointer"="all" {{
  %own = call i8* @llvm.stacksave()
  call void @llvm.stackrestore(i8* %stack)
  %moved = alloca i8, i64 %zero
  call void @run({real}* %inputs, {real}* %shared, {real}* %outputs, {real}* %status,
                 i64 %count, i8* %stack, i64 %zero, i8* %moved)
  call void @llvm.stackrestore(i8* %own)
  ret void
}}
define internal void @run({real}* noalias %inputs, {real}* noalias %shared,
                          {real}* noalias %outputs, {real}* noalias %status,
                          i64 %count, i8* %trail, i64 %zero, i8* %unused)
                          nounwind noinline {{
entry:
{locals}
  %always = icmp sgt i64 %count, 0
  %last = sub i64 %count, 1
  %last.one = insertelement {rows} poison, i64 %last, i64 0
  %last.all = shufflevector {rows} %last.one, {rows} poison, {zeros}
  br label %block
block:
  %first = phi i64 [0, %entry], [%next, %block.done]
  %wanted = phi {rows} [<{lane_numbers}>, %entry], [%wanted.next, %block.done]
  %inside = icmp slt {rows} %wanted, %last.all
  %rows = select <{lanes} x i1> %inside, {rows} %wanted, {rows} %last.all
{body}
  br label %block.done
block.done:
  %next = add i64 %first, {lanes}
  %wanted.next = add {rows} %wanted, {stride}
  %more = icmp slt i64 %next, %count
  br i1 %more, label %block, label %exit
exit:
{epilogue}
  ret void
}}
{declarations}
"""

# Decaying states reach subnormal numbers, which x86 processors handle slowly. XLA flushes them too.
_FLUSH_SUBNORMALS = """  %saved_mode = alloca i32
  %mode = alloca i32
  %saved_bytes = bitcast i32* %saved_mode to i8*
  %mode_bytes = bitcast i32* %mode to i8*
  call void @llvm.x86.sse.stmxcsr(i8* %saved_bytes)
  %old_mode = load i32, i32* %saved_mode
  %new_mode = or i32 %old_mode, 32832
  store i32 %new_mode, i32* %mode
  call void @llvm.x86.sse.ldmxcsr(i8* %mode_bytes)"""
_RESTORE_MODE = "  call void @llvm.x86.sse.ldmxcsr(i8* %saved_bytes)"


class MathFunction(NamedTuple):
    """A symbol of a math library, and how many samples it takes at once."""

    symbol: str
    width: int


def print_llvm(
    listing: Listing,
    dtype: np.dtype,
    lanes: int,
    find_function: Callable[[str, int], MathFunction],
    *,
    x86: bool,
) -> str:
    """The function `solve`, which runs blocks of `lanes` samples in lockstep."""
    printer = _Printer(listing, dtype, lanes, find_function)
    for number, instruction in enumerate(listing.instructions, 1):
        printer.print(instruction)
        if number % _PIECE == 0:
            printer.lines.append(
                f"  br i1 %always, label %piece{number}, label %exit\npiece{number}:"
            )
    local_lines = list(map(printer.allocation, listing.locals))
    tables = [printer.table(cells, values) for cells, values in listing.tables.items()]
    if x86:
        local_lines.append(_FLUSH_SUBNORMALS)
        printer.declarations |= {f"void @llvm.x86.sse.{verb}mxcsr(i8*)" for verb in ("ld", "st")}
    return _KERNEL.format(
        real=printer.real,
        lanes=lanes,
        stride=printer.in_every_lane(f"i64 {lanes}"),
        rows=f"<{lanes} x i64>",
        zeros=f"<{lanes} x i32> zeroinitializer",
        lane_numbers=", ".join(f"i64 {lane}" for lane in range(lanes)),
        locals="\n".join(local_lines),
        body="\n".join([*printer.row_starts.values(), *printer.lines]),
        epilogue=_RESTORE_MODE if x86 else "",
        declarations="\n".join(tables + [f"declare {d}" for d in sorted(printer.declarations)]),
    )


class _Printer:
    def __init__(
        self,
        listing: Listing,
        dtype: np.dtype,
        lanes: int,
        find_function: Callable[[str, int], MathFunction],
    ) -> None:
        self.rounded = listing.rounded_values()
        self.dtype, self.lanes, self.find_function = dtype, lanes, find_function
        self.real = "double" if dtype == np.float64 else "float"
        self.suffix = f"v{lanes}f{8 * dtype.itemsize}"
        self.types = {
            "real": f"<{lanes} x {self.real}>",
            "bool": f"<{lanes} x i1>",
            "index": "i64",
            "flag": "i1",
        }
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self.labels: list[str] = []
        self.row_starts: dict[Cells, str] = {}

    def print(self, instruction: Instruction) -> None:
        if instruction.result is not None:
            self.lines.append(f"  %{instruction.result.name} = {self._expression(instruction)}")
        elif instruction.op == "store":
            self.lines.append(f"  {self._store(instruction)}")
        else:
            self.lines.append(f"  {self._control(instruction)}")

    def table(self, cells: Cells, values: list[float]) -> str:
        entries = ", ".join(map(self._number if cells.kind == "real" else "i32 {}".format, values))
        return f"@{cells.name} = private constant [{cells.size} x {self._entry(cells)}] [{entries}]"

    def allocation(self, cells: Cells) -> str:
        """An offset that LLVM cannot see to be zero keeps a large array out of registers."""
        array, name = f"[{cells.size} x {self._entry(cells)}]", f"%{cells.name}"
        if cells.size <= MOST_IN_REGISTERS:
            return f"  {name} = alloca {array}"
        hidden = f"{name} = getelementptr {array}, {array}* {name}.own, i64 %zero"
        return f"  {name}.own = alloca {array}\n  {hidden}"

    def _entry(self, cells: Cells) -> str:
        if cells.place in ("local", "trail"):
            return self.types[cells.kind]
        return self.real if cells.kind == "real" else "i32"

    def in_every_lane(self, constant: str) -> str:
        return f"<{', '.join([constant] * self.lanes)}>"

    def _number(self, number: float) -> str:
        with np.errstate(over="ignore"):
            return f"{self.real} 0x{struct.pack('>d', self.dtype.type(number)).hex()}"

    def _text(self, value: Value) -> str:
        if value.name:
            return f"%{value.name}"
        if value.kind == "real":
            return self.in_every_lane(self._number(value.constant))
        text = str(value.constant).lower()
        return self.in_every_lane(f"i1 {text}") if value.kind == "bool" else text

    def _typed(self, value: Value) -> str:
        return f"{self.types[value.kind]} {self._text(value)}"

    def _temporary(self, expression: str) -> str:
        self.lines.append(f"  %t{len(self.lines)} = {expression}")
        return f"%t{len(self.lines) - 1}"

    def _call(self, result: str, symbol: str, *arguments: tuple[str, str], note: str = "") -> str:
        self.declarations.add(f"{result} @{symbol}({', '.join(t for t, _ in arguments)}){note}")
        return f"call {result} @{symbol}({', '.join(map(' '.join, arguments))})"

    def _pointer(self, instruction: Instruction) -> tuple[str, str]:
        """The type and name of a pointer to an entry. Rows have one pointer for each lane."""
        cells, index = instruction.cells, self._typed(instruction.operands[0])
        assert cells is not None
        entry = self._entry(cells)
        array, base = f"[{cells.size} x {entry}]", f"%{cells.name}"
        if cells.place == "row":
            kind, rows = f"<{self.lanes} x {entry}*>", f"<{self.lanes} x i64> %rows"
            self.row_starts[cells] = (
                f"  {base}.all = bitcast {entry}* {base} to {array}*\n"
                f"  {base}.rows = getelementptr {array}, {array}* {base}.all, {rows}, i64 0"
            )
            return kind, self._temporary(f"getelementptr {entry}, {kind} {base}.rows, {index}")
        if cells.place == "trail":
            base = self._temporary(f"bitcast i8* {base} to {entry}*")
        place = {
            "trail": f"{entry}, {entry}* {base}",
            "shared": f"{entry}, {entry}* {base}",
            "local": f"{array}, {array}* {base}, i64 0",
            "table": f"{array}, {array}* @{cells.name}, i64 0",
        }[cells.place]
        return f"{entry}*", self._temporary(f"getelementptr {place}, {index}")

    def _every_lane(self) -> tuple[tuple[str, str], ...]:
        return ("i32", str(self.dtype.itemsize)), (
            self.types["bool"],
            self.in_every_lane("i1 true"),
        )

    def _load(self, instruction: Instruction) -> str:
        cells, pointer, vector = instruction.cells, self._pointer(instruction), self.types["real"]
        assert cells is not None
        if cells.place in ("local", "trail"):
            return f"load {self.types[cells.kind]}, {' '.join(pointer)}"
        if cells.kind == "index":
            return f"sext i32 {self._temporary('load i32, ' + ' '.join(pointer))} to i64"
        if cells.place == "row":
            gather = f"llvm.masked.gather.{self.suffix}.v{self.lanes}p0f{8 * self.dtype.itemsize}"
            return self._call(vector, gather, pointer, *self._every_lane(), (vector, "poison"))
        return self._spread(self._temporary(f"load {self.real}, {' '.join(pointer)}"))

    def _spread(self, number: str) -> str:
        vector = self.types["real"]
        one = self._temporary(f"insertelement {vector} poison, {self.real} {number}, i64 0")
        return f"shufflevector {vector} {one}, {vector} poison, {self._mask([0] * self.lanes)}"

    def _store(self, instruction: Instruction) -> str:
        pointer, value = self._pointer(instruction), instruction.operands[1]
        if pointer[0].endswith("*"):
            return f"store {self._typed(value)}, {' '.join(pointer)}"
        scatter = f"llvm.masked.scatter.{self.suffix}.v{self.lanes}p0f{8 * self.dtype.itemsize}"
        stored = self.types["real"], self._text(value)
        return self._call("void", scatter, stored, pointer, *self._every_lane())

    def _expression(self, instruction: Instruction) -> str:
        op, operands, vector = instruction.op, instruction.operands, self.types["real"]
        first = self._typed(operands[0])
        if op == "load":
            return self._load(instruction)
        if op == "select":
            return f"select {', '.join(map(self._typed, operands))}"
        if op == "not":
            return f"xor {first}, {self._text(Value(operands[0].kind, constant=True))}"
        if op == "any":
            return (
                f"icmp ne i{self.lanes} {self._temporary(f'bitcast {first} to i{self.lanes}')}, 0"
            )
        if op == "from_index":
            return self._spread(self._temporary(f"sitofp {first} to {self.real}"))
        if op == "to_index":
            return f"fptosi {self.real} {self._temporary(f'extractelement {first}, i64 0')} to i64"
        if op == "single":
            single = f"<{self.lanes} x float>"
            if vector == single:
                return f"bitcast {first} to {vector}"
            return f"fpext {single} {self._temporary(f'fptrunc {first} to {single}')} to {vector}"
        if name := (_ON_REALS if operands[0].kind == "real" else _ON_OTHERS).get(op):
            if op == "mul" and instruction.result in self.rounded:
                name = name.removesuffix(" contract")
            return f"{name} {', '.join([first, *map(self._text, operands[1:])])}"
        if op in _INTRINSICS:
            return self._call(vector, f"llvm.{op}.{self.suffix}", (vector, self._text(operands[0])))
        return self._library_call(op, operands)

    def _mask(self, places: list[int] | range) -> str:
        return f"<{len(places)} x i32> <{', '.join(f'i32 {place}' for place in places)}>"

    def _library_call(self, op: str, operands: tuple[Value, ...]) -> str:
        """Call a math function on as many samples at a time as it takes, and join the results."""
        symbol, width = self.find_function(op, len(operands))
        whole, piece = self.types["real"], f"<{width} x {self.real}>"
        taken = piece if width > 1 else self.real
        pieces = []
        for start in range(0, self.lanes, width):
            how = f"shufflevector {{}}, {whole} poison, {self._mask(range(start, start + width))}"
            how = how if width > 1 else f"extractelement {{}}, i64 {start}"
            arguments = [(taken, self._temporary(how.format(self._typed(a)))) for a in operands]
            call = self._call(taken, symbol, *arguments, note=" nounwind willreturn readnone")
            pieces.append(self._temporary(f"bitcast {taken} {self._temporary(call)} to {piece}"))
        while len(pieces) > 1:
            piece, width = f"<{width} x {self.real}>", 2 * width
            pieces = [
                self._temporary(
                    f"shufflevector {piece} {a}, {piece} {b}, {self._mask(range(width))}"
                )
                for a, b in zip(pieces[::2], pieces[1::2], strict=True)
            ]
        return f"bitcast {whole} {pieces[0]} to {whole}"

    def _control(self, instruction: Instruction) -> str:
        if instruction.op == "loop":
            self.labels.append(label := f"l{len(self.lines)}")
            return f"br label %{label}\n{label}:"
        if instruction.op == "exit_unless":
            label, condition = self.labels[-1], self._typed(instruction.operands[0])
            return f"br {condition}, label %{label}.in, label %{label}.out\n{label}.in:"
        label = self.labels.pop()
        return f"br label %{label}\n{label}.out:"
