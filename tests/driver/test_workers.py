import os
import time
from functools import partial

import pytest

from tolk_mlir import settings
from tolk_mlir.support.workers import map_in_processes


def meet(folder, caller, fail_in_worker, item):
    """The caller holds its item until a worker has taken one."""
    if os.getpid() != caller:
        (folder / "arrived").touch()
        if fail_in_worker:
            os._exit(1)
    deadline = time.monotonic() + 60
    while not (folder / "arrived").exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    return item, os.getpid(), settings.TC.value


@pytest.mark.parametrize("fail_in_worker", [False, True])
def test_workers_share_the_items_and_the_caller_does_what_they_drop(tmp_path, fail_in_worker):
    with settings.context(TC=2):
        results = map_in_processes(partial(meet, tmp_path, os.getpid(), fail_in_worker), range(4), 2)
    items, processes, values = zip(*results, strict=True)
    assert (items, set(values), len(set(processes))) == ((0, 1, 2, 3), {2}, 1 if fail_in_worker else 2)
    assert (tmp_path / "arrived").exists()


def test_an_error_reaches_the_caller():
    with pytest.raises(ValueError, match="'x'"):
        map_in_processes(int, ["1", "x", "3"], 2)
