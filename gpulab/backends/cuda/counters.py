"""Reads the GPU's performance counters over one launch."""

import ctypes
import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any

from gpulab.backends.cuda import contexts, cupti
from gpulab.errors import DeviceError

METRICS = {
    "nanoseconds": b"gpu__time_duration.sum",
    "warps_percent": b"sm__warps_active.avg.pct_of_peak_sustained_active",
    "memory_bytes": b"dram__bytes.sum",
    "tensor_percent": b"sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
}
MODES = {"CUPTI_PROFILER_TYPE_RANGE_PROFILER": 0, "CUPTI_AutoRange": 1, "CUPTI_UserReplay": 3}
_MAX_PASSES = 8
_RANGES = 2  # one more than is needed, to show that another thread's kernel came between


@cache
def _configuration(device: int) -> tuple[int, list[str], Any]:
    """CUPTI's evaluator, the metrics that this chip has, and the program that counts them."""
    host = cupti.call(
        "ProfilerHostInitialize",
        profilerType=MODES["CUPTI_PROFILER_TYPE_RANGE_PROFILER"],
        pChipName=cupti.call("DeviceGetChipName", deviceIndex=device).pChipName,
    ).pHostObject
    ask, known = partial(cupti.call, pHostObject=host), []
    for name in METRICS:
        with suppress(DeviceError):
            ask("ProfilerHostConfigAddMetrics", ppMetricNames=_spelled([name]), numMetrics=1)
            known.append(name)
    image = ctypes.create_string_buffer(ask("ProfilerHostGetConfigImageSize").configImageSize)
    ask("ProfilerHostGetConfigImage", configImageSize=len(image), pConfigImage=image)
    return host, known, image


def _spelled(names: list[str]) -> Any:
    return (ctypes.c_char_p * len(names))(*(METRICS[name] for name in names))


def read(device: int, set_up: Callable[[], None], launch: Callable[[], None]) -> dict[str, float]:
    """The `METRICS` that could be read. `set_up` and `launch` must end by waiting for the GPU.

    If the counters don't fit in one pass, we repeat the launch. CUPTI's own way to do that would
    save and restore all of the process's GPU memory.
    """
    with ExitStack() as stack:
        cupti.call("ProfilerInitialize")
        stack.callback(cupti.call, "ProfilerDeInitialize")
        host, known, image = _configuration(device)
        names = _spelled(known)
        made = cupti.call("RangeProfilerEnable", ctx=contexts.primary(device)).pRangeProfilerObject

        def ask(function: str, **given: Any) -> Any:
            return cupti.call(f"RangeProfiler{function}", pRangeProfilerObject=made, **given)

        stack.callback(ask, "Disable")
        size = ask(
            "GetCounterDataSize", pMetricNames=names, numMetrics=len(names),
            maxNumOfRanges=_RANGES, maxNumRangeTreeNodes=_RANGES,
        ).counterDataSize  # fmt: skip
        data = ctypes.create_string_buffer(size)
        counted = {"pCounterDataImage": data, "counterDataImageSize": size}
        ask("CounterDataImageInitialize", counterDataSize=size, pCounterData=data)
        ask(
            "SetConfig", configSize=len(image), pConfig=image, **counted,
            range=MODES["CUPTI_AutoRange"], replayMode=MODES["CUPTI_UserReplay"],
            maxRangesPerPass=_RANGES, numNestingLevels=1, minNestingLevel=1, targetNestingLevel=1,
        )  # fmt: skip
        for _ in range(_MAX_PASSES):
            set_up()
            ask("Start")
            try:
                launch()
            finally:
                done = ask("Stop").isAllPassSubmitted
            if done:
                break
        ask("DecodeData")
        if cupti.call("RangeProfilerGetCounterDataInfo", **counted).numTotalRanges != 1:
            return {}
        values = (ctypes.c_double * len(names))()
        cupti.call(
            "ProfilerHostEvaluateToGpuValues", pHostObject=host, **counted,
            ppMetricNames=names, numMetrics=len(names), pMetricValues=values,
        )  # fmt: skip
        return {name: x for name, x in zip(known, values, strict=True) if math.isfinite(x)}
