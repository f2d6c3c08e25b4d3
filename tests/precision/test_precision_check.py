"""Planted faults are refused with the right node and field, and right programs are not."""

import pickle
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytest
from helpers import check, normal
from ml_dtypes import bfloat16
from xdsl.dialects.builtin import UNKNOWN_LOC
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

import tolk_mlir as tk
from tolk_mlir import precision, settings
from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.dialects import kernel, tile, tolk
from tolk_mlir.dialects.attributes import Named
from tolk_mlir.dialects.named import named_of
from tolk_mlir.driver.pipeline import Step
from tolk_mlir.driver.text import print_module
from tolk_mlir.frontends.numpy.variant import trace_call
from tolk_mlir.outcome import IllegalSchedule, TolkError
from tolk_mlir.passes.graph.editor import Editor, functions_of, inputs_of, operator_of
from tolk_mlir.passes.precision.manifest import SHIPPED

CHECK = "tile-check-precision"
TARGETS = ["host", "sm_80", "sm_90a"]


def product(factor="f32", total="f32", size=128):
    return f"""tolk.func @f(%x: {factor}[{size}, {size}], %w: {factor}[{size}, {size}]) {{
      %layer0.up = tolk.contract %x, %w as (m, k), (k, n) -> (m, n) : {total}[{size}, {size}]
      tolk.return %layer0.up
    }}"""


CHAIN = """tolk.func @f(%x: bf16[64], %y: bf16[64]) {
  %scaled = tolk.mul %x, %y : bf16[64]
  %shifted = tolk.add %y, %scaled : bf16[64]
  tolk.return %shifted
}"""


@dataclass(frozen=True)
class Planted(ModulePass):
    name = "planted"
    fault: Any

    def apply(self, ctx, op):
        self.fault(op)


def refusal(source, target="host", after=None, fault=None, **options):
    pipeline = tk.default_pipeline(target)
    if fault:
        pipeline.insert_after(after, Planted(fault))
    with pytest.raises(precision.PipelineError) as caught:
        precision.check_plan(source, pipeline=pipeline, **options)
    assert caught.value.cause == IllegalSchedule("precision", caught.value.cause.detail)
    return caught.value


def fields(error, source="observed"):
    return [(m.node, m.field, m.required, m.found) for m in error.mismatches if m.source == source]


def cast(value, dtype, before, location=None):
    kind = tile.ApplyOp if before.name.startswith("tile.") else kernel.ApplyOp
    op = kind.make(
        [value], [Named(dtype, named_of(value).axes)], location or before.location, operator="cast"
    )
    Rewriter.insert_op(op, InsertPoint.before(before))
    return op.result


def summing_in(dtype):
    def fault(module):
        for op in [op for op in module.walk() if isinstance(op, kernel.ContractOp | kernel.ReduceOp)]:
            operands = [
                v if named_of(v).dtype.bits <= dtype.bits else cast(v, dtype, op) for v in op.operands
            ]
            operands = [cast(op.input, dtype, op)] if isinstance(op, kernel.ReduceOp) else operands
            properties = {name: attribute.data for name, attribute in op.properties.items()}
            new = op.make(operands, [Named(dtype, op.named.axes)], op.location, **properties)
            Rewriter.insert_op(new, InsertPoint.before(op))
            Rewriter.replace_op(op, [], [cast(new.result, op.named.dtype, op)])

    return fault


def dropping_roundings(module):
    """The classic: a cast down and up again is taken for no cast at all."""
    editor = Editor(functions_of(module)[0])
    for op in editor.sweep():
        if op.name == "tolk.cast" and operator_of(op.operands[0]) == "cast":
            (source,) = inputs_of(op.operands[0])
            if source.type == op.result.type:
                editor.replace(op, source)


@pytest.mark.parametrize("target", TARGETS)
def test_a_narrowed_accumulator(target):
    error = refusal(product("f32", "f64"), target, "tolk-fuse", summing_in(DType.F32))
    assert fields(error) == [("layer0.up", "accumulate", "f64", "f32")]
    assert error.mismatches[0].location.line == 2


@pytest.mark.parametrize("target", TARGETS)
def test_an_accumulator_that_is_rounded_at_each_step(target):
    def fault(module):
        for dot in [op for op in module.walk() if isinstance(op, tile.DotOp)]:
            uses, following = list(dot.result.uses), dot.next_op
            rounded = cast(cast(dot.result, DType.BF16, following, dot.location), DType.F32, following)
            for use in uses:
                use.operation.operands[use.index] = rounded

    error = refusal(product("bf16", size=512), target, "kernel-to-tile", fault)
    assert ("layer0.up", "accumulate", "f32", "bf16") in fields(error)


@pytest.mark.parametrize("target", TARGETS)
def test_a_widened_accumulator(target):
    error = refusal(product("bf16"), target, "tolk-fuse", summing_in(DType.F64))
    assert fields(error) == [("layer0.up", "accumulate", "f32", "f64")]
    assert fields(error, "declared") == fields(error)


def test_a_widened_sum_is_refused_by_jit_at_the_line_of_the_sum():
    def mean(x):
        return x.sum(1) / 8

    def edit(pipeline):
        return pipeline.insert_after("tolk-fuse", Planted(summing_in(DType.F64)))

    with pytest.raises(precision.PipelineError, match="accumulate: required f32, observed f64") as caught:
        tk.jit(mean, pipeline=edit)(normal(4, 8))
    assert caught.value.location[:2] == (__file__, mean.__code__.co_firstlineno + 1)
    assert pickle.loads(pickle.dumps(caught.value)).mismatches == caught.value.mismatches


@pytest.mark.parametrize("target", TARGETS)
def test_a_dropped_rounding_of_a_fused_edge(target):
    error = refusal(CHAIN, target, "tolk-legalize-dtypes", dropping_roundings)
    assert fields(error) == [("scaled", "out[0]", "bf16", "f32"), ("shifted", "in[1]", "bf16", "f32")]


@pytest.mark.parametrize(
    ("function", "node"),
    [
        (lambda x: x.astype(bfloat16).astype(np.float32), "result0"),
        (lambda x: np.exp(x.astype(bfloat16).astype(np.float32)), "exp0"),
        (lambda x: tk.ops.materialize(x.astype(bfloat16).astype(np.float32)).sum(0), "reduce0"),
        (lambda x: x.astype(bfloat16).astype(np.float32).T @ x, "contract0"),
    ],
)
def test_a_dropped_cast_is_seen_where_its_value_arrives(function, node):
    module = tk.jit(function).lower(normal(16, 16)).module
    error = refusal(module, "host", "tolk-state-precision", dropping_roundings)
    assert fields(error) == [(node, "in[0]", "bf16", "f32")]


@pytest.mark.parametrize("anonymous", [False, True])
def test_a_rounding_that_nothing_asked_for(anonymous):
    def fault(module):
        (op,) = [op for op in module.walk() if isinstance(op, kernel.ContractOp)]
        location = UNKNOWN_LOC if anonymous else None
        op.operands[1] = cast(cast(op.right, DType.F16, op, location), DType.F32, op)

    found = [row[1:] for row in fields(refusal(product(), "host", "tolk-fuse", fault))]
    steps = [("weight", "f32->f32", "f32->f16"), ("mma", "f32*f32", "f32*f16")]
    assert found == [("in[1]", "f32", "f16")] * anonymous + steps


def test_a_fault_in_one_of_several_equal_kernels_is_not_hidden_by_the_others():
    def layers(x, y):
        first = tk.ops.materialize(np.exp(x) + 1)
        return first, np.exp(y).astype(bfloat16).astype(np.float32) + 1

    module = tk.jit(layers).lower(normal(8), normal(8)).module
    error = refusal(module, "host", "tolk-state-precision", dropping_roundings)
    assert fields(error) == [("add1", "in[0]", "bf16", "f32")]


def test_tf32_needs_allow_tf32():
    rogue = tk.default_pipeline("sm_80")
    rogue.replace("kernel-schedule", Step("kernel-schedule", target="sm_80", allow_tf32=True))
    with pytest.raises(precision.PipelineError) as caught:
        precision.check_plan(product(), pipeline=rogue)
    assert (
        fields(caught.value)
        == fields(caught.value, "declared")
        == [("layer0.up", "mma", "f32*f32", "tf32*tf32")]
    )
    assert {m.family for m in caught.value.mismatches} == {"nvvm.mma_sync"}
    with settings.context(ALLOW_TF32=True):
        assert precision.check_plan(product(), target="sm_80")[0].pipeline.fields["mma"] == "tf32*tf32"
        assert precision.check_plan(product(), target="host")[0].pipeline.fields["mma"] == "f32*f32"


@pytest.mark.parametrize("stage", ["kernel", "tile"])
@pytest.mark.parametrize("locations", [False, True])
def test_tf32_cannot_come_in_by_a_schedule_in_the_text(stage, locations):
    with settings.context(ALLOW_TF32=True):
        text = print_module(tk.compile(product(), device="sim:sm_80").at(stage), locations=locations)
        tk.compile(text, device="sim:sm_80")
    with pytest.raises(precision.PipelineError, match=r"mma: required f32\*f32, observed tf32\*tf32"):
        tk.compile(text, device="sim:sm_80")


def test_kernels_without_a_graph_are_their_own_requirement():
    pipeline = tk.default_pipeline("host").insert_after(
        "kernel-state-precision", Planted(summing_in(DType.F64))
    )
    with pytest.raises(precision.PipelineError, match="accumulate: required f32, observed f64"):
        tk.compile(tk.compile(product()).text("kernel"), pipeline=pipeline)


def test_the_requirement_comes_back_from_the_graph_cache():
    source = product("bf16", size=24)
    tk.compile(source)
    pipeline = tk.default_pipeline("host").insert_after("kernel-to-tile", Planted(_in_f64))
    with pytest.raises(
        precision.PipelineError, match=r"layer0.up in .*accumulate: required f32, observed f64"
    ):
        tk.compile(source, pipeline=pipeline)


def _in_f64(module):
    for dot in [op for op in module.walk() if isinstance(op, tile.DotOp)]:
        operands = [cast(operand, DType.F64, dot) for operand in dot.operands]
        wide = tile.DotOp.make(operands, [named_of(operands[2])], dot.location)
        Rewriter.insert_op(wide, InsertPoint.before(dot))
        Rewriter.replace_op(dot, [], [cast(wide.result, DType.F32, dot)])


WRONG = (
    '"{in} -> [act {act} | weight {stored}->{act} | mma {act}*{act} | accumulate %s | scale none] -> {out}"'
)


def manifest(tmp_path, text):
    (tmp_path / "mine.toml").write_text(text)
    return [tmp_path / "mine.toml"]


def only(path, target="host"):
    step = Step(CHECK, target=target, manifests=(str(path),), shipped=False)
    return tk.default_pipeline(target).replace(CHECK, step)


def test_a_wrong_line_in_the_manifest(tmp_path):
    text = SHIPPED.read_text().replace('bf16 = { sum = "f32" }', 'bf16 = { sum = "f16" }')
    with pytest.raises(precision.PipelineError) as caught:
        precision.check_plan(product("bf16"), pipeline=only(*manifest(tmp_path, text), "sm_90a"))
    (mismatch,) = caught.value.mismatches
    assert str(mismatch) == (
        "<text>:2:20: layer0.up in @f_layer0_up, nvvm.wgmma: accumulate: required f32, declared f16"
    )


@pytest.mark.parametrize(
    ("old", "new", "field", "required"),
    [
        ('"cpu.fma_tile"', '"cpu.other"', "family", "cpu.fma_tile"),
        ('f32 = { sum = "f32" }', "", "point", "f32"),
        ("contraction = ", "# ", "op", "contraction"),
    ],
)
def test_what_is_not_declared(tmp_path, old, new, field, required):
    with pytest.raises(precision.PipelineError) as caught:
        precision.check_plan(
            product(), pipeline=only(*manifest(tmp_path, SHIPPED.read_text().replace(old, new)))
        )
    assert fields(caught.value, "declared") == [("layer0.up", field, required, "nothing")]


def test_kernel_beats_point_beats_family(tmp_path):
    text = ""
    for table, total in (("", "f16"), (".points.f32", "bf16"), (".kernels.f_layer0_up", "f64")):
        text += f'["cpu.fma_tile"{table}]\ncontraction = {WRONG % total}\n'
        error = refusal(product(), manifests=manifest(tmp_path, text))
        assert fields(error, "declared") == [("layer0.up", "accumulate", "f32", total)]


def test_an_edited_manifest_is_read_again_despite_the_caches(tmp_path):
    pipeline = only(*manifest(tmp_path, SHIPPED.read_text()))
    tk.compile(product(size=8), pipeline=pipeline)
    manifest(tmp_path, "")
    with pytest.raises(precision.PipelineError):
        tk.compile(product(size=8), pipeline=pipeline)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[", "mine.toml"),
        ("x = 1", "expected a table"),
        ('[cpu.vector]\ncast = "x"', "needs quotes"),
        ('["new"]\nlike = "nothing"', "no earlier family"),
        ('["cpu.vector"]\ncats = "x"', "no kind of op"),
        ('["cpu.vector"]\ncast = "{in} -> [move f32] -> {out}"', "steps must be compute"),
        ('["nvvm.wgmma".points.e2m1]', "at the point e2m1: there is no parameter 'sum'"),
        (f'["nvvm.wgmma".kernels.k]\ncontraction = {WRONG % "f31"}', "'f31' is not a value"),
    ],
)
def test_a_bad_manifest_is_refused_whether_or_not_it_is_needed(tmp_path, text, message):
    with pytest.raises(TolkError, match=message):
        precision.check_plan(CHAIN, manifests=manifest(tmp_path, text))


def test_a_pass_that_keeps_the_precision_is_accepted():
    def halves(module):
        editor = Editor(functions_of(module)[0])
        for op in editor.sweep():
            if isinstance(op, tolk.ELEMENTWISE["add"]):
                editor.location = UNKNOWN_LOC
                editor.replace(op, editor.apply("sub", op.operands[0], editor.apply("neg", op.operands[1])))

    pipeline = tk.default_pipeline("host").insert_after("tolk-simplify", Planted(halves))
    check(CHAIN, normal(64, dtype=bfloat16), normal(64, dtype=bfloat16, seed=1), pipeline=pipeline)


def test_equal_ops_of_nodes_that_differ_in_precision_are_merged_without_alarm():
    def shares(x, y):
        total, wide = x.sum(1, keepdims=True), x.astype(np.float32)
        return x / total, y / total, wide * wide + (x * x), (x * 1).astype(np.float32) * 1 + wide

    check(shares, normal(4, 32, dtype=bfloat16), normal(4, 32))


def test_emulation_changes_what_is_required():
    with settings.context(EMULATED_DTYPES=("f32",)):
        pipeline = tk.default_pipeline("host")
    assert precision.check_plan(product(), pipeline=pipeline)[0].pipeline.fields["accumulate"] == "f64"
    strict = replace(next(step for step in pipeline if step.name == CHECK).build(), emulated=())
    with pytest.raises(precision.PipelineError):
        precision.check_plan(product(), pipeline=pipeline.replace(CHECK, strict))


def _everything(x, at):
    scores = x @ x.T
    weights = np.exp(scores - scores.max(-1, keepdims=True)).astype(x.dtype)
    counts, added = np.zeros_like(at), x.copy()
    np.add.at(added.reshape(-1), at, x.reshape(-1)[at])
    np.add.at(counts, at, at // 3)
    attended = tk.nn.scaled_dot_product_attention(x[:1], x, x)
    products = (x[:, :, None] * x.T[None, :, :16]).sum(1)
    rows = np.sort(x) / x.sum(1, keepdims=True), np.nextafter(x, -x).astype(np.float64)
    return weights @ x, added, counts, attended, products, np.cumsum(x), x.sum(), *rows


@pytest.mark.parametrize(
    ("dtype", "target", "emulated"),
    [
        (bfloat16, "sm_90a", ()),
        (np.float32, "sm_80", ()),
        (np.float16, "sm_80", ("f16", "i32")),
        (np.float16, "host", ("f32",)),
        (bfloat16, "host", ("bf16", "f32")),
    ],
)
def test_the_rewrites_of_the_default_pipeline_raise_no_alarm(dtype, target, emulated):
    arrays = normal(512, 16, dtype=dtype), np.arange(512, dtype=np.int32)
    module = trace_call(_everything, arrays, {}, {}, {})[0].module
    with settings.context(EMULATED_DTYPES=emulated, REDUCEOP_SPLIT_THRESHOLD=64, ALLOW_TF32=True):
        rows = precision.check_plan(module, target=target)
    assert {"online_contract", "scatter.add", "scan.add", "sort"} <= {row.op for row in rows if row.kernels}


def test_a_pass_that_gives_its_ops_no_location_is_checked_all_the_same():
    def fault(module):
        editor = Editor(functions_of(module)[0])
        for op in editor.sweep():
            if isinstance(op, tolk.ContractOp):
                editor.location = UNKNOWN_LOC
                wide = editor.contract(op.left, op.right, op.labels.data, DType.F64)
                editor.replace(op, editor.cast(wide, DType.F32))

    error = refusal(product(), "host", "tolk-simplify", fault)
    assert fields(error) == [("layer0.up", "accumulate", "f32", "f64")]


@pytest.mark.filterwarnings("ignore:.*gets a plain, slow schedule")
def test_the_search_cannot_win_by_breaking_precision():
    with settings.context(BEAM=1, PARALLEL=0, ALLOW_TF32=True):
        rogue = tk.default_pipeline("sm_80").replace(CHECK, CHECK)
        low = tk.compile(product(size=32), device="sim:sm_80", pipeline=rogue)
    assert "precision" in str(low.reports) and "tf32" not in low.text("asm")
