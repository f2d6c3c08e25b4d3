"""What a machine can do: vector widths, caches, limits and instruction tables."""
