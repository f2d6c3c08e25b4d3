import sys

import pytest

from tolk_mlir import plugins
from tolk_mlir.cache.identity import PLUGIN_TEXTS
from tolk_mlir.passes import ADDED_VERBS, multiverse


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Each test works in an empty folder, and what its plugins register ends with it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    yield
    multiverse.cache_clear()
    ADDED_VERBS.clear()
    PLUGIN_TEXTS.clear()
    while plugins._LOADED:
        del sys.modules[plugins._LOADED.popitem()[0]]


@pytest.fixture
def tool(capsys):
    """Runs a tool in this process, and returns its stdout and stderr."""

    def run(main, *arguments, status=0):
        ended = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert ended == status and "internal" not in err, out + err
        return out, err

    return run
