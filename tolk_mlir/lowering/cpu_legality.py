"""Refuses what LLVM's verifier accepts but its CPU code generators would end the process for.

Our own passes emit none of it, but text at the llvm stage may be edited, or come from another machine's
`host`.
"""

from __future__ import annotations

import re

from xdsl.dialects import llvm
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute

from tolk_mlir.lowering.backend import unsupported
from tolk_mlir.lowering.printer import KERNEL
from tolk_mlir.lowering.types import F64
from tolk_mlir.targets.description import Target

_EVERYWHERE = re.compile(
    r"llvm\.(fabs|sqrt|fma|fmuladd|copysign|floor|ceil|trunc|rint|roundeven|(max|min)(imum|num)|[su](max|min)|abs"
    r"|ctpop|ctlz|cttz|bswap|fsh[lr]|[su](add|sub)\.sat|prefetch|expect|vector\.reduce\.(or|and|xor|add)"
    r"|masked\.(load|store|gather|scatter)|arithmetic\.fence)"
)
_BY_FEATURE = {
    "sse2": re.compile(r"llvm\.x86\.(sse\.sfence|sse2?\.(max|min)\.p[sd]|sse2\.pmadd\.wd)"),
    "avx2": re.compile(r"llvm\.x86\.(avx\.(max|min)\.p[sd]\.256|avx2\.(permps|permd|pshuf\.b|pmadd\.wd))"),
    "avx512dq": re.compile(
        r"llvm\.x86\.avx512\.(mask\.(scalef|getexp|getmant|rndscale|reduce|range|fixupimm)|vpermi2var|rcp14|rsqrt14"
        r"|max|min)\.p[sd]\.512"
    ),
}


def _is_empty(op: llvm.InlineAsmOp, target: Target) -> bool:
    """Whether it only keeps LLVM from moving accesses, or from knowing an AVX register's contents."""
    types = [value.type for value in (*op.operands, *op.results)]
    forms: list[tuple[str, list[Attribute]]] = [("~{memory}", [])]
    if "avx2" in target.features:
        forms += [("=x,0", [F64.vector(lanes).attribute] * 2) for lanes in (1, 2, 4)]
    return not op.asm_string.data and (op.constraints.data, types) in forms


def check_legal(module: ModuleOp, target: Target) -> None:
    """Raises `CauseAt(BACKEND_CODEGEN, Unsupported)`."""
    known = [
        _EVERYWHERE,
        *(pattern for feature, pattern in _BY_FEATURE.items() if feature in target.features),
    ]
    intrinsics = set()
    for op in module.walk():
        if type(op) is llvm.CallIntrinsicOp:
            intrinsics.add(op.intrin.data)
        elif type(op) is llvm.FuncOp and not op.body.blocks and op.sym_name.data.startswith("llvm."):
            intrinsics.add(op.sym_name.data)
        assembly = type(op) is llvm.InlineAsmOp and not _is_empty(op, target)
        if assembly or KERNEL in op.attributes or "llvm.passthrough" in op.attributes:
            raise unsupported(
                "llvm", f"this {op.name} is for a GPU, and cannot be compiled for {target.name}"
            )
    for name in sorted(intrinsics):
        if not any(pattern.fullmatch(name) for pattern in known):
            raise unsupported("intrinsic", f"the intrinsic {name} is not available on {target.name}")
