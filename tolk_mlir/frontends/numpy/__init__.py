"""The NumPy front end: `jit` runs a function on tracers, which record graph ops in place of computing."""

from tolk_mlir.frontends.numpy import creation, linear, shapes, statistics, ufuncs, utilities  # noqa: F401
from tolk_mlir.frontends.numpy.wrapper import jit

__all__ = ["jit"]
