"""The spellings, the required pipelines, and the rows that the query gives."""

import random

import numpy as np
import pytest
from helpers import normal
from ml_dtypes import bfloat16, float8_e4m3fn

import tolk_mlir as tk
from tolk_mlir.algebra.formats import FORMATS as WEIGHT_FORMATS
from tolk_mlir.algebra.precision import FORMATS, PRECISIONS, STEPS
from tolk_mlir.outcome import TolkError
from tolk_mlir.precision import NodePipeline, check_plan, differences, required

EXAMPLE = (
    "bf16,int4/g32 -> [act bf16 | weight int4/g32->bf16 | mma bf16*bf16 | accumulate f32 | scale f32] -> bf16"
)


def test_each_pipeline_has_one_spelling():
    chooser, formats, precisions = random.Random(0), sorted(FORMATS), sorted(PRECISIONS)
    forms = {"weight": "{}->{}", "mma": "{1}*{2}", **dict.fromkeys(("gather", "cache", "move"), "{}")}
    for names in list(STEPS.values()) * 20:
        values = (chooser.choice(formats), *chooser.choices(precisions, k=2))
        steps = tuple(
            (name, forms.get(name, chooser.choice(["f32", "i8"])).format(*values)) for name in names
        )
        stated = frozenset(chooser.sample(["in[1]", "out[0]", *names], 2))
        pipeline = NodePipeline(tuple(chooser.sample(formats, 2)), steps, (values[0],), stated)
        assert NodePipeline.parse(str(pipeline)) == pipeline
    assert str(NodePipeline.parse(EXAMPLE)) == EXAMPLE


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (" | scale f32", ""),
        ("act bf16 | weight int4/g32->bf16", "weight int4/g32->bf16 | act bf16"),
        ("accumulate f32", "accumulate none"),
        ("accumulate f32", "accumulate float32"),
        ("act bf16", "act int4/g32"),
        ("bf16,", "tf32,"),
        ("bf16,", "bf16, "),
        ("int4/g32->", "int4/g64->"),
        ("bf16*bf16", "bf16"),
        ("] -> bf16", "] -> "),
        ("scale f32", "scale f32 (rule) (rule)"),
    ],
)
def test_nothing_defaults_and_no_other_spelling_parses(old, new):
    with pytest.raises(ValueError):
        NodePipeline.parse(EXAMPLE.replace(old, new))


def test_differences_come_as_inputs_steps_outputs():
    pipeline = NodePipeline.parse(EXAMPLE)
    other = pipeline.replaced({"out[0]": "f32", "accumulate": "f64", "in[1]": "bf16"})
    expected = [("in[1]", "int4/g32", "bf16"), ("accumulate", "f32", "f64"), ("out[0]", "bf16", "f32")]
    assert differences(pipeline, other) == expected
    assert differences(pipeline, pipeline.replaced({"act": "bf16"}, stated=True)) == []


def test_required_pipelines_follow_from_the_formats():
    def layer(x, w, experts, at, cache):
        cache += np.exp(w)
        return x @ w, w.T @ x.T, x @ experts[at], np.sort(w), np.cumsum(w, 1), at + at

    w, experts = normal(8, 8, dtype=bfloat16), normal(4, 8, 8).astype(float8_e4m3fn)
    found = required(tk.jit(layer).lower(normal(4, 8), w, experts, np.int8([1, 3]), w.copy()))
    product = "act f32 | weight {}->f32 | mma f32*f32 | accumulate f32 | scale none] -> f32"
    assert {name: str(found[name]) for name in ("exp0", "sort0", "scan0", "add1", "update")} == {
        "exp0": "bf16 -> [compute f32] -> bf16",
        "sort0": "bf16 -> [compare f32] -> bf16,i64",
        "scan0": "bf16 -> [accumulate f32] -> bf16",
        "add1": "i8,i8 -> [compute i8] -> i8",
        "update": "bf16,bf16 -> [state bf16] -> bf16",
    }
    assert [str(found[f"contract{n}"]) for n in range(3)] == [
        "f32,bf16 -> [" + product.format("bf16"),
        "bf16,f32 -> [" + product.format("bf16"),
        "f32,e4m3 -> [gather e4m3 | " + product.format("e4m3"),
    ]


@pytest.mark.parametrize(
    ("rows", "dtype"), [(1, np.float32), (32, np.float32), (2, bfloat16), (64, bfloat16)]
)
@pytest.mark.parametrize("name", [name for name in WEIGHT_FORMATS if "/" in name and name != "fp8/token"])
def test_a_quantised_weight_is_named_by_its_format(name, rows, dtype):
    low = tk.jit(lambda x, w: x @ w).lower(
        normal(rows, 256, dtype=dtype), tk.quantize(normal(256, 128), name)
    )
    for found in (check_plan(low), check_plan(low.module, target="sm_90a")):
        (fields,) = [row.pipeline.fields for row in found if name in row.pipeline.inputs]
        # A code of int8 times its group's scale has more digits than a bf16.
        act = "bf16" if dtype is bfloat16 and name != "int8/g32" else "f32"
        assert (fields["weight"], fields["mma"]) == (f"{name}->{act}", f"{act}*{act}")
        assert fields["accumulate"] == fields["scale"] == "f32"


def test_the_online_rule_states_its_steps_and_holds_its_edges():
    def attention(q, k, v):
        scores = q @ k.T
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return (weights / weights.sum(-1, keepdims=True)) @ v

    rows = {
        row.name: row for row in check_plan(tk.jit(attention).lower(*[normal(32, 32, dtype=np.float16)] * 3))
    }
    assert str(rows["contract1"].pipeline) == (
        "f16,f16 -> [cache f16 (rule) | scores f32 (rule) | softmax f16 (rule) | accumulate f32 (rule)]"
        " -> f32"
    )
    assert str(rows["exp0"].pipeline) == "f32 (rule) -> [compute f32] -> f32 (rule)"
    assert rows["exp0"].rule == rows["contract1"].rule == "online softmax" and rows["contract0"].rule is None
    assert len({tuple(row.kernels) for row in rows.values()}) == 1


def test_every_launch_of_a_shared_kernel_lists_its_own_nodes():
    def layers(x, w):
        for _ in range(3):
            x = np.tanh(x @ w)
        return x

    low = tk.jit(layers).lower(normal(64, 64), normal(64, 64))
    (only,) = low.kernels
    names = [f"{op}{n}" for n in range(3) for op in ("contract", "tanh")]
    assert [(row.name, row.kernels) for row in check_plan(low)] == [(name, [only.name]) for name in names]
    assert [line.split()[0] for line in low.precision("tanh[12]").splitlines()[3:]] == ["tanh1", "tanh2"]
    with pytest.raises(TolkError, match=r"no node matches 'layer0.*'; the nodes are contract0, tanh0"):
        low.precision("layer0.*")
