"""From the kernel dialect to the tile dialect, under a schedule.

`scopes` places tile ops, `loops` opens the loops over blocks and tiles, and `tiler` computes a kernel's
values in them.
"""
