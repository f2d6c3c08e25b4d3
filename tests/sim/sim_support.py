"""Run PTX text in the simulator."""

import re

import numpy as np

from tolk_mlir.runtime.sim import kernel, machine
from tolk_mlir.runtime.sim.memory import Memory


def run(ptx, arguments, grid=1, threads=32, shared=0, **options):
    """Arrays are passed by address. A function is given the memory, and returns a list of arguments."""
    (decoded,) = kernel.load(ptx).values()
    memory, values = Memory(), []
    for position, argument in enumerate(arguments):
        if isinstance(argument, np.ndarray):
            values.append(memory.map(f"argument {position}", argument))
        else:
            values += argument(memory) if callable(argument) else [argument]
    machine.launch(decoded, memory, values, grid, threads, shared, **options)


def program(body, target="sm_80", directives="", declarations=""):
    """A kernel of two pointers, %in and %out. %t is the thread, %w its word in `tile`, %i and %o those in the
    arrays."""
    return f"""
.version 8.8
.target {target}
.address_size 64
{declarations}
.visible .entry example(.param .u64 first, .param .u64 second) {directives}
{{
    .reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<32>, %t, %w, %base; .reg .b64 %d<8>, %in, %out, %i, %o;
    .shared .align 1024 .b8 tile[8192];
    ld.param.u64 %in, [first]; ld.param.u64 %out, [second];
    mov.u32 %t, %tid.x; mov.u32 %base, tile; mad.lo.u32 %w, %t, 4, %base;
    mad.wide.u32 %i, %t, 4, %in; mad.wide.u32 %o, %t, 4, %out;
    {body}
    ret;
}}
"""


def deletions(ptx, pattern):
    """`ptx` without each instruction that matches, in turn. A deleted `try_wait` says yes at once."""
    for match in re.finditer(rf"(?:@!?%\w+\s+)?\b(?:{pattern})[^;]*;", ptx):
        waits = re.search(r"try_wait\S*\s+([%\w]+)", match[0])
        yield ptx[: match.start()] + (f"mov.pred {waits[1]}, 1;" if waits else "") + ptx[match.end() :]
