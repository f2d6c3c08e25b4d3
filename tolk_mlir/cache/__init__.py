"""The caches of fused graphs and of programs, in memory and on disk."""
