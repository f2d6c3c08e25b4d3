"""Each report of the simulator, on a small kernel that is right until one piece is taken out."""

import numpy as np
import pytest
from sim_support import program, run

from tolk_mlir.runtime.sim.counters import Counters
from tolk_mlir.runtime.sim.hazards import Hazard, Kind, Refusal
from tolk_mlir.runtime.sim.tensor_maps import TensorMap


def execute(body, grid=1, threads=64, directives="", **options):
    source, result = np.arange(256, dtype=np.uint32), np.zeros(256, np.uint32)
    run(program(body, "sm_90a", directives), [source, result], grid, threads, **options)
    return result


def wait(address, parity):
    return f"{{ .reg .pred p; L: mbarrier.try_wait.parity.shared.b64 p, [{address}], {parity}; @!p bra L; }}"


OTHER_WARP = "xor.b32 %r1, %w, 128;"
FIRST = "setp.eq.u32 %p0, %t, 0; setp.lt.u32 %p1, %t, 32;"
SUMS = "{%r4, %r5, %r6, %r7}"
# The descriptor 64 is the start of `tile` with no offsets, so every core matrix is the same one.
WGMMA = f"""wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {SUMS}, 64, 64, 0, 1, 1, 0, 0;
    wgmma.commit_group.sync.aligned;"""
FILL = "st.shared.b32 [%w], 0; fence.proxy.async; bar.sync 0;"
WAIT = "wgmma.wait_group.sync.aligned 0;"

# What stands between < and > is needed.
CASES = {
    "read after write": (
        Kind.RACE,
        f"st.shared.b32 [%w], %t; <bar.sync 0;> {OTHER_WARP} ld.shared.b32 %r2, [%r1];",
    ),
    "write after read": (
        Kind.RACE,
        f"{FILL} {OTHER_WARP} ld.shared.b32 %r2, [%r1]; <bar.sync 0;> st.shared.b8 [%w+1], %t;",
    ),
    "write after write": (
        Kind.RACE,
        f"st.shared.b32 [%w], %t; <bar.sync 0;> {OTHER_WARP} st.shared.b32 [%r1], %t;",
    ),
    "lanes of one warp": (
        Kind.RACE,
        "st.shared.b32 [%w], %t; <bar.warp.sync -1;> xor.b32 %r1, %w, 4; ld.shared.b32 %r2, [%r1];",
    ),
    "one of several readers writes": (
        Kind.RACE,
        f"{FILL} and.b32 %r1, %w, -128; ld.shared.b32 %r2, [%r1]; <bar.warp.sync -1;>"
        "setp.eq.u32 %p0, %t, 31; @%p0 st.shared.b32 [%r1], 1;",
    ),
    "different values to one word": (
        Kind.RACE,
        "mov.u32 %r1, %t; <mov.u32 %r1, 1;> st.global.b32 [%out], %r1;",
    ),
    "global memory in a workgroup": (
        Kind.RACE,
        "st.global.b32 [%o], %t; <bar.sync 0;> xor.b64 %o, %o, 128; ld.global.b32 %r1, [%o];",
    ),
    "named barrier": (
        Kind.RACE,
        f"{FIRST} @%p1 st.shared.b32 [%w], %t; <@%p1 bar.arrive 1, 64; @!%p1 bar.sync 1, 64;>"
        "@!%p1 ld.shared.b32 %r1, [%w+-128];",
    ),
    "unwritten shared memory": (
        Kind.UNWRITTEN,
        "st.shared.b16 [%w], 0; <st.shared.b16 [%w+2], 0;> ld.shared.b32 %r1, [%w];",
    ),
    "unwritten local memory": (
        Kind.UNWRITTEN,
        ".local .b32 own[2]; <st.local.b32 [own+4], 0;> ld.local.b32 %r1, [own+4];",
    ),
    "copy in flight": (
        Kind.IN_FLIGHT,
        "cp.async.ca.shared.global [%w], [%i], 4; cp.async.commit_group; <cp.async.commit_group;>"
        "cp.async.wait_group 1; ld.shared.b32 %r1, [%w];",
    ),
    "another thread's copy": (
        Kind.RACE,
        f"cp.async.ca.shared.global [%w], [%i], 4; bar.sync 0; cp.async.wait_all; <bar.sync 0;> {OTHER_WARP}"
        "ld.shared.b32 %r2, [%r1];",
    ),
    "copy that arrives on an mbarrier": (
        Kind.IN_FLIGHT,
        f"{FIRST} @%p0 mbarrier.init.shared.b64 [tile+512], 64; bar.sync 0;"
        "cp.async.ca.shared.global [%w], [%i], 4;"
        f"cp.async.mbarrier.arrive.noinc.shared.b64 [tile+512]; bar.sync 0; <{wait('tile+512', 0)}>"
        f"{OTHER_WARP} ld.shared.b32 %r2, [%r1];",
    ),
    "past a buffer": (Kind.OUT_OF_BOUNDS, "<sub.s64 %i, %i, 4;> ld.global.b32 %r1, [%i+772];"),
    "widened load": (
        Kind.OUT_OF_BOUNDS,
        '.local .align 16 .b32 own[3]; st.local.b32 [own+8], 0; <.pragma "used_bytes_mask 0xf00";>'
        f"ld.local.v4.b32 {SUMS}, [own];",
    ),
    "before a buffer": (Kind.OUT_OF_BOUNDS, "<add.s64 %o, %o, 4;> st.b32 [%o+-4], 0;"),
    "past shared memory": (Kind.OUT_OF_BOUNDS, "<sub.s32 %w, %w, 4;> st.shared.b32 [%w+7940], 0;"),
    "misaligned vector": (Kind.MISALIGNED, "<and.b64 %i, %i, -8;> ld.global.v2.b32 {%r1, %r2}, [%i];"),
    "barrier that too few reach": (Kind.DEADLOCK, f"{FIRST} @%p1 bar.sync 1, 64; <@!%p1 bar.arrive 1, 64;>"),
    "half a warp in a shuffle": (
        Kind.DIVERGENCE,
        "setp.lt.u32 %p0, %t, 16; <mov.pred %p0, 1;> @%p0 shfl.sync.bfly.b32 %r1, %t, 1, 31, -1;",
    ),
    "mbarrier before its initialisation": (
        Kind.RACE,
        f"{FIRST} @%p0 mbarrier.init.shared.b64 [tile], 64; <bar.sync 0;>"
        "mbarrier.arrive.shared.b64 _, [tile];",
    ),
    "phase that may be missed": (
        Kind.BARRIER_PHASE,
        f"{FIRST} @%p0 mbarrier.init.shared.b64 [tile], 1; bar.sync 0;"
        "@%p0 mbarrier.arrive.shared.b64 _, [tile];"
        f"{wait('tile', 0)} <bar.sync 0;> @%p0 mbarrier.arrive.shared.b64 _, [tile];",
    ),
    "proxy fence": (
        Kind.PROXY_FENCE,
        f"st.shared.b32 [%w], 0; <fence.proxy.async;> bar.sync 0; wgmma.fence.sync.aligned; {WGMMA} {WAIT}",
    ),
    "accumulator read early": (
        Kind.ACCUMULATOR,
        f"{FILL} wgmma.fence.sync.aligned; {WGMMA} mov.b32 %r8, %r5; <{WAIT}> st.global.b32 [%o], %r8;",
    ),
    "accumulator changed without a fence": (
        Kind.ACCUMULATOR,
        f"{FILL} wgmma.fence.sync.aligned; add.f32 %r4, %t, %t; <wgmma.fence.sync.aligned;> {WGMMA} {WAIT}",
    ),
    "operand overwritten early": (
        Kind.IN_FLIGHT,
        f"{FILL} wgmma.fence.sync.aligned; {WGMMA} <{WAIT}> bar.sync 0; st.shared.b32 [%w], 1;",
    ),
}
# Run one warp at a time, a race may show as its effect instead.
EFFECTS = {Kind.RACE: {Kind.UNWRITTEN, Kind.IN_FLIGHT}, Kind.BARRIER_PHASE: {Kind.DEADLOCK}}


@pytest.mark.parametrize("seed", [None, 1, 2])
@pytest.mark.parametrize("name", CASES)
def test_reports(name, seed):
    kind, body = CASES[name]
    before, needed, after = body.replace(">", "<").split("<")
    threads = 128 if "wgmma" in body else 64
    execute(before + needed + after, threads=threads, seed=seed)
    with pytest.raises(Hazard, match=r"kernel example, line \d+, `") as caught:
        execute(before + after, threads=threads, seed=seed)
    assert caught.value.kind in {kind, *(EFFECTS.get(kind, ()) if seed else ())}


def test_a_race_names_both_instructions():
    with pytest.raises(
        Hazard, match=r"`ld.shared.b32 %r2.*lane 0 of warp 0.*lane 0 of warp 1.*`st.shared.b32"
    ):
        execute(f"st.shared.b32 [%w], %t; {OTHER_WARP} ld.shared.b32 %r2, [%r1];")


@pytest.mark.parametrize("grid", [2, 300])
@pytest.mark.parametrize("writer", ["first", "last"])
def test_no_barrier_orders_two_workgroups(grid, writer):
    body = f"""
        mov.u32 %r0, %ctaid.x; setp.eq.u32 %p0, %r0, {0 if writer == "first" else grid - 1};
        ld.global.b32 %r1, [%o]; bar.sync 0; @%p0 st.global.b32 [%o], %t;
    """
    with pytest.raises(Hazard, match="races"):
        execute(body, grid)


def test_atomics_do_not_race_and_the_seed_changes_their_order():
    body = "atom.global.add.u32 %r1, [%out+1020], 1; st.global.b32 [%o], %r1;"
    tickets = [execute(body, threads=128, seed=seed)[:128].tolist() for seed in (1, 1, 2, 3)]
    assert all(sorted(order) == list(range(128)) for order in tickets)
    assert tickets[0] == tickets[1] and len(set(map(tuple, tickets))) > 1


def test_a_barrier_does_not_wait_for_threads_that_have_ended():
    body = "st.shared.b32 [%w], %t; setp.ge.u32 %p0, %t, 40; @%p0 ret; bar.sync 0;"
    assert (
        execute(body + "ld.shared.b32 %r1, [%w+4]; st.global.b32 [%o], %r1;", threads=100, seed=1)[39] == 40
    )


CLUSTER = "barrier.cluster.arrive; barrier.cluster.wait;"


@pytest.mark.parametrize("seed", [None, 1])
def test_clusters_share_boxes_and_barriers(seed):
    """Each of two workgroups fetches one row for both, and stores both."""
    source, result = np.arange(64, dtype=np.uint32), np.zeros((4, 64), np.uint32)

    def tensor_map(memory):
        encoded = TensorMap(memory.map("rows", source), 4, (32, 2), (128,), (32, 1)).encode()
        return [memory.map("the map", np.frombuffer(encoded, np.uint8))]

    def launch(meet, part=CLUSTER):
        body = f"""
            {FIRST} mov.u32 %r0, %cluster_ctarank; mad.lo.u32 %r1, %r0, 128, %base;
            mov.u32 %r2, %ctaid.x;
            @%p0 mbarrier.init.shared.b64 [tile+512], 1;
            @%p0 mbarrier.init.shared.b64 [tile+520], 1; {meet}
            xor.b32 %r3, %r0, 1; mapa.shared::cluster.u32 %r3, %base, %r3;
            @%p0 mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%r3+512], 256;
            @%p0
              cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster
              [%r1], [%in, {{0, %r0}}], [tile+512], 3;
            {wait("tile+512", 0)}
            ld.shared.b32 %r4, [%w]; mad.wide.u32 %o, %r2, 256, %o; st.global.b32 [%o], %r4;
            @%p0 mbarrier.arrive.shared::cluster.b64 _, [%r3+520]; {part}
        """
        run(
            program(body, "sm_90a", ".explicitcluster .reqnctapercluster 2, 1, 1"),
            [tensor_map, result],
            4,
            64,
            seed=seed,
        )

    launch(CLUSTER)
    assert (result == source).all()
    with pytest.raises(Hazard):
        launch("bar.sync 0;")
    with pytest.raises(Hazard, match=r"a workgroup (may end|that has ended)"):
        launch(CLUSTER, part="")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("frobnicate.b32 %r1, %t;", "does not know `frobnicate.b32`"),
        ("add.wild.s32 %r1, %t, 1;", "does not know `add.wild.s32`"),
        ("ld.global.mmio.b32 %r1, [%i];", "does not know"),
        ("add.s64 %d1, %t, 1;", "not of type .s64"),
        ("add.s32 %r1, %t;", "2 sources"),
        ("st.global.b32 [%o];", "malformed"),
        ("mov.u32 %r1, %clock;", "%clock is not declared"),
        ("mov.u32 %r99, 1;", "not a register"),
        ("bra nowhere;", "no label"),
        ("call.uni missing, ();", "no function"),
        ("fence.proxy.async;", "needs sm_90"),
        (".tex .u64 picture;", "unknown declaration"),
    ],
)
def test_refusals(body, message):
    with pytest.raises(Refusal, match=message):
        run(program(body), [0, 0])


@pytest.mark.parametrize(
    ("stride", "vector", "sectors", "conflicts"),
    [
        (4, 1, 4, 0),
        (0, 1, 1, 0),
        (8, 1, 8, 1),
        (128, 1, 32, 31),
        (132, 1, 32, 0),
        (16, 4, 16, 0),
        (128, 4, 32, 28),
    ],
)
def test_sectors_and_bank_conflicts(stride, vector, sectors, conflicts):
    form, registers = ("b32", "%r1") if vector == 1 else ("v4.b32", SUMS)
    body = f"""
        mad.wide.u32 %i, %t, {stride}, %in; mad.lo.u32 %w, %t, {stride}, %base;
        ld.global.{form} {registers}, [%i]; st.shared.{form} [%w], {registers};
    """
    counters = Counters()
    run(program(body), [np.zeros(2048, np.uint32), 0], grid=3, counters=counters)
    assert (counters.sectors_per_request, counters.bank_conflicts) == (sectors, 3 * conflicts)
