import pytest

from tolk_mlir.outcome import CauseAt
from tolk_mlir.runtime import get_device

_REAL = pytest.param("cuda", marks=pytest.mark.gpu)


def _present(name):
    try:
        get_device(name)
    except CauseAt:
        pytest.skip("there is no GPU")
    return name


@pytest.fixture
def cuda():
    return _present("cuda")


@pytest.fixture(params=["sim:sm_80", _REAL])
def gpu(request):
    return _present(request.param)


@pytest.fixture(params=["sim:sm_80", "sim:sm_90a", _REAL])
def any_gpu(request):
    """For kernels that differ between generations."""
    return _present(request.param)
