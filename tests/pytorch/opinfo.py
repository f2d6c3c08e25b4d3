"""Runs PyTorch's OpInfo entries in float32 through `torch.compile(backend="tolk", fullgraph=True)`.

    python tests/pytorch/opinfo.py [--samples N] [--only REGEX] [--gradients] [--dynamic] [--device sim:sm_80]

An entry passes if every sample does. Fewer samples are spread evenly over the entry's own. The exit status is
1 after a wrong result or a crash.
"""

import argparse
import copy
import gc
import re
import sys
import traceback
import warnings
from collections import Counter
from unittest import mock

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tolk_mlir import settings
from tolk_mlir.outcome import TolkError, Unsupported

ENTRIES = {
    f"{entry.name}.{entry.variant_test_name}".rstrip("."): entry
    for entry in op_db
    if torch.float32 in entry.supported_dtypes("cpu") and not entry.name.startswith("jiterator")
}
OUTCOMES = ("passed", "indeterminate", "untraceable", "refused", "wrong", "crashed")
"""From best to worst. Random or unset results are indeterminate: only their shapes and dtypes are compared.
An untraceable call fails under PyTorch's own `aot_eager` back end too."""


class Randomness(TorchDispatchMode):
    """Notices ops that draw random numbers."""

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        before = torch.get_rng_state()
        result = op(*arguments, **(options or {}))
        self.seen |= not torch.equal(before, torch.get_rng_state())
        return result

    seen = False


def spread(items, count):
    if len(items) <= count:
        return items
    return [items[(2 * step + 1) * len(items) // (2 * count)] for step in range(count)]


def widened(tensor):
    return (
        tensor.detach().double().requires_grad_(tensor.requires_grad)
        if tensor.dtype is torch.float32
        else tensor
    )


def evaluate(function, inputs, gradients):
    results = [leaf for leaf in tree_leaves(function(*inputs)) if leaf is not None]
    results = [torch.as_tensor(leaf) for leaf in results]
    sources = [leaf for leaf in tree_leaves(inputs) if getattr(leaf, "requires_grad", False)]
    outputs = [result for result in results if result.requires_grad]
    if gradients and outputs and sources:
        seeds = [torch.arange(x.numel()).cos().reshape(x.shape).to(x.dtype) for x in outputs]
        found = torch.autograd.grad(outputs, sources, seeds, materialize_grads=True, allow_unused=True)
        results += found
    return results


def compare(actual, expected, exact):
    """Within PyTorch's own tolerance of eager mode, or else about as close to float64 as eager mode is."""
    assert len(actual) == len(expected), "the number of results differs"
    for place, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        try:
            torch.testing.assert_close(ours, theirs, equal_nan=True)
        except AssertionError:
            if (ours.dtype, ours.shape) != (torch.float32, theirs.shape):
                raise
            truth = exact()[place].double()
            rounding = (theirs - truth).abs().nan_to_num(0, 0).max().item()
            # A sum that cancels is only as exact as its terms, for which the largest result stands.
            rounding = max(rounding, 2**-23 * truth.abs().nan_to_num(0, 0).max().item())
            tolerance = {"rtol": 1.3e-6, "atol": 1e-5 + 4 * rounding, "equal_nan": True}
            torch.testing.assert_close(ours.double(), truth.float().double(), **tolerance)


def unwrapped(entry):
    """Entries that may draw random numbers wrap their op in a function that Dynamo refuses to trace."""
    if "wrapper_set_seed" not in getattr(getattr(entry.op, "__code__", None), "co_names", ()):
        return entry.op
    ops = []
    with mock.patch.dict(entry.op.__globals__, wrapper_set_seed=lambda op, *_, **__: ops.append(op)):
        entry.op(*[None] * entry.op.__code__.co_argcount)
    return ops[0]


def run_sample(entry, sample, *, gradients=False, dynamic=False, device=None):
    op = unwrapped(entry)

    def call(first, arguments, options):
        return op(first, *arguments, **options)

    def compiled(backend, **options):
        torch._dynamo.reset()
        function = torch.compile(call, backend=backend, fullgraph=True, dynamic=dynamic, **options)
        return evaluate(function, fresh(), gradients)

    def fresh():
        return copy.deepcopy(inputs) if writes else inputs

    inputs = (sample.input, sample.args, sample.kwargs)
    writes = any(word in entry.name for word in ("resize", "norm", "embedding"))
    with Randomness() as randomness:
        expected = evaluate(call, fresh(), gradients)
    try:
        actual = compiled("tolk", options={"device": device})
    except Exception as error:
        error = getattr(error, "inner_exception", error)
        if isinstance(error, TolkError) and isinstance(error.cause, Unsupported):
            return "refused", str(error.cause).splitlines()[0]
        report = "".join(traceback.format_exception(error)[-4:])
        try:
            compiled("aot_eager")
        except Exception as own:
            return "untraceable", str(own).strip().splitlines()[0]
        return "crashed", report
    try:
        if randomness.seen or entry.has_nondeterministic_output:
            assert [(x.dtype, x.shape) for x in actual] == [(x.dtype, x.shape) for x in expected]
            return "indeterminate", ""
        compare(
            actual, expected, lambda: evaluate(call, tree_map_only(torch.Tensor, widened, fresh()), gradients)
        )
    except AssertionError as error:
        return "wrong", f"{error}\n{sample.summary()}"
    return "passed", ""


def run_entry(name, samples, **how):
    """The outcome of each of the entry's samples, and what there is to say of it."""
    entry = ENTRIES[name]
    torch.manual_seed(0)
    differentiable = bool(how.get("gradients")) and entry.supports_autograd
    with (
        warnings.catch_warnings(action="ignore"),
        # Dynamo flushes the CPU's caches to time its guards, which takes as long as our compile.
        mock.patch("torch._dynamo.guards.profile_guard_manager", lambda *_: 0),
    ):
        chosen = spread(list(entry.sample_inputs("cpu", torch.float32, differentiable)), samples)
        return [run_sample(entry, sample, **how) for sample in chosen]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=sys.maxsize, help="at most this many of each entry")
    parser.add_argument("--only", default="", metavar="REGEX")
    parser.add_argument("--gradients", action="store_true")
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--device")
    how = vars(parser.parse_args())
    entries, samples = Counter(), Counter()
    for name in filter(re.compile(how.pop("only")).search, ENTRIES):
        found = run_entry(name, **how)
        outcome, detail = max(found, key=lambda each: OUTCOMES.index(each[0]), default=("passed", ""))
        counts = Counter(each for each, _ in found)
        entries[outcome] += 1
        samples += counts
        print(f"{outcome:14}{name}  {counts[outcome]}/{len(found)}  {detail}", flush=True)
    for unit, counts in (("entries", entries), ("samples", samples)):
        print(f"{unit}:", ", ".join(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES))
    return bool(entries["wrong"] + entries["crashed"])


if __name__ == "__main__":
    gc.freeze()
    with settings.context(CACHELEVEL=0, PARALLEL=0):
        sys.exit(main())
