"""The default pipeline: the one place where settings become pass options."""

from __future__ import annotations

from typing import TypeVar

from tolk_mlir import settings
from tolk_mlir.driver.pipeline import Pipeline, Step
from tolk_mlir.outcome import public_errors
from tolk_mlir.targets import Target, get_target

T = TypeVar("T")


@public_errors()
def default_pipeline(target: Target | str = "host", *, gpu: int = 0, device: str | None = None) -> Pipeline:
    """The passes for the current settings: the host's for a CPU target, or else those of GPU `gpu`.

    A search times on `device`: by default the CPU, or for a GPU target its simulator.
    """
    machine = get_target(target) if isinstance(target, str) else target
    on_gpu = machine.family != "cpu"
    name = machine.name

    def value(setting: settings.Setting[T]) -> T:
        return setting.on_device(gpu if on_gpu else None)

    def when(condition: object, *steps: Step) -> tuple[Step, ...]:
        return steps if condition else ()

    for_tensor_cores = {
        "tensor_cores": value(settings.TC),
        "core_number": value(settings.TC_SELECT),
        "pad_for_cores": value(settings.TC_OPT) >= 2,
        "least_workgroups": value(settings.TC_MIN_GLOBALS),
        "allow_tf32": value(settings.ALLOW_TF32),
    }
    any_core = on_gpu and value(settings.TC) == 1 and value(settings.TC_SELECT) < 0
    few_rows_on_cores = any_core and value(settings.TC_OPT) >= 2 and value(settings.MV)
    # Each line is  Step("pass-name", target=name, option=value(settings.X)),  or  *when(on_gpu, Step(...)),
    steps: list[Step] = [
        # Graph.
        Step("tolk-state-precision"),
        Step("tolk-guard-views"),
        Step("tolk-guard-indices"),
        Step("tolk-simplify"),
        Step("tolk-online-softmax"),
        *when(few_rows_on_cores, Step("tolk-narrow-factors")),
        *when(any_core, Step("tolk-arrange-windows", allow_tf32=value(settings.ALLOW_TF32))),
        *when(not on_gpu, Step("tolk-mirror-products")),
        *when(
            value(settings.SPLIT_REDUCEOP),
            Step(
                "tolk-split-reductions",
                target=name,
                threshold=value(settings.REDUCEOP_SPLIT_THRESHOLD),
                size=value(settings.REDUCEOP_SPLIT_SIZE),
            ),
            Step("tolk-split-scans", target=name),
            Step("tolk-split-scatters", target=name),
        ),
        Step("tolk-legalize-dtypes", emulated=value(settings.EMULATED_DTYPES)),
        # Kernel.
        Step("tolk-fuse", max_buffers=value(settings.MAX_KERNEL_BUFFERS), sort_networks=not on_gpu),
        Step("kernel-state-precision"),
        Step("kernel-merge-axes", windows=not on_gpu),
        Step("kernel-share-reciprocals"),
        *when(not on_gpu, Step("kernel-widen-factors")),
        *when(on_gpu and value(settings.TC_SELECT) < 0, Step("kernel-widen-factors", only_fp8=True)),
        *when(on_gpu, Step("kernel-flatten-products", few_rows_on_cores=few_rows_on_cores)),
        Step("kernel-plan-memory", share=not value(settings.NO_MEMORY_PLANNER)),
        *when(not on_gpu, Step("kernel-split-few-rows")),
        *when(
            value(settings.BEAM) > 0,
            Step(
                "kernel-search",
                target=name,
                device=device or (f"sim:{name}" if on_gpu else "cpu"),
                width=value(settings.BEAM),
                pad=value(settings.BEAM_PADTO),
                most_instructions=value(settings.BEAM_UOPS_MAX),
                most_registers=value(settings.BEAM_UPCAST_MAX),
                most_threads=value(settings.BEAM_LOCAL_MAX),
                least_progress=value(settings.BEAM_MIN_PROGRESS),
                estimate=value(settings.BEAM_ESTIMATE),
            ),
        ),
        Step(
            "kernel-schedule",
            target=name,
            optimize=not value(settings.NOOPT),
            stage=value(settings.STAGE),
            matrix_vector=value(settings.MV),
            **(for_tensor_cores if on_gpu else {}),
        ),
        # Tile.
        Step("kernel-to-tile"),
        *when(not value(settings.DISABLE_FAST_IDIV), Step("tile-fast-division")),
        Step("tile-order", by_structure=value(settings.TUPLE_ORDER), trace=settings.DEBUG_LINEARIZE.value),
        *when(settings.CHECK_OOB.value, Step("tile-check-bounds")),
        *when(
            on_gpu,
            Step("tile-share-scatters"),
            Step("tile-guard-updates"),
            Step("tile-arrange-tasks"),
            Step("tile-share-matrices"),
            Step("tile-pipeline"),
            Step("tile-preload"),
            Step("tile-drop-barriers"),
            Step("tile-take-turns"),
            Step("tile-check-limits", target=name),
        ),
        Step(
            "tile-check-precision",
            target=name,
            allow_tf32=on_gpu and value(settings.ALLOW_TF32),
            allow_short_sums=on_gpu and value(settings.TC_SELECT) >= 0,
            emulated=value(settings.EMULATED_DTYPES),
        ),
        Step(
            "tile-to-llvm",
            target=name,
            merge_accesses=not value(settings.DMC),
            hardware_math=value(settings.TRANSCENDENTAL) < 2,
        ),
    ]
    return Pipeline(steps, name)
