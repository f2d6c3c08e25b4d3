"""Dialect-to-dialect passes, a folder per stage."""
