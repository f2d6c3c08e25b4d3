"""PyTorch in: the back end of `torch.compile`, and the files of `torch.export`.

fast = torch.compile(model, backend="tolk")
with record() as runs:
    fast(x)
print(runs[0].lowered.text("kernel"))
"""

from tolk_mlir.support.forks import compiling

with compiling():
    from tolk_mlir.frontends.torch.backend import backend
    from tolk_mlir.frontends.torch.calls import Run, record

__all__ = ["Run", "backend", "record"]
