"""A launch plan as a function that C calls (`header.Interface`).

What `runtime.cpu` works out in Python for each set of sizes, this computes at each call. A call's workspace
holds the threads' scratch, the arena, and a stand-in for each result that is not aligned. One workspace is
kept between calls, as faulting in fresh pages costs more than most kernels do.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from xdsl.dialects import llvm

from tolk_mlir.algebra.index import ONE, Index, product
from tolk_mlir.artifact import support as abi
from tolk_mlir.artifact.program import ALIGNMENT, ROUND, Launch, Program
from tolk_mlir.artifact.support import Step
from tolk_mlir.lowering.builder import Value
from tolk_mlir.lowering.indices import Indices
from tolk_mlir.lowering.standalone.header import Interface, Status
from tolk_mlir.lowering.support.threads import RUN_STEP
from tolk_mlir.lowering.support.unit import Procedure, Unit
from tolk_mlir.lowering.types import I32, I64, PTR

CONSTANTS = "tolk.constants"
"""The symbol, for the caller to define, where the constants lie."""

_AFFINITY_WORDS = 16


def kernel_symbol(program: Program, number: int) -> str:
    """Its own name will not do, as a kernel may be called `free`."""
    return f"{program.kernels[number].name}.{number}"


def define_entry(
    unit: Unit, program: Program, interface: Interface, constants: Mapping[int, int]
) -> list[llvm.FuncOp]:
    """The functions to export. `constants` gives the offset of each constant buffer."""
    with unit.define("thread_count", [], I64) as b:
        _thread_count(b)
    with unit.define("take_workspace", [I64], PTR) as b:
        _take_workspace(b)
    with unit.define("launch", [PTR, I64, I64, I64, I64, PTR, PTR, PTR]) as b:
        _launch(b)
    with unit.define(interface.set_threads, [I64], exported=True) as b:
        b.atomic("xchg", b.variable("threads", 8), b.parameters[0])
    parameters = [PTR] * len(interface.arrays) + [I64] * len(interface.sizes)
    with unit.define(interface.run, parameters, I32, exported=True) as b:
        _Run(b, program, interface).emit(constants)
    return unit.functions[-2:]


def _least(b: Procedure, first: Value, second: Value | int) -> Value:
    return b.intrinsic("llvm.smin", I64, first, b.word(second))


def _most(b: Procedure, first: Value, second: Value | int) -> Value:
    return b.intrinsic("llvm.smax", I64, first, b.word(second))


def _aligned(size: Value) -> Value:
    return (size + (ALIGNMENT - 1)) & -ALIGNMENT


def _thread_count(b: Procedure) -> None:
    chosen = b.load(I64, b.variable("threads", 8), ordering="monotonic")

    def count_cores() -> list[Value]:
        mask = b.alloca(I64, _AFFINITY_WORDS)
        b.do("memset", mask, 0, 8 * _AFFINITY_WORDS)
        b.invoke("sched_getaffinity", I32, 0, 8 * _AFFINITY_WORDS, mask)
        (cores,) = b.loop(
            0,
            b.word(_AFFINITY_WORDS),
            lambda word, total: [total + b.intrinsic("llvm.ctpop", I64, b.get(mask, word))],
            [b.word(0)],
        )
        b.compare_exchange(b.variable("threads", 8), chosen, cores)
        return [cores]

    (threads,) = b.branch(chosen < 1, count_cores, [chosen])
    b.ret(_least(b, _most(b, threads, 1), abi.MOST_THREADS))


def _take_workspace(b: Procedure) -> None:
    """Null, or a block whose first word is its capacity, which starts `ALIGNMENT` bytes in."""
    (size,) = b.parameters
    kept = b.convert("inttoptr", b.atomic("xchg", b.variable("workspace", 8), b.word(0)), PTR)
    with b.when(~b.is_null(kept)), b.when(b.compare("uge", b.get(kept, 0), size)):
        b.ret(kept)
    b.do("free", kept)
    block = b.invoke("aligned_alloc", PTR, ALIGNMENT, size + ALIGNMENT)
    with b.when(~b.is_null(block)):
        b.put(block, 0, size)
    b.ret(block)


def _launch(b: Procedure) -> None:
    kernel, tasks, scratch_bytes, nanoseconds, most_threads, slots, scratch, error = b.parameters
    with b.when((tasks < 1) | b.ne(b.load(I32, error), 0)):
        b.ret()

    def periods(time: Value, seconds: float) -> Value:
        return b.binary("udiv", time, round(seconds * 1e9))

    useful = _least(b, periods(nanoseconds, abi.LEAST_SECONDS_PER_THREAD), tasks)
    threads = _most(b, _least(b, useful, most_threads), 1)
    each = periods(b.binary("udiv", nanoseconds, threads), abi.LEAST_SECONDS_PER_CHUNK)
    chunks = _most(b, _least(b, each, abi.MOST_CHUNKS_PER_THREAD), 1) * threads
    step = b.alloca(I64, len(Step))
    for field, value in (
        (Step.KERNEL, kernel),
        (Step.TASKS, tasks),
        (Step.THREADS, threads),
        (Step.CHUNKS, _least(b, _least(b, chunks, tasks), abi.MOST_CHUNKS)),
        (Step.SCRATCH, scratch_bytes),
        (Step.WAKES, periods(nanoseconds, abi.LEAST_SECONDS_TO_WAKE)),
    ):
        b.put(step, field, value)
    b.do(RUN_STEP, step, slots, scratch, error)


class _Run:
    def __init__(self, b: Procedure, program: Program, interface: Interface) -> None:
        self.b, self.program = b, program
        self.given = dict(zip(interface.arrays, b.parameters, strict=False))
        self.sizes = dict(zip(interface.sizes, b.parameters[len(interface.arrays) :], strict=True))
        self.indices = Indices(b, narrow_scalars=False)
        for symbol, value in self.sizes.items():
            self.indices.symbol(symbol, value)

    def value(self, index: Index) -> Value:
        return self.indices.value(index, I64)

    def bytes_of(self, number: int) -> Value:
        buffer = self.program.buffers[number]
        return self.value(product(buffer.shape) * buffer.dtype.itemsize)

    def refuse_if(self, condition: Value, status: Status) -> None:
        if condition.constant is None or condition.constant:
            with self.b.when(condition):
                self.b.ret(self.b.const(I32, status.value))

    def emit(self, constants: Mapping[int, int]) -> None:
        b, program = self.b, self.program
        natural = [*map(Index.var, self.sizes), *(requirement.value for requirement in program.requirements)]
        natural += (extent for buffer in program.buffers for extent in buffer.shape)
        for index in dict.fromkeys(natural):
            self.refuse_if(self.value(index) < 0, Status.BAD_SIZES)

        self.threads, scratch = b.invoke("thread_count", I64), b.word(0)
        for size in dict.fromkeys(kernel.scratch for kernel in program.kernels):
            scratch = _most(b, scratch, _aligned(self.value(size)))
        arena = scratch * self.threads
        end, stand_ins = arena + self.value(program.arena), {}
        for number in program.results:
            askew = b.ne(b.address(self.given[number]) & (ALIGNMENT - 1), 0)
            stand_ins[number] = askew, end
            end += b.select(askew, _aligned(self.bytes_of(number)), 0)
        block = b.invoke("take_workspace", PTR, end)
        self.refuse_if(b.is_null(block), Status.OUT_OF_MEMORY)

        self.workspace, self.places = b.offset(block, ALIGNMENT), dict(self.given)
        for number, buffer in enumerate(program.buffers):
            if number in stand_ins:
                askew, offset = stand_ins[number]
                self.places[number] = b.select(askew, b.offset(self.workspace, offset), self.given[number])
            elif number in constants:
                self.places[number] = b.offset(b.variable(CONSTANTS, 0), constants[number])
            elif buffer.offset is not None:
                self.places[number] = b.offset(self.workspace, arena + self.value(buffer.offset))
        counts = (len(each.buffers) + len(program.kernels[each.kernel].sizes) for each in program.launches)
        self.slots, self.error = b.alloca(I64, max(counts, default=1)), b.alloca(I32)
        b.store(b.const(I32, 0), self.error)
        for launch in program.launches:
            if launch.repeat == ONE:
                self.launch(launch, b.word(0))
            else:
                b.each(self.value(launch.repeat), partial(self.launch, launch))
        for number, (askew, _) in stand_ins.items():
            with b.when(askew):
                b.do("memcpy", self.given[number], self.places[number], self.bytes_of(number))
        b.do(
            "free", b.convert("inttoptr", b.atomic("xchg", b.variable("workspace", 8), b.address(block)), PTR)
        )
        b.ret(b.load(I32, self.error))

    def launch(self, launch: Launch, round_: Value) -> None:
        b, kernel = self.b, self.program.kernels[launch.kernel]
        now = {ROUND: self.indices.variable(round_, launch.repeat)}
        sizes = [round_ if name == ROUND else self.sizes[name] for name in kernel.sizes]
        for slot, value in enumerate([*(self.places[number] for number in launch.buffers), *sizes]):
            b.put(self.slots, slot, value)
        tasks, operations, traffic = (
            self.value(figure.substitute(now)) for figure in (kernel.tasks, kernel.operations, kernel.traffic)
        )
        nanoseconds = b.binary("udiv", operations, round(abi.OPERATIONS_PER_SECOND / 1e9))
        nanoseconds += b.binary("udiv", traffic, round(abi.BYTES_PER_SECOND / 1e9))
        function, scratch = (
            b.address_of(kernel_symbol(self.program, launch.kernel)),
            _aligned(self.value(kernel.scratch)),
        )
        b.do(
            "launch",
            function,
            tasks,
            scratch,
            nanoseconds,
            self.threads,
            self.slots,
            self.workspace,
            self.error,
        )
