"""A tensor compiler on xDSL."""
