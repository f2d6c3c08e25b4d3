"""A cache key holds the input, the target, the compiler's identity, the pipeline and the shaping."""

from __future__ import annotations

from collections.abc import Iterable

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Attribute, Block, SSAValue

from tolk_mlir.cache.identity import compiler_identity, digest_of, target_identity
from tolk_mlir.dialects.attributes import Blob, BlobAttr, TextAttr
from tolk_mlir.dialects.functions import origins
from tolk_mlir.dialects.provenance import nodes_of
from tolk_mlir.settings import Shaping
from tolk_mlir.targets import Target


class Fingerprint:
    """What a module means, whichever file and line it came from. Constants count by their bits."""

    def __init__(self, module: ModuleOp) -> None:
        self.blobs: dict[str, Blob] = {}
        """The module's constants, by their digests."""
        self._numbers: dict[SSAValue | Block, int] = {}
        self._texts: dict[int, str] = {}
        rows: list[object] = []
        for op in module.walk():
            rows.append(
                (
                    op.name,
                    [
                        self._number(used)
                        for used in (op.parent, *op.operands, *op.successors)
                        if used is not None
                    ],
                    self._values(op.results),
                    [(name, self._text(value)) for name, value in sorted(op.properties.items())],
                    [(name, self._text(value)) for name, value in sorted(op.attributes.items())],
                    [
                        [(self._number(b), self._values(b.args)) for b in region.blocks]
                        for region in op.regions
                    ],
                    [name for name, _ in origins(op.location) if name],
                    [node.demand.text for node in nodes_of(op.location)],
                )
            )
        self.digest = digest_of(rows)

    def _number(self, item: SSAValue | Block) -> int:
        return self._numbers.setdefault(item, len(self._numbers))

    def _values(self, values: Iterable[SSAValue]) -> list[object]:
        return [(self._number(value), value.name_hint, self._text(value.type)) for value in values]

    def _text(self, attribute: Attribute) -> str:
        # Equality will not do for this table, as in Python 0.0 == -0.0.
        if (text := self._texts.get(id(attribute))) is None:
            if isinstance(attribute, BlobAttr):
                text = attribute.data.digest
                self.blobs[text] = attribute.data
            elif isinstance(attribute, TextAttr):
                text = "" if attribute.data is None else attribute.write()
            else:
                text = attribute.data if isinstance(attribute, StringAttr) else str(attribute)
            text = self._texts[id(attribute)] = f"{attribute.name} {text}"
        return text


def compilation_key(input_digest: str, target: Target, pipeline: str, shaping: Shaping) -> str:
    return digest_of(input_digest, target_identity(target), compiler_identity(), pipeline, shaping)
