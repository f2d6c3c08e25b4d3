"""A run of ops that becomes one program, and what compiling it leaves."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.fx import Node

from tolk_mlir.driver.runnable import Runnable
from tolk_mlir.frontends.torch import nodes
from tolk_mlir.frontends.torch.sizes import Numbers, Sizes
from tolk_mlir.frontends.torch.tensors import Layout

if TYPE_CHECKING:
    from tolk_mlir.driver.lowered import PipelineLike

Feed = Callable[[Numbers], Any] | None
"""Makes an argument from a call's numbers. None stands for a fresh seed."""


@dataclass(frozen=True)
class Options:
    freeze: bool = False
    weights: str | None = None
    """With `freeze`, the format that the matrices of linear layers are stored in."""
    fallback: bool = False
    device: str | None = None
    pipeline: PipelineLike = None


@dataclass(eq=False)
class Segment:
    name: str
    options: Options
    graph_digest: Callable[[], str | None]
    """That of the whole graph."""
    body: list[Node] = field(default_factory=list)
    inputs: list[Node] = field(default_factory=list)
    results: list[Node] = field(default_factory=list)
    weights: frozenset[Node] = frozenset()
    """The inputs that are parameters or buffers, and are not written."""
    frozen: bool = False

    @property
    def written(self) -> set[Node]:
        return {nodes.first_operand(node) for node in self.body if nodes.is_update(node)}

    def is_fixed(self, node: Node) -> bool:
        """Whether it is a weight of a known size."""
        return node in self.weights and nodes.is_static(node)


class Fold(NamedTuple):
    """Programs that read only weights."""

    sources: dict[Node, Layout]
    programs: list[tuple[Runnable, list[int]]]
    """Each with the places of its arguments among `sources`."""


class Build(NamedTuple):
    main: Runnable
    """It takes `inputs`, then `feeds`, and then the results of `folds`."""
    inputs: dict[Node, Layout]
    feeds: list[Feed]
    folds: list[Fold]
    orders: list[tuple[int, ...] | None]
    """For each result, the order in which its tensor has the array's axes, unless that is the same."""
    sizes: Sizes | None
    """What was assumed of the symbols. None where there are none."""
