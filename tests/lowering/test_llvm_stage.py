"""Text at the llvm stage parses back and runs, and text that LLVM would die of is refused."""

import numpy as np
import pytest
from tile_harness import lower, module_text

from tolk_mlir.driver.text import parse_module, print_module
from tolk_mlir.driver.verify import verify
from tolk_mlir.lowering import cpu
from tolk_mlir.outcome import CauseAt
from tolk_mlir.runtime import get_device
from tolk_mlir.targets import get_target

HOST = get_target("host")
KERNEL = module_text(
    {"x": "in f32[n]", "y": "out f32[n]"},
    "grid (g < (n + 7) floordiv 8) dims (t = [vector 8])",
    """%v = tile.load %x[(8*g + t + 3) mod n] where (8*g + t < n) : f32<t>
    %floor = tile.constant -inf : f32
    %kept = tile.apply max %v, %floor : f32<t>
    %root = tile.apply sqrt %kept : f32<t>
    %sine = tile.apply sin %root : f32<t>
    tile.prefetch %x[8*g + 64]
    tile.store %sine to %y[8*g + t] where (8*g + t < n)""",
)


def build(text):
    module = parse_module(text)
    verify(module)
    return cpu.build_program(module, HOST)


@pytest.mark.parametrize("generic", [False, True])
def test_text_parses_back_to_the_same_code(generic):
    module = lower(KERNEL)
    program = build(print_module(module, generic=generic))
    assert program.kernels == cpu.build_program(module, HOST).kernels
    x = np.arange(21, dtype=np.float32) ** 2
    np.testing.assert_allclose(
        get_device("cpu").load(program)(x)[0], np.sin(np.roll(range(21), -3)), atol=3e-7
    )


@pytest.mark.parametrize(
    "old, new, message",
    [
        ('"llvm.sqrt"', '"llvm.nvvm.sqrt.rn.f"', "not available"),
        ('"llvm.sqrt"', '"llvm.fma"', "signature"),
        ('llvm.fcmp "', 'llvm.fcmp "oeq float 0.0, 0.0\\0A;', "no LLVM keyword"),
        ("llvm.return\n", 'llvm.inline_asm "nonsense", "" : () -> ()\nllvm.return\n', "for a GPU"),
        ("kernel.sizes", "kernel.other", "needs a kernel.sizes"),
        ("names<(n)>", "names<(m)>", "no symbol"),
    ],
)
def test_bad_text_is_refused(old, new, message):
    text = print_module(lower(KERNEL))
    assert old in text
    with pytest.raises(CauseAt, match=message):
        build(text.replace(old, new))


@pytest.mark.parametrize(
    "dims, message",
    [
        ("i = [vector 4], j = [vector 4]", "vector digit"),
        ("i = [lane 32], j = [vector 4]", "lane or warp"),
        ("i = [register 100000000], j = [vector 4]", "registers"),
        ("i = [register 1], j = [vector 1048576]", "lanes"),
    ],
)
def test_impossible_tiles_are_refused(dims, message):
    body = "%v = tile.index i + j : i64<i, j>\n tile.store %v to %y[4*i + j]"
    with pytest.raises(CauseAt, match=message):
        lower(module_text({"y": "out i64[128]"}, f"dims ({dims})", body))
