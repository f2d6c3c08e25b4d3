"""Every setting of the compiler, and the means for a plugin to declare its own.

    UNROLL = settings.integer("MY_UNROLL", 4, reach=settings.Reach.OUTPUT)
    with settings.context(NOOPT=True, MY_UNROLL=8): ...

A setting's environment variable is read when it is declared, and one that cannot be read raises `ValueError`.
Passes read none of these: the default pipeline turns them into pass options.
"""

from __future__ import annotations

from tolk_mlir.support import grammar
from tolk_mlir.support.cores import usable_cores
from tolk_mlir.support.setting import (
    Options,
    Reach,
    Setting,
    SettingError,
    Shaping,
    Thread,
    adopt,
    boolean,
    context,
    declared,
    device_env,
    device_scoped,
    integer,
    lookup,
    number,
    optional_integer,
    shaping,
    shaping_under,
    snapshot,
    string,
    strings,
)

__all__ = [
    "Reach",
    "Setting",
    "SettingError",
    "Shaping",
    "Thread",
    "adopt",
    "boolean",
    "context",
    "declared",
    "device_env",
    "device_scoped",
    "integer",
    "lookup",
    "number",
    "optional_integer",
    "shaping",
    "shaping_under",
    "snapshot",
    "string",
    "strings",
]


def _output(text: str, *, device_scoped: bool = True, shared_name: bool = False) -> Options:
    return Options(reach=Reach.OUTPUT, help=text, device_scoped=device_scoped, shared_name=shared_name)


def _process(text: str, *, shared_name: bool = False) -> Options:
    return Options(reach=Reach.PROCESS, help=text, shared_name=shared_name)


_FLOATS = ("float16", "bfloat16", "float32", "float64")
_INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))

# The graph.
DEFAULT_FLOAT = string(
    "DEFAULT_FLOAT",
    "float32",
    choices=_FLOATS,
    **_output(
        "The type of a Python float or list of floats that nothing else gives a type", device_scoped=False
    ),
)
DEFAULT_INT = string(
    "DEFAULT_INT",
    "int32",
    choices=_INTEGERS,
    **_output(
        "The type of a Python integer or list of integers that nothing else gives a type", device_scoped=False
    ),
)
EMULATED_DTYPES = strings(
    "EMULATED_DTYPES",
    **_output("Comma-separated dtypes to compute with other types, as if the target lacked them"),
)
SPLIT_REDUCEOP = boolean(
    "SPLIT_REDUCEOP", True, **_output("Splits a large reduction with few outputs into two kernels")
)
REDUCEOP_SPLIT_THRESHOLD = integer(
    "REDUCEOP_SPLIT_THRESHOLD",
    32768,
    **_output("The least ratio of input to output elements at which a reduction is split"),
)
REDUCEOP_SPLIT_SIZE = integer(
    "REDUCEOP_SPLIT_SIZE",
    22,
    minimum=0,
    maximum=63,
    **_output("The first kernel of a split reduction writes at most 2**n elements"),
)
NO_MEMORY_PLANNER = boolean("NO_MEMORY_PLANNER", False, **_output("Temporaries never share memory"))
MAX_KERNEL_BUFFERS = integer(
    "MAX_KERNEL_BUFFERS", 0, minimum=0, **_output("The most buffers in one kernel; 0 is the device's limit")
)

# Schedules.
NOOPT = boolean(
    "NOOPT",
    False,
    **_output("Skips the heuristics; written schedules still apply, and GPU output axes still form the grid"),
)
MV = boolean("MV", True, **_output("The heuristics' matrix-vector layout", shared_name=True))
STAGE = boolean(
    "STAGE",
    True,
    **_output("Stages operands: in shared memory for tensor cores, in a panel on the host", shared_name=True),
)
TC = integer(
    "TC",
    1,
    minimum=0,
    maximum=2,
    **_output("0 no tensor cores; 1 use them; 2 tile for them but emit plain arithmetic", shared_name=True),
)
TC_SELECT = integer(
    "TC_SELECT",
    -1,
    minimum=-1,
    **_output("-1 takes the first tensor core of the target that fits; n takes only the n-th"),
)
TC_OPT = integer(
    "TC_OPT", 2, **_output("0 and 1 use a tensor core only where its dimensions divide the kernel's; 2 pads")
)
TC_MIN_GLOBALS = integer(
    "TC_MIN_GLOBALS", 0, **_output("The N axis is not widened if that leaves fewer workgroups than this")
)
ALLOW_TF32 = boolean(
    "ALLOW_TF32",
    False,
    **_output("Lets f32 contractions use TF32 cores, which round operands to 10 mantissa bits"),
)

# The search.
BEAM = integer("BEAM", 0, **_output("The width of the schedule search; 0 uses the heuristics"))
JITBEAM = optional_integer(
    "JITBEAM",
    None,
    **_output("The width for `jit` and the PyTorch back end; unset, it follows BEAM"),
)
BEAM_PADTO = boolean(
    "BEAM_PADTO", False, **_output("Adds padding an axis to whole tiles to the search's moves")
)
BEAM_UOPS_MAX = integer(
    "BEAM_UOPS_MAX",
    3000,
    **_output("Drops a candidate with this many instructions or more; none if 0 or less"),
)
BEAM_UPCAST_MAX = integer(
    "BEAM_UPCAST_MAX",
    256,
    **_output("The most registers in a candidate's tile, beyond one tensor-core instruction"),
)
BEAM_LOCAL_MAX = integer("BEAM_LOCAL_MAX", 1024, **_output("The most threads in a candidate's workgroup"))
BEAM_MIN_PROGRESS = number(
    "BEAM_MIN_PROGRESS",
    0.01,
    **_output("The search stops after a round that saves fewer microseconds than this"),
)
BEAM_ESTIMATE = boolean(
    "BEAM_ESTIMATE", True, **_output("Times a launch of over 65,536 workgroups on fewer, and scales the time")
)

# Code.
TRANSCENDENTAL = integer(
    "TRANSCENDENTAL",
    1,
    **_output("From 2, every math function is our polynomial; below, only those the target lacks"),
)
DMC = boolean(
    "DMC", False, **_output("On, neighbouring loads and stores are not merged into vector accesses")
)
DISABLE_FAST_IDIV = boolean(
    "DISABLE_FAST_IDIV",
    True,
    **_output("Off, our own pass turns division by a constant into a multiply and a shift"),
)
TUPLE_ORDER = boolean(
    "TUPLE_ORDER",
    True,
    **_output("Ops of equal priority are ordered by structure; off, they keep their order"),
)

# What is printed and checked.
DEBUG = integer(
    "DEBUG",
    0,
    **_process(
        "1 summaries, 2 a line per kernel run, 3 schedules, 4 LLVM IR, 5 kernel IR, 6 tile IR, 7 assembly",
        shared_name=True,
    ),
)
NO_COLOR = Setting(
    "NO_COLOR", False, grammar.PRESENCE, **_process("Plain text; on for any text but the empty one and 0")
)
SPEC = integer(
    "SPEC",
    1,
    **_process("Verifies the IR between stages; from 2, after every pass; 0 never", shared_name=True),
)
CHECK_OOB = boolean(
    "CHECK_OOB",
    False,
    **_process("Verification also proves that every access is in bounds; unproved is an error"),
)
DISALLOW_BROADCAST = boolean(
    "DISALLOW_BROADCAST",
    False,
    **_process("An elementwise op on different shapes raises, even on a warm cache"),
)
REWRITE_STACK_LIMIT = integer(
    "REWRITE_STACK_LIMIT",
    250000,
    minimum=1,
    **_process("Bounds a rewrite's work list, so that looping patterns end in an error"),
)
DEBUG_LINEARIZE = boolean(
    "DEBUG_LINEARIZE",
    False,
    **_process("Prints each op that the ordering pass places: position, op, loops, priority"),
)
DBGTV = string("DBGTV", "", **_process("When not empty, prints the program that fails verification"))
BEAM_STRICT_MODE = boolean(
    "BEAM_STRICT_MODE",
    False,
    **_process("`outcome.protect` treats a failure that nobody recognised as fatal"),
)
BEAM_LOG_SURPASS_MAX = boolean(
    "BEAM_LOG_SURPASS_MAX", False, **_process("Prints the candidates that the three BEAM limits drop")
)
BEAM_DEBUG = integer(
    "BEAM_DEBUG",
    0,
    **_process("1 prints each searched kernel, failed timings and the result; 2 every timing"),
)

# Resources.
PARALLEL = integer(
    "PARALLEL",
    usable_cores(),
    minimum=0,
    **_process(
        "Processes that compile a large program, or search; under 2, the caller alone", shared_name=True
    ),
)
THREADS = integer("THREADS", usable_cores(), minimum=1, **_process("Threads that run CPU kernels"))
CC = string("CC", "clang", **_process("Links an exported shared library; `cc` does if the default is absent"))

# Caches.
CACHELEVEL = integer("CACHELEVEL", 2, **_process("The disk cache is on when positive"))
CACHESIZE = integer("CACHESIZE", 5 << 30, minimum=0, **_process("The most bytes on disk; 0 is no bound"))
CCACHE = boolean("CCACHE", True, **_process("Keeps compiled programs on disk"))
SCACHE = integer(
    "SCACHE",
    2,
    **_process("Fused and planned graphs are cached: 0 nowhere, 1 in memory, 2 or more on disk too"),
)
IGNORE_BEAM_CACHE = boolean(
    "IGNORE_BEAM_CACHE", False, **_process("Searches again, and still stores the result")
)
ASSERT_COMPILE = boolean(
    "ASSERT_COMPILE", False, **_process("Raises where code that is not in the cache would be compiled")
)
