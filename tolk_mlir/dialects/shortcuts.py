"""Faster bodies for the few xDSL primitives in which a compile spends much of its time.

Each does just what xDSL's own does, for any dialect, and `tests/dialects/test_shortcuts.py` compares them.
They know its private fields, which is why `pyproject.toml` allows only one minor version of xDSL.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import cache
from operator import attrgetter
from typing import Any

from xdsl.dialects.builtin import UNKNOWN_LOC
from xdsl.ir import Attribute, Block, Operation, OpResult, SSAValue, Use, core
from xdsl.irdl import BaseAttr, IRDLOperation, OpDef, OptionalDef, RangeLengthConstraint, RangeOf, operations

ORIGINALS: dict[tuple[type, str], Any] = {}
"""What was replaced, by its class and name."""

_new = object.__new__
_item = tuple.__getitem__
_Values = core.SSAValues


def _initialize(
    self: Any,
    *,
    operands: Sequence[SSAValue] = (),
    result_types: Sequence[Attribute] = (),
    properties: Mapping[str, Attribute] = {},
    attributes: Mapping[str, Attribute] = {},
    location: Any = None,
    successors: Sequence[Block] = (),
    regions: Sequence[Any] = (),
) -> None:
    _set_operands(self, operands)
    results = []
    for index, type_ in enumerate(result_types):
        result = _new(OpResult)
        result._type, result.op, result.index = type_, self, index
        results.append(result)
    self.results = _Values(results)
    self.properties, self.attributes = dict(properties), dict(attributes)
    self.location = UNKNOWN_LOC if location is None else location
    if successors or self._successors:
        self.successors = successors
    self.regions = ()
    for region in regions:
        self.add_region(region)
    if _has_more_to_do(self.__class__):
        self.__post_init__()


@cache
def _has_more_to_do(kind: type[Operation]) -> bool:
    """xDSL's own `__post_init__` only checks the name, and fills in defaults."""
    if kind.__post_init__ is not IRDLOperation.__post_init__ or not issubclass(kind, IRDLOperation):
        return True
    definition = kind.get_irdl_definition()
    fields = (*definition.properties.values(), *definition.attributes.values())
    defaults = (each.default_value for each in fields if not isinstance(each, OptionalDef))
    return not kind.name or any(default is not None for default in defaults)


def _set_operands(self: Any, new: Sequence[SSAValue]) -> None:
    values, uses = _Values(new), []
    if self._operand_uses:
        for operand, use in zip(self._operands, self._operand_uses, strict=False):
            operand.remove_use(use)
    for index, operand in enumerate(values):
        use = _new(Use)
        use._operation, use._index, use._prev_use = self, index, None
        use._next_use = following = operand.first_use
        if following is not None:
            following._prev_use = use
        operand.first_use = use
        uses.append(use)
    self._operands, self._operand_uses = values, tuple(uses)


def _value_at(self: Any, index: Any) -> Any:
    return _Values(_item(self, index)) if type(index) is slice else _item(self, index)


def _operand_at(self: Any, index: Any) -> Any:
    return self._op._operands[index] if type(index) is slice else _item(self._op._operands, index)


_PARTS = {"OPERAND": "_operands", "RESULT": "results", "REGION": "regions", "SUCCESSOR": "_successors"}


def _single(self: Any, op: Any, kind: Any = None) -> Any:
    return _item(getattr(op, _PARTS[self.construct._name_]), self.idx)


_VALID_FORMS: set[Hashable] = set()


def _verify(self: OpDef, op: Any) -> None:
    """Where a definition asks only for classes and counts, one op with these classes stands for all."""
    form = (
        type(op),
        *[type(value._type) for value in op._operands],
        None,
        *[type(value._type) for value in op.results],
        *op.properties,
        *map(type, op.properties.values()),
        len(op.regions) + len(op._successors),
    )
    if form in _VALID_FORMS and self is op.get_irdl_definition():
        for trait in self.traits:
            trait.verify(op)
        return
    ORIGINALS[OpDef, "verify"](self, op)
    if _asks_only_for_classes(op.__class__) and self is op.get_irdl_definition():
        _VALID_FORMS.add(form)


@cache
def _asks_only_for_classes(kind: type[IRDLOperation]) -> bool:
    definition: Any = kind.get_irdl_definition()
    ranges = [each.constr for _, each in (*definition.operands, *definition.results)]
    ranges = [each.constraint if type(each) is RangeLengthConstraint else each for each in ranges]
    constraints = [each.constr if type(each) is RangeOf else None for each in ranges]
    constraints += [each.constr for each in definition.properties.values()]
    more = definition.regions or definition.successors or definition.attributes or definition.options
    return not more and all(type(constraint) is BaseAttr for constraint in constraints)


SHORTCUTS: dict[tuple[type, str], Any] = {
    **{
        (kind, name): getattr(object, name)
        for kind in (SSAValue, core._IRNode, IRDLOperation, Use)
        for name in ("__eq__", "__hash__")
    },
    (SSAValue, "type"): property(attrgetter("_type")),
    (Operation, "__init__"): _initialize,
    (Operation, "operands"): property(core.OpOperands, _set_operands),
    (_Values, "__getitem__"): _value_at,
    (core.OpOperands, "__getitem__"): _operand_at,
    (operations.BeforeVariadicSingleAccessor, "__get__"): _single,
    (OpDef, "verify"): _verify,
}


def install() -> None:
    for (kind, name), shortcut in SHORTCUTS.items():
        ORIGINALS.setdefault((kind, name), getattr(kind, name))
        setattr(kind, name, shortcut)
