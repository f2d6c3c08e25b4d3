"""Compute in a wider type where a type is only for storage, and round each result back.

    %y = tolk.exp %x : f16[n]   ->   cast(exp(cast(%x) : f32)) : f16

Afterwards narrow floats are only moved, selected, converted, and read as the factors of contractions.

The types named in `emulated` are treated as if the target had no instruction for them. They are computed in
the next wider type, factors included, and `f16` and `bf16` are converted to and from `f32` by integer
arithmetic. A 64-bit type has no wider one, so computing with it is then refused.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.dialects import tolk
from tolk_mlir.dialects.attributes import Tensor
from tolk_mlir.dialects.locations import location_of
from tolk_mlir.dialects.provenance import bare
from tolk_mlir.outcome import CauseAt, InvalidInput, Phase, Unsupported
from tolk_mlir.passes.graph import float_bits
from tolk_mlir.passes.graph.editor import Editor, dtype_of, functions_of, shape_of, splat_of

_WIDER = {
    **dict.fromkeys((DType.F16, DType.BF16, DType.E4M3, DType.E5M2), DType.F32),
    **dict.fromkeys((DType.I8, DType.I16), DType.I32),
    **dict.fromkeys((DType.U8, DType.U16), DType.U32),
    DType.F32: DType.F64,
    DType.I32: DType.I64,
    DType.U32: DType.U64,
}
_NAMES = {name: dtype for dtype in DType for name in (dtype.value, dtype.numpy.name)} | {"half": DType.F16}


def emulated_types(names: Sequence[str]) -> frozenset[DType]:
    for name in names:
        if name.strip().lower() not in _NAMES:
            detail = f"cannot emulate {name!r}; the dtypes are {', '.join(map(str, DType))}"
            raise CauseAt(Phase.TRANSFORM, InvalidInput("emulated dtype", detail))
    return frozenset(_NAMES[name.strip().lower()] for name in names)


def emulation_of(dtype: DType, emulated: frozenset[DType]) -> DType | None:
    """The type that `dtype` is computed in, if there is one."""
    while dtype.is_narrow_float or dtype in emulated:
        if dtype not in _WIDER:
            return None
        dtype = _WIDER[dtype]
    return dtype


def computes(op: Operation) -> bool:
    """Whether `op` does more than move, select or convert its operands. Contractions are not counted."""
    if isinstance(op, tolk.ElementwiseOp):
        return op.OPERATOR.name not in ("cast", "bitcast", "select")
    if isinstance(op, tolk.ScatterOp):
        return op.kind.data != "set"
    return isinstance(op, tolk.ReduceOp | tolk.ScanOp | tolk.SortOp)


class _Legalizer(Editor):
    def __init__(self, function: tolk.FuncOp, emulated: frozenset[DType]) -> None:
        super().__init__(function)
        self._emulated = emulated
        self._by_hand = emulated & {DType.F16, DType.BF16}
        self._converted: dict[tuple[SSAValue, DType], SSAValue] = {}

    def run(self) -> None:
        for op in self.sweep():
            if isinstance(op, tolk.ContractOp | tolk.OnlineContractOp):
                if not self._emulated.isdisjoint(map(dtype_of, (*op.operands, *op.results))):
                    self.replace(op, *self._widen_contraction(op))
            elif computes(op):
                if (wide := self._computed_as(dtype_of(op.operands[0]))) is not dtype_of(op.operands[0]):
                    self.replace(op, *self._widen(op, wide))
            elif isinstance(op, tolk.ELEMENTWISE["cast"]) and self._by_bits(op.operands[0], op.tensor.dtype):
                self.replace(op, self._convert(op.operands[0], op.tensor.dtype))

    def _computed_as(self, dtype: DType) -> DType:
        if (wide := emulation_of(dtype, self._emulated)) is None:
            detail = f"{dtype} is to be emulated, but there is no wider type to compute it in"
            raise CauseAt(Phase.TRANSFORM, Unsupported("emulated dtype", detail), location_of(self.cursor))
        return wide

    def _by_bits(self, value: SSAValue, dtype: DType) -> bool:
        source = dtype_of(value)
        # Going through f32 would round an f64 twice.
        ends = (source,) if source is DType.F64 else (source, dtype)
        return source is not dtype and any(end in self._by_hand for end in ends)

    def _convert(self, value: SSAValue, dtype: DType) -> SSAValue:
        if (value, dtype) not in self._converted:
            source = dtype_of(value)
            if source.is_float and dtype.is_float and (number := splat_of(value)) is not None:
                result = self.constant(number, Tensor(dtype, shape_of(value)))
            elif not self._by_bits(value, dtype):
                result = self.cast(value, dtype)
            else:
                # The arithmetic of a conversion is not that of the node, and has a precision of its own.
                location, self.location = self.location, bare(self.location)
                if source in self._by_hand:
                    result = self._convert(float_bits.widen(self, value), dtype)
                else:
                    result = float_bits.narrow(self, self.cast(value, DType.F32), dtype)
                self.location = location
            self._converted[value, dtype] = result
        return self._converted[value, dtype]

    def _widen(self, op: Operation, wide: DType) -> Sequence[SSAValue]:
        narrow = dtype_of(op.operands[0])
        if isinstance(op, tolk.ELEMENTWISE["popcount"]):
            # Copies of the sign bit must not be counted.
            bits = self.cast(self.cast(op.operands[0], DType(f"u{narrow.bits}")), wide)
            return self._narrowed(op, [self.apply("popcount", bits)])
        # The indices of a scatter, like the positions of a sort, are i64, which is never widened.
        operands = [self._convert(each, wide) if dtype_of(each) is narrow else each for each in op.operands]
        if isinstance(op, tolk.ELEMENTWISE["nextafter"]):
            return [float_bits.next_after(self, *op.operands, *operands)]
        types = [
            Tensor(wide if t.dtype is narrow else t.dtype, t.shape) for t in map(tolk.tensor_of, op.results)
        ]
        return self._narrowed(op, self.copy(op, operands, *types))

    def _widen_contraction(self, op: Operation) -> Sequence[SSAValue]:
        total = self._computed_as(dtype_of(op.results[0]))
        operands = [self._convert(operand, total) for operand in op.operands]
        return self._narrowed(op, self.copy(op, operands, *(Tensor(total, shape_of(r)) for r in op.results)))

    def _narrowed(self, op: Operation, results: Sequence[SSAValue]) -> Sequence[SSAValue]:
        return [self._convert(new, dtype_of(old)) for new, old in zip(results, op.results, strict=True)]


@dataclass(frozen=True)
class LegalizeDTypesPass(ModulePass):
    name = "tolk-legalize-dtypes"

    emulated: tuple[str, ...] = ()
    """Dtypes to compute with other types, as if the target lacked them."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        emulated = emulated_types(self.emulated)
        for function in functions_of(op):
            _Legalizer(function, emulated).run()
