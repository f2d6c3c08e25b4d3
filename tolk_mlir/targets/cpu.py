"""The CPUs that we compile for: a few baselines by name, and the machine that we are running on."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path

from tolk_mlir.support.cores import usable_cores
from tolk_mlir.targets.description import Target

_SSE = frozenset(("sse", "sse2"))
_AVX2 = _SSE | {"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "avx", "avx2", "fma", "f16c", "bmi", "bmi2"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}


def _describe(name: str, triple: str, cpu: str, features: frozenset[str]) -> Target:
    wide = features >= _AVX512
    return Target(
        name=name,
        family="cpu",
        triple=triple,
        cpu=cpu,
        features=features,
        vector_bytes=64 if wide else 32 if "avx2" in features else 16,
        vector_registers=32 if wide or "neon" in features else 16,
        cores=8,
        l1_bytes=32 << 10,
        l2_bytes=512 << 10,
        last_cache_bytes=16 << 20,
    )


def _baseline(name: str, features: frozenset[str]) -> Target:
    return _describe(name, "x86_64-unknown-linux-gnu", name, features)


BASELINES = {
    "x86-64": _baseline("x86-64", _SSE),
    "x86-64-v3": _baseline("x86-64-v3", _AVX2),
    "x86-64-v4": _baseline("x86-64-v4", _AVX512),
    "aarch64": _describe("aarch64", "aarch64-unknown-linux-gnu", "generic", frozenset(("neon", "fp-armv8"))),
}


def _cache_sizes() -> dict[int, int]:
    """Bytes of data cache by level, as far as Linux tells them."""
    sizes = {}
    with suppress(FileNotFoundError):
        for number in count():
            folder = Path(f"/sys/devices/system/cpu/cpu0/cache/index{number}")
            kind, level, size = ((folder / name).read_bytes().strip() for name in ("type", "level", "size"))
            if kind != b"Instruction":
                sizes[int(level)] = int(size.rstrip(b"K")) << 10
    return sizes


@cache
def host() -> Target:
    import llvmlite.binding as llvm

    features = frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    target = _describe("host", llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
    caches = _cache_sizes()
    return replace(
        target,
        cores=usable_cores(),
        l1_bytes=caches.get(1, target.l1_bytes),
        l2_bytes=caches.get(2, target.l2_bytes),
        last_cache_bytes=caches[max(caches)] if caches else target.last_cache_bytes,
    )
