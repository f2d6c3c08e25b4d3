"""The xDSL dialects of each stage."""

import re

from xdsl.utils.mlir_lexer import MLIRLexer

from tolk_mlir.dialects import shortcuts

shortcuts.install()

# xDSL's own pattern for these strings takes exponential time on one that lacks its closing quote.
MLIRLexer._unescaped_characters_regex = re.compile(r'"(?:[^"\\\n\v\f]++|\\["nt\\]|\\[0-9A-Fa-f]{2})*+"')
