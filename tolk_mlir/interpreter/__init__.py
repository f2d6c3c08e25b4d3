"""NumPy meanings of the graph, kernel and tile dialects, and the comparator that says what is right.

results = interpreter.run(module, x, y)
verdict = interpreter.check(module, compiled, [x, y])
"""

from tolk_mlir.interpreter.call import run
from tolk_mlir.interpreter.compare import Expectation, Verdict, check, expect
from tolk_mlir.interpreter.faults import Fault
from tolk_mlir.interpreter.graph import evaluate

__all__ = ["Expectation", "Fault", "Verdict", "check", "evaluate", "expect", "run"]
