"""NVIDIA GPUs: their limits, and their tensor cores in order of preference."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.layout import Digit, Level
from tolk_mlir.outcome import Resource
from tolk_mlir.targets.description import Target

FRAGMENT_ROWS = (Digit(Level.REGISTER, 2), Digit(Level.LANE, 8, 4))
FRAGMENT_COLUMNS = (Digit(Level.LANE, 4), Digit(Level.VECTOR, 2))
"""How a warp holds 16 x 8 of the accumulators of any tensor core."""
STORE_BOX = (64, 16)
"""The columns and rows of accumulators that a warp hands to the copy engine at a time."""
STORE_SLOTS = 2
"""How many of those a warp has room for in shared memory."""


def outbox_bytes(warps: int) -> int:
    """The shared memory that boxed stores of 16-bit results take."""
    return warps * STORE_SLOTS * STORE_BOX[0] * STORE_BOX[1] * 2


@dataclass(frozen=True)
class TensorCore:
    """An instruction that adds a `rows` x `depth` matrix times a `depth` x `columns` one to a third."""

    name: str
    factor: DType
    total: DType
    spelling: str
    """PTX's name for the type of the factors."""
    warps: int
    """How many issue it together: one for `mma.sync`, four for `wgmma`."""
    short_sums: int | None = None
    """If it keeps only about 14 bits of a sum: how many products go into one before that is added in f32."""

    @property
    def rows(self) -> int:
        return 16 * self.warps

    @property
    def columns(self) -> int:
        """The least; a `wgmma` takes any multiple up to 256."""
        return 8

    @property
    def depth(self) -> int:
        return 32 // self.factor.itemsize

    @property
    def rounds_factors(self) -> bool:
        return self.spelling == "tf32"

    @property
    def reads_rounded(self) -> bool:
        """Whether factors must be rounded on their way into shared memory, as it would cut them short."""
        return self.rounds_factors and self.warps > 1

    @property
    def transposes(self) -> bool:
        """Whether it can read a factor whose summed dimension is not the contiguous one."""
        return self.factor.itemsize == 2


def _cores(family: str, warps: int) -> tuple[TensorCore, ...]:
    types = (
        ("f16", DType.F16, DType.F32),
        ("bf16", DType.BF16, DType.F32),
        ("tf32", DType.F32, DType.F32),
        ("s8", DType.I8, DType.I32),
        ("u8", DType.U8, DType.I32),
    )
    return tuple(TensorCore(f"{family}_{name}", factor, total, name, warps) for name, factor, total in types)


_WARP_CORES = (*_cores("mma", 1), TensorCore("mma_f64", DType.F64, DType.F64, "f64", 1))
_WARPGROUP_CORES = _cores("wgmma", 4)
_FP8_CORES = tuple(
    TensorCore(f"wgmma_{dtype}", dtype, DType.F32, str(dtype), 4, 128) for dtype in (DType.E4M3, DType.E5M2)
)
TENSOR_CORES = {core.name: core for core in (*_WARPGROUP_CORES, *_WARP_CORES, *_FP8_CORES)}


@dataclass(frozen=True, kw_only=True)
class GpuTarget(Target):
    capability: int
    """80 for compute capability 8.0."""
    tensor_cores: tuple[TensorCore, ...]
    copy_engine: bool = False
    """Whether it has TMA, and lets warps hand registers to one another."""
    starts_early: bool = False
    """Whether a kernel may be launched while the one before it runs, and wait for that one itself."""
    workgroup_memory: int
    """The most bytes of shared memory for one workgroup."""
    workgroup_registers: int = 1 << 16
    most_tasks: int = 2**31 - 1

    @property
    def limits(self) -> dict[Resource, int]:
        return {
            Resource.WORKGROUP_THREADS: 1024,
            Resource.WORKGROUP_MEMORY: self.workgroup_memory,
            # In registers and local memory together.
            Resource.THREAD_SCRATCH: 512 << 10,
        }


_AMPERE = GpuTarget(
    name="sm_80",
    family="nvptx",
    triple="nvptx64-nvidia-cuda",
    cpu="sm_80",
    features=frozenset(("ptx88",)),
    vector_bytes=16,
    vector_registers=255,
    cores=108,
    lanes=32,
    l1_bytes=192 << 10,
    l2_bytes=40 << 20,
    last_cache_bytes=40 << 20,
    capability=80,
    tensor_cores=_WARP_CORES,
    workgroup_memory=163 << 10,
)
_ADA = replace(
    _AMPERE,
    name="sm_89",
    cpu="sm_89",
    cores=128,
    l1_bytes=128 << 10,
    l2_bytes=72 << 20,
    last_cache_bytes=72 << 20,
    capability=89,
    workgroup_memory=99 << 10,
)
_HOPPER = replace(
    _AMPERE,
    name="sm_90a",
    cpu="sm_90a",
    cores=132,
    l1_bytes=256 << 10,
    l2_bytes=50 << 20,
    last_cache_bytes=50 << 20,
    capability=90,
    tensor_cores=tuple(TENSOR_CORES.values()),
    copy_engine=True,
    starts_early=True,
    workgroup_memory=227 << 10,
)

GPUS = {target.name: target for target in (_AMPERE, _ADA, _HOPPER)}
