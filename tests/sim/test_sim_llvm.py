"""The simulator on what LLVM's NVPTX back end emits, against the same LLVM IR compiled for this CPU."""

import ctypes
import re

import llvmlite.binding as llvm
import numpy as np
import pytest
from sim_support import run

from tolk_mlir.runtime.sim.numbers import TYPES

COUNT = 96
SLOT = 32
FLOATS = {"half": "f16", "bfloat": "bf16", "float": "f32", "double": "f64"}


def both(lines, kind, inputs, target):
    """Run each line of IR, `type = instructions`, on %a, %b and %c; its last instruction gives the result."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    body = [
        f"%{name}.at = getelementptr {kind}, ptr %{name}.all, i32 %i\n%{name} = load {kind}, ptr %{name}.at"
        for name in "abc"
    ]
    for at, line in enumerate(lines):
        result, _, text = line.partition(" = ")
        *steps, last = re.sub(r"%([t-z])\b", rf"%\1.{at}", text).split("; ")
        body += [
            *steps,
            f"%r{at} = {last}",
            f"%p{at} = getelementptr [{SLOT} x i8], ptr %out, i32 %i, i32 {at * COUNT * SLOT}",
        ]
        body.append(f"store {result} %r{at}, ptr %p{at}")
    parameters, body = "ptr %a.all, ptr %b.all, ptr %c.all, ptr %out", "\n".join(body)
    outputs = np.zeros((2, len(lines), COUNT, SLOT), np.uint8)

    gpu = llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(target, "+ptx88")
    head = f"define ptx_kernel void @f({parameters}) {{\n%i = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()"
    module = llvm.parse_assembly(f'target triple = "nvptx64-nvidia-cuda"\n{head}\n{body}\nret void\n}}')
    module.data_layout = str(gpu.target_data)
    module.verify()
    run(gpu.emit_assembly(module), [*inputs, outputs[0]], threads=COUNT)

    module = llvm.parse_assembly(f"define void @f({parameters}, i32 %i) {{\n{body}\nret void\n}}")
    engine = llvm.create_mcjit_compiler(
        module, llvm.Target.from_default_triple().create_target_machine(jit=True)
    )
    engine.finalize_object()
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, ctypes.c_int)(engine.get_function_address("f"))
    aligned = np.zeros(outputs[1].size + 64, np.uint8)
    aligned = aligned[-aligned.ctypes.data % 64 :][: outputs[1].size]
    for thread in range(COUNT):
        function(*(array.ctypes.data for array in (*inputs, aligned)), thread)
    outputs[1].flat = aligned
    for line, simulated, native in zip(lines, *outputs, strict=True):
        if found := re.match(r"(?:<\d x )?(float|double)", line):  # NaNs differ in their bits.
            for values in (simulated.view(TYPES[FLOATS[found[1]]]), native.view(TYPES[FLOATS[found[1]]])):
                values[np.isnan(values)] = np.nan
        np.testing.assert_array_equal(simulated, native, line)


def shaped(lanes):
    return (lambda name: name) if lanes == 1 else lambda name: f"<{lanes} x {name}>"


@pytest.mark.parametrize(("bits", "lanes"), [(8, 1), (16, 1), (32, 1), (64, 1), (8, 4), (16, 2), (32, 2)])
def test_integers(bits, lanes):
    of = shaped(lanes)
    t, wide = of(f"i{bits}"), of(f"i{2 * bits}")

    def number(value):
        return value if lanes == 1 else f"splat (i{bits} {value})"

    def call(name, *operands):
        typed = [item if " " in item else f"{t} {item}" for item in operands]
        return f"{t} = call {t} @llvm.{name}({', '.join(typed)})"

    half = bits if lanes == 1 else f"splat (i{2 * bits} {bits})"
    lines = [f"{t} = {name} {t} %a, %b" for name in ("add", "sub", "mul", "and", "or", "xor")]
    for name in ("udiv", "sdiv", "urem", "srem"):
        lines.append(f"{t} = %t = and {t} %b, {number(-4)}; %u = or {t} %t, {number(2)}; {name} {t} %a, %u")
        lines += [f"{t} = {name} {t} %a, {number(divisor)}" for divisor in (7, 8)]
    for name in ("shl", "lshr", "ashr"):
        lines.append(f"{t} = %t = and {t} %b, {number(bits - 1)}; {name} {t} %a, %t")
        lines.append(f"{t} = %t = {name} {t} %a, {number(3)}; and {t} %t, {number(15)}")
    lines.append(f"{t} = %t = shl {t} %a, {number(2)}; ashr {t} %t, {number(5)}")
    lines.append(f"{t} = %t = mul {t} %c, %a; add {t} %t, %b")
    for relation in ("eq", "ne", "slt", "sge", "ult", "ugt"):
        lines.append(f"{t} = %t = icmp {relation} {t} %a, %b; select {of('i1')} %t, {t} %c, {t} %b")
    for extend in ("sext", "zext"):
        product = f"%t = {extend} {t} %a to {wide}; %u = {extend} {t} %b to {wide}; %v = mul {wide} %t, %u"
        lines.append(f"{t} = {product}; %w = lshr {wide} %v, {half}; trunc {wide} %w to {t}")
    lines += [call(name, "%a", "%b") for name in ("smin", "umax", "sadd.sat", "usub.sat")]
    lines += [call(name, "%a", "i1 0") for name in ("abs", "ctlz", "cttz")]
    lines += [call(name, "%a") for name in ("ctpop", "bitreverse", *["bswap"] * (bits > 8))]
    lines += [call(name, "%a", "%b", "%c") for name in ("fshl", "fshr")]
    lines += [
        f"{of(to)} = {name} {t} %a to {of(to)}" for name in ("sitofp", "uitofp") for to in ("float", "double")
    ]
    random, dtype = np.random.default_rng(bits), TYPES[f"s{bits}"]
    inputs = random.integers(-(2**63), 2**63, (3, COUNT * lanes)) >> random.choice(
        [0, 0, 40, 61, 63], (3, COUNT * lanes)
    )
    inputs[0, :4] = np.iinfo(dtype).min, np.iinfo(dtype).max, 0, -1
    both(lines, t, inputs.astype(dtype), "sm_90a" if lanes > 1 else "sm_80")


@pytest.mark.parametrize(("name", "lanes"), [("float", 1), ("double", 1), ("float", 2)])
def test_floats(name, lanes):
    of = shaped(lanes)
    t, other = of(name), of("float" if name == "double" else "double")

    def call(function, count):
        return f"{t} = call {t} @llvm.{function}({', '.join(f'{t} %{operand}' for operand in 'abc'[:count])})"

    lines = [f"{t} = {operation} {t} %a, %b" for operation in ("fadd", "fsub", "fmul", "fdiv")]
    lines += [
        f"{t} = fneg {t} %a",
        f"{other} = {'fptrunc' if name == 'double' else 'fpext'} {t} %a to {other}",
    ]
    lines += [call(function, 1) for function in ("sqrt", "fabs", "floor", "ceil", "trunc", "rint", "round")]
    lines += [call(function, 2) for function in ("copysign", "minimum", "maximum")] + [call("fma", 3)]
    for relation in ("oeq", "one", "olt", "oge", "ueq", "une", "ule", "ugt", "ord", "uno"):
        lines.append(f"{of('i8')} = %t = fcmp {relation} {t} %a, %b; zext {of('i1')} %t to {of('i8')}")
    for to in map(of, ("i8", "i16", "i32", "i64")):
        lines += [f"{to} = call {to} @llvm.fpto{sign}i.sat({t} %a)" for sign in "su"]
    random = np.random.default_rng(0)
    inputs = random.normal(size=(3, COUNT * lanes)) * 10.0 ** random.choice(
        [0, 2, 9, 19, -20, -40], (3, COUNT * lanes)
    )
    inputs[:, :60] = random.choice([0.0, -0.0, np.inf, -np.inf, np.nan, 0.5, -2.5, 1], (3, 60))
    both(lines, t, inputs.astype(TYPES[FLOATS[name]]), "sm_80")


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("name", ["half", "bfloat"])
def test_pairs_of_narrow_floats(name, target):
    """NumPy is the reference here, as this CPU may need library calls for these types."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    t = f"<2 x {name}>"
    cases = {
        f"fadd {t} %a, %b": np.add,
        f"fmul {t} %a, %b": np.multiply,
        f"fdiv {t} %a, %b": np.divide,
        f"call {t} @llvm.maximum({t} %a, {t} %b)": np.maximum,
        f"call {t} @llvm.floor({t} %a)": lambda a, b: np.floor(a),
        f"call {t} @llvm.fabs({t} %a)": lambda a, b: np.abs(a),
        f"select <2 x i1> %less, {t} %b, {t} %a": lambda a, b: np.where(a < b, b, a),
        f"sitofp <2 x i32> %whole to {t}": lambda a, b: a.astype(np.float32).astype(np.int32).astype(a.dtype),
    }
    stores = "\n".join(
        f"%r{at} = {text}\n%p{at} = getelementptr [32 x {t}], ptr %out, i32 {at}, i32 %i\n"
        f"store {t} %r{at}, ptr %p{at}"
        for at, text in enumerate(cases)
    )
    module = llvm.parse_assembly(f"""define ptx_kernel void @f(ptr %in, ptr %out) {{
        %i = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
        %p = getelementptr [32 x {t}], ptr %in, i32 0, i32 %i   %a = load {t}, ptr %p
        %q = getelementptr [32 x {t}], ptr %in, i32 1, i32 %i   %b = load {t}, ptr %q
        %less = fcmp olt {t} %a, %b   %whole = fptosi {t} %a to <2 x i32>
        {stores} ret void }}""")
    ptx = (
        llvm.Target.from_triple("nvptx64-nvidia-cuda")
        .create_target_machine(target, "+ptx88")
        .emit_assembly(module)
    )
    inputs = np.random.default_rng(0).normal(0, 9, (2, 64)).astype(TYPES[FLOATS[name]])
    outputs = np.zeros((len(cases), 64), inputs.dtype)
    run(ptx, [inputs, outputs])
    for (text, function), output in zip(cases.items(), outputs, strict=True):
        np.testing.assert_array_equal(output, function(*inputs), text)


@pytest.mark.parametrize("seed", [None, 0])
def test_calls_tables_local_arrays_and_divergent_loops(seed):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    cases = range(8)
    arms = [
        f"c{k}: %n{k} = add i32 %i, {k * k}  %v{k} = call <2 x i32> @collatz(i32 %n{k})  br label %join"
        for k in cases
    ]
    module = llvm.parse_assembly(f"""
        @table = internal addrspace(1) constant [4 x i32] [i32 5, i32 -6, i32 7, i32 8]
        define internal <2 x i32> @collatz(i32 %start) noinline {{
          entry: br label %loop
          loop:
            %n = phi i32 [%start, %entry], [%next, %more]   %steps = phi i32 [0, %entry], [%later, %more]
            %done = icmp ule i32 %n, 1   br i1 %done, label %end, label %more
          more:
            %odd = trunc i32 %n to i1   %half = lshr i32 %n, 1   %thrice = mul i32 %n, 3
            %up = add i32 %thrice, 1
            %next = select i1 %odd, i32 %up, i32 %half   %later = add i32 %steps, 1   br label %loop
          end: %pair = insertelement <2 x i32> zeroinitializer, i32 %steps, i32 1   ret <2 x i32> %pair
        }}
        define ptx_kernel void @f(ptr %out) {{
          entry:
            %own = alloca [4 x i32], align 16   %i = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
            %row = load <4 x i32>, ptr addrspace(1) @table, align 4   store volatile <4 x i32> %row, ptr %own
            %low = and i32 %i, 3   %at = getelementptr i32, ptr %own, i32 %low   %local = load i32, ptr %at
            %in = getelementptr i32, ptr addrspace(1) @table, i32 %low
            %shared = load i32, ptr addrspace(1) %in
            %case = urem i32 %i, 9
            switch i32 %case, label %join [{" ".join(f"i32 {k}, label %c{k}" for k in cases)}]
          {" ".join(arms)}
          join:
            %pair = phi <2 x i32> [zeroinitializer, %entry], {", ".join(f"[%v{k}, %c{k}]" for k in cases)}
            %steps = extractelement <2 x i32> %pair, i32 1
            %other = call i32 @llvm.nvvm.shfl.sync.bfly.i32(i32 -1, i32 %steps, i32 1, i32 31)
            %product = mul i32 %local, %shared   %sum = add i32 %other, %product
            %to = getelementptr i32, ptr %out, i32 %i   store i32 %sum, ptr %to   ret void
        }}""")
    module.triple = "nvptx64-nvidia-cuda"
    ptx = (
        llvm.Target.from_triple(module.triple).create_target_machine("sm_80", "+ptx88").emit_assembly(module)
    )
    assert all(form in ptx for form in ("call.uni", "brx.idx", ".local"))

    def collatz(n):
        return 0 if n <= 1 else 1 + collatz(3 * n + 1 if n % 2 else n // 2)

    out = np.zeros(64, np.int32)
    run(ptx, [out], threads=64, seed=seed)
    steps = [collatz(i + (i % 9) ** 2) * (i % 9 < 8) for i in range(64)]
    assert out.tolist() == [steps[i ^ 1] + (5 + i % 4) ** 2 for i in range(64)]
