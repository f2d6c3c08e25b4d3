"""How much memory causal attention allocates on a long sequence: `python -m benchmarks.memory [TOKENS]`.

The figure is the rise in the process's peak resident size over the first call, so it counts the result, the
arena, every thread's scratch and the code.
"""

import re
import sys
from pathlib import Path

import numpy as np

import tolk_mlir as tk
from benchmarks.measure import mismatch
from benchmarks.rows import Input, attention, causal_attention

HEADS, DEPTH = 12, 64


def _status(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def main(tokens=8192):
    random = np.random.default_rng(0)
    q, k, v = (Input((1, HEADS, tokens, DEPTH)).make(random) for _ in range(3))
    lowered = tk.jit(causal_attention).lower(q, k, v)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _status("VmRSS")
    results = lowered.run(q, k, v)
    allocated = _status("VmHWM") - before
    (result,) = results if isinstance(results, tuple) else (results,)
    for token in (0, tokens // 3, tokens - 1):
        query, seen = slice(token, token + 1), slice(token + 1)
        wanted = attention(*(x.astype(np.float64) for x in (q[:, :, query], k[:, :, seen], v[:, :, seen])))
        if problem := mismatch(result[:, :, query], [wanted], q.dtype):
            sys.exit(f"causal attention at {tokens} tokens: {problem}")
    print(
        f"causal attention 1x{HEADS}x{tokens}x{DEPTH} allocates {allocated / 2**20:.1f} MiB in all. "
        f"Its inputs and result are {4 * q.nbytes / 2**20:.0f} MiB, "
        f"and its scores would be {HEADS * tokens**2 * 4 / 2**20:.0f} MiB."
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
