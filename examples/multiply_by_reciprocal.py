"""A pass of one's own. docs/tutorial.md builds it, tests it and measures it."""

import math
from dataclasses import dataclass

from xdsl.passes import ModulePass

from tolk_mlir.dialects.locations import location_of
from tolk_mlir.passes.graph.editor import Editor, functions_of, splat_of
from tolk_mlir.support import remarks


@dataclass(frozen=True)
class MultiplyByReciprocal(ModulePass):
    """Turn `x / c` into `x * (1 / c)`."""

    name = "multiply-by-reciprocal"

    exact: bool = False
    """Only where `c` is a power of two, so that no result changes."""

    def apply(self, ctx, module):
        for function in functions_of(module):
            editor = Editor(function)
            for op in editor.sweep():
                if op.name != "tolk.div" or (divisor := splat_of(op.operands[1])) is None:
                    continue
                if not 2**-14 <= abs(divisor) <= 2**14:
                    remarks.emit(self.name, f"1 / {divisor:g} may not fit its type", location_of(op))
                elif self.exact and abs(math.frexp(divisor)[0]) != 0.5:
                    remarks.emit(self.name, f"1 / {divisor:g} is not exact", location_of(op))
                else:
                    editor.replace(op, editor.apply("mul", op.operands[0], 1 / divisor))
