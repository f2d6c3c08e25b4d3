"""A compiled program as plain data: where the compiler and the runtime meet."""
