"""The part of a first call under `torch.compile` that is PyTorch's tracing, whatever the back end."""

import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock


@contextmanager
def tracing_times():
    """Yields a dictionary that, afterwards, has the seconds of Dynamo and of AOTAutograd."""
    from torch._dynamo import convert_frame, output_graph
    from torch._functorch import aot_autograd

    spent, found = Counter(), {}

    def timed(owner, name):
        function = getattr(owner, name)

        def call(*arguments, **options):
            start = time.perf_counter()
            try:
                return function(*arguments, **options)
            finally:
                spent[name] += time.perf_counter() - start

        return mock.patch.object(owner, name, call)

    stages = ("create_aot_state", "aot_stage1_graph_capture")
    with ExitStack() as stack:
        stack.enter_context(timed(convert_frame, "_compile"))
        stack.enter_context(timed(output_graph.OutputGraph, "call_user_compiler"))
        for name in stages:
            stack.enter_context(timed(aot_autograd, name))
        yield found
    found["Dynamo"] = spent["_compile"] - spent["call_user_compiler"]
    found["AOTAutograd"] = sum(spent[name] for name in stages)
