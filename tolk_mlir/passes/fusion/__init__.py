"""From the graph dialect to the kernel dialect.

`planner` decides which ops share a kernel, `storage` which values share a buffer, and `emit` writes the
kernels.
"""
