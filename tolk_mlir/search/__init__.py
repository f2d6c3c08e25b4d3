"""The beam search over schedules. The setting BEAM puts its pass, `kernel-search`, into the pipeline.

with settings.context(BEAM=2), search.on(client.get_executor()):
    print(*f.lower(x).reports)
"""

from tolk_mlir.search.jobs import on

__all__ = ["on"]
