"""The caches of fused graphs, searched schedules, programs and PyTorch graphs, in memory and on disk."""
