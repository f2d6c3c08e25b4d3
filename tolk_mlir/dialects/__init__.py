"""The xDSL dialects of each stage."""
