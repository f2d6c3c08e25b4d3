import gc
import os
from functools import cache

import pytest

from tolk_mlir import settings
from tolk_mlir.outcome import CauseAt
from tolk_mlir.runtime import get_device


@cache
def devices():
    try:
        get_device("cuda")
    except CauseAt:
        return ["cpu", "sim:sm_80"]
    return ["cpu", "sim:sm_80", "cuda"]


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        action="append",
        help="the device of the tests that take one (default: cpu, sim:sm_80, and cuda if there is a GPU)",
    )


def pytest_configure():
    """With a worker on each core, the spinning threads of PyTorch and BLAS would only take time from them."""
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(variable, "1")


def pytest_collection_finish():
    """Each full collection would otherwise walk all of PyTorch, transformers and the tests themselves."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_generate_tests(metafunc):
    if "any_device" in metafunc.fixturenames:
        metafunc.parametrize("any_device", metafunc.config.getoption("device") or devices())


@pytest.fixture
def device(any_device):
    """The name of each device in turn. A schedule that fails is an error, and does not fall back."""
    with settings.context(BEAM_STRICT_MODE=True):
        yield any_device


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the tests, and the processes that they start, out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CACHEDB", str(tmp_path_factory.mktemp("cache")))
        yield
