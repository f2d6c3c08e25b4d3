"""The limits on a program's size, as docs/limits.md states them. Each lies far above real use.

Past one, the compiler would run out of stack, memory or 64-bit integers, so it refuses at once.
"""

MOST_RANK = 64
"""As in NumPy."""
MOST_ELEMENTS = 2**56
"""Of one tensor, stored or not, so that offsets in bytes fit 64 bits."""
MOST_GRAPH_OPS = 250_000
MOST_TRACED_OPS = 100_000
"""Of a NumPy function, where a loop that runs away should be stopped soon."""
MOST_NESTING = 64
"""Of regions, of an index expression in text, and of the containers that hold a function's arrays."""
MOST_TERMS = 1000
"""Of an index expression, multiplied out."""
LONGEST_INDEX = 100_000
"""Characters in the text of one division, minimum or maximum of an index expression."""
MOST_LLVM_SECONDS = 120
"""Of processor time, for a kernel that is given as text at the llvm stage."""
MOST_ROUNDS = 65_536
"""Of a repeated launch."""
