import numpy as np
import pytest
import torch
from torch import nn

import tolk_mlir as tk
from tolk_mlir.frontends.torch.exported import import_program
from tolk_mlir.outcome import InvalidProgram
from tolk_mlir.tools import opt, run


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(32, 32), nn.LayerNorm(32)])

    def forward(self, x):
        y = self.blocks[1](self.blocks[0](x)).unflatten(-1, (4, 8)).transpose(1, 2)
        return nn.functional.scaled_dot_product_attention(y, y, y).transpose(1, 2).flatten(2) / x.shape[1]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    model, path = Model().requires_grad_(False), tmp_path_factory.mktemp("export") / "model.pt2"
    sizes = {"x": {1: torch.export.Dim("length", max=50)}}
    torch.export.save(torch.export.export(model, (torch.randn(2, 5, 32),), dynamic_shapes=sizes), path)
    return model, path


def test_a_file_runs_and_so_does_its_text(exported, tmp_path):
    (model, path), x = exported, torch.randn(2, 11, 32)
    np.save(tmp_path / "x.npy", x)
    text = tmp_path / "model.mlir"
    assert opt.main([str(path), "--emit", "graph", "--print-debuginfo", "-o", str(text)]) == 0
    assert '"blocks.0.contract0"' in text.read_text() and "test_torch_export.py" in text.read_text()
    for source in (path, text):
        assert run.main([str(source), "--input", f"x={tmp_path}/x.npy", "-o", f"{tmp_path}/y.npy"]) == 0
        torch.testing.assert_close(torch.from_numpy(np.load(tmp_path / "y.npy")), model(x))


def test_a_size_outside_the_exported_range_is_refused(exported):
    function = tk.compile(import_program(torch.export.load(exported[1])))
    with pytest.raises(InvalidProgram, match="was exported for"):
        function(np.zeros((2, 51, 32), np.float32))


def test_written_buffers_are_arguments():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(torch.zeros(3))

        def forward(self, x):
            self.total += x
            return x.mul_(2) + self.total

    function = tk.compile(import_program(torch.export.export(Counter(), (torch.ones(3),))))
    total, x = np.full(3, 10, np.float32), np.ones(3, np.float32)
    assert (function(total, x) == 13).all() and (total == 11).all() and (x == 2).all()


@pytest.mark.parametrize("contents", [None, b"", b"PK\x05\x06" + bytes(18)])
def test_a_bad_file_is_a_diagnostic(contents, tmp_path, capsys):
    if contents is not None:
        (tmp_path / "bad.pt2").write_bytes(contents)
    assert run.main([str(tmp_path / "bad.pt2")]) == 1
    assert "error: cannot read" in capsys.readouterr().err
