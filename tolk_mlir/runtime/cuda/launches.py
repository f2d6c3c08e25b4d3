"""Loaded kernels, and a plan made ready to launch: its parameter blocks, tensor maps and graphs.

Every kernel's parameters point into one table with a slot for each buffer, so a call writes only the
addresses that it brings. Everything here runs inside `with context:`.
"""

from __future__ import annotations

import ctypes
import re
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from cuda.bindings import driver

from tolk_mlir.artifact.program import Kernel, Program, Storage, TensorMap
from tolk_mlir.outcome import CauseAt, Phase, Resource, ResourceExceeded
from tolk_mlir.runtime.binding import Plan
from tolk_mlir.runtime.cuda.context import Context

GRAPH_LAUNCHES = 4
"""A plan with fewer launches than this is quicker without a graph."""
GRAPHS = 16
"""How many sets of addresses a plan remembers."""

_LOG_BYTES = 1 << 13
_MAP_BYTES = 128
_ENCODE = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, *[ctypes.c_int] * 2, *[ctypes.c_void_p] * 5, *[ctypes.c_int] * 4
)


class Function:
    def __init__(self, context: Context, kernel: Kernel) -> None:
        self.kernel = kernel
        self._context = context
        self._shared = 0
        log, options = bytearray(_LOG_BYTES), driver.CUjit_option
        status, module = driver.cuModuleLoadDataEx(
            kernel.code + b"\0",
            2,
            [options.CU_JIT_ERROR_LOG_BUFFER, options.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES],
            [log, _LOG_BYTES],
        )
        said = log.partition(b"\0")[0].decode(errors="replace")
        context.check((status,), Phase.BACKEND_COMPILE, f"in kernel {kernel.name}: {said}")
        weakref.finalize(self, context.garbage.append, partial(driver.cuModuleUnload, module))
        self.handle = context.check(driver.cuModuleGetFunction(module, kernel.name.encode()))

    @property
    def sets_errors(self) -> bool:
        """Whether its code uses the error pointer at all. Reading the word makes the host wait."""
        text = self.kernel.code.decode()
        (declared,) = re.findall(rf"\.entry\s+{re.escape(self.kernel.name)}\s*\(([^)]*)\)", text)
        name = declared.split(",")[-1 - len(self.kernel.tensor_maps)].split()[-1]
        return len(re.findall(rf"{re.escape(name)}(?![\w$])", text)) > 1

    def configuration(self, tasks: int, shared: int) -> Any:
        """For `cuLaunchKernelEx`, but for the stream."""
        self._allow_shared(shared)
        made = driver.CUlaunchConfig()
        made.gridDimX, made.blockDimX, made.sharedMemBytes = tasks, self.kernel.threads, shared
        made.gridDimY = made.gridDimZ = made.blockDimY = made.blockDimZ = 1
        if b"griddepcontrol.wait" in self.kernel.code:
            early = driver.CUlaunchAttribute()
            early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            made.attrs, made.numAttrs = [early], 1
        return made

    def _allow_shared(self, size: int) -> None:
        if size <= max(self._shared, 48 << 10):
            return
        if size > (limit := self._context.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")):
            detail = (
                f"kernel {self.kernel.name} needs {size} bytes of shared memory, and this GPU has {limit}"
            )
            raise CauseAt(Phase.LAUNCH, ResourceExceeded(Resource.WORKGROUP_MEMORY, size, limit, detail))
        attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._context.check(driver.cuFuncSetAttribute(self.handle, attribute, size), Phase.LAUNCH)
        self._shared = size


_Call = tuple[Any, Function, int]
"""A launch's configuration, its kernel, and the address of its parameter block."""


class _Map:
    """A tensor map, encoded again whenever its buffer moves."""

    def __init__(self, context: Context, described: TensorMap, buffer: int, symbols: dict[str, int]) -> None:
        self.buffer, self.described, self.address = buffer, described, -1
        # The driver wants more alignment than cuda-bindings' CUtensorMap has, so it is called directly.
        self._encode = _ENCODE(context.check(driver.cuGetProcAddress(b"cuTensorMapEncodeTiled", 12000, 0)))
        self._storage = ctypes.create_string_buffer(2 * _MAP_BYTES)
        self.pointer = -(-ctypes.addressof(self._storage) // _MAP_BYTES) * _MAP_BYTES
        extents, strides = described.evaluate(symbols)
        rank, swizzle = len(extents), f"{described.swizzle}B" if described.swizzle else "NONE"
        element = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}[described.itemsize]
        element = "TFLOAT32" if described.rounds else element
        self._head = (
            self.pointer,
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}").value,
            rank,
        )
        self._tail = (
            (ctypes.c_uint64 * rank)(*extents),
            (ctypes.c_uint64 * rank)(*strides),
            (ctypes.c_uint32 * rank)(*described.box),
            (ctypes.c_uint32 * rank)(*[1] * rank),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE.value,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}").value,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B.value,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE.value,
        )

    def point(self, context: Context, address: int) -> None:
        if status := self._encode(*self._head, address, *self._tail):
            raise context.failure(driver.CUresult(status), Phase.LAUNCH, f"encoding {self.described}")
        self.address = address


def _capture(context: Context, enqueue: Callable[[Any], None]) -> Any:
    """An executable graph of what `enqueue` puts on a stream."""
    stream = context.check(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
    with ExitStack() as cleanup:
        cleanup.callback(driver.cuStreamDestroy, stream)
        context.check(
            driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        )
        try:
            enqueue(stream)
        finally:
            status, graph = driver.cuStreamEndCapture(stream)
            if not status:
                cleanup.callback(driver.cuGraphDestroy, graph)
        return context.check(driver.cuGraphInstantiate(context.check((status, graph)), 0))


def _destroy(graphs: dict[tuple[int, ...], Any]) -> None:
    for graph in graphs.values():
        if graph is not None:
            driver.cuGraphExecDestroy(graph)


class Launches:
    """`addresses` are those of the inputs, the outputs, the arena and the error word, in that order."""

    def __init__(
        self,
        context: Context,
        program: Program,
        functions: Sequence[Function],
        constants: dict[int, int],
        plan: Plan,
    ) -> None:
        self._context, self._plan, self._launches = context, plan, len(program.launches)
        self._lock = threading.Lock()
        self._graphs: dict[tuple[int, ...], Any] = {}
        weakref.finalize(self, context.garbage.append, partial(_destroy, self._graphs))
        self._addresses: tuple[int, ...] = ()

        def stored(*kinds: Storage) -> list[int]:
            return [at for at, buffer in enumerate(program.buffers) if buffer.storage in kinds]

        given = [*stored(Storage.INPUT, Storage.UPDATED), *program.results]
        temporaries = stored(Storage.TEMPORARY)
        order = [*given, "arena", "error", *temporaries, *constants]
        slot = {buffer: at for at, buffer in enumerate(order)}
        self._table: Any = (ctypes.c_uint64 * len(order))()
        self._table[len(order) - len(constants) :] = list(constants.values())
        self._temporaries = np.ctypeslib.as_array(self._table)[len(given) + 2 :][: len(temporaries)]
        self._offsets = np.array([plan.offsets[at] for at in temporaries], np.uint64)
        self._arena = -1

        maps: dict[tuple[int, TensorMap], _Map] = {}
        self._blocks: list[Any] = []
        self._calls: list[_Call] = []
        for step in plan.steps:
            function = functions[step.kernel]
            sizes = (ctypes.c_int64 * len(step.sizes))(*step.sizes)
            pointers = [
                ctypes.addressof(self._table) + 8 * slot[buffer] for buffer in (*step.buffers, "error")
            ]
            pointers[-1:-1] = [ctypes.addressof(sizes) + 8 * at for at in range(len(sizes))]
            for described in function.kernel.tensor_maps:
                key = (slot[step.buffers[described.buffer]], described)
                if key not in maps:
                    maps[key] = _Map(context, described, key[0], plan.symbols)
                pointers.append(maps[key].pointer)
            block = (ctypes.c_uint64 * len(pointers))(*pointers)
            self._blocks += [sizes, block]
            configuration = function.configuration(step.tasks, step.scratch)
            self._calls.append((configuration, function, ctypes.addressof(block)))
        self._maps = list(maps.values())

    def _point(self, addresses: tuple[int, ...]) -> None:
        if addresses == self._addresses:
            return
        self._addresses, table = (), self._table
        table[: len(addresses)] = addresses
        if addresses[-2] != self._arena:
            self._arena = addresses[-2]
            self._temporaries[:] = self._offsets + self._arena
        for tensor_map in self._maps:
            # An empty tensor has no address, and is never read, but the driver refuses a null one.
            if (address := table[tensor_map.buffer] or 256) != tensor_map.address:
                tensor_map.point(self._context, address)
        self._addresses = addresses

    def _enqueue(self, stream: Any, calls: Sequence[_Call] | None = None) -> None:
        for configuration, function, block in self._calls if calls is None else calls:
            configuration.hStream = stream
            if status := driver.cuLaunchKernelEx(configuration, function.handle, block, 0)[0]:
                where = f"at the launch of kernel {function.kernel.name}"
                raise self._context.failure(status, Phase.LAUNCH, where)

    def run(self, addresses: tuple[int, ...], stream: int) -> None:
        """Allocators hand out the same addresses again and again, so a set that comes twice gets a graph."""
        context = self._context
        with self._lock:
            if len(self._calls) >= GRAPH_LAUNCHES and not context.check(driver.cuStreamIsCapturing(stream)):
                seen, graph = addresses in self._graphs, self._graphs.pop(addresses, None)
                if seen and graph is None:
                    self._point(addresses)
                    graph = _capture(context, self._enqueue)
                self._graphs[addresses] = graph
                if len(self._graphs) > GRAPHS:
                    oldest = next(iter(self._graphs))
                    _destroy({oldest: self._graphs.pop(oldest)})
                if seen:
                    context.check(driver.cuGraphLaunch(graph, stream), Phase.LAUNCH)
                    return
            self._point(addresses)
            self._enqueue(stream)

    def _time(self, addresses: tuple[int, ...], stream: int, groups: Sequence[Sequence[Any]]) -> list[float]:
        """The seconds that each group of launches takes. They run as one graph, so the host is never waited
        for."""
        context = self._context
        external = driver.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL.value

        def enqueue(capturing: Any) -> None:
            for event, calls in zip(events, [*groups, []], strict=True):
                context.check(driver.cuEventRecordWithFlags(event, capturing, external))
                self._enqueue(capturing, calls)

        with self._lock, ExitStack() as cleanup:
            events = [context.check(driver.cuEventCreate(0)) for _ in range(len(groups) + 1)]
            for event in events:
                cleanup.callback(driver.cuEventDestroy, event)
            self._point(addresses)
            cleanup.callback(driver.cuGraphExecDestroy, graph := _capture(context, enqueue))
            context.check(driver.cuGraphUpload(graph, stream), Phase.LAUNCH)
            context.check(driver.cuGraphLaunch(graph, stream), Phase.LAUNCH)
            context.synchronize(stream)
            return [context.check(driver.cuEventElapsedTime(*pair)) / 1e3 for pair in pairwise(events)]

    def profile(self, addresses: tuple[int, ...], stream: int) -> tuple[float, ...]:
        groups: list[list[Any]] = [[] for _ in range(self._launches)]
        for step, call in zip(self._plan.steps, self._calls, strict=True):
            groups[step.launch].append(call)
        return tuple(self._time(addresses, stream, groups))

    def benchmark(self, addresses: tuple[int, ...], stream: int, repeats: int) -> float:
        return self._time(addresses, stream, [self._calls, self._calls * repeats])[1] / repeats
