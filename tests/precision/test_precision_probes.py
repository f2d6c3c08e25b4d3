"""Run each declared point on inputs whose result would differ at a narrower or a wider precision."""

from itertools import permutations

import numpy as np
import pytest

import tolk_mlir as tk
from tolk_mlir import settings
from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.driver.precision import check_step
from tolk_mlir.passes.precision.manifest import load_manifest
from tolk_mlir.targets.gpu import TENSOR_CORES

DIGITS = {"e5m2": 3, "e4m3": 4, "bf16": 8, "f16": 11, "tf32": 11, "f32": 24, "f64": 53}
INTEGERS = ["i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64"]
FP8 = ["e4m3", "e5m2"]
PLAIN = {"cpu": "cpu.vector", "sim:sm_80": "nvvm.threads"}
FMA = {"cpu": "cpu.fma_tile", "sim:sm_80": "nvvm.fma_tile"}
CORES = {"sim:sm_80": "nvvm.mma_sync", "sim:sm_90a": "nvvm.wgmma"}

# The device, the family, the point, and the types of the factors and of their sum.
FLOAT_PRODUCTS = [
    *((d, f, "f32", factor, "f32") for d, f in FMA.items() for factor in ("bf16", "f16", "f32")),
    *((d, f, "f64", "f64", "f64") for d, f in FMA.items()),
    *((d, f, factor, factor, "f32") for d, f in CORES.items() for factor in ("f16", "bf16")),
    ("sim:sm_80", "nvvm.mma_sync", "tf32", "f32", "f32"),
]
ONLY_PRODUCTS = [
    ("sim:sm_90a", "nvvm.wgmma", "tf32", "f32", "f32"),
    ("sim:sm_80", "nvvm.mma_sync", "f64", "f64", "f64"),
]
INTEGER_PRODUCTS = [
    *((d, f, dtype, dtype, dtype) for d, f in FMA.items() for dtype in INTEGERS),
    *(
        (d, f, point, factor, "i32")
        for d, f in CORES.items()
        for point, factor in (("s8", "i8"), ("u8", "u8"))
    ),
]


def run(text, device, family, point, *arrays):
    """The results of a program, which must have a node at that point."""
    on_core = family in CORES.values()
    with settings.context(BEAM_STRICT_MODE=True, TC=int(on_core), ALLOW_TF32=point == "tf32"):
        low = tk.compile(text, device=device)
    assert (family, point) in {(c.family, c.point) for c in check_step(low.pipeline).check(low.at("tile"))}
    return low.run(*arrays)


def typed(values, dtype):
    return np.array(values, DType(dtype).numpy)


def cancelling(digits):
    """Rows of three terms that sum to 1, which some order loses unless the sum has over `digits` bits."""
    return np.array(list(permutations([2.0**digits, 1.0, -(2.0**digits)])))


def test_every_declared_point_is_probed():
    probed = {case[1:3] for case in (*FLOAT_PRODUCTS, *ONLY_PRODUCTS, *INTEGER_PRODUCTS)}
    probed |= {(f, point) for f in PLAIN.values() for point in ("f32", "f64", *INTEGERS, "bool", "move")}
    probed |= {("nvvm.wgmma", point) for point in FP8}
    families = load_manifest().families
    assert probed == {(name, point) for name, family in families.items() for point in family.points}


@pytest.mark.parametrize("device", PLAIN)
@pytest.mark.parametrize("dtype", ["e5m2", "e4m3", "bf16", "f16", "f32", "f64"])
def test_a_fused_edge_has_just_the_digits_of_its_format(device, dtype):
    text = f"""tolk.func @f(%x: {dtype}[2], %y: {dtype}[2]) {{
      %sum = tolk.add %x, %y : {dtype}[2]
      %rest = tolk.sub %sum, %x : {dtype}[2]
      tolk.return %rest
    }}"""
    kept, lost = 2.0 ** (1 - DIGITS[dtype]), 2.0 ** -DIGITS[dtype]
    point = DType(dtype).computed_as.value
    (rest,) = run(text, device, PLAIN[device], point, typed([1, 1], dtype), typed([kept, lost], dtype))
    assert rest.astype(float).tolist() == [kept, 0]


@pytest.mark.parametrize("device", PLAIN)
@pytest.mark.parametrize("dtype", ["bf16", "f32", "f64"])
def test_sums_scans_and_scatters_have_just_the_digits_declared(device, dtype):
    text = f"""tolk.func @f(%x: {dtype}[12, 3], %rows: i64[12, 3]) {{
      %sum = tolk.reduce add %x over [1] : {dtype}[12]
      %scan = tolk.scan add %x : {dtype}[12, 3]
      %zero = tolk.constant 0.0 : {dtype}[12]
      %added = tolk.scatter add %x into %zero[%rows] : {dtype}[12]
      tolk.return %sum, %scan, %added
    }}"""
    point = DType(dtype).computed_as.value
    x = typed([*cancelling(DIGITS[point] - 1), *cancelling(DIGITS[point])], dtype)
    total, scan, added = run(text, device, PLAIN[device], point, x, np.indices(x.shape)[0])
    for sums in (total, scan[:, -1], added):
        assert (sums[:6] == 1).all() and (sums[6:] == 0).any()


@pytest.mark.parametrize("device", PLAIN)
@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_a_sort_tells_neighbours_apart_and_moves_keep_every_digit(device, dtype):
    text = f"""tolk.func @f(%x: {dtype}[2], %at: i64[2]) {{
      %sorted, %order = tolk.sort %x : {dtype}[2], i64[2]
      %picked = tolk.gather %x[%at] : {dtype}[2]
      %placed = tolk.scatter set %x into %x[%at] : {dtype}[2]
      tolk.return %order, %picked, %placed
    }}"""
    x = typed([1 + 2.0 ** (1 - DIGITS[dtype]), 1], dtype)
    order, *moved = run(text, device, PLAIN[device], "move", x, np.array([1, 0]))
    assert order.tolist() == [1, 0] and all(each.tolist() == x[::-1].tolist() for each in moved)


@pytest.mark.parametrize("device", PLAIN)
@pytest.mark.parametrize("dtype", [*INTEGERS, "bool"])
def test_integers_wrap_at_their_own_width(device, dtype):
    text = f"""tolk.func @f(%x: {dtype}[2], %y: {dtype}[2]) {{
      %sum = tolk.{"xor" if dtype == "bool" else "add"} %x, %y : {dtype}[2]
      %greater = tolk.gt %sum, %x : bool[2]
      tolk.return %greater
    }}"""
    top = DType(dtype).highest
    (greater,) = run(text, device, PLAIN[device], dtype, typed([top - 1, top], dtype), typed([1, 1], dtype))
    assert greater.tolist() == [True, False]


def product(factor, total, result):
    return f"""tolk.func @f(%a: {factor}[128, 128], %b: {factor}[128, 64]) {{
      %sum = tolk.contract %a, %b as (m, k), (k, n) -> (m, n) : {total}[128, 64]
      %wide = tolk.cast %sum : {result}[128, 64]
      tolk.return %wide
    }}"""


@pytest.mark.parametrize(("device", "family", "point", "factor", "total"), [*FLOAT_PRODUCTS, *ONLY_PRODUCTS])
def test_products_have_just_the_digits_declared(device, family, point, factor, total):
    a, b = np.zeros((128, 128)), np.full((128, 64), 2.0**12)
    # Far apart, as a tensor core may sum the terms of one instruction exactly.
    a[:12, [0, 64, 127]] = (
        np.concatenate([cancelling(DIGITS[total] - 1), cancelling(DIGITS[total])]) / 2.0**12
    )
    last = 2.0 ** (1 - DIGITS["tf32" if point == "tf32" else factor])
    a[12:14, 1], b[1, 1] = (1 + last, 1 + last / 4), 1 + last
    (y,) = run(product(factor, total, "f64"), device, family, point, typed(a, factor), typed(b, factor))
    assert (y[:6, 0] == 1).all() and (y[6:12, 0] == 0).any()
    assert y[12:14, 0].tolist() == [(1 + last) * 2**12, 2**12]
    assert y[12, 1] == typed((1 + last) ** 2, total)


@pytest.mark.parametrize(("device", "family", "point", "factor", "total"), INTEGER_PRODUCTS)
def test_integer_products_wrap_at_the_width_of_the_sum(device, family, point, factor, total):
    top = DType(factor).highest
    a, b = typed(np.zeros((128, 128)), factor), typed(np.ones((128, 64)), factor)
    a[0, 0], a[1, :2], a[2], b[:, 1] = top, (top, 1), top, top
    (y,) = run(product(factor, total, "f64"), device, family, point, a, b)
    exact = (top, top + 1, 128 * top * top)
    assert [y[0, 0], y[1, 0], y[2, 1]] == [float(DType(total).scalar(each)) for each in exact]


@pytest.mark.parametrize(("device", "family", "point", "factor", "total"), FLOAT_PRODUCTS)
def test_attention_rounds_its_weights_and_not_their_sum(device, family, point, factor, total):
    text = f"""tolk.func @f(%q: {factor}[128, 64], %k: {factor}[64, 64], %v: {factor}[64, 64]) {{
      %s = tolk.contract %q, %k as (i, d), (j, d) -> (i, j) : {total}[128, 64]
      %top, %sum, %y = tolk.online_contract %s, %v as (i, j), (j, e) -> (i, e)
        : {total}[128], {total}[128], {total}[128, 64]
      tolk.return %sum, %y
    }}"""
    q, k, v = np.zeros((128, 64)), np.zeros((64, 64)), np.zeros((64, 64))
    q[:, 0], k[1, 0], k[2:, 0], v[1] = 1, -1, -1024, 1
    weights, y = run(text, device, family, point, *(typed(each, factor) for each in (q, k, v)))
    # The second weight, 1/e, is far from a tie at each of these precisions.
    unit = 2.0 ** (-1 - DIGITS["tf32" if point == "tf32" else factor])
    slack = 8 * 2.0 ** -DIGITS[total]
    assert abs(y[0, 0] - np.round(np.exp(-1) / unit) * unit) < slack
    assert abs(weights[0] - 1 - np.exp(-1)) < 2 * slack


@pytest.mark.parametrize("factor", FP8)
def test_an_fp8_core_keeps_the_digits_declared_and_has_to_be_asked_for(factor):
    a, b = np.zeros((128, 128)), np.full((128, 64), 32)
    a[:6, [0, 64, 127]] = cancelling(DIGITS["tf32"] - 1) / 32
    text = product(factor, "f32", "f32")
    with settings.context(TC_SELECT=list(TENSOR_CORES).index(f"wgmma_{factor}")):
        (y,) = run(text, "sim:sm_90a", "nvvm.wgmma", factor, typed(a, factor), typed(b, factor))
        unasked = tk.default_pipeline("sm_90a")
    assert (y[:6] == 1).all()
    unasked.replace("tile-check-precision", "tile-check-precision")
    with pytest.raises(tk.precision.PipelineError, match="accumulate: required f32, observed tf32"):
        tk.precision.check_plan(text, pipeline=unasked)
