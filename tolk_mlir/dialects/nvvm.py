"""The nvvm dialect: the PTX instructions that plain LLVM IR cannot ask for.

    %fragments = nvvm.ldmatrix "x4.trans"(%address) : (i32) -> !llvm.struct<(i32, i32, i32, i32)>

Each op is a row of the table below: a name, a pattern for its `form`, and the PTX that it stands for. Ops
reach LLVM as inline assembly, because an intrinsic that LLVM cannot select ends the process, and a form that
matches no pattern is refused long before that. Several results come as one struct. A shared address is an
i32.

In a template, `$r` is the next operand, `$=r` the next result, and `$+r` both. The letter is LLVM's
constraint: `b` i1, `h` i16, `r` i32, `l` i64, `f` f32, `d` f64; and `p` is a pointer.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar, NamedTuple

from xdsl.dialects import builtin, llvm
from xdsl.ir import Attribute, Dialect
from xdsl.irdl import IRDLOperation, irdl_op_definition, opt_result_def, prop_def, var_operand_def

from tolk_mlir.dialects.syntax import require

_TYPES: dict[str, Attribute] = {
    "b": builtin.i1,
    "h": builtin.i16,
    "r": builtin.i32,
    "l": builtin.i64,
    "f": builtin.f32,
    "d": builtin.f64,
}
_SLOT = re.compile(r"\$([=+]?)([bhrlfdp])")


class Assembly(NamedTuple):
    text: str
    constraints: str
    operands: str
    results: str
    """Like `operands`, a letter for each."""


class Row(NamedTuple):
    forms: re.Pattern[str]
    template: Callable[..., str]
    """Takes the groups of `forms`."""
    capability: int
    pure: bool


class NvvmOp(IRDLOperation):
    form = prop_def(builtin.StringAttr)
    inputs = var_operand_def()
    output = opt_result_def()
    assembly_format: ClassVar[Any] = "$form `(` $inputs `)` attr-dict `:` functional-type($inputs, $output)"

    @property
    def row(self) -> Row:
        return ROWS[self.name]

    @property
    def assembly(self) -> Assembly:
        return assembly_of(self.name, self.form.data)

    def verify_(self) -> None:
        require(self.row.forms.fullmatch(self.form.data), f"{self.name} has no form {self.form}")
        _, _, operands, results = self.assembly
        given = [letter_of(operand.type) for operand in self.operands]
        require(given == list(operands), f"its operands must have the constraints '{operands}'")
        types = [_TYPES[letter] for letter in results]
        whole = [llvm.LLVMStructType.from_type_list(types)] if len(types) > 1 else types
        require(list(self.result_types) == whole, f"its result must be ({', '.join(map(str, whole))})")


def letter_of(type_: Attribute) -> str | None:
    if isinstance(type_, llvm.LLVMPointerType):
        return "p"
    return next((letter for letter, known in _TYPES.items() if known == type_), None)


@cache
def assembly_of(name: str, form: str) -> Assembly:
    """The template of a valid form, with its slots numbered as LLVM wants them: results first."""
    row = ROWS[name]
    match = row.forms.fullmatch(form)
    assert match, f"{name} has no form {form!r}"
    template = row.template(*match.groups(""))
    results = "".join(letter for mode, letter in _SLOT.findall(template) if mode)
    inputs: list[str] = []
    operands: list[str] = []
    written = iter(range(len(results)))

    def number(slot: re.Match[str]) -> str:
        mode, letter = slot.groups()
        position = next(written) if mode else len(results) + len(inputs)
        if mode != "=":
            inputs.append(str(position) if mode else letter.replace("p", "l"))
            operands.append(letter)
        return f"${position}"

    text = _SLOT.sub(number, template)
    constraints = ",".join([*(f"={letter}" for letter in results), *inputs])
    return Assembly(text, constraints, "".join(operands), results)


ROWS: dict[str, Row] = {}


def _row(
    name: str, forms: str, template: str | Callable[..., str], since: int = 80, pure: bool = False
) -> None:
    """A text is a template with `{0}`, `{1}`, ... for the groups of `forms`."""
    write = template.format if isinstance(template, str) else template
    ROWS[f"nvvm.{name}"] = Row(re.compile(forms), write, since, pure)


def _group(slot: str, count: int | str) -> str:
    return "{" + ", ".join([slot] * int(count)) + "}"


_SHAPES = {"f16": 16, "bf16": 16, "tf32": 8, "s8": 32, "u8": 32, "e4m3": 32, "e5m2": 32}


def _mma(factor: str) -> str:
    total, letter = ("s32", "r") if factor.endswith("8") else ("f32", "f")
    opcode = f"mma.sync.aligned.m16n8k{_SHAPES[factor]}.row.col.{total}.{factor}.{factor}.{total}"
    groups = _group(f"$={letter}", 4), _group("$r", 4), _group("$r", 2), _group(f"${letter}", 4)
    return f"{opcode} {', '.join(groups)};"


def _mma_f64(rows: int) -> str:
    groups = _group("$=d", rows // 4), _group("$d", rows // 8), _group("$d", 1), _group("$d", rows // 4)
    return f"mma.sync.aligned.m{rows}n8k4.row.col.f64.f64.f64.f64 {', '.join(groups)};"


def _wgmma(columns: str, factor: str, left: str, right: str, fresh: str) -> str:
    """`left` is `k` or `m` for the contiguous dimension of a shared matrix, or `r` for registers."""
    total, letter = ("s32", "r") if factor.endswith("8") else ("f32", "f")
    options = ["0" if fresh else "1", *["1, 1"] * (total == "f32")]
    if factor.endswith("16"):
        options += [str(int(major != "k")) for major in (left, right) if major != "r"]
    return (
        f"wgmma.mma_async.sync.aligned.m64n{columns}k{_SHAPES[factor]}.{total}.{factor}.{factor}"
        f" {_group(('$=' if fresh else '$+') + letter, int(columns) // 2)},"
        f" {_group('$r', 4) if left == 'r' else '$l'}, $l, {', '.join(options)};"
    )


def _tensor_load(multicast: str) -> str:
    opcode = "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
    operands = "[$r], [$p, {$r, $r, $r}], [$r]"
    return f"{opcode}.multicast::cluster {operands}, $h;" if multicast else f"{opcode} {operands};"


_row("sreg", r"(tid\.x|ctaid\.x)", "mov.u32 $=r, %{0};", pure=True)
_row("shfl", r"(bfly|idx)", "shfl.sync.{0}.b32 $=r, $r, $r, 31, -1;")
_row("least", r"", "redux.sync.min.u32 $=r, $r, -1;")
_row("bar", r"(sync|arrive)", "bar.{0} $r, $r;")
_row("bar.warp", r"", "bar.warp.sync -1;")
_row("grid.wait", r"", "griddepcontrol.wait;", 90)
_row("ld.once", r"", f"ld.global.cs.v4.b32 {{{_group('$=r', 4)}}}, [$p];")

_row("ex2", r"", "ex2.approx.ftz.f32 $=f, $f;", pure=True)
_row("divide", r"", "div.full.f32 $=f, $f, $f;", pure=True)
_row("cvt.tf32", r"", "cvt.rna.tf32.f32 $=r, $f;", pure=True)

_row(
    "ldmatrix",
    r"x([124])(\.trans)?",
    lambda count, trans: (
        f"ldmatrix.sync.aligned.m8n8.x{count}{trans}.shared.b16 {_group('$=r', count)}, [$r];"
    ),
)
_row("mma", r"(f16|bf16|tf32|s8|u8)", _mma)
_row("dmma", r"", lambda: _mma_f64(8))
_row("dmma.tall", r"", lambda: _mma_f64(16), 90)
_row(
    "cp.async",
    r"(cg\.16|ca\.[48])",
    lambda form: f"cp.async.{form[:2]}.shared.global [$r], [$p], {form[3:]}, $r;",
)
_row("cp.async.commit", r"", "cp.async.commit_group;")
_row("cp.async.wait", r"(\d)", "cp.async.wait_group {0};")

_row("wgmma", r"n([1-9]\d{0,2})\.(f16|bf16|tf32|s8|u8|e4m3|e5m2)\.([kmr])([kn])(\.fresh)?", _wgmma, 90)
_row("wgmma.fence", r"", "wgmma.fence.sync.aligned;", 90)
_row("wgmma.commit", r"", "wgmma.commit_group.sync.aligned;", 90)
_row("wgmma.wait", r"(\d)", "wgmma.wait_group.sync.aligned {0};", 90)
# No instruction. Registers pass through it, so that LLVM moves no work on them across a fence or a wait.
_row("pin", r"([1-9]\d{0,2})([fr])", lambda count, letter: "// " + " ".join([f"$+{letter}"] * int(count)))
_row("fence.proxy", r"", "fence.proxy.async.shared::cta;", 90)
_row("setmaxnreg", r"(inc|dec)\.(\d{2,3})", "setmaxnreg.{0}.sync.aligned.u32 {1};", 90)
_row("stmatrix", r"", f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$r], {{{_group('$r', 4)}}};", 90)

_row("mbarrier.init", r"", "mbarrier.init.shared::cta.b64 [$r], $r;", 90)
_row("mbarrier.arrive", r"", "@$b mbarrier.arrive.shared::cta.b64 _, [$r];", 90)
_row("mbarrier.arrive.cluster", r"", "@$b mbarrier.arrive.shared::cluster.b64 _, [$r];", 90)
_row("mbarrier.fence", r"", "fence.mbarrier_init.release.cluster;", 90)
_row("mapa", r"", "mapa.shared::cluster.u32 $=r, $r, $r;", 90, pure=True)
_row("bar.cluster", r"", "barrier.cluster.arrive;\nbarrier.cluster.wait;", 90)
_row("mbarrier.expect", r"", "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$r], $r;", 90)
_row(
    "mbarrier.wait",
    r"",
    "{{\n.reg .pred done;\nagain:\n"
    "mbarrier.try_wait.parity.shared::cta.b64 done, [$r], $r;\n@!done bra again;\n}}",
    90,
)
_row("tensor.load", r"(multicast)?", _tensor_load, 90)
_row(
    "tensor.store",
    r"",
    "@$b cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [$p, {{$r, $r, $r}}], [$r];",
    90,
)
_row("bulk.commit", r"", "cp.async.bulk.commit_group;", 90)
_row("bulk.wait", r"(\d)(\.read)?", "cp.async.bulk.wait_group{1} {0};", 90)


def _define(name: str) -> type[NvvmOp]:
    title = "".join(map(str.title, name.split(".")[1:])) + "Op"
    return irdl_op_definition(type(title, (NvvmOp,), {"name": name, "__module__": __name__}))


OPS = {name: _define(name) for name in ROWS}
Nvvm = Dialect("nvvm", list(OPS.values()))
