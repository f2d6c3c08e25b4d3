"""Every kernel of the GPU benchmark, through NVIDIA's own assembler and disassembler."""

import re
import subprocess
from importlib.metadata import files

import numpy as np
import pytest

import tolk_mlir as tk
from benchmarks.gpu_rows import GPU_ROWS
from tolk_mlir import settings


def nvidia(package, tool, *arguments):
    """What a tool from PyPI prints."""
    (path,) = (path.locate() for path in files(f"nvidia-cuda-{package}") if path.name == tool)
    done = subprocess.run([path, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def on_cores(entry):
    return entry.operations > 0 and np.dtype(entry.row.inputs[0].dtype).itemsize == 2


CASES = [
    *((name, "sm_90a") for name in GPU_ROWS),
    *(
        (name, "sm_80")
        for name, entry in GPU_ROWS.items()
        if on_cores(entry) and re.search("4096|conv", name)
    ),
    ("matmul bf16 4096x4096x4096", "sm_89"),
    ("causal attention bf16 4x8x4096x256", "sm_89"),
]


@pytest.mark.parametrize(("name", "target"), CASES)
def test_no_spills_and_the_promised_instructions(name, target, tmp_path):
    entry = GPU_ROWS[name]
    arrays = entry.blank_arguments()
    with settings.context(**entry.settings(target)):
        lowered = tk.jit(entry.row.function, device=f"sim:{target}", dynamic=entry.row.dynamic).lower(*arrays)
    source, cubin = tmp_path / "kernel.ptx", tmp_path / "kernel.cubin"
    for kernel in lowered.kernels:
        source.write_bytes(kernel.code)
        log = nvidia("nvcc", "ptxas", f"-arch={target}", "-v", source, "-o", cubin)
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}, log
        assert not re.search(r"C75\d\d", log), log
    if (entry.tf32 and not entry.core) or "matmul f64" in name:
        sass = nvidia("nvdisasm", "nvdisasm", "-c", cubin)
        assert re.search(
            r"UTMALDG.*HGMMA\S*TF32|HGMMA\S*TF32.*UTMALDG" if entry.tf32 else "DMMA", sass, re.DOTALL
        )
    if on_cores(entry):
        hopper = target == "sm_90a" and entry.core is None
        promised = (
            ["HGMMA"] + ["UTMALDG", "UTMASTG"] * ("conv" not in name)
            if hopper
            else ["HMMA", "LDSM", "LDGSTS"]
        )
        sass = nvidia("nvdisasm", "nvdisasm", "-c", cubin)
        assert [opcode for opcode in promised if opcode not in sass] == []
