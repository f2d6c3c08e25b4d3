"""The meaning of each dialect, in NumPy."""
