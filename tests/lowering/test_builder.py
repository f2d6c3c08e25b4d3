"""The builder's output prints, parses back, verifies and runs."""

import ctypes

import numpy as np
import pytest
from xdsl.context import Context
from xdsl.dialects.builtin import Builtin, ModuleOp
from xdsl.parser import Parser

from tolk_mlir.dialects.llvm_extra import LLVM
from tolk_mlir.lowering.builder import Builder
from tolk_mlir.lowering.codegen import emit_object
from tolk_mlir.lowering.printer import print_llvm
from tolk_mlir.lowering.types import F32, F64, I1, I32, I64, PTR
from tolk_mlir.outcome import CauseAt
from tolk_mlir.runtime.cpu.loader import load_object
from tolk_mlir.targets import get_target

HOST = get_target("host")


def text_of(module):
    symbols = {op.sym_name.data: op for op in module.ops}
    return print_llvm([module.ops.first], symbols)


def round_trip(b, **options):
    module = ModuleOp([b.finish(**options), *b.globals.values()])
    module.verify()
    context = Context()
    context.load_dialect(Builtin)
    context.load_dialect(LLVM)
    parsed = Parser(context, str(module)).parse_module()
    parsed.verify()
    assert text_of(parsed) == text_of(module)
    return text_of(parsed)


def run(b, *arrays):
    library = load_object(emit_object(round_trip(b), HOST), [b.name])
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arrays))(library[b.name])(
        *(a.ctypes.data for a in arrays)
    )


def test_loops_branches_and_tables():
    b = Builder("sum", [PTR, PTR], target=HOST)
    data, out = b.parameters
    table = b.table("weights", F32, [1.0, 0.5, -0.0, 2.0])

    def body(index, total):
        x = b.load(F32.vector(4), b.offset(data, index, F32))
        (x,) = b.branch(b.any(x < 0.0), lambda: [b.select(x < 0.0, -x, x)], [x])
        return [b.fma(x, b.load(F32.vector(4), table), total)]

    (total,) = b.loop(0, b.const(I64, 16), body, [b.const(F32.vector(4), 0.0)], step=4)
    b.store(b.shuffle(total, None, (3, 2, 1, 0)), out)
    x, result = np.arange(-6, 10, dtype=np.float32), np.zeros(4, np.float32)
    run(b, x, result)
    assert result[::-1].tolist() == (np.abs(x).reshape(4, 4).sum(0) * [1, 0.5, 0, 2]).tolist()


@pytest.mark.parametrize("type_, dtype", [(F32, np.float32), (F64, np.float64)])
def test_special_constants_keep_their_bits(type_, dtype):
    info = np.finfo(dtype)
    values = (0.0, -0.0, np.inf, -np.inf, -np.nan, 0.1, float(info.smallest_subnormal), 12582912.0)
    b = Builder("constants", [PTR], target=HOST)
    (out,) = b.parameters
    b.store(b.const(type_.vector(8), values), out)
    b.store(b.const(type_.vector(2), (0.0, -0.0)), b.offset(out, 8, type_))
    for position, value in enumerate(values):
        b.store(b.const(type_, value), b.offset(out, 10 + 3 * position, type_))
        b.store(b.const(type_.vector(2), value), b.offset(out, 11 + 3 * position, type_))
    result = np.ones(34, dtype)
    run(b, result)
    assert result.tobytes() == np.array([*values, 0.0, -0.0, *np.repeat(values, 3)], dtype).tobytes()


def test_masks_gathers_and_atomics():
    b = Builder("mixed", [PTR, PTR], target=HOST)
    data, out = b.parameters
    addresses = b.offset(data, b.const(I32.vector(4), (3, 1, 1 << 28, 0)), I32)
    mask = b.const(I1.vector(4), (1, 1, 0, 1))
    (value,) = b.intrinsic_effect(
        "llvm.masked.gather", [I32.vector(4)], addresses, mask, b.const(I32.vector(4), 7)
    )
    b.store(value, out, nontemporal=True)
    b.atomic("add", data, b.const(I32, 5))
    slot = b.alloca(I32)
    b.store(b.const(I32, 9), slot)
    with b.when(b.compare_exchange(data, b.const(I32, 15), b.load(I32, slot, ordering="acquire"))[1]):
        b.store(b.call("abs", [I32], b.const(I32, -4))[0], b.offset(data, 1, I32))
    x, result = np.arange(10, 14, dtype=np.int32), np.zeros(4, np.int32)
    run(b, x, result)
    assert (result.tolist(), x.tolist()) == ([13, 11, 7, 10], [9, 4, 12, 13])


def test_invariant_ops_leave_loops_but_not_conditionals():
    b = Builder("hoist", [PTR, I64], target=HOST)
    out, count = b.parameters

    def body(index):
        b.store(count * 3 + index + count * 3, out)
        with b.when(index > 5):
            b.store(count ^ 9, out)

    b.loop(0, count, body)
    text = round_trip(b)
    assert text.count("mul") == 1
    assert text.index("mul") < text.index("phi") < text.index("icmp sgt") < text.index("xor")


def test_names_stay_text():
    name = 'f"() {\n ret void }\ndefine void @"g'
    b = Builder(name, [PTR], target=HOST)
    b.store(b.const(I32, 3), b.parameters[0])
    result = np.zeros(1, np.int32)
    run(b, result)
    assert result[0] == 3


def test_assembly_and_attributes_survive_the_round_trip():
    b = Builder("f", [PTR], target=HOST)
    _, second = b.asm("mov $1, $2;\n", "=r,=r,r", [I32, I32], b.const(I32, 1))
    b.store(second, b.variable("shared", 0, space=3))
    text = round_trip(b, passthrough=[("nvvm.maxntid", "128")])
    assert '"nvvm.maxntid"="128"' in text and "external addrspace(3)" in text and "asm sideeffect" in text


def test_an_unknown_intrinsic_is_refused():
    b = Builder("f", [], target=HOST)
    b.intrinsic_effect("llvm.nothing", [])
    with pytest.raises(CauseAt, match=r"llvm\.nothing"):
        emit_object(round_trip(b), HOST)
