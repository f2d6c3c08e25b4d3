"""Apply xDSL rewrite patterns until none matches, and name those that undo each other for ever.

A pipeline takes a `RewritePattern` wherever it takes a pass, and wraps it in this one. To apply several
together, give it a `GreedyRewritePatternApplier`.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, PatternRewriteWalker, RewritePattern

from tolk_mlir.dialects.locations import location_of
from tolk_mlir.outcome import CauseAt, InvalidInput, Phase


class _Bounded(RewritePattern):
    def __init__(self, patterns: tuple[RewritePattern, ...], limit: int) -> None:
        self.patterns = [
            part for pattern in patterns for part in getattr(pattern, "rewrite_patterns", [pattern])
        ]
        self.limit = self.left = limit
        self.late: Counter[str] = Counter()

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        for pattern in self.patterns:
            pattern.match_and_rewrite(op, rewriter)
            if not rewriter.has_done_action:
                continue
            self.left -= 1
            # Those that matched only at the start are not the ones that loop.
            if self.left < self.limit // 2:
                self.late[type(pattern).__name__] += 1
            if self.left < 0:
                names = ", ".join(sorted(self.late))
                detail = f"{names} still match after {self.limit} rewrites (REWRITE_STACK_LIMIT)"
                raise CauseAt(Phase.TRANSFORM, InvalidInput("rewrite_limit", detail), location_of(op))
            return


@dataclass(frozen=True)
class ApplyPatternsPass(ModulePass):
    name = "apply-patterns"

    patterns: tuple[RewritePattern, ...]
    limit: int
    """The most rewrites, each of which puts ops back on the work list."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        PatternRewriteWalker(_Bounded(self.patterns, self.limit)).rewrite_module(op)
