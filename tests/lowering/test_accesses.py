"""Every kind of load and store moves exactly the elements that it names, and touches nothing around them."""

import os
import random
import re

import numpy as np
import pytest
from tile_harness import RUNNABLE, load, lower, module_text, type_of

from tests.fuzz.guard_pages import fenced
from tolk_mlir.lowering import cpu
from tolk_mlir.targets import get_target

# The tile is `rows` registers along i by two vectors along j; g is 0, 1 or 2, and the symbol n is 37.
# Each case is an offset, a condition, and whether the offsets are distinct, as those of a store must be.
CASES = {
    "contiguous": ("200*i + 32*g + j", "", True),
    "constant tail": ("200*i + j + 4000*g", "j < 5", True),
    "tail": ("200*i + 8*g + j + 4000*g", "8*g + j < 19, i + g < 4", True),
    "symbolic tail": ("200*i + 20*g + j + 4000*g", "20*g + j < n", True),
    "head": ("200*i + j + 4000*g - 3", "j >= 3 - g", True),
    "whole vectors masked": ("200*i + 32*g + j", "32*g + j < 64", True),
    "never": ("j + 40*i + 4000*g", "j < 0", True),
    "reversed": ("200*i - 32*g - j + 95", "", True),
    "reversed tail": ("200*i + 4000*g - j + 10", "j + g < 11", True),
    "broadcast": ("i + g", "", False),
    "masked broadcast": ("i + g - 1", "j < 3*g", False),
    "repeated": ("(j floordiv 3) + 20*i + g", "", False),
    "masked repeated": ("(j floordiv 2) + 20*i + g", "j + g < 7", False),
    "stride 2": ("2*j + 100*i + 4000*g", "", True),
    "masked stride 3": ("3*j + 100*i + 4000*g", "j + g < 7", True),
    "stride 9": ("9*j + 300*i + 9000*g", "j + g < 7", True),
    "interleaved": ("ROWS*j + i + 4000*g", "", True),
    "masked interleaved": ("ROWS*j + i + 4000*g", "j + g < 9", True),
    "transposed": ("50*j + i + 4000*g", "", True),
    "symbolic transposed": ("n*j + i + 4000*g", "j + g < 7, i + g < 5", True),
    "triangle": ("50*j + i + 4000*g", "j <= i + g", True),
    "rotated": ("((j + 5*g - 7) mod n) + 40*i + 4000*g", "", True),
    "divided": ("50*((j + 3*g - 4) floordiv 5) + ((j + 3*g - 4) mod 5) + 500*i + 9000*g + 50", "", True),
    "clamped": ("min(max(j - g, 2), n - 30) + bits(j + i)", "", False),
}
SHAPES = [
    ("float32", 6, 8),
    ("float32", 16, 16),
    ("uint8", 7, 16),
    ("float64", 3, 4),
    ("bool", 2, 2),
    ("int16", 5, 1),
]


def evaluate(text, rows, lanes):
    g, i, j = np.indices((3, rows, 2 * lanes))
    names = {
        "g": g,
        "i": i,
        "j": j,
        "n": 37,
        "min": np.minimum,
        "max": np.maximum,
        "bits": lambda x: np.frexp(x)[1],
    }
    python = re.sub(r"\bmod\b", "%", text.replace("floordiv", "//"))
    return np.broadcast_arrays(g, *eval(f"[{python}]", names))[1:]


def program(case, dtype, rows, lanes):
    offset, condition, distinct = CASES.get(case, case)
    offset = offset.replace("ROWS", str(rows))
    (offsets,) = evaluate(offset, rows, lanes)
    active = np.all([np.ones_like(offsets), *evaluate(condition, rows, lanes)], axis=0)
    first = offsets[active].min() if active.any() else 0
    offsets = offsets - first
    rng = np.random.default_rng(0)
    source = rng.integers(dtype != "bool", 2 if dtype == "bool" else 250, offsets[active].max(initial=0) + 1)
    source = source.astype(dtype)
    name, dense = type_of(source).split("[")[0], f"[{2 * lanes * rows}*g + {2 * lanes}*i + j]"
    access = f"[{offset} - ({first})]" + f" where ({condition})" * bool(condition)
    dims = ", ".join(dim for dim in "ij" if re.search(rf"\b{dim}\b", access))
    buffers = {"x": f"in {type_of(source)}", "size": "in u8[n]", "z": f"inout {type_of(source)}"}
    text = module_text(
        {**buffers, "y": f"out {name}{list(offsets.shape)}"},
        f"grid (g < 3) dims (i = [register {rows}], j = [register 2, vector {lanes}])",
        f"""%v = tile.load %x{access} : {name}<{dims}>
        tile.store %v to %y{dense}
        {f"tile.store %v to %z{access}" * distinct}""",
    )
    return text, source, offsets, active, distinct


def check(case, shape, target, **options):
    text, source, offsets, active, distinct = program(case, *shape)
    run = load(text, target, **options)
    for at_end in (True, False):
        written, expected = fenced(np.zeros_like(source), at_end), np.zeros_like(source)
        (loaded,) = run(fenced(source, at_end), np.zeros(37, np.uint8), written)
        np.testing.assert_array_equal(loaded, np.where(active, source[np.where(active, offsets, 0)], 0))
        if distinct:
            expected[offsets[active]] = source[offsets[active]]
        np.testing.assert_array_equal(written, expected)


@pytest.mark.parametrize("case", CASES)
def test_access(case):
    for number, shape in enumerate(SHAPES):
        check(case, shape, "host" if shape[1] == 16 else RUNNABLE[(number + len(case)) % len(RUNNABLE)])


def random_case(draw):
    """Masks with parts that LLVM finds constant late, and vectors of up to four registers."""
    lanes, stride = draw.choice([2, 4, 8, 16, 16, 32]), draw.choice([1, 1, 1, -1, 2, 2, 3, 4, 9])
    parts = []
    for _ in range(draw.randint(1, 3)):
        moved = f"{draw.randint(1, 3)}*j + {draw.choice(['g', '(g mod 2)', 'g + i', 'g + n - 37'])}"
        parts.append(f"{moved} {draw.choice(['<', '>='])} {draw.randint(1, draw.choice([4, 4 * lanes]))}")
    for fixed in draw.sample(["j <", "j >=", "(j mod 4) <"], draw.choice([0, 1, 1, 1, 2])):
        parts.append(f"{fixed} {draw.randint(1, 3 if 'mod' in fixed else 2 * lanes - 1)}")
    dtype = draw.choice(["float32", "float32", "int32", "float64", "int16", "uint8"])
    return (f"{stride}*j + 600*i + 2000*g", ", ".join(parts), True), (dtype, draw.randint(1, 3), lanes)


@pytest.mark.parametrize("seed", range(int(os.environ.get("MASK_SEEDS", 8))))
def test_random_masks(seed):
    draw = random.Random(seed)
    for _ in range(15):
        case, shape = random_case(draw)
        check(case, shape, draw.choice(["host", "host", *RUNNABLE]))
    # Where LLVM objects to an AVX-512 mask, it aborts.
    cpu.assembly(lower(program(case, *shape)[0], "x86-64-v4"), get_target("x86-64-v4"))


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4"])
def test_no_masked_access_is_wider_than_a_register(target):
    text = cpu.llvm_ir(lower(program("tail", "float64", 2, 16)[0], target), get_target(target))
    widths = re.findall(r"masked\.(?:load|store).*<(\d+) x i1>", text)
    assert set(map(int, widths)) == {get_target(target).vector_bytes // 8}


@pytest.mark.parametrize("case", ["contiguous", "tail", "masked broadcast", "transposed", "divided"])
def test_unmerged_accesses_are_scalar(case):
    check(case, ("float32", 2, 4), "host", merge_accesses=False)
    text = cpu.llvm_ir(lower(program(case, "float32", 2, 4)[0], merge_accesses=False), get_target("host"))
    assert not re.search("load <|store <|masked", text)


@pytest.mark.parametrize(
    "case", ["contiguous", "reversed", "broadcast", "interleaved", "transposed", "never"]
)
def test_regular_accesses_need_no_gather_or_mask(case):
    assert "masked" not in cpu.llvm_ir(lower(program(case, "float32", 6, 8)[0]), get_target("host"))


@pytest.mark.parametrize("case", ["tail", "transposed", "divided"])
def test_aarch64_cross_compiles(case):
    module = lower(program(case, "float32", 4, 4)[0], "aarch64")
    assert re.search(r"\bq\d+, \[x", cpu.assembly(module, get_target("aarch64")))
    built = cpu.build_program(module, get_target("aarch64"))
    machine_of_elf_file = slice(18, 20)
    assert built.kernels[0].code[machine_of_elf_file] == built.support[machine_of_elf_file] == b"\xb7\0"


GATHER = module_text(
    {"x": "in f32[n]", "at": "in i64[m]", "z": "inout f32[n]", "y": "out f32[m]"},
    "grid (g < (m + 7) floordiv 8) dims (t = [register 2, vector 4])",
    """%i = tile.load %at[8*g + t] where (8*g + t < m) : i64<t>
    %p = tile.position %i as p in n where (8*g + t < m) : i64<t>
    %v = tile.load %x[p] where (p < n) using %p : f32<t>
    tile.store %v to %y[8*g + t] where (8*g + t < m)
    tile.store %v to %z[p] where (p < n, 8*g + t < m) using %p""",
)


@pytest.mark.parametrize("target, merge", [*((name, True) for name in RUNNABLE), ("host", False)])
def test_run_time_indices(target, merge):
    run = load(GATHER, target, merge_accesses=merge)
    x, z = fenced(np.arange(1, 21, dtype=np.float32)), fenced(np.zeros(20, np.float32))
    at = np.array([3, -1, 0, -19, 7, 9, 11, 4, 5, 18, -8])
    assert run(x, fenced(at), z)[0].tolist() == x[at].tolist()
    assert np.flatnonzero(z).tolist() == sorted(at % 20)
    for bad in (20, -21, 2**32, -(2**63)):
        with pytest.raises(IndexError):
            run(x, np.array([0, 1, bad]), z)


def test_offsets_beyond_32_bits():
    text = module_text(
        {"x": "in i8[50000, 50000]", "y": "out i8[4]"},
        "dims (t = [vector 4])",
        "%v = tile.load %x[16666*50000*t + 50007] : i8<t>\n tile.store %v to %y[t]",
    )
    x = np.zeros((50000, 50000), np.int8)
    x[1::16666, 7] = [1, 2, 3, 4]
    assert load(text)(x)[0].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("access, shift, streams", [("out", 0, True), ("out", 1, False), ("inout", 0, False)])
def test_only_aligned_stores_stream(access, shift, streams):
    text = module_text(
        {"x": "in f32[64]", "y": f"{access} f32[65]"},
        "grid (g < 8) dims (t = [vector 8])",
        f"%v = tile.load %x[8*g + t] : f32<t>\n tile.store %v to %y[8*g + t + {shift}] hint streaming",
    )
    assembly = cpu.assembly(lower(text, "x86-64-v3"), get_target("x86-64-v3"))
    assert ("vmovntps" in assembly, "sfence" in assembly) == (streams, streams)
    x, y = np.arange(64, dtype=np.float32), np.zeros(66, np.float32)[1:]
    (y,) = load(text)(x, y) or (y,) if access == "inout" else load(text)(x)
    assert y[shift : shift + 64].tolist() == x.tolist()
