"""Random legal schedules: any actions on a CPU, and the search's moves on a GPU."""

import random

from tolk_mlir.algebra.actions import Action
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.attributes import NamedType, ScheduleAttr
from tolk_mlir.dialects.named import named_of
from tolk_mlir.outcome import CauseAt, IllegalSchedule
from tolk_mlir.passes.schedule.actions import apply_actions
from tolk_mlir.passes.schedule.outline import Outline
from tolk_mlir.passes.tiling.tiler import Tiler
from tolk_mlir.search.moves import neighbours

REGISTERS = ["", "register 2", "register 3", "register 4"]
VECTORS = ["vector 2", "vector 4", "vector 8", "vector 16", "register 2 vector 4", "register 3 vector 8"]
VECTORS += ["vector 32", "register 2 vector 16"]


def _action(outline, schedule, chooser):
    choose, axes = chooser.choice, list(outline.extents)
    axis, some = choose(axes), chooser.sample(axes, chooser.randint(1, min(len(axes), 3)))
    names = [name for name, value in outline.values.items() if isinstance(value.type, NamedType)]
    name = choose(names)
    own = [a for a in sorted(named_of(outline.values[name]).axes) if chooser.random() < 0.3]
    tiled = Action.of("tile", axis, choose(REGISTERS[1:] + VECTORS))
    return choose(
        [
            *[tiled] * 3,
            *[Action.of("block", axis, schedule.granule(axis) * choose([1, 2, 3, 8]))] * 2,
            Action.of("parallel", *some),
            Action.of("order", *some),
            Action.of("peel", *some),
            *[Action.of("stage", name, *(f"{a} {choose(REGISTERS + VECTORS[:3])}" for a in own))] * 2,
            Action.of("stream", choose([name for name in outline.values if name not in names])),
            Action.of("prefetch", name, axis, 2),
        ]
    )


def _is_quadratic(outline, schedule):
    """Whether each step of a serial loop that may be long would stage a value along all of that loop."""
    loops = (value.owner.parent_op() for value in schedule.staged)
    axes = [loop.axis.data for loop in loops if isinstance(loop, kernel.SerialOp)]
    return any(schedule.block(axis) is None and outline.size([axis]) > 1000 for axis in axes)


def reschedule(module, seed, target):
    """Change each kernel's schedule in place, keeping every random action that is not refused."""
    chooser, on_cpu = random.Random(seed), target.family == "cpu"
    for function in module.ops:
        if not isinstance(function, kernel.FuncOp) or not function.axes.data:
            continue
        outline = Outline(function)
        actions = function.schedule.data if chooser.random() < 0.3 or not on_cpu else ()
        for _ in range(chooser.randint(1, 9 if on_cpu else 4)):
            if on_cpu:
                longer = (*actions, _action(outline, apply_actions(outline, actions), chooser))
            else:
                longer = chooser.choice(neighbours(outline, actions, target, pad=True))
            try:
                schedule = apply_actions(outline, longer)
                Tiler(outline, schedule).function()
                actions = actions if _is_quadratic(outline, schedule) else longer
            except CauseAt as error:
                if not isinstance(error.cause, IllegalSchedule):
                    raise
        function.schedule = ScheduleAttr.new(actions)
    return module
