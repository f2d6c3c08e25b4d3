"""Decode an entry, once, into blocks of closures. Raises `Refusal`, naming the instruction."""

from __future__ import annotations

from dataclasses import dataclass, field

from tolk_mlir.runtime.sim import flow
from tolk_mlir.runtime.sim.decoding import Decoder, Gate, Opcode, Source, Step, look_up
from tolk_mlir.runtime.sim.hazards import Refusal
from tolk_mlir.runtime.sim.instructions import floats, integers, warpgroups
from tolk_mlir.runtime.sim.numbers import Array
from tolk_mlir.runtime.sim.state import Lanes, State
from tolk_mlir.runtime.sim.syntax import RETURN, Entry, Instruction, Register, parse, registers_of


@dataclass
class Block:
    """Straight-line code. Threads wait only at its start."""

    last: Instruction
    steps: list[tuple[Step, Instruction]] = field(default_factory=list)
    gates: list[tuple[Gate, Instruction]] = field(default_factory=list)
    together: int = 0
    """How many warps must run it as one."""
    condition: Source | None = None
    """Which threads take the branch or return at its end; the rest go to `following`."""
    selector: Source | None = None
    targets: list[int] = field(default_factory=list)
    following: int | None = None


class DecodedKernel:
    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.decoder = Decoder(entry)
        self._current = entry.instructions[0]
        try:
            self.blocks = self._decode()
        except (Refusal, ValueError, IndexError, OverflowError) as error:
            reason = error if isinstance(error, Refusal) else "its operands are malformed"
            raise Refusal(f"kernel {entry.name}, {self._current}: {reason}") from None

    def _opcode(self, instruction: Instruction) -> Opcode | None:
        self._current = instruction
        if instruction.targets or instruction.opcode in flow.ENDS:
            return None
        opcode = look_up(instruction.opcode)[0]
        if opcode.since > int(self.entry.target.strip("sm_af")):
            raise Refusal(f"it needs sm_{opcode.since}")
        return opcode

    def _decode(self) -> list[Block]:
        code = self.entry.instructions
        opcodes = [self._opcode(instruction) for instruction in code]
        cuts = {at + 1 for at, opcode in enumerate(opcodes) if opcode and opcode.after}
        cuts |= {at for at, opcode in enumerate(opcodes) if opcode and opcode.before}
        spans = flow.ordered_blocks(code, cuts)
        number = {span.start: position for position, span in enumerate(spans)}
        self.start = number[0]
        private = _private_writes(code, spans)
        watch = warpgroups.accumulator_watch(code)
        blocks = []
        for span in spans:
            block = Block(code[span[-1]])
            if span.start and (previous := opcodes[span.start - 1]) and previous.after:
                block.gates.append((previous.after, code[span.start - 1]))
            for at in span:
                self._current = instruction = code[at]
                if not (opcode := opcodes[at]):
                    continue
                if opcode.together > block.together and instruction.guard is None:
                    block.together = opcode.together
                    block.gates.append((_converged(block.together), instruction))
                if opcode.before:
                    block.gates.insert(0, (opcode.before(self.decoder, instruction), instruction))
                step = watch(instruction, self._step(instruction, opcode, private=at in private))
                if instruction.guard:
                    step = _guarded(self.decoder.source(instruction.guard, "pred"), step)
                block.steps.append((step, instruction))
            block.targets = [number.get(target, -1) for target in block.last.targets]
            if span.stop in number and (opcodes[span[-1]] or block.last.guard):
                block.following = number[span.stop]
            if not opcodes[span[-1]] and block.last.guard:
                block.condition = self.decoder.source(block.last.guard, "pred")
            if block.last.opcode.startswith(("brx", RETURN)):
                block.selector = self.decoder.source(block.last.operands[0], "u32")
            blocks.append(block)
        return blocks

    def _step(self, instruction: Instruction, opcode: Opcode, *, private: bool) -> Step:
        found = look_up(instruction.opcode)[1]
        if not opcode.pure:
            step: Step = opcode.build(self.decoder, instruction, *found)
            return step
        if instruction.opcode.startswith("mov") and any(
            isinstance(item, list) for item in instruction.operands
        ):
            return integers.move_vector(self.decoder, instruction, found.result)
        if isinstance(instruction.operands[0], list):
            return floats.set_two_predicates(self.decoder, instruction, found)
        return self.decoder.pure(instruction, found, private=private)


def load(ptx: str) -> dict[str, DecodedKernel]:
    return {name: DecodedKernel(entry) for name, entry in parse(ptx).items()}


def _private_writes(code: list[Instruction], spans: list[range]) -> set[int]:
    """The instructions that first mention a register, by writing it, which no other block mentions."""
    first: dict[int, tuple[int, range]] = {}
    spoiled = set()
    for span in spans:
        for at in span:
            instruction = code[at]
            guard = [instruction.guard] if instruction.guard else []
            for position, operand in enumerate([*instruction.operands, *guard]):
                for register in (operand,) if isinstance(operand, Register) else registers_of(operand):
                    seen_at, seen_in = first.setdefault(register.slot, (at, span))
                    if seen_in is not span or (seen_at == at and (position or guard)):
                        spoiled.add(register.slot)
    return {at for slot, (at, _) in first.items() if code[at].operands and slot not in spoiled}


def _guarded(guard: Source, step: Step) -> Step:
    def guarded(state: State, lanes: Lanes) -> None:
        holds = guard(state)
        if len(holds) > 1:
            chosen = Lanes(lanes.mask & holds, state.living)
            if chosen.count:
                step(state, chosen)
        elif holds[0]:
            step(state, lanes)

    return guarded


def _converged(warps: int) -> Gate:
    def gate(state: State, waiting: Array) -> Array:
        absent = state.alive & ~waiting
        if not absent.any() or state.width % (32 * warps):
            return waiting
        return waiting & ~absent.reshape(-1, 32 * warps).any(1).repeat(32 * warps)

    return gate
