"""Small programs written by hand, so that the device is tested apart from the compiler."""

import numpy as np

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import Index, ceil_div
from tolk_mlir.artifact.program import Buffer, Kernel, Launch, Program, Storage, TensorMap

N, ZERO, ONE = Index.var("n"), Index.of(0), Index.of(1)


def kernel(name, body, *, target="sm_80", scratch=0, threads=32, maps=()):
    """A kernel of three buffers and the size n. Threads below n run `body`, with %i their number."""
    extra = "".join(f", .param .align 64 .b8 map{at}[128]" for at in range(len(maps)))
    text = f""".version 8.8
.target {target}
.address_size 64
.extern .shared .align 1024 .b8 tile[];
.visible .entry {name}(
    .param .u64 a, .param .u64 b, .param .u64 c, .param .u64 count, .param .u64 error{extra})
{{
    .reg .pred %p; .reg .b16 %h<3>; .reg .b32 %r<4>; .reg .b64 %a, %b, %c, %n, %i, %d;
    ld.param.u64 %a, [a]; ld.param.u64 %b, [b]; ld.param.u64 %c, [c]; ld.param.u64 %n, [count];
    mov.u32 %r0, %ctaid.x; mov.u32 %r1, %tid.x; mad.lo.u32 %r0, %r0, 32, %r1; cvt.u64.u32 %i, %r0;
    setp.ge.u64 %p, %i, %n; @%p ret;
    {body}
    ret;
}}
"""
    return Kernel(name, text.encode(), ("n",), ceil_div(N, 32), threads, Index.of(scratch), N, N, maps)


# It refuses buffers that are not aligned to 16 bytes, as a kernel with vector accesses would.
ADD = """
    or.b64 %d, %a, %b; or.b64 %d, %d, %c; and.b64 %d, %d, 15; setp.ne.u64 %p, %d, 0; @%p trap;
    mad.lo.u64 %a, %i, 2, %a; mad.lo.u64 %b, %i, 2, %b; mad.lo.u64 %c, %i, 2, %c;
    ld.global.b16 %h0, [%a]; ld.global.b16 %h1, [%b]; mov.b16 %h2, 0x3F80; fma.rn.bf16 %h2, %h0, %h2, %h1;
    st.global.b16 [%c], %h2;
"""
GATHER = """
    mad.lo.u64 %b, %i, 4, %b; mad.lo.u64 %c, %i, 4, %c; ld.global.s32 %d, [%b]; setp.ge.u64 %p, %d, %n;
    mad.lo.u64 %a, %d, 4, %a; ld.param.u64 %d, [error];
    @%p st.global.b32 [%d], 1; @%p ret;
    ld.global.b32 %r2, [%a]; st.global.b32 [%c], %r2;
"""


def program(buffers, kernels, launches, arena=ZERO, constants=None, target="sm_80"):
    results = tuple(at for at, buffer in enumerate(buffers) if buffer.storage is Storage.OUTPUT)
    launches = tuple(Launch(0, used, Index.of(repeat)) for used, repeat in launches)
    return Program("example", target, tuple(buffers), results, kernels, launches, arena, (), constants or {})


def vectors(dtype, *kinds):
    return [Buffer(f"x{at}", dtype, (N,), kind) for at, kind in enumerate(kinds)]


def binary(body=ADD, dtype=DType.BF16, **options):
    buffers = vectors(dtype, Storage.INPUT, Storage.INPUT, Storage.OUTPUT)
    return program(buffers, (kernel("binary", body, **options),), [((0, 1, 2), 1)])


def gather():
    return binary(GATHER, DType.I32)


def add_twice_in_place():
    """x += y; x += y"""
    return program(
        vectors(DType.BF16, Storage.UPDATED, Storage.INPUT), (kernel("add", ADD),), [((0, 1, 0), 2)]
    )


def chain():
    """x + 5 y + 1 in six launches, through two temporaries and a constant, for up to 64 elements."""
    buffers = [
        *vectors(DType.BF16, Storage.INPUT, Storage.INPUT, Storage.OUTPUT),
        Buffer("first", DType.BF16, (N,), Storage.TEMPORARY, ZERO),
        Buffer("second", DType.BF16, (N,), Storage.TEMPORARY, Index.of(128)),
        Buffer("ones", DType.BF16, (Index.of(64),), Storage.CONSTANT),
    ]
    launches = [((0, 1, 3), 1), ((3, 5, 4), 1), ((4, 1, 4), 3), ((4, 1, 2), 1)]
    return program(
        buffers, (kernel("add", ADD),), launches, Index.of(256), {"ones": np.ones(64, DType.BF16.numpy)}
    )


def copy_by_tensor_map():
    """The first input, fetched by the copy engine, for n = 32. No swizzle moves the first row."""
    body = """
        mov.u32 %r2, tile; setp.eq.u32 %p, %r1, 0; mov.b64 %d, map0; cvta.param.u64 %d, %d; mov.u32 %r3, 0;
        @%p mbarrier.init.shared::cta.b64 [%r2+1024], 1; fence.proxy.async; bar.sync 0;
        @%p mbarrier.arrive.expect_tx.shared::cta.b64 _, [%r2+1024], 128;
        @%p cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes
            [%r2], [%d, {%r3, %r3, %r3}], [%r2+1024];
        again: mbarrier.try_wait.parity.shared::cta.b64 %p, [%r2+1024], 0; @!%p bra again;
        mad.lo.u32 %r2, %r1, 4, %r2; ld.shared.b32 %r2, [%r2];
        mad.lo.u64 %c, %i, 4, %c; st.global.b32 [%c], %r2;
    """
    described = TensorMap(0, 4, (N, ONE, ONE), (N * 4, N * 4), (32, 1, 1), 128)
    kernels = (kernel("fetch", body, target="sm_90a", scratch=2048, maps=(described,)),)
    buffers = vectors(DType.I32, Storage.INPUT, Storage.OUTPUT)
    return program(buffers, kernels, [((0, 0, 1), 1)], target="sm_90a")
