"""Passes from the kernel dialect to itself."""
