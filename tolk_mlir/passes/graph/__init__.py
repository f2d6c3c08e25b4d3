"""Passes from the graph dialect to itself."""
