"""Compile a program with LLVM, through Numba's llvmlite, and run it on the CPU."""

import ctypes
import functools
import itertools
import platform
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxuq.engines.fused import cache
from jaxuq.engines.fused.listing import Listing
from jaxuq.engines.fused.parameters import OUT_OF_ROOM, ROOM
from jaxuq.engines.fused.print_llvm import MathFunction, print_llvm
from jaxuq.engines.fused.program import Program
from jaxuq.engines.fused.scalars import Unsupported

SECONDS_PER_INSTRUCTION = 3e-5
# Past this, LLVM does not optimise: it is then four times as quick, and the code half as fast.
# For a solve that `may_give_way` to the stiff solver, the limit is a third of this.
_MOST_TO_OPTIMISE = 120_000
# A cell takes up to 64 bytes in each register of samples, for each thread.
MAX_CELLS = 2_000_000
_CELLS_IN_CACHE = 16_000
# Room on the kernel's stack for the math library and for signal handlers.
_SPARE_STACK_BYTES = 2**18

_FIRST_ROOM = 2**16

# A longer program takes too long to compile for more than one register of samples.
_MOST_TO_WIDEN, _MOST_PLAIN_TO_WIDEN = 7000, 1900

_SIGNATURE = ctypes.CFUNCTYPE(
    None, *[ctypes.c_void_p] * 4, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64
)
_X86 = platform.machine().lower() in ("x86_64", "amd64")
_ARM = platform.machine().lower() in ("aarch64", "arm64")
_compiling = threading.Lock()
_library_numbers = itertools.count()


class CpuKernel:
    """Runs `lanes` samples in lockstep, one in each lane of the processor's vector registers."""

    xp: Any = np

    @staticmethod
    def most_to_unroll(is_plain: bool) -> int:
        """Only a small explicit step with no derivatives gains from its stages written out."""
        return 100 if is_plain else 0

    def __init__(self, program: Program, dtype: np.dtype, may_give_way: bool = False) -> None:
        host, listing = _host(), Listing(program)
        # A small program waits on its own results, so it has time for more registers of samples.
        # That holds most of all for a linear solve.
        size = len(listing.instructions)
        is_small = size - listing.rare < (2500 if listing.has_solves else 850)
        # Explicit steps with no derivatives have the least waiting, and lose most by spilling.
        is_plain = not (listing.has_solves or any(program.varied.values()))
        most = _MOST_PLAIN_TO_WIDEN if is_plain else _MOST_TO_WIDEN
        registers = 1 if size > most else 4 if is_small else 2
        listing.require_at_most(MAX_CELLS)
        if registers * listing.cell_count > _CELLS_IN_CACHE:
            registers = 1
        self.lanes = registers * host.vector_bytes // dtype.itemsize
        self.outputs = program.outputs.size
        # At worst every result is spilled from its register, as are a few values that lead to it.
        self._stack_bytes = 8 * self.lanes * (listing.cell_count + 4 * size) + _SPARE_STACK_BYTES
        self._listing, self._dtype = listing, dtype
        self._level = int(size * (3 if may_give_way else 1) <= _MOST_TO_OPTIMISE)
        # The trail lies above the stack. Its room grows to what the longest solve has needed.
        self._overshoot, self._room = program.trail.size, _FIRST_ROOM if program.trail.size else 0
        self._seconds = SECONDS_PER_INSTRUCTION * size * registers
        self._function: Callable[..., None] | None = None

    @functools.cached_property
    def _source(self) -> str:
        find_function = functools.partial(_host().find_function, self._dtype)
        return print_llvm(self._listing, self._dtype, self.lanes, find_function, x86=_X86)

    @functools.cached_property
    def _key(self) -> str:
        return cache.key_of(_host().description, str(self._level), self._source)

    @staticmethod
    def require_compiler() -> None:
        _host()

    def compile_seconds(self) -> float:
        ready = self._function is not None or cache.read(self._key) is not None
        return 0.0 if ready else self._seconds

    def launch(
        self, inputs: np.ndarray, shared: np.ndarray, outputs: np.ndarray, status: np.ndarray
    ) -> None:
        """Run on contiguous arrays, without the GIL."""
        function, room = self._function or self._load(), self._room
        if not len(inputs):
            return
        if room:
            shared = shared.copy()
            shared[ROOM] = room
        trail_bytes = (room + self._overshoot) * self.lanes * self._dtype.itemsize
        memory = np.empty(self._stack_bytes + trail_bytes, np.uint8)
        top = (memory.ctypes.data + self._stack_bytes) // 256 * 256
        function(*(a.ctypes.data for a in (inputs, shared, outputs, status)), len(inputs), top, 0)
        if room and (status == OUT_OF_ROOM).any():
            self._room = max(self._room, 4 * room)
            self.launch(inputs, shared, outputs, status)

    def _load(self) -> Callable[..., None]:
        host = _host()
        with _compiling:
            if self._function is None:
                if (code := cache.read(self._key)) is None:
                    code = host.compile(self._source, self._level)
                    cache.write(self._key, code)
                self._library = host.link(code)
                self._function = _SIGNATURE(self._library["solve"])
        return self._function


class _Host:
    """LLVM, set up for this processor."""

    def __init__(self) -> None:
        if platform.system() == "Windows" or not (_X86 or _ARM):
            raise Unsupported(f"it does not run on {platform.system()} on {platform.machine()}")
        try:
            self._start_llvm()
            self.link(self.compile("define void @solve() { ret void }"))
        except (ImportError, OSError, AttributeError, RuntimeError) as error:
            raise Unsupported(f"it needs a working llvmlite, 0.43 or later ({error})") from error

    def _start_llvm(self) -> None:
        import llvmlite
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        name, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
        self.llvm: Any = llvm
        self.addresses: dict[str, int] = {}
        # The JITLink linker of llvmlite 0.43 and 0.44 never frees code. The older linker does, but
        # may place a kernel far from its constants, which takes the large code model.
        self.recent = llvm.llvm_version_info >= (16,)
        self.linker = llvm.create_lljit_compiler(use_jit_link=self.recent)
        reloc, model = ("pic", "small") if self.recent else ("default", "large")
        # Level 2 adds a scheduler that can take minutes, and gives code that is no faster.
        target, chip = llvm.Target.from_default_triple(), (name, features.flatten())
        self.machines = [
            target.create_target_machine(*chip, opt=level, reloc=reloc, codemodel=model)
            for level in (0, 1)
        ]
        self.description = " ".join([llvmlite.__version__, self.machines[0].triple, *chip])
        # The letters are those of the vector function ABIs for x86-64 and AArch64.
        if features.get("avx512dq"):
            self.vector_bytes, self.vector_abi = 64, "e"
        elif features.get("avx2"):
            self.vector_bytes, self.vector_abi = 32, "d"
        else:
            self.vector_bytes, self.vector_abi = 16, "b" if _X86 else "n"
        try:
            self.vector_math = ctypes.CDLL("libmvec.so.1")
        except OSError:
            self.vector_math = None

    def find_function(self, dtype: np.dtype, name: str, arity: int) -> MathFunction:
        """The GNU C library's vector version of a math function, or else the plain one."""
        name += "f" if dtype == np.float32 else ""
        width = self.vector_bytes // dtype.itemsize
        symbol = f"_ZGV{self.vector_abi}N{width}{'v' * arity}_{name}"
        if not hasattr(self.vector_math, symbol):
            return MathFunction(name, 1)
        address = ctypes.cast(getattr(self.vector_math, symbol), ctypes.c_void_p).value
        self.addresses[symbol] = address or 0
        return MathFunction(symbol, width)

    def compile(self, source: str, level: int = 1) -> bytes:
        """The program is already simplified, so LLVM need only move cells to registers."""
        llvm, machine = self.llvm, self.machines[level]
        module = llvm.parse_assembly(source, llvm.create_context())
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        if self.recent:
            passes = llvm.create_new_module_pass_manager()
            builder = (llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()),)
        else:
            passes, builder = llvm.create_module_pass_manager(), ()
        passes.add_sroa_pass()
        passes.run(module, *builder)
        return machine.emit_object(module)

    def link(self, code: bytes) -> Any:
        """Load machine code, which stays in memory for as long as the result is referenced."""
        builder = self.llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for symbol, address in self.addresses.copy().items():
            builder.import_symbol(symbol, address)
        return builder.export_symbol("solve").link(self.linker, f"kernel{next(_library_numbers)}")


_host = functools.cache(_Host)
