"""A CUDA driver that runs kernels on the simulator, and holds its callers to the real one's rules.

Where there is no real driver, arguments also go through cuda-bindings' own conversions, which come before its
search for the library.
"""

import contextlib
import ctypes
import itertools
import re
import threading

import numpy as np
from cuda.bindings import driver

from tolk_mlir.runtime.sim import kernel, machine
from tolk_mlir.runtime.sim.hazards import Hazard, Refusal
from tolk_mlir.runtime.sim.memory import Memory
from tolk_mlir.runtime.sim.tensor_maps import TensorMap

OK = driver.CUresult.CUDA_SUCCESS
WITHOUT_CONTEXT = ("cuInit", "cuDevice", "cuCtxPush", "cuCtxPop")


def status(name):
    return getattr(driver.CUresult, f"CUDA_ERROR_{name}")


def has_real_driver():
    try:
        driver.cuDriverGetVersion()
    except RuntimeError:
        return False
    return True


class StandInDriver:
    def __init__(self):
        self.memory = Memory()
        self.free = 1 << 26
        self.capability = (9, 0)
        self.calls = []
        self.failures = {}
        """The status for the next call of each name."""
        self.launched_on = []
        self.objects = {}
        self.captures = {}
        self.fault = OK
        self.clock = 0
        self._numbers = itertools.count(16)
        self._threads = threading.local()
        self._lock = threading.RLock()
        self._converted = set()

    @property
    def contexts(self):
        return vars(self._threads).setdefault("stack", [])

    def install(self, patch):
        for name in dir(driver):
            if name[:2] == "cu" and name[2].isupper():
                patch.setattr(driver, name, self._wrap(name, getattr(driver, name), convert=not REAL_DRIVER))

    def _wrap(self, name, real, convert):
        def call(*arguments):
            if convert and (key := (name, *map(type, arguments))) not in self._converted:
                self._converted.add(key)
                with contextlib.suppress(RuntimeError):
                    real(*arguments)
            assert self.contexts or name.startswith(WITHOUT_CONTEXT), f"{name} with no current context"
            with self._lock:
                self.calls.append(name)
                if name in self.failures:
                    return (status(self.failures.pop(name)), None)[: 1 if name == "cuInit" else 2]
                result = getattr(self, name)(*arguments)
            return result if isinstance(result, tuple) else (OK,) if result is None else (OK, result)

        return call

    def _new(self, kind, value=None):
        self.objects[number := next(self._numbers)] = value
        return kind(number)

    def _destroy(self, handle):
        del self.objects[int(handle)]

    def _enqueue(self, stream, work):
        if int(stream) in self.captures:
            self.captures[int(stream)].append(work)
        else:
            work()

    cuModuleUnload = cuStreamDestroy = cuGraphDestroy = cuGraphExecDestroy = cuEventDestroy = _destroy

    def cuInit(self, flags):
        assert flags == 0

    def cuDeviceGetCount(self):
        return 2

    def cuDeviceGet(self, index):
        return driver.CUdevice(index)

    def cuDevicePrimaryCtxRetain(self, device):
        return driver.CUcontext(1 + int(device))

    def cuDeviceGetAttribute(self, attribute, device):
        return {
            "COMPUTE_CAPABILITY_MAJOR": self.capability[0],
            "COMPUTE_CAPABILITY_MINOR": self.capability[1],
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": {(8, 0): 163, (9, 0): 227, (10, 0): 227}.get(
                self.capability, 99
            )
            << 10,
        }[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuCtxPushCurrent(self, context):
        self.contexts.append(int(context))

    def cuCtxPopCurrent(self):
        return driver.CUcontext(self.contexts.pop())

    def cuCtxSynchronize(self):
        return (self.fault,)

    def cuStreamSynchronize(self, stream):
        return (self.fault,)

    def cuMemAlloc(self, size):
        if not 0 < size <= self.free:
            return status("OUT_OF_MEMORY" if size else "INVALID_VALUE"), None
        self.free -= size
        return driver.CUdeviceptr(self.memory.map("an allocation", np.zeros(size, np.uint8), written=False))

    def cuMemFree(self, address):
        self.free += len(self.memory.find(address)[0].data)
        self.memory.unmap(address)

    def cuMemGetInfo(self):
        return OK, self.free, 1 << 26

    def _read(self, address, size):
        region, offset = self.memory.find(address)
        assert 0 <= offset <= len(region.data) - size
        return region.data[offset : offset + size]

    def _write(self, address, data):
        region, offset = self.memory.find(address)
        region.fill(offset, np.frombuffer(data, np.uint8))

    def cuMemcpyHtoDAsync(self, device, host, size, stream):
        self._write(device, ctypes.string_at(host, size))

    def cuMemcpyDtoHAsync(self, host, device, size, stream):
        ctypes.memmove(host, self._read(device, size).tobytes(), size)

    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        self._write(target, self._read(source, size).tobytes())

    def cuMemsetD32Async(self, address, value, count, stream):
        self._write(address, np.full(count, value, np.uint32).tobytes())

    def cuModuleLoadDataEx(self, image, count, options, values):
        assert image.endswith(b"\0") and count == len(options) == len(values)
        try:
            return self._new(driver.CUmodule, (self.contexts[-1], kernel.load(image[:-1].decode())))
        except Refusal as refusal:
            log = values[options.index(driver.CUjit_option.CU_JIT_ERROR_LOG_BUFFER)]
            log[: len(str(refusal))] = str(refusal).encode()
            return status("INVALID_PTX"), None

    def cuModuleGetFunction(self, module, name):
        return self._new(
            driver.CUfunction, {"module": int(module), "name": name.decode(), "shared": 48 << 10}
        )

    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute.name.endswith("MAX_DYNAMIC_SHARED_SIZE_BYTES")
        self.objects[int(function)]["shared"] = value

    def cuGetProcAddress(self, name, version, flags):
        assert (name, version) == (b"cuTensorMapEncodeTiled", 12000)
        long, short, number = ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(ctypes.c_uint32), ctypes.c_int

        @ctypes.CFUNCTYPE(
            number, ctypes.c_void_p, number, number, ctypes.c_void_p, long, long, short, short, *[number] * 4
        )
        def encode(
            out, element, rank, address, extents, strides, box, steps, interleave, swizzle, promotion, fill
        ):
            if out % 64 or interleave or fill or steps[:rank] != [1] * rank:
                return status("INVALID_VALUE")
            kind, bits = re.search(r"_(UINT|TFLOAT)(\d+)$", driver.CUtensorMapDataType(element).name).groups()
            shape = extents[:rank], strides[: rank - 1], box[:rank]
            described = TensorMap(
                address, int(bits) // 8, *shape, swizzle and 16 << swizzle, kind == "TFLOAT"
            )
            ctypes.memmove(out, described.encode(), 128)
            return OK

        self._new(int, encode)
        return OK, ctypes.cast(encode, ctypes.c_void_p).value, None

    def cuLaunchKernelEx(self, config, function, block, extra):
        extents = [getattr(config, f"{level}Dim{axis}") for level in ("grid", "block") for axis in "XYZ"]
        shared, stream = config.sharedMemBytes, int(config.hStream)
        known = self.objects[int(function)]
        context, kernels = self.objects[known["module"]]
        if context != self.contexts[-1]:
            return (status("INVALID_HANDLE"),)
        if shared > known["shared"] or min(extents) < 1 or extents[3] > 1024 or extra:
            return (status("INVALID_VALUE"),)
        decoded = kernels[known["name"]]
        early = [each.id.name.endswith("STREAM_SERIALIZATION") for each in config.attrs[: config.numAttrs]]
        waits = any(each.opcode == "griddepcontrol.wait" for each in decoded.entry.instructions)
        assert early == [True] * waits, "a kernel is launched early exactly if it waits for the one before"
        pointers = (ctypes.c_void_p * len(decoded.entry.parameters)).from_address(block)
        arguments = [
            ctypes.string_at(at, item.size)
            for at, item in zip(pointers, decoded.entry.parameters, strict=True)
        ]

        def work():
            self.clock += 1
            try:
                machine.launch(
                    decoded, self.memory, arguments, tuple(extents[:3]), tuple(extents[3:]), shared
                )
            except Hazard:
                self.fault = status("ILLEGAL_ADDRESS")

        self.launched_on.append(int(stream))
        return self._enqueue(stream, work)

    def cuStreamCreate(self, flags):
        return self._new(driver.CUstream)

    def cuStreamIsCapturing(self, stream):
        return driver.CUstreamCaptureStatus(int(int(stream) in self.captures))

    def cuStreamBeginCapture(self, stream, mode):
        assert int(stream), "the default stream cannot be captured"
        self.captures[int(stream)] = []

    def cuStreamEndCapture(self, stream):
        return self._new(driver.CUgraph, self.captures.pop(int(stream)))

    def cuGraphInstantiate(self, graph, flags):
        return self._new(driver.CUgraphExec, self.objects[int(graph)])

    def cuGraphUpload(self, graph, stream):
        assert int(graph) in self.objects

    def cuGraphLaunch(self, graph, stream):
        assert int(stream) not in self.captures
        for work in self.objects[int(graph)]:
            work()

    def cuEventCreate(self, flags):
        return self._new(driver.CUevent)

    def cuEventRecordWithFlags(self, event, stream, flags):
        assert bool(flags) == (int(stream) in self.captures)
        self._enqueue(stream, lambda: self.objects.update({int(event): self.clock}))

    def cuEventElapsedTime(self, start, end):
        """Each kernel takes a millisecond."""
        return float(self.objects[int(end)] - self.objects[int(start)])


REAL_DRIVER = has_real_driver()
