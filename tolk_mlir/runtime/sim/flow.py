"""Cut a kernel into blocks, in an order that brings diverged threads back together.

The machine always runs the earliest block that has threads ready. So blocks are sorted topologically with
each loop kept in one piece: threads that leave a branch or a loop wait where the others will arrive.
"""

from __future__ import annotations

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from tolk_mlir.runtime.sim.hazards import Refusal
from tolk_mlir.runtime.sim.syntax import CALL, RETURN, Instruction

ENDS = ("ret", "exit")


def _successors(instructions: Sequence[Instruction], span: range) -> list[int]:
    last = instructions[span[-1]]
    if last.opcode in (CALL, RETURN):
        return [span.stop] if last.opcode == CALL else []
    leaves = last.guard is None and (last.targets or last.opcode in ENDS)
    return last.targets if leaves else [*last.targets, span.stop]


def ordered_blocks(instructions: Sequence[Instruction], cuts: set[int]) -> list[range]:
    """The spans of the reachable blocks, callees before callers. A block also starts at each of `cuts`."""
    starts = {0, len(instructions), *cuts}
    for position, instruction in enumerate(instructions):
        if instruction.targets or instruction.opcode in ENDS:
            starts.update((position + 1, *instruction.targets))
    spans = {start: range(start, stop) for start, stop in pairwise(sorted(starts))}
    edges = {start: _successors(instructions, span) for start, span in spans.items()}
    bodies: dict[int, list[range]] = {}
    callees: dict[int, set[int]] = {}
    pending = {0}
    while pending:
        function = pending.pop()
        bodies[function] = [spans[block] for block in _function_order(function, edges)]
        ends = [instructions[span[-1]] for span in bodies[function]]
        callees[function] = {last.targets[0] for last in ends if last.opcode == CALL}
        pending |= callees[function] - bodies.keys()
    try:
        return [span for function in TopologicalSorter(callees).static_order() for span in bodies[function]]
    except CycleError:
        raise Refusal("the simulator does not run recursive functions") from None


def _function_order(entry: int, edges: dict[int, list[int]]) -> list[int]:
    finished: list[int] = []
    sources: dict[int, list[int]] = {entry: []}
    stack = [(entry, iter(edges[entry]))]
    while stack:
        block, remaining = stack[-1]
        following = next(remaining, None)
        if following is None:
            finished.append(stack.pop()[0])
            continue
        if following not in sources:
            stack.append((following, iter(edges[following])))
        sources.setdefault(following, []).append(block)
    rank = {block: position for position, block in enumerate(reversed(finished))}

    headers: dict[int, list[int]] = {block: [] for block in rank}
    for header in rank:
        body: set[int] = set()
        pending = list(sources[header])
        while pending:
            block = pending.pop()
            if rank[block] > rank[header] and block not in body:
                body.add(block)
                headers[block].append(rank[header])
                pending += sources[block]
    return sorted(rank, key=lambda block: [*headers[block], rank[block]])
