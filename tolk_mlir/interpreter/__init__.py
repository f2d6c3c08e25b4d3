"""NumPy meanings of the graph, kernel and tile dialects, and the comparator that says what is right.

results = interpreter.run(module, x, y)
"""

from tolk_mlir.interpreter.call import run
from tolk_mlir.interpreter.faults import Fault
from tolk_mlir.interpreter.graph import evaluate

__all__ = ["Fault", "evaluate", "run"]
