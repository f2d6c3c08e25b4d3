"""The caches of fused graphs, searched schedules and programs, in memory and on disk."""
