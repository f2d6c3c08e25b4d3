"""Our bodies for xDSL's primitives against its own."""

from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
from xdsl.dialects import arith, builtin, cf, llvm
from xdsl.ir import Block, Region
from xdsl.utils.exceptions import VerifyException

import tolk_mlir as tk
from tolk_mlir import settings
from tolk_mlir.dialects import shortcuts, tile
from tolk_mlir.dialects.attributes import WordAttr
from tolk_mlir.driver.text import parse_module

SOURCE = (Path(__file__).parents[2] / "examples/attention.mlir").read_text()


@contextmanager
def plain_xdsl():
    """Hashes stay, as live tables hold IR."""
    with ExitStack() as stack:
        for (kind, name), original in shortcuts.ORIGINALS.items():
            if name != "__hash__":
                stack.enter_context(mock.patch.object(kind, name, original))
        yield


def alike(observe):
    with plain_xdsl():
        expected = observe()
    assert observe() == expected


def links(module):
    """Every walk, neighbour and list of uses, by the ops' numbers."""
    number = {op: n for n, op in enumerate(module.walk())}.get
    orders = product([False, True], repeat=2)
    return [list(map(number, module.walk(reverse=a, region_first=b))) for a, b in orders], [
        (
            number(op.prev_op),
            number(op.next_op),
            [number(value.owner) for value in op.operands[:]],
            [[(number(use.operation), use.index) for use in value.uses] for value in op.results],
            [number(block.first_op) for block in op.successors],
            list(op.properties),
        )
        for op in module.walk()
    ]


def test_each_stage_is_the_same():
    with settings.context(SPEC=2):
        lowered = tk.compile(SOURCE)
    alike(lambda: [(str(module), links(module)) for module in map(lowered.at, ["kernel", "tile", "llvm"])])


def test_edits_defaults_and_slices():
    def observe():
        entry, last = Block(arg_types=[builtin.i32] * 2), Block(arg_types=[builtin.i32])
        a, b = entry.args
        first = arith.AddiOp.create(operands=[a, a], result_types=[builtin.i32])
        second = llvm.AddOp(first.result, a)
        entry.add_ops([first, second, cf.BranchOp(last, second)])
        second.operands = [b, first.result]
        first.operands[0] = b
        with pytest.raises(ValueError, match="already attached"):
            entry.add_op(first)
        module = builtin.ModuleOp(Region([entry, last]))
        uses = [[use.index for use in each.uses] for each in (a, b, last)]
        seen = [op.name for op in entry.ops if op is not first or op.detach() is None]
        return links(module), uses, seen, first.properties, first.operands[1:].types, first.results[:1].types

    alike(observe)


@pytest.mark.parametrize(
    "damage",
    [
        lambda op: op.properties.pop("offset"),
        lambda op: op.properties.update(offset=WordAttr.new("x")),
        lambda op: op.properties.update(other=WordAttr.new("x")),
        lambda op: setattr(op, "operands", op.results),
        lambda op: setattr(op, "operands", ()),
        lambda op: op.add_region(Region()),
    ],
)
def test_a_form_that_has_passed_excuses_no_other(damage):
    module = parse_module(tk.compile(SOURCE).text("tile"))
    op = next(op for op in module.walk() if isinstance(op, tile.LoadOp))
    op.verify()
    damage(op)
    for _ in range(2):
        with pytest.raises(VerifyException):
            op.get_irdl_definition().verify(op)


def test_a_constraint_on_values_is_checked_each_time():
    a, b = Block(arg_types=[builtin.i32, builtin.i64]).args
    arith.AddiOp(a, a).verify()
    with pytest.raises(VerifyException):
        arith.AddiOp(a, b).verify()
