"""Compiles one hand-written tile function."""

from xdsl.context import Context

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.driver.text import parse_module
from tolk_mlir.driver.verify import verify
from tolk_mlir.lowering import cpu
from tolk_mlir.lowering.tile_to_llvm import TileToLLVMPass
from tolk_mlir.runtime import get_device
from tolk_mlir.targets import get_target

RUNNABLE = [
    name
    for name in ("host", "x86-64", "x86-64-v3")
    if get_target(name).features <= get_target("host").features
]


def type_of(array):
    return f"{DType.of(array.dtype)}{list(array.shape)}"


def module_text(buffers, header, body):
    """`buffers` maps a name to its type, such as `in f32[8]`. The `out` ones are the results."""
    types = {name: type_.split(" ", 1) for name, type_ in buffers.items()}
    results = [name for name, (access, _) in types.items() if access == "out"]
    arguments = ", ".join(f"%{name}: {types[name][1]}" for name in types if name not in results)
    allocations = "\n".join(f"%{name} = kernel.alloc : {types[name][1]}" for name in results)
    return f"""
    kernel.program @main({arguments}) {{
      {allocations}
      kernel.launch @kernel({", ".join(f"%{name}" for name in buffers)})
      kernel.return {", ".join(f"%{name}" for name in results)}
    }}
    tile.func @kernel({", ".join(f"%{name}: {type_}" for name, type_ in buffers.items())}) {header} {{
      {body}
    }}"""


def lower(text, target="host", **options):
    module = parse_module(text)
    verify(module)
    TileToLLVMPass(target, **options).apply(Context(), module)
    return module


def load(text, target="host", **options):
    return get_device("cpu").load(cpu.build_program(lower(text, target, **options), get_target(target)))
