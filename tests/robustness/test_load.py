"""Short runs of the scenarios in load.py, each in a new process."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tolk_mlir.support.interning import interned


@pytest.mark.parametrize(
    ("scenario", "count"), [("threads", 1), ("forks", 2), ("interrupts", 8), ("calls", 100_000)]
)
def test_it_holds_and_leaves_no_process(scenario, count):
    command = [sys.executable, Path(__file__).with_name("load.py"), scenario, str(count)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            _, errors = process.communicate(timeout=300)
        finally:
            process.kill()
    assert process.returncode == 0, errors
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


def test_threads_that_miss_at_once_get_one_object():
    both_inside = threading.Barrier(2)

    @interned
    def make(key):
        both_inside.wait(60)
        return object()

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(make, ["key", "key"])
    assert first is second is make("key")
