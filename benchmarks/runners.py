"""How each library is given a row.

A runner takes a row and its NumPy inputs, and yields a call without arguments for each way that it has of
running them; the fastest counts. Inputs are in the library's own form beforehand, and a call returns only
when its results are complete. Whatever compiling can be put off until the first call is, so that it is
measured.
"""

from functools import cache, partial


def _form(module, row):
    return getattr(module, row.function.__name__, row.function)


def tolk(row, arrays):
    import tolk_mlir as tk

    yield partial(tk.jit(row.function, dynamic=row.dynamic), *arrays)


def numpy(row, arrays):
    yield partial(row.function, *arrays)


def torch(row, arrays, compiled=False):
    import torch

    from benchmarks import with_torch

    torch.set_grad_enabled(False)
    function = _form(with_torch, row)
    if compiled:
        torch.compiler.reset()
        function = torch.compile(function, dynamic=row.dynamic is not None)
    # A copy has the alignment that PyTorch gives its own tensors.
    yield partial(function, *(torch.from_numpy(array).clone() for array in arrays))


def _jitted(row):
    import jax

    from benchmarks import with_jax

    jax.config.update("jax_enable_x64", True)
    return jax.jit(_form(with_jax, row))


def xla(row, arrays):
    import jax

    function, inputs = _jitted(row), [jax.device_put(array).block_until_ready() for array in arrays]

    def call():
        results = function(*inputs)
        (results[0] if isinstance(results, tuple) else results).block_until_ready()
        return results

    yield call


@cache
def _iree_config():
    from iree import runtime

    return runtime.Config("local-task")


def iree(row, arrays):
    from iree import compiler, runtime

    text, config = _jitted(row).lower(*arrays).as_text(), _iree_config()
    inputs = [runtime.asdevicearray(config.device, array) for array in arrays]
    common = [
        *("--iree-llvmcpu-target-cpu=host", "--iree-opt-level=O3", "--iree-input-demote-f64-to-f32=false"),
        "--iree-llvmcpu-stack-allocation-limit=131072",
    ]
    # Data tiling acts only on matrix products, and helps only some of them.
    tiled = ["--iree-opt-data-tiling", "--iree-global-opt-use-im2col-for-convs"]
    variants = [[], tiled] if "stablehlo.dot" in text or "stablehlo.convolution" in text else [[]]
    for flags in variants:

        @cache
        def load(flags=tuple(flags)):
            code = compiler.compile_str(text, target_backends=["llvm-cpu"], extra_args=[*common, *flags])
            return runtime.load_vm_module(runtime.VmModule.copy_buffer(config.vm_instance, code), config).main

        yield lambda load=load: load()(*inputs)


RUNNERS = {
    "tolk": tolk,
    "numpy": numpy,
    "torch": torch,
    "inductor": partial(torch, compiled=True),
    "xla": xla,
    "iree": iree,
}
