"""Print a program as CUDA C, with one sample in each thread."""

import math

import numpy as np

from jaxuq.engines.fused.listing import Instruction, Listing, Value

# Small blocks spread a small ensemble over all of the card.
THREADS = 32
_MOST_CONSTANTS = 4096

_OPERATORS = {
    **{"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "neg": "-{}"},
    **{"lt": "{} < {}", "le": "{} <= {}", "eq": "{} == {}", "ne": "{} != {}"},
    **{"and": "{} && {}", "or": "{} || {}", "not": "!{}", "any": "{}", "select": "{} ? {} : {}"},
    "fusible_mul": "{} * {}",
    "single": "float({})",
    "to_index": "int({})",
}
_CONTROL = {
    "loop": "#pragma unroll 1\nfor (;;) {{",
    "exit_unless": "if (!{}) break;",
    "end_loop": "}}",
}

# Without the bound of one block, the assembler gives a large kernel 32 registers instead of 255.
_KERNEL = """typedef {real} real;
{tables}
extern "C" __global__ void __launch_bounds__({threads}, 1) solve(
    const real* __restrict__ inputs, const real* __restrict__ shared,
    real* __restrict__ outputs, real* __restrict__ status, long long count) {{
const long long row = (long long)blockIdx.x * {threads} + threadIdx.x;
if (row >= count) return;
{body}
}}
"""


def print_cuda(listing: Listing, dtype: np.dtype) -> str:
    """The kernel `solve`. It includes no header, as NVRTC requires."""
    types = {"real": "real", "bool": "bool", "index": "int", "flag": "bool"}
    suffix = "" if dtype == np.float64 else "f"
    lines = [f"{types[c.kind]} {c.name}[{c.size}];" for c in listing.locals]
    # The compiler never fuses these products with a sum.
    rounded, rounded_product = listing.rounded_values(), f"__{suffix or 'd'}mul_rn"
    for instruction in listing.instructions:
        op, result = instruction.op, instruction.result
        operands = [_text(value, dtype) for value in instruction.operands]
        if op in _CONTROL:
            lines.append(_CONTROL[op].format(*operands))
        elif result is None:
            lines.append(f"{_entry(instruction, operands[0])} = {operands[1]};")
        else:
            if op == "load":
                expression = _entry(instruction, operands[0])
            elif op == "mul" and result.kind == "real" and result in rounded:
                expression = f"{rounded_product}({', '.join(operands)})"
            elif op in _OPERATORS:
                expression = _OPERATORS[op].format(*operands)
            else:
                expression = f"{op}{suffix}({', '.join(operands)})"
            lines.append(f"const {types[result.kind]} {result.name} = {expression};")
    # Tables of indices can outgrow the 64 kB of constant memory.
    small = sum(cells.size for cells in listing.tables) <= _MOST_CONSTANTS
    tables = "\n".join(
        f"{'__constant__' if small else '__device__ const'} {types[cells.kind]} {cells.name}[] = "
        f"{{{', '.join(map(_literal, values))}}};"
        for cells, values in listing.tables.items()
    )
    real = "double" if dtype == np.float64 else "float"
    return _KERNEL.format(real=real, tables=tables, threads=THREADS, body="\n".join(lines))


def _literal(number: float) -> str:
    """A table's initialiser may call no function, and a product overflows to infinity."""
    return repr(number).replace("inf", "(1e300 * 1e300)").replace("nan", "(1e300 * 1e300 * 0)")


def _entry(instruction: Instruction, index: str) -> str:
    cells = instruction.cells
    assert cells is not None
    start = f"row * {cells.size} + " if cells.place == "row" else ""
    return f"{cells.name}[{start}{index}]"


def _text(value: Value, dtype: np.dtype) -> str:
    if value.name:
        return value.name
    if value.kind != "real":
        return str(value.constant).lower()
    with np.errstate(over="ignore"):
        number = float(dtype.type(value.constant))
    if math.isfinite(number):
        return f"real({number!r})"
    bits = int(np.float64(number).view(np.uint64))
    return f"real(__longlong_as_double({bits:#x}ULL))"
